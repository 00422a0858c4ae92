"""Embeddings in and out, scikit-learn's conventions, and scores and removal without a test set."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers import TinyNet, colour_images
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayes_transfer as bt
from bayes_transfer.sklearn import BayesTransferClassifier, BayesTransferRegressor

CENTRES = np.random.default_rng(0).normal(size=(4, 24)) * 0.55


def blobs(count, seed, classes=4):
    y = np.arange(count) % classes
    return CENTRES[y] + np.random.default_rng([1, seed]).normal(size=(count, 24)), y


TEST = blobs(2000, 99)


@pytest.fixture(scope="module")
def model():
    return bt.fit(blobs(200, 0))


def test_classes_come_near_the_best_possible_with_honest_sets(model):
    x, y = TEST
    best = torch.tensor(x @ CENTRES.T - (CENTRES**2).sum(1) / 2).softmax(1).numpy()
    assert model.evaluate(TEST)["nll"] < log_loss(y, best) + 0.12
    covered = [label in each for label, each in zip(y, model.predict(x).sets(0.9), strict=True)]
    assert 0.86 < np.mean(covered) < 0.96
    assert model.predict(x).unfamiliar.mean() < 0.12 and model.predict(3 * x).unfamiliar.all()


def test_any_container_and_a_saved_model_give_the_same(model, tmp_path):
    x = TEST[0][:5]
    model.save(tmp_path / "m")
    for each in (x.tolist(), torch.tensor(x), pd.DataFrame(x), list(x)):
        np.testing.assert_allclose(
            bt.load(tmp_path / "m").predict(each).probs, model.predict(x).probs, atol=1e-6
        )


def test_tags_and_numbers():
    x, new = blobs(300, 0)[0], TEST[0]
    tags = bt.fit((x, 1 * (x[:, :3] > 0)), task="multilabel")
    assert tags.evaluate((new, 1 * (new[:, :3] > 0)))["map"] > 0.95
    noise = np.random.default_rng(2).normal(size=2300) * 0.3
    number = bt.fit((x, x[:, 0] - x[:, 1] + noise[:300]), task="regression")
    scores = number.evaluate((new, new[:, 0] - new[:, 1] + noise[300:]))
    assert scores["rmse"] < 0.35 and 0.85 < scores["coverage"] < 0.95
    assert number.evaluate()["rmse"] == pytest.approx(scores["rmse"], rel=0.15)


def test_update_prior_audit_and_suggest(model):
    few = blobs(12, 1)
    assert (
        bt.fit(few, prior=model.prior()).evaluate(TEST)["nll"]
        < 0.7 * bt.fit(few).evaluate(TEST)["nll"]
    )
    grown = bt.fit(blobs(150, 0, classes=3)).update(blobs(200, 2))
    pooled = bt.fit(tuple(map(np.concatenate, zip(blobs(150, 0, 3), blobs(200, 2), strict=True))))
    assert grown.classes == [0, 1, 2, 3]
    assert grown.evaluate(TEST)["nll"] == pytest.approx(pooled.evaluate(TEST)["nll"], rel=0.01)
    x, y = blobs(200, 0)
    x[7] = 2 * CENTRES[0]  # the classes overlap, so at its centre it would be one of many
    assert bt.fit((x, y)).audit().path[0] == "embeddings[7]"
    assert set(bt.suggest(np.r_[blobs(200, 0)[0], few[0]], 5, model=model).row) <= set(
        range(200, 212)
    )


def test_a_model_does_not_change_with_the_array_that_it_was_fitted_to():
    x, y = blobs(100, 0)
    x, more = x.astype(np.float32), blobs(20, 1)
    model = bt.fit((x, y))
    assert np.array_equal(x, blobs(100, 0)[0].astype(np.float32))
    before = model.update(more).predict(TEST[0]).probs
    x[:] = 0
    np.testing.assert_array_equal(model.update(more).predict(TEST[0]).probs, before)


def test_bad_embeddings_are_refused_with_the_cause(model):
    x, y = blobs(20, 0)
    holed = np.where(np.arange(20)[:, None] == 3, np.nan, x)
    for call, message in [
        (lambda: model.predict(x[:, :5]), "width 5"),
        (lambda: model.predict(x[0]), r"x\[None\]"),
        (lambda: model.predict(holed), r"embeddings\[3\].*NaN"),
        (lambda: bt.fit((holed, y)), r"embeddings\[3\].*NaN"),
        (lambda: bt.fit((scipy.sparse.csr_matrix(x), y)), "dense"),
        (lambda: bt.fit((x, y), backbone="resnet18"), "Leave out backbone="),
        (lambda: bt.fit((x[:, :5], y), prior=model), "one model"),
        (lambda: model.export("m.onnx"), "needs a model of images"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert model.predict(holed, on_error="skip").labels[3] is None


def test_the_embeddings_of_images_can_be_fitted_again(photos):
    model = bt.fit(photos / "train", backbone=TinyNet(), image_size=16)
    (images, labels), (new, truth) = colour_images(8, 0), colour_images(5, 1)
    x = model.embed(images)
    assert x.dtype == np.float32 and x.ndim == 2 and len(x) == 24
    assert bt.fit((x, labels)).predict(model.embed(new)).labels == list(truth)


def test_cross_validated_scores_foresee_the_test_set(model, tmp_path):
    scores = model.evaluate()
    assert scores["cross_validated"] and abs(scores["error"] - model.evaluate(TEST)["error"]) < 0.05
    assert "cross-validation" in model.report(path=tmp_path / "r.html").read_text()
    model.save(tmp_path / "bare", features=False)
    assert bt.load(tmp_path / "bare").evaluate()["error"] == pytest.approx(
        scores["error"], abs=0.02
    )


def test_removed_rows_are_forgotten_exactly(model):
    x, y = blobs(200, 0)
    wanted = bt.fit((x[:160], y[:160])).predict(TEST[0]).probs
    np.testing.assert_allclose(
        model.update(remove=x[160:]).predict(TEST[0]).probs, wanted, atol=1e-4
    )
    assert np.abs(model.predict(TEST[0]).probs - wanted).max() > 0.05
    with pytest.raises(ValueError, match="nothing was removed"):
        model.update(remove=TEST[0][:1])


def test_removal_says_what_the_backbone_has_learned(photos, tiny):
    model = bt.fit(photos / "train", method="finetune", **tiny)
    files = sorted((photos / "train").glob("*/*"))[::3]
    with pytest.warns(UserWarning, match="backbone was fine-tuned on"):
        smaller = model.update(remove=files)
    assert len(smaller.audit()) == 16 and not set(map(str, files)) & set(smaller.audit().path)


@pytest.mark.parametrize("estimator", [BayesTransferClassifier, BayesTransferRegressor])
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator(), on_fail=None, on_skip=None)
    assert len(results) > 40
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


def test_partial_fits_equal_one_fit_and_a_prior_helps_in_a_search(model):
    x, y = blobs(60, 3)
    whole, parts = BayesTransferClassifier().fit(x, y), BayesTransferClassifier()
    for rows in np.split(np.arange(60), [1, 3, 30]):
        parts = pickle.loads(pickle.dumps(parts.partial_fit(x[rows], y[rows])))
    np.testing.assert_allclose(
        parts.predict_proba(TEST[0]), whole.predict_proba(TEST[0]), atol=1e-3
    )
    assert (
        np.mean([t in s for t, s in zip(TEST[1], whole.predict_set(TEST[0]), strict=True)]) > 0.83
    )
    theirs = make_pipeline(
        StandardScaler(), LogisticRegressionCV(cv=3, scoring="neg_log_loss")
    ).fit(x, y)
    assert log_loss(TEST[1], whole.predict_proba(TEST[0])) < 1.05 * log_loss(
        TEST[1], theirs.predict_proba(TEST[0])
    )
    grid = {"prior": [None, model.prior()]}
    few_and_many = [(np.arange(12), np.arange(12, 500))]
    search = GridSearchCV(BayesTransferClassifier(), grid, cv=few_and_many, scoring="neg_log_loss")
    search.fit(*blobs(500, 4))
    assert search.best_params_["prior"] is not None


def test_the_regressors_deviation_is_that_of_its_errors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 6))
    y = 100 + x[:, 0] + rng.normal(size=1200) / 2
    values, std = BayesTransferRegressor().fit(x[:200], y[:200]).predict(x[200:], return_std=True)
    assert np.std((y[200:] - values) / std) == pytest.approx(1, abs=0.15)
