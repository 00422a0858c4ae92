"""Peak memory on the CPU, each case in a fresh process (Linux only).

Sampling and learning are given in copies of ResNet-50's weights, beyond a run that has no prior.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.networks.backbones import open_backbone
from benchmarks.common import synthetic_prior
from benchmarks.scaling import noise_images, small_model

BACKBONE, RANK = "resnet50.a1_in1k", 5


def status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _rise(work: Callable[[], object]) -> int:
    """How far memory rises above where it stood."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def _fit(samples: int) -> int:
    small_model(1)  # so that libraries and kernels are loaded already
    backbone, data = open_backbone(BACKBONE), (noise_images(16), np.arange(16) % 2)
    prior = synthetic_prior(backbone.module, RANK) if samples else None
    method, count = "bnn_learned_single" if samples else "sgd_init", max(samples, 1)
    return _rise(
        lambda: bt.fit(
            data,
            backbone=backbone.module,
            prior=prior,
            method=method,
            scale=1e-3,
            image_size=32,
            batch_size=2,
            steps=2 * count,
            samples=count,
            device="cpu",
        )
    )


def _learn(rank: int) -> int:
    small_model(1)
    net = timm.create_model(BACKBONE, pretrained=True)
    return _rise(
        lambda: bt.learn_prior(
            net,
            noise_images(16),
            rank=rank,
            image_size=32,
            batch_size=2,
            burn_in=0,
            cycles=rank,
            cycle_steps=2,
            lr=1e-5,
            device="cpu",
        )
    )


def _predict(count: int) -> int:
    model, photos = small_model(1), [np.zeros((8, 8, 3), np.uint8)] * count
    return _rise(lambda: model.predict(photos))


def _segment(width: int) -> int:
    with tempfile.TemporaryDirectory() as name:
        for folder in ("images", "masks"):
            (Path(name) / folder).mkdir()
            for i, image in enumerate(noise_images(4)):
                Image.fromarray(image if folder == "images" else image[..., 0] % 21).save(
                    f"{name}/{folder}/{i}.png"
                )
        model = bt.fit(
            name, task="segmentation", method="sgd_init", image_size=32, steps=2, device="cpu"
        )
    model.predict(np.zeros((width * 3 // 4, width, 3), np.uint8))
    return status("VmHWM")


CASES = {"fit": _fit, "learn": _learn, "predict": _predict, "segment": _segment}


def _measure(case: str, size: int) -> int:
    # With this, glibc returns freed tensors to the system, so that copies can be counted.
    counting = {"MALLOC_MMAP_THRESHOLD_": "65536"} if case in ("fit", "learn") else {}
    command = [sys.executable, "-m", "benchmarks.memory", case, str(size)]
    return int(subprocess.check_output(command, env=os.environ | counting).split()[-1])


def peaks() -> dict[str, float]:
    copy, plain = 4 * 23_508_032, _measure("fit", 0)
    return (
        {
            f"sampling {n} samples at rank {RANK}, extra copies": (_measure("fit", n) - plain)
            / copy
            for n in (1, 10)
        }
        | {
            f"learning a prior of rank {RANK}, extra copies": (_measure("learn", RANK) - plain)
            / copy
        }
        | {f"predicting {n} images, rise in MB": _measure("predict", n) / 1e6 for n in (500, 5000)}
        | {"segmenting 4000×3000 into 21 classes, peak in MB": _measure("segment", 4000) / 1e6}
    )


if __name__ == "__main__":
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    print(CASES[sys.argv[1]](int(sys.argv[2])))
