"""Three tasks in a row with no old images, against training on all three together."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import bayes_transfer as bt
from bayes_transfer.bayes.updates import usual_scale
from benchmarks.retention import records
from benchmarks.retention.curves import TARGETS, TYPICAL
from benchmarks.retention.images import (
    NETWORKS,
    TARGET_BATCH,
    Classifier,
    Target,
    source_scores,
    target_scores,
)
from benchmarks.retention.methods import Case, Flat, body_of, source_prior

METHODS = ("kfac", "kfac, stronger", "together", "plain")
Trained = tuple[nn.Module, list[nn.Module]]  # the last body, and each task's head


def _in_turn(cases: Sequence[Case], prior: Any, weight: float) -> Trained:
    """At a `weight` of 1, the usual scale, the last task weighs as much as the new one."""
    net, heads = cases[0].start(), []
    for case in cases:
        net = net.for_classes(case.target.classes)
        given = prior or Flat(body_of(net))
        options: dict[str, Any] = {"lr": case.network.lr, "epochs": case.epochs, "seed": case.seed}
        posterior = bt.transfer(
            net,
            case.target.train,
            given,
            scale=usual_scale(given, case.examples) / weight,
            **options,
        )
        assert isinstance(posterior.module, Classifier)
        net, prior = posterior.module, prior and case is not cases[-1] and posterior.prior()
        heads.append(net.head)
    return net.body, heads


class _Pooled(Dataset[Any]):
    """The training images of several tasks, each with its task's number."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.sets = [case.target.train.dataset for case in cases]
        self.places = [
            (task, row) for task, case in enumerate(cases) for row in range(case.examples)
        ]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Any:
        task, row = self.places[index]
        pixels, label = self.sets[task][row]
        return (pixels, task), label


class _ManyHeads(nn.Module):
    """One body, and a head for each task."""

    def __init__(self, nets: Sequence[Classifier]) -> None:
        super().__init__()
        self.net, self.heads = (
            Classifier(nets[0].body, nn.Identity()),
            nn.ModuleList(net.head for net in nets),
        )

    def forward(self, pixels: Tensor, tasks: Tensor) -> Tensor:
        features = self.net(pixels)
        logits = nn.utils.rnn.pad_sequence([head(features).T for head in self.heads], True, -1e4)
        return logits[tasks, :, torch.arange(len(tasks))]


def _together(cases: Sequence[Case]) -> Trained:
    """Plain fine-tuning from the probes' heads, for as many steps as the three runs in turn."""
    net = _ManyHeads([case.with_new_probe(case.start()) for case in cases]).requires_grad_(True)
    pooled, first = DataLoader(_Pooled(cases), TARGET_BATCH), cases[0]
    flat = Flat(dict(net.net.named_parameters("net")))
    trained: Any = bt.transfer(
        net, pooled, flat, scale=1, epochs=first.epochs, lr=first.network.lr, seed=first.seed
    ).module
    return trained.net.body, list(trained.heads)


def _scored(network: str, seed: int, method: str) -> Iterator[records.Row]:
    spec = NETWORKS[network]
    cases = [Case(spec, Target.named(name, spec.size, seed), seed) for name in TARGETS]
    if method == "together":
        body, heads = _together(cases)
    else:
        prior = None if method == "plain" else source_prior(spec, "kfac")
        body, heads = _in_turn(cases, prior, TYPICAL[network] if method == "kfac, stronger" else 1)
    nets = [Classifier(copy.deepcopy(body), head) for head in heads]
    errors = {
        name: target_scores(net, case.target)["error"]
        for name, net, case in zip(TARGETS, nets, cases, strict=True)
    }
    yield errors | source_scores(nets[0], spec)


def run(out: Path, networks: Sequence[str], seeds: Sequence[int]) -> None:
    for seed, network, method in product(seeds, networks, METHODS):
        named = {"network": network, "seed": seed, "method": method}
        records.once(out / "chain.jsonl", named, partial(_scored, network, seed, method))
