"""fit, predict, evaluate, save and load, on small images and a small network."""

import json
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TinyNet, colour_images, states, write_folders
from PIL import Image
from torch import nn

import bayes_transfer as bt
from bayes_transfer.data import named
from bayes_transfer.data.images import Picture
from bayes_transfer.methods.full_network import METHODS
from bayes_transfer.methods.trainer import ImageTrainer
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.rescale import Diverged
from bayes_transfer.tasks.classes import CLASSES
from bayes_transfer.training.chains import Chain, Hyperparameters
from bayes_transfer.training.settings import Recipe
from bayes_transfer.utils import splits

SOURCE = {"image_size": 16, "batch_size": 8, "cycles": 4, "cycle_steps": 3, "fisher_batches": 4}


@pytest.fixture(scope="module")
def prior(photos):
    return bt.learn_prior(TinyNet(), photos / "held", **SOURCE)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(method, photos, tiny, prior):
    """From a random head, since the probe's would already be right."""
    row = METHODS[method]
    if row.prior in ("laplace", "kfac"):
        prior = bt.learn_prior(TinyNet(), photos / "held", method=row.prior, **SOURCE)
    given = prior if row.prior in ("learned", "laplace", "kfac") else None
    tiny |= {"head": "new", "steps": 40, "lr": 0.02} if row.trains else {}
    with warnings.catch_warnings(action="ignore"):  # of settings that some methods ignore
        model = bt.fit(photos / "train", method=method, prior=given, chains=3, **tiny)
    scores, samples = model.evaluate(photos / "test"), model._state.posterior.samples
    assert scores["error"] < 0.1 and scores["nll"] < 0.3
    assert len(samples) == (3 if row.many_chains else 1) * (2 if row.samples else 1)
    assert len(set(states(model))) == len(samples)
    assert torch.equal(samples[0].backbone.conv.weight, TinyNet().conv.weight) != row.trains


@pytest.mark.parametrize(
    "scale", ["grid", "grid_two_scales", "marglik", "marglik_per_layer", "elbo", 10.0, [1, 100]]
)
def test_every_way_to_choose_the_scale(scale, photos, tiny, prior):
    model = bt.fit(photos / "train", prior=prior, scale=scale, inference="sgld", **tiny)
    chosen = model.record["chosen"]
    assert chosen["mean_variance"] == pytest.approx(chosen["scale"] * prior.mean_variance)
    assert ("layer_scales" in chosen) == (scale == "marglik_per_layer")
    if scale == "grid":
        best = min(chosen["searches"]["mean variance"], key=lambda point: point[1])[0]
        assert chosen["mean_variance"] == pytest.approx(best)
    assert model.evaluate(photos / "test")["error"] < 0.1


def test_same_seed_same_result_and_the_global_generator_is_untouched(photos, tiny):
    def probs(seed, noise):
        state = torch.manual_seed(noise).get_state()
        found = bt.fit(photos / "train", seed=seed, **tiny).predict(photos / "test").probs
        assert torch.equal(state, torch.get_rng_state())
        return found

    assert np.array_equal(probs(0, 1), probs(0, 2))
    assert not np.array_equal(probs(0, 1), probs(1, 1))


