"""`make bench-tasks`: the default on each task, with nothing pinned, as the labels grow in number.

Each case runs in a fresh process, for its peak memory (which needs Linux), and leaves a record in
outputs/tasks. Run it on an idle machine, with the weights downloaded already.
"""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

import bayes_transfer as bt
from bayes_transfer.utils.checks import one_of
from bayes_transfer.utils.files import data_root
from bayes_transfer.utils.plots import panels
from benchmarks import linear_baseline
from benchmarks.domains import record_once
from benchmarks.memory import status

FOLDER = Path("outputs/tasks")
SCORES = {
    "classification": ("error", "error"),
    "segmentation": ("miou", "mIoU"),
    "multilabel": ("map", "mean average precision"),
    "regression": ("mae", "mean absolute error"),
}
SETS = {  # the task, and the numbers of training images, of which the last is all
    "blood": ("classification", (40, 160, 800)),
    "polyps": ("segmentation", (20, 80, 300)),
    "camvid": ("segmentation", (20, 100, 468)),
    "voc": ("segmentation", (23, 46)),
    "cracks": ("segmentation", (20, 80)),
    "aerial_multilabel": ("multilabel", (50, 150, 504)),
    "leafcount": ("regression", (30, 90, 250)),
}


class Case(NamedTuple):
    name: str
    images: int

    def __str__(self) -> str:
        return f"{self.name}-{self.images}"


CASES = {str(Case(name, n)): Case(name, n) for name, (_, counts) in SETS.items() for n in counts}


def run(case: Case) -> dict[str, Any]:
    folders = (data_root() / "domains" / case.name, data_root() / case.name)
    task, data = SETS[case.name][0], next(filter(Path.is_dir, folders), case.name)
    fit, start = bt.fit, time.perf_counter()
    model = fit(data, task=task, n=case.images if case.images < max(SETS[case.name][1]) else None)
    seconds, peak, test = time.perf_counter() - start, status("VmHWM"), model._labelled(data)
    scores = {k: v for k, v in model.evaluate(test).items() if not isinstance(v, dict)}
    record: dict[str, Any] = {"seconds": seconds, "peak_gb": peak / 1e9, "scores": scores}
    record["seconds_a_prediction"] = (time.perf_counter() - start - seconds) / len(test)
    record |= {key: dict(model.record)[key] for key in ("data", "chosen")}
    if task in ("multilabel", "regression"):
        pool, cache = model._labelled(data, "train"), model._state.cache
        assert cache is not None
        train = pool.subset(np.flatnonzero(np.isin([p.name for p in pool.pictures], cache.names)))
        assert len(train) == case.images
        record["linear"] = linear_baseline.scores(task, train, test, record["chosen"])
    return record | {"test_data": test.describe()}


def _records(folder: Path, task: str) -> dict[Case, Any]:
    """A missing record is an error."""
    cases = (case for case in CASES.values() if SETS[case.name][0] == task)
    return {case: json.loads((folder / f"{case}.json").read_text()) for case in cases}


def table(folder: Path, task: str, *metrics: str) -> pd.DataFrame:
    rows = []
    for case, record in _records(folder, task).items():
        chosen = record["chosen"]
        row = {"set": case.name, "images": case.images}
        row["chose"] = "{backbone}, {image_size} px".format(**chosen) + ", fine-tuned" * (
            "steps" in chosen
        )
        row |= {key: record["scores"][key] for key in metrics}
        row |= {f"linear, {name}": score for name, score in record.get("linear", {}).items()}
        rows.append(
            row | {key: record[key] for key in ("seconds", "peak_gb", "seconds_a_prediction")}
        )
    return pd.DataFrame(rows)


def figure(folder: Path) -> Figure:
    """A learning curve for each set, with a panel for each task."""
    drawn, axes = panels(len(SCORES), 3.1, 2.9)
    for axis, (task, (score, label)) in zip(axes, SCORES.items(), strict=True):
        for name, rows in table(folder, task, score).groupby("set", sort=False):
            axis.plot(rows.images, rows[score], "o-", label=name)
            for column in rows.filter(like="linear"):
                axis.plot(rows.images, rows[column], ".:", label=column)
        axis.set(xscale="log", xlabel="training images", ylabel=label, title=task)
        axis.set_xticks([30, 100, 300])
        axis.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axis.legend(frameon=False, fontsize="small")
    return drawn


if __name__ == "__main__":
    for each in (names := sys.argv[1:] or list(CASES)):
        one_of("case", each, CASES)
    if len(names) == 1:
        record_once(FOLDER / f"{names[0]}.json", partial(run, CASES[names[0]]))
    else:
        for each in names:
            subprocess.run([sys.executable, "-m", "benchmarks.other_tasks", each], check=True)
