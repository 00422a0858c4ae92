"""`make bench-quality`: the default against a probe and short fine-tuning, on one backbone.

Each task and seed leaves a record in outputs/quality, and is not run again while that is there.
Several processes can share the work. Times are processor seconds, so that sharing leaves them be.
"""

import json
import logging
import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.basics.checks import listing, one_of
from bayes_transfer.basics.process import keep_freed_memory
from bayes_transfer.basics.seeds import generator
from bayes_transfer.data.sets import ImageSet
from bayes_transfer.experiments.presets import get_preset
from bayes_transfer.fitters.by_chains import ChainFitter
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import DEFAULT, open_backbone
from bayes_transfer.recipes.methods import METHODS, Approach
from bayes_transfer.reports.tables import markdown
from bayes_transfer.storage.files import write_text
from bayes_transfer.storage.work import locked
from bayes_transfer.tasks.classes import CLASSES
from bayes_transfer.tasks.examples import Examples
from bayes_transfer.training.records import versions
from benchmarks.tasks import TASKS, training_and_test

FOLDER, SEEDS, PARTS = Path("outputs/quality"), (0, 1, 2), ("baselines", "default")
BASELINES = {
    "fine-tuning": METHODS["sgd_init"],
    "ensemble": METHODS["sgd_ensemble"]._replace(tempered=True),
    "l2sp": METHODS["l2sp"],
}


def ece_if_calibrated(confidence: uncertainty.Array) -> float:
    """The mean ECE when each answer is right with just its stated probability."""
    outcomes = generator("calibrated").random((200, len(confidence))) < confidence
    return float(np.mean([uncertainty.ece(uncertainty.bin_sums(confidence, o)) for o in outcomes]))


def tested(model: bt.Classifier, test: ImageSet, seconds: float) -> dict[str, Any]:
    found, labels = model.predict(test), test.with_classes(model.classes).strata
    scores: dict[str, Any] = uncertainty.scores(found.probs, labels)
    scores["ece_if_calibrated"] = ece_if_calibrated(found.probs.max(1))
    if found._calibration.truth_probs:
        pairs = zip(labels, found.sets(0.9), strict=True)
        scores["coverage_90"] = np.mean([model.classes[label] in names for label, names in pairs])
    return scores | {"seconds": seconds, "chosen": model.record["chosen"]}


def _baselines(name: str, train: ImageSet, test: ImageSet, seed: int) -> dict[str, Any]:
    """Each is charged for what it would take alone: the probe, the search for lr, and its own."""
    like = get_preset("small", "classification", "cifar10" if name == "tiles" else name).recipe
    recipe = replace(like, image_size=TASKS[name].size, chains=3)
    start, backbone = time.process_time(), open_backbone(DEFAULT)
    fitter = ChainFitter(
        examples=Examples(CLASSES, train), backbone=backbone, recipe=recipe, seed=seed
    )
    probe = bt.Classifier(fitter.taking(Approach(METHODS["probe"])).fit())
    shared = time.process_time() - start
    fitter.stages._rate()
    seconds = dict.fromkeys(BASELINES, time.process_time() - start)
    found = {"probe": tested(probe, test, shared)}
    for label, method in BASELINES.items():
        prior = bt.GaussianPrior.isotropic(backbone.module) if method.prior else None
        start = time.process_time()
        model = bt.Classifier(fitter.taking(Approach(method, prior, "grid")).fit())
        # The ensemble reuses the search and the run of fine-tuning.
        before = seconds["fine-tuning" if label == "ensemble" else label]
        seconds[label] = before + time.process_time() - start
        found[label] = tested(model, test, seconds[label])
    return found


def _default(name: str, train: ImageSet, test: ImageSet, seed: int) -> dict[str, Any]:
    """The probe is timed again beside it, since the baselines may have run on another machine."""
    given: dict[str, Any] = {"backbone": DEFAULT, "image_size": TASKS[name].size, "seed": seed}
    start = time.process_time()
    bt.fit(train, method="probe", **given)
    probe = time.process_time() - start
    model = bt.fit(train, **given)
    scores = tested(model, test, time.process_time() - start - probe)
    return {"default": scores | {"probe_seconds": probe}}


