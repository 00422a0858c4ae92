"""The processor time that one training batch of the `paper` preset leaves to the host.

The device is a stand-in that computes nothing: each call returns at once, with the empty result
that it had in a rehearsal. So what is timed is decoding, and the calls that would launch kernels.
Pinning memory, one more copy of the pixels, is left out.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.utils._python_dispatch import TorchDispatchMode

from bayes_transfer.data import dataset, loader
from bayes_transfer.data.arrays import from_arrays
from bayes_transfer.data.augment import Crops, PairedCrops
from bayes_transfer.data.mask_sets import open_masks
from bayes_transfer.experiments.presets import get_preset
from bayes_transfer.source.simclr import distorting

META = torch.device("meta")


def _milliseconds(work: Callable[[], object]) -> float:
    """The least of three, after a warm-up, over all threads."""
    times = []
    for _ in range(4):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1000 * min(times[1:])


class _Rehearsed(TorchDispatchMode):
    """torch's `meta` kernels are written in Python, and slower than launching a real one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results: list[Any] = []
        self.place = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:  # these launch nothing
            return op(*args, **kwargs or {})
        if self.place == len(self.results):
            self.results.append(op(*args, **kwargs or {}))
        self.place += 1
        return self.results[self.place - 1]


def _batch(data: dataset.ImageDataset, augmenter: loader.Augmenter) -> float:
    device = _Rehearsed()

    def make() -> None:
        device.place = 0
        with device:
            augmenter(loader.Draw(data, np.random.default_rng(0)), META)

    return _milliseconds(make)


def _photo(width: int, height: int) -> Image.Image:
    """Tiles of a real photo, so that it compresses as one does."""
    return Image.fromarray(np.tile(load_sample_image("china.jpg"), (3, 4, 1))[:height, :width])


def _against_decoding(name: str, ours: float, files: list[Path]) -> dict[str, float]:
    bare = _milliseconds(lambda: [np.asarray(Image.open(file)).shape for file in files])
    return {f"{name}, ms": ours, f"{name}, bare decoding, ms": bare, f"{name}, ratio": ours / bare}


def _imagenet(folder: Path) -> dict[str, float]:
    files = [folder / f"{i}.jpg" for i in range(128)]
    for i, file in enumerate(files):
        _photo(500 - i, 375).save(file, quality=95)
    crops = distorting(Crops(10**6, 224, 0.08, True, exact=True))
    return _against_decoding("ImageNet", _batch(from_arrays("x", files), crops), files)


def _cityscapes(folder: Path) -> dict[str, float]:
    photo = _photo(2048, 1024)
    mask = photo.convert("L").reduce(32).point(lambda v: v // 14).resize(photo.size, 0)
    for name, image in {"images": photo, "masks": mask}.items():
        (folder / name).mkdir()
        image.save(first := folder / name / "0.png", compress_level=1)
        for i in range(1, 16):
            (folder / name / f"{i}.png").hardlink_to(first)
    data, recipe = (
        open_masks(folder, "train"),
        get_preset("paper", "segmentation", "cityscapes").recipe,
    )
    ours = _batch(data, PairedCrops(data, recipe))
    return _against_decoding("Cityscapes", ours, sorted(folder.glob("*/*.png")))


def host_time() -> dict[str, float]:
    tiny = from_arrays("x", np.random.default_rng(0).integers(256, size=(128, 32, 32, 3)))
    found = {"CIFAR, ms": _batch(tiny, Crops(50_000, 224, 0.08, True, exact=True))}
    with tempfile.TemporaryDirectory() as name, patch.object(loader, "MEMORY", 0):
        canvas = Crops(50_000, 224, 0.08, True)
        on_host = partial(canvas._decode, device=torch.device("cpu"))
        resized = _milliseconds(lambda: torch.stack([on_host(p).pixels for p in tiny.pictures]))
        found |= {"CIFAR, resized on the host, ms": resized}
        return found | _imagenet(Path(name)) | _cityscapes(Path(name))
