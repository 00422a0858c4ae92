"""`make bench-export`: each short-listed backbone as an ONNX file, and what int8 does to it."""

import json
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

import bayes_transfer as bt
from bayes_transfer.methods.select import SHORT_LIST
from bayes_transfer.networks.backbones import DEFAULT
from bayes_transfer.reports.tables import markdown
from benchmarks.domains import record_once, sample

FOLDER, SET, EACH, SIZE = Path("outputs/exports"), "trash", 15, 154
NAMES = {Path(backbone).name: backbone for backbone in (DEFAULT, *SHORT_LIST)}


def run(backbone: str) -> dict[str, Any]:
    train, _, test = sample(SET, EACH, 0)
    model = bt.fit(train, backbone=backbone, image_size=SIZE, augment=False)
    with TemporaryDirectory() as folder:
        start = time.perf_counter()
        facts = model.export(Path(folder, "model.onnx"), precision="int8", data=test)
    return facts | {"seconds": time.perf_counter() - start}


def table(folder: Path) -> pd.DataFrame:
    forms = {
        "gap from predict": "{gap:.4f}",
        "int8's speed": "{speed_up:.1f}×",
        "its shift": "{shift:.3f}",
        "error": "{error_float32:.1%}",
        "int8's error": "{error_int8:.1%}",
        "written": "{precision}, {megabytes:.0f} MB",
    }
    records = [json.loads((folder / f"{name}.json").read_text()) for name in NAMES]
    rows = [
        {title: form.format(**r, **r["int8"]) for title, form in forms.items()} for r in records
    ]
    return pd.DataFrame(rows, [*NAMES]).rename_axis("backbone").reset_index()


if __name__ == "__main__":
    for name, backbone in NAMES.items():
        record_once(FOLDER / f"{name}.json", partial(run, backbone))
    print(markdown(table(FOLDER)))
