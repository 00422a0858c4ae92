"""What tools export is read, and what is doubtful is questioned."""

import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from helpers import TinyNet, colour_images, write_folders
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import bayes_transfer as bt
from bayes_transfer.data.images import Picture
from bayes_transfer.data.named import has_validation, open_images
from bayes_transfer.data.options import ReadOptions
from bayes_transfer.methods.reading import DataOptions
from bayes_transfer.tasks.classes import CLASSES

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WANTED = [(0, "cat"), (1, "dog"), (2, "cat"), (3, "dog")]


def write(root, files, tables=None):
    """Each image's pixels are its place in `files`."""
    for i, name in enumerate(files.split()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), i).save(root / name, "PNG")
    for name, text in (tables or {}).items():
        (root / name).write_text(text, encoding="utf-8")
    return root


def pairs(images):
    values = [picture.open().getpixel((0, 0))[0] for picture in images.pictures]
    return sorted(zip(values, [images.classes[i] for i in images.labels], strict=True))


def read(data, **options):
    return pairs(CLASSES.open(data, options=ReadOptions(**options)))


def rows(heading, row):
    labels = [label for _, label in WANTED]
    lines = [
        row.format(i=i, back=3 - i, y=y, half=i // 2, cat=1 - i % 2, dog=i % 2)
        for i, y in enumerate(labels)
    ]
    return "\n".join([heading, *lines])


def four(pattern):
    return " ".join(rows("", pattern).split())


@pytest.mark.parametrize(
    ("files", "table", "text", "given"),
    [
        (four("{i}.png"), "t.csv", rows(",id,label", "{back},{i},{y}"), "t.csv"),
        (four("{i}.png"), "t.csv", rows("Unnamed: 0,scan,kind", "{back},{i},{y}"), "t.csv"),
        (four("{i}.png"), "t.csv", rows("id,image_id,label", "{back},{i},{y}"), "t.csv"),
        (four("{i}.png"), "t.csv", rows("id,scan,label", "{i},{i}.png,{y}"), "t.csv"),
        (four("{i}.png"), "t.txt", rows("", "{i}.png {y}"), "t.txt"),
        (four("a/{i}.png"), "t.csv", rows("", "{y};a/{i}.png"), "t.csv"),
        (four("{y}/{half}.png"), "t.csv", rows("file,label", "{half}.png,{y}"), "t.csv"),
        (four("{y}/{half}.png"), "t.csv", rows("file,kind", "C:\\{y}\\{half},{y}"), "t.csv"),
        (four("train/{i}.png") + " test/0.png", "train.csv", rows("id,a", "{i},{y}"), "train.csv"),
        (four("train/train/{i}.png"), "train.csv", rows("id,kind", "{i}.png,{y}"), ""),
        (four("train_images/{i}.png"), "train_labels.csv", rows("id,kind", "{i},{y}"), ""),
        (four("{i}.png"), "metadata.csv", rows("file_name,kind", "{i}.png,{y}"), ""),
        (four("p{half}/{i}.png"), "metadata.csv", rows("path,label", "p{half}/{i}.png,{y}"), ""),
        (
            four("train/{i}.png") + " test/9.png",
            "metadata.csv",
            rows("file_name,label\ntest/9.png,eel", "train/{i}.png,{y}"),
            "",
        ),
        (
            four("train/{i}.png"),
            "train/metadata.jsonl",
            rows("", '{{"file_name": "{i}.png", "text": "a, b", "label": "{y}"}}'),
            "",
        ),
        (
            four("train/{i}.png"),
            "train/_classes.csv",
            rows("filename, dog, cat", "{i}.png, {dog}, {cat}"),
            "",
        ),
        (
            four("pics/é{i}.png"),
            "t.csv",
            rows("annotator,choice,id,image", "1,{y},{back},/data/upload/1/0a1b2c3d-%C3%A9{i}.png"),
            "t.csv",
        ),
        (
            four("pics/{i}.png"),
            "t.json",
            json.dumps(
                [{"image": f"/data/local-files/?d={i}.png", "choice": y} for i, y in WANTED]
            ),
            "t.json",
        ),
    ],
)
def test_an_exported_table_is_read_without_a_word(tmp_path, files, table, text, given):
    assert read(write(tmp_path, files, {table: text}) / given) == WANTED


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "valid"),
        ("training_set/training_set", "validation_set/validation_set"),
        ("seg_train/seg_train", "seg_val"),
        ("archive/Train-Data", "archive/ValData"),
    ],
)
def test_split_folders_under_other_names(tmp_path, train, val):
    write(tmp_path, four(train + "/{y}/{i}.png") + f" {val}/dog/a.png")
    examples = DataOptions().read(CLASSES, tmp_path, 0)
    assert pairs(examples.train) == WANTED and pairs(examples.val) == [(4, "dog")]


