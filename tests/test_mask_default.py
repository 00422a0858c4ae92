"""The default for masks, and polygon files."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import signed, stripes, unpacked
from PIL import Image
from pycocotools import mask as coco_masks
from sklearn import metrics

import bayes_transfer as bt
from bayes_transfer.cli import main
from bayes_transfer.data.mask_sets import open_masks
from bayes_transfer.data.masks import IGNORED, check_masks
from bayes_transfer.data.named import open_images
from bayes_transfer.methods import pixel_head, pixel_layer, pixel_selection, tiles
from bayes_transfer.methods.pixel_layer import Standardiser
from bayes_transfer.methods.tiles import tile_predictions
from bayes_transfer.networks import deeplab
from bayes_transfer.tasks.masks import MaskScores

TINTS = np.array([[40, 40, 40], [190, 40, 40], [40, 190, 40], [40, 40, 190]])
pytestmark = pytest.mark.usefixtures("small_heads")


def scene(seed, shape=(64, 80), kinds=(1, 2), side=18):
    rng, mask = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    for kind in kinds:
        y, x = rng.integers(np.array(shape) - side)
        mask[y : y + side, x : x + side] = kind
    return (TINTS[mask] + rng.integers(0, 60, (*shape, 3))).astype(np.uint8), mask


def write(root, seeds, edit=lambda mask: mask, names=None, **options):
    for seed in seeds:
        image, mask = scene(seed, **options)
        for kind, array in {"images": image, "masks": edit(mask)}.items():
            (root / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(root / kind / f"{seed}.png", compress_level=1)
    if names:
        (root / "classes.txt").write_text("\n".join(names))
    return root


def fit(data, **options):
    torch.manual_seed(0)
    small = {"backbone": timm.create_model("test_resnet"), "image_size": 96}
    return bt.fit(data, task="segmentation", val_fraction=0.34, **small | options)


@pytest.fixture
def test(tmp_path):
    return write(tmp_path / "test", range(100, 106))


def test_the_default_is_fitted_saved_reported_and_written_out(tmp_path, test, capsys):
    model = fit(write(tmp_path / "train", range(6)), out=tmp_path / "model")
    scores, found = model.evaluate(test), model.predict(test)
    assert scores["miou"] > 0.85 and scores["ece"] < 0.02 and scores["auroc"] > 0.9
    truth = np.ravel([scene(seed)[1] for seed in range(100, 106)])
    assert scores["dice"] == pytest.approx(
        metrics.f1_score(truth, np.ravel(found.masks), average="macro")
    )
    assert (
        bt.load(tmp_path / "model").evaluate(test)
        == pickle.loads(pickle.dumps(model)).evaluate(test)
        == scores
    )
    assert model.predict(np.full((64, 64, 3), 255, np.uint8)).unfamiliar.all()
    assert (
        main(["predict", str(tmp_path / "model"), str(test), "--out", str(out := tmp_path / "out")])
        == 0
    )
    assert pd.read_csv(out / "areas.csv").area_2.tolist() == [(m == 2).sum() for m in found.masks]
    assert Image.open(out / "overlays/100.png.jpg").size == (80, 64)
    grey = np.asarray(Image.open(out / "uncertainty/100.png.png"))
    np.testing.assert_allclose(grey / 255 * np.log(3), found.uncertainty[0], atol=0.01)
    assert "Dice" in model.report(test, tmp_path / "r.html").read_text()
    pool = [
        *(scene(seed)[0] for seed in range(20, 26)),
        *(scene(s, kinds=[3], side=40)[0] for s in range(3)),
    ]
    assert {f"images[{i}]" for i in (6, 7, 8)} & set(bt.suggest(pool, 2, model=model).path)


def test_a_fine_tuned_segmenter_is_saved_updated_and_handed_on(tmp_path, test):
    data, more = write(tmp_path / "a", range(24)), write(tmp_path / "b", range(30, 33))
    frozen, tuned = (fit(data, method=method) for method in ("head", bt.FineTune(epochs=2)))
    for part in ("backbone", "fine"):
        old, new = (
            next(getattr(m._state.posterior.samples[0], part).parameters()) for m in (frozen, tuned)
        )
        assert not torch.equal(old, new)
    assert tuned.record["chosen"]["fine_tuning_gain"]["groups"] > 1
    tuned.save(tmp_path / "model")
    again = bt.load(tmp_path / "model")
    assert again.evaluate(test) == tuned.evaluate(test)
    again.prior().save(tmp_path / "prior.safetensors")
    handed_on = bt.fit(more, task="segmentation", prior=tmp_path / "prior.safetensors")
    weights = (
        next(m._state.posterior.samples[0].backbone.parameters()) for m in (tuned, handed_on)
    )
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-6)
    for model in (tuned, again.update(more), again.update(data), handed_on):
        assert model.evaluate(test)["miou"] > 0.8
    # Its held-out images stay usable, unless they must be read again for a new mask.
    held = [m._state.seen.used_for("head").sum() for m in (again, again.update(data))]
    assert held[0] == held[1] > 1
    write(data, range(24), edit=lambda mask: np.where(mask == 2, 1, mask).astype(np.uint8))
    assert not again.update(data)._state.seen.used_for("head").any()


def test_the_streamed_auroc_is_scikit_learns():
    torch.manual_seed(0)
    probs, scores = (3 * torch.randn(3, 40, 50)).softmax(0), MaskScores(3)
    truth = torch.multinomial(probs.flatten(1).T, 1).view(40, 50)
    scores.add(probs, truth.byte().numpy())
    wanted = metrics.roc_auc_score(
        (probs.argmax(0) != truth).ravel(), -(probs * probs.log()).sum(0).ravel()
    )
    assert scores.auroc() == pytest.approx(wanted, abs=1e-3)


def test_scribbles_are_masks(tmp_path, test):
    def scribbled(mask):
        return np.where(np.arange(64)[:, None] % 12 == 5, mask, IGNORED).astype(np.uint8)

    train = write(tmp_path / "train", range(6), scribbled)
    write(train, [7], lambda mask: np.full_like(mask, IGNORED))
    assert fit(train).evaluate(test)["miou"] > 0.8


def test_small_things_in_a_large_photo_survive_and_tiles_leave_no_seam(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_layer, "AN_IMAGE", 3000)
    large = {"shape": (900, 1200), "kinds": [1] * 6, "side": 8}
    model, (image, mask) = fit(write(tmp_path, range(3), **large)), scene(9, **large)
    (found,) = model.predict(image).masks
    assert metrics.jaccard_score(mask.ravel(), found.ravel()) > 0.5
    monkeypatch.setattr(tiles, "TILE", 2000)
    assert (model.predict(image).masks[0] != found).sum() < 0.1 * mask.sum()


def test_an_update_takes_a_new_class_and_a_corrected_mask_without_the_old_files(tmp_path):
    week1 = write(tmp_path / "week1", range(5), names=["soil", "leaf", "stem"])
    write(week1, [5], lambda mask: 2 - mask)
    model = fit(week1)
    shutil.rmtree(week1)
    order, names = np.array([3, 2, 1, 0], np.uint8), ["bug", "stem", "leaf", "soil"]
    week2 = write(tmp_path / "week2", range(10, 14), order.__getitem__, names, kinds=(1, 2, 3))
    write(week2, [5], order.__getitem__)
    with pytest.warns(UserWarning, match="show no bug"):
        updated = model.update(week2, out=tmp_path / "model")
    assert (
        updated.classes == ["soil", "leaf", "stem", "bug"]
        and updated.record["data"]["images"] == 10
    )
    images, masks = zip(*(scene(seed, kinds=(1, 2, 3)) for seed in range(50, 56)), strict=True)
    found = bt.load(tmp_path / "model").predict(list(images)).masks
    assert metrics.jaccard_score(np.ravel(masks), np.ravel(found), average=None).min() > 0.7
    earlier = write(tmp_path / "earlier", [60], names=["soil", "leaf", "stem"])
    assert updated.evaluate(earlier)["iou"]["leaf"] > 0.7


def test_a_segmenters_prior_remembers_what_new_scribbles_lack(tmp_path, test):
    fit(write(tmp_path / "a", range(6))).prior().save(path := tmp_path / "a.safetensors")

    def inner(mask):
        flat = (mask == np.roll(mask, (6, 6), (0, 1))) & (mask == np.roll(mask, (-6, -6), (0, 1)))
        return np.where(flat, mask, IGNORED).astype(np.uint8)

    few = write(tmp_path / "b", range(10, 13), inner)
    handed = fit(few, prior=path)
    assert (
        handed.record["prior"]
        and handed.evaluate(test)["miou"] > fit(few).evaluate(test)["miou"] + 0.03
    )
    wrong = fit(write(tmp_path / "c", range(6), lambda mask: (mask + 1) % 3))
    with pytest.warns(UserWarning, match="prior went unused"):
        assert fit(few, prior=wrong).record["prior"] is None


def test_the_size_is_chosen_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_selection, "SIZES", (32, 64, 128))
    options = {
        "task": "segmentation",
        "backbone": timm.create_model("test_resnet"),
        "val_fraction": 0.5,
    }
    chosen = bt.fit(train := write(tmp_path, range(4), side=10), **options).record["chosen"]
    assert len(chosen["screened"]) == 2 and f"at {chosen['image_size']} px" in min(
        chosen["screened"], key=chosen["screened"].get
    )
    with pytest.warns(UserWarning, match="cannot be kept"):
        assert bt.fit(train, time_budget=1e-3, **options).record["chosen"]["image_size"] == 32


def test_a_setting_of_the_sampler_still_asks_for_deeplab(tmp_path, resnet18):
    model = bt.fit(
        write(tmp_path, range(2)),
        task="segmentation",
        backbone=resnet18,
        steps=4,
        batch_size=2,
        image_size=32,
        chains=1,
    )
    assert isinstance(model._state.posterior.samples[0], deeplab.DeepLab)


SQUARES = {"leaf": (1, 1, 9, 7), "spot": (3, 3, 5, 5)}  # left, top, right, bottom


def wanted_mask():
    mask = np.zeros((8, 12), np.uint8)
    mask[1:7, 1:9], mask[3:5, 3:5] = 1, 2
    return mask


def coco(file, outline=lambda l, t, r, b: [[l, t, r, t, r, b, l, b]], ids=(9, 4)):  # noqa: E741
    shapes = [
        {
            "id": i,
            "image_id": 1,
            "category_id": i,
            "segmentation": outline(*box),
            "area": (box[2] - box[0]) ** 2,
            "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]],
        }
        for i, box in zip(ids, SQUARES.values(), strict=True)
    ]
    categories = [
        {"id": i, "name": name} for i, name in zip((*ids, 0), (*SQUARES, "unused"), strict=True)
    ]
    images = [{"id": 1, "file_name": file, "height": 8, "width": 12}]
    return {"images": images, "categories": categories, "annotations": shapes[::-1]}


def run_lengths(left, top, right, bottom):
    (mask := np.zeros((8, 12), np.uint8, order="F"))[top:bottom, left:right] = 1
    found = coco_masks.encode(mask)
    return found | {"counts": found["counts"].decode()}


def labelme(file):
    shapes = [
        {
            "label": name,
            "shape_type": "polygon",
            "points": [[a, b], [c - 1, b], [c - 1, d - 1], [a, d - 1]],
        }
        for name, (a, b, c, d) in SQUARES.items()
    ]
    return {
        "shapes": shapes,
        "imagePath": file,
        "imageHeight": 8,
        "imageWidth": 12,
        "imageData": None,
    }


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (12, 8)).save(root / name)
        else:
            (root / name).write_text(json.dumps(content), "utf-8-sig")
    return root


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"train/a.png": None, "train/_annotations.coco.json": coco("a.png")}, ""),
        ({"images/a.png": None, "result.json": coco("images\\a.png", run_lengths)}, ""),
        ({"images/a.png": None, "annotations/x.json": coco("a.png")}, "annotations/x.json"),
        ({"a.png": None, "a.json": labelme("renamed.jpg"), "notes.json": [1]}, ""),
        ({"pics/a.png": None, "json/a.json": labelme("..\\pics\\a.png")}, ""),
    ],
)
def test_polygon_files_as_tools_export_them(files, given, tmp_path):
    images = open_masks(lay_out(tmp_path, files) / given, "train")
    check_masks(images)
    assert images.classes == ("background", "leaf", "spot") and len(images) == 1
    assert np.array_equal(images.masks[0].open(), wanted_mask())


def test_coco_splits_are_matched_by_name_and_faults_are_named(tmp_path):
    files = {"train2017/a.png": None, "val2017/a.png": None}
    files |= {"annotations/instances_train2017.json": coco("a.png")}
    files |= {"annotations/instances_val2017.json": coco("a.png", ids=(4, 9))}
    train = open_masks(lay_out(tmp_path, files), "train", ignore="spot")
    val = open_masks(tmp_path, "val", reading=train.reading)
    assert "val2017" in val.names[0] and "train2017" in train.names[0]
    assert np.array_equal(val.masks[0].open(), np.where(wanted_mask() == 2, IGNORED, wanted_mask()))
    with pytest.raises(FileNotFoundError, match="no test split"):
        open_masks(tmp_path, "test")
    with pytest.raises(ValueError, match="a box and no outline"):
        open_masks(
            lay_out(tmp_path / "boxes", {"a.png": None, "x.json": coco("a.png", lambda *_: [])}),
            "train",
        )
    with pytest.warns(UserWarning, match="no LabelMe file .b.png"):
        open_masks(
            lay_out(tmp_path / "part", {"a.png": None, "b.png": None, "a.json": labelme("a.png")}),
            "train",
        )


def test_whole_masks_are_what_the_head_gives_at_each_pixel(tmp_path):
    posterior = fit(write(tmp_path, range(3)), image_size=160)._state.posterior
    net, image, cpu = posterior.samples[0], scene(9)[0], posterior.hardware
    y, x = torch.arange(64 * 80) // 80, torch.arange(64 * 80) % 80
    points = torch.stack([(x + 0.5) / 80, (y + 0.5) / 64], 1)
    rows = net.rows(net.feature_maps(Image.fromarray(image), cpu), points, cpu)
    logits = pixel_head.PixelHead(net.hidden, net.output)(Standardiser(net.centre, net.scale)(rows))
    wanted = ((logits + net.offset) / posterior.calibration.softmax_temperature).softmax(1)
    (piece,) = tile_predictions(posterior, open_images(image).pictures)
    torch.testing.assert_close(piece.probs.flatten(1).T, wanted, atol=0.01, rtol=0)


def test_a_set_that_is_too_large_to_mirror_is_not_charged_for_mirroring(tmp_path, monkeypatch):
    """The budget affords the largest size for these images, but not for twice as many."""
    monkeypatch.setattr(pixel_selection, "SIZES", (16, 32, 64))
    monkeypatch.setattr(pixel_selection, "SAMPLE", 4)
    monkeypatch.setattr(pixel_selection, "MIRRORED", 10)
    monkeypatch.setattr(
        pixel_selection.PixelSelection,
        "_seconds",
        lambda _, size, passes, heads: passes * size.extractor.sizes[0] / 4,
    )
    options = {
        "task": "segmentation",
        "backbone": timm.create_model("test_resnet"),
        "method": "head",
    }
    model = bt.fit(write(tmp_path, range(16), side=10), val_fraction=0.5, **options)
    assert len(model.record["chosen"]["screened"]) == 2


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_segmenter_on_a_transformer_keeps_its_features(version, tmp_path, monkeypatch):
    """Format 3 and head prior 1 read three stages, and later ones the last in its context."""
    monkeypatch.setattr(pixel_head, "HIDDEN", 8)
    stored, image = unpacked(f"vit-segmenter-{version}.tar.xz", tmp_path / "stored"), stripes(7)[0]
    model, wanted = bt.load(stored / "model"), json.loads((stored / "wanted.json").read_text())
    model.save(tmp_path / "again")
    for each in (model, bt.load(tmp_path / "again")):
        np.testing.assert_allclose(each.predict(image).uncertainty[0][::4, ::4], wanted, atol=2e-3)

    more = write(tmp_path / "more", range(4))
    model.prior().save(tmp_path / "prior.safetensors")
    later = [model.update(more)] + [
        fit(more, backbone=signed("test_vit"), image_size=64, prior=folder / "prior.safetensors")
        for folder in (stored, tmp_path)
    ]
    assert [each._state.posterior.samples[0].context for each in later] == [version > 3] * 3


@pytest.mark.parametrize("side, context", [(2, False), (18, True)])
def test_only_masks_of_objects_get_a_patchs_context(side, context, tmp_path):
    data = write(tmp_path / "train", range(3), side=side, kinds=[1] * 4)
    fit(data, backbone=signed("test_vit"), image_size=64, out=tmp_path / "model")
    assert bt.load(tmp_path / "model")._state.posterior.samples[0].context is context
