"""The plan, its executors, and the figures and tables."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from helpers import OWN_METHOD, SETTINGS, SOURCE, free_port
from scipy import stats

from bayes_transfer.data import named
from bayes_transfer.experiments import estimate, jobs
from bayes_transfer.experiments.campaign import Campaign
from bayes_transfer.experiments.plan import Plan
from bayes_transfer.experiments.presets import get_preset
from bayes_transfer.methods.full_network import FullNetwork
from bayes_transfer.reports import claims
from bayes_transfer.reports.paper import Paper
from bayes_transfer.training import chains, search
from bayes_transfer.utils.checkpoints import locked

SCORES = ["dataset", "method", "n", "seed", "error", "nll", "ece", "run"]


@pytest.mark.parametrize(
    ("dataset", "batch"), [("cifar10", 128), ("cifar100", 128), ("flowers", 16), ("pets", 32)]
)
def test_the_paper_preset_has_the_classification_appendixs_values(dataset, batch):
    preset = get_preset("paper", "classification", dataset)
    r, s = preset.recipe, preset.source
    assert (r.steps, r.batch_size, r.momentum, r.chains, len(preset.seeds)) == (
        30_000,
        batch,
        0.9,
        5,
        5,
    )
    assert (r.image_size, r.image_size / r.test_crop, r.flip) == (224, 256, True)
    assert r.exact_crops and s.exact_crops and s.distort
    assert (r.head, r.batchnorm, r.head_lr_factor, preset.sampler) == ("new", "train", 1, "sghmc")
    assert r.lr == pytest.approx([1e-4, 3.162e-4, 1e-3, 3.162e-3, 1e-2, 3.162e-2, 0.1], rel=1e-3)
    assert (
        r.weight_decay == pytest.approx([0, *np.geomspace(1e-6, 1e-2, 7)]) and r.divide_decay_by_lr
    )
    assert r.temperature == pytest.approx(np.geomspace(1, 1e-8, 8))
    assert (s.burn_in, s.cycles, s.cycle_steps, s.batch_size, s.center) == (
        50,
        10,
        200,
        128,
        "swag",
    )


@pytest.mark.parametrize(("dataset", "size", "lr"), [("voc", 513, 0.01), ("cityscapes", 768, 0.1)])
def test_the_paper_preset_has_the_segmentation_appendixs_values(dataset, size, lr):
    preset = get_preset("paper", "segmentation", dataset)
    r = preset.recipe
    assert (r.image_size, r.lr, r.batch_size, r.steps) == (size, (lr,), 16, 30_000)
    assert (r.schedule, r.nesterov, r.momentum, preset.sampler) == ("polynomial", True, 0.9, "sgld")
    assert (r.weight_decay, r.divide_decay_by_lr, r.temperature) == ((1e-4,), False, (2e-8,))


def test_the_paper_plan_covers_every_cell_of_the_papers_error_tables(tmp_path):
    from bayes_transfer.reports.tables import paper

    planned = {
        (job.arm, job["dataset"], job.n, variant.method)
        for job in Plan("paper", tmp_path, simclr="checkpoint.pt").jobs()
        for variant in job.variants
    }
    for number in range(2, 14):
        arm = ["supervised", "resnet101", "simclr"][(number - 2) // 4]
        assert {(arm, r.dataset, r.n, r.method) for r in paper(number).itertuples()} <= planned


def test_shards_cover_every_job_once(tmp_path):
    everything = Plan("small", tmp_path).jobs()
    shares = [job for i in range(1, 17) for job in jobs.shard_of(everything, f"{i}/16")]
    assert sorted(map(str, shares)) == sorted(map(str, everything))
    with pytest.raises(ValueError, match="1/16 to 16/16"):
        jobs.shard_of(everything, "0/16")


@pytest.fixture
def plan(photos, small_timm, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # sums depend on the thread count
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    options = {
        "backbone": small_timm,
        "settings": SETTINGS,
        "source_settings": SOURCE,
        "device": "cpu",
    }
    yield Plan(
        "quick",
        tmp_path / "out",
        str(photos),
        n=12,
        seeds="0,1",
        methods="sgd_init,bnn_learned",
        **options,
    )
    torch.set_num_threads(before)


def carry_out(plan, executor=None):
    campaign = Campaign(plan.jobs(), plan.out)
    failed = campaign.run(executor or jobs.InProcess())
    return campaign.results(), failed


def afresh(plan, monkeypatch):
    """The same plan, with nothing to reuse."""
    monkeypatch.setenv("BAYES_TRANSFER_CACHE", str(plan.out.with_name("other-cache")))
    return replace(plan, out=plan.out.with_name("other"))


def test_methods_share_chains_and_the_dry_run_counts_them(plan, monkeypatch):
    grids = " lr=0.001,0.003 weight_decay=1e-4,1e-3,1e-2 temperature=1e-6,1e-4"
    plan = replace(plan, seeds=0, methods="all", settings=SETTINGS + grids)
    trained, real, grid_search = [], chains.Chains._train, search.grid_search
    monkeypatch.setattr(
        chains.Chains, "_train", lambda s, name, *a: trained.append(name) or real(s, name, *a)
    )
    monkeypatch.setattr(search, "grid_search", lambda score, grid, extend: grid_search(score, grid))
    results, failed = carry_out(plan)
    assert not failed and len(results) == 13 and len(trained) == len(set(trained))
    runs = len(trained) + 1  # the default's fit counts as one, and trains no chain on 12 images
    assert estimate.dry_run(plan.jobs()).loc["total", "training runs"] == runs
    by_method = results.set_index("method")
    assert by_method.error["tempered_learned"] == by_method.error["sgd_learned"]
    assert by_method.nll["tempered_learned"] != by_method.nll["sgd_learned"]
    assert by_method.temperature["cycles_learned"] == 0 < by_method.temperature["bnn_learned"]
    assert [p.parent.name for p in plan.out.parent.rglob("*.safetensors")] == ["priors"] * 3


def test_a_failed_run_is_recorded_and_the_rest_go_on(plan, monkeypatch):
    real = FullNetwork.fit
    with monkeypatch.context() as patch:
        patch.setattr(FullNetwork, "fit", lambda s, *a: real(s, *a) if s.samples else 1 / 0)
        results, failed = carry_out(plan)
    errors = [json.loads(path.read_text())["error"] for path in plan.out.glob("failures/*")]
    assert len(failed) == len(errors) == 2 and "ZeroDivisionError" in errors[0]
    assert list(results.method) == ["bnn_learned"] * 2
    results, failed = carry_out(plan)
    assert len(results) == 4 and not failed and not list(plan.out.glob("failures/*"))


def test_records_alone_are_enough_on_another_machine(plan, monkeypatch):
    first, _ = carry_out(plan)
    afresh(plan, monkeypatch)
    monkeypatch.setattr(chains.Chains, "_train", None)
    again, failed = carry_out(plan)
    assert again.equals(first) and not failed


HOLD = """
import filelock, sys
with filelock.FileLock(sys.argv[1]):
    print(flush=True)
    input()
