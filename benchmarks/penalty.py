"""What a Kronecker prior's penalty adds to a training step at 224 px, and the size of its file."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import bayes_transfer as bt
from bayes_transfer.networks import hardware
from benchmarks.common import in_turns

NETWORKS = {"ResNet-50": "resnet50.a1_in1k", "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k"}
BATCH = 32


def _measured(label: str, name: str) -> dict[str, float]:
    net, machine = timm.create_model(name, pretrained=True).eval(), hardware.choose()
    prior = bt.learn_prior(net, DataLoader(torch.randn(4, 3, 224, 224), 4))  # type: ignore[arg-type]
    machine.place(net)
    pixels = torch.randn(BATCH, 3, 224, 224, device=machine.device).to(
        memory_format=torch.channels_last
    )
    labels, weights = torch.arange(BATCH, device=machine.device), dict(net.named_parameters())
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5)

    def step(bfloat16: bool) -> None:
        optimizer.zero_grad()
        with torch.autocast(machine.device.type, torch.bfloat16, enabled=bfloat16):
            loss = F.cross_entropy(net(pixels), labels)
        loss.backward()
        optimizer.step()

    # Timed alone, since it is smaller than the noise in the time of a step.
    work = {"float32": partial(step, False)} | (
        {"bfloat16": partial(step, True)} if machine.bfloat16 else {}
    )
    times = in_turns({**work, "penalty": lambda: prior.penalty(weights).backward()}, rounds=3)
    with TemporaryDirectory() as folder:
        prior.save(file := Path(folder, "prior.safetensors"))
        size = file.stat().st_size / (4 * prior.size)
    shares = {
        f"{label}: % added to a {kind} step": 100 * times["penalty"] / times[kind] for kind in work
    }
    return {
        f"{label}: penalty, ms": 1000 * times["penalty"],
        **shares,
        f"{label}: file / weights": size,
    }


def kronecker() -> dict[str, float]:
    return {k: v for label, name in NETWORKS.items() for k, v in _measured(label, name).items()}
