"""Fits to embeddings: at scale, and beside scikit-learn with a few examples. Also long streams."""

import json
import logging
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayes_transfer as bt
from bayes_transfer.cli import main as command_line
from bayes_transfer.data.named import open_images
from bayes_transfer.labelling import pool
from bayes_transfer.sklearn import BayesTransferClassifier
from bayes_transfer.utils.files import data_root
from benchmarks.cached import PINNED, remembered
from benchmarks.domains import record_once
from benchmarks.labelling import SETS, linked_photos
from benchmarks.memory import status
from benchmarks.scaling import noise_images

RECORDS, SHOTS, SEEDS = Path("outputs/kept/embeddings"), (5, 20), (0, 1, 2)


def _embedded(name: str, split: str) -> tuple[Any, Any]:
    images = open_images(data_root() / "domains" / name / split, "train")
    with remembered(name):
        return pool.of_backbone(None, PINNED["image_size"], "auto").rows(
            images
        ).numpy(), images.strata


def few_shot(name: str) -> dict[str, Any]:
    (x, y), (new, truth), runs = _embedded(name, "train"), _embedded(name, "test"), []
    theirs = partial(
        LogisticRegressionCV, Cs=np.logspace(-3, 5, 10), scoring="neg_log_loss", max_iter=1000
    )
    for shots, seed in product(SHOTS, SEEDS):
        order = np.random.default_rng(seed).permutation(len(y))
        rows = np.concatenate([order[y[order] == label][:shots] for label in np.unique(y)])
        estimators = {
            "ours": BayesTransferClassifier(),
            "LogisticRegressionCV": theirs(),
            "the same, standardised": make_pipeline(StandardScaler(), theirs()),
        }
        for method, estimator in estimators.items():
            start = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                estimator.fit(x[rows], y[rows])
            seconds, nll = (
                time.process_time() - start,
                log_loss(truth, estimator.predict_proba(new)),
            )
            runs.append(
                {"shots": shots, "seed": seed, "method": method, "nll": nll, "seconds": seconds}
            )
    return {"runs": runs}


def table(folder: Path) -> pd.DataFrame:
    runs = pd.DataFrame(
        run | {"set": name}
        for name in SETS
        for run in json.loads((folder / f"{name}.json").read_text())["runs"]
    )
    means = runs.groupby(["set", "shots", "method"], sort=False)[["nll", "seconds"]].mean()
    cells = means.nll.map("{:.3f}".format) + means.seconds.map(" / {:.2f} s".format)
    return cells.unstack(sort=False).reset_index().rename(columns={"shots": "a class"})


def _fit(rows: int) -> None:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((rows, 768), np.float32), np.arange(rows) % 10
    for label in range(10):
        x[label::10] += rng.standard_normal(768, np.float32) / 10
    bt.fit((x, y))


def _stream(count: int) -> None:
    with TemporaryDirectory() as name:
        (folder := Path(name) / "photos").mkdir()
        linked_photos(folder, count, side=64)
        options: dict[str, Any] = {
            "backbone": "resnet18.a1_in1k",
            "image_size": 32,
            "augment": False,
        }
        bt.fit((noise_images(16), np.arange(16) % 2), method="head", out=f"{name}/model", **options)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
        command_line(["predict", f"{name}/model", os.fspath(folder), "--out", f"{name}/found.csv"])
        assert Path(name, "found.csv").read_text().count("\n") == count + 1


CASES = {"fit": _fit, "stream": _stream}


def at_scale() -> dict[str, float]:
    """Each case's time and peak memory, for the whole of a new process."""
    figures = {}
    for title, case, size in [
        ("fitting 100,000 rows of 768 in 10 classes", "fit", 100_000),
        ("the command line on 10,000 images", "stream", 10_000),
        ("the command line on 100,000 images", "stream", 100_000),
    ]:
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", __name__, case, str(size)])
        figures[f"{title}, s"] = time.perf_counter() - start
        figures[f"{title}, peak MB"] = int(printed.split()[-1]) / 1e6
    return figures


if __name__ == "__main__":
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    if sys.argv[1:]:
        CASES[sys.argv[1]](int(sys.argv[2]))
        print(status("VmHWM"))
    else:
        torch.set_num_threads(1)
        for name in SETS:
            record_once(RECORDS / f"{name}.json", partial(few_shot, name))
