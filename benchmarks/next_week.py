"""`make bench-next`: updates, priors, suggestions, audits, unfamiliar images and calibration.

Every model has a frozen DINOv2-small at 112 px, whose answer for each view is computed once.
Each set and job leaves a record in outputs/next, and is not run again while that is there.
"""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.data.named import open_images
from bayes_transfer.methods.records import versions
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.utils.checks import one_of
from bayes_transfer.utils.files import data_root, write_text
from bayes_transfer.utils.process import keep_freed_memory
from bayes_transfer.utils.random import generator
from bayes_transfer.utils.splits import Indices, subset
from benchmarks.cached import PINNED, remembered
from benchmarks.scoring import ece_if_calibrated

FOLDER, SEEDS, MOST_TESTED = Path("outputs/next"), (0, 1, 2), 400
# The methods and their constants were chosen on the first four, and on Pets.
DEVELOPED, CONFIRMED = (
    ("beans", "blood", "textures", "pacs"),
    ("signs", "trash", "ultrasound", "flowers"),
)
Rows = Iterator[dict[str, Any]]


@cache
def splits_of(name: str) -> tuple[ImageDataset, ImageDataset]:
    if name == "flowers":
        return open_images(name, "train"), open_images(name, "test")
    folders = ("photo", "sketch") if name == "pacs" else ("train", "test")
    pool, test = (open_images(data_root() / "domains" / name / folder) for folder in folders)
    return replace(pool, name=name), test.subset(
        subset(test.strata, min(MOST_TESTED, len(test)), 0)
    )


class Case(NamedTuple):
    name: str
    pool: ImageDataset
    test: ImageDataset
    seed: int
    backbone: Any

    def turns(self, images: ImageDataset, count: int) -> Indices:
        """count × classes: a seeded draw from each class."""
        rng, classes = generator(self.name, self.seed), range(len(images.classes))
        return np.stack(
            [rng.permutation(np.flatnonzero(images.strata == c))[:count] for c in classes], 1
        )

    def draw(self, start: int, stop: int) -> ImageDataset:
        return self.pool.subset(self.turns(self.pool, stop)[start:].ravel())

    def fit(self, images: ImageDataset, **options: Any) -> Any:
        return bt.fit(images, **PINNED | {"backbone": self.backbone}, seed=self.seed, **options)

    def error(self, model: Any, test: ImageDataset | None = None) -> float:
        """A class that the model never saw is always missed."""
        test = test or self.test
        return float(
            100 * np.mean(np.array(test.classes)[test.strata] != model.predict(test).labels)
        )


