"""`make bench-tasks`: the default for masks, tags and numbers, with nothing pinned.

Each case runs in a fresh process, for its peak memory (which needs Linux), and leaves a record in
outputs/tasks. Run it on an idle machine, with the weights downloaded already.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import bayes_transfer as bt
from bayes_transfer.methods.records import versions
from bayes_transfer.utils.checks import one_of
from bayes_transfer.utils.files import data_root, write_text
from benchmarks.memory import status

FOLDER = Path("outputs/tasks")


class Case(NamedTuple):
    task: str
    data: str  # below the data root, or a data set's name
    n: int | None = None
    time_budget: float | None = None
    tested: int = 10**6  # evenly spaced test images


CASES = {
    "polyps": Case("segmentation", "domains/polyps", 20),
    "cracks": Case("segmentation", "domains/cracks", 20),
    "camvid": Case("segmentation", "camvid", 20, tested=47),
    "voc": Case("segmentation", "voc"),
    "camvid_all": Case("segmentation", "camvid", None, 60, tested=47),
    "aerial_multilabel": Case("multilabel", "domains/aerial_multilabel", None, 60),
    "leafcount": Case("regression", "domains/leafcount", None, 60),
    "leafcount_unhurried": Case("regression", "domains/leafcount"),
}


def run(name: str) -> None:
    case, fit = CASES[name], bt.fit
    data = data_root() / case.data if (data_root() / case.data).is_dir() else case.data
    start = time.perf_counter()
    model = fit(data, task=case.task, n=case.n, time_budget=case.time_budget)
    seconds, peak, test = time.perf_counter() - start, status("VmHWM"), model._labelled(data)
    test = test.subset(np.arange(0, len(test), -(-len(test) // case.tested)))
    scores = {k: v for k, v in model.evaluate(test).items() if not isinstance(v, dict)}
    record: dict[str, Any] = case._asdict() | {"seconds": seconds, "peak_gb": peak / 1e9}
    record["seconds_a_prediction"] = (time.perf_counter() - start - seconds) / len(test)
    record |= {"scores": scores, "test_data": test.describe(), "threads": torch.get_num_threads()}
    record |= {key: dict(model.record)[key] for key in ("data", "chosen", "device")}
    write_text(
        FOLDER / f"{name}.json", json.dumps(record | {"versions": versions()}, indent=1) + "\n"
    )
    print(name, f"{seconds:.0f} s, {peak / 1e9:.1f} GB", scores, flush=True)


def table(folder: Path, task: str, *metrics: str) -> pd.DataFrame:
    """A missing record is an error."""
    rows = []
    for name in (name for name, case in CASES.items() if case.task == task):
        record = json.loads((folder / f"{name}.json").read_text())
        row = {"set": name, "images": record["data"]["images"]}
        row["chose"] = "{backbone}, {image_size} px".format(**record["chosen"])
        row |= {key: record["scores"][key] for key in metrics}
        rows.append(
            row | {key: record[key] for key in ("seconds", "peak_gb", "seconds_a_prediction")}
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    for each in (names := sys.argv[1:] or list(CASES)):
        one_of("case", each, CASES)
    if len(names) == 1:
        run(names[0])
    else:
        for each in names:
            subprocess.run([sys.executable, "-m", "benchmarks.other_tasks", each], check=True)
