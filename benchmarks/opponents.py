"""What an expert would do instead: a linear probe, and a tuned fine-tune.

They get more than the default does: besides all its training images, up to 200 spare ones, on
which their rates and lengths are searched and their softmax temperatures fitted.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bayes_transfer.bayes import probe
from bayes_transfer.data.augment import Crops
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.data.loader import Batches, centre_batches
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import DEFAULT, open_backbone
from bayes_transfer.uncertainty import Array
from benchmarks.domains import Sample
from benchmarks.scoring import temperature_scaled

BACKBONE, SIZE = DEFAULT, 64
TIMED_STEPS = 15
Predict = Callable[[Tensor], Tensor]  # pixels to logits


def _pixels(images: ImageDataset) -> Tensor:
    return torch.cat(list(centre_batches(images.pictures, SIZE, None)))


@dataclass
class Opponents:
    sample: Sample
    seed: int
    length: int = 1  # multiplies the steps

    @property
    def batch_size(self) -> int:
        return 32 if len(self.sample.train) >= 200 else 16

    @property
    def steps(self) -> int:
        """12 epochs, or more for a small set."""
        least = 150 if self.batch_size == 32 else 80
        return self.length * max(least, 12 * len(self.sample.train) // self.batch_size)

    def _outputs(self, predict: Predict, images: ImageDataset) -> Tensor:
        device = hardware.choose().device
        with torch.no_grad():
            return torch.cat([predict(b.to(device)).cpu() for b in _pixels(images).split(32)])

    def _probs(self, predict: Predict, images: ImageDataset) -> Array:
        return self._outputs(predict, images).double().softmax(1).numpy()

    @cached_property
    def _probe(self) -> nn.Linear:
        train, spare, _ = self.sample
        hardware.choose().place(net := open_backbone(BACKBONE).network(nn.Identity()).eval())
        x, held = self._outputs(net, train), self._outputs(net, spare)
        unit, truth = float(x.var(0).sum()), torch.from_numpy(spare.strata)
        heads = [
            probe.fit_head(x, train.strata, len(train.classes), penalty * unit)
            for penalty in probe.PENALTIES
        ]
        return min(heads, key=lambda head: F.cross_entropy(head(held), truth).item())

    def probe(self, rate: float) -> nn.Module:
        hardware.choose().place(net := open_backbone(BACKBONE).network(self._probe).eval())
        return net

    def fine_tuning(self, rate: float) -> nn.Module:
        """Every weight, by AdamW from the probe's head, with warm-up, a cosine, crops and flips.

        BatchNorm's statistics are frozen, which these weights need.
        """
        net = self.probe(0)
        del self._probe  # this run changes it
        self._train(net, rate, self.steps)
        return net

    def _train(self, net: nn.Module, rate: float, steps: int) -> None:
        train = self.sample.train
        crops = Crops(len(train), SIZE, 0.6, flip=True)
        batches = Batches(train, crops, self.batch_size, (self.seed,))
        optimizer = torch.optim.AdamW(net.parameters(), rate, weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1)
        for pixels, labels in batches.load(range(steps), hardware.choose().device):
            optimizer.zero_grad()
            F.cross_entropy(net(pixels), labels).backward()
            optimizer.step()
            schedule.step()

    def step_seconds(self) -> float:
        """Time a step of `fine_tuning`, after a run that warms up and decodes the images."""
        backbone = open_backbone(BACKBONE)
        head = nn.Linear(backbone.width(SIZE), len(self.sample.train.classes))
        hardware.choose().place(net := backbone.network(head).eval())
        self._train(net, 1e-4, max(len(self.sample.train) // self.batch_size, 3))
        start = time.process_time()
        self._train(net, 1e-4, TIMED_STEPS)
        return (time.process_time() - start) / TIMED_STEPS

    def run(self, method: str, rate: float) -> dict[str, Any]:
        """Train by a method, and return its settings, seconds and scores."""
        start, predict = time.process_time(), getattr(self, method)(rate)
        found = {"rate": rate, "length": self.length, "steps": self.steps}
        found["seconds"] = time.process_time() - start
        return found | temperature_scaled(partial(self._probs, predict), self.sample)


FIRST_RATE, LENGTHS, TIE = 1e-3, (1, 2, 4), 0.05
Scores = dict[str, Any]


def _spare_nll(found: Scores) -> float:
    return float(np.nan_to_num(found["spare_nll"], nan=np.inf))


def search(first: float, run: Callable[[float], Scores]) -> list[Scores]:
    """Rates a factor of three apart, until the best lies inside. The best comes first."""
    tried = {0: run(first)}
    while True:
        best = min(tried, key=lambda step: _spare_nll(tried[step]))
        if not (untried := [step for step in (best - 1, best + 1) if step not in tried]):
            return [tried.pop(best), *tried.values()]
        tried[untried[0]] = run(float(f"{first * 3.0 ** untried[0]:.3g}"))


def longest_of_the_best(tried: list[Scores]) -> Scores:
    """The spare images are few, so a near tie goes to the run that is closer to convergence."""
    least = min(map(_spare_nll, tried))
    return max((f for f in tried if _spare_nll(f) <= (1 + TIE) * least), key=lambda f: f["length"])
