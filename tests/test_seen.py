"""Evidence counts once: in priors, updates, calibration, scores and reports."""

import json

import numpy as np
import pytest
from scenes import coverage, discs, fit, independent, load, objects, put, table

import bayes_transfer as bt
from bayes_transfer.cli import main
from bayes_transfer.data.named import open_images

A, B, FRESH = independent(45, 0), independent(45, 1), independent(150, 2)


def both(*sets):
    return tuple(np.concatenate(parts) for parts in zip(*sets, strict=True))


def as_jpegs(root, data):
    for i, (image, label) in enumerate(zip(*data, strict=True)):
        put(root / label / f"{i}.jpg", image, quality=95)
    return root


@pytest.fixture(scope="module")
def model():
    return fit(A)


@pytest.fixture(scope="module")
def returned(model, tmp_path_factory):
    """The prior of site B, which started from that of site A."""
    at_b = fit(B, prior=model)
    assert at_b.record["chosen"]["head"] == "prior"
    at_b.prior().save(path := tmp_path_factory.mktemp("prior") / "b.safetensors")
    return path


@pytest.mark.parametrize("resaved", [False, True])
def test_a_prior_that_comes_back_is_not_fitted_to_the_same_images(returned, resaved, tmp_path):
    with pytest.warns(UserWarning, match=r"already trained on 4\d of these 45 images"):
        again = fit(as_jpegs(tmp_path, A) if resaved else A, prior=returned)
    assert again.record["prior"] is None and coverage(again, *FRESH) > 0.8


def test_under_a_prior_only_the_new_images_count(returned):
    new = independent(45, 3)
    mixed, alone = (fit(data, prior=returned) for data in (both(A, new), new))
    assert mixed.record["chosen"]["head"] == "prior"
    assert mixed.record["chosen"]["estimates"]["model"]["images"] == 45
    assert mixed.prior().info["images"] == alone.prior().info["images"] == 135
    assert abs(mixed.predict(FRESH[0]).probs - alone.predict(FRESH[0]).probs).mean() < 0.03
    updated = alone.update(B)
    assert updated.record["chosen"]["estimates"]["model"]["images"] == 45
    assert alone.evaluate(A)["training_scores"]


def test_a_prior_over_the_backbone_leaves_out_what_it_absorbed():
    short = {"steps": 4, "lr": 0.001, "scale": 0.01, "inference": "map"}
    first = fit(A, **short)
    with pytest.raises(ValueError, match="already trained on 45 of these 45"):
        fit(A, prior=first, **short)
    with pytest.warns(UserWarning, match="45 of these 90 images. They are left out"):
        assert fit(both(A, B), prior=first, **short).record["data"]["images"] == 45


@pytest.mark.parametrize("features", [True, False])
def test_scores_and_calibration_leave_out_copies_of_training_images(model, features, tmp_path):
    model.save(tmp_path / "m", features=features)
    model, copies = load(tmp_path / "m"), as_jpegs(tmp_path / "copies", A)
    with pytest.raises(ValueError, match=r"4\d of these images were trained on"):
        model.calibrate(copies)
    with pytest.warns(UserWarning, match="45 of these images were trained on.* left out"):
        assert model.evaluate(both(A, B)) == pytest.approx(model.evaluate(B) | {"left_out": 45})
    with pytest.warns(UserWarning, match="left out, and the other 45 are used"):
        ours = model.calibrate(both(A, B)).predict(FRESH[0]).sets(0.9)
    assert ours == load(tmp_path / "m").calibrate(B).predict(FRESH[0]).sets(0.9)
    model.save(tmp_path / "m")
    with pytest.warns(UserWarning, match="45 of these images calibrated the model"):
        load(tmp_path / "m").evaluate(B)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_training_scores_are_marked(task, tmp_path):
    data = A if task != "regression" else (A[0], A[0].mean((1, 2, 3)))
    model = fit(data, task=task)
    with pytest.warns(UserWarning, match="These are training scores"):
        assert model.evaluate(data)["training_scores"] is True
        page = model.report(data, tmp_path / "r.html").read_text()
    assert "These are training scores" in page and "data:image/jpeg" not in page


def visits(path, rows, **more):
    """A table of some of the views of 18 patients."""
    images, labels, who = (part[rows] for part in objects(18, 6, 0))
    files = [
        put(path.parent / f"{row}.png", image) for row, image in zip(rows, images, strict=True)
    ]
    return table(path, file=files, label=labels, patient=[f"P{i}" for i in who], **more)


def test_known_groups_neither_calibrate_nor_score(small_timm, tmp_path, capsys):
    first, rest = (
        visits(tmp_path / "a.csv", range(0, 72, 2)),
        visits(tmp_path / "b.csv", range(1, 108, 2)),
    )
    model = bt.fit(first, groups="patient", backbone=small_timm, image_size=32, out=tmp_path / "m")
    with pytest.raises(ValueError, match="36 of these images share a group"):
        model.calibrate(visits(tmp_path / "c.csv", range(1, 72, 2)))
    images, labels, who = (part[1::2] for part in objects(18, 6, 0))
    assert model.evaluate((images, labels), groups=[f"p{i}" for i in who])["left_out"] == 36
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path / "m"), str(rest)]) == 0
    assert json.loads(capsys.readouterr().out)["left_out"] == 36


def test_groups_in_an_update_apply_to_the_images_that_the_model_has():
    images, labels, who = objects(18, 6, 0)
    model = fit((images, labels), groups=np.arange(108)).update((images, labels), groups=who)
    named = fit((images, labels), groups=who)
    assert model.record["chosen"]["estimates"]["model"] == pytest.approx(
        named.record["chosen"]["estimates"]["model"]
    )


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    ("crossing", "held_out"), [([5], 36), (range(5, 72, 6), 36), (range(1, 72, 1), 108)]
)
def test_groups_hold_beside_a_column_of_splits(crossing, held_out, as_list, tmp_path):
    rows = np.arange(108)
    split = np.where((rows >= 72) | (np.isin(rows, crossing) & (rows % 6 > 0)), "val", "train")
    data = visits(tmp_path / "a.csv", rows, split=split)
    with pytest.warns(UserWarning, match="share a group"):
        model = fit(data, groups=rows // 6 if as_list else "patient")
    assert model.record["chosen"]["estimates"]["model"]["images"] == held_out


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_models_own_predictions_are_not_labels(task, tmp_path):
    model = fit(A if task != "regression" else (A[0], A[0].mean((1, 2, 3))), task=task)
    frame = model.predict(
        [put(tmp_path / f"{i}.png", x) for i, x in enumerate(B[0][:6])]
    ).to_frame()
    for use in (model.update, model.evaluate, lambda data: fit(data, task=task)):
        with pytest.raises(ValueError, match="own predictions"):
            use(frame)
    assert model.update(frame, columns={"label": frame.columns[1]}).record["data"]["images"] == 51


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "pets", "digits"])
def test_a_named_set_without_a_validation_split_gives_no_other(name):
    with pytest.raises(ValueError, match="no validation split"):
        open_images(name, "val")


def test_nor_does_a_named_set_of_masks(tmp_path):
    with pytest.raises(ValueError, match="voc has no validation split"):
        bt.fit(discs(tmp_path), task="segmentation", val="voc")
