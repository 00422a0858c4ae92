"""A fine-tuned backbone learns, is judged on images that it never saw, and can be updated."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bayes_transfer as bt
from bayes_transfer.data.named import open_images
from bayes_transfer.data.seen import Use
from bayes_transfer.methods import default, last_layer, stages
from bayes_transfer.uncertainty import of_truth
from bayes_transfer.utils import checkpoints, progress

SMALL = {"image_size": 8, "augment": False, "mixed_precision": False}
ALONE = {"groups": np.arange(300)}  # or the clusters of the writers would be held out whole
DIGITS = open_images("digits", "train")
# Shuffled, since the digits come in the order of their writers.
ROWS = np.random.default_rng(0).permutation(len(DIGITS))
TRAIN, MORE, TEST = (DIGITS.subset(rows) for rows in np.split(ROWS, [300, 400]))
FLIPPED = np.arange(0, 300, 20)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU())


def frozen(images):
    return bt.fit(images, backbone=network(), method="head", **SMALL, **ALONE)


def trained_on_first(model):
    """The ids of the images that were not held out from the first stages."""
    seen = model._state.cache.seen
    return set(np.array(seen.ids)[seen.used_for(Use.FINE_TUNING)])


@pytest.fixture(scope="module")
def model():
    return bt.fit(TRAIN, backbone=network(), steps=800, **SMALL, **ALONE)


def test_it_beats_the_frozen_backbone_on_fresh_images(model):
    assert model.record["chosen"]["sampling"] == "kept"
    ours, theirs = (
        -np.log(of_truth(each.predict(TEST).probs, TEST.strata)) for each in (model, frozen(TRAIN))
    )
    assert ours.mean() < 0.85 * theirs.mean()
    assert stats.ttest_rel(ours, theirs, alternative="less").pvalue < 0.01
    judged_on = model.record["chosen"]["estimates"]["model"]["images"]
    assert judged_on == len(TRAIN) - len(trained_on_first(model))


def test_no_update_holds_out_an_image_that_it_was_fine_tuned_on(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    held, real = [], last_layer.fit_heads
    monkeypatch.setattr(last_layer, "fit_heads", lambda *a: held.extend(a[3]) or real(*a))
    updated = bt.load(tmp_path, backbone=network()).update(MORE)
    cache = updated._state.cache
    scored = {cache.seen.ids[row] for _, val in held for row in val}
    assert len(scored) > 100 and len(first := trained_on_first(model)) > 200 and not scored & first
    assert updated.evaluate(TEST)["nll"] < 1.05 * model.evaluate(TEST)["nll"]


def test_its_prior_brings_the_fine_tuned_weights_from_site_to_site(model, tmp_path):
    wanted = model._state.posterior.samples[0].backbone[0].weight
    moved = (wanted - network()[0].weight).norm()
    for site in (MORE.subset(np.arange(30)), MORE.subset(np.arange(30, 60))):
        model.prior().save(path := tmp_path / "prior.safetensors")
        model = bt.fit(site, prior=path, backbone=network(), **SMALL)
        assert model.record["chosen"]["head"] == "prior"
        assert (model._state.posterior.samples[0].backbone[0].weight - wanted).norm() < moved / 20


def test_the_audit_of_fine_tuning_images_is_the_frozen_backbones():
    labels = TRAIN.strata.copy()
    labels[FLIPPED] = (labels[FLIPPED] + 5) % 10
    noisy = replace(TRAIN, labels=labels)
    tuned = bt.fit(noisy, backbone=network(), method="finetune", steps=50, **SMALL, **ALONE)
    ours, theirs = (m.audit().set_index("path").probability for m in (tuned, frozen(noisy)))
    assert np.allclose(ours[theirs.index], theirs, atol=0)


def test_it_is_tried_only_with_images_and_time_enough(monkeypatch):
    def verdict(images, groups=ALONE["groups"]):
        return bt.fit(images, backbone=network(), groups=groups, **SMALL).record["chosen"][
            "sampling"
        ]

    assert verdict(MORE, None) == "not tried: too few images"
    assert verdict(TRAIN, np.arange(300) // 10) == "not tried: too few groups or clusters"
    assert not verdict(TRAIN).startswith("not tried")
    monkeypatch.setattr(default, "TRIAL_SECONDS", 0)
    assert verdict(TRAIN).startswith("not tried: it needs time_budget=")


def test_every_image_trains_the_backbone_and_memorising_them_flatters_no_estimate():
    """The labels are random, so an honest estimate is chance, however well they are learned."""
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 255, (100, 8, 8, 3), dtype=np.uint8), rng.integers(0, 2, 100)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 16), nn.Tanh())
    options = SMALL | {"groups": range(100), "val_fraction": 0.4}
    model = bt.fit((images, labels), backbone=net, method=bt.FineTune(80, 3e-3), **options)
    held = ~model._state.cache.seen.used_for(Use.FINE_TUNING)
    right = np.array(model.predict(images).labels) == labels
    assert held.sum() >= 30 and right[held].mean() > 0.9
    assert model.evaluate()["error"] > 0.3
    again = model.update((rng.integers(0, 255, (4, 8, 8, 3), dtype=np.uint8), [0, 1, 0, 1]))
    assert again.evaluate()["error"] > 0.3
    with pytest.warns(UserWarning, match="fine-tuned on 1 of the removed"):
        model.update(remove=[images[np.flatnonzero(held)[0]]])


def test_it_stops_early_if_nothing_is_gained_and_goes_on_if_something_is(monkeypatch):
    lengths, real = [], stages.Stages.run
    monkeypatch.setattr(stages.Stages, "run", lambda *a: lengths.append(a[2]) or real(*a))
    bt.fit(
        TRAIN, backbone=network(), method=default.Default(bt.FineTune(lr=0.01)), **SMALL, **ALONE
    )
    first, second, third, _ = lengths
    assert second == 3 * first and third > 2 * second
    lengths.clear()
    idle = default.Default(bt.FineTune(optimizer=lambda groups, lr: Idle(groups, lr=lr)))
    model = bt.fit(TRAIN, backbone=network(), method=idle, **SMALL, **ALONE)
    assert lengths == [first, first] and not model._state.cache.fine_tuned


class Idle(torch.optim.SGD):
    def step(self, closure=None):
        pass


def test_it_goes_on_under_an_earlier_models_posterior(model):
    tuned = bt.fit(MORE, prior=model, backbone=network(), method=bt.FineTune(3), **SMALL)
    alone = bt.fit(MORE, backbone=network(), method=bt.FineTune(3), **SMALL)
    before, after = (m._state.posterior.samples[0].backbone[0].weight for m in (model, tuned))
    assert 0 < (after - before).norm() < (after - network()[0].weight).norm()
    assert tuned.evaluate(TEST)["nll"] < 0.8 * alone.evaluate(TEST)["nll"]


def test_later_images_of_groups_that_the_backbone_memorised_flatter_no_estimate():
    """Each patient's label is random, so nothing can be learned about a new one."""
    rng = np.random.default_rng(0)
    looks, labels = rng.integers(0, 256, (60, 8, 8, 3)), rng.integers(0, 2, 60)
    patients = np.arange(60).repeat(4)

    def shots():
        noisy = looks[patients] + rng.normal(0, 40, (240, 8, 8, 3))
        return noisy.clip(0, 255).astype(np.uint8), labels[patients]

    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 16), nn.Tanh())
    model = bt.fit(shots(), backbone=net, groups=patients, method=bt.FineTune(40, 3e-3), **SMALL)
    updated = model.update(shots(), groups=patients)
    before, after = (m.record["chosen"]["estimates"]["model"] for m in (model, updated))
    assert after["images"] == before["images"] and after["nll"] > 0.6


