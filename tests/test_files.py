"""Killed saves, awkward text, and stored files of the newest formats."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import TinyNet, colour_images, head_examples, stripes, unpacked

import bayes_transfer as bt
from bayes_transfer.cli import main
from bayes_transfer.utils import files

WRITER = """
import sys
from pathlib import Path
from bayes_transfer.utils.files import atomic
with atomic(Path(sys.argv[1], "slow.bin")) as temporary:
    temporary.write_text("half")
    temporary.with_name(".tmp1234").touch()  # safetensors has a temporary file of its own
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_a_killed_writer_is_cleared_away_and_a_live_one_is_not(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], **pipes) as writer:
        assert writer.stdout.readline()
        files.write_text(tmp_path / "a.txt", "a")
        assert [path.read_text() for path in tmp_path.rglob("*.bin")] == ["half"]
        writer.kill()
    (tmp_path / ".notes").touch()
    with files.atomic(tmp_path / "b.txt") as temporary:  # a live writer in this very process
        files.write_text(tmp_path / "a.txt", "a")
        assert temporary.exists()
    assert sorted(os.listdir(tmp_path)) == [".notes", "a.txt", "b.txt"]


def test_files_are_written_where_locks_do_not_work(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(files.FileLock, "acquire", refuse)
    with files.atomic(tmp_path / "b.txt"):
        files.write_text(tmp_path / "a.txt", "a")
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "b.txt"]


def test_line_breaks_and_quotes_stay_in_their_cells(tmp_path):
    names = ["a\r=2+2", "b\r\nc", 'say "d\r', "e\n", "f,g"]
    frame = pd.DataFrame({"name": names, "p_a\r=1": range(5), "set": [[name] for name in names]})
    files.write_text(tmp_path / "a.csv", files.as_csv(frame))
    with open(tmp_path / "a.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [[*frame], *([name, str(i), name] for i, name in enumerate(names))]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(photos, small_timm, tmp_path):
    data, odd = shutil.copytree(photos / "train", tmp_path / "data"), os.fsdecode(b"caf\xe9")
    image = (data / "red" / "000.png").rename(data / "red" / f"{odd}.png")
    (data / "blue").rename(data / odd)
    model = tmp_path / odd / "model"
    bt.fit(data, backbone=small_timm, method="probe", image_size=32, out=model)
    bt.GaussianPrior.isotropic(TinyNet()).save(prior := tmp_path / odd / "prior.safetensors")
    assert bt.load_prior(prior).info["method"] == "isotropic"
    for command, name in (("predict", "p.csv"), ("predict", "p.json"), ("report", "r.html")):
        assert main([command, str(model), str(data), "--out", str(tmp_path / name)]) == 0
        assert r"caf\udce9" in (tmp_path / name).read_text("utf-8")
    assert str(image) in [row["path"] for row in json.loads((tmp_path / "p.json").read_text())]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked("model-3.tar.xz", tmp_path_factory.mktemp("stored"))


def wanted(stored, name):
    return json.loads((stored / "wanted.json").read_text())[name]


def test_a_prior_of_format_2(stored, tmp_path):
    prior, (fingerprint, density) = (
        bt.load_prior(stored / "prior.safetensors"),
        wanted(stored, "prior"),
    )
    assert prior.fingerprint == fingerprint
    assert prior.log_prob(dict(TinyNet().named_parameters())).item() == pytest.approx(density)
    content = bytearray((stored / "prior.safetensors").read_bytes())
    content[-400] ^= 1
    (tmp_path / "flipped").write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        bt.load_prior(tmp_path / "flipped")


def test_a_classifier_of_format_3(stored):
    found = bt.load(stored / "classifier", device="cpu").predict(colour_images(2, 2)[0])
    probs, sets = wanted(stored, "classifier")
    np.testing.assert_allclose(found.probs, probs, atol=1e-4)
    # That release gave empty sets, which now hold the likeliest class.
    assert found.sets(0.8) == [{*s, label} for s, label in zip(sets, found.labels, strict=True)]


def test_a_segmenter_of_format_3_keeps_its_rates_and_its_reading(stored):
    masks, entropy, miou = wanted(stored, "segmenter")
    image, index = stripes(0)[0].repeat(6, 0).repeat(6, 1), stored / "segmenter" / "model.json"
    model = bt.load(index.parent, device="cpu")
    found = model.predict(image)
    assert found.masks[0][::12, ::12].tolist() == masks and len(np.unique(masks)) > 1
    np.testing.assert_allclose(found.uncertainty[0][::12, ::12], entropy, atol=1e-3)
    assert model.evaluate(stored / "stripes")["miou"] == pytest.approx(miou, abs=1e-3)

    content = json.loads(index.read_text())
    assert (content["version"], content["extras"]["atrous_rates"]) == (3, [6, 12, 18])
    content["extras"]["atrous_rates"] = [12, 24, 36]  # which the comparison above would notice
    index.write_text(json.dumps(content))
    other = bt.load(index.parent, device="cpu").predict(image).uncertainty[0][::12, ::12]
    assert np.abs(other - entropy).max() > 1e-3


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression", "segmentation"])
def test_a_default_model_of_format_3_and_a_heads_prior_of_format_1(task, stored, tmp_path):
    table, fingerprint = wanted(stored, "heads")[task]
    model, prior = bt.load(stored / task), bt.load_prior(stored / f"{task}.safetensors")
    found = model.predict(colour_images(2, 2)[0]).to_frame()
    for name, values in table.items():
        assert found[name].tolist() == pytest.approx(values, rel=0.02, abs=1e-3)
    assert prior.fingerprint == fingerprint == model._state.cache.prior.fingerprint
    updated = model.update(head_examples(tmp_path)[task])
    assert updated.record["data"]["images"] == model.record["data"]["images"]
