from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from helpers import TinyNet, colour_images, peak_memory, write_folders
from scipy.special import softmax
from sklearn import calibration, metrics
from torchmetrics.functional.classification import binary_auroc, multiclass_calibration_error

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.reports.page import verdict


def simulated(count, sharpening=1.0, seed=0):
    """Labels drawn from the truth, and probabilities that exaggerate it by `sharpening`."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, 5))
    return softmax(sharpening * logits, 1), (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_scores_match_scikit_learn_and_torchmetrics():
    probs, labels = simulated(1500, 1.3)
    found, predicted, confidence = uncertainty.scores(probs, labels), probs.argmax(1), probs.max(1)
    right, sure = calibration.calibration_curve(
        predicted == labels, confidence, n_bins=15, strategy="quantile"
    )
    assert found == pytest.approx(
        {
            "error": metrics.zero_one_loss(labels, predicted),
            "mean_class_error": 1 - metrics.balanced_accuracy_score(labels, predicted),
            "nll": metrics.log_loss(labels, probs),
            "brier": sum(metrics.brier_score_loss(labels == k, probs[:, k]) for k in range(5)),
            "ece": multiclass_calibration_error(
                torch.tensor(probs), torch.tensor(labels), 5, 15
            ).item(),
            "ece_equal_mass": np.abs(right - sure).mean(),
            "overconfidence": (sure - right).mean(),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize(
    ("sharpening", "word"),
    [(2.0, "is overconfident"), (1.0, "neither"), (0.5, "is underconfident")],
)
def test_temperature_scaling_undoes_a_known_exaggeration(sharpening, word):
    probs, labels = simulated(20_000, sharpening)
    said = verdict(probs.max(1), probs.argmax(1) == labels)
    assert word in said and ("groups=" in said) == (sharpening > 1)
    temperature = uncertainty.fit_temperature(probs, labels)
    assert temperature == pytest.approx(sharpening, rel=0.03)
    np.testing.assert_allclose(
        uncertainty.tempered(probs, temperature), simulated(20_000)[0], atol=0.02
    )


@pytest.mark.parametrize(("count", "coverage"), [(9, 0.9), (25, 0.9), (50, 0.8)])
def test_coverage_over_many_splits_matches_the_promise(count, coverage):
    probs, labels = simulated(5000, 3.0)
    truth, rng, held = probs[np.arange(5000), labels], np.random.default_rng(1), []
    for _ in range(3000):
        first, rest = np.split(rng.permutation(truth), [count])
        held.append((rest >= uncertainty.conformal_threshold(first, coverage)).mean())
    assert coverage - 0.005 < np.mean(held) < coverage + 1 / (count + 1) + 0.005


def test_deferring_and_auroc():
    confidence, correct = np.array([0.9, 0.8, 0.8, 0.6, 0.5]), np.array([1, 1, 0, 1, 0], bool)
    curve = uncertainty.risk_coverage(confidence, correct)
    assert curve.coverage.tolist() == [0.2, 0.6, 0.8, 1] and curve.risk == pytest.approx(
        [0, 1 / 3, 0.25, 0.4]
    )
    assert [curve.threshold_for(e) for e in (0.1, 0.3, 0.5)] == [0.9, 0.6, 0.5]
    assert uncertainty.risk_coverage(confidence, ~correct).threshold_for(0.1) == np.inf
    wanted = binary_auroc(torch.tensor(confidence), torch.tensor([1, 1, 0, 0, 0]))
    assert uncertainty.auroc(confidence[2:], confidence[:2]) == pytest.approx(wanted.item())


def test_calibration_is_kept_and_its_misuse_is_named(photos, tiny, tmp_path):
    model = bt.fit(photos / "train", inference="sghmc", **tiny)
    before = model.predict(photos / "test")
    with pytest.raises(ValueError, match="model.calibrate"):
        before.sets(0.9)
    with pytest.raises(ValueError, match="24 of these images were trained on"):
        model.calibrate(colour_images(8, 0))  # the training images again, as an array
    with pytest.raises(ValueError, match="at least 10"):
        model.calibrate(colour_images(1, 9))
    model.calibrate(photos / "held").calibrate(photos / "held").save(tmp_path)
    found = model.predict(photos / "test")
    again = bt.load(tmp_path, backbone=TinyNet(), device="cpu").predict(photos / "test")
    assert np.array_equal(found.probs, again.probs) and found.sets(0.9) == again.sets(0.9)
    assert found.labels == before.labels and not np.allclose(found.probs, before.probs, atol=1e-6)

    def mislabelled(
        count, seed
    ):  # a set is never empty, so a model that is always right covers all
        (images, labels), rng = colour_images(count, seed), np.random.default_rng(seed)
        return images, np.where(rng.random(len(labels)) < 0.6, rng.permutation(labels), labels)

    covered = []
    for seed in range(10, 50):
        images, labels = mislabelled(10, seed + 100)
        sets = model.calibrate(mislabelled(13, seed)).predict(images).sets(0.8)
        covered += [y in s for y, s in zip(labels, sets, strict=True)]
    assert np.mean(covered) == pytest.approx(0.8, abs=0.05)
    frame = found.to_frame()
    np.testing.assert_allclose(
        frame.entropy, frame.expected_entropy + frame.mutual_information, atol=1e-6
    )
    assert (
        model.defer_threshold(photos / "held", 0.5)
        == model.predict(photos / "held").probs.max(1).min()
    )
    with pytest.raises(ValueError, match="needs at least 99"):
        found.sets(0.99)


def test_the_report_is_self_contained_and_names_stay_text(tiny, tmp_path):
    images, labels = colour_images(6, 0)
    hostile = {"red": "<script>alert(1)", "green": "$\\frac{$", "blue": '"><b onload=x>'}
    write_folders(tmp_path / "data", images, [hostile[label] for label in labels])
    model = bt.fit(tmp_path / "data", **tiny)
    html = model.report(
        tmp_path / "data", tmp_path / "report.html", unfamiliar=255 - images
    ).read_text()
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), text.append
    parser.feed(html)
    attributes = [pair for _, pairs in tags for pair in pairs]
    assert "script" not in dict(tags) and not {"onload", "href"} & dict(attributes).keys()
    assert all(value.startswith("data:image/") for key, value in attributes if key == "src")
    assert all(part in "".join(text) for part in (*hostile.values(), "AUROC", "Brier"))


AT_SCALE = """
import torch
from bayes_transfer import uncertainty
from bayes_transfer.bayes.calibration import Calibration
from bayes_transfer.models.predictions import Predictions
from bayes_transfer.networks import hardware
from bayes_transfer.networks.network import Network, Spec
from bayes_transfer.methods.posterior import Posterior

calibration, spec = Calibration(2.0), Spec("twelve features", None)
heads = [Network(torch.nn.Flatten(), torch.nn.Linear(12, 1000), spec) for _ in range(20)]
net = Posterior(heads, hardware.choose("cpu"), calibration)
parts = torch.empty(50_000, 1000), torch.empty(50_000, 1000), torch.empty(50_000)
for rows in torch.arange(50_000).split(500):
    for whole, part in zip(parts, net.on_host(255 * torch.rand(500, 3, 2, 2))):
        whole[rows] = part
arrays = (part.numpy() for part in parts)
found = Predictions(list(range(1000)), *arrays, calibration, paths=[""] * 50_000)
uncertainty.scores(found.probs, found.probs.argmin(1)), found.to_frame()
"""


def test_metrics_at_imagenet_scale_take_under_2_gb():
    assert peak_memory(AT_SCALE) < 2e9
