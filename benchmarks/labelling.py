"""`make bench-labelling`: a simulated user at the widget, on five sets. Also the widget's speed."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.data.named import open_images
from bayes_transfer.labelling import pool
from bayes_transfer.utils.files import data_root
from benchmarks.cached import PINNED, remembered
from benchmarks.domains import record_once

SETS, SEEDS = ("beans", "blood", "trash", "textures", "signs"), (0, 1, 2)
RECORDS = Path("outputs/kept/labelling")


def _truth(path: str) -> str:
    return Path(path).parent.name


def _guess_error(session: Any, test: Any) -> float:
    """The error that the widget's guesses would have on the test images."""
    queue, x = (
        session._queue,
        pool.of_backbone(None, PINNED["image_size"], "auto").rows(test).numpy(),
    )
    scores = queue._head.scores(x, np.zeros((len(x), len(queue._classes)), np.float32))
    return float(
        np.mean(np.array(queue._classes)[scores.argmax(1)] != list(map(_truth, test.names)))
    )


def _labelled(folder: Path, out: Path, count: int, careless: float, seed: int) -> Any:
    """Label `count` images. A share `careless` of the guesses is accepted without a look."""
    session, rng = bt.label(folder, sorted(os.listdir(folder)), out), np.random.default_rng(seed)
    session.wait()
    for _ in range(count):
        path, guess = session.page.iloc[0]
        session.assign(path, guess if guess and rng.random() < careless else _truth(path))
    return session


def _estimates(session: Any, test: Any) -> dict[str, float]:
    estimate, head = session.estimate, session._queue._head
    naive = head.estimate(np.ones(len(head.x), bool)).error
    return {**estimate._asdict(), "truth": _guess_error(session, test), "from_all": naive}


def simulated(name: str, seed: int, scratch: Path) -> dict[str, Any]:
    folder, test = scratch / name, open_images(data_root() / "domains" / name / "test")
    # The widget orders images by their paths from `out`, so each depth gives another order.
    out = scratch.joinpath(*["labels"] * (seed + 1))
    careful = _labelled(folder, out / f"{name}.csv", 100, 0, seed)
    careless = _labelled(folder, out / f"{name}-careless.csv", 100, 0.5, seed)
    files, errors = np.random.default_rng(seed).permutation(open_images(folder).names).tolist(), {}
    for count in (100, 200):
        data = files[:count], list(map(_truth, files[:count]))
        errors[f"{count} at random"] = bt.fit(data, **PINNED).evaluate(test)["error"]
    errors["100 by the widget"] = careful.model.evaluate(test)["error"]
    return {
        "errors": errors,
        "careful": _estimates(careful, test),
        "careless": _estimates(careless, test),
    }


def _records(folder: Path, name: str) -> list[Any]:
    return [json.loads((folder / f"{name}-{seed}.json").read_text()) for seed in SEEDS]


def errors(folder: Path) -> pd.DataFrame:
    means = pd.DataFrame(
        {name: pd.DataFrame(r["errors"] for r in _records(folder, name)).mean() for name in SETS}
    ).T
    means.loc["mean"] = means.mean()
    return means.map("{:.1%}".format).rename_axis("set").reset_index()


def estimates(folder: Path) -> pd.DataFrame:
    rows = []
    for user in ("careful", "careless"):
        runs = pd.DataFrame(r[user] for name in SETS for r in _records(folder, name))
        inside = (runs.low <= runs.truth) & (runs.truth <= runs.high)
        rows.append(
            {
                "user": user,
                "true error": f"{runs.truth.mean():.1%}",
                "estimate": f"{runs.error.mean():.1%}",
                "90% interval holds it": f"{inside.sum()} of {len(runs)}",
                "interval's width": f"{(runs.high - runs.low).mean():.0%}",
                "estimate from all labels": f"{runs.from_all.mean():.1%}",
            }
        )
    return pd.DataFrame(rows)


def linked_photos(folder: Path, count: int, side: int = 640) -> None:
    """Fill a folder with `count` names for a hundred JPEG files."""
    rng = np.random.default_rng(0)
    for i in range(count):
        if i < 100:
            coarse = Image.fromarray(rng.integers(0, 255, (30, 40, 3), np.uint8))
            coarse.resize((side, side * 3 // 4)).save(folder / f"{i}.jpg")
        else:
            os.link(folder / f"{i % 100}.jpg", folder / f"{i}.jpg")


def _page_turns(session: Any, pages: int) -> float:
    """The median time of the label that ends a page, up to the reply with the next one's images."""
    times = []
    for _ in range(pages):
        *first, last = session._to_do()
        session._assign({row: [str(row % 5)] for row in first})
        start = time.perf_counter()
        session._answer(
            None, {"id": 0, "page": 0, "action": "assign", "labels": [[last, ["0"]]]}, []
        )
        times.append(time.perf_counter() - start)
    return median(times)


def _random_features(*_: Any) -> pool.Embedder:
    return pool.Embedder("random", lambda images: torch.randn(len(images), 384) / 384**0.5)


def speed() -> dict[str, float]:
    """With 640 px photos. A whole pool's features are random numbers of DINOv2's width."""
    figures, classes = {}, list("01234")
    for count in (5000, 50_000):
        with TemporaryDirectory() as name, patch.dict(os.environ, BAYES_TRANSFER_CACHE=name):
            (folder := Path(name) / "photos").mkdir()
            linked_photos(folder, count)
            call = f"bt.label({str(folder)!r}, out={name + '/a.csv'!r})._view()"
            code = f"import bayes_transfer as bt, os; {call}; os._exit(0)"
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], check=True)
            figures[f"{count} images: first page from a new Python, s"] = (
                time.perf_counter() - start
            )
            session = bt.label(folder, classes, Path(name) / "b.csv")
            session._queue.start()
            while session._view()["ready"] < 300:
                time.sleep(1)
            figures[f"{count} images: next page while features are computed, s"] = _page_turns(
                session, 7
            )
            session.close()
            with patch.object(pool, "of_backbone", _random_features):
                (session := bt.label(folder, classes, Path(name) / "b.csv")).wait()
            figures[f"{count} images: next page, s"] = _page_turns(session, 9)
    return figures


def main(only: list[str]) -> None:
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    with TemporaryDirectory() as scratch:
        for name in only or SETS:
            shutil.copytree(data_root() / "domains" / name / "train", Path(scratch) / name)
            with remembered(name):
                for seed in SEEDS:
                    record_once(
                        RECORDS / f"{name}-{seed}.json",
                        partial(simulated, name, seed, Path(scratch)),
                    )


if __name__ == "__main__":
    main(sys.argv[1:])
