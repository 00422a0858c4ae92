"""Predictions from bytes and streams, past bad images and in threads; and what a notebook shows."""

import io
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TinyNet, colour_images, write_stripes
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.cli import main

HOSTILE = "<script>$a$"


@pytest.fixture(scope="module")
def model(photos, small_timm):
    return bt.fit(photos / "train", backbone=small_timm, image_size=32, method="head")


@pytest.fixture(scope="module")
def files(photos):
    return sorted((photos / "test").glob("*/*"))


def test_bytes_file_objects_and_images_give_what_the_file_does(model, files):
    content, wanted = files[0].read_bytes(), model.predict(files[0]).probs
    with files[0].open("rb") as file:
        found = model.predict([content, io.BytesIO(content), file, Image.open(files[0])])
    np.testing.assert_allclose(found.probs, wanted.repeat(4, 0), atol=1e-5)
    np.testing.assert_allclose(model.predict(content).probs, wanted, atol=1e-5)


def test_a_bad_image_marks_its_own_row(model, files, tmp_path):
    data = [files[0], b"junk", tmp_path / "absent.png", files[-1].read_bytes()[:200], files[-1]]
    with pytest.raises((ValueError, FileNotFoundError)):
        model.predict(data)
    found = model.predict(data, on_error="skip")
    assert found.labels == ["blue", None, None, None, "red"] and not found.sets()[1]
    assert list(found.to_frame().error.notna()) == [False, True, True, True, False]
    np.testing.assert_allclose(found.probs[::4], model.predict(data[::4]).probs, atol=1e-5)
    assert np.isnan(found.probs[1:4]).all() and found.unfamiliar[1:4].all()


def test_an_endless_stream_is_read_as_it_is_needed(model, files):
    read = []
    stream = (read.append(file) or file.read_bytes() for file in itertools.cycle(files))
    batches = list(itertools.islice(model.predict_iter(stream, batch_size=10), 3))
    assert len(read) == 30 and len({path for batch in batches for path in batch.paths}) == 30
    np.testing.assert_allclose(
        np.concatenate([b.probs for b in batches]), model.predict(files).probs, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_the_command_line_writes_as_it_goes(kind, model, files, tmp_path, monkeypatch):
    model.save(tmp_path / "m.zip")
    (folder := tmp_path / "many").mkdir()
    for i in range(300):
        (folder / f"{i:03d}.png").write_bytes(b"junk" if i == 290 else files[i % 30].read_bytes())
    command = [
        "predict",
        str(tmp_path / "m.zip"),
        str(folder),
        "--out",
        str(out := tmp_path / f"p.{kind}"),
    ]
    assert main(command) != 0 and not out.exists()
    assert Path(f"{out}.partial").read_text().count(".png") == 256
    assert main([*command, "--on-error", "skip", "--sets", "0.9"]) == 0
    table = pd.read_csv(out) if kind == "csv" else pd.DataFrame(json.loads(out.read_text()))
    assert len(table) == 300 and list(table.index[table.error.notna()]) == [290]
    assert list(table.label[:30]) == model.predict(files).labels


def test_the_shipping_pages_service_answers_many_threads(model, files, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "shipping.md").read_text("utf-8")
    (code,) = (
        block for block in re.findall(r"(?s)```python\n(.*?)```", page) if "serve_forever" in block
    )
    assert len(list(filter(None, code.splitlines()))) <= 15
    monkeypatch.chdir(tmp_path)
    model.save("model")
    exec(code.replace("8000", "0").replace("server.serve_forever()", ""), names := {})
    threading.Thread(target=(server := names["server"]).serve_forever, daemon=True).start()

    def ask(content):
        connection = HTTPConnection(*server.server_address)
        connection.request("POST", "/", content)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())

    with ThreadPoolExecutor(8) as threads:
        *answers, bad = threads.map(ask, [*(file.read_bytes() for file in files), b"junk"])
    server.shutdown()
    wanted = model.predict(files).to_frame()
    assert [(status, a["label"]) for status, a in answers] == [
        (200, label) for label in wanted.label
    ]
    np.testing.assert_allclose([a["p_red"] for _, a in answers], wanted.p_red, atol=1e-4)
    assert bad[0] == 422 and "Cannot read" in bad[1]["error"]


def test_predictions_index_slice_and_filter(model, files):
    found = model.predict(files)
    frame = found.to_frame()
    for rows, wanted in [
        (0, [0]),
        (-1, [29]),
        (slice(3, 6), [3, 4, 5]),
        ([], []),
        (frame.label == "red", frame.index[frame.label == "red"]),
    ]:
        assert found[rows].to_frame().to_numpy().tolist() == frame.iloc[wanted].to_numpy().tolist()
    assert [each.labels[0] for each in found] == found.labels


def test_everything_shows_itself_with_users_text_as_text(tmp_path, small_timm):
    images, labels = colour_images(6, 0)
    paths = [tmp_path / f"{HOSTILE}{i}.png" for i in range(18)]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    model = bt.fit(
        (paths[:12], [HOSTILE + label for label in labels[:12]]), backbone=TinyNet(), image_size=16
    )
    shown = [
        model,
        model.predict(paths),
        model.audit()[:4],
        bt.suggest(paths, 3, model=model),
        model.prior(),
    ]
    pages = [each._repr_html_() for each in shown]
    assert [page.count("<img") for page in pages] == [0, 18, 4, 3, 1]
    assert all("<script" not in page for page in pages) and all(
        "&lt;script" in page for page in pages[:4]
    )
    assert "error" in pages[0] and "softmax temperature" in pages[0] and "spectrum" in pages[4]
    assert all(" at 0x" not in repr(each) for each in shown) and isinstance(shown[2], pd.DataFrame)


def test_masks_are_shown_indexed_and_marked(tmp_path, small_timm, monkeypatch):
    monkeypatch.setattr("bayes_transfer.methods.pixel_layer.STEPS", 5)
    write_stripes(tmp_path)
    model = bt.fit(tmp_path, task="segmentation", backbone=small_timm, image_size=32)
    found = model.predict([*sorted((tmp_path / "images").iterdir()), b"junk"], on_error="skip")
    assert found._repr_html_().count("<img") >= 4 and found.masks[4] is None and found.errors[4]
    assert np.array_equal(found[2].masks[0], found.masks[2]) and len(found.to_frame())
    assert model.evaluate()["cross_validated"] and "Segmenter" in model._repr_html_()