def run(name: str, seed: int, part: str) -> None:
    path = FOLDER / f"{name}-{seed}-{part}.json"
    with locked(FOLDER / ".locks" / path.stem, wait=False) as ours:
        if ours and not path.exists():
            print(path.stem, flush=True)
            train, test = training_and_test(name, seed, 1000)
            methods = (_default if part == "default" else _baselines)(name, train, test, seed)
            record = {"task": name, "seed": seed, "methods": methods}
            record |= {"data": train.describe(), "test_data": test.describe()}
            record |= {"device": hardware.choose().describe(), "threads": torch.get_num_threads()}
            write_text(path, json.dumps(record | {"versions": versions()}, indent=1) + "\n")


def results(folder: Path, names: list[str]) -> pd.DataFrame:
    """Every seed of every task, or an error."""
    paths = [
        folder / f"{name}-{seed}-{part}.json" for part, seed, name in product(PARTS, SEEDS, names)
    ]
    if missing := [path.name for path in paths if not path.exists()]:
        raise FileNotFoundError(
            f"{folder} lacks {listing(missing)}. Wait for the other processes, or run it again."
        )
    records = [json.loads(path.read_text()) for path in paths]
    rows = [
        {"task": record["task"], "seed": record["seed"], "method": method} | scores
        for record in records
        for method, scores in record["methods"].items()
    ]
    return pd.DataFrame(rows).drop(columns="chosen")


def _means(frame: pd.DataFrame, metric: str) -> pd.DataFrame:
    """A row for each task, and a column for each method."""
    return frame.pivot_table(metric, "task", "method", sort=False)


def by_task(frame: pd.DataFrame) -> pd.DataFrame:
    error, nll = _means(frame, "error"), _means(frame, "nll")
    return (error.map("{:.1%}".format) + " / " + nll.map("{:.3f}".format)).reset_index()


def against_the_probe(frame: pd.DataFrame) -> pd.DataFrame:
    ours, probe = (
        frame[frame.method == m].set_index(["task", "seed"]) for m in ("default", "probe")
    )

    def paired(metric: str, form: str, factor: int = 1) -> pd.Series:
        gaps = (factor * (ours[metric] - probe[metric])).groupby("task", sort=False)
        return gaps.mean().map(f"{{:+{form}}}".format) + gaps.sem().map(f" ± {{:{form}}}".format)

    means = ours.drop(columns="method").groupby("task", sort=False).mean().map("{:.3f}".format)
    checks = {
        "error against the probe (points)": paired("error", ".1f", 100),
        "NLL against the probe": paired("nll", ".3f"),
        "ECE": means.ece,
        "ECE if perfectly calibrated": means.ece_if_calibrated,
        "coverage of 90% sets": means.coverage_90,
    }
    return pd.DataFrame(checks).reset_index()


def overall(frame: pd.DataFrame) -> pd.DataFrame:
    nll, first = _means(frame, "nll"), frame[frame.seed == 0]
    seconds = _means(first, "seconds").sum()
    times = seconds / seconds["probe"]
    times["default"] = seconds["default"] / first.probe_seconds.sum()
    gain = 1 - nll.rdiv(nll["default"], axis=0)
    columns = {
        "the default's NLL is lower by, on the median task": gain.median().map("{:.0%}".format),
        "at least": gain.min().map("{:.0%}".format),
        "time, in probes": times.map("{:.1f}".format),
    }
    return pd.DataFrame(columns).replace("0%", "").reset_index()


TABLES = (by_task, against_the_probe, overall)


def main(names: list[str]) -> None:
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    keep_freed_memory()
    for name in names:
        one_of("task", name, TASKS)
        training_and_test(name, 0, 1)  # missing data stops it now
    for part, seed, name in product(PARTS, SEEDS, names):
        run(name, seed, part)
    frame = results(FOLDER, names)
    print(*(markdown(table(frame)) for table in TABLES), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
