"""Tags and numbers: how their labels are read, and what is fitted to them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

import bayes_transfer as bt
from bayes_transfer.bayes.likelihoods import BERNOULLI, GAUSSIAN
from bayes_transfer.cli import main
from bayes_transfer.linear_head import fit_heads
from bayes_transfer.networks import hardware
from bayes_transfer.tasks.numbers import NUMBERS
from bayes_transfer.tasks.tags import TAGS
from bayes_transfer.utils.splits import folds

NAMES = np.array(["blue sky", "green", "red"])


def fit(data, task, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 12, 1), nn.ReLU())
    return bt.fit(data, task=task, **{"backbone": net, "image_size": 16, **options})


def lit(count, seed):
    """Each tag brightens its channel a little, so that some images are in doubt."""
    rng = np.random.default_rng(seed)
    has = rng.random((count, 3)) < 0.4
    shade = (80 + 50 * has + rng.normal(0, 16, (count, 3)))[:, None, None, ::-1]
    images = (shade + rng.integers(0, 40, (count, 16, 16, 3))).clip(0, 255).astype(np.uint8)
    return images, [list(NAMES[row]) for row in has], has


def dots(count, seed):
    """The number of white pixels in the two outer rings, which any crop would cut off."""
    rng = np.random.default_rng(seed)
    images, ring = rng.integers(0, 30, (count, 16, 16, 3), dtype=np.uint8), np.ones((16, 16), bool)
    ring[2:-2, 2:-2], numbers = False, rng.integers(1, 30, count)
    for image, number in zip(images, numbers, strict=True):
        image[tuple(rng.permutation(np.argwhere(ring))[:number].T)] = 255
        image[4:12, 4:12] += np.uint8(rng.integers(0, 4))
    return images, numbers + rng.normal(0, 1, count)


def table(folder, text, encoding="utf-8"):
    for name in "abc":
        Image.new("RGB", (4, 4)).save(folder / f"{name}.png")
    (path := folder / "labels.csv").write_text(text, encoding)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\na.png,bare soil;sea\nb.png,\nc.png,Sea ",
        'file,tags,site\na.png,"sea, bare soil",x\nb.png,,y\nc.png,sea,z',
        "file,labels\na.png,sea,bare soil\nb.png,\nc.png,sea",
        "file;labels\r\na.png;sea|bare soil\r\nb.png;\r\nc.png;sea",
        "file,labels\na.png,\"['sea', 'bare soil']\"\nb.png,[]\nc.png,['sea']",
        "file,tag\na.png,sea\nb.png,\nc.png,sea\na.png,bare soil",
        ",file,sea,bare soil\n0,a.png,1,1\n1,b.png,0,0\n2,c.png,TRUE,0",
        'image,choice\na.png,"{""choices"": [""sea"", ""bare soil""]}"\nb.png,\nc.png,sea',
    ],
)
def test_tags_in_every_form(text, tmp_path):
    for data in (table(tmp_path, text), tmp_path):
        images = TAGS.open(data)
        assert [Path(name).stem for name in images.names] == list("abc")
        assert [name.lower() for name in images.classes] == ["bare soil", "sea"]
        assert images.values.tolist() == [[1, 1], [0, 0], [0, 1]]


def test_later_tags_are_matched_by_name(tmp_path):
    def read(text):
        return TAGS.open_like(
            table(tmp_path, text), "test", ["bare soil", "sea"], None
        ).values.tolist()

    assert read("file,labels\na.png,Bare soil") == [[1, 0]] == read("file,sea,bare soil\na.png,0,1")
    assert read("file,sea,bare soil\na.png,0,0") == [[0, 0]]
    for text, words in [
        ("file,labels\na.png,sand", "not trained on: sand"),
        ("file,sea,sand\na.png,1,0", "no column for bare soil"),
        ("file,labels\na.png,#N/A", r"row 2 \(a.png\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            read(text)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("1.5.2", r"row 3 \(b.png\) has '1.5.2'"),
        ("many", "row 3.*'many'"),
        ("inf", "row 3"),
        ('"1,250"', "ambiguous"),
    ],
)
def test_a_cell_that_is_no_number_is_named_with_its_row(cell, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        fit(table(tmp_path, f"file,value\na.png,1\nb.png,{cell}\nc.png,3"), "regression")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=3), st.booleans())
def test_numbers_are_read_with_either_decimal_mark(values, comma):
    texts = [f"{value:.5f}".replace(".", ",") if comma else repr(value) for value in values]
    frame = pd.DataFrame({"file": ["a.png", "b.png", "c.png"], "mass": texts})
    found = NUMBERS.open_like(frame, "train", (), None).values[:, 0]
    np.testing.assert_allclose(found, values, rtol=1e-6, atol=1e-5)


def test_heads_for_tags_and_numbers_are_scikit_learns():
    torch.manual_seed(0)
    x = torch.randn(120, 30)
    x, splits = x - x.mean(0), folds(np.zeros(120, int), None, 0.2, 0, 5)
    scores = x[:, :2] + torch.randn(120, 2) / 2
    tags = fit_heads(x, (scores > 0.5).float().numpy(), 2, splits, BERNOULLI)
    theirs = LogisticRegression(C=1 / tags.precision, tol=1e-8).fit(x.double(), scores[:, 1] > 0.5)
    np.testing.assert_allclose(
        tags.weights[-1, 1], [*theirs.coef_[0], *theirs.intercept_], atol=0.02
    )
    for unit in (1e-6, 1e4):
        y = (unit * (scores[:, :1] + 50)).numpy()
        ours = fit_heads(x, y, 1, splits, GAUSSIAN)
        ridge = Ridge(ours.precision).fit(x.double(), y[:, 0])
        np.testing.assert_allclose(
            ours.weights[-1, 0], [*ridge.coef_, ridge.intercept_], atol=0.01 * unit
        )


def test_a_tagger_is_calibrated_scored_updated_and_handed_on(tmp_path):
    model, (images, tags, has) = fit(lit(150, 0)[:2], "multilabel"), lit(600, 1)
    found, scores = model.predict(images), model.evaluate((images, tags))
    assert scores["map"] == pytest.approx(metrics.average_precision_score(has, found.probs))
    assert list(scores["f1_by_tag"].values()) == pytest.approx(
        metrics.f1_score(has, found.probs >= 0.5, average=None)
    )
    assert scores["map"] > 0.95 and scores["ece"] < 0.03
    assert np.mean([ours == theirs for ours, theirs in zip(found.labels, tags, strict=True)]) > 0.75
    few = lit(12, 2)[:2]
    handed, alone = (
        fit(few, "multilabel", prior=p).evaluate((images, tags)) for p in (model, None)
    )
    assert handed["nll"] < 0.8 * alone["nll"]
    with pytest.warns(UserWarning, match="taken to lack white"):
        updated = model.update(
            (np.arange(252, 256, dtype=np.uint8).repeat(48).reshape(4, 4, 4, 3), [["white"]] * 4),
            out=tmp_path,
        )
    assert updated.classes == [*NAMES, "white"] and isinstance(updated, bt.Tagger)
    assert updated.predict(images).probs[:, 3].max() < 0.5


def test_a_regressor_chooses_its_views_and_its_intervals_cover_and_widen():
    model, (images, numbers) = fit(dots(200, 0), "regression"), dots(800, 1)
    found, scores = model.predict(images), model.evaluate((images, numbers))
    assert not any(view.crop for view in model._state.cache.augmentations)
    assert scores["mae"] == pytest.approx(
        metrics.mean_absolute_error(numbers, found.values), rel=1e-4
    )
    assert found.values.shape == (800,) and scores["mae"] < 1.2 and 0.85 < scores["coverage"] < 0.96
    strange = model.predict(np.full((1, 16, 16, 3), (0, 255, 0), np.uint8))
    assert np.ptp(strange.intervals(0.9)) > 2 * scores["width"] and strange.unfamiliar.all()
    assert (np.ptp(found.intervals(0.5), axis=1) < np.ptp(found.intervals(0.9), axis=1)).all()
    more, whole = (
        model.update(dots(50, 2)),
        fit(tuple(map(np.concatenate, zip(dots(200, 0), dots(50, 2), strict=True))), "regression"),
    )
    assert more.evaluate((images, numbers))["mae"] == pytest.approx(
        whole.evaluate((images, numbers))["mae"], rel=0.05
    )
    assert fit(dots(10, 3), "regression", prior=model).evaluate((images, numbers))["mae"] < 1.2


@pytest.mark.parametrize("asked", [{"inference": "sghmc"}, {"method": "l2sp"}, {"chains": 2}])
def test_the_papers_samplers_say_that_they_are_not_for_numbers(asked):
    with pytest.raises(ValueError, match="for classes and masks, not regression"):
        fit(dots(9, 0), "regression", **asked)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_the_command_line(task, small_timm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "test")):
        images, labels = dots(30, seed) if task == "regression" else lit(30, seed)[:2]
        Path("data", split).mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray(image).save(f"data/{split}/{i}.png")
        cells = (
            labels if task == "regression" else [";".join(f"={t}" for t in each) for each in labels]
        )
        pd.DataFrame({"file": [f"{i}.png" for i in range(30)], "y": cells}).to_csv(
            f"data/{split}.csv", index=False
        )
    assert (
        main(["fit", "data", "--task", task, "--backbone", small_timm, "--image-size", "32"]) == 0
    )
    assert main(["predict", "model", "data/test.csv", "--out", "p.csv"]) == 0
    assert main(["report", "model", "data"]) == main(["evaluate", "model", "data"]) == 0
    assert json.loads(capsys.readouterr().out).keys() & {"map", "coverage"}
    found = pd.read_csv("p.csv")
    assert (
        found.path[0] == "data/test/0.png" and "Worst mistakes" in Path("report.html").read_text()
    )
    assert (
        (found.low < found.value).all()
        if task == "regression"
        else found.labels.dropna().str.startswith("'=").all()
    )
    assert main(["predict", "model", "data/test", "--sets", "0.9"]) == 1


def two_numbers(count, seed):
    """The dots, and a thousandth of the centre's brightness."""
    images, numbers = dots(count, seed)
    shade = np.random.default_rng(seed).integers(0, 100, count)
    images[:, 4:12, 4:12, 0] += shade.astype(np.uint8)[:, None, None]
    return images, pd.DataFrame({"dots": numbers, "shade": shade / 1000})


