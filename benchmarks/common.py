"""Timing, a synthetic prior, and the usual way to apply one."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.distributions import LowRankMultivariateNormal

from bayes_transfer import GaussianPrior


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(work: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds after a warm-up. Taking turns spreads a machine's drift over all of them."""
    times = [{name: seconds(each) for name, each in work.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in work}


def synthetic_prior(net: nn.Module, rank: int) -> GaussianPrior:
    """Time and memory do not depend on the values."""
    mean = dict(net.named_parameters())
    variance = {name: 1e-3 * (1 + torch.rand_like(w)) for name, w in mean.items()}
    factor = {name: 1e-3 * w.new_empty(rank, *w.shape).uniform_(-1, 1) for name, w in mean.items()}
    return GaussianPrior(mean, variance, factor)


def flatten(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors.values()])


def as_distribution(
    prior: GaussianPrior, device: torch.device, jitter: float = 0.0
) -> LowRankMultivariateNormal:
    """Built once and without argument checks, which is the usual recipe at its fastest."""
    factor = torch.cat([f.flatten(1) for f in prior.factor.values()], 1).T
    parts = flatten(prior.mean), factor, flatten(prior.variance) + jitter
    mean, factor, variance = (part.to(device) for part in parts)
    return LowRankMultivariateNormal(mean, factor, variance, validate_args=False)


def noisy_sgd_step(optimizer: torch.optim.SGD, num_data: int, temperature: float) -> None:
    """SGHMC as it is usually written: noise added to the gradients, then SGD with momentum."""
    for group in optimizer.param_groups:
        spread = (2 * (1 - group["momentum"]) * temperature / (num_data * group["lr"])) ** 0.5
        for weight in group["params"] if temperature else ():
            weight.grad.add_(torch.randn_like(weight), alpha=spread)
    optimizer.step()
