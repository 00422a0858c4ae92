"""learn_prior, and priors in files."""

import json
import math
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from helpers import TinyNet, colour_images, flat
from safetensors.torch import save_file
from torch import nn

import bayes_transfer as bt
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.source import objectives
from bayes_transfer.utils.files import read_tensors

QUICK = {
    "image_size": 32,
    "batch_size": 4,
    "burn_in": 1,
    "cycles": 3,
    "cycle_steps": 2,
    "head_steps": 3,
}


@pytest.fixture(scope="module")
def prior(small_timm, photos):
    return bt.learn_prior(small_timm, photos / "held", **QUICK)


def test_the_file_holds_everything(prior, small_timm, tmp_path):
    scaled = prior.rescale(3.0, low_rank=2.0, layers={"bn1.bias": 5.0})
    scaled.save(tmp_path / "prior.safetensors")
    loaded = bt.load_prior(tmp_path / "prior.safetensors")
    assert loaded.fingerprint == scaled.fingerprint != prior.fingerprint
    assert set(loaded.info["held_out_loss"]) == {"pretrained weights", "SWAG mean"}
    assert open_backbone(prior=loaded).fingerprint == open_backbone(small_timm).fingerprint
    assert "rank 3" in repr(loaded) and len(loaded.plot().axes) == 2


def test_a_failed_write_leaves_the_old_file(prior, tmp_path, monkeypatch):
    def fail(_, path, __):
        Path(path).write_bytes(b"half")
        raise OSError("disk full")

    prior.save(tmp_path / "p.safetensors")
    monkeypatch.setattr("bayes_transfer.utils.files.save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        prior.rescale(2.0).save(tmp_path / "p.safetensors")
    assert [bt.load_prior(path).fingerprint for path in tmp_path.iterdir()] == [prior.fingerprint]


def test_a_hub_folder_and_a_hub_id(prior, tmp_path, monkeypatch):
    prior.save_pretrained(tmp_path / "someone" / "a-prior")
    assert "rank 3" in (tmp_path / "someone" / "a-prior" / "README.md").read_text()
    monkeypatch.setattr(
        "bayes_transfer.source.loading.hf_hub_download",
        lambda repo, file: (tmp_path / repo / file).resolve(strict=True),
    )
    for name in (tmp_path / "someone" / "a-prior", "someone/a-prior"):
        assert bt.load_prior(name).fingerprint == prior.fingerprint
    with pytest.raises(FileNotFoundError, match="the Hub gave no"):
        bt.load_prior("someone/else")


def test_each_bad_file_has_its_own_error(prior, photos, resnet18, tmp_path):
    path = tmp_path / "p.safetensors"
    prior.save(path)
    tensors, header = read_tensors(path)
    variance = tensors["variance/bn1.bias"]
    for i, (message, changed, changed_header) in enumerate(
        [
            ("plain checkpoint", {}, {"format": "pt"}),
            ("version 99.*Upgrade", {}, {"version": "99"}),
            ("NaN", {"variance/bn1.bias": variance * math.nan}, {"version": "1"}),
            ("negative", {"variance/bn1.bias": variance - 1}, {"version": "1"}),
            ("damaged", {}, {"parameters": json.dumps({"gone": {}}), "version": "1"}),
            ("checksum", {"variance/bn1.bias": variance * 2}, {}),
            ("checksum", {"buffer/new": variance.clone()}, {}),
            ("checksum", {}, {"parameters": header["parameters"].replace("1.0", "7.0", 1)}),
            ("checksum", {}, {"info": header["info"].replace("swag", "swig")}),
        ]
    ):
        save_file(tensors | changed, tmp_path / str(i), header | changed_header)
        with pytest.raises(ValueError, match=message):
            bt.load_prior(tmp_path / str(i))
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-100])
    torch.save(tensors, tmp_path / "old", _use_new_zipfile_serialization=False)
    plain = [(file, "plain checkpoint") for file in (resnet18, tmp_path / "old")]
    for file, message in ((tmp_path / "cut", "truncated"), *plain):
        with pytest.raises(ValueError, match=message):
            bt.load_prior(file)
    with pytest.raises(ValueError, match="does not fit this network"):
        bt.fit(photos / "train", backbone=TinyNet(), prior=prior)


