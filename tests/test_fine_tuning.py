"""A fine-tuned backbone learns, is judged on images that it never saw, and can be updated."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bayes_transfer as bt
from bayes_transfer.data.named import open_images
from bayes_transfer.methods import default, last_layer
from bayes_transfer.uncertainty import of_truth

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
    assert judged_on == len(TRAIN) - len(model._state.cache.fine_tuned)


def test_no_update_holds_out_an_image_that_it_was_fine_tuned_on(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    held, real = [], last_layer.fit_heads
    monkeypatch.setattr(last_layer, "fit_heads", lambda *a: held.extend(a[3]) or real(*a))
    updated = bt.load(tmp_path, backbone=network()).update(MORE)
    cache = updated._state.cache
    scored = {cache.seen.ids[row] for _, val in held for row in val}
    assert len(scored) > 100 and len(cache.fine_tuned) > 200 and not scored & set(cache.fine_tuned)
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
    cache = tuned._state.cache
    trained_on = np.array(cache.names)[np.isin(cache.seen.ids, list(cache.fine_tuned))]
    others = theirs.index.difference(trained_on)
    assert len(trained_on) > 200 and np.allclose(ours[trained_on], theirs[trained_on], atol=0)
    assert not np.allclose(ours[others], theirs[others], atol=0.01)


def test_it_is_tried_only_with_images_and_time_enough(monkeypatch):
    def verdict(images, groups=ALONE["groups"]):
        return bt.fit(images, backbone=network(), groups=groups, **SMALL).record["chosen"][
            "sampling"
        ]

    assert verdict(MORE, None) == "not tried: too few images"
    assert verdict(TRAIN, np.arange(300) // 10) == "not tried: too few groups or clusters"
    assert not verdict(TRAIN).startswith("not tried")
    monkeypatch.setattr(default, "CHEAP", 0)
    assert verdict(TRAIN).startswith("not tried: it needs time_budget=")
