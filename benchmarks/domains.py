"""Samples of the image sets under $BAYES_TRANSFER_DATA/domains, and records of runs on them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.data.named import open_images
from bayes_transfer.methods.records import versions
from bayes_transfer.networks import hardware
from bayes_transfer.utils import splits
from bayes_transfer.utils.checkpoints import locked
from bayes_transfer.utils.files import data_root, write_text


class Sample(NamedTuple):
    train: ImageDataset
    spare: ImageDataset  # other images of the training pool
    test: ImageDataset


def evenly(images: ImageDataset, most: int, seed: int = 0) -> ImageDataset:
    return images.subset(splits.subset(images.strata, min(most, len(images)), seed))


def sample(name: str, each: int, seed: int) -> Sample:
    """`each` training images of a class, or four fifths of one that has too few."""
    pool, test = (open_images(data_root() / "domains" / name, part) for part in ("train", "test"))
    rng, chosen = np.random.default_rng(seed), []
    for label in range(len(pool.classes)):
        rows = rng.permutation(np.flatnonzero(pool.strata == label))
        chosen.append(rows[: min(each, round(0.8 * len(rows)))])
    rows = np.sort(np.concatenate(chosen))
    spare = pool.subset(np.setdiff1d(np.arange(len(pool)), rows))
    return Sample(pool.subset(rows), evenly(spare, 200, seed), test.with_classes(pool.classes))


def record_once(path: Path, run: Callable[[], dict[str, Any]]) -> None:
    """Unless the record is there, or another process is making it."""
    with locked(path.parent / ".locks" / path.stem, wait=False) as ours:
        if ours and not path.exists():
            print(path.stem, flush=True)
            machine = {"device": hardware.choose().describe(), "threads": torch.get_num_threads()}
            write_text(path, json.dumps(run() | machine | {"versions": versions()}) + "\n")