"""


def test_a_job_that_another_process_holds_is_left_until_it_dies(plan):
    first, second = plan.jobs()
    with locked(first.lock):
        pass
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, first.lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        seeds_before = []

        def kill_once_the_rest_is_done():
            wait_for(lambda: len(list(plan.out.glob("runs/*.json"))) >= 2)
            seeds_before.extend(
                json.loads(p.read_text())["seed"] for p in plan.out.glob("runs/[!.]*.json")
            )
            holder.kill()

        threading.Thread(target=kill_once_the_rest_is_done).start()
        results, failed = carry_out(plan)
    assert set(seeds_before) == {second.seed} and len(results) == 4 and not failed


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_worker_processes_give_the_local_results(plan, monkeypatch):
    local, _ = carry_out(plan)
    with jobs.executor_for(workers=2) as executor:
        found, failed = carry_out(afresh(plan, monkeypatch), executor)
    assert not failed and found[SCORES].equals(local[SCORES])


def test_a_dask_cluster_that_loses_a_worker_gives_the_local_results(plan, monkeypatch, tmp_path):
    (own := tmp_path / "own").mkdir()  # which is not the workers' folder
    (own / "for_dask.py").write_text(OWN_METHOD)
    monkeypatch.syspath_prepend(own)
    plan = replace(plan, methods="bnn_learned,for_dask:Mine")
    local, _ = carry_out(plan)
    plan = replace(plan, checkpoint_every=0)
    plan, port, dask = (
        afresh(plan, monkeypatch),
        free_port(),
        Path(sys.executable).with_name("dask"),
    )
    address = f"tcp://127.0.0.1:{port}"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [dask, "worker", address, "--nthreads", "1", *loopback]
    commands = [[dask, "scheduler", "--port", str(port), *loopback], worker, worker]
    cluster = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    killed = []

    def workers():
        """Each stock worker is a daemon, which its nanny starts."""
        return [child for nanny in cluster[1:] for child in psutil.Process(nanny.pid).children()]

    def busy():
        def holds_work(process):
            paths = (file.path.removeprefix(str(tmp_path)) for file in process.open_files())
            return any("/work/" in path for path in paths)

        return list(filter(holds_work, workers()))

    def kill_a_busy_worker():
        wait_for(lambda: any(tmp_path.glob("other-cache/work/*/*/checkpoint/state.pt")))
        wait_for(lambda: killed.extend(busy()[:1]) or killed)
        killed[0].kill()

    try:
        with jobs.executor_for(scheduler=address) as executor:
            executor._client.wait_for_workers(2, timeout=120)
            threading.Thread(target=kill_a_busy_worker, daemon=True).start()
            found, failed = carry_out(plan, executor)
    finally:
        for process in [*workers(), *cluster]:
            process.kill()
        for process in cluster:
            process.wait()
    assert killed and not failed and found[SCORES].equals(local[SCORES])


def test_what_is_lacking_is_listed_and_never_drawn(plan, monkeypatch, tmp_path, photos):
    root = Path(os.environ["BAYES_TRANSFER_DATA"]) / "cifar10"
    root.mkdir(parents=True)
    for split in ("train", "test"):
        pixels = np.random.default_rng(len(split)).integers(0, 256, (30, 32, 32, 3), dtype=np.uint8)
        np.savez(
            root / f"{split}.npz",
            images=pixels,
            labels=np.arange(30) % 10,
            classes=named.CIFAR10_CLASSES,
        )
    monkeypatch.setattr(named, "CIFAR10_1", tmp_path.as_uri())
    experiments = "methods,rescalings,ranks,scales,kinds,directions,segmentation"
    plan = replace(
        plan,
        dataset="cifar10,cityscapes",
        experiments=experiments,
        n=20,
        source_settings=SOURCE + " head_steps=2",
    )

    def draw(plan):
        campaign = Campaign(plan.jobs(), plan.out)
        assert not campaign.run(jobs.InProcess())
        made, missing = Paper(campaign.results(), plan.out, campaign.lacking()).draw()
        return made, dict(missing.values)

    made, missing = draw(plan)
    assert {
        "figure_2a",
        "figure_2b",
        "figure_6",
        "figure_8",
        "figure_9",
        "table_17",
        "claims",
    } < set(made)
    assert len({*made, *missing} & {f"table_{i}" for i in range(1, 18)}) == 17
    assert (
        "SimCLR" in missing["table_10"]
        and "cityscapes" in missing["table_15"]
        and "cifar10.1" in missing["figure_4"]
    )
    assert {p.suffix for p in plan.out.glob("table_2.*")} == {".csv", ".md", ".tex"}
    assert {p.suffix for p in plan.out.glob("figure_6.*")} == {".png", ".pdf"}
    assert not [*plan.out.glob("table_10.*"), *plan.out.glob("figure_4.*")]
    table = pd.read_csv(plan.out / "table_2.csv", dtype=str).set_index(["source", "n"])
    assert table.sgd_init["theirs: Shwartz-Ziv et al. 2022, resnet50 supervised", "1000"] == "36.5"
    errors = (
        pd.read_csv(plan.out / "results.csv")
        .query("experiment == 'methods' and method == 'sgd_init'")
        .error
    )
    assert table.sgd_init.iloc[0] == f"{100 * errors.mean():.1f} ± {100 * errors.sem():.1f}"

    np.save(tmp_path / "cifar10.1_v4_data.npy", pixels)
    np.save(tmp_path / "cifar10.1_v4_labels.npy", np.arange(30) % 10)
    made, _ = draw(
        replace(plan, experiments="methods", seeds=0, simclr=plan.backbone, resnet101=plan.backbone)
    )
    assert {
        "figure_3",
        "figure_4",
        "figure_7",
        "table_6",
        "table_10",
        "table_14",
        "table_17",
    } < set(made)


def test_a_verdict_is_a_paired_t_test():
    rng = np.random.default_rng(0)
    base = rng.normal(size=6)
    for shift, verdict in ((-0.3, "held"), (0.0, "not shown"), (0.3, "reversed")):
        other = base + shift + 0.1 * np.array([1, -1, 2, -2, 0.5, -0.4])
        rows = [
            {"dataset": "d", "seed": seed, "n": n, "method": method, "nll": value + n}
            for method, values in (("a", other), ("b", base))
            for seed, value in enumerate(values)
            for n in (10, 100)
        ]
        gap = claims.paired(pd.DataFrame(rows), "a", "b", "nll")
        interval = stats.ttest_rel(other, base).confidence_interval()
        assert (gap.mean - gap.reach, gap.mean + gap.reach) == pytest.approx(interval)
        assert claims.verdict(gap) == verdict


def test_the_committed_records_are_found_by_the_present_plan(samples, tmp_path, monkeypatch):
    """A change to what names a run would silently orphan hours of results."""
    kept = Path(__file__).resolve().parents[1] / "outputs" / "small"
    monkeypatch.setattr(named, "CIFAR10_1", tmp_path.as_uri())
    campaign = Campaign(Plan("small", tmp_path, "cifar10").jobs(), tmp_path)
    recorded = pd.read_csv(kept / "results.csv", dtype=str).query("dataset == 'cifar10'").run
    assert len(recorded) > 50 and set(recorded) <= {
        key for keys in campaign.keys.values() for key in keys
    }
