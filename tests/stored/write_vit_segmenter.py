"""Writes vit-segmenter-<n>.tar.xz: a default segmenter on a transformer, and its head prior.

    PYTHONPATH=.:tests python tests/stored/write_vit_segmenter.py

<n> is the model's format. Format 3, with head prior 1, was written by the package of commit
299a0c3, where the patched names are in `fitters.by_pixels` and `inference.pixel_head`.
It is a record of how they were made. Once a format is released, never write it again.
"""

import json
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from helpers import signed, stripes, write_stripes

import bayes_transfer as bt
from bayes_transfer.methods import pixel_head, pixel_layer, pixel_selection

with (
    tempfile.TemporaryDirectory() as folder,
    chdir(folder),
    patch.object(pixel_selection, "DEFAULT", signed("test_resnet")),
    patch.object(pixel_head, "HIDDEN", 8),
    patch.object(pixel_head, "RANK", 8),
    patch.object(pixel_layer, "AN_IMAGE", 30),
):
    root, image = Path(folder, "stored"), stripes(7)[0]
    options = {"backbone": signed("test_vit"), "image_size": 64, "mixed_precision": False}
    model = bt.fit(write_stripes(Path("data")), task="segmentation", **options)
    model.save(root / "model")
    model.prior().save(root / "prior.safetensors")
    (root / "wanted.json").write_text(
        json.dumps(model.predict(image).uncertainty[0][::4, ::4].tolist())
    )
    version = json.loads((root / "model" / "model.json").read_text())["version"]
    with tarfile.open(
        Path(__file__).with_name(f"vit-segmenter-{version}.tar.xz"), "w:xz"
    ) as archive:
        archive.add(root, ".")
