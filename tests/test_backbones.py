"""Wrapped modules, other people's checkpoints, and timm models with arguments."""

import json
import shutil
import warnings
from dataclasses import asdict

import pytest
import timm
import torch
import torchvision
from helpers import TinyNet, colour_images
from torch import nn

import bayes_transfer as bt
from bayes_transfer.networks.backbones import open_backbone, rebuild
from bayes_transfer.networks.network import Spec

PLAIN, USUAL = ((0, 0, 0), (1, 1, 1)), (Spec.mean, Spec.std)
LEARN = {"image_size": 32, "batch_size": 4, "burn_in": 0, "cycles": 2, "cycle_steps": 2}


def normalisation(backbone):
    return backbone.spec.mean, backbone.spec.std


@pytest.fixture
def group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


def test_wrappers_change_nothing(group, tmp_path):
    net, data = timm.create_model("test_resnet", num_classes=3), colour_images(4, 0)
    plain, ddp = open_backbone(net), nn.parallel.DistributedDataParallel(net)
    for wrapped in (
        nn.DataParallel(net),
        torch.optim.swa_utils.AveragedModel(net),
        ddp,
        torch.compile(ddp, backend="eager"),
    ):
        found = open_backbone(wrapped)
        assert (found.fingerprint, found.spec) == (plain.fingerprint, plain.spec)
    priors = [bt.learn_prior(each, data, **LEARN) for each in (net, wrapped)]
    assert priors[0].fingerprint == priors[1].fingerprint
    own = nn.DataParallel(TinyNet())
    model = bt.fit(data, backbone=own, method="probe", image_size=16, out=tmp_path)
    for each in (own, TinyNet()):
        assert (
            bt.load(tmp_path, backbone=each).predict(data).probs == model.predict(data).probs
        ).all()


def test_a_model_that_was_stored_with_its_wrapper_keeps_it():
    wrapped = nn.DataParallel(TinyNet())
    stored = {"name": "DataParallel", "architecture": None, "mean": Spec.mean, "std": Spec.std}
    assert rebuild(stored, wrapped).module.state_dict().keys() == wrapped.state_dict().keys()


@pytest.mark.parametrize(
    ("first", "second", "taken"), [("student", "teacher", 1), ("encoder_q", "encoder_k", 0)]
)
def test_of_two_backbones_one_is_named_and_either_can_be_chosen(tmp_path, first, second, taken):
    saved, path = {}, tmp_path / "both.pth"
    for name in (first, second):
        head = nn.Sequential(nn.Linear(96, 4), nn.ReLU(), nn.Linear(4, 2))
        body = timm.create_model("test_resnet", num_classes=0)
        saved[name] = body.state_dict(prefix="backbone.") | head.state_dict(prefix="head.")
    torch.save(saved, path)

    def holds(found, name):
        return torch.equal(found.projection[0].weight, saved[name]["head.0.weight"]) and (
            torch.equal(found.module.conv1[0].weight, saved[name]["backbone.conv1.0.weight"])
        )

    with pytest.warns(
        UserWarning, match=f"several backbones.*'{[*saved][taken]}.backbone' is used"
    ):
        assert holds(open_backbone("test_resnet", path), [*saved][taken])
    with pytest.raises(ValueError, match=f"Choose from: {first}"):
        open_backbone("test_resnet", f"{path}#other")
    with warnings.catch_warnings(action="error"):
        assert all(holds(open_backbone("test_resnet", f"{path}#{name}"), name) for name in saved)
        torch.save({first: saved[first], second: saved[first]}, path)
        assert holds(open_backbone("test_resnet", path), first)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("test_resnet", {"layers": [1, 2, 1, 1]}),
        ("test_resnet", {"act_layer": "gelu"}),
        ("test_vit", {"depth": 2, "img_size": 32, "patch_size": 8}),
    ],
)
def test_model_args_are_saved_with_the_model(tmp_path, name, changes):
    net, data = timm.create_model(name, **changes), colour_images(3, 0)
    timm.models._hub.save_for_hf(
        net, tmp_path / "hub", model_args=changes, safe_serialization=False
    )
    backbone = open_backbone(f"local-dir:{tmp_path / 'hub'}")
    shutil.rmtree(tmp_path / "hub")
    model = bt.fit(data, backbone=backbone, method="probe", image_size=32, out=tmp_path / "m")
    assert (bt.load(tmp_path / "m").predict(data).probs == model.predict(data).probs).all()
    stored = asdict(backbone.spec)
    stored["options"] |= {"checkpoint_path": str(tmp_path / "gone.pt"), "pretrained": True}
    assert rebuild(stored).spec == backbone.spec


def normed(conv):
    """A convolution and its BatchNorm, nested as in a converted SimCLRv2."""
    return conv, nn.Sequential(nn.BatchNorm2d(conv.out_channels))


