"""The tables of `make bench-quality`, from its records."""

import json
from pathlib import Path

import pandas as pd

from bayes_transfer.reports.tables import markdown
from bayes_transfer.utils.checks import listing
from benchmarks.quality import FOLDER, MANY, OPPONENTS, SEEDS, runs

CASE = ["set", "a class"]


def results(folder: Path) -> pd.DataFrame:
    """Every run, or an error."""
    if missing := [run.path().stem for run in runs() if not run.path(folder).exists()]:
        raise FileNotFoundError(
            f"{folder} lacks {listing(missing)}. Wait for the other processes, or run it again."
        )
    rows = [
        json.loads(run.path(folder).read_text())
        | dict(zip([*CASE, "seed", "method"], run, strict=True))
        for run in runs()
    ]
    return pd.DataFrame(rows)


def _means(frame: pd.DataFrame, metric: str) -> pd.DataFrame:
    return frame.pivot_table(metric, CASE, "method", sort=False)


def _cells(frame: pd.DataFrame) -> pd.DataFrame:
    forms = {"error": "{:.1%}", "nll": " / {:.3f}", "seconds": " / {:.0f} s"}
    error, nll, seconds = (_means(frame, k).map(f.format, "ignore") for k, f in forms.items())
    return (error + nll + seconds).fillna("").reset_index()


def by_set(frame: pd.DataFrame) -> pd.DataFrame:
    return _cells(frame[frame.method.isin([*OPPONENTS, "default"])])


def against_the_best(frame: pd.DataFrame, method: str = "default") -> pd.DataFrame:
    """For each score, the opponent that does best by it on the test images."""
    rows = []
    for case, runs_ in frame.groupby(CASE, sort=False):
        row, ours = dict(zip(CASE, case, strict=True)), runs_[runs_.method == method]
        for metric, form in {"error": "{:+.1%} ± {:.1%}", "nll": "{:+.3f} ± {:.3f}"}.items():
            scores = runs_.pivot_table(metric, "seed", "method")
            best = scores[scores[list(OPPONENTS)].mean().idxmin()]
            row[metric] = form.format((gaps := scores[method] - best).mean(), gaps.sem())
        row["NLL lower by"] = f"{-gaps.mean() / best.mean():.0%}"
        steps = runs_[runs_.method == "fine_tuning"].steps.mean()
        row["time"] = f"{ours.seconds.mean() / (steps * ours.opponent_step_seconds.mean()):.0%}"
        row["fine-tuned"] = f"{sum('steps' in each for each in ours.chosen)} of {len(ours)}"
        checks = {"ECE": "ece", "if perfect": "ece_if_calibrated", "90% sets": "coverage_90"}
        rows.append(row | {name: f"{ours[key].mean():.3f}" for name, key in checks.items()})
    return pd.DataFrame(rows)


def equal_time(frame: pd.DataFrame) -> pd.DataFrame:
    """With the tuned fine-tune's training time as the default's `time_budget`."""
    return against_the_best(frame, "equal_time")


def lengths(frame: pd.DataFrame) -> pd.DataFrame:
    """The NLL on the spare images and on the test images, at each length that was tried."""
    rows = []
    for _, run in frame.dropna(subset="lengths").iterrows():
        row = run[CASE].to_dict() | {"rate": f"{run.rate:g}"}
        for tried in run.lengths:
            form = "**{}**" if tried["length"] == run.length else "{}"
            row[f"{tried['length']}×"] = form.format("{spare_nll:.3f} / {nll:.3f}".format(**tried))
        rows.append(row)
    return pd.DataFrame(rows)


def parts(frame: pd.DataFrame) -> pd.DataFrame:
    first = frame[(frame.seed == SEEDS[0]) & (frame["a class"] == MANY)]
    shown = _cells(first[~first.method.isin(["probe", "equal_time"])]).drop(columns="a class")
    return shown.set_index("set").T.rename_axis("method").reset_index()


TABLES = (by_set, against_the_best, equal_time, lengths, parts)

if __name__ == "__main__":
    print(*(markdown(table(results(FOLDER))) for table in TABLES), sep="\n")