@pytest.mark.parametrize("above", ["", "train/"])
@pytest.mark.parametrize("other", ["bus", "test_tube"])
def test_a_class_called_train(tmp_path, above, other):
    write(tmp_path, f"{above}{other}/a.png {above}train/a.png")
    assert read(tmp_path) == [(0, other), (1, "train")]


def test_a_test_folder_is_no_class(tmp_path):
    write(tmp_path / "a", four("default/{y}/{i}.png") + " Test/cat/a.png")
    assert read(tmp_path / "a") == WANTED
    with pytest.warns(UserWarning, match="Left out test"):
        assert read(write(tmp_path / "b", four("{y}/{i}.png") + " test/cat/a.png")) == WANTED


def test_lists_of_folders(tmp_path):
    write(tmp_path, "a/cat/0.png a/dog/1.png b/Cat/2.png c/dog/3.png")
    assert read([tmp_path / name for name in "abc"]) == WANTED
    assert read([tmp_path / "a/cat", tmp_path / "c/dog"]) == [(0, "cat"), (3, "dog")]
    assert len(open_images([tmp_path / "a", tmp_path / "c/dog/3.png"])) == 3


def test_a_table_that_agrees_with_the_folders_changes_nothing_but_gives_groups(tmp_path):
    before = open_images(write(tmp_path, four("{y}/{i}.png")), "train").fingerprint
    write(tmp_path, "", {"metadata.csv": rows("file,label,patient", "{i}.png,{dog},p{half}")})
    examples = DataOptions(groups="Patient").read(CLASSES, tmp_path, 0)
    assert examples.train.fingerprint == before and examples.groups.tolist() == [0, 1, 0, 1]


def test_a_table_among_images_gives_splits_and_names_what_it_lacks(tmp_path):
    text = rows("file,label,split\n4.png,cat,valid", "{i}.png,{y},train")
    write(tmp_path, four("{i}.png") + " 4.png", {"metadata.csv": text})
    assert has_validation(tmp_path) and read(tmp_path) == WANTED
    write(tmp_path, "", {"metadata.csv": rows("file,label", "{i}.png,{y}")})
    with pytest.warns(UserWarning, match="Left out 1 images that have no row.*4.png"):
        assert read(tmp_path) == WANTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rows("a,b,label", "{i},{back},{y}"), "a, b could be the files"),
        (rows("", "{i},{back},{y}"), "column 1, column 2 could be the files"),
        (rows("file,label,label", "{i}.png,{y},{i}"), "could be the labels"),
        (rows("file,cat,dog", "{i}.png,1,{dog}"), "more than one.*multi-label"),
        (rows("file,cat,dog", "{i}.png,0,0"), "no label for 0.png, 1.png"),
        (rows("file,label\n0.png,dog", "{i}.png,{y}"), "0.png is listed under two.*multi-label"),
        (rows('file,label\n0.png,"cat', "{i}.png,{y}"), "unclosed quote"),
        (rows("file,label\n9,cat", "{i},{y}"), "'9' is ambiguous"),
        (rows("file,label\ngone,cat\nlost,dog", "{i},{y}"), "(?s)2 images.*gone.*lost"),
        (rows("id,kind\ngone,cat\nlost,dog", "{i},{y}"), "(?s)2 images.*gone.*lost"),
        (rows("gone,cat", "{i},{y}"), "(?s)1 images.*gone"),
        (rows("file,label\nb/0.png,cat", "{i},{y}"), "(?s)1 images.*b.0.png"),
        (rows("image,mask", "{i}.png,{back}.png"), "task='segmentation'"),
        ("file,label\n0.png,1\n1.png,1.0\n2.png,2.5", "both 1 and 1.0"),
        ("file,v\n" + "\n".join(f"{i}.png,{i}.5" for i in range(8)), "regression"),
        ("file,label\n0.png,train\n1.png,test", "look like splits"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, text, message):
    write(tmp_path, four("{i}.png") + " a/9.png b/9.png", {"t.csv": text})
    with pytest.raises(ValueError, match=message):
        DataOptions().read(CLASSES, tmp_path / "t.csv", 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rows("Spring survey\nfile,label", "{i}.png,{y}"), "Left out 1 lines.*Spring survey"),
        (rows("file,label\nby Monday\n,cat\nfile,label", "{i}.png,{y}"), "Left out 3 lines"),
        (rows("file,label", "{i}.png,{y}") + ", large", "more cells than headings"),
        (rows("file,label\ngone.png,\nlost.png,#N/A", "{i}.png,{y}"), "2 of the 6 rows.*gone.png"),
    ],
)
def test_what_is_left_out_is_quoted(tmp_path, text, message):
    with pytest.warns(UserWarning, match=message):
        assert read(write(tmp_path, four("{i}.png"), {"t.csv": text}) / "t.csv") == WANTED


