"""The tasks of the quality benchmark. They need the data sets under $BAYES_TRANSFER_DATA."""

from typing import NamedTuple

import numpy as np

from bayes_transfer.basics import splits
from bayes_transfer.basics.seeds import generator
from bayes_transfer.data import named, named_masks, sets
from bayes_transfer.data.sets import ImageSet
from bayes_transfer.storage.files import data_root


class Task(NamedTuple):
    n: int  # training images
    size: int  # pixels, where it is pinned


# The default was developed on the training pools of the first three. The others only confirm it.
TASKS = {
    "cifar10": Task(100, 64),
    "pets": Task(185, 96),
    "digits": Task(100, 32),
    "flowers": Task(204, 96),
    "cifar100": Task(200, 64),
    "tiles": Task(120, 64),
}
SURFACES, TILE = ("sky", "building", "road", "pavement", "tree", "car"), 24


def _tiles(split: str) -> ImageSet:
    """Squares of CamVid frames that show one surface: textures, with no object to centre on.

    A frame gives at most one tile of a class, and frames go to the two splits in turn.
    """
    frames = named_masks.open_masks(data_root() / "camvid", "train")
    assert frames.masks is not None
    tiles, labels = [], []
    for i in range(split == "test", len(frames), 2):
        pixels, mask = np.asarray(frames.pictures[i].open()), frames.masks[i].open()
        wanted = {frames.classes.index(name) for name in SURFACES}
        for y, x in generator("tiles", i).integers(np.array(mask.shape) - TILE, size=(100, 2)):
            counts = np.bincount(mask[y : y + TILE, x : x + TILE].ravel())
            if (label := int(counts.argmax())) in wanted and counts[label] >= 0.8 * TILE**2:
                wanted.remove(label)
                tiles.append(pixels[y : y + TILE, x : x + TILE])
                labels.append(frames.classes[label])
    return sets.from_arrays("tiles", tiles, labels)


def training_and_test(
    name: str, seed: int, most_tested: int, n: int = 0
) -> tuple[ImageSet, ImageSet]:
    """Both are as even over the classes as they can be. Every seed has the same test images."""
    pool, test = (
        _tiles(split) if name == "tiles" else named.open_images(name, split)
        for split in ("train", "test")
    )
    train = pool.subset(splits.subset(pool.strata, n or TASKS[name].n, seed))
    return train, test.subset(splits.subset(test.strata, min(most_tested, len(test)), 0))
