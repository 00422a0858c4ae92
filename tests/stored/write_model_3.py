"""Writes model-3.tar.xz: models of format 3, a prior of format 2 and heads' priors of format 1.

    PYTHONPATH=.:tests python tests/stored/write_model_3.py

It is a record of how they were made. Once those formats are released, never run it again.
Most channels of the networks are zeroed before training, so that the archive is small.
"""

import json
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import timm
import torch
from helpers import (
    TinyNet,
    colour_images,
    head_examples,
    small_resnet,
    stripes,
    thinned,
    write_stripes,
)
from PIL import Image, ImageFilter

import bayes_transfer as bt
from bayes_transfer.fitters import by_pixels
from bayes_transfer.inference import pixel_head
from bayes_transfer.tasks import masks

EXACT = {"mixed_precision": False}


def write_prior(root):
    learn = {"image_size": 16, "batch_size": 8, "cycles": 4, "cycle_steps": 3}
    prior = bt.learn_prior(TinyNet(), colour_images(8, 0), **learn, **EXACT)
    prior.save(root / "prior.safetensors")
    return [prior.fingerprint, prior.log_prob(dict(TinyNet().named_parameters())).item()]


def write_classifier(root):
    """From the default, on a timm folder with `model_args`."""
    torch.manual_seed(0)
    changes = {"act_layer": "gelu", "zero_init_last": False}
    net = thinned(timm.create_model("test_resnet", num_classes=3, **changes))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        timm.models._hub.save_for_hf(net, "net", model_args=changes, safe_serialization=True)
        model = bt.fit(colour_images(8, 0), backbone="local-dir:net", image_size=32, **EXACT)
    model.save(root / "classifier")
    found = model.predict(colour_images(2, 2)[0])
    return [found.probs.tolist(), [sorted(names) for names in found.sets(0.8)]]


def write_segmenter(root):
    """On anti-aliased masks in shades of grey."""
    torch.manual_seed(0)
    resnet = thinned(timm.create_model("resnet18", zero_init_last=False))
    soft = ImageFilter.GaussianBlur(0.7)
    data = write_stripes(root / "stripes", lambda mask: Image.fromarray(100 * mask).filter(soft))
    options = {"image_size": 32, "steps": 60, "batch_size": 4, "batchnorm": "train", "lr": 0.02}
    options |= {"task": "segmentation", "method": "sgd_init", "head_lr_factor": 3}
    with patch.object(masks, "deeplab", lambda *a, real=masks.deeplab: thinned(real(*a))):
        model = bt.fit(data, backbone=resnet, **options, **EXACT)
    model.save(root / "segmenter")
    found = model.predict(stripes(0)[0].repeat(6, 0).repeat(6, 1))
    some = [a[0][::12, ::12].tolist() for a in (found.masks, found.uncertainty)]
    return [*some, model.evaluate(data)["miou"]]


def write_heads(root):
    """A model of each task from the default, under the prior of an earlier one."""
    wanted, options = {}, {"backbone": small_resnet(), "image_size": 32} | EXACT
    for task, data in head_examples(root).items():
        with (
            patch.object(pixel_head, "HIDDEN", 4),
            patch.multiple(by_pixels, AN_IMAGE=100),
            patch.object(pixel_head, "RANK", 4),
        ):
            bt.fit(data, task=task, **options).prior().save(path := root / f"{task}.safetensors")
            (model := bt.fit(data, task=task, prior=path, **options)).save(root / task)
        table = model.predict(colour_images(2, 2)[0]).to_frame().select_dtypes("number")
        wanted[task] = [table.to_dict("list"), bt.load_prior(path).fingerprint]
    return wanted


with tempfile.TemporaryDirectory() as folder:
    root = Path(folder)
    writers = {"prior": write_prior, "classifier": write_classifier, "segmenter": write_segmenter}
    writers["heads"] = write_heads
    (root / "wanted.json").write_text(json.dumps({k: write(root) for k, write in writers.items()}))
    with tarfile.open(Path(__file__).with_name("model-3.tar.xz"), "w:xz") as archive:
        archive.add(root, ".")
