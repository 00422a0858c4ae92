"""The presets that test the paper: their source, their shared tuning and their controls."""

from pathlib import Path

import numpy as np
import pytest
from helpers import SOURCE, TinyNet
from scipy import stats
from victim import counting

from bayes_transfer.data import named
from bayes_transfer.experiments import estimate, jobs, planted
from bayes_transfer.experiments.campaign import Campaign
from bayes_transfer.experiments.plan import Plan
from bayes_transfer.experiments.study import Study
from bayes_transfer.reports import claims
from bayes_transfer.reports.paper import Paper
from bayes_transfer.reports.tables import paper
from bayes_transfer.training import chains

TINY = "image_size=32 steps=4 warm_up=1 batch_size=4 extend=0 weight_decay=1e-3 temperature=1e-3"


@pytest.mark.parametrize("preset", ["long", "day", "paper"])
def test_without_source_images_a_learned_prior_is_refused(preset, photos, small_timm, tmp_path):
    options = {"backbone": TinyNet(), "out": tmp_path, "n": 12}
    Study("classification", photos, preset, methods="sgd_init,l2sp", **options)
    with pytest.raises(ValueError, match="ImageNet, which is not in .*-p source"):
        Study("classification", photos, preset, methods="bnn_learned", **options)
    first = Plan(preset, tmp_path, str(photos), n=12, backbone=small_timm).jobs()[:1]
    with pytest.raises(ValueError, match="ImageNet, which is not in"):
        Campaign(first, tmp_path)


def test_seeds_share_the_first_ones_search_and_the_controls_are_drawn(
    photos, small_timm, tmp_path, monkeypatch
):
    options = {"backbone": small_timm, "source": str(photos / "held"), "source_settings": SOURCE}
    methods = "probe,sgd_init,sgd_learned"
    plan = Plan("long", tmp_path, str(photos), n=12, methods=methods, settings=TINY, **options)
    trained, real = [], chains.Chains._train

    def train(self, name, chain):
        trained.append((self.trainer.seed, len(chain.batches.data), chain.schedule.steps))
        return real(self, name, chain)

    monkeypatch.setattr(chains.Chains, "_train", train)
    monkeypatch.setattr(planted, "SEEDS", 2)
    monkeypatch.setattr(planted, "SETTINGS", planted.SETTINGS | {"variances": (1e-2,)})
    campaign = Campaign([job for job in plan.jobs() if job.experiment != "planted"], tmp_path)
    assert not campaign.run(jobs.InProcess())
    assert {seed for seed, images, _ in trained if images < 12} == {0}
    assert [run for run in trained if run[2] == 8] == [(0, 12, 8)]

    assert not (campaign := Campaign(plan.jobs(), tmp_path)).run(jobs.InProcess())
    results = campaign.results()
    tuned = results[results.method != "probe"].groupby("method")[["lr", "mean_variance"]]
    assert tuned.nunique().max().max() == 1 and results.run.is_unique
    assert results.moved.gt(0).equals(results.method != "probe")
    items = Paper(results, tmp_path).items()
    controls = items["controls"][1]().set_index("control")
    assert float(controls["error (points)"].iloc[-1].split()[0]) < -5  # the planted problem
    assert len(controls) == 3 and list(items["tuning"][1]().setting) == ["lr", "mean variance"]


def test_a_detectable_difference_is_found_four_times_in_five():
    least = claims.detectable(claims.PairedDifference(0, 1 / 3**0.5, 0, 3))
    draws = np.random.default_rng(0).normal(least, 1, (20_000, 3))
    assert (stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(
        0.8, abs=0.01
    )


def h100(architecture, task, size, batch, device):
    """The speed that docs/running.md assumes: ResNet-50 at 2,500 images a second, or 25 ms."""
    heavier = {"resnet18": 0.4, "resnet50": 1, "resnet101": 1.6}[architecture]
    heavier *= 1.5 if task == "segmentation" else 1
    return estimate.Cost(heavier * max(batch * (size / 224) ** 2 / 2500, 0.025), 10**8)


def test_a_day_covers_the_papers_tables_in_about_a_day(tmp_path, monkeypatch):
    day, whole = (Plan(name, tmp_path, simclr="simclr.pt").jobs() for name in ("day", "paper"))
    planned = {(j.arm, j["dataset"], j.n, variant.method) for j in day for variant in j.variants}
    for number in range(2, 14):
        arm = ["supervised", "resnet101", "simclr"][(number - 2) // 4]
        assert {(arm, r.dataset, r.n, r.method) for r in paper(number).itertuples()} <= planned
    kinds = [{(j.experiment, j.arm, j["dataset"]) for j in each} for each in (day, whole)]
    monkeypatch.setattr(estimate, "_trial", h100)
    assert kinds[0] == kinds[1] and 18 < estimate.dry_run(day).loc["total", "hours"] < 24


def test_the_estimated_hours_are_those_of_the_steps_that_are_really_taken(
    photos, small_timm, tmp_path, monkeypatch
):
    options = {"n": 12, "seeds": 0, "methods": "sgd_init,sgd_ensemble", "backbone": small_timm}
    plan = Plan("long", tmp_path, str(photos), settings=TINY, experiments="methods", **options)
    monkeypatch.setattr(estimate, "_trial", lambda *_: estimate.Cost(3600, 0))  # an hour a step
    with counting() as batches:
        assert not Campaign(plan.jobs(), tmp_path).run(jobs.InProcess())
    assert estimate.dry_run(plan.jobs()).loc["total", "hours"] == len(batches) > 4


def test_the_committed_long_records_are_found(samples, tmp_path, monkeypatch):
    kept = Path(__file__).resolve().parents[1] / "outputs" / "long"
    monkeypatch.setattr(named, "CIFAR10_1", tmp_path.as_uri())
    campaign = Campaign(Plan("long", tmp_path).jobs(), tmp_path)
    keys = {key for keys in campaign.keys.values() for key in keys}
    assert keys == {path.stem for path in kept.glob("runs/*.json")}