def test_the_centre_and_batchnorm_are_choices(photos):
    net = TinyNet()
    plain = bt.learn_prior(net, photos / "held", **QUICK)
    moved = bt.learn_prior(net, photos / "held", center="swag", batchnorm="refresh", **QUICK)
    assert torch.equal(plain.mean["conv.weight"], net.conv.weight)
    assert torch.equal(plain.buffers["bn.running_var"], net.bn.running_var)
    assert not torch.equal(moved.mean["conv.weight"], net.conv.weight)
    assert not torch.equal(moved.buffers["bn.running_var"], net.bn.running_var)
    assert (
        open_backbone(net).under(moved).module.bn.running_var.equal(moved.buffers["bn.running_var"])
    )


def test_a_damaged_mean_is_reported(photos):
    good = TinyNet()
    with torch.no_grad():  # each class's logit is the brightness of its colour
        good.conv.weight.zero_()[:3, :, 1, 1] = torch.eye(3)
        good.bn.bias.fill_(3)
        good.fc.weight.copy_(5 * torch.eye(3, 8).flip(0))  # the classes are in sorted order
    with pytest.warns(UserWarning, match="SWAG mean is worse"):
        bt.learn_prior(good, photos / "held", center="swag", lr=0.05, weight_decay=20, **QUICK)


@pytest.mark.parametrize(
    "options", [{}, {"objective": "simclr"}, {"method": "laplace", "fisher_batches": 3}]
)
def test_unlabelled_images_and_part_of_a_transformer(options, photos):
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", num_classes=5, dynamic_img_size=True)
    prior = bt.learn_prior(
        vit, colour_images(5, 0)[0], layers=["blocks.5", "norm"], **QUICK | options
    )
    assert all(name.startswith(("blocks.5.", "norm.")) for name in prior.mean)
    assert 0 < prior.mean_variance < math.inf
    model = bt.fit(photos / "train", prior=prior, image_size=32, steps=4, chains=1)
    assert model.evaluate(photos / "test")["error"] < 0.2


def test_the_laplace_variance_is_one_over_the_fisher_plus_decay(photos, monkeypatch):
    monkeypatch.setattr(
        "bayes_transfer.source.learn.diagonal_fisher",
        lambda _, w: {k: torch.full_like(v, 2.0) for k, v in w.items()},
    )
    prior = bt.learn_prior(TinyNet(), photos / "held", method="laplace", weight_decay=0.5, **QUICK)
    assert prior.mean_variance == pytest.approx(1 / (27 * 2.5))


def test_a_prior_that_will_not_fit_is_refused_first(photos, monkeypatch):
    monkeypatch.setattr("bayes_transfer.networks.hardware.free_memory", lambda: 1000)
    with pytest.raises(MemoryError, match="Lower rank"):
        bt.learn_prior(TinyNet(), photos / "held")


def test_nt_xent_against_its_definition():
    z = torch.randn(6, 4, dtype=torch.float64)
    s = [[math.exp(torch.cosine_similarity(a, b, 0) / 0.5) for b in z] for a in z]
    wanted = sum(-math.log(s[i][(i + 3) % 6] / (sum(s[i]) - s[i][i])) for i in range(6)) / 6
    assert objectives.nt_xent(z, 0.5).item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("layout", ["module", "lightning", "fc", "sequential", "bare"])
