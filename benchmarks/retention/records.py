"""The records of finished runs. Several processes can share the runs, and a stopped one goes on."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_transfer.utils.checkpoints import locked
from bayes_transfer.utils.files import cache_root, digest

KEPT = Path(__file__).resolve().parents[2] / "outputs" / "kept" / "retention"
Row = dict[str, Any]


def _rows(file: Path) -> list[Row]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def read(file: Path) -> pd.DataFrame:
    """One row for each network that was scored, with the settings of its run."""
    return pd.DataFrame([row["run"] | found for row in _rows(file) for found in row["found"]])


def _rounded(row: Row) -> Row:
    return {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in row.items()}


def once(file: Path, run: Row, work: Callable[[], Iterable[Row]]) -> None:
    """Do `work` and record it, unless `file` has this run or another process is making it."""
    with locked(cache_root() / "retention" / f"{digest(str(file), run)}.lock", wait=False) as ours:
        if not ours or any(row["run"] == run for row in _rows(file)):
            return
        found = [_rounded(row) for row in work()]
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as records:
            records.write(json.dumps({"run": run, "found": found}) + "\n")
        for row in found:
            print(run, {k: v for k, v in row.items() if not isinstance(v, list)}, flush=True)
