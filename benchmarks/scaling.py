"""The time that ten times the images, the rank or the samples takes, on ResNet-18 at 32 px."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import timm
import torch

import bayes_transfer as bt
from bayes_transfer.networks.hardware import choose
from benchmarks.common import in_turns, synthetic_prior


def noise_images(count: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)


def small_model(samples: int, images: int = 16) -> Any:
    data = noise_images(images), np.arange(images) % 2
    return bt.fit(
        data, image_size=32, batch_size=2, steps=2 * samples, samples=samples, chains=1, scale=1e-4
    )


def _ratio(make: Callable[[int], Callable[[], object]], base: int) -> float:
    times = in_turns({"one": make(base), "ten": make(10 * base)}, rounds=3)
    return times["ten"] / times["one"]


def _step(rank: int) -> Callable[[], object]:
    net = timm.create_model("resnet18", num_classes=0).to(choose().device)
    for weight in net.parameters():
        weight.grad = torch.zeros_like(weight)
    return bt.SGHMC(net.named_parameters(), synthetic_prior(net, rank), num_data=100).step


def tenfold() -> dict[str, float]:
    model = small_model(1)
    return {
        "predict, 64 to 640 images": _ratio(lambda n: partial(model.predict, noise_images(n)), 64),
        "predict, 1 to 10 samples": _ratio(
            lambda n: partial(small_model(n).predict, noise_images(64)), 1
        ),
        "step, rank 2 to 20": _ratio(_step, 2),
    }