def test_a_model_loads_in_a_fresh_process_without_its_data(photos, small_timm, tmp_path):
    shutil.copytree(photos / "train", tmp_path / "train")
    model = bt.fit(
        tmp_path / "train", backbone=small_timm, image_size=32, steps=4, out=tmp_path / "m"
    )
    shutil.rmtree(tmp_path / "train")
    code = (
        "import sys, numpy, bayes_transfer as bt; assert 'torch' not in sys.modules;"
        "numpy.save('p.npy', bt.load('m', device='cpu').predict(sys.argv[1]).probs);"
        "assert not {'nbdev', 'IPython', 'fastcore', 'papermill'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, photos / "test"], cwd=tmp_path, check=True)
    np.testing.assert_allclose(
        np.load(tmp_path / "p.npy"),
        model.predict(photos / "test").probs,
        atol=0.02 if torch.cuda.is_available() else 0,
    )


def test_saving_over_a_model_is_safe_and_damage_is_named(photos, tiny, tmp_path, monkeypatch):
    first, second = (bt.fit(photos / "train", seed=seed, chains=2, **tiny) for seed in (0, 1))
    wanted = first.predict(photos / "test").probs
    first.save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(
            "bayes_transfer.models.store.write_record",
            lambda *_: (_ for _ in ()).throw(OSError("disk full")),
        )
        second.save(tmp_path)
    with pytest.raises(ValueError, match="module of your own"):
        bt.load(tmp_path)
    loaded = bt.load(tmp_path, backbone=TinyNet(), device="cpu")
    second.save(tmp_path)
    assert np.array_equal(loaded.predict(photos / "test").probs, wanted)
    files = list(tmp_path.glob("sample-*.safetensors"))
    assert len(files) == 4
    files[0].write_bytes(files[0].read_bytes()[:-4])
    with pytest.raises(ValueError, match="truncated or damaged"):
        bt.load(tmp_path, backbone=TinyNet())
    index = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(index | {"version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        bt.load(tmp_path)


def test_every_form_of_input_gives_the_same_prediction(photos, tiny, tmp_path):
    model = bt.fit(photos / "train", inference="map", **tiny)
    found = model.predict(photos / "test")
    arrays = np.stack([np.asarray(Image.open(path)) for path in found.paths])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255
    np.savez(tmp_path / "a.npz", images=arrays)
    dataset = torch.utils.data.TensorDataset(tensors, torch.zeros(len(arrays)))
    for form in (
        found.paths,
        arrays,
        tensors,
        dataset,
        tmp_path / "a.npz",
        list(map(Image.fromarray, arrays)),
    ):
        assert np.array_equal(model.predict(form).probs, found.probs)
    for one in (found.paths[0], arrays[0], tensors[0]):
        np.testing.assert_allclose(model.predict(one).probs, found.probs[:1], atol=1e-2)
    with pytest.raises(ValueError, match="without Normalize"):
        model.predict(tensors - 0.5)


def test_classes_are_matched_by_name(photos, tiny, tmp_path):
    model = bt.fit(colour_images(6, 0), **tiny)
    shutil.copytree(photos / "test" / "red", tmp_path / "red")
    assert model.evaluate(tmp_path)["error"] == 0
    shutil.copytree(photos / "test" / "red", tmp_path / "mauve")
    with pytest.raises(ValueError, match="not trained on: mauve"):
        model.evaluate(tmp_path)


def test_averaging_equals_the_mean_softmax_and_decodes_once(photos, tiny, monkeypatch):
    model = bt.fit(photos / "train", batchnorm="train", mixed_precision=False, **tiny)
    samples, images = model._state.posterior.samples, colour_images(40, 5)[0]
    assert len({sample.backbone.bn.running_mean.sum().item() for sample in samples}) == 4
    pictures = named.open_images(images).pictures
    pixels = torch.from_numpy(np.stack([p.centre(16, 1.0) for p in pictures])).permute(0, 3, 1, 2)
    each = [sample(pixels).softmax(1) for sample in samples]
    opened, real = [], Picture.open
    monkeypatch.setattr(Picture, "open", lambda self: opened.append(self) or real(self))
    found, each = model.predict(images), torch.stack(each)
    assert len(opened) == len(images)
    np.testing.assert_allclose(found.probs, each.mean(0), atol=1e-6)
    entropy = torch.distributions.Categorical(each).entropy().mean(0)
    total = torch.distributions.Categorical(each.mean(0)).entropy()
    np.testing.assert_allclose(found.to_frame().mutual_information, total - entropy, atol=1e-5)


def test_one_image_a_class_works_and_says_so(tiny):
    for scale in ("auto", "grid"):
        with pytest.warns(UserWarning, match="too few images"):
            model = bt.fit(colour_images(1, 0), scale=scale, **tiny)
        assert model.evaluate(colour_images(5, 1))["error"] < 0.2
    assert model.record["chosen"]["mean_variance"] == pytest.approx(1e-4)
    images, labels = colour_images(4, 0)
    labels[0] = "rare"
    with pytest.warns(UserWarning, match="hold one out for rare"):
        bt.fit((images, labels), **tiny)


def test_the_head_keeps_every_class_when_n_is_smaller(photos, tiny):
    with pytest.warns(UserWarning, match="too few"):
        assert bt.fit(photos / "train", n=2, **tiny).predict(photos / "test").probs.shape == (30, 3)


@pytest.fixture
def runs(monkeypatch):
    """The names of the images that each chain trains on."""
    seen, real = [], ImageTrainer.batches
    monkeypatch.setattr(
        ImageTrainer,
        "batches",
        lambda self, rows, key: (
            seen.append(set(self.data.subset(rows).names)) or real(self, rows, key)
        ),
    )
    return seen


def test_the_search_leaves_out_val_and_the_refit_takes_it_in(photos, tiny, runs):
    bt.fit(photos / "train", val=photos / "held", scale=[0.1, 1], inference="map", **tiny)
    train, held = (set(named.open_images(photos / split).names) for split in ("train", "held"))
    assert runs == [train, train, train | held]


def test_groups_stay_on_one_side(photos, tiny, runs):
    def slide(path):
        return int(path[-7:-4]) // 6

    bt.fit(photos / "train", groups=slide, scale=[0.1, 1], inference="map", **tiny)
    held = runs[-1] - runs[0]
    assert held and not set(map(slide, held)) & set(map(slide, runs[0]))


def test_divergence_names_the_setting_and_a_search_survives_it(photos, tiny):
    with pytest.raises(Diverged, match="Lower lr \\(now 1e\\+06\\)"):
        bt.fit(photos / "train", method="sgd_init", lr=1e6, **tiny)
    chosen = bt.fit(photos / "train", method="sgd_init", lr=[0.001, 1e6], **tiny).record["chosen"]
    assert chosen["lr"] == 0.001 and chosen["searches"]["lr"][1] == [1e6, None]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"image_szie": 3}, "Did you mean 'image_size'"),
        ({"inference": "hmc"}, "Unknown inference"),
        ({"scale": "best"}, "Unknown scale"),
        ({"scale": -1}, "scale must be"),
        ({"steps": 1}, "steps must be"),
        ({"flip": "false"}, "True or False"),
        ({"backbone": "resnet18x"}, "Unknown backbone"),
        ({"device": "cuda:99"}, "not available"),
        ({"method": "bnn_learned"}, "needs a prior"),
        ({"groups": [1, 2]}, "2 entries for 24"),
        ({"n": 500}, "only 24"),
        ({"out": "/dev/null/x"}, "Cannot write"),
    ],
)
def test_bad_arguments_stop_before_training(wrong, message, photos, tiny, runs):
    with pytest.raises((ValueError, OSError), match=message):
        bt.fit(photos / "train", **tiny | wrong)
    assert not runs


