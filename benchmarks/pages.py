"""`make tables`: writes each table of docs/results.md from the records in outputs/.

A table stands between `<!-- name -->` and `<!-- end -->`. A missing record is an error.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_transfer.reports.tables import markdown
from benchmarks import (
    budget,
    embeddings,
    exports,
    hidden_groups,
    labelling,
    next_week,
    other_tasks,
    quality_tables,
    unpinned,
    usual_recipes,
)
from benchmarks.retention import tables as retention

ROOT = Path(__file__).resolve().parents[1]
PAGE, OUTPUTS = ROOT / "docs" / "results.md", ROOT / "outputs"
KEPT = OUTPUTS / "kept"
FORMS = {"error": "{:.1%}", "mean_class_error": "{:.1%}", "seconds": "{:.0f}", "peak_gb": "{:.1f}"}


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


def _formatted(rows: pd.DataFrame) -> pd.DataFrame:
    numbers = rows.select_dtypes("float")
    return rows.assign(**{k: rows[k].map(FORMS.get(k, "{:.3f}").format) for k in numbers})


def _drawn(name: str) -> pd.DataFrame:
    return pd.read_csv(OUTPUTS / "long" / f"{name}.csv", dtype=str)


def _rescalings() -> pd.DataFrame:
    rows = pd.read_csv(OUTPUTS / "small" / "results.csv").query("experiment == 'rescalings'")
    groups = rows.groupby(["dataset", "rescaling"], sort=False)
    means = groups.agg(seeds=("seed", "size"), nll=("nll", "mean"), seconds=("seconds", "mean"))
    return _formatted(means.reset_index())


def _uncertainty() -> pd.DataFrame:
    rows = pd.concat(map(pd.read_csv, sorted(KEPT.glob("uncertainty/*.csv"))))
    groups = rows.query("method == 'bnn_learned'").groupby(["dataset", "set", "temperature_scaled"])
    means = groups[["error", "ece", "coverage_90", "auroc"]].mean().reset_index()
    return _formatted(means).replace("nan", "")


def _figures(*names: str) -> pd.DataFrame:
    found = (_read(KEPT / "bench" / f"{name}.json")["figures"] for name in names)
    rows = [(measure, f"{value:.4g}") for figures in found for measure, value in figures.items()]
    return pd.DataFrame(rows, columns=["measure", "value"])


def _quality(table: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    return table(quality_tables.results(KEPT / "quality"))


def _tasks(task: str, *metrics: str) -> pd.DataFrame:
    return _formatted(other_tasks.table(KEPT / "tasks", task, *metrics))


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    **{name: partial(_drawn, name) for name in ("scores", "claims", "controls", "tuning")},
    **{table.__name__: partial(_quality, table) for table in quality_tables.TABLES},
    "recipes": partial(usual_recipes.table, KEPT / "recipes"),
    "unpinned": partial(unpinned.table, KEPT / "default"),
    **{name: partial(_figures, name) for name in ("inputs", "reading", "scaling", "memory", "run")},
    **{
        f"groups_{name}": partial(hidden_groups.table, KEPT / "groups", name)
        for name in hidden_groups.BACKBONES
    },
    "update": partial(_figures, "update", "step"),
    **{name: partial(_figures, name) for name in ("host", "penalty", "labelling", "embeddings")},
    "labels_needed": partial(labelling.errors, KEPT / "labelling"),
    "label_estimates": partial(labelling.estimates, KEPT / "labelling"),
    "few_embeddings": partial(embeddings.table, KEPT / "embeddings"),
    "forgetting": partial(retention.least_forgetting, KEPT / "retention"),
    **{
        name: partial(getattr(retention, name), KEPT / "retention")
        for name in ("operating_points", "convergence", "chain", "text", "few")
    },
    **{f"next_{job}": partial(next_week.table, KEPT / "next", job) for job in next_week.JOBS},
    "classes": partial(_tasks, "classification", "error", "nll", "ece"),
    "masks": partial(_tasks, "segmentation", "miou", "dice", "ece", "auroc"),
    "tags": partial(_tasks, "multilabel", "map", "f1", "ece"),
    "numbers": partial(_tasks, "regression", "mae", "rmse", "r2", "coverage"),
    "budget": lambda: _formatted(budget.table(KEPT / "budget")),
    "rescalings": _rescalings,
    "exports": partial(exports.table, KEPT / "exports"),
    "uncertainty": _uncertainty,
}


def filled(page: str) -> str:
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{markdown(TABLES[found[1]]())}\n<!-- end -->",
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    retention.figure(KEPT / "retention").savefig(KEPT / "retention" / "curves.png", dpi=110)
    other_tasks.figure(KEPT / "tasks").savefig(KEPT / "tasks" / "curves.png", dpi=110)