def test_other_worksheets_and_error_cells_are_named(tmp_path):
    with pd.ExcelWriter(write(tmp_path, four("{i}.png")) / "t.xlsx") as book:
        first = pd.DataFrame({"file": ["0.png", "1.png"], "label": ["cat", "#N/A"]})
        first.to_excel(book, sheet_name="May")
        first[:1].to_excel(book, sheet_name="June")
    with pytest.warns(match="not June"), pytest.warns(match="no label: 1.png"):
        assert pairs(open_images(tmp_path / "t.xlsx", "train")) == WANTED[:1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/a.png masks/a.png", "task='segmentation'"),
        ("train/images/a.png train/annotations/a.png", "task='segmentation'"),
        ("valid/cat/a.png test/cat/a.png", "look like splits"),
        ("tr/cat/a.png tr/dog/a.png te/cat/a.png te/dog/a.png", "subfolders cat, dog"),
        ("cat/a.png cat/a_mask.png dog/a.png", "look like masks"),
        ("cat/a.png dog/a.png nan/a.png", "missing label"),
        ("cat/a.png dog/a.png cat+dog/a.png", "multi-label"),
        ("a;b/a.png b;c/a.png", "multi-label"),
        (" ".join(f"{n}/{i}.png" for n in range(4, 16) for i in range(3)), "regression"),
    ],
)
def test_implausible_classes_are_questioned(tmp_path, files, message):
    with pytest.raises((ValueError, UserWarning), match=message):
        read(write(tmp_path, files))


@pytest.mark.parametrize(
    "classes",
    [
        ["mask", "no mask"],
        ["valid", "invalid", "none"],
        ["0.5", "1.0", "2.0"],
        ["tomato, healthy", "potato, healthy", "red fox", "grey fox"],
        list(range(1, 12)),
    ],
)
def test_plausible_classes_are_not(classes):
    images = np.zeros((3 * len(classes), 5, 5), np.uint8)
    assert len(CLASSES.open((images, classes * 3)).classes) == len(classes)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", None], "no label"),
        (["a", "b", float("nan")], "no label"),
        (pd.Series([1, 2, None], dtype="Int64"), "no label"),
        (np.array([1, 2, np.nan]), "no label"),
        (["a", "b", " "], "no label"),
        ([["a"], ["a", "b"], ["b"]], "multi-label"),
        (np.array([[1, 0], [1, 1], [0, 1]]), "multi-label"),
        ([0.5, 1.5, 2.25], "regression"),
    ],
)
def test_labels_in_memory_that_are_no_classes(labels, message):
    with pytest.raises(ValueError, match=message):
        read(([np.zeros((5, 5), np.uint8)] * 3, labels))


