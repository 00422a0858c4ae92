"""A flip or a turn is used only where it keeps the truth."""

import numpy as np
import pytest
from scenes import fit, independent, pixels, put

import bayes_transfer as bt

Y, X = np.mgrid[:32, :32] - 15.5


def wedges(count, seed, directions):
    """A wedge that points one of the ways, by its class."""
    rng, labels = np.random.default_rng(seed), np.resize(directions, count)
    wedge = (abs(Y) < (10 - X) / 2) & (X > -10)
    turns = {"right": 0, "up": 1, "left": 2, "down": 3}
    images = [np.roll(np.rot90(wedge, turns[k]), rng.integers(-2, 3, 2), (0, 1)) for k in labels]
    return pixels(
        90 * np.array(images)[..., None] + rng.integers(0, 150, (count, 32, 32, 3))
    ), labels


def used(model):
    return [name for name in ("flip", "rotate") if model.record["settings"][name]]


@pytest.mark.parametrize(
    ("directions", "augment", "kept"),
    [
        (["left", "right"], None, []),
        (["left", "right", "up", "down"], "flip", []),
        (["up", "down"], "flip,rotate", ["flip"]),
    ],
)
@pytest.mark.parametrize("method", [{}, {"method": "sgd_init", "steps": 20}], ids=["head", "chain"])
def test_arrows_are_not_taught_the_wrong_way(directions, augment, kept, method):
    model = fit(wedges(40, 0, directions), augment=augment, **method)
    assert used(model) == kept and model.evaluate(wedges(60, 1, directions))["error"] < 0.05


def test_the_flip_would_have_done_harm_and_can_be_insisted_on():
    data, test = (wedges(40, seed, ["left", "right"]) for seed in (0, 1))
    checked, forced = (
        fit(data, augment="flip", method="sgd_init", steps=60, **flip)
        for flip in ({}, {"flip": True})
    )
    assert (
        used(forced) == ["flip"]
        and forced.evaluate(test)["nll"] > 3 * checked.evaluate(test)["nll"]
    )


def test_flips_and_turns_that_keep_the_truth_stay():
    images, labels = independent(90, 0)
    assert used(fit((images, labels), augment="flip,rotate")) == ["flip", "rotate"]


def tinted(count, seed, tints):
    """Wedges that all point right, whose class is a faint tint of their middle rows."""
    images, labels = wedges(count, seed, ["right"])[0].astype(int), np.arange(count) % tints
    images[np.arange(count), 12:20, :, labels] += 14
    return pixels(images), labels


def test_a_flip_stays_where_the_objects_only_happen_to_face_one_way():
    assert used(fit(tinted(150, 0, 3), augment="flip")) == ["flip"]


def test_one_mirrored_pair_among_many_classes_rules_the_flip_out():
    (images, labels), (arrows, ways) = tinted(150, 0, 3), wedges(30, 1, ["left", "right"])
    both = np.concatenate([images, arrows]), [*map(str, labels), *ways]
    assert used(fit(both, augment="flip")) == []


def lungs(root, classes, seed):
    rng = np.random.default_rng(seed)
    for i in range(5):
        mask = np.zeros((32, 32), np.uint8)
        for number, x in zip(classes, (-8, 8), strict=True):
            dx, dy = rng.integers(-1, 2, 2)
            mask[((X - x - dx) / 5) ** 2 + ((Y - dy) / 10) ** 2 < 1] = number
        put(
            root / "images" / f"{i}.png",
            pixels(rng.integers(130, 170, (32, 32)) - 100 * (mask > 0)),
        )
        put(root / "masks" / f"{i}.png", mask)
    return root


@pytest.mark.parametrize(("classes", "kept"), [((1, 2), []), ((1, 1), ["flip"])])
@pytest.mark.parametrize(
    "method", [{}, {"method": "sgd_init", "steps": 2, "batch_size": 2}], ids=["head", "chain"]
)
def test_masks_of_a_left_and_a_right_organ_are_not_mirrored(
    tmp_path, resnet18, small_heads, classes, kept, method
):
    options = {"task": "segmentation", "backbone": resnet18, "image_size": 64}
    model = bt.fit(lungs(tmp_path / "a", classes, 0), **options, **method)
    assert used(model) == kept
    assert method or min(model.evaluate(lungs(tmp_path / "b", classes, 1))["iou"].values()) > 0.7
