"""`make bench-against COMMIT=…`: the default's scores and times on each task, here and at a commit.

A change that is meant to keep the default's behaviour should keep these within 2% and 10%. It
needs an idle machine, the weights downloaded already, and a clone with its history.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from bayes_transfer.reports.tables import markdown
from bayes_transfer.utils.files import data_root
from benchmarks import versions

CASES: dict[str, dict[str, Any]] = {
    "beans": {"n": 30},
    "ultrasound": {"n": 90},
    "signs": {"n": 90},
    "blood": {"n": 640, "backbone": "resnet18.a1_in1k", "image_size": 64},
    "polyps": {"n": 20, "task": "segmentation"},
    "leafcount": {"n": 100, "task": "regression"},
    "aerial_multilabel": {"n": 100, "task": "multilabel"},
}


def measured(package: Path, name: str) -> dict[str, float]:
    script, data = Path(__file__).with_name("one_case.py"), data_root() / "domains" / name
    said = versions.python(package, script, data, json.dumps(CASES[name]))
    found = json.loads(said.splitlines()[-1])
    score = found["scores"].get("nll", found["scores"].get("mae"))
    return {"NLL or MAE": round(score, 4), "seconds": round(found["fit_seconds"], 1)}


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sides = {sys.argv[1]: versions.unpacked(sys.argv[1], Path(folder)), "here": versions.ROOT}
        rows = [
            {"set": name, "code": side} | measured(package, name)
            for name in CASES
            for side, package in sides.items()
        ]
    print(markdown(pd.DataFrame(rows)))