def test_simclr_checkpoint_layouts(layout, tmp_path):
    net = torchvision.models.resnet18()
    net.fc = nn.Identity()
    head = nn.Sequential(
        nn.Linear(512, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8, bias=False)
    )
    body, numbered = net.state_dict, nn.Sequential(*net.children()).state_dict
    saved = {
        "module": {
            "model": body(prefix="module.encoder.") | head.state_dict(prefix="module.projector.")
        },
        "lightning": {
            "epoch": 3,
            "state_dict": body(prefix="encoder.") | head.state_dict(prefix="projection.model."),
        },
        "fc": {"state_dict": body(prefix="backbone.") | head.state_dict(prefix="backbone.fc.")},
        "sequential": numbered(prefix="backbone.")
        | head.state_dict(prefix="projection_head.layers."),
        "bare": body(),
    }[layout]
    torch.save(saved, tmp_path / "simclr.ckpt")
    found, x = open_backbone(tmp_path / "simclr.ckpt"), torch.rand(2, 3, 32, 32)
    features = net.eval()(x)
    torch.testing.assert_close(found.module(x), features)
    if layout == "bare":
        assert found.projection is None
    else:
        torch.testing.assert_close(found.projection.eval()(features), head.eval()(features))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_never_runs_code(tmp_path):
    torch.save({"x": Trap(tmp_path / "ran")}, tmp_path / "bad.pt")
    with pytest.raises(ValueError, match="unsafe"):
        open_backbone(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def four_files(tmp_path_factory):
    """A prior as the authors' code writes one: flat, in torchvision's `parameters()` order."""
    net = torchvision.models.resnet18()
    del net.fc
    mean = nn.utils.parameters_to_vector(net.parameters()).detach()
    parts = {
        "model": net.state_dict(),
        "mean": mean,
        "variance": torch.rand_like(mean),
        "covmat": torch.rand(3, len(mean)),
    }
    prefix = tmp_path_factory.mktemp("authors") / "resnet18_prior"
    for name, content in parts.items():
        torch.save(content, f"{prefix}_{name}.pt")
    return prefix, parts


@pytest.mark.parametrize("convention", [None, "authors", "replication", "elbo"])
def test_the_authors_files_under_each_convention(four_files, convention):
    prefix, parts = four_files
    s, k, eye = 7.0, 2, torch.eye(512)
    v, q = parts["variance"][-512:].diag(), parts["covmat"][:k, -512:]
    wanted = {
        None: s * (v + q.T @ q),
        "authors": s * v + 0.1 * eye + s**2 * q.T @ q,
        "replication": s / 2 * v + 0.1 * eye + s * q.T @ q / (2 * (k - 1)),
        "elbo": s * (v / 2 + 0.1 * eye + q.T @ q / (2 * (k - 1))),
    }[convention]
    prior, last = bt.load_prior(prefix, convention=convention, scale=s, rank=k), "layer4.1.bn2.bias"
    torch.testing.assert_close(
        prior.variance[last].diag() + prior.factor[last].T @ prior.factor[last], wanted
    )
    assert prior.info["backbone"]["architecture"] == "resnet18"
    assert all(torch.equal(mean, parts["model"][name]) for name, mean in prior.mean.items())


def test_export_round_trips_and_a_missing_file_is_named(four_files, tmp_path):
    prefix, parts = four_files
    prior = bt.load_prior(prefix)
    bt.export_prior(prior.rescale(4.0), tmp_path / "out")
    assert torch.equal(torch.load(tmp_path / "out_mean.pt"), flat(prior.mean).float())
    assert torch.equal(torch.load(tmp_path / "out_variance.pt"), 4 * parts["variance"])
    assert torch.equal(torch.load(tmp_path / "out_covmat.pt"), 2 * parts["covmat"])
    assert torch.load(tmp_path / "out_model.pt").keys() == parts["model"].keys()
    (tmp_path / "out_variance.pt").unlink()
    with pytest.raises(FileNotFoundError, match="out_variance.pt"):
        bt.load_prior(tmp_path / "out")
