"""`make bench-default`: `fit` and `predict` with nothing pinned, against an earlier release.

Both sides of each ratio are timed in one run, in fresh processes. It needs an idle machine, the
weights downloaded already, and a clone with its history.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayes_transfer as bt
from bayes_transfer.networks.heads import MultiLayerProbe
from bayes_transfer.reports.tables import markdown
from bayes_transfer.utils.checks import one_of
from bayes_transfer.utils.process import keep_freed_memory
from benchmarks import versions
from benchmarks.common import seconds
from benchmarks.domains import evenly, record_once, sample

FOLDER, IMAGES, ADDED, TESTED = Path("outputs/default"), 90, 15, 96
SETS = ("beans", "blood", "signs", "textures", "trash", "ultrasound")


def _share(folder: Path) -> float:
    """Of a prediction from files, the part that is spent in the backbone."""
    model, real, inside = (
        bt.load(folder / "model", device="cpu"),
        MultiLayerProbe.feature_groups,
        [],
    )

    def timed(*arguments: Any) -> Any:
        start, found = time.perf_counter(), real(*arguments)
        inside.append(time.perf_counter() - start)
        return found

    with patch.object(MultiLayerProbe, "feature_groups", timed):
        whole = seconds(partial(model.predict, sorted(folder.glob("test/*/*"))))
    return sum(inside) / whole


def _timed(package: Path, folder: Path) -> dict[str, Any]:
    found, image = versions.fitted(package, folder), min(folder.glob("test/*/*"))
    command = (
        "-c",
        "from bayes_transfer.cli import main; main()",
        "predict",
        folder / "model",
        image,
    )
    return found | {"command_seconds": seconds(partial(versions.python, package, *command))}


def run(name: str) -> dict[str, Any]:
    train, spare, test = sample(name, IMAGES, 0)
    with TemporaryDirectory() as temporary:
        versions.as_folders(evenly(train, IMAGES), (folder := Path(temporary)) / "train")
        versions.as_folders(evenly(spare, ADDED), folder / "new")
        versions.as_folders(evenly(test, TESTED), folder / "test")
        earlier = _timed(versions.unpacked(versions.EARLIER, folder / "package"), folder)
        return {"earlier": earlier, "now": _timed(versions.ROOT, folder), "share": _share(folder)}


def table(folder: Path) -> pd.DataFrame:
    """The last row has the means, which for the ratios are geometric."""
    records = [json.loads((folder / f"{name}.json").read_text()) for name in SETS]
    was, now = (pd.DataFrame([r[side] for r in records], SETS) for side in ("earlier", "now"))
    chose = "{backbone}, {image_size} px × {views}"
    shown = pd.DataFrame({"chose": [chose.format(**each) for each in now.chosen]}, [*SETS])
    shown.loc["mean"] = ""
    times = {
        "fit, s": "fit_seconds",
        "update, s": "update_seconds",
        "predict, s": "seconds_a_prediction",
    }
    for title, key in (times | {"command, s": "command_seconds"}).items():
        ratios, own = (
            pd.concat([x, pd.Series({"mean": np.exp(np.log(x).mean())})])
            for x in (was[key] / now[key], now[key])
        )
        shown[title] = own.map("{:.2g}".format) + ratios.map(" ({:.1f}×)".format)
    others = {"NLL": now.nll, "NLL before": was.nll, "error": now.error, "error before": was.error}
    others["the backbone's share"] = pd.Series([record["share"] for record in records], SETS)
    for title, values in others.items():
        form = "{:.3f}" if "NLL" in title else "{:.0%}"
        shown[title] = [form.format(value) for value in (*values, values.mean())]
    return shown.rename_axis("set").reset_index()


def main(
    folder: Path, run: Callable[[str], dict[str, Any]], table: Callable[[Path], pd.DataFrame]
) -> None:
    """Record the sets that the command names, or else all of them, and then print their table."""
    keep_freed_memory()
    for name in sys.argv[1:] or SETS:
        one_of("set", name, SETS)
        record_once(folder / f"{name}.json", partial(run, name))
    if not sys.argv[1:]:
        print(markdown(table(folder)))


if __name__ == "__main__":
    main(FOLDER, run, table)