def test_frames_and_dicts(tmp_path):
    paths = [write(tmp_path, four("{i}.png")) / f"{i}.png" for i in range(4)]
    frame = pd.DataFrame({"scan": paths, "kind": ["cat", "dog"] * 2})
    held = frame.assign(scan=[np.array(Image.open(path)) for path in paths])
    forms = [frame, frame[::-1], frame.set_index("scan"), held, (frame.scan, frame.kind)]
    forms += [frame.to_dict("records"), list(frame.itertuples(index=False))]
    assert [read(form) for form in forms] == [WANTED] * 7

    class Hub(list):
        features = {"label": type("ClassLabel", (), {"names": ["dog", "cat"]})}

    items = Hub({"id": i, "img": held.scan[i], "label": torch.tensor(1 - i % 2)} for i in range(4))
    assert read(items) == WANTED and read(Subset(items, [3, 0])) == [WANTED[0], WANTED[3]]
    assert read((list(held.scan), np.eye(2)[[0, 1, 0, 1]]))[1] == (1, "1")


def test_each_part_of_a_dataset_names_its_own_labels(tmp_path):
    write(tmp_path, "a/cat/0.png a/dog/1.png b/ant/2.png b/cat/3.png")
    both = ConcatDataset([ImageFolder(tmp_path / part) for part in "ab"])
    images = open_images(Subset(both, [3, 1, 2]), "train")
    assert [images.classes[i] for i in images.labels] == ["cat", "dog", "ant"]
    assert pairs(images) == [(1, "dog"), (2, "ant"), (3, "cat")]

    class Swapped(ImageFolder):
        def __getitem__(self, i):
            return super().__getitem__(i)[0], 1 - self.targets[i]

    for data in (
        ImageFolder(tmp_path / "a", target_transform=lambda y: 1 - y),
        Swapped(tmp_path / "a"),
    ):
        with pytest.warns(UserWarning, match="may not name its labels"):
            read(data)


def test_three_grey_images_are_questioned_and_one_with_alpha_is_one():
    with pytest.warns(UserWarning, match="ambiguous"):
        assert len(open_images(np.zeros((3, 8, 8), np.uint8))) == 1
    forms = [torch.zeros(3, 8, 8), np.zeros((8, 8, 4), np.uint8), np.zeros((5, 8, 8), np.uint8)]
    assert [len(open_images(form)) for form in forms] == [1, 1, 5]


def test_a_model_remembers_columns_and_encoding_and_says_what_it_read(tmp_path, tiny, capsys):
    names = {"red": "猫", "green": "狗", "blue": "鸟"}
    for seed, split in enumerate(("fit", "later")):
        write_folders(tmp_path / split, *colour_images(7, seed))
        files = sorted((tmp_path / split).rglob("*.png"))
        frame = pd.DataFrame({"image": files[::-1], "scan": files, "label": "x"})
        frame["所见"], frame["patient"] = (
            [names[f.parent.name] for f in files],
            np.arange(21) % 7 + 7 * seed,
        )
        frame.to_csv(tmp_path / f"{split}.csv", encoding="gbk")
    frame.to_csv(tmp_path / "utf8.csv")
    columns = {"file": "scan", "label": "所见"}
    with pytest.raises((ValueError, UserWarning), match="not UTF-8.*encoding="):
        bt.fit(tmp_path / "fit.csv", columns=columns, **tiny)
    options = {"columns": columns, "encoding": "gbk", "groups": "patient", "out": tmp_path / "m"}
    bt.fit(tmp_path / "fit.csv", **options, **tiny)
    said = capsys.readouterr().err
    assert "21 of 21 rows; columns: file = 'scan', label = '所见'" in said and "猫 (7)" in said
    model = bt.load(tmp_path / "m", backbone=TinyNet(), device="cpu")
    assert all(model.evaluate(tmp_path / name)["error"] < 0.1 for name in ("later.csv", "utf8.csv"))
    assert model._images(tmp_path / "later.csv").names == list(map(str, files))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("t.csv", {"columns": {"label": "kind"}}, "no column 'kind'. Choose from: file, label, id"),
        ("t.csv", {"columns": {"labels": "id"}}, "Did you mean 'label'"),
        ("t.csv", {"encoding": "latin-99"}, "Unknown encoding"),
        ("t.csv", {"encoding": "utf-32"}, "is not in utf-32"),
        ("t.csv", {"groups": "patient"}, "no column 'patient'"),
        ("t.csv", {"groups": "id"}, "no entry for .*3.png"),
        ("", {"groups": "patient"}, "is no table"),
        ("", {"columns": {"label": "kind"}}, "are for tables"),
    ],
)
def test_options_that_do_not_fit_the_data(tmp_path, data, options, message):
    write(tmp_path, four("{y}/{i}.png"), {"t.csv": rows("file,label,id", "{i}.png,{y},{i}")[:-1]})
    with pytest.raises(ValueError, match=message):
        bt.fit(tmp_path / data, **options)


