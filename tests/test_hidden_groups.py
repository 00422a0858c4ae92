"""Groups that nobody named are found and held out, and independent images are left alone."""

import warnings

import numpy as np
import pytest
import scenes
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import coverage, fit, independent, objects, pixels, put, smooth
from sklearn.metrics import adjusted_rand_score

import bayes_transfer as bt

IMAGES, LABELS, WHO = objects(18, 6, 0)
NEW_IMAGES, NEW_LABELS, _ = objects(240, 1, 1)
ALONE = np.arange(len(IMAGES))  # as groups, these leave the folds random


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("objects")
    return [put(root / f"view{i:03}.png", image) for i, image in enumerate(IMAGES)]


@pytest.fixture(scope="module")
def model(files):
    return fit((files, LABELS))


def test_sets_cover_new_objects_where_random_folds_fail(model):
    assert coverage(model, NEW_IMAGES, NEW_LABELS) > 0.85
    control = fit((IMAGES, LABELS), groups=ALONE)
    error = control.evaluate((NEW_IMAGES, NEW_LABELS))["error"]
    assert control.record["chosen"]["estimates"]["model"]["error"] < 0.02 < 0.3 < error


def test_there_are_two_estimates_in_the_log_the_record_and_the_report(model, tmp_path, capsys):
    estimates = model.record["chosen"]["estimates"]
    error = model.evaluate((NEW_IMAGES, NEW_LABELS))["error"]
    assert estimates["similar_images"]["error"] < 0.05
    assert error / 2 < estimates["model"]["error"] < 2 * error
    model.update((IMAGES[:1], LABELS[:1]))
    page = model.report((NEW_IMAGES[:20], NEW_LABELS[:20]), tmp_path / "r.html").read_text()
    for text in (capsys.readouterr().err, page):
        assert "or more images like these" in text and "new objects or scenes" in text


def test_the_clusters_are_the_objects_and_can_be_named_as_groups(model, files):
    clusters = model.clusters().set_index("path").cluster
    assert adjusted_rand_score(WHO, clusters[list(map(str, files))]) > 0.95
    assert sum(len(axis.images) for axis in model.plot_clusters(3).axes) == 3 * 6
    assert "clusters" not in fit((files, LABELS), groups=clusters.to_dict()).record["chosen"]


def test_an_update_finds_clusters_that_span_the_weeks():
    first, second = (ALONE[week::2] for week in (0, 1))
    model = fit((IMAGES[first], LABELS[first])).update((IMAGES[second], LABELS[second]))
    assert model.record["chosen"]["clusters"] == {"count": 18, "images": 108}


def test_a_validation_set_of_the_same_objects_does_not_flatter():
    train, val = (np.flatnonzero((ALONE % 6 == 0) == held) for held in (False, True))
    model = fit((IMAGES[train], LABELS[train]), val=(IMAGES[val], LABELS[val]))
    assert coverage(model, NEW_IMAGES, NEW_LABELS) > 0.85


def test_a_named_method_holds_out_clusters_too():
    honest, control = (fit((IMAGES, LABELS), method="probe", groups=g) for g in (None, ALONE))
    ours, theirs = (each.evaluate((NEW_IMAGES, NEW_LABELS))["nll"] for each in (honest, control))
    assert honest.record["chosen"]["clusters"]["count"] == 18 and ours < theirs


def test_intervals_cover_the_numbers_of_new_objects():
    numbers = np.random.default_rng(0).normal(size=18 + 240)
    train, test = (IMAGES, numbers[WHO]), (NEW_IMAGES, numbers[18:])
    honest, control = (fit(train, task="regression", groups=g) for g in (None, ALONE))
    assert honest.evaluate(test)["coverage"] > 0.75 > 0.6 > control.evaluate(test)["coverage"]


def test_tags_that_only_an_object_has_are_not_foreseen_for_new_ones():
    tags = np.random.default_rng(0).random((18, 3)) < 0.5
    estimates = fit((IMAGES, 1 * tags[WHO]), task="multilabel").record["chosen"]["estimates"]
    assert estimates["model"]["map"] < 0.75 < 0.95 < estimates["similar_images"]["map"]


def test_frames_of_one_scene_are_held_out_together_for_masks(small_timm, tmp_path, monkeypatch):
    monkeypatch.setattr("bayes_transfer.methods.pixel_layer.STEPS", 20)
    rng = np.random.default_rng(0)
    for scene in range(5):
        look = rng.uniform(40, 200, 3) + 30 * scenes.smooth(rng)
        for name in (f"{scene}-{frame}.png" for frame in range(4)):
            put(tmp_path / "images" / name, scenes.pixels(look + 25 * scenes.smooth(rng)))
            put(tmp_path / "masks" / name, np.uint8(look[..., 0] > look[..., 0].mean()))
    model = bt.fit(tmp_path, task="segmentation", backbone=small_timm, image_size=32)
    table = model.clusters()
    assert "similar_images" in model.record["chosen"]["estimates"]
    assert adjusted_rand_score([path[-7] for path in table.path], table.cluster) > 0.6


