"""The tables and the figure, from the records. Nothing here trains."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bayes_transfer.modules.scales import Trial, strongest
from bayes_transfer.utils.plots import NotebookFigure
from benchmarks.retention.records import read

NAMES = {
    "kfac": "Kronecker prior",
    "wise": "WiSE-FT",
    "plain": "other rates",
    "early": "early stopping",
    "l2sp": "L2-SP",
    "laplace": "diagonal Fisher",
    "swag": "SWAG",
    "lwf": "LwF",
    "lora": "LoRA",
}
NETWORKS = {"resnet": "ResNet-18", "vit": "ViT-Ti"}
MARGIN = 0.02  # of error, above plain fine-tuning's


def _means(runs: pd.DataFrame) -> pd.DataFrame:
    """Each point's mean over its seeds.

    Errors are paired with plain fine-tuning's, so that a point with fewer seeds still compares.
    """
    plain = runs.query("method == 'plain' and strength == 1").set_index("seed").error
    paired = runs.assign(error=runs.error - runs.seed.map(plain) + plain.mean())
    groups = paired.dropna(subset="error").groupby(["method", "strength"])
    means = groups[["error", "source_kl", "source_top5"]].mean()
    return means.assign(seeds=groups.size()).reset_index().sort_values("source_kl")


def _best_plain(points: pd.DataFrame) -> pd.Series:
    plain = points[points.method == "plain"]
    return plain.loc[plain.error.idxmin()]


def least_kl(points: pd.DataFrame, method: str) -> float:
    """The source's KL where a method's curve first comes within the margin of plain fine-tuning.

    Every curve runs from the frozen backbone to plain fine-tuning. Between its points it is taken
    to be straight in the root of the KL, which goes as the distance moved.
    """
    plain = _best_plain(points)
    curve = points[points.method.isin([method, "frozen"]) | (points.index == plain.name)]
    errors, roots = curve.error.to_numpy(), np.sqrt(curve.source_kl.clip(0).to_numpy())
    first = int(np.argmax(errors <= plain.error + MARGIN + 1e-9))
    pair = [first, max(first - 1, 0)]
    return float(np.interp(plain.error + MARGIN, errors[pair], roots[pair]) ** 2)


def least_forgetting(folder: Path) -> pd.DataFrame:
    """The first column has the fewest seeds behind any of a method's points."""
    columns, seeds = {}, []
    for (network, target), runs in read(folder / "curves.jsonl").groupby(["network", "target"]):
        points = _means(runs)
        kls = pd.Series({method: least_kl(points, method) for method in set(points.method)})
        kls["ratio"] = kls["kfac"] / kls.drop(["kfac", "frozen"]).min()
        columns[f"{NETWORKS[network]}, {target}"] = kls.map("{:.2g}".format)
        seeds.append(points.groupby("method").seeds.min())
    fewest = pd.concat(seeds).groupby("method").min().astype(str)
    rows = NAMES | {"ratio": "prior / best opponent"}
    table = pd.DataFrame({"seeds": fewest} | columns).reindex(rows).rename(rows)
    return table.fillna("").rename_axis("").reset_index()


def _chosen(runs: pd.DataFrame) -> pd.Series:
    """The run that `scale="auto"` takes among one seed's, from their validation images."""
    trials = {1 / run.strength: Trial(run.val_nll, [], 0.0) for run in runs.itertuples()}
    return runs[1 / runs.strength == strongest(trials)].iloc[0]


def operating_points(folder: Path) -> pd.DataFrame:
    rows = []
    for (network, target), runs in read(folder / "curves.jsonl").groupby(["network", "target"]):
        ours = [_chosen(each) for _, each in runs[runs.method == "kfac"].groupby("seed")]
        ways = {
            "frozen": runs[runs.method == "frozen"],
            "plain": runs[(runs.method == "plain") & (runs.strength == 1)],
            "prior": pd.DataFrame(ours),
        }
        row = {"network": NETWORKS[network], "target": target, "seeds": str(len(ours))}
        for measure, title in {"error": "error", "source_top5": "source top-5"}.items():
            row |= {f"{title}: {way}": f"{each[measure].mean():.1%}" for way, each in ways.items()}
        rows.append(row)
    return pd.DataFrame(rows)


