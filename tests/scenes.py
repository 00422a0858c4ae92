"""Small made-up data sets, and a fit to them that takes a fraction of a second."""

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import bayes_transfer as bt

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220), "green": (30, 220, 30)}
TWO = ["red", "blue"] * 6
TAGS = [["red"], ["blue"], ["red", "blue"], []] * 6


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 12, 4, 4), nn.Tanh(), nn.Flatten())


def fit(data, **options):
    small = {"backbone": network(), "image_size": 16, "augment": False, "mixed_precision": False}
    return bt.fit(data, **small | options)


def load(path):
    return bt.load(path, backbone=network())


def size(model):
    return model.record["data"]["images"]


def smooth(rng, side=32):
    """A random picture with detail enough for a perceptual hash, about a mean of zero."""
    cells = rng.normal(size=(3, 16, 16)).astype(np.float32)
    return np.dstack([Image.fromarray(c).resize((side, side), Image.BICUBIC) for c in cells])


def pixels(values):
    return np.clip(values, 0, 255).astype(np.uint8)


def objects(count, views, seed, noise=26):
    """Images, classes and objects. The class is a faint tint, and an object's views are alike."""
    rng, who = np.random.default_rng(seed), np.repeat(np.arange(count), views)
    looks = [35 * smooth(rng) for _ in range(count)]
    images = [120 + looks[i] + noise * smooth(rng) + 3 * np.eye(3)[i % 3] for i in who]
    return pixels(images), np.array(["a", "b", "c"])[who % 3], who


def independent(count, seed):
    """Images and classes, which a head gets mostly right."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    images = [120 + 35 * smooth(rng) + 14 * np.eye(3)[label] for label in labels]
    return pixels(images), np.array(["a", "b", "c"])[labels]


def coverage(model, images, labels):
    sets = model.predict(images).sets(0.9)
    return np.mean([label in each for label, each in zip(labels, sets, strict=True)])


def put(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def tinted(colour, seed):
    return pixels(np.array(COLOURS[colour]) + 15 * smooth(np.random.default_rng(seed)))


def folders(root, colours=TWO, seed=0, names=None):
    for i, colour in enumerate(colours):
        put(root / (names or {}).get(colour, colour) / f"{i}.png", tinted(colour, [seed, i]))
    return root


def striped(tags, seed=0):
    """A stripe for each tag."""
    image = np.random.default_rng(seed).integers(0, 30, (33, 33, 3))
    for place, (name, colour) in enumerate(COLOURS.items()):
        image[11 * place : 11 * place + 11] += np.array(colour) * (name in tags)
    return pixels(image)


def table(path, /, sep=",", **columns):
    pd.DataFrame(columns).to_csv(path, index=False, sep=sep)
    return path


def greys(root, count, seed=0):
    """The files of ever lighter pictures."""
    noise = np.random.default_rng(seed).integers(0, 20, (count, 32, 32, 3))
    return [put(root / f"{seed}-{i}.png", pixels(200 * i / count + noise[i])) for i in range(count)]


def discs(root, values=(0, 1), seed=0):
    """Pictures of a bright disc, with masks whose background and disc have these values."""
    rng = np.random.default_rng(seed)
    for i in range(3):
        y, x = np.mgrid[:32, :32] - rng.integers(11, 21, (2, 1, 1))
        inside = (x * x + y * y < 70).astype(int)
        noise = rng.integers(0, 60, (32, 32, 3))
        put(root / "images" / f"{i}.png", pixels(160 * inside[..., None] + noise))
        put(root / "masks" / f"{i}.png", np.uint8(values)[inside])
    return root
