"""An adapted backbone: that it learns, is judged on untaught images, and has a second week."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bayes_transfer as bt
from bayes_transfer.data.named import open_images
from bayes_transfer.default import adapting, posterior
from bayes_transfer.fitters import by_heads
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapting, "FEWEST_TO_JUDGE", 1000)
        return bt.fit(images, backbone=network(), **SMALL, **ALONE)


@pytest.fixture(scope="module")
def model():
    return bt.fit(TRAIN, backbone=network(), steps=300, **SMALL, **ALONE)


def test_it_beats_the_frozen_backbone_on_fresh_images(model):
    assert model.record["chosen"]["sampling"] == "kept"
    ours, theirs = (
        -np.log(of_truth(each.predict(TEST).probs, TEST.strata)) for each in (model, frozen(TRAIN))
    )
    assert ours.mean() < 0.95 * theirs.mean()
    assert stats.ttest_rel(ours, theirs, alternative="less").pvalue < 0.01
    judged_on = model.record["chosen"]["estimates"]["model"]["images"]
    assert judged_on == len(TRAIN) - len(model._fit.stock.taught)


def test_no_update_holds_out_a_taught_image(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    held, real = [], posterior.fit_heads
    monkeypatch.setattr(posterior, "fit_heads", lambda *a: held.extend(a[3]) or real(*a))
    updated = bt.load(tmp_path, backbone=network()).update(MORE)
    stock = updated._fit.stock
    scored = {stock.seen.ids[row] for _, val in held for row in val}
    assert len(scored) > 100 and len(stock.taught) > 200 and not scored & set(stock.taught)
    assert updated.evaluate(TEST)["nll"] < 1.05 * model.evaluate(TEST)["nll"]


def test_its_prior_brings_the_adapted_weights_from_site_to_site(model, tmp_path):
    wanted = model._fit.predictor.samples[0].backbone[0].weight
    moved = (wanted - network()[0].weight).norm()
    for site in (MORE.subset(np.arange(30)), MORE.subset(np.arange(30, 60))):
        model.prior().save(path := tmp_path / "prior.safetensors")
        model = bt.fit(site, prior=path, backbone=network(), **SMALL)
        assert model.record["chosen"]["head"] == "prior"
        assert (model._fit.predictor.samples[0].backbone[0].weight - wanted).norm() < moved / 20


def test_the_audit_of_taught_images_is_the_frozen_backbones(monkeypatch):
    labels = TRAIN.strata.copy()
    labels[FLIPPED] = (labels[FLIPPED] + 5) % 10
    noisy = replace(TRAIN, labels=labels)
    monkeypatch.setattr(by_heads, "lead", lambda *_: (1, 0))
    adapted = bt.fit(noisy, backbone=network(), steps=50, **SMALL, **ALONE)
    ours, theirs = (m.audit().set_index("path").probability for m in (adapted, frozen(noisy)))
    stock = adapted._fit.stock
    taught = np.array(stock.names)[np.isin(stock.seen.ids, list(stock.taught))]
    others = theirs.index.difference(taught)
    assert len(taught) > 200 and np.allclose(ours[taught], theirs[taught], atol=0)
    assert not np.allclose(ours[others], theirs[others], atol=0.01)


def test_it_is_tried_only_with_images_and_time_enough(monkeypatch):
    def verdict(images, groups=ALONE["groups"]):
        return bt.fit(images, backbone=network(), groups=groups, **SMALL).record["chosen"][
            "sampling"
        ]

    assert verdict(MORE, None) == "not tried: too few images"
    assert verdict(TRAIN, np.arange(300) // 10) == "not tried: too few groups or clusters"
    assert not verdict(TRAIN).startswith("not tried")
    monkeypatch.setattr(adapting, "CHEAP", 0)
    assert verdict(TRAIN).startswith("not tried: it needs time_budget=")