def convergence(folder: Path) -> pd.DataFrame:
    """Plain fine-tuning and the prior, at the usual length → for longer, with the same seed."""
    usual, rows = read(folder / "curves.jsonl").query("seed == 0"), []
    usual = usual.set_index(["network", "target", "method", "strength"])
    for (network, target), runs in read(folder / "longer.jsonl").groupby(["network", "target"]):
        row = {"network": NETWORKS[network], "target": target}
        for run in runs.itertuples():
            name, key = (
                ("prior", ("kfac", run.strength))
                if run.method == "kfac"
                else ("plain", ("plain", 1))
            )
            short = usual.loc[(network, target, *key)]
            row[f"{name}: error"] = f"{short.error:.1%} → {run.error:.1%}"
            row[f"{name}: source KL"] = f"{short.source_kl:.2f} → {run.source_kl:.2f}"
        rows.append(row)
    return pd.DataFrame(rows)


def _averaged(runs: pd.DataFrame, by: list[str], forms: dict[str, str]) -> pd.DataFrame:
    groups = runs.groupby(by)
    columns = {name: groups[name].mean().map(form.format) for name, form in forms.items()}
    return pd.DataFrame({"seeds": groups.size(), **columns}).reset_index()


def chain(folder: Path) -> pd.DataFrame:
    runs, tasks = read(folder / "chain.jsonl"), ["blood", "beans", "trash"]
    forms = dict.fromkeys([*tasks, "mean", "source_top5"], "{:.1%}")
    runs = runs.assign(mean=runs[tasks].mean(axis=1), network=runs.network.map(NETWORKS))
    return _averaged(runs, ["network", "method"], forms)


def text(folder: Path) -> pd.DataFrame:
    forms = {"error": "{:.1%}", "nll": "{:.2f}", "source_error": "{:.1%}", "source_kl": "{:.3f}"}
    return _averaged(read(folder / "text.jsonl"), ["trained", "weight"], forms)


def few(folder: Path) -> pd.DataFrame:
    """Each method's error and NLL, as means over the seeds."""
    groups = read(folder / "few.jsonl").groupby(["target", "shots", "method"], sort=False)
    means = groups[["error", "nll"]].mean()
    cells = (means.error.map("{:.1%}".format) + means.nll.map(" / {:.2f}".format)).unstack()
    seeds = groups.size().unstack().min(axis=1).astype(int)
    return cells.assign(seeds=seeds).rename_axis(["target", "a class"]).reset_index()


def figure(folder: Path) -> Figure:
    """The target's error against the source's KL, for each network and target."""
    runs = read(folder / "curves.jsonl")
    networks, targets = sorted(set(runs.network)), list(dict.fromkeys(runs.target))
    drawn = NotebookFigure(
        figsize=(4 * len(targets), 3.1 * len(networks) + 0.7), layout="constrained"
    )
    axes, lines = drawn.subplots(len(networks), len(targets), squeeze=False), {}
    for (network, target), each in runs.groupby(["network", "target"]):
        axis, points = axes[networks.index(network), targets.index(target)], _means(each)
        for colour, (method, name) in enumerate(NAMES.items()):
            curve, width = points[points.method == method], 2.8 if method == "kfac" else 1
            (lines[name],) = axis.plot(
                curve.source_kl,
                100 * curve.error,
                "o-",
                color=f"C{colour}",
                linewidth=width,
                markersize=4,
            )
        best, frozen = _best_plain(points).error, points[points.method == "frozen"].error.iloc[0]
        lines["frozen backbone (KL 0)"] = axis.axhline(100 * frozen, color="grey", linestyle=":")
        lines["within 2 points of plain"] = axis.axhspan(
            100 * best, 100 * (best + MARGIN), color="0.9"
        )
        axis.set(
            xscale="log",
            xlabel="source KL",
            ylabel="target error, %",
            title=f"{NETWORKS[network]}, {target}",
        )
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.xaxis.set_minor_formatter(NullFormatter())
    for axis in axes.flat:
        axis.set_visible(axis.has_data())
    drawn.legend(lines.values(), lines, loc="outside lower center", ncols=2 * len(targets))
    return drawn
