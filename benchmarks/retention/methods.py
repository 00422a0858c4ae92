"""The learned prior and its opponents. All are trained by `bt.transfer`, on the same batches."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import bayes_transfer as bt
from bayes_transfer.bayes import probe
from bayes_transfer.utils.files import cache_root
from bayes_transfer.utils.random import seeded
from bayes_transfer.utils.splits import folds
from benchmarks.retention.images import (
    EPOCHS,
    Classifier,
    Network,
    Target,
    features_of,
    pretrained,
    source_loaders,
)


class Flat(bt.Prior):
    """No prior at all, over the parameters that should train."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.mean = {name: weight.detach().clone() for name, weight in weights.items()}

    def offset(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def precision(self, offsets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: offset.new_zeros(()) for name, offset in offsets.items()}


def body_of(net: nn.Module) -> dict[str, Tensor]:
    return {k: w for k, w in net.named_parameters() if k.startswith("body.") and w.requires_grad}


def source_prior(network: Network, method: str) -> Any:
    """A prior from the ImageNet sample, learned once and shared by every target and seed."""
    file = cache_root() / "retention" / f"{network.name}-{network.size}-{method}.safetensors"
    return bt.learn_prior(
        pretrained(network), source_loaders(network.size)[0], method=method, out=file
    )


@dataclass(frozen=True)
class Case:
    """One network, one target set and one seed."""

    network: Network
    target: Target
    seed: int
    epochs: int = EPOCHS

    @property
    def examples(self) -> int:
        return len(self.target.train.dataset)  # type: ignore[arg-type]

    def start(self) -> Classifier:
        return pretrained(self.network).for_classes(self.target.classes)

    def train(self, net: nn.Module, prior: Any = None, scale: float = 1.0, **options: Any) -> Any:
        options = {"lr": self.network.lr, "epochs": self.epochs, "seed": self.seed} | options
        return bt.transfer(
            net, self.target.train, prior or Flat(body_of(net)), scale=scale, **options
        ).module

    def with_new_probe(self, net: Classifier) -> Classifier:
        features, labels = features_of(net, self.target.train)
        parts = features, labels.numpy(), self.target.classes
        precision = probe.choose_precision(*parts, folds(labels.numpy(), None, 0.2, self.seed, 3))
        return Classifier(net.body, probe.fit_head(*parts, precision))


# A method yields each network that one run gives, under its method's name and its strength.
Found = Iterator[tuple[str, float, Classifier]]


def _between(start: nn.Module, end: nn.Module, way: float) -> Any:
    """A copy of `start`, moved this share of the way to `end`."""
    between, there = copy.deepcopy(start), end.state_dict()
    for name, weight in between.named_parameters():
        weight.data.lerp_(there[name].to(weight), way)
    return between


def plain(case: Case, share: float) -> Found:
    """Fine-tuning at a share of the usual rate. The full rate also gives WiSE-FT's whole curve.

    WiSE-FT takes an interpolated head or a new probe, whichever has the lower validation NLL.
    """
    tuned = case.train(case.start(), lr=share * case.network.lr)
    yield "plain", share, tuned
    if share != 1:
        return
    frozen = case.with_new_probe(case.start())
    yield "frozen", 0.0, frozen
    for way in (0.2, 0.4, 0.6, 0.8):
        between = _between(frozen, tuned, way)
        features, labels = features_of(between, case.target.val)
        offered = between, case.with_new_probe(between)
        losses = [F.cross_entropy(net.head.cpu()(features), labels).item() for net in offered]
        yield "wise", way, offered[losses.index(min(losses))]


def longer(case: Case, times: float) -> Found:
    yield "longer", times, case.train(case.start(), epochs=times * case.epochs)


def early(case: Case, steps: float) -> Found:
    """Fine-tuning for few steps, with the whole schedule fitted into them."""
    yield "early", steps, case.train(case.start(), epochs=steps / len(case.target.train), lr=None)


def l2sp(case: Case, weight: float) -> Found:
    """`weight` multiplies half the squared distance from the start, beside the mean loss."""
    prior = bt.GaussianPrior(body_of(net := case.start()), 1 / (weight * case.examples))
    yield "l2sp", weight, case.train(net, prior)


def swag(case: Case, weight: float) -> Found:
    """SWAG, with the mean variance that L2-SP has at this weight."""
    prior = source_prior(case.network, "swag")
    yield (
        "swag",
        weight,
        case.train(case.start(), prior, 1 / (weight * case.examples * prior.mean_variance)),
    )


def _fisher(method: str) -> Callable[[Case, float], Found]:
    def run(case: Case, weight: float) -> Found:
        """`weight` multiplies the estimated KL on the source, beside the mean loss."""
        prior = source_prior(case.network, method)
        scale = prior.info["examples"] / (weight * case.examples)
        yield method, weight, case.train(case.start(), prior, scale)

    return run


class _Distilled(Classifier):
    """Learning without Forgetting (Li and Hoiem, ECCV 2016), at their temperature of 2.

    The distillation loss joins the backward pass through a hook on the features.
    """

    def __init__(self, net: Classifier, teacher: Classifier, weight: float) -> None:
        super().__init__(net.body, net.head)
        self.teacher, self.weight = copy.deepcopy(teacher).requires_grad_(False), weight

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.features(pixels)
        if self.training:
            with torch.no_grad():
                wanted = (self.teacher.eval()(pixels) / 2).log_softmax(1)
            found = (self.teacher.head(features) / 2).log_softmax(1)
            loss = 4 * self.weight * F.kl_div(found, wanted, reduction="batchmean", log_target=True)
            (pull,) = torch.autograd.grad(loss, features)
            features.register_hook(lambda grad: grad + pull)
        return self.head(features)  # type: ignore[no-any-return]


def lwf(case: Case, weight: float) -> Found:
    trained = case.train(_Distilled(case.start(), pretrained(case.network), weight))
    yield "lwf", weight, Classifier(trained.body, trained.head)


class LowRank(nn.Module):
    """LoRA (Hu et al., ICLR 2022) as a parametrization: W + BA, with B at zero."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        inputs = weight[0].numel()
        self.down = nn.Parameter((torch.rand(rank, inputs) * 2 - 1) / math.sqrt(inputs))
        self.up = nn.Parameter(torch.zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up @ self.down).view(weight.shape)


def lora(case: Case, lr: float) -> Found:
    """Rank 8 on every linear and convolutional layer. Its strength is its rate."""
    (net := case.start()).body.requires_grad_(False)
    with seeded(case.seed, "LoRA"):
        for layer in [m for m in net.body.modules() if isinstance(m, nn.Linear | nn.Conv2d)]:
            parametrize.register_parametrization(layer, "weight", LowRank(layer.weight, 8))
    yield "lora", lr, case.train(net, lr=lr)


METHODS: dict[str, Callable[[Case, float], Found]] = {
    "kfac": _fisher("kfac"),
    "plain": plain,
    "laplace": _fisher("laplace"),
    **{method.__name__: method for method in (longer, early, l2sp, swag, lwf, lora)},
}
