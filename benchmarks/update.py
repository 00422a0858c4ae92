"""What the prior and the sampler add to a step of ResNet-50 at rank 5."""

import copy
import time
import warnings
from contextlib import ExitStack
from itertools import product
from statistics import median
from typing import Any
from unittest.mock import patch

import timm
import torch
from torch import Tensor
from torch.nn import functional as F

from bayes_transfer import SGHMC
from bayes_transfer.networks.hardware import choose
from bayes_transfer.sampling import fused_cpu
from benchmarks.common import as_distribution, flatten, in_turns, noisy_sgd_step, synthetic_prior

RANK, N, LR, TEMPERATURE = 5, 1000, 1e-3, 1e-4
# Both passes read the weight, gradient, mean, variance and factor. The second also reads the
# momentum, and writes it and the weight.
COPIES_MOVED = 2 * (4 + RANK) + 3


def prior_and_update() -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):  # it has pages of deprecations
        import posteriors
    device = choose().device
    net = timm.create_model("resnet50", num_classes=0).to(device)
    prior, usual_net = synthetic_prior(net, RANK), copy.deepcopy(net)
    gaussian, usual_weights = as_distribution(prior, device), dict(usual_net.named_parameters())
    for weight in net.parameters():
        weight.grad = 1e-3 * torch.randn_like(weight)
    ours = SGHMC(net.named_parameters(), prior, LR, num_data=N, temperature=TEMPERATURE)
    sgd = torch.optim.SGD(usual_net.parameters(), LR, momentum=0.9)

    def autograd() -> None:
        sgd.zero_grad()
        (-gaussian.log_prob(flatten(usual_weights)) / N).backward()
        noisy_sgd_step(sgd, N, TEMPERATURE)

    def log_posterior(weights: dict[str, Tensor], _: Any) -> tuple[Tensor, Tensor]:
        ordered = {name: weights[name] for name in usual_weights}
        return gaussian.log_prob(flatten(ordered)) / N, torch.zeros(0)

    peer = posteriors.sgmcmc.sghmc.build(log_posterior, LR, temperature=TEMPERATURE / N)
    state = peer.init({name: w.detach().clone() for name, w in usual_weights.items()})
    a, b = torch.ones(2, COPIES_MOVED * prior.size // 3, device=device)
    times = in_turns(
        {
            "ours": ours.step,
            "memory traffic": lambda: a.add_(b),  # as many bytes, in one streaming operation
            "autograd": autograd,
            "posteriors": lambda: peer.update(state, None, inplace=True),
        },
        rounds=5,
    )
    ratios = {f"{name} / ours": times[name] / times["ours"] for name in ("autograd", "posteriors")}
    ratios["ours / memory traffic"] = times["ours"] / times["memory traffic"]
    return {f"{name}, ms": 1000 * value for name, value in times.items()} | ratios


def whole_step() -> dict[str, float]:
    """Both optimizers follow the same forward and backward pass, so its jitter cancels."""
    hardware, net = choose(), timm.create_model("resnet50", num_classes=0)
    prior = synthetic_prior(net, RANK)
    hardware.place(net)
    images = torch.randn(32, 3, 224, 224).to(hardware.device, memory_format=torch.channels_last)
    labels = torch.arange(32, device=hardware.device)

    def gradient() -> None:
        net.zero_grad()
        with hardware.autocast():
            loss = F.cross_entropy(net(images), labels)
        loss.backward()

    sgd = torch.optim.SGD(net.parameters(), LR, momentum=0.9, weight_decay=1e-4)
    ours = SGHMC(net.named_parameters(), prior, LR, num_data=N, temperature=TEMPERATURE)
    times = in_turns({"forward and backward": gradient, "SGHMC": ours.step, "SGD": sgd.step}, 2)
    ratio = (times["forward and backward"] + times["SGHMC"]) / (
        times["forward and backward"] + times["SGD"]
    )
    return {f"{name}, ms": 1000 * value for name, value in times.items()} | {
        "SGHMC step / SGD step": ratio
    }


def host_time(device: str = "cpu") -> dict[str, float]:
    """The host's time for a step over ResNet-50's 159 tensors, with new gradients each time.

    The tensors are cut to a few elements. On a CPU the arithmetic's calls are left out too, since
    there `foreach` is a loop over the tensors, and not the few launches that it is on a GPU.
    """
    net = timm.create_model("resnet50", num_classes=0)
    for weight in net.parameters():
        weight.data = weight.data[(slice(2),) * weight.ndim].clone()
    prior = synthetic_prior(net, RANK)
    weights = list(net.to(device).parameters())
    optimizers = {
        "SGHMC": SGHMC(net.named_parameters(), prior, LR, num_data=N, temperature=TEMPERATURE),
        "SGD": torch.optim.SGD(weights, LR, momentum=0.9, weight_decay=1e-4, foreach=True),
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    with ExitStack() as stubs:
        for name in ("_foreach_add", "_foreach_add_", "_foreach_mul_") * (device == "cpu"):
            stubs.enter_context(patch.object(torch, name, lambda first, *_, **__: first))
        for name in ("_project", "_update") * (device == "cpu"):
            stubs.enter_context(patch.object(fused_cpu, name, lambda *_: None))
        for _, (name, optimizer) in product(range(300), optimizers.items()):
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
            start = time.perf_counter()
            optimizer.step()
            times[name].append(time.perf_counter() - start)
    return {f"{name} on the host, ms": 1000 * median(each) for name, each in times.items()}