def test_independent_images_get_the_model_that_random_folds_give():
    data, (images, _) = independent(90, 0), independent(30, 1)
    model, control = (fit(data, groups=groups) for groups in (None, np.arange(90)))
    assert "clusters" not in model.record["chosen"] and (model.clusters()["size"] == 1).all()
    np.testing.assert_allclose(
        model.predict(images).probs, control.predict(images).probs, atol=1e-4
    )


@pytest.fixture(scope="module")
def found():
    """Predictions of a model that is nearly always right, for its own kind and for noise."""
    images, labels = zip(
        *((scenes.tinted(c, i), c) for i, c in enumerate([*scenes.COLOURS] * 14)), strict=True
    )
    noise = np.random.default_rng(0).integers(0, 255, (20, 32, 32, 3), dtype=np.uint8)
    return fit((list(images[:30]), list(labels[:30]))).predict([*images[30:], *noise])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.floats(0.05, 0.96), st.booleans())
def test_no_set_is_empty_or_smaller_than_an_unfamiliar_images_probabilities(found, asked, by_class):
    with warnings.catch_warnings(action="ignore"):
        sets = found.sets(asked, by_class)
    assert all(label in each for label, each in zip(found.labels, sets, strict=True))
    assert found.unfamiliar[12:].all()
    for probs, each in zip(found.probs[12:], sets[12:], strict=True):
        assert sum(probs[found.classes.index(name)] for name in each) >= asked - 1e-6


def test_a_small_fine_tuned_model_is_calibrated():
    model = fit(independent(30, 0), method="finetune", steps=8)
    assert model.record["chosen"]["sampling"] == "kept"
    assert model.record["chosen"]["estimates"]["model"]["images"] >= 10
    assert coverage(model, *independent(150, 1)) > 0.75


def test_views_of_real_objects(samples):
    root, small = (
        samples / "domains" / "objects",
        {"backbone": "resnet18.a1_in1k", "image_size": 64},
    )
    model = bt.fit(root / "train", augment=False, **small)
    found = model.predict(root / "new")
    truth = [path.split("/")[-2] for path in found.paths]
    assert np.mean([t in s for t, s in zip(truth, found.sets(0.9), strict=True)]) >= 0.85


def test_a_range_of_the_number_to_predict_is_no_group():
    rng = np.random.default_rng(0)
    shades = rng.integers(0, 200, 300)
    images = (rng.integers(0, 50, (300, 8, 8, 3)) + shades[:, None, None, None]).astype(np.uint8)
    numbers = shades + rng.normal(0, 3, 300)
    torch.manual_seed(0)
    options = {"task": "regression", "backbone": torch.nn.Conv2d(3, 4, 3), "image_size": 8}
    model = bt.fit((images[:150], numbers[:150]), **options)
    assert model.evaluate((images[150:], numbers[150:]))["rmse"] < 5


def test_a_few_large_groups_are_found_all_the_same():
    images, _, who = objects(3, 20, 0, noise=15)
    model = fit((images, who + np.arange(60) % 10), task="regression")
    assert model.clusters()["size"].tolist() == [20] * 60


def test_the_images_of_a_tag_are_no_group():
    rng, kinds = np.random.default_rng(0), np.arange(90) % 3
    looks = [40 * smooth(rng) for _ in range(3)]
    images = pixels([120 + looks[kind] + 25 * smooth(rng) for kind in kinds])
    model = fit((images, [[f"tag{kind}"] for kind in kinds]), task="multilabel")
    assert model.clusters()["size"].max() < 5
    assert model.record["chosen"]["estimates"]["model"]["map"] > 0.99


def test_light_that_every_class_shares_spoils_no_estimate():
    """Holding out a class's points under one light would make the model far too unsure."""
    rng = np.random.default_rng(0)
    lights, means = rng.normal(size=(3, 40)), 0.2 * rng.normal(size=(6, 40))

    def points(count):
        labels = np.arange(count) % 6
        noise = 0.5 * rng.normal(size=(count, 40))
        return np.float32(means[labels] + lights[rng.integers(3, size=count)] + noise), labels

    model = bt.fit(points(72))
    scores, estimate = model.evaluate(points(600)), model.record["chosen"]["estimates"]["model"]
    assert abs(estimate["error"] - scores["error"]) < 0.1 and scores["ece"] < 0.1
