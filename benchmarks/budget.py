"""`make bench-budget`: whether `time_budget` is kept, and the share of a fit that its heads take.

Run it on an idle machine, with the weights downloaded already. Most of the images are synthetic,
since only their number, size and classes matter here.
"""

import json
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import bayes_transfer as bt
from bayes_transfer.linear_head import fit_heads, learn_group_weights
from bayes_transfer.methods.records import versions
from bayes_transfer.networks.backbones import DEFAULT
from bayes_transfer.utils.checks import one_of
from bayes_transfer.utils.files import data_root, write_text

FOLDER = Path("outputs/budget")


class Case(NamedTuple):
    images: int
    classes: int
    side: int
    time_budget: float
    pinned: bool  # to ResNet-18 at the images' own size
    sample: str = ""  # a real set with tags, in place of synthetic images


CASES = {
    "few_images": Case(200, 10, 160, 60, False),
    "tags": Case(504, 17, 224, 60, False, "aerial_multilabel"),
    "many_images": Case(20_000, 10, 32, 120, True),
    "many_classes": Case(3000, 1000, 32, 90, True),
    "too_short": Case(5000, 10, 32, 5, True),
}


def synthetic(case: Case) -> tuple[Any, Any]:
    """A coarse pattern for each class, under each image's own coarse and fine noise."""
    rng, labels = np.random.default_rng(0), np.arange(case.images) % case.classes
    coarse = rng.integers(0, 60, (case.classes, 8, 8, 3), np.uint8)[labels]
    coarse += rng.integers(0, 130, coarse.shape, np.uint8)
    images = coarse.repeat(case.side // 8, 1).repeat(case.side // 8, 2)
    return images + rng.integers(0, 60, images.shape, np.uint8), labels


def table(folder: Path) -> pd.DataFrame:
    """A missing record is an error."""
    rows = []
    for name in CASES:
        record = json.loads((folder / f"{name}.json").read_text())
        said = re.search(r"about (\d+) s", " ".join(record["said"]))
        row = {key: record[key] for key in ("images", "classes", "time_budget", "seconds")}
        row["said at the start"] = f"at least {said[1]} s" if said else ""
        rows.append(row | {"share of the heads": f"{record['heads_share']:.0%}"})
    return pd.DataFrame(rows)


def timed(work: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def wrapped(*arguments: Any) -> Any:
        start, result = time.perf_counter(), work(*arguments)
        times.append(time.perf_counter() - start)
        return result

    return wrapped


def run(name: str) -> None:
    case, heads, fit = CASES[name], list[float](), bt.fit
    pins: dict[str, Any] = {"backbone": DEFAULT, "image_size": case.side} if case.pinned else {}
    data: Any = data_root() / "domains" / case.sample if case.sample else synthetic(case)
    task = "multilabel" if case.sample else "classification"
    weighing = timed(learn_group_weights, heads)
    with (
        patch("bayes_transfer.methods.last_layer.fit_heads", timed(fit_heads, heads)),
        patch("bayes_transfer.methods.extraction.learn_group_weights", weighing),
        patch("bayes_transfer.methods.last_layer.learn_group_weights", weighing),
        warnings.catch_warnings(record=True) as told,
    ):
        start = time.perf_counter()
        model = fit(data, task=task, time_budget=case.time_budget, **pins)
        seconds = time.perf_counter() - start
    record = case._asdict() | {"seconds": seconds, "heads_share": sum(heads) / seconds}
    record["said"] = said = [str(w.message) for w in told if "time_budget" in str(w.message)]
    record |= {"chosen": model.record["chosen"], "device": model.record["device"]}
    record |= {"threads": torch.get_num_threads(), "versions": versions()}
    write_text(FOLDER / f"{name}.json", json.dumps(record, indent=1) + "\n")
    share = f"heads {record['heads_share']:.0%}"
    print(name, f"{seconds:.0f} s of {case.time_budget:g},", share, *said)


if __name__ == "__main__":
    names = sys.argv[1:] or list(CASES)
    for name in names:
        one_of("case", name, CASES)
    if len(names) == 1:
        run(names[0])
    else:
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.budget", name], check=True)
