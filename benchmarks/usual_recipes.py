"""`make bench-recipes`: the default with nothing pinned, against fastai's and timm's usual recipes.

Each recipe fine-tunes ResNet-18 for as many processor seconds as the default's whole `fit` took.
It is helped in ways that the default is not: spare images choose its image size and fit its softmax
temperature, at no cost in time. It has bfloat16 if the default has, and frozen BatchNorm
statistics and a learning rate that these weights were found to need.
"""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from timm.data import create_transform
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor
from torch.nn import functional as F

import bayes_transfer as bt
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.networks import batchnorm, hardware
from bayes_transfer.networks.backbones import DEFAULT
from benchmarks.domains import Sample, evenly, sample
from benchmarks.scoring import temperature_scaled, tested
from benchmarks.unpinned import IMAGES, SETS, main

FOLDER, SIZES, BATCH = Path("outputs/recipes"), (112, 224), 16
TRIAL_EPOCHS = 2
Predict = Callable[[list[Image.Image]], Tensor]  # images to logits


def _decoded(images: ImageDataset) -> list[Image.Image]:
    return [picture.open() for picture in images.pictures]


def with_fastai(train: ImageDataset, size: int, epochs: int) -> Predict:
    """`Resize`, `aug_transforms`, `vision_learner` and `fine_tune`, as fastai's manual has them."""
    from fastai.vision import all as fastai

    class FrozenStatistics(fastai.Callback):  # type: ignore[misc]
        order = 10

        def before_train(self) -> None:
            batchnorm.freeze(self.model[0])

    images, machine = _decoded(train), hardware.choose()
    fastai.set_seed(0)
    loaders = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        get_x=lambda row: np.asarray(images[row]),
        get_y=lambda row: int(train.strata[row]),
        splitter=fastai.IndexSplitter([]),
        item_tfms=fastai.Resize(size),
        batch_tfms=fastai.aug_transforms(),
    ).dataloaders(list(range(len(train))), bs=BATCH, num_workers=0)
    learner = fastai.vision_learner(loaders, DEFAULT, cbs=FrozenStatistics())
    machine.place(net := learner.model)
    forward = machine.autocast()(net.forward)
    net.forward = lambda pixels: forward(pixels).float()
    with learner.no_bar(), learner.no_logging():
        frozen = max(epochs // 5, 1)
        learner.fine_tune(epochs - frozen, 0.03, freeze_epochs=frozen)
    (normalise,) = (t for t in loaders.after_batch.fs if isinstance(t, fastai.Normalize))
    centre = create_transform(size, crop_pct=1, mean=(0, 0, 0), std=(1, 1, 1))
    return lambda some: net.eval()(
        (torch.stack(list(map(centre, some))).to(machine.device) - normalise.mean) / normalise.std
    )


def with_timm(train: ImageDataset, size: int, epochs: int) -> Predict:
    """The transforms, label smoothing, warm-up and cosine of timm's training script, with AdamW."""
    torch.manual_seed(0)
    images, labels, machine = _decoded(train), torch.from_numpy(train.strata), hardware.choose()
    net = timm.create_model(DEFAULT, pretrained=True, num_classes=len(train.classes))
    machine.place(net.eval())
    augment, centre = (create_transform(size, is_training=each) for each in (True, False))
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(train)).split(BATCH)]
    optimizer = create_optimizer_v2(net, "adamw", 1e-3, 0.05)
    schedule = CosineLRScheduler(optimizer, len(batches), warmup_t=len(batches) // 10)

    def logits(some: list[Image.Image], transform: Any = centre) -> Tensor:
        with machine.autocast():
            found: Tensor = net(torch.stack(list(map(transform, some))).to(machine.device))
        return found.float()

    for step, rows in enumerate(batches):
        schedule.step(step)
        optimizer.zero_grad()
        found = logits([images[row] for row in rows], augment)
        F.cross_entropy(found, labels[rows].to(machine.device), label_smoothing=0.1).backward()
        optimizer.step()
    return logits


RECIPES = {"fastai": with_fastai, "timm": with_timm}


@torch.no_grad()
def _probs(predict: Predict, images: ImageDataset) -> Any:
    decoded = _decoded(images)
    found = [predict(decoded[row : row + 32]).cpu() for row in range(0, len(decoded), 32)]
    return torch.cat(found).double().softmax(1).numpy()


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start, found = time.process_time(), work()
    return found, time.process_time() - start


def _given(seconds: float, recipe: str, images: Sample, size: int) -> dict[str, Any]:
    """A short run, which is not counted, shows how many epochs the time affords."""
    train = partial(RECIPES[recipe], images.train, size)
    trial = _timed(partial(train, TRIAL_EPOCHS))[1]
    epochs = max(int(np.ceil(TRIAL_EPOCHS * seconds / trial)), TRIAL_EPOCHS)
    predict, taken = _timed(partial(train, epochs))
    found = temperature_scaled(partial(_probs, predict), images)
    return found | {"image_size": size, "epochs": epochs, "seconds": taken}


def run(name: str) -> dict[str, Any]:
    train, spare, test = sample(name, IMAGES, 0)
    images = Sample(evenly(train, IMAGES), evenly(spare, 100), evenly(test, 200))
    model, seconds = _timed(partial(bt.fit, images.train))
    found: dict[str, Any] = {"default": tested(model, images.test, seconds)}
    return found | {
        recipe: [_given(seconds, recipe, images, size) for size in SIZES] for recipe in RECIPES
    }


def table(folder: Path) -> pd.DataFrame:
    """Each recipe is shown at the size with the lower NLL on the spare images."""
    rows, form = [], "{error:.1%} / {nll:.3f} / {seconds:.0f} s"
    for name in SETS:
        record = json.loads((folder / f"{name}.json").read_text())
        runs = {each: min(record[each], key=lambda run: run["spare_nll"]) for each in RECIPES}
        runs["default"] = record["default"]
        rows.append({"set": name} | {each: form.format(**run) for each, run in runs.items()})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    main(FOLDER, run, table)
