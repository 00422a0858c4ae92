"""No call loses a model, an update or an input, and what is shared holds no training image."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file
from scenes import TWO, discs, fit, folders, independent, load, put, size, table, tinted

import bayes_transfer as bt
from bayes_transfer.cli import main


def run(*arguments):
    return main([str(each) for each in arguments])


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


@pytest.fixture(scope="module")
def fitted(small_timm, tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    files = sorted(folders(root / "d").rglob("*.png"))
    labels = table(root / "labels.csv", file=files, label=[file.parent.name for file in files])
    bt.fit(labels, backbone=small_timm, image_size=32, out=root / "m")
    return root


@pytest.fixture
def root(fitted, tmp_path):
    """A model `m`, with a copy of the images `d` and the `labels.csv` that it was fitted to."""
    return shutil.copytree(fitted, tmp_path / "root")


@pytest.mark.parametrize("history", ["updated", "calibrated", "fitted to other"])
def test_a_fit_replaces_no_work_that_it_could_not_do_again(history, tmp_path):
    data, out = independent(12, 0), tmp_path / "m"
    model = fit(independent(12, 1) if "other" in history else data, out=out)
    if history == "updated":
        model.update(independent(3, 2), out=out)
    if history == "calibrated":
        model.calibrate(independent(12, 2)).save(out)
    before = contents(out)
    with pytest.raises(FileExistsError, match=f"was {history}.*overwrite=True"):
        fit(data, out=out, seed=1)
    assert contents(out) == before
    assert fit(data, out=out, seed=1, overwrite=True).record["key"] == load(out).record["key"]
    assert fit(data, out=out, seed=2).record["seed"] == load(out).record["seed"] == 2


@pytest.mark.parametrize("order_changes", [False, True])
def test_a_fit_to_renamed_files_keeps_none_of_the_old_names(order_changes, tmp_path):
    for i, colour in enumerate(TWO):
        put(tmp_path / "d" / colour / f"{i:02}_MRN{i}.png", tinted(colour, i))
    fit(tmp_path / "d", out=tmp_path / "m")
    for path in list((tmp_path / "d").rglob("*.png")):
        path.rename(
            path.with_stem(str(99 - int(path.stem[:2])) if order_changes else path.stem[:2])
        )
    assert all(map(os.path.exists, fit(tmp_path / "d", out=tmp_path / "m").audit().path))
    assert not any(b"_MRN" in data for data in contents(tmp_path / "m").values())


def test_of_two_updates_of_one_saved_model_the_second_fails(tmp_path):
    fit(independent(12, 0), out=tmp_path)
    first, second = load(tmp_path), load(tmp_path)
    first.update(independent(3, 1), out=tmp_path).update(independent(3, 2), out=tmp_path)
    with pytest.raises(FileExistsError, match="updated since this one was read"):
        second.update(independent(6, 3), out=tmp_path)
    with pytest.raises(FileExistsError, match="updated since this one was read"):
        second.save(tmp_path)
    assert size(load(tmp_path)) == 18
    second.save(tmp_path, overwrite=True)
    assert size(load(tmp_path)) == 12


def test_an_update_replaces_its_own_result_and_no_other_model(tmp_path):
    model, week = fit(independent(12, 0)), independent(3, 1)
    for _ in range(2):
        assert size(model.update(week, out=tmp_path)) == 15
    with pytest.raises(FileExistsError, match="made from other images"):
        model.update(independent(6, 2), out=tmp_path)


def test_two_update_commands_at_once_are_both_kept(root):
    weeks = folders(root / "a", ["red"] * 3, 1), folders(root / "b", ["green"] * 4, 2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda week: run("update", root / "m", week), weeks)) == [0, 0]
    assert size(bt.load(root / "m")) == 19


@pytest.mark.parametrize(
    "command",
    [
        "predict m labels.csv --out labels.csv",
        "predict m d --out labels.csv",
        "predict m d --out link.csv",
        "predict m d --out d/metadata.csv",
        "evaluate m d --out m/model.json",
        "audit m --out labels.csv",
        "report m labels.csv --out labels.csv",
        "explain m d/red/0.png --out d/red/0.png",
        "suggest d --model m --out d/red/0.png",
        "prior m --out m/model.json",
        "export m --out m/model.json",
    ],
)
def test_no_output_replaces_an_input(command, root, monkeypatch, capsys):
    monkeypatch.chdir(root)
    shutil.copy("labels.csv", "d/metadata.csv")
    os.symlink("d/metadata.csv", "link.csv")
    before = contents(root)
    assert main(command.split()) == 1 and "would be lost" in capsys.readouterr().err
    assert contents(root) == before


def test_nor_does_a_report_in_python(root):
    with pytest.raises(FileExistsError, match="one of the inputs"):
        bt.load(root / "m").report(root / "labels.csv", root / "labels.csv")


def test_masks_are_not_written_over_the_users_files(small_timm, tmp_path, monkeypatch):
    monkeypatch.setattr("bayes_transfer.methods.pixel_layer.STEPS", 5)
    data, model = discs(tmp_path / "d"), tmp_path / "m"
    bt.fit(data, task="segmentation", backbone=small_timm, image_size=32, out=model)
    (data / "classes.txt").write_text("0 background\n1 disc\n")
    before = contents(data)
    assert run("predict", model, data, "--out", data) == 1 and contents(data) == before
    assert [run("predict", model, data, "--out", tmp_path / "own") for _ in range(2)] == [0, 0]


def test_links_stay_links_and_private_files_stay_private(root):
    (real := root / "real.csv").write_text("old")
    (root / "latest.csv").symlink_to(real)
    for path in (real, *(root / "m").iterdir()):
        path.chmod(0o600)
    assert run("predict", root / "m", root / "d", "--out", root / "latest.csv") == 0
    assert run("update", root / "m", folders(root / "w", ["green"] * 4, 1)) == 0
    assert (root / "latest.csv").is_symlink() and real.read_text().startswith("path,")
    written = [real, root / "m" / "model.json", *(root / "m").glob("*.safetensors")]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o600}


def test_what_is_shared_names_and_shows_no_training_image(small_timm, tmp_path):
    images, labels = independent(37, 0)
    labels[0] = "b"  # so that the audit has an image to show
    files = [put(tmp_path / f"MRN{i}_Smith.png", image) for i, image in enumerate(images)]
    data = table(
        tmp_path / "Smith.csv", file=files, label=labels, who=[f"Smith{i // 2}" for i in range(37)]
    )
    model, shared = (
        bt.fit(data, groups="who", backbone=small_timm, image_size=32),
        tmp_path / "shared",
    )
    model.save(shared, features=False)
    model.prior().save(shared / "prior.safetensors")
    demo = (
        independent(6, 1)[0],
        list("bcabca"),
    )  # wrong labels, so that there are mistakes to explain
    page = model.report(demo, shared / "report.html").read_text()
    home = small_timm.removeprefix("local-dir:").rpartition("/")[0]
    for content in contents(shared).values():
        assert not any(word.encode() in content for word in ("Smith", "smith", home))
    for path in shared.glob("*.safetensors"):
        assert not any(37 in tensor.shape for tensor in load_file(path).values() if tensor.ndim > 1)
    assert not json.loads((shared / "model.json").read_text())["extras"]["seen"]["ids"]
    np.testing.assert_array_equal(
        *(m.predict(demo[0]).unfamiliar for m in (model, bt.load(shared)))
    )
    asked = model.report(demo, tmp_path / "own.html", training_images=True).read_text()
    assert "_Smith.png" in asked and asked.count("image/jpeg") > page.count("image/jpeg")


def test_a_prior_is_not_saved_over_its_own_backbone(resnet18, tmp_path):
    (weights := tmp_path / "weights.pt").write_bytes(resnet18.read_bytes())
    with pytest.raises(FileExistsError, match="one of the inputs"):
        bt.learn_prior(weights, independent(12, 0), out=weights)
    assert weights.read_bytes() == resnet18.read_bytes()
