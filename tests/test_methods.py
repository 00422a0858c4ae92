"""`method=` in all its forms, on each task, and what becomes of a prior that is given."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import TinyNet, colour_images, states, write_stripes
from torch import nn

import bayes_transfer as bt
from bayes_transfer.methods import pixel_layer, pixel_selection

SMALL = {"image_size": 16, "device": "cpu", "mixed_precision": False}


def labelled(task, per_class, seed):
    images, labels = colour_images(per_class, seed)
    tags = [[name] * (name != "blue") for name in labels]
    return images, {"multilabel": tags, "regression": images[..., 0].mean((1, 2))}.get(task, labels)


def fit(task="classification", **options):
    return bt.fit(labelled(task, 16, 0), task=task, **{"backbone": TinyNet()} | SMALL | options)


def is_good(model, task):
    """Far better than a constant answer, whose error is 2/3, mAP 1/3 and MAE 22."""
    scores = model.evaluate(labelled(task, 10, 1))
    if task == "regression":
        return scores["mae"] < 5
    return scores["map"] > 0.95 if task == "multilabel" else scores["error"] < 0.1


def moved(model):
    weight = model._state.posterior.samples[0].backbone.conv.weight
    return float((weight - TinyNet().conv.weight.detach()).norm())


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
@pytest.mark.parametrize("method", [None, "head", "finetune"])
def test_each_method_learns_each_task_and_its_model_can_be_updated(method, task, tmp_path):
    model = fit(task, method=method, out=tmp_path)
    assert is_good(model, task) and (moved(model) > 1e-3) == (method == "finetune")
    assert is_good(bt.load(tmp_path, backbone=TinyNet()).update(labelled(task, 2, 2)), task)


def test_the_default_for_a_few_masks_is_the_head(small_timm, tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_selection, "DEFAULT", small_timm)
    monkeypatch.setattr(pixel_layer, "STEPS", 60)
    data = write_stripes(tmp_path)
    options = {"task": "segmentation", "backbone": small_timm, "image_size": 32}
    default, head = bt.fit(data, **options), bt.fit(data, method="head", **options)
    assert states(default) == states(head) and default.evaluate(data)["miou"] > 0.8


def test_fine_tuning_takes_the_optimizer_the_rate_and_the_epochs_that_it_is_given():
    rates = []

    class Watched(torch.optim.AdamW):
        def step(self, closure=None):
            rates.append(self.param_groups[0]["lr"])
            return super().step(closure)

    model = fit(method=bt.FineTune(epochs=5, lr=0.02, optimizer=Watched), batch_size=8)
    trained_on = len(model._state.cache.fine_tuned)
    assert len(rates) == 5 * -(-trained_on // 8) == model.record["chosen"]["steps"]
    assert max(rates) == pytest.approx(0.02, rel=0.05) and rates[-1] < 0.002
    assert model.record["chosen"]["optimizer"] == "Watched" and moved(model) > 0.1


@dataclass(frozen=True)
class Ensemble:
    members: int = 2

    def fit(self, problem, prior=None):
        nets = [problem.network() for _ in range(self.members)]
        for number, net in enumerate(nets, 1):
            problem.train(net, torch.optim.Adam(net.parameters(), 0.02 * number), 60, prior=prior)
        return bt.Posterior(nets)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_method_of_ones_own_gives_an_ordinary_model(task, tmp_path):
    model, images = fit(task, method=Ensemble(), out=tmp_path), colour_images(2, 3)[0]
    assert is_good(model, task) and len(set(states(model))) == 2
    again = bt.load(tmp_path, backbone=TinyNet(), device="cpu")
    assert np.array_equal(again.predict(images).probs, model.predict(images).probs)
    assert again.record["settings"]["method"] == "Ensemble(members=2)"
    assert len(states(fit(task, method=Ensemble(1), out=tmp_path))) == 1


class Returns:
    def __init__(self, make):
        self.fit = lambda problem, prior: make(problem.network())


def widened(net):
    net.head = nn.Sequential(net.head, nn.Linear(3, 3))
    return bt.Posterior([net])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("fine-tune", "finetune"),
        (bt.FineTune, "pass an instance"),
        (Returns(lambda net: net), r"Return bt.Posterior\(\[net\]\)"),
        (Returns(widened), "changed the layers"),
    ],
)
def test_a_method_that_cannot_work_is_refused(method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(method=method)


class Spring(bt.Prior):
    def __init__(self, stiffness):
        self.mean, self.stiffness = {"conv.weight": TinyNet().conv.weight.detach()}, stiffness

    def precision(self, offsets):
        return {name: self.stiffness * offset for name, offset in offsets.items()}


def test_the_penalty_of_a_prior_is_half_the_squared_distance():
    weight = nn.Parameter(TinyNet().conv.weight.detach() + 0.5)
    penalty = Spring(3.0).penalty({"conv.weight": weight})
    penalty.backward()
    assert penalty.item() == pytest.approx(3 * 0.25 * weight.numel() / 2)
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 1.5))


@pytest.mark.parametrize("method", [None, Ensemble(1)])
def test_a_prior_of_ones_own_holds_the_weights(method):
    loose, stiff = (fit(method=method, prior=Spring(each)) for each in (1e-6, 1e6))
    assert moved(stiff) < moved(loose) / 5 and stiff.record["prior"]["fingerprint"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_prior_over_the_backbone_is_used_or_refused(task):
    prior = bt.GaussianPrior({"conv.weight": 2 * TinyNet().conv.weight}, 1e-3)
    model = fit(task, prior=prior)
    assert model.record["prior"]["fingerprint"] == prior.fingerprint
    assert moved(model) > 0.5 * TinyNet().conv.weight.norm()
    for method in ("head", "sgd_init"):
        with pytest.raises(ValueError, match="[Ll]eave (prior= out|out method=)"):
            fit(task, prior=prior, method=method)
