"""Stored models of format 4 open whole, with their record of what they have seen."""

import json

import numpy as np
import onnxruntime
import pytest
from helpers import unpacked
from scenes import COLOURS, TAGS, fit, independent, load, objects, striped

pytestmark = pytest.mark.filterwarnings("ignore:.*of these images")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked("model-4.tar.xz", tmp_path_factory.mktemp("stored"))


DEEP = [np.uint16(29_000 + 3 * each.astype(int)) for each in independent(3, 0)[0]]


def test_they_predict_the_same(stored):
    for name, columns in json.loads((stored / "wanted.json").read_text()).items():
        found = load(stored / name).predict(DEEP if name == "deep" else independent(3, 9)[0])
        np.testing.assert_allclose(
            found.to_frame()[list(columns)].T, [*columns.values()], atol=1e-3
        )


def test_an_export_of_format_2_takes_the_files_own_values(stored):
    session, model = onnxruntime.InferenceSession(stored / "deep.onnx"), load(stored / "deep")
    facts = session.get_modelmeta().custom_metadata_map
    assert facts["version"] == "2" and json.loads(facts["classes"]) == model.classes == [0, 1, 2]
    probs = session.run(None, {"images": np.float32(DEEP)})[0]
    np.testing.assert_allclose(probs, model.predict(DEEP).probs, atol=0.01)


def test_they_know_their_images_groups_and_priors(stored):
    for name in ("grouped", "shared", "probe"):
        assert load(stored / name).evaluate(independent(12, 0))["training_scores"]
    for name in ("grouped", "shared"):
        assert load(stored / name).evaluate(independent(15, 5))["left_out"] == 12
    grouped = load(stored / "grouped")
    assert grouped.evaluate(independent(3, 7), groups=["p0", "p11", "p12"])["left_out"] == 2
    with pytest.warns(UserWarning, match="already trained on 12 of these 12"):
        fit(independent(12, 5), prior=stored / "prior.safetensors")


def test_clusters_and_a_calibration_are_kept(stored):
    model = load(stored / "clustered")
    assert model.clusters()["size"].tolist() == [4] * 36
    with pytest.warns(UserWarning, match="12 of these images calibrated"):
        model.evaluate(independent(12, 1))
    with pytest.raises(FileExistsError, match="was calibrated"):
        fit(objects(9, 4, 0)[:2], out=stored / "clustered", seed=1)


def test_a_tagger_knows_which_tag_came_later(stored):
    pictures = [striped(tags, i) for i, tags in enumerate(TAGS)]
    model = load(stored / "tagger").update((pictures, [["green"]] * len(TAGS)))
    assert sorted(model.predict([striped(["red", "blue"], 99)]).labels[0]) == sorted(COLOURS)