class Converted(nn.Module):
    """A block with the parameter names and order of github.com/Separius/SimCLRv2-Pytorch."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.projection = None
        if inputs != 4 * width:
            shortcut, bn = normed(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False))
            self.projection = nn.ModuleDict({"shortcut": shortcut, "bn": bn})
        self.net = nn.Sequential(
            *normed(nn.Conv2d(inputs, width, 1, bias=False)),
            *normed(nn.Conv2d(width, width, 3, stride, 1, bias=False)),
            *normed(nn.Conv2d(width, 4 * width, 1, bias=False)),
        )

    def forward(self, x):
        short = self.projection.bn(self.projection.shortcut(x)) if self.projection else x
        return (short + self.net[4:](self.net[2:4](self.net[:2](x).relu()).relu())).relu()


def converted_resnet50():
    stem = *normed(nn.Conv2d(3, 64, 7, 2, 3, bias=False)), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    net, inputs = nn.Sequential(nn.Sequential(*stem)), 64
    for count, width in zip((3, 4, 6, 3), (64, 128, 256, 512), strict=True):
        blocks = [Converted(inputs, width, 1 if width == 64 else 2)]
        blocks += [Converted(inputs := 4 * width, width, 1) for _ in range(count - 1)]
        net.append(nn.Sequential())
        net[-1].blocks = nn.Sequential(*blocks)
    for name, tensor in net.state_dict().items():
        if tensor.ndim == 1 and "running_mean" not in name:
            tensor.uniform_(0.5, 1)
    return net.eval()


def test_the_authors_simclr_checkpoint_and_a_prior_in_its_layout(tmp_path):
    net, fc, layers = converted_resnet50(), nn.Linear(2048, 10), []
    for sizes in ((2048, 16), (16, 16), (16, 8)):
        layers += [nn.Linear(*sizes, bias=False), nn.BatchNorm1d(sizes[1]), nn.ReLU()]
    head, body = nn.Sequential(*layers[:-1]).eval(), net.state_dict(prefix="net.")
    saved = {
        "resnet": body | fc.state_dict(prefix="fc."),
        "head": head.state_dict(prefix="layers."),
    }
    torch.save(saved, tmp_path / "p_model.pt")
    with pytest.warns(UserWarning, match="from 0 to 1.*p_model.pt.json"):
        found = open_backbone(tmp_path / "p_model.pt")
    x = torch.rand(2, 3, 40, 40)
    features = net(x).mean((2, 3))
    torch.testing.assert_close(
        found.network(nn.Identity()).eval()(255 * x), features, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(found.projection.eval()(features), head(features))
    torch.testing.assert_close(found.classifier(features), fc(features))

    mean = nn.utils.parameters_to_vector(net.parameters()).detach()
    for name, flat in (
        ("mean", mean),
        ("variance", mean.abs()),
        ("covmat", mean[None][:0].clone()),
    ):
        torch.save(flat, tmp_path / f"p_{name}.pt")
    with pytest.warns(UserWarning, match="from 0 to 1"):
        assert open_backbone(prior=bt.load_prior(tmp_path / "p")).fingerprint == found.fingerprint

    del body["net.4.blocks.2.net.4.weight"]
    torch.save(
        {"resnet": {k: v[..., :1] for k, v in body.items() if v.ndim == 1}}, tmp_path / "sk.pth"
    )
    with pytest.raises(ValueError, match="selective kernels"):
        open_backbone(tmp_path / "sk.pth")


def test_normalisation_is_told_by_statistics_then_by_name_and_can_be_stated(tmp_path, capsys):
    net = torchvision.models.resnet18()
    del net.fc
    prefix, pixels = tmp_path / "resnet50_ssl_prior", torch.rand(2, 3, 32, 32)
    made = bt.GaussianPrior(dict(net.named_parameters()), 1.0, buffers=dict(net.named_buffers()))
    bt.export_prior(made, prefix)
    with pytest.warns(UserWarning, match="from 0 to 1, as its name"):
        prior = bt.load_prior(prefix)
    other = open_backbone(timm.create_model("resnet18"))
    assert normalisation(open_backbone(prior=prior)) == normalisation(other.under(prior)) == PLAIN
    bt.export_prior(prior, tmp_path / "renamed")
    assert normalisation(open_backbone(prior=bt.load_prior(tmp_path / "renamed"))) == PLAIN

    for name, inputs, wanted in (
        ("any.pth", pixels, PLAIN),
        ("resnet50-1x.pth", (pixels - 0.5) / 0.29, USUAL),
    ):
        for _ in range(60):
            net.bn1(net.conv1(inputs))
        torch.save({"state_dict": net.state_dict()}, path := tmp_path / name)
        assert normalisation(open_backbone(path)) == wanted
        assert f"assuming that {name}" in capsys.readouterr().err
    (note := tmp_path / f"{name}.json").write_text(
        json.dumps({"mean": 0.5, "std": [0.1, 0.2, 0.3]})
    )
    assert normalisation(open_backbone(path)) == ((0.5,) * 3, (0.1, 0.2, 0.3))
    note.write_text(json.dumps({"mean": [124, 116, 104], "std": [58, 57, 57]}))
    with pytest.raises(ValueError, match="for pixels from 0 to 1"):
        open_backbone(path)
