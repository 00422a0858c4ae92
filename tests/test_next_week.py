"""Updates, priors handed on, audits, suggestions, unfamiliar images and decisions."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES, TinyNet, colour_images, write_folders
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from scenes import independent
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import nn

import bayes_transfer as bt
from bayes_transfer.bayes.calibration import Calibration
from bayes_transfer.bayes.likelihoods import SOFTMAX
from bayes_transfer.cli import main
from bayes_transfer.data.named import open_images
from bayes_transfer.head_posterior import Laplace, fit_under_prior
from bayes_transfer.models import store
from bayes_transfer.models.predictions import Predictions

pytestmark = pytest.mark.filterwarnings("ignore:A full refit")
DIGITS = open_images("digits", "train")
TEST = DIGITS.subset(np.arange(900, 1297))


class Counting(nn.Sequential):
    seen = 0

    def forward(self, x):
        Counting.seen += len(x)
        return super().forward(x)


def net():
    torch.manual_seed(0)
    return Counting(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten())


def fit(data, **options):
    fixed = {"image_size": 8, "augment": False, "mixed_precision": False}
    return bt.fit(data, **{"backbone": net(), **fixed, **options})


def digits(start, stop, keep=range(10), labels=None):
    rows = np.arange(start, stop)[np.isin(DIGITS.strata[start:stop], keep)]
    pixels = [np.asarray(p.open()) for p in DIGITS.subset(rows).pictures]
    return pixels, DIGITS.strata[rows] if labels is None else labels(DIGITS.strata[rows])


def error(model, keep=range(10)):
    return model.evaluate(digits(900, 1297, keep))["error"]


@pytest.fixture(scope="module")
def model():
    return fit(digits(0, 300))


def test_ten_updates_with_a_new_class_equal_one_fit_and_read_only_new_images(tmp_path):
    fit(digits(0, 50, range(9))).save(tmp_path)
    lots = [digits(0, 50, [9])] + [digits(50 + 10 * i, 60 + 10 * i) for i in range(9)]
    for lot in lots:
        model = bt.load(tmp_path, backbone=net())
        before, Counting.seen = list(model.classes), 0
        updated = model.update(lot, out=tmp_path)
        assert Counting.seen == len(lot[0]) and model.classes == before
    ours, whole = (each.evaluate(TEST) for each in (updated, fit(digits(0, 140))))
    assert abs(ours["error"] - whole["error"]) < 0.01 and abs(ours["nll"] / whole["nll"] - 1) < 0.05
    assert (
        updated.record["updates"] == 10
        and "refit has become" in updated.record["chosen"]["notes"][0]
    )
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    with pytest.raises(ValueError, match="10 of these images were trained on"):
        updated.calibrate(lots[-1])


def test_a_small_update_advises_no_refit_but_one_of_strange_images_does(model):
    assert not model.update(digits(300, 330)).record["chosen"]["notes"]
    pixels, labels = digits(300, 330)
    with pytest.warns(UserWarning, match="of the new images are unlike"):
        model.update(([255 - each for each in pixels], labels))


def test_audit_finds_flipped_labels_and_update_corrects_them_without_the_files(tmp_path):
    pixels, truth = digits(0, 300)
    labels = np.where(np.arange(300) % 10 == 3, (truth + 1 + np.arange(300) % 7) % 10, truth)
    write_folders(tmp_path / "week1", pixels, labels.astype(str))
    model = fit(tmp_path / "week1")
    shutil.rmtree(tmp_path / "week1")
    table = model.audit()
    assert list(table) == ["path", "label", "suggested", "probability"] and len(table) == 300
    numbers = np.array([int(Path(path).stem) for path in table.path])
    assert (numbers[:30] % 10 == 3).mean() >= 0.8 and table.probability.is_monotonic_increasing
    mended = table.assign(label=truth[numbers].astype(str))[numbers % 10 == 3]
    write_folders(tmp_path / "other", pixels[::-1], labels.astype(str))  # the same file names
    mended.to_csv(tmp_path / "mended.csv", index=False)
    clean = fit(digits(0, 300)).predict(TEST).probs
    for corrections in (mended, tmp_path / "mended.csv", (pixels[3::10], truth[3::10])):
        updated = model.update(corrections)
        assert updated.record["data"]["images"] == 300
        np.testing.assert_allclose(updated.predict(TEST).probs, clean, atol=0.02)


def test_copies_and_groups_stay_together_across_updates():
    def frame(start, stop):
        pixels, labels = digits(start, stop)
        return pd.DataFrame(
            {"image": pixels, "label": labels, "writer": np.arange(stop - start) // 10}
        )

    model = fit(frame(0, 60), groups="writer").update(frame(60, 80))
    assert len(set(model._state.cache.groups)) == 6
    pixels, labels = independent(60, 0)  # digits have clusters of their own, by writer
    brighter = [np.minimum(each, 250) + 5 for each in pixels[:20]]
    cache = fit((pixels, labels)).update((brighter, labels[:20]))._state.cache
    assert np.array_equal(cache.groups[60:], cache.groups[:20]) and len(set(cache.copies)) == 60
    with pytest.warns(UserWarning, match="fitted with groups"):
        model.update(digits(80, 90))


def test_a_failed_update_leaves_the_saved_model_whole(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    monkeypatch.setattr(store, "write_record", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.update(digits(300, 320), out=tmp_path)
    with pytest.raises(ValueError, match="has no labels"):
        model.update(digits(300, 320)[0], out=tmp_path)
    again = bt.load(tmp_path, backbone=net())
    assert np.array_equal(again.predict(TEST).probs, model.predict(TEST).probs)
    assert len(again.audit()) == 300


def test_without_its_features_a_model_does_all_but_update_and_audit(model, tmp_path):
    model.save(tmp_path)
    model.save(tmp_path, features=False)
    assert (
        not list(tmp_path.glob("features*"))
        and "images[0]" not in (tmp_path / "model.json").read_text()
    )
    bare = bt.load(tmp_path, backbone=net())
    pd.testing.assert_frame_equal(bare.predict(TEST).to_frame(), model.predict(TEST).to_frame())
    assert bare.prior().fingerprint == model.prior().fingerprint
    assert len(bt.suggest(TEST, 3, model=bare)) == 3
    for call in (bare.audit, lambda: bare.update(digits(300, 310))):
        with pytest.raises(ValueError, match="saved without them"):
            call()


def test_a_head_under_a_prior_is_the_mode_that_scipy_finds():
    torch.manual_seed(0)
    x, labels = torch.randn(9, 60), np.arange(9) % 3
    prior = Laplace(torch.randn(3, 61) / 4, torch.randn(5, 61), torch.tensor([0.1, 0.3, 0.0]), 0.7)
    inputs, rows = np.c_[x, np.ones(9)], prior.rows.double().numpy()
    round_part = np.diag([0.7] * 60 + [0])
    precision = np.kron(np.diag(prior.curvature), rows.T @ rows) + np.kron(np.eye(3), round_part)

    def loss(flat):
        offset, logs = (
            flat - prior.mean.numpy().ravel(),
            log_softmax(inputs @ flat.reshape(3, 61).T, 1),
        )
        slope = ((np.exp(logs) - np.eye(3)[labels]).T @ inputs).ravel() + precision @ offset
        return offset @ precision @ offset / 2 - logs[range(9), labels].sum(), slope

    wanted = minimize(loss, np.zeros(183), jac=True, tol=1e-10).x.reshape(3, 61)
    np.testing.assert_allclose(
        fit_under_prior(prior, x, labels, [], SOFTMAX).weights[-1], wanted, atol=0.02
    )


def test_a_prior_is_as_good_as_pooling_and_holds_no_row_for_an_image(tmp_path):
    fit(digits(0, 100)).prior().save(path := tmp_path / "a.safetensors")
    assert not any(100 in t.shape or len(t) > 50 and t.ndim > 1 for t in load_file(path).values())
    new = fit(digits(100, 130), prior=path)
    assert error(new) < min(error(fit(digits(0, 130))) + 0.02, error(fit(digits(100, 130))) - 0.05)
    assert new.record["prior"]["fingerprint"] == bt.load_prior(path).fingerprint
    new.save(tmp_path / "b")
    later = bt.load(tmp_path / "b", backbone=net()).update(digits(130, 150))
    assert later.record["chosen"]["head"] == "prior" and later.prior().info["images"] == 150
    third = bt.fit(
        digits(150, 160), prior=later
    )  # one of each class: the chain of priors carries it
    assert error(third) < error(fit(digits(100, 160)))


def test_classes_are_matched_by_name_and_either_side_may_have_others():
    names = np.array(list("jihgfedcba"))
    source = fit(digits(0, 300, range(8), labels=lambda y: np.char.upper(names[y])))
    test, gains = digits(900, 1297, range(2, 10), labels=names.__getitem__), []
    for start in (300, 400, 500):  # with 30 images, one draw's gain depends on its folds
        few = digits(start, start + 40, range(2, 10), labels=names.__getitem__)
        handed, alone = fit(few, prior=source), fit(few)
        assert handed.classes == list("abcdefgh")
        gains.append(alone.evaluate(test)["error"] - handed.evaluate(test)["error"])
    assert min(gains) > 0 and np.mean(gains) > 0.08


@pytest.mark.parametrize("labels", [lambda y: (y + 1) % 10, lambda y: y + 10, np.sort])
def test_a_wrong_or_unrelated_source_goes_unused_and_costs_nothing(labels):
    source = fit(digits(0, 200, labels=labels))
    with pytest.warns(UserWarning, match="prior went unused"):
        model = fit(digits(300, 340), prior=source)
    assert model.record["prior"] is None and error(model) == error(fit(digits(300, 340)))


def test_a_prior_that_cannot_apply_is_refused(model, tmp_path):
    model.prior().save(path := tmp_path / "a.safetensors")
    for options, words in [
        ({"inference": "sghmc"}, "over a head"),
        ({"image_size": 16}, "8 px"),
        ({"task": "regression"}, "is for classification"),
        ({"backbone": None}, "Pass them as backbone="),
        ({"backbone": TinyNet()}, "other weights"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit(digits(0, 30), prior=path, **options)
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    with pytest.raises(ValueError, match="checksum"):
        bt.load_prior(path)


def test_a_sampled_model_hands_on_a_gaussian_over_its_backbone(photos, tiny):
    model = bt.fit(photos / "train", inference="sghmc", temperature=1.0, scale=1e-2, **tiny)
    weights = torch.stack([s.backbone.conv.weight for s in model._state.posterior.samples])
    torch.testing.assert_close((prior := model.prior()).mean["conv.weight"], weights.mean(0))
    torch.testing.assert_close(prior.variance["conv.weight"], weights.var(0, correction=0) / 2)
    assert (
        bt.fit(photos / "held", prior=model, inference="map", **tiny).record["prior"]["samples"]
        == 4
    )
    found = model.predict(photos / "test")
    for call in (lambda: model.update(photos / "held"), lambda: found.unfamiliar):
        with pytest.raises(ValueError, match="Fit it again with the default"):
            call()
    assert len(bt.suggest(photos / "held", 2, model=model)) == 2


def test_unfamiliar_images_are_flagged_with_the_false_alarms_asked_for():
    rows = np.random.default_rng(0).permutation(1297)
    model, fresh = fit(DIGITS.subset(rows[:450])), DIGITS.subset(rows[450:])
    for share in (0.05, 0.2):
        assert model.predict(fresh, false_alarms=share).unfamiliar.mean() == pytest.approx(
            share, rel=0.5
        )
    frames = [
        np.full((8, 8), 255, np.uint8),
        *np.random.default_rng(0).integers(0, 256, (9, 8, 8), np.uint8),
    ]
    table = model.predict(frames).to_frame()
    assert table.unfamiliar.all() and table.unfamiliarity.min() > 2


def test_suggestions_beat_random_picks_on_an_uneven_pool():
    shares = np.geomspace(1, 0.08, 10)[DIGITS.strata[:900]]
    pool = DIGITS.subset(np.flatnonzero(np.random.default_rng(0).random(900) < shares))

    def labelled(paths):
        return pool.subset(np.flatnonzero(np.isin(pool.names, paths)))

    first = bt.suggest(pool, 20, backbone=net(), image_size=8)
    more = bt.suggest(pool, 20, model=fit(labelled(first.path)))
    assert len({*first.path, *more.path}) == 40 and first.gain.sum() < 1
    picks = [np.random.default_rng(seed).permutation(pool.names)[:40] for seed in range(4)]
    chance = np.mean([error(fit(labelled(paths))) for paths in picks])
    assert error(fit(labelled([*first.path, *more.path]))) < chance - 0.07


def predictions(probs, calibration):
    return Predictions(
        ["a", "b", "c"], probs, probs, probs[:, 0], calibration, paths=[""] * len(probs)
    )


def test_sets_for_each_class_cover_the_rare_one():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet([6, 3, 0.4], 40_000)
    labels = (probs.cumsum(1) < rng.random((40_000, 1))).sum(1)
    found = predictions(probs[20_000:], Calibration.of(probs[:20_000], labels[:20_000]))

    def coverage(per_class):
        held = [
            "abc"[y] in s for y, s in zip(labels[20_000:], found.sets(0.9, per_class), strict=True)
        ]
        return np.bincount(labels[20_000:], held) / np.bincount(labels[20_000:])

    assert coverage(False)[2] < 0.6 and np.allclose(coverage(True), 0.9, atol=0.05)
    with pytest.warns(UserWarning, match="Every set holds c: .* 9 held-out"):
        few = predictions(probs[:5], Calibration.of(probs[:60], labels[:60])).sets(
            0.9, per_class=True
        )
    assert all("c" in names for names in few)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(0, 100), min_size=9, max_size=9))
def test_a_decision_has_the_least_expected_cost(costs):
    table, probs = np.reshape(costs, (3, 3)), np.random.default_rng(0).dirichlet([1] * 3, 20)
    frame = pd.DataFrame(table, list("abc"), list("abc")).iloc[::-1, [1, 2, 0]]
    for form in (table, frame, frame.to_dict("index")):
        for row, answer in zip(probs, predictions(probs, Calibration()).decide(form), strict=True):
            risks = [
                sum(row[truth] * table[truth, said] for truth in range(3)) for said in range(3)
            ]
            assert risks["abc".index(answer)] <= min(risks) + 1e-9


def test_costs_of_missing_a_class_and_bad_costs():
    found = predictions(np.array([[0.85, 0.1, 0.05], [0.92, 0.05, 0.03]]), Calibration())
    assert found.decide({"b": 10}) == ["b", "a"] and found.decide({}) == ["a", "a"]
    for costs in (
        {"d": 1},
        {"a": -1},
        np.eye(2),
        {"a": {"refer": 1}},
        pd.DataFrame({"a": [1]}, ["a"]),
    ):
        with pytest.raises(ValueError, match="class|cost"):
            found.decide(costs)


def test_a_second_week_on_the_command_line(small_timm, tmp_path, monkeypatch, capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    monkeypatch.chdir(tmp_path)
    images, labels = colour_images(12, 0)
    write_folders(Path("week1"), images, ["blue", *labels[1:]])
    for seed, name in enumerate(("week2", "site_b"), 1):
        write_folders(Path(name), *colour_images(4, seed))
    run("fit", "week1", "--backbone", small_timm, "--image-size", 32)
    assert list(run("audit", "model")[0].values())[:3] == ["week1/blue/000.png", "blue", "red"]
    run("report", "model", "week2", "--training-images")
    html = Path("report.html").read_text()
    assert all(words in html for words in ("Recall", "may be red", "Unfamiliar images"))
    assert len(run("suggest", "week2", "-n", 5, "--model", "model")) == 5
    Path("mended.csv").write_text("path,label\nweek1/blue/000.png,red\n")
    run("update", "model", "week2", "mended.csv")
    assert all(row["label"] == row["suggested"] for row in run("audit", "model"))
    rows = run("predict", "model", "site_b", "--sets", 0.8, "--per-class", "--costs", "red=1e9")
    assert {row["decision"] for row in rows} == {"red"} and {row["label"] for row in rows} == set(
        CLASSES
    )
    run("prior", "model", "--out", "a.safetensors")
    run(
        "fit",
        "site_b",
        "--prior",
        "a.safetensors",
        "--backbone",
        small_timm,
        "--out",
        "b",
        "--no-features",
    )
    assert json.loads(Path("b/model.json").read_text())["record"]["prior"]["images"] == 48
    assert main(["update", "b", "week2"]) == 1 and "saved without" in capsys.readouterr().err


def test_an_update_decodes_each_file_once(tmp_path, monkeypatch):
    model = bt.fit(colour_images(6, 0), backbone=TinyNet(), image_size=16)
    write_folders(tmp_path, *colour_images(2, 1))
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, *a: opened.append(file) or real(file, *a))
    assert model.update(tmp_path).record["data"]["images"] == 24
    assert len(opened) == 6
