"""Exported files, and explanations."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import TinyNet, colour_images, head_examples, stripes
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.cli import main
from bayes_transfer.data.images import Picture
from bayes_transfer.methods import pixel_layer, pixel_selection
from bayes_transfer.models import export, onnx_file
from bayes_transfer.models.explain import occlusion_map
from bayes_transfer.models.onnx_graphs import graph_of

ROOT = Path(__file__).resolve().parents[1]
EXACT = {"mixed_precision": False, "device": "cpu"}


def test_the_docs_read_a_stored_export_with_onnxruntime_alone(tmp_path):
    """It was exported from a fit to `colour_images(8, 0)`, on `TinyNet` at 16 px."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/shipping.md").read_text("utf-8"))
    (code,) = (block for block in blocks if "onnxruntime" in block)
    shutil.copy(ROOT / "tests/stored/export-1.onnx", tmp_path / "model.onnx")
    Image.fromarray(colour_images(1, 5)[0][1]).save(tmp_path / "photo.jpg", "PNG")
    code += "import sys; print(label, len(plausible) < 3, 'torch' in sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert said.split() == ["green", "True", "False"]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("classification", {"augment": "crop,flip,rotate"}),
        ("classification", {"inference": "sghmc", "steps": 8, "scale": 1e-2, "temperature": 1.0}),
        ("multilabel", {}),
    ],
)
def test_a_graph_gives_what_predict_gives_at_any_size(task, options, tmp_path):
    data = head_examples(tmp_path)[task]
    model = bt.fit(data, task=task, backbone=TinyNet(), image_size=16, **EXACT, **options)
    for images in (data[0], data[0][:2].repeat(30, 1).repeat(21, 2)):
        found = graph_of(model._state)(torch.from_numpy(images))["probabilities"]
        np.testing.assert_allclose(found, model.predict(images).probs, atol=0.005)


def test_numbers_are_exported_from_the_command_line_with_their_intervals(small_timm, tmp_path):
    images = colour_images(10, 0)[0]
    options = {"backbone": small_timm, "image_size": 32, "augment": False, "out": tmp_path / "m"}
    model = bt.fit((images, images[..., 0].mean((1, 2))), task="regression", **options, **EXACT)
    assert main(["export", str(tmp_path / "m"), "--out", path := str(tmp_path / "m.onnx")]) == 0
    session, found = onnxruntime.InferenceSession(path), model.predict(images)
    values, spread = session.run(["values", "spread"], {"images": images})
    reach = json.loads(session.get_modelmeta().custom_metadata_map["interval_reaches"])["0.9"]
    np.testing.assert_allclose(values + reach * spread, found.intervals(0.9)[:, 1], atol=0.3)
    assert str(ROOT).encode() not in Path(path).read_bytes()


def test_masks_are_exported_and_a_file_that_differs_is_not_written(
    small_timm, small_heads, tmp_path, monkeypatch
):
    data, path = head_examples(tmp_path)["segmentation"], tmp_path / "m.onnx"
    monkeypatch.setattr(pixel_selection, "DEFAULT", small_timm)
    torch.manual_seed(0)
    like_dinov2 = timm.create_model(
        "test_vit", depth=3, dynamic_img_size=True, dynamic_img_pad=True
    )
    model = bt.fit(data, task="segmentation", backbone=like_dinov2, image_size=32, **EXACT)
    traced = export.traced(graph_of(model._state))
    monkeypatch.setattr(export, "traced", lambda *_: traced)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="differs from predict"):
        patch.setattr(export, "_predicted", lambda *_: 0.5)
        model.export(path)
    assert not path.exists() and model.export(path)["gap"] < 0.02
    image = stripes(7)[0]
    (masks,) = onnxruntime.InferenceSession(path).run(["masks"], {"images": image[None]})
    assert np.mean(masks[0] == model.predict(image).masks[0]) > 0.99


def test_a_graph_of_masks_on_a_convolutional_backbone_gives_what_predict_gives(
    small_timm, tmp_path, monkeypatch
):
    monkeypatch.setattr(pixel_selection, "DEFAULT", small_timm)
    monkeypatch.setattr(pixel_layer, "STEPS", 40)
    data, image = head_examples(tmp_path)["segmentation"], stripes(7)[0]
    model = bt.fit(data, task="segmentation", backbone=small_timm, image_size=32, **EXACT)
    (found,) = graph_of(model._state)(torch.from_numpy(image[None]))["masks"].numpy()
    assert np.mean(found == model.predict(image).masks[0]) > 0.99 and np.ptp(found) > 0


