"""An update means what it says, and later tables and masks are read as the first were."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scenes import COLOURS, TAGS, discs, fit, folders, greys, put, size, striped, table, tinted

import bayes_transfer as bt
from bayes_transfer.cli import main


def labels_of(model):
    return model.audit().set_index("path").label.to_dict()


@pytest.mark.parametrize("names", [("+ve", "-ve"), ("=a", "'+b"), ("007", "NA")])
def test_the_audits_own_csv_changes_nothing(names, small_timm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = folders(tmp_path / "-d", names=dict(zip(("red", "blue"), names, strict=True)))
    before = labels_of(bt.fit("./-d", backbone=small_timm, image_size=32, out="m"))
    assert main(["audit", "m", "--out", "elsewhere/audit.csv"]) == 0
    shutil.rmtree(data)
    assert main(["update", "m", "elsewhere/audit.csv"]) == 0
    assert labels_of(bt.load("m")) == before


def test_the_audit_of_images_in_memory_corrects_them_from_a_file(tmp_path):
    model = fit(([tinted(c, i) for i, c in enumerate(["red", "blue"] * 4)], ["red", "blue"] * 4))
    fixed = model.update(table(tmp_path / "fix.csv", path=["images[2]"], label=["blue"]))
    assert labels_of(fixed) == labels_of(model) | {"images[2]": "blue"}


@pytest.mark.parametrize("edit", [np.rot90, lambda image: image[4:25, 9:]])
def test_a_correction_by_path_corrects_a_file_that_was_edited(edit, tmp_path):
    path = put(folders(tmp_path) / "red" / "x.png", image := tinted("blue", 99))
    model = fit(tmp_path)
    put(path, edit(image))
    with pytest.warns(UserWarning, match="1 files have changed.*replaces"):
        fixed = model.update(pd.DataFrame({"path": [path], "label": ["blue"]}))
    assert labels_of(fixed) == labels_of(model) | {str(path): "blue"}


def test_a_folder_that_is_filled_anew_loses_no_earlier_image(tmp_path):
    model = fit(folders(tmp_path))
    with pytest.warns(UserWarning, match="12 files have changed.*earlier ones are kept"):
        updated = model.update(folders(tmp_path, seed=1))
    assert size(updated) == len(labels_of(updated)) == 24


def test_a_file_that_was_moved_is_corrected_and_one_that_was_copied_is_named(tmp_path):
    path = put(folders(tmp_path) / "red" / "x.png", tinted("blue", 99))
    model = fit(tmp_path)
    shutil.copy(path, right := tmp_path / "blue" / "x.png")
    with pytest.warns(UserWarning, match="different label.*x.png as red and .*x.png as blue"):
        model.update(tmp_path)
    path.unlink()
    moved = labels_of(model.update(tmp_path))
    assert moved[str(right)] == "blue" and len(moved) == 13


@pytest.fixture
def tagged(tmp_path):
    """Files, of which the first twelve have a green stripe that nobody has tagged."""
    return [
        put(tmp_path / f"{i}.png", striped(t + ["green"] * (i < 12), i)) for i, t in enumerate(TAGS)
    ]


def tags_seen_in(model, *pictures):
    return [sorted(tags) for tags in model.predict([striped(p, 99) for p in pictures]).labels]


@pytest.mark.parametrize("later", [{"tags": ["green"] * 12}, {"green": [1] * 12}])
def test_a_new_tag_leaves_the_others_however_often_it_is_given(later, tagged, tmp_path):
    model = fit(table(tmp_path / "a.csv", file=tagged, tags=map(";".join, TAGS)), task="multilabel")
    for _ in range(2):
        model = model.update(table(tmp_path / "b.csv", file=tagged[:12], **later))
        assert tags_seen_in(model, COLOURS, ["red"]) == [sorted(COLOURS), ["red"]]


def test_a_row_of_known_tags_replaces_them(tagged):
    model = fit((tagged, TAGS), task="multilabel")
    swapped = [[{"red": "blue", "blue": "red"}[tag] for tag in tags] for tags in TAGS]
    assert tags_seen_in(model.update((tagged, swapped)), ["red"]) == [["blue"]]


def test_a_new_column_is_a_new_tag_and_one_that_was_passed_over_is_not(tagged, tmp_path):
    columns = {tag: [int(tag in tags) for tags in TAGS] for tag in ("red", "blue")}
    frame = pd.DataFrame({"file": tagged, **columns, "checked": 1})
    model = fit(frame[12:], task="multilabel", columns={"label": ["red", "blue"]})
    later = frame.assign(green=1 * (frame.index < 12))
    model = model.update(later[:12])
    assert tags_seen_in(model, COLOURS) == [sorted(COLOURS)] and len(model.classes) == 3
    assert model.evaluate(later)["ap_by_tag"]["green"] == 1
    partial = pd.DataFrame({"file": greys(tmp_path, 1), "red": 1, "green": 0})
    assert size(model.update(partial)) == size(model) + 1  # its blue is unknown
    with pytest.raises(ValueError, match="no column for blue"):
        model.evaluate(partial)


@pytest.mark.parametrize(("mark", "added"), [(";", {"bare soil"}), (" ", {"bare", "soil"})])
def test_later_tags_are_split_as_the_first_were(mark, added, tagged, tmp_path):
    model = fit(
        table(tmp_path / "a.csv", file=tagged, tags=map(mark.join, TAGS)), task="multilabel"
    )
    later = table(tmp_path / "b.csv", file=greys(tmp_path, 3), tags="bare soil")
    assert set(model.update(later).classes) == {"red", "blue", *added}


def test_ids_among_the_tags_are_refused_before_any_file_is_read():
    rows = pd.DataFrame({"file": f"{i}.png", "tags": f"id{i};all"} for i in range(2001))
    with pytest.raises(ValueError, match="2,002 tags, and the limit is 2,000"):
        fit(rows, task="multilabel")


def test_numbers_of_another_kind_are_refused(tmp_path):
    def weighed(seed, **numbers):
        return pd.DataFrame({"file": greys(tmp_path, 24, seed), **numbers})

    kilos = np.arange(24.0)
    model = fit(weighed(0, weight_kg=kilos), task="regression")
    with pytest.raises(ValueError, match="'height_cm', and the model predicts 'weight_kg'"):
        model.update(weighed(1, height_cm=kilos))
    for factor in (1000, 2.2, 0.001):
        with pytest.raises(ValueError, match="another unit"):
            model.update(weighed(1, weight_kg=factor * kilos))
    assert size(model.update(weighed(1, kg=kilos), columns={"label": "kg"})) == 48


def test_points_beside_decimal_commas_mark_thousands(tmp_path):
    cells = [*(f"{700 + 50 * i},5" for i in range(6)), *(f"1.{50 * i:03}" for i in range(6))]
    files = greys(tmp_path, 12)
    model = fit(table(tmp_path / "a.csv", ";", file=files, value=cells), task="regression")
    assert model.predict(files[-1:]).values[0] == pytest.approx(1250, abs=50)
    with pytest.raises(ValueError, match=r"'1\.000' .* ambiguous"):
        fit(
            table(tmp_path / "a.csv", ";", file=files, value=["2.5", *cells[1:]]), task="regression"
        )


def test_a_csv_keeps_every_digit_of_a_number(small_timm, tmp_path):
    files, options = greys(tmp_path, 24), {"backbone": small_timm, "image_size": 32}
    model = bt.fit(
        (files, 5_400_000 + np.arange(24)), task="regression", out=tmp_path / "m", **options
    )
    assert (
        main(["predict", str(tmp_path / "m"), str(files[3]), "--out", str(tmp_path / "p.csv")]) == 0
    )
    assert pd.read_csv(tmp_path / "p.csv").value[0] == model.predict(files[3:4]).values[0]


@pytest.mark.parametrize(
    ("task", "heading"), [("classification", "label"), ("regression", "value")]
)
def test_an_empty_column_of_labels_is_not_replaced_by_another(task, heading, tmp_path):
    frame = pd.DataFrame({"file": greys(tmp_path, 12), heading: "", "patient": np.arange(12) // 4})
    with pytest.raises(ValueError, match=r"no label|a blank"):
        fit(frame, task=task)


@pytest.mark.parametrize(
    ("first", "later"), [((0, 1), (0, 255)), ((0, 255), (0, 1)), ((0, 1), [(0, 0, 0), (200, 0, 0)])]
)
def test_masks_that_were_saved_another_way_are_matched(
    first, later, small_timm, tmp_path, monkeypatch
):
    monkeypatch.setattr("bayes_transfer.methods.pixel_layer.STEPS", 30)
    model = bt.fit(
        discs(tmp_path / "a", first), task="segmentation", backbone=small_timm, image_size=32
    )
    test, other_way = discs(tmp_path / "test", first, 1), discs(tmp_path / "b", later, 1)
    with pytest.warns(UserWarning, match="matched in that order"):
        assert model.evaluate(other_way)["miou"] == model.evaluate(test)["miou"] > 0.7
        updated = model.update(discs(tmp_path / "a", later))
    assert updated.classes == model.classes and size(updated) == 3
    assert updated.evaluate(test)["miou"] == pytest.approx(model.evaluate(test)["miou"], abs=0.01)
    put(other_way / "masks" / "0.png", np.full((32, 32), 128 if max(first) == 1 else 2, np.uint8))
    with pytest.raises(ValueError, match="Save them as the first were saved"):
        model.update(other_way)