def test_the_audit_judges_a_label_that_is_newer_than_the_fine_tuning(model):
    threes = np.flatnonzero(TRAIN.strata == 3)
    pictures = [TRAIN.pictures[row].open() for row in threes]
    table = model.update((pictures, [33] * len(threes))).audit()
    assert table.probability[table.label == 33].median() > 0.3
    assert set(table.suggested) <= set(table.label)


def test_the_record_names_an_optimizer_that_is_given_with_its_settings():
    method = bt.FineTune(1, optimizer=partial(torch.optim.SGD, momentum=0.9))
    model = bt.fit(MORE, backbone=network(), method=method, **SMALL)
    assert model.record["chosen"]["optimizer"] == "SGD"


def test_a_resumed_fit_counts_the_seconds_before_its_interruption(tmp_path, monkeypatch):
    """The clock is a stand-in, on which only a step takes time."""
    clock = SimpleNamespace(now=0, stop=None)
    clock.monotonic = clock.perf_counter = clock.process_time = lambda: clock.now
    for module in (checkpoints, progress):
        monkeypatch.setattr(module, "time", clock)

    class Slow(torch.optim.SGD):
        def step(self, closure=None):
            if clock.now == clock.stop:
                raise KeyboardInterrupt
            clock.now += 1

    def steps(out):
        options = {"time_budget": 120, "checkpoint_every": 20, "out": tmp_path / out}
        method = bt.FineTune(optimizer=Slow)
        model = bt.fit(TRAIN, backbone=network(), method=method, **options, **SMALL, **ALONE)
        return model.record["chosen"]["steps"]

    whole = steps("whole")
    clock.stop = clock.now + 22
    with pytest.raises(KeyboardInterrupt):
        steps("resumed")
    clock.stop = None
    assert 60 < whole <= 120 and steps("resumed") == whole


def test_a_group_that_holds_most_of_the_images_is_trained_on():
    """Such a group fills a fold, and with some of these seeds the first."""
    groups = np.r_[np.zeros(180, int), 1 + np.arange(120) // 30]
    for seed in range(4):
        model = bt.fit(
            TRAIN,
            backbone=network(),
            method=bt.FineTune(epochs=1),
            groups=groups,
            seed=seed,
            **SMALL,
        )
        ids, trained = model._state.cache.seen.ids, trained_on_first(model)
        assert set(ids[:180]) <= trained and len(trained) <= 270
