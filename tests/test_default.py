"""The self-tuning default: its maths, its choices, its budget and its stored form."""

import re

import numpy as np
import pytest
import timm
import torch
from helpers import TinyNet, colour_images, write_folders
from PIL import Image
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct
from sklearn.linear_model import LogisticRegression
from torch import nn

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.bayes.likelihoods import SOFTMAX
from bayes_transfer.data.named import open_images
from bayes_transfer.data.test_time import augmented_batches, shrunk
from bayes_transfer.linear_head import fit_heads, held_out_means, paired_gain
from bayes_transfer.methods import budget, extraction, features, last_layer, problem, select
from bayes_transfer.networks import batchnorm, dinov2
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.training.settings import Recipe, augmentation
from bayes_transfer.utils import progress
from bayes_transfer.utils.files import read_tensors
from bayes_transfer.utils.splits import folds


def spots(count, seed):
    """The class is the half, top or bottom, that holds a bright patch. Pooling blurs that."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    images = rng.integers(0, 120, (count, 32, 32, 3), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        y, x = 8 + 10 * label, rng.integers(8, 18)
        image[y : y + 6, x : x + 6] = 255
    return images, labels


def test_the_exact_head_is_scikit_learns_gaussian_process():
    torch.manual_seed(0)
    x, targets = torch.randn(30, 4).double(), torch.randn(30, 3).double()
    train, val = np.arange(20), np.arange(20, 30)
    found = held_out_means(1 + x @ x.T, targets, torch.tensor(0.25), [(train, val)])
    process = GaussianProcessRegressor(DotProduct(1.0), alpha=0.25, optimizer=None)
    np.testing.assert_allclose(found, process.fit(x[train], targets[train]).predict(x[val]))


def test_heads_fitted_in_the_span_equal_the_full_logistic_regression():
    torch.manual_seed(0)
    labels, x = np.arange(30) % 3, torch.randn(30, 80)
    x[:, :3] += 3 * torch.eye(3)[labels]
    x, splits = x - x.mean(0), folds(labels, None, 0.2, 0, 5)
    fitted = fit_heads(x, labels, 3, splits)
    for (train, val), weights, probs in zip(splits, fitted.weights, fitted.held_out, strict=False):
        model = LogisticRegression(C=1 / fitted.precision, tol=1e-8, max_iter=5000)
        wanted = model.fit(x[train].double(), labels[train]).predict_proba(x[val].double())
        np.testing.assert_allclose(probs, wanted, atol=0.02)
        np.testing.assert_allclose(
            (x[val] @ weights[:, :-1].T + weights[:, -1]).softmax(1), probs, atol=1e-5
        )


@pytest.mark.parametrize(
    ("images", "room", "kept"),
    [
        (60, 99, {"mean1": 1.0}),
        (300, 99, {"mean1": 0.9, "last": 0.1}),
        (300, 8, {"mean1": 1.0}),
    ],
)
def test_a_small_weight_is_kept_given_many_images_and_room(monkeypatch, images, room, kept):
    monkeypatch.setattr(
        last_layer, "learn_group_weights", lambda *_: ({"last": 0.1, "mean1": 0.9}, 0.0)
    )
    groups = {name: torch.zeros(images, 8) for name in ("last", "mean1")}
    found = last_layer.useful_groups(groups, np.zeros(images), [], SOFTMAX, lambda w: w <= room)
    assert found == pytest.approx(kept)


def test_a_cautious_temperature_does_not_run_off_when_every_answer_is_right():
    probs, labels = np.tile([0.9, 0.1], (49, 1)), np.zeros(49, int)
    scaled = uncertainty.tempered(probs, uncertainty.fit_temperature(probs, labels, cautious=True))
    assert scaled[0, 0] == pytest.approx(49.25 / 49.5, abs=1e-4)


def test_dinov2_computes_what_transformers_does(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = Dinov2Model(Dinov2Config(image_size=28, patch_size=14, **sizes)).eval()
    for weight in theirs.parameters():
        nn.init.normal_(weight, std=0.3)
    ours = timm.create_model(dinov2.ARCHITECTURE, img_size=28, embed_dim=24, depth=2, num_heads=2)
    theirs.save_pretrained(tmp_path)  # with the names of the published file
    ours.load_state_dict(dinov2.for_timm(read_tensors(tmp_path / "model.safetensors")[0]))
    pixels = torch.randn(2, 3, 28, 28)
    torch.testing.assert_close(ours.eval()(pixels), theirs(pixels).pooler_output, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_stages_are_read_from_each_family(name):
    extractor = bt.FeatureExtractor(timm.create_model(name)).eval()
    groups = extractor.feature_groups(255 * torch.rand(2, 3, 160, 160))
    assert {"last", "source", "mean4", "grid1"} <= set(groups)
    assert groups["grid2"].shape[1] == 4 * groups["mean2"].shape[1]


def test_views_keep_to_the_augmentation():
    def views(augment):
        return features.augmentations_for(Recipe(**{"test_crop": None} | augmentation(augment)))

    assert views(False) == [(None, False, 0)]
    assert not any(view.mirrored or view.turns for view in views("crop"))
    assert views("flip,rotate") == [(None, False, 0), (None, True, 1), (None, False, 2)]


def test_earlier_layers_solve_what_the_probe_cannot_and_the_model_is_kept(
    small_timm, tmp_path, capsys
):
    model = bt.fit(spots(40, 0), backbone=small_timm, image_size=32, steps=4, out=tmp_path)
    chosen, (images, labels) = model.record["chosen"], spots(60, 1)
    assert chosen["head"] == "layers"
    assert chosen["estimates"]["model"]["nll"] < 0.5 * chosen["estimates"]["probe"]["nll"]
    assert f"{chosen['estimates']['probe']['error']:.1%}" in capsys.readouterr().err
    assert model.evaluate((images, labels))["error"] < 0.05
    found, again = model.predict(images), bt.load(tmp_path).predict(images)
    assert np.array_equal(found.probs, again.probs) and found.sets(0.9) == again.sets(0.9)
    assert found.to_frame().mutual_information.max() > 0


def test_the_probe_is_kept_when_nothing_beats_it(tiny):
    """The class is the brightness. The other groups have length 1, and so cannot see it."""
    labels = np.arange(40) % 2
    images = np.broadcast_to(
        (160 + 60 * labels + np.arange(40) // 2)[:, None, None, None], (40, 16, 16, 3)
    )
    one_feature = nn.Conv2d(3, 1, 1, bias=False)
    nn.init.ones_(one_feature.weight)
    model = bt.fit((images.astype(np.uint8), labels), **tiny | {"backbone": one_feature})
    chosen = model.record["chosen"]
    assert chosen["head"] == "probe" and chosen["estimates"]["model"]["error"] == 0


def test_out_of_fold_sets_cover_about_as_promised(tiny):
    """With a third of the labels wrong, scores of images that were trained on would not."""

    def noisy(seed):
        images, labels = colour_images(30, seed)
        labels[:30] = np.random.default_rng(seed).permutation(labels[:30])
        return images, labels

    covered = []
    for seed in range(5):
        model, (images, labels) = bt.fit(noisy(seed), **tiny), noisy(seed + 10)
        covered += [y in s for y, s in zip(labels, model.predict(images).sets(0.85), strict=True)]
    assert 0.79 < np.mean(covered) < 0.95


def test_no_fold_is_scored_by_a_head_that_saw_its_group(photos, tiny, monkeypatch):
    seen, real = [], fit_heads
    monkeypatch.setattr(
        "bayes_transfer.methods.last_layer.fit_heads", lambda *a: seen.extend(a[3]) or real(*a)
    )
    groups = np.arange(24) % 8 // 2
    bt.fit(photos / "train", groups=groups, **tiny)
    assert seen and not any(set(groups[train]) & set(groups[val]) for train, val in seen)


def test_a_lead_is_not_a_matter_of_temperature():
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.ones(3), 400)
    labels = (truth.cumsum(1) < rng.random((400, 1))).sum(1)
    assert paired_gain([truth], [uncertainty.tempered(truth, 0.3)], labels)[0] == pytest.approx(
        0, abs=1e-4
    )
    gain, error = paired_gain([truth], [rng.permutation(truth)], labels)
    assert gain > 3 * error > 0


def at_speed(monkeypatch, speed, lap=0.0):
    """A backbone that does `speed` operations a second. Every lap of the clock takes `lap`."""
    monkeypatch.setattr(features.ImageFeatures, "timed", lambda self, *_: self.operations / speed)
    monkeypatch.setattr(budget, "_measured_speed", lambda: 1e12)
    monkeypatch.setattr(budget.Stopwatch, "lap", lambda *_, **__: lap)


@pytest.fixture
def offline(monkeypatch):
    """A short list of a blind network, one that cannot be fetched, and one that sees."""
    blind = TinyNet()
    nn.init.zeros_(blind.conv.weight)

    def fetch(name):
        if name == "absent":
            raise OSError("No network.")
        backbone = open_backbone(blind if name == "blind" else TinyNet())
        object.__setattr__(backbone.spec, "name", name)
        return backbone

    monkeypatch.setattr(select, "SHORT_LIST", ("blind", "absent", "sighted"))
    monkeypatch.setattr(select, "DEFAULT", "blind")
    monkeypatch.setattr(select, "SIZES", (8, 16, 24))
    monkeypatch.setattr(select, "open_backbone", fetch)


def test_the_best_of_the_short_list_is_chosen_within_the_budget(offline, photos, monkeypatch):
    def fit(**given):
        with pytest.warns(UserWarning, match="Going on without"):
            return bt.fit(photos / "train", **given).record["chosen"]

    at_speed(monkeypatch, 1e12)
    chosen = fit(time_budget=100)
    tried = {name.removesuffix(", BatchNorm adapted") for name in chosen["screened"]}
    assert tried == {"blind at 16 px", "sighted at 16 px", "sighted at 24 px"}
    best = min(chosen["screened"], key=chosen["screened"].get)
    assert best.startswith(f"sighted at {chosen['image_size']} px")
    at_speed(monkeypatch, 1e6)
    hurried = fit(time_budget=4)
    assert hurried["backbone"] == "sighted"
    assert not any("24 px" in name for name in hurried["screened"])
    with pytest.warns(UserWarning, match="the least that this fit costs is about 1 s"):
        assert list(fit(time_budget=1e-3)["screened"]) == ["blind at 8 px"]


@pytest.mark.filterwarnings("ignore:.*(Going on without|cannot be kept)")
def test_offline_a_hurried_fit_makes_do_with_what_is_cached(offline, photos, monkeypatch):
    at_speed(monkeypatch, 1e6)
    monkeypatch.setattr(select, "SHORT_LIST", ("sighted",))
    monkeypatch.setattr(select, "DEFAULT", "absent")
    assert bt.fit(photos / "train", time_budget=1e-3).record["chosen"]["backbone"] == "sighted"
    monkeypatch.setattr(select, "SHORT_LIST", ("absent",))
    with pytest.raises(OSError, match="No network"):
        bt.fit(photos / "train")


@pytest.mark.filterwarnings("ignore:.*Going on without")
@pytest.mark.parametrize(("gain", "size", "views"), [(0.02, 16, 1), (0.3, 24, 3)])
def test_more_pixels_and_views_are_taken_only_where_they_pay(
    gain, size, views, offline, photos, monkeypatch
):
    def nll(_, f):
        return (1 - gain) ** (len(f.augmentations) + (f.recipe.image_size > 16))

    monkeypatch.setattr(extraction.BackboneSelection, "nll", nll)
    monkeypatch.setattr(select, "DOUBLING", 10 * features.operations(open_backbone(TinyNet()), 16))
    model = bt.fit(photos / "train")
    assert (model.record["chosen"]["image_size"], len(model._state.cache.augmentations)) == (
        size,
        views,
    )


def test_a_large_set_is_screened_on_a_sample_and_keeps_the_groups_that_fit(small_timm, monkeypatch):
    monkeypatch.setattr(problem, "MOST_TRAINING", 20)
    monkeypatch.setattr(problem, "MOST_HELD_OUT", 10)
    monkeypatch.setattr(features, "IN_A_FILE", 25)
    monkeypatch.setattr(extraction, "MAX_ELEMENTS", 60 * 200)
    model = bt.fit(spots(40, 0), val=spots(20, 2), backbone=small_timm, image_size=32, steps=4)
    assert sum(model._state.posterior.samples[0].layout.widths.values()) <= 200
    assert model.record["chosen"]["estimates"]["model"]["images"] == 20
    assert model.evaluate(spots(40, 1))["error"] < 0.1


def test_a_resumed_fit_keeps_its_features_and_its_measured_speed(
    photos, tiny, tmp_path, monkeypatch
):
    def fit(out, speed):
        at_speed(monkeypatch, speed, lap=1 / speed)
        return bt.fit(photos / "train", out=tmp_path / out, time_budget=1, **tiny)

    wanted = fit("whole", 1e12)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(bt.FineTune, "fine_tuned", lambda *_: 1 / 0)
        fit("broken", 1e12)
    stored, written = set(tmp_path.glob("broken/.work/features/*")), []
    real = features.write_tensors
    monkeypatch.setattr(features, "write_tensors", lambda *a: written.append(a[0]) or real(*a))
    assert fit("broken", 1.0).record["chosen"] == wanted.record["chosen"]
    assert stored and len(written) == wanted.record["chosen"]["views"]  # the adapted backbone's


def test_a_short_budget_drops_views_and_counts_reading_and_heads(
    photos, tiny, monkeypatch, recwarn
):
    def views(seconds, lap=0.0):
        at_speed(monkeypatch, 1.0, lap)
        monkeypatch.setattr(features.ImageFeatures, "timed", lambda *_: 1.0)
        recwarn.clear()
        model = bt.fit(photos / "train", time_budget=seconds, **tiny)
        assert model.record["chosen"]["sampling"].startswith("not tried")
        return counted[-1], any("cannot be kept" in str(w.message) for w in recwarn)

    counted, real = [], features.ImageFeatures.read
    monkeypatch.setattr(
        features.ImageFeatures,
        "read",
        lambda *a: counted.append(len(a[0].augmentations)) or real(*a),
    )
    assert [views(100), views(25), views(20)] == [(3, False), (1, False), (1, True)]
    assert views(100, lap=20) == (1, True)
    monkeypatch.setattr(budget.Costs, "head", lambda *_: 50.0)
    assert views(100) == (1, True)


def test_progress_has_one_total(photos, tiny, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET", -1)
    bt.fit(photos / "train", **tiny)
    shown = capsys.readouterr().err.split("fitting: ", 1)[1]
    assert not re.search(r"\d+/\d+, about", shown)
    stages = re.findall(r"%, ([\w-]+), (?:about|up to) \d+ s left", shown)
    assert list(dict.fromkeys(stages)) == ["choosing", "features", "heads", "fine-tuning"]


@pytest.mark.parametrize("classes", [2, 12])
def test_the_fast_heads_choose_and_fit_as_scikit_learn_does(classes):
    torch.manual_seed(0)
    labels = np.arange(360) % classes
    x = (torch.randn(360, 160) + 0.3 * torch.randn(classes, 160)[labels]) / torch.arange(
        1, 161
    ) ** 0.5
    x, [(train, val)] = (x - x.mean(0)).double(), folds(labels, None, 0.2, 0, 1)
    fitted = fit_heads(x.float(), labels, classes + 1, [(train, val)])

    def probs(precision, rows):  # for two classes it fits the difference of our two rows
        model = LogisticRegression(C=(1 + (classes == 2)) / precision, tol=1e-8, max_iter=2000)
        return model.fit(x[rows], labels[rows]).predict_proba(x[val])

    losses = [
        uncertainty.nll(probs(k * fitted.precision, train), labels[val]) for k in (1, 0.316, 3.16)
    ]
    assert losses[0] < min(losses[1:]) + 0.005
    weights = fitted.weights[-1].double()
    ours = (x[val] @ weights[:-1, :-1].T + weights[:-1, -1]).softmax(1)
    np.testing.assert_allclose(ours, probs(fitted.precision, slice(None)), atol=0.01)
    assert not weights[-1, :-1].any() and weights[-1, -1] < weights[:-1, -1].min()


def test_what_turns_the_default_off(photos, tiny):
    assert "head" not in bt.fit(photos / "train", chains=1, **tiny).record["chosen"]
    with pytest.raises(ValueError, match="setting inference, lr turns that off"):
        bt.fit(photos / "train", time_budget=60, inference="map", lr=0.1, **tiny)
    with pytest.raises(ValueError, match="time_budget must be"):
        bt.fit(photos / "train", time_budget=0, **tiny)


def test_large_photos_are_decoded_once_and_seen_as_prediction_sees_them(
    tiny, tmp_path, monkeypatch
):
    images, labels = colour_images(2, 0)
    write_folders(tmp_path, images.repeat(30, 1).repeat(30, 2), labels)
    pictures = open_images(tmp_path).pictures
    small = list(shrunk(pictures, 16))
    assert small[0].open().size == (576, 480)
    views = features.augmentations_for(Recipe())
    assert torch.equal(*(next(augmented_batches(each, 16, views)) for each in (pictures, small)))
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or real(path))
    bt.fit(tmp_path, method="probe", **tiny)
    by_the_probe = len(opened)
    bt.fit(tmp_path, **tiny)
    assert len(opened) - by_the_probe <= by_the_probe


@pytest.mark.parametrize(
    "asked", [{"inference": "sghmc"}, {"method": "sgd_init", "lr": [0.01, 0.1]}]
)
def test_chains_show_one_total_too(asked, photos, tiny, monkeypatch):
    ends, real = [], progress.OverallProgress.step
    monkeypatch.setattr(
        progress.OverallProgress, "step", lambda self: ends.append(self) or real(self)
    )
    bt.fit(photos / "train", **asked, **tiny)
    assert len(set(ends)) == 1 and len(ends) == ends[0].stage.steps == 3 * tiny["steps"]


@pytest.mark.parametrize(("name", "block"), [("test_resnet", "grid2"), ("test_vit", "mean3")])
def test_the_short_cuts_of_prediction_change_nothing(name, block):
    torch.manual_seed(0)
    backbone, pixels = open_backbone(timm.create_model(name)), 255 * torch.rand(2, 3, 160, 160)
    batchnorm.refresh(backbone.module, [torch.randn(4, 3, 160, 160)])
    quick = batchnorm.folded(plain := bt.FeatureExtractor(backbone).eval())
    left = {k for k, layer in quick.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)}
    assert left <= {"backbone.bn1"}  # it follows a stem of several layers, not a convolution
    assert "last" not in (found := quick.feature_groups(pixels, [block]))
    torch.testing.assert_close(found[block], plain.feature_groups(pixels)[block], atol=1e-4, rtol=0)


def test_evaluate_decodes_each_file_once(photos, tiny, monkeypatch):
    model, opened, real = bt.fit(photos / "train", **tiny), [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or real(path))
    model.evaluate(photos / "test")
    assert len(opened) == len(set(opened)) == 30