@pytest.mark.parametrize("method", ["head", bt.FineTune(epochs=2)])
def test_several_numbers_are_fitted_whatever_their_units(method):
    (images, numbers), test = two_numbers(250, 0), two_numbers(300, 1)
    options = {"method": method, "augment": False, "mixed_precision": False, "groups": range(250)}
    model, scaled = (fit((images, numbers * k), "regression", **options) for k in (1, [1, 1e6]))
    found, scores = model.predict(test[0]), model.evaluate(test)
    assert np.allclose(
        scaled.predict(test[0]).values / [1, 1e6], found.values, rtol=0.02, atol=1e-3
    )
    assert found.intervals().shape == (300, 2, 2) and found.std.shape == (300, 2)
    assert list(found.to_frame())[1:5] == ["value_dots", "low_dots", "high_dots", "value_shade"]
    for column, name in enumerate(numbers):
        own, misses = scores["by_column"][name], found.values[:, column] - test[1][name]
        assert own["mae"] == pytest.approx(abs(misses).mean(), rel=1e-3)
        assert own["r2"] > 0.8 and 0.8 < own["coverage"] < 0.99


def test_a_table_of_several_numbers_from_fit_to_export(tmp_path):
    images, numbers = two_numbers(60, 0)
    for row, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{row}.png")
    frame = numbers.assign(file=[f"{row}.png" for row in range(60)])
    frame[:40].to_csv(first := tmp_path / "first.csv", index=False)
    frame[40:][["shade", "file", "dots"]].to_csv(more := tmp_path / "more.csv", index=False)
    with pytest.raises(ValueError, match=r"list them: .*\['dots', 'shade'\]"):
        fit(first, "regression")
    columns, bounds = {"label": ["dots", "shade"]}, {"shade": (0, 0.1)}
    fit(
        first, "regression", columns=columns, bounds=bounds, augment=False, mixed_precision=False
    ).save(tmp_path / "model")
    net = nn.Sequential(nn.Conv2d(3, 12, 1), nn.ReLU())
    model = bt.load(tmp_path / "model", backbone=net).update(more)
    assert np.allclose(model._state.cache.targets, numbers, atol=1e-4)
    highest = model.predict(two_numbers(200, 3)[0]).intervals().max((0, 2))
    assert highest[0] > 20 and highest[1] == pytest.approx(0.1)
    assert "Intervals for shade" in model.report(None, tmp_path / "report.html").read_text()
    assert model.export(tmp_path / "model.onnx")["gap"] < 0.02
    handed_on = bt.fit(two_numbers(15, 2), task="regression", prior=model)
    assert handed_on.record["chosen"]["head"] == "prior"
    frame[["file", "dots"]].to_csv(more, index=False)
    with pytest.raises(ValueError, match="a column for each"):
        model.update(more)
    frame.loc[3, "shade"] = None
    frame.to_csv(first, index=False)
    with pytest.raises(ValueError, match=r"'shade' .* row 5 .* a blank"):
        fit(first, "regression", columns=columns)


