"""`bt.label` and `review`, through the session's methods. test_browser.py drives the page."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TinyNet, colour_images
from PIL import Image

import bayes_transfer as bt

COLOURS = ["red", "green", "blue"]
SMALL = {"backbone": TinyNet(), "image_size": 16}


def truth(path):
    return Path(path).stem.split("-")[0]


def write_pool(folder, per_class=20, seed=0):
    folder.mkdir()
    for i, (image, colour) in enumerate(zip(*colour_images(per_class, 20 + seed), strict=True)):
        Image.fromarray(image).save(folder / f"{colour}-{seed}-{i}.png")


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pool(tmp_path / "pool")
    return tmp_path / "pool"


def start(classes=COLOURS, **options):
    return bt.label("pool", classes, **SMALL, **options)


def label_pages(session, pages, answer=truth):
    shown = []
    for _ in range(pages):
        shown.append(page := session.page)
        for path in page.path:
            session.assign(path, answer(path))
    return pd.concat(shown)


def saved(name="labels.csv"):
    return pd.read_csv(name, dtype=str, keep_default_na=False).set_index("file")


def test_labels_become_guesses_an_estimate_and_a_model():
    session = start()
    session.wait()
    assert session.page.guess.isna().all() and session.estimate is None
    shown = label_pages(session, 3)
    guessed = session.page.dropna()
    assert shown.path.is_unique and len(guessed) > 5
    assert list(guessed.guess) == list(map(truth, guessed.path))
    assert session.estimate.images == 9 and session.estimate.error < 0.2 < 3 * session.estimate.high
    assert session.model.evaluate(colour_images(10, 5))["error"] < 0.1
    assert session.model is session.model and session.model.record["data"]["images"] == 36
    for data in ("labels.csv", session.labels):
        assert bt.fit(data, method="head", **SMALL).classes == sorted(COLOURS)


def test_accepted_guesses_do_not_flatter_the_estimate(pool):
    """The labels are noise, and the user accepts every guess."""
    shutil.rmtree(pool)
    write_pool(pool, 80)
    session, rng = start(), np.random.default_rng(0)
    session.wait()
    for _ in range(12):
        for path, guess in session.page.to_numpy():
            session.assign(path, guess or rng.choice(COLOURS))
    assert session.estimate.images == 36 and session.estimate.low < 2 / 3 < session.estimate.high


def test_the_same_call_goes_on_after_renaming_skipping_and_moving(tmp_path, monkeypatch):
    first = start()
    done = label_pages(first, 1)
    first.skip(skipped := first.page.path[0])
    first.rename_class("red", "=crimson, dark")
    first.add_class("unused")
    shutil.copytree(tmp_path, moved := tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved)
    again = start()
    assert set(again.labels.label) == {"=crimson, dark", "green", "blue"}
    assert "'=crimson" in Path("labels.csv").read_text()
    rest = label_pages(again, 4)  # the old name still serves
    assert not len(again.page) and len(saved()) == 59 and "red" not in set(saved().label)
    assert Path(skipped).name not in {Path(p).name for p in [*done.path, *rest.path]}
    assert "=crimson, dark" in again.model.classes
    with pytest.raises(ValueError, match="already a class"):
        again.add_class("Unused")


def test_two_widgets_lose_nothing_and_undo_only_their_own(pool):
    sessions, files = [start(), start()], sorted(pool.iterdir())

    def work(session, some):
        for file in some:
            session.assign(file, truth(file))

    threads = [threading.Thread(target=work, args=(s, files[i::2])) for i, s in enumerate(sessions)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert dict(saved().label) == {f"pool/{file.name}": truth(file) for file in files}
    sessions[0].assign(files[:2], "red")
    sessions[1].assign(files[0], "green")
    sessions[0].undo()
    assert list(saved().label[[f"pool/{file.name}" for file in files[:2]]]) == ["green", "blue"]


def test_undo_turns_back_the_page_and_survives_a_renaming():
    session = start()
    last = label_pages(session, 1).path.iloc[-1]
    session.rename_class(truth(last), "other")
    session.undo()
    assert list(session.page.path) == [last] and len(saved()) == 11


def test_a_spreadsheets_edits_and_columns_are_kept(pool):
    session, files = start(), sorted(pool.iterdir())
    text = f"file;label;note\r\npool/{files[0].name};Blue ;café\r\npool/{files[1].name};;later\r\n"
    Path("labels.csv").write_bytes(text.encode("utf-16"))
    session.assign(files[2], "red")
    assert saved().to_numpy().tolist() == [["blue", "café"], ["", "later"], ["red", ""]]


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "file,label\na,x\na,y\n", "file,label\na,x,y\n"])
def test_another_table_is_refused_and_left_alone(text):
    Path("labels.csv").write_text(text)
    with pytest.raises(ValueError, match="left as it is"):
        start()
    assert Path("labels.csv").read_text() == text


def test_a_tag_that_comes_later_is_unknown_for_earlier_images():
    session = start(["red", "green"], task="multilabel")
    session.wait()
    label_pages(session, 1, lambda path: [truth(path)] * (truth(path) != "blue"))
    session.add_class("blue")
    label_pages(session, 3, lambda path: [truth(path)])
    assert list(saved().blue == "") == [True] * 12 + [False] * 36
    assert all(guess == [truth(path)] for path, guess in session.page.dropna().to_numpy())
    images, colours = colour_images(4, 9)
    assert session.model.predict(images).labels == [[colour] for colour in colours]
    with pytest.raises(ValueError, match="would not be read as a tag"):
        session.add_class("Label")


def test_damaged_images_stop_nothing(pool):
    for i in range(30):
        (pool / f"bad-{i}.png").write_bytes(b"not an image")
    session = start()
    label_pages(session, 2)
    session.wait()
    label_pages(session, 6)
    assert len(saved()) == 60 and not len(session.page)


def test_features_are_cached_until_a_file_changes(pool, monkeypatch):
    start().wait()
    rows, forward = [], TinyNet.forward
    monkeypatch.setattr(TinyNet, "forward", lambda net, x: rows.append(len(x)) or forward(net, x))
    start().wait()
    assert not rows
    os.utime(next(pool.iterdir()), (1, 1))
    start().wait()
    assert rows == [1]


def test_guesses_come_though_the_features_end_between_two_labels(monkeypatch):
    """The page asks again for as long as the last reply says that the kernel is working."""
    held, forward, replies = threading.Event(), TinyNet.forward, []
    monkeypatch.setattr(TinyNet, "forward", lambda net, x: held.wait() and forward(net, x))
    session = bt.label("pool", COLOURS, backbone=TinyNet(), image_size=17)
    monkeypatch.setattr(session, "send", replies.append)

    def ask(action, **content):
        session._handle_custom_msg({"id": "", "page": 1, "action": action, **content}, [])
        return replies[-1]["view"]

    *labels, last = ([tile["row"], [truth(tile["name"])]] for tile in ask("refresh")["tiles"][:6])
    ask("assign", labels=labels)
    held.set()
    session._queue.pool.thread.join()
    assert ask("assign", labels=[last])["working"]
    view = ask("refresh")
    assert not view["working"] and any(tile["guess"] for tile in view["tiles"][6:])


def test_labelling_goes_on_without_a_backbone():
    session = bt.label("pool", COLOURS, backbone="no_such_network")
    with pytest.raises(RuntimeError, match="no_such_network"):
        session.wait()
    assert len(label_pages(session, 2)) == len(saved()) == 24


def test_a_model_guesses_at_once_and_is_updated(photos):
    model = bt.fit(photos / "train", method="head", **SMALL)
    session = bt.label("pool", model=model)
    session.wait()
    guessed = label_pages(session, 1).dropna()
    assert list(guessed.guess) == list(map(truth, guessed.path)) and len(guessed) == 9
    assert session.model.record["data"]["images"] == 24 + 12


def test_review_corrects_and_removes(pool, monkeypatch, tmp_path):
    files = [file.relative_to(tmp_path) for file in sorted(pool.iterdir())]
    labels = ["red", "green", *map(truth, files[2:])]  # the first two are blue
    model = bt.fit((files, labels), method="head", **SMALL)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    session = model.review()
    (first, guess), (second, _), (third, _) = session.page.to_numpy()[:3]
    assert {Path(first).name, Path(second).name} == {f.name for f in files[:2]} and guess == "blue"
    assert session.model is model
    session.assign(first, guess)
    session.remove(second)
    session.skip(third)
    again = model.review()
    assert not {first, second, third} & set(again.page.path)
    for audit in (again.model.audit(), bt.fit("reviewed.csv", method="head", **SMALL).audit()):
        assert len(audit) == 59 and list(audit.label) == list(map(truth, audit.path))


def test_labels_of_format_1_open_whole(pool):
    shutil.copytree(Path(__file__).parent / "stored" / "labels-1", ".", dirs_exist_ok=True)
    session = start()
    assert list(session.labels.label) == ["crimson", "green"]
    shown = label_pages(session, 5)
    assert len(shown) == 57 and set(saved().label) == {"crimson", "green", "blue"}
    with pytest.raises(ValueError, match="already a class"):
        session.add_class("unused")