def relabelled(images: ImageDataset, rows: Indices, rng: np.random.Generator) -> ImageDataset:
    labels, classes = images.strata.copy(), len(images.classes)
    labels[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
    return replace(images, labels=labels)


def update(case: Case) -> Rows:
    """From 5 a class, without the last class, to 25 a class in ten updates."""
    if case.seed:
        return
    first, last = case.draw(0, 5), len(case.pool.classes) - 1
    early = first.subset(np.flatnonzero(first.strata < last))
    model = case.fit(replace(early, classes=early.classes[:-1]))
    for step in range(10):
        late = first.subset(np.flatnonzero((first.strata == last) & (step == 3)))
        more = case.draw(5 + 2 * step, 7 + 2 * step)
        model = model.update(more + late)
    ours, refit = (each.evaluate(case.test) for each in (model, case.fit(case.draw(0, 25))))
    yield {"updated, error": 100 * ours["error"], "refit, error": 100 * refit["error"]} | {
        "updated, NLL": ours["nll"],
        "refit, NLL": refit["nll"],
    }


def isotropic(prior: bt.HeadPrior) -> bt.HeadPrior:
    return replace(prior, _tensors=prior._tensors | {"curvature": 0 * prior._tensors["curvature"]})


def prior(case: Case) -> Rows:
    """Two sites of 10 a class. For PACS, 30 photos a class and then 3 sketches.

    Each seed has one kind of wrong source.
    """
    old, new, test = case.draw(0, 10), case.draw(10, 20), case.test
    if case.name == "pacs":
        rows = case.turns(test, 3).ravel()
        old, new, test = (
            case.draw(0, 30),
            test.subset(rows),
            test.subset(np.setdiff1d(range(len(test)), rows)),
        )
    source, rng = case.fit(old), generator("wrong", case.seed)
    wrong = {"shifted labels": replace(old, labels=(old.strata + 1) % len(old.classes))}
    wrong["random labels"] = replace(old, labels=rng.permutation(old.strata))
    other = splits_of("textures" if case.name == "beans" else "beans")[0]
    other = other.subset(rng.permutation(len(other))[: len(old)])
    wrong["unrelated"] = replace(other, classes=old.classes, labels=old.strata)
    models = {"new site alone": case.fit(new), "old model alone": source}
    models |= {"pooled": case.fit(old + new), "prior": case.fit(new, prior=source)}
    models["isotropic"] = case.fit(new, prior=isotropic(source.prior()))
    models["a wrong source"] = case.fit(new, prior=case.fit([*wrong.values()][case.seed]))
    yield {name: case.error(model, test) for name, model in models.items()}


def suggest(case: Case) -> Rows:
    """Four labels a class, from a pool whose largest class is ten times its smallest."""
    rng, classes = generator("uneven", case.seed), len(case.pool.classes)
    turns = case.turns(case.pool, top := int(np.bincount(case.pool.strata).min()))
    sizes = (top * np.geomspace(1, 0.1, classes)).astype(int)
    pool = case.pool.subset(
        np.concatenate([turns[:n, c] for n, c in zip(sizes, rng.permutation(classes), strict=True)])
    )

    def fitted(paths: Any) -> Any:
        images = pool.subset(np.flatnonzero(np.isin(pool.names, paths)))
        return case.fit(open_images((images.names, np.array(pool.classes)[images.strata])))

    at_once = list(bt.suggest(pool, 4 * classes, backbone=case.backbone).path)
    paths = at_once[: 2 * classes]
    for _ in range(2):
        paths += list(bt.suggest(pool, classes, model=fitted(paths)).path)
    chance = [case.error(fitted(rng.permutation(pool.names)[: 4 * classes])) for _ in range(2)]
    yield {"random": np.mean(chance), "no model": case.error(fitted(at_once))} | {
        "half with a model": case.error(fitted(paths))
    }


def audit(case: Case) -> Rows:
    images, rng = case.draw(0, 40), generator("flips", case.seed)
    rows = rng.permutation(len(images))[: len(images) // 10]
    top = case.fit(relabelled(images, rows, rng)).audit().path[: len(rows)]
    yield {"flipped, of the top (%)": 100 * top.isin(images.subset(rows).names).mean()}


def unfamiliar(case: Case) -> Rows:
    rng, train = generator("frames"), case.draw(0, 20)
    others = [splits_of(name)[1] for name in (*DEVELOPED, *CONFIRMED[:3]) if name != case.name]
    strange = {
        "other domains": [
            p.source for o in others for p in o.subset(subset(o.strata, 12, 0)).pictures
        ]
    }
    strange["blank"] = [np.full((112, 112, 3), shade, np.uint8) for shade in range(0, 256, 51)]
    strange["noise"] = list(rng.integers(0, 256, (6, 112, 112, 3), dtype=np.uint8))
    own = (model := case.fit(train)).predict(case.test).to_frame()
    found = {
        k: uncertainty.auroc(own.unfamiliarity, model.predict(v).to_frame().unfamiliarity)
        for k, v in strange.items()
    }
    rest = train.subset(np.flatnonzero(train.strata != case.seed))
    score = (
        case.fit(open_images((rest.names, rest.strata))).predict(case.test).to_frame().unfamiliarity
    )
    found["a withheld class"] = uncertainty.auroc(
        score[case.test.strata != case.seed], score[case.test.strata == case.seed]
    )
    yield found | {"false alarms (%)": 100 * own.unfamiliar.mean()}


def calibration(case: Case) -> Rows:
    found = {}
    for count in (2, 5, 10):
        probs = case.fit(case.draw(0, count)).predict(case.test).probs
        found[f"ECE at {count}"] = uncertainty.scores(probs, case.test.strata)["ece"]
        found[f"perfect at {count}"] = ece_if_calibrated(probs.max(1))
    yield found


JOBS: dict[str, Callable[[Case], Rows]] = {
    job.__name__: job for job in (update, prior, suggest, audit, unfamiliar, calibration)
}


def sets_for(job: str) -> list[str]:
    """PACS has no test images of its photos, and Flowers only ten a class to train on."""
    left_out = {"prior": ["flowers"], "calibration": ["pacs"]}.get(job, ["pacs", "flowers"])
    return [name for name in (*DEVELOPED, *CONFIRMED) if name not in left_out]


def run(name: str, jobs: list[str]) -> None:
    (pool, test), backbone = splits_of(name), open_backbone(PINNED["backbone"])
    with remembered(name), warnings.catch_warnings(action="ignore"):
        for job in jobs:
            if name in sets_for(job) and not (path := FOLDER / f"{job}-{name}.json").exists():
                rows = [
                    row
                    for seed in SEEDS
                    for row in JOBS[job](Case(name, pool, test, seed, backbone))
                ]
                record = {
                    "rows": rows,
                    "device": hardware.choose().describe(),
                    "versions": versions(),
                }
                write_text(
                    path, json.dumps(record | {"threads": torch.get_num_threads()}, indent=1) + "\n"
                )
                print(name, job, pd.DataFrame(rows).mean().round(3).to_dict(), flush=True)


def table(folder: Path, job: str) -> pd.DataFrame:
    """Means over seeds, and then over each half of the sets. A missing record is an error."""
    records = {
        name: json.loads((folder / f"{job}-{name}.json").read_text()) for name in sets_for(job)
    }
    means = pd.DataFrame(
        {name: pd.DataFrame(each["rows"]).mean() for name, each in records.items()}
    ).T
    halves = {"developed on": DEVELOPED, "confirmed on": CONFIRMED, "all": means.index}
    overall = {
        f"mean, {label}": means[means.index.isin(names)].mean() for label, names in halves.items()
    }
    both = pd.concat([means, pd.DataFrame(overall).T])
    return both.apply(lambda c: c.map(("{:.1f}" if c.max() > 3 else "{:.3f}").format)).reset_index(
        names="set"
    )


if __name__ == "__main__":
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    keep_freed_memory()
    for word in sys.argv[1:]:
        one_of("set or job", word, [*DEVELOPED, *CONFIRMED, *JOBS])
    chosen = [
        [each for each in kind if each in sys.argv] or list(kind)
        for kind in (DEVELOPED + CONFIRMED, JOBS)
    ]
    for each in chosen[0]:
        run(each, chosen[1])