def test_a_network_that_cannot_be_traced_is_refused_in_one_line(capfd):
    class Branching(torch.nn.Module):
        def forward(self, images):
            return {"values": images.sum(1) if images.sum() > 1 else images.sum(2)}

    with pytest.raises(RuntimeError, match=r"\A.*data-dependent.*depends on the pixels.*\Z"):
        onnx_file.traced(Branching().eval())
    assert "def forward" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("shift", "newly_wrong", "kept"), [(0.01, 1, True), (0.01, 6, False), (0.1, 0, False)]
)
def test_int8_is_kept_only_if_the_answers_survive(shift, newly_wrong, kept):
    misses = np.stack([np.arange(100) < 10, np.arange(100) < 10 + newly_wrong], 1).astype(float)
    measured = export.Measured(np.full(100, shift), misses, np.ones((100, 2)), np.ones((100, 2)))
    assert export._verdict(measured)["kept"] == kept


class Tokens(torch.nn.Module):
    """As a transformer with its head. Neither weight is square, so a stale shape would show."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(3, 8), torch.nn.Linear(8, 2)

    def forward(self, images):
        return {"values": self.head(self.backbone(images.flatten(1, 2) / 255).relu().mean(1))}


class Maps(Tokens):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Conv2d(3, 8, 1)

    def forward(self, images):
        maps = self.backbone(images.permute(0, 3, 1, 2) / 255)
        return {"values": self.head(maps.relu().mean((2, 3)))}


@pytest.mark.parametrize("kind", [Tokens, Maps])
def test_int8_rounds_the_backbones_weights_and_not_the_heads(kind):
    torch.manual_seed(0)
    image, exact = colour_images(1, 0)[0][0], onnx_file.traced(kind().eval())
    wanted = onnx_file.Runner(exact)(image)["values"]
    small = onnx_file.quantised(exact, [image])
    sizes = {(each.data_type, np.prod(each.dims)) for each in small.graph.initializer}
    assert {(onnx.TensorProto.INT8, 3 * 8), (onnx.TensorProto.FLOAT, 8 * 2)} <= sizes
    np.testing.assert_allclose(onnx_file.Runner(small)(image)["values"], wanted, atol=0.02)


def patched(count, seed):
    """The class is the colour of a patch, which may lie anywhere."""
    rng = np.random.default_rng(seed)
    images = rng.integers(60, 160, (count, 32, 32, 3), dtype=np.uint8)
    for i, (y, x) in enumerate(rng.integers(0, 26, (count, 2))):
        images[i, y : y + 6, x : x + 6] = (255, 0, 0) if i % 2 else (0, 0, 255)
    return images, np.arange(count) % 2


def test_hiding_the_hottest_region_costs_more_than_hiding_a_random_one():
    model = bt.fit(patched(30, 0), backbone=TinyNet(), image_size=32, augment=False)
    rng, falls = np.random.default_rng(0), []
    for image in patched(12, 1)[0]:
        found, hidden = occlusion_map(model._state, Picture("", image)), np.stack([image, image])
        for copy, cell in zip(hidden, (found.heat.argmax(), rng.integers(64)), strict=True):
            y, x = (max(4 * i - 3, 0) for i in divmod(cell, 8))
            copy[y : y + 10, x : x + 10] = 110
        falls.append(found.said - model.predict(hidden).probs[:, found.output])
    hottest, random = np.mean(falls, 0)
    assert hottest > random + 0.15


def test_an_explanation_names_the_nearest_files_even_when_they_are_gone(photos, tiny, tmp_path):
    model = bt.fit(shutil.copytree(photos / "train", tmp_path / "train"), **tiny)
    shutil.rmtree(tmp_path / "train")
    figure = model.explain(photos / "train" / "red" / "003.png", of="blue")
    titles = [axis.get_title() for axis in figure.axes]
    assert titles[0].startswith("003.png\nblue") and titles[2] == "red\n003.png"
    with pytest.raises(ValueError, match="green"):
        model.explain(photos / "train" / "red" / "003.png", of="gren")
