"""Writes formats.tar.xz. It runs against commit ec22398, whose internals it uses:

    PYTHONPATH=<a checkout of ec22398>:tests python tests/stored/write_formats.py

Most channels of the two timm networks are zeroed before training, so that the archive is small.
"""

import json
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import torch
from helpers import STORED_FIT, TinyNet, colour_images, stripes, thinned, write_stripes
from victim import counting

import bayes_transfer as bt
from bayes_transfer.experiments import jobs
from bayes_transfer.experiments.study import Study
from bayes_transfer.training import masks


def write_models(root, scratch):
    torch.manual_seed(0)
    staged = thinned(timm.create_model("test_resnet", num_classes=3, zero_init_last=False))
    resnet = thinned(timm.create_model("resnet18", zero_init_last=False))
    train, exact = colour_images(8, 0), {"mixed_precision": False}
    learn = {"image_size": 16, "batch_size": 8, "cycles": 4, "cycle_steps": 3}
    prior = bt.learn_prior(TinyNet(), train, out=root / "prior.safetensors", **learn, **exact)
    models = {
        "default": bt.fit(train, backbone=staged, image_size=32, steps=4, **exact),
        "sampled": bt.fit(train, backbone=TinyNet(), out=root / "sampled", **STORED_FIT),
    }
    models["sampled"].calibrate(colour_images(6, 1))
    options = {"image_size": 32, "steps": 60, "batch_size": 4, "batchnorm": "train", "lr": 0.02}
    with patch.object(masks, "deeplab", lambda *a, real=masks.deeplab: thinned(real(*a))):
        segmenter = bt.fit(
            write_stripes(scratch),
            task="segmentation",
            backbone=resnet,
            method="sgd_init",
            head_lr_factor=3,
            **options | exact,
        )
    segmenter.save(root / "segmenter")
    found = segmenter.predict(stripes(0)[0].repeat(6, 0).repeat(6, 1))
    wanted = {
        "prior": [prior.fingerprint, prior.log_prob(dict(TinyNet().named_parameters())).item()],
        "segmenter": [a[0][::12, ::12].tolist() for a in (found.masks, found.uncertainty)],
    }
    for name, model in models.items():
        model.save(root / name)
        found = model.predict(colour_images(2, 2)[0])
        wanted[name] = {
            "table": found.to_frame().drop(columns=["path", "label"]).to_numpy().tolist(),
            "sets": [sorted(names) for names in found.sets(0.8)],
        }
    (root / "wanted.json").write_text(json.dumps(wanted))


def write_work(root, scratch):
    """A fit that was stopped in its second chain, a run's record, and a failure."""
    with counting(lambda count: 1 / (count - 14)), suppress(ZeroDivisionError):
        options = {"out": root / "stopped", "checkpoint_every": 0}
        bt.fit(colour_images(8, 0), backbone=TinyNet(), **options, **STORED_FIT)
    for seed, split in enumerate(("train", "test")):
        images, labels = colour_images(6, seed)
        np.savez(scratch / f"{split}.npz", images=images, labels=labels)
    options = {"backbone": TinyNet(), "settings": "image_size=16 steps=4", "out": root}
    Study("classification", scratch, methods="l2sp", keep_weights=False, **options).compare()
    job = jobs.Job("methods", "supervised", (("dataset", "d"), ("out", str(root))), 1, 0)
    with patch("traceback.format_exc", str):  # it would hold local paths
        jobs._attempt(job, None, lambda: 1 / 0)


with tempfile.TemporaryDirectory() as folder:
    root, scratch = Path(folder) / "formats", Path(folder) / "colours"
    write_models(root, scratch / "stripes")
    with patch.dict("os.environ", BAYES_TRANSFER_CACHE=folder, BAYES_TRANSFER_DATA=folder):
        write_work(root, scratch)
    with tarfile.open(Path(__file__).with_name("formats.tar.xz"), "w:xz") as archive:
        archive.add(root, ".")