def test_unreadable_files_are_all_listed(tiny, tmp_path):
    write_folders(tmp_path, *colour_images(3, 0))
    for name in ("red/empty.jpg", "blue/text.png", "red/._litter.jpg"):
        (tmp_path / name).write_text("no image")
    with pytest.raises(ValueError, match="(?s)2 images.*text.png.*empty.jpg"):
        bt.fit(tmp_path, **tiny)


def problem_for(photos, net, **changes):
    recipe = replace(Recipe(image_size=16, steps=10, batch_size=4, head="new"), **changes)
    images = named.open_images(photos / "train")
    return ImageTrainer(CLASSES, images, open_backbone(net), recipe, hardware.choose("cpu"), 0)


def test_filters_of_dead_channels_are_held_under_noise(photos):
    net = TinyNet()
    net.bn.running_var[2], net.conv.weight.data[2] = 1e-45, 0
    chain = Chain(
        problem_for(photos, net), np.arange(24), Hyperparameters(0.01, 1e-3, None, "sghmc", 0.1)
    )
    list(chain.steps())
    moved = (chain.net.backbone.conv.weight != net.conv.weight).flatten(1).any(1)
    assert moved.tolist() == [i != 2 for i in range(8)]


def test_streamed_batches_equal_kept_ones(photos, monkeypatch):
    def batches():
        made = problem_for(photos, TinyNet()).batches(np.arange(24), (0,))
        return list(made.load(range(8), torch.device("cpu"))), len(made.augmenter.store._kept)

    kept, count = batches()
    monkeypatch.setattr("bayes_transfer.data.loader.MEMORY", 5000)
    streamed, fewer = batches()
    assert count == 24 and fewer == 5
    torch.testing.assert_close(streamed, kept, rtol=0, atol=0)


def test_bfloat16_and_compile_run(photos, tiny, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: real(f, backend="aot_eager"))
    monkeypatch.setattr(hardware, "_has_bfloat16", lambda device: True)
    model = bt.fit(photos / "train", inference="map", compile=True, **tiny)
    assert "bfloat16" in model.record["device"] and model.evaluate(photos / "test")["error"] < 0.1


def test_a_feature_map_module_and_two_classes(tiny):
    images, labels = colour_images(8, 0)
    data = images[labels != "red"], labels[labels != "red"]
    model = bt.fit(data, **tiny | {"backbone": nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU())})
    with pytest.warns(UserWarning, match="trained on"):
        assert model.evaluate(data)["error"] == 0


def test_subsets_are_seeded_nested_and_even():
    labels = np.repeat(np.arange(4), [20, 20, 3, 20])
    for n in range(1, 63):
        rows = splits.subset(labels, n, 7)
        assert len(set(rows)) == n and set(rows) < set(splits.subset(labels, n + 1, 7))
        assert np.ptp(np.bincount(labels[rows], minlength=4)[[0, 1, 3]]) <= 1
    assert set(splits.subset(labels, 20, 7)) != set(splits.subset(labels, 20, 8))


def test_a_chain_follows_its_schedule_and_each_group_has_its_prior(photos):
    problem = problem_for(photos, TinyNet(), steps=8, samples=2, head_lr_factor=5.0)
    problem.head_precision = 6.0
    chain = Chain(problem, np.arange(12), Hyperparameters(0.01, 1e-3, None, "sghmc", 0.1))
    body, head = chain.optimizer.param_groups
    assert (body["weight_decay"], head["weight_decay"], body["num_data"]) == (1e-3, 0.5, 12)
    seen = [(body["lr"], head["lr"], body["temperature"]) for _ in chain.steps()]
    cosine = (1 + np.cos(np.pi * np.arange(4) / 4)) / 2
    wanted = np.transpose([0.01 * cosine, 0.05 * cosine, [0, 0, 0.1, 0.1]])
    np.testing.assert_allclose(seen, np.tile(wanted, (2, 1)))
