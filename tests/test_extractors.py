"""Which layers of a network become its features."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from helpers import colour_images
from torch import nn
from torch.nn import functional as F

import bayes_transfer as bt
from bayes_transfer.networks import batchnorm

PIXELS = 255 * torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def seen_by_hooks(net, pixels, classifier, layers):
    """What the classifier takes, and what each layer gives, in the network's own forward pass."""
    found = {}
    net.get_submodule(classifier).register_forward_pre_hook(lambda _, x: found.update(last=x[0]))
    for name in layers:
        hook = lambda _, __, y, name=name: found.update({name: y.clone()})  # noqa: E731
        net.get_submodule(name).register_forward_hook(hook)
    net(torchvision.transforms.functional.normalize(pixels / 255, MEAN, STD))
    return found


def power_normalised(x):
    unit = F.normalize(x)
    return F.normalize(unit / (unit.abs() + 1e-3).sqrt())


@pytest.mark.parametrize(
    ("name", "classifier", "layers"),
    [
        ("mobilenet_v3_small", "classifier.3", [f"features.{i}" for i in (1, 3, 8, 12)]),
        ("resnet18", "fc", ["layer1", "layer2", "layer3", "layer4"]),
    ],
)
@torch.no_grad()
def test_a_torchvision_model_gives_its_inner_layers_and_not_its_logits(name, classifier, layers):
    torch.manual_seed(0)
    net = torchvision.models.get_model(name)
    batchnorm.refresh(net, [torch.randn(8, 3, 64, 64)])
    groups = bt.FeatureExtractor(net.eval()).eval().feature_groups(PIXELS)
    wanted = seen_by_hooks(net, PIXELS, classifier, layers)
    torch.testing.assert_close(groups["plain"], wanted["last"], atol=1e-4, rtol=1e-3)
    for depth, layer in enumerate(layers, 1):
        pooled = power_normalised(wanted[layer].mean((2, 3)))
        torch.testing.assert_close(groups[f"mean{depth}"], pooled, atol=1e-3, rtol=0)


class Blind(nn.Module):
    """Its output is always zero, so only an inner layer can tell the classes apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU())
        self.end = nn.Conv2d(8, 4, 1, bias=False)
        nn.init.zeros_(self.end.weight)

    def forward(self, x):
        return self.end(self.stem(x)).mean((2, 3))


def test_named_layers_are_read_by_a_fit_and_by_its_stored_and_exported_forms(tmp_path):
    train, (images, labels) = colour_images(10, 0), colour_images(5, 1)
    options = {"image_size": 16, "mixed_precision": False, "device": "cpu"}
    model = bt.fit(train, backbone=bt.FeatureExtractor(Blind(), layers=["stem"]), **options)
    assert model.evaluate((images, labels))["error"] < 0.1
    assert bt.fit(train, backbone=Blind(), **options).evaluate((images, labels))["error"] > 0.5

    model.save(tmp_path / "model")
    wanted, reopened = model.predict(images).probs, bt.load(tmp_path / "model", backbone=Blind())
    for again in (reopened, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.predict(images).probs, wanted, atol=1e-6)
    assert reopened.update(colour_images(2, 2)).evaluate((images, labels))["error"] < 0.1
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(["probabilities"], {"images": images})
    np.testing.assert_allclose(exported, wanted, atol=0.02)


def test_the_preprocessing_is_the_one_that_was_given():
    extractor = bt.FeatureExtractor(nn.Flatten(), mean=[0.5] * 3, std=[0.25] * 3)
    wanted = (PIXELS / 255 - 0.5).flatten(1) / 0.25
    torch.testing.assert_close(extractor.feature_groups(PIXELS)["plain"], wanted)


def test_a_misspelt_layer_is_refused_with_the_right_name():
    with pytest.raises(ValueError, match="stem"):
        bt.FeatureExtractor(Blind(), layers=["stme"])
