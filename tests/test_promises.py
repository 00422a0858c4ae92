"""The files of earlier releases open whole."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import STORED_FIT, TinyNet, colour_images, stripes, unpacked
from victim import counting

import bayes_transfer as bt
from bayes_transfer.experiments.study import Study
from bayes_transfer.utils.files import read_record

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked("formats.tar.xz", tmp_path_factory.mktemp("stored"))


def wanted(stored, name):
    return json.loads((stored / "wanted.json").read_text())[name]


def test_a_prior_of_format_1(stored):
    prior = bt.load_prior(stored / "prior.safetensors")
    fingerprint, density = wanted(stored, "prior")
    assert prior.fingerprint == fingerprint and prior.info["source"]["images"] == 24
    assert prior.log_prob(dict(TinyNet().named_parameters())).item() == pytest.approx(density)


def test_a_model_of_format_1_opens_whole(monkeypatch):
    monkeypatch.setattr("bayes_transfer.networks.hardware._has_bfloat16", lambda device: False)
    model = bt.load(STORED / "model-1", backbone=TinyNet(), device="cpu")
    found = model.predict(colour_images(1, 2)[0])
    wanted = json.loads((STORED / "model-1-probs.json").read_text())
    np.testing.assert_allclose(found.probs, wanted, atol=1e-5)
    assert len(found.sets(0.8)) == 3


@pytest.mark.parametrize("name", ["default", "sampled"])
def test_a_classifier_of_format_2_predicts_the_same_and_again_once_saved(stored, name, tmp_path):
    options = {"backbone": TinyNet() if name == "sampled" else None, "device": "cpu"}
    first = bt.load(stored / name, **options)
    first.save(tmp_path)
    for model in (first, bt.load(tmp_path, **options)):
        found = model.predict(colour_images(2, 2)[0])
        table = found.to_frame().drop(columns=["path", "label"])
        np.testing.assert_allclose(table, wanted(stored, name)["table"], atol=1e-4)
        # That release gave empty sets, which now hold the likeliest class.
        earlier = zip(wanted(stored, name)["sets"], found.labels, strict=True)
        assert found.sets(0.8) == [{*names, label} for names, label in earlier]
        assert model.record == json.loads((stored / name / "model.json").read_text())["record"]
        with pytest.raises(ValueError, match="24 of these images were trained on"):
            model.calibrate(colour_images(8, 0))
        with pytest.raises(ValueError, match="earlier release. Fit it again"):
            model.update(colour_images(2, 3))


def test_a_segmenter_of_format_2_predicts_the_same_and_again_once_saved(stored, tmp_path):
    """The image is large enough for the atrous rates to matter."""
    first, (masks, entropy) = (
        bt.load(stored / "segmenter", device="cpu"),
        wanted(stored, "segmenter"),
    )
    first.save(tmp_path)
    for model in (first, bt.load(tmp_path, device="cpu")):
        found = model.predict(stripes(0)[0].repeat(6, 0).repeat(6, 1))
        assert found.masks[0][::12, ::12].tolist() == masks and len(np.unique(masks)) > 1
        np.testing.assert_allclose(found.uncertainty[0][::12, ::12], entropy, atol=1e-3)


@pytest.mark.skipif(
    not torch.__version__.startswith("2.14"),
    reason="a fit of one's own module is named by what this torch prints and computes",
)
def test_a_finished_fit_is_found_and_a_stopped_one_goes_on(stored):
    def fit(out):
        with counting() as made:
            model = bt.fit(colour_images(8, 0), backbone=TinyNet(), out=out, **STORED_FIT)
        return model.predict(colour_images(2, 2)[0]).probs, len(made)

    (afresh, total), (resumed, left) = fit(None), fit(stored / "stopped")
    assert left == total - 13 and fit(stored / "sampled")[1] == 0
    np.testing.assert_allclose(resumed, afresh, atol=1e-3)


def test_a_run_record_is_reused_and_a_failure_opens(stored, tmp_path):
    for seed, split in enumerate(("train", "test")):
        images, labels = colour_images(6, seed)
        np.savez(tmp_path / f"{split}.npz", images=images, labels=labels)
    options = {"backbone": TinyNet(), "settings": "image_size=16 steps=4", "out": stored}
    (record,) = (read_record(path, "run") for path in stored.glob("runs/*"))
    with counting() as made:
        study = Study("classification", tmp_path, methods="l2sp", keep_weights=False, **options)
        assert study.compare()[0].row["nll"] == record["test"]["nll"] and not made
    assert "ZeroDivision" in read_record(next(stored.glob("failures/*")), "failure")["error"]