def test_heavy_imbalance_is_noted():
    data = np.zeros((50, 5, 5), np.uint8), ["well"] * 46 + ["ill"] * 4
    with pytest.warns(UserWarning, match="error of 8.0%, and a balanced error of 50.0%"):
        assert len(DataOptions().read(CLASSES, data, 0).validation(0.2, 0).notes) == 1


GREY = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)


def test_tiffs_in_which_zero_is_white_or_unsaid(tmp_path):
    for grey in (GREY, GREY.astype(np.uint16) * 257):
        tifffile.imwrite(tmp_path / f"white{grey.dtype}.tif", ~grey, photometric="miniswhite")
        tifffile.imwrite(path := tmp_path / f"unsaid{grey.dtype}.tif", grey, byteorder="<")
        tag = (262).to_bytes(2, "little") + b"\3\0"
        assert path.read_bytes().count(tag) == 1
        path.write_bytes(path.read_bytes().replace(tag, b"\7\1\3\0"))
    for picture in open_images(tmp_path).pictures:
        assert np.array_equal(picture.open().convert("L"), GREY), picture.name


def write_dicom(path, pixels, kind, bits, **tags):
    pydicom = pytest.importorskip("pydicom")
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, kind, bits)
    file.update({"SOPClassUID": pydicom.uid.CTImageStorage, **tags})
    file.save_as(path, enforce_file_format=True)
    return file


def test_dicom(tmp_path):
    deep = np.rint(GREY / 255 * 4095).astype(np.uint16)
    file = write_dicom(tmp_path / "IM0001", deep, "MONOCHROME2", 12)
    del file.file_meta
    file.save_as(tmp_path / "old.dcm", implicit_vr=True)
    write_dicom(tmp_path / "white.dcm", 4095 - deep, "MONOCHROME1", 12)
    write_dicom(tmp_path / "colour.dcm", np.dstack([GREY] * 3), "RGB", 8)
    pictures = open_images(tmp_path).pictures
    assert [np.array_equal(p.open().convert("L"), GREY) for p in pictures] == [True] * 4
    write_dicom(tmp_path / "ct", deep, "MONOCHROME2", 12, RescaleSlope=2, RescaleIntercept=-1024)
    assert np.array_equal(Picture("", tmp_path / "ct").raw().values[..., 0], 2.0 * deep - 1024)


def test_heic_comes_upright_and_leaves_pillow_alone(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    image, exif = Image.fromarray(GREY).resize((96, 64)).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    turned = pillow_heif.from_pillow(image.rotate(90, expand=True))
    turned.save(tmp_path / "photo", quality=95, exif=exif.tobytes())
    registered = "HEIF" in Image.OPEN
    (picture,) = open_images(tmp_path).pictures
    assert np.abs(np.array(picture.open(), int) - np.array(image)).mean() < 3
    assert ("HEIF" in Image.OPEN) == registered  # other libraries may have done it


@pytest.mark.parametrize(
    ("module", "name", "content"),
    [("pillow_heif", "a.HEIC", b"\0\0\0\x18ftypheic"), ("pydicom", "a", bytes(128) + b"DICM")],
)
def test_without_its_library_a_file_is_named_and_not_skipped(
    tmp_path, monkeypatch, module, name, content
):
    (write(tmp_path, four("{y}/{i}.png")) / "cat" / name).write_bytes(content)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=f"^Cannot read .*{name}: .*pip install {module[:6]}"):
        DataOptions(skip_unreadable=True).read(CLASSES, tmp_path, 0)


def test_a_format_that_is_not_read_is_named(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read(write(tmp_path, four("{y}/{i}.png"), {"cat/a.jxl": "?"})) == WANTED
    assert "a.jxl" in str(caught[0].message)


def test_folders_nested_without_end_are_refused(tmp_path):
    os.makedirs(Path(tmp_path, *"d" * 110))
    with pytest.raises(ValueError, match="over 100 levels deep"):
        read(tmp_path)