def test_named_columns_of_numbers_are_never_taken_by_their_position():
    x = np.random.default_rng(0).normal(size=(80, 4)).astype(np.float32)
    numbers = pd.DataFrame({"price": 3e5 + 5e4 * x[:, 0], "rooms": 3 + x[:, 1]})
    model = bt.fit((x[:60], numbers[:60]), task="regression")
    swapped = numbers[60:][["rooms", "price"]]
    assert model.classes == ["price", "rooms"]
    assert model.evaluate((x[60:], swapped)) == model.evaluate((x[60:], numbers[60:].to_numpy()))
    with pytest.raises(ValueError, match="under the same headings"):
        model.evaluate((x[60:], swapped.add_suffix("_2")))
    # A price is too large for half precision.
    handed_on = bt.fit((x[60:72], numbers[60:72]), task="regression", prior=model)
    assert handed_on.record["chosen"]["head"] == "prior"


def test_one_columns_decimal_comma_settles_the_others(tmp_path):
    rows = "file\tkg\tprice\na.png\t0,5\t1.251\nb.png\t2\t3.502\nc.png\t4\t2.753\n"
    path, columns = table(tmp_path, rows), {"label": ["kg", "price"]}
    model = fit(path, "regression", columns=columns)
    for each in (model, model.update(path)):
        assert each._state.cache.targets.tolist() == [[0.5, 1251], [2, 3502], [4, 2753]]


def test_an_export_reports_its_gap_from_a_predict_that_rounds_to_bfloat16(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(hardware, "_has_bfloat16", lambda _: True)
    images, numbers = two_numbers(60, 0)
    model = fit((images, numbers), "regression", augment=False)
    with pytest.warns(UserWarning, match="rounds to bfloat16"):
        gap = model.export(file := tmp_path / "model.onnx", data=(images[:8], numbers[:8]))["gap"]
    values = onnxruntime.InferenceSession(file).run(["values"], {"images": images[:8]})[0]
    differences = abs(values - model.predict(images[:8]).values) / numbers.to_numpy().std(0)
    assert gap == pytest.approx(differences.max(), rel=0.05)
