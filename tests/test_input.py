"""Images and labels as people really keep them."""

import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from helpers import TinyNet, colour_images, write_folders
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import bayes_transfer as bt
from bayes_transfer.data import augment
from bayes_transfer.data.arrays import from_arrays
from bayes_transfer.data.images import Picture
from bayes_transfer.data.loader import Draw
from bayes_transfer.data.named import has_validation, open_images
from bayes_transfer.training.settings import Recipe, augmentation
from bayes_transfer.utils import splits

FILES = ["a 1.png", "b/é.png", "b/猫.PNG", "d.png"]
LABELS = ["NA", "007", "größe, alt", "NA"]
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.fixture(scope="module")
def loose(tmp_path_factory):
    root = tmp_path_factory.mktemp("loose")
    (root / "b").mkdir()
    for i, name in enumerate(FILES):
        Image.new("RGB", (8, 8), (i, 0, 0)).save(root / name, "PNG")
    return root


def read(path, split="train"):
    images = open_images(path, split)
    return [
        (p.open().getpixel((0, 0))[0], images.classes[y])
        for p, y in zip(images.pictures, images.labels, strict=True)
    ]


@seeded
@given(
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "My photos\n\n", "Labels, by folder; 2024\n"]),
    header=st.booleans(),
    swapped=st.booleans(),
    spelling=st.sampled_from(
        [
            str,
            str.upper,
            " {} ".format,
            lambda f: Path(f).stem,
            lambda f: "C:\\old\\" + f.replace("/", "\\"),
        ]
    ),
)
@pytest.mark.filterwarnings("ignore:Left out 1 lines", "ignore:.*is not UTF-8")
def test_a_table_in_any_ordinary_form(
    loose, separator, encoding, newline, title, header, swapped, spelling
):
    frame = pd.DataFrame({"File ": map(spelling, FILES), " LABEL": [*LABELS[:3], " na "]})
    text = frame.iloc[:, :: -1 if swapped else 1].to_csv(sep=separator, index=False, header=header)
    (loose / "t.csv").write_bytes((title + text + "\n\n").replace("\n", newline).encode(encoding))
    assert read(loose / "t.csv") == list(enumerate(LABELS))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label", ["é", "ÀÉÎ", "±§¶", "Ж1x", "47℃"])
def test_utf8_is_never_taken_for_something_else(loose, label):
    (loose / "u.csv").write_bytes(f"d|{label}\né|{label}".encode())
    assert read(loose / "u.csv") == [(3, label), (1, label)]


def test_windows_text_and_excel(loose):
    (loose / "w.csv").write_bytes("Datei;Art\r\nb\\é.png;größe\r\nd.png;Käse\r\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="not UTF-8.*größe.*Käse.*encoding="):
        assert read(loose / "w.csv") == [(1, "größe"), (3, "Käse")]
    with pd.ExcelWriter(loose / "t.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="About")
        table = pd.DataFrame(
            {
                "file": FILES,
                "site": 1,
                "Class": LABELS,
                "Split": ["Train", "train", "valid", "test"],
            }
        )
        table.to_excel(book, sheet_name="Data", startrow=2, startcol=1)
    assert has_validation(loose / "t.xlsx") and read(loose / "t.xlsx") == [(0, "NA"), (1, "007")]
    assert read(loose / "t.xlsx", "test") == [(3, "NA")] and len(open_images(loose / "t.xlsx")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,kind,site\nd.png,x,1\na 1.png,y,2", "kind, site could be the labels"),
        ("file,label\nd.png,\na 1.png,", "no label for d.png, a 1.png"),
        ("x,y\n1,2", "no column of image files"),
        ("", "no column of image files"),
        ("file,label\ngone.png,x\nd.png,y\nlost,x", "(?s)2 images.*gone.png.*lost"),
        ("file,label\nd.png,x\na 1.png,X", "only the class x"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(loose, tiny, text, message):
    (loose / "bad.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        bt.fit(loose / "bad.csv", **tiny)


def test_litter_is_passed_over_and_odd_names_are_not(tmp_path):
    write_folders(tmp_path / "Training", *colour_images(1, 0))
    red = tmp_path / "Training" / "red"
    for name in (
        "no extension",
        "scan.dat",
        ".hidden.png",
        ".ipynb_checkpoints/a.png",
        "../__MACOSX/a.png",
    ):
        (red / name).parent.mkdir(exist_ok=True)
        shutil.copy(red / "000.png", red / name)
    for name in ("Thumbs.db", "notes.txt", "../labels.csv", "../desktop.ini"):
        (red / name).write_text("BMW")
    (red / "loop").symlink_to(red.parent)
    (red.parent / "mauve").mkdir()
    with pytest.warns(UserWarning, match="No images in mauve"):
        images = open_images(tmp_path, "train")
    assert [Path(name).name for name in images.names[2:]] == ["000.png", "no extension", "scan.dat"]
    assert list(images.with_classes(["RED ", "Green", "blue"]).labels) == [2, 1, 0, 0, 0]


def test_bad_files_are_all_named_or_skipped_and_duplicates_reported(tiny, tmp_path):
    write_folders(tmp_path, *colour_images(4, 0))
    for i in range(30):
        (tmp_path / "red" / f"bad{i}.jpg").write_text("no image")
    with pytest.warns(UserWarning, match="Skipping 30"):
        model = bt.fit(tmp_path, skip_unreadable=True, groups=str, **tiny)
        assert (
            model.record["data"]["images"]
            == len(model.predict(tmp_path, skip_unreadable=True))
            == 12
        )
    for call in (model.predict, model.evaluate):
        with pytest.raises(ValueError) as caught:
            call(tmp_path)
        assert all(f"bad{i}.jpg" in str(caught.value) for i in range(30))
    with pytest.warns(UserWarning, match="12 of these images were trained on"):
        model.evaluate(colour_images(4, 0))
    with pytest.warns(UserWarning, match="3 of 3 validation images are copies"):
        bt.fit(colour_images(4, 0), val=tuple(part[:3] for part in colour_images(4, 0)), **tiny)


def test_eight_bit_pictures_saved_in_sixteen_are_the_same(tmp_path):
    dark = colour_images(1, 0)[0][0] // 16
    for factor in (256, 257):
        deep = dark.astype(np.uint16) * factor
        tifffile.imwrite(tmp_path / f"{factor}.tif", deep, photometric="rgb", compression="lzw")
        (tmp_path / f"{factor}.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite(
        tmp_path / "planes.tif", dark.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    )
    assert [np.array_equal(p.open(), dark) for p in open_images(tmp_path).pictures] == [True] * 5


@pytest.mark.parametrize(
    ("gain", "offset", "dtype"),
    [(16, 3, np.uint16), (2, 30_000, np.uint16), (0.3, -20, np.float32)],
)
def test_the_window_is_saved_and_keeps_brightness(gain, offset, dtype, tiny, tmp_path):
    """The classes differ only in brightness, so a window for each image would erase them."""
    noise = np.random.default_rng(0).integers(0, 100, (24, 20, 20))
    for i, image in enumerate(noise):
        (folder := tmp_path / ("train" if i < 16 else "test") / str(i % 2)).mkdir(
            parents=True, exist_ok=True
        )
        tifffile.imwrite(
            folder / f"{i}.tif", ((image + 150 * (i % 2)) * gain + offset).astype(dtype)
        )
    bt.fit(tmp_path, out=tmp_path / "model", **tiny)
    model = bt.load(tmp_path / "model", backbone=TinyNet(), device="cpu")
    seen = [
        np.asarray(p.open()).mean()
        for p in model._as_trained(open_images(tmp_path, "test")).pictures
    ]
    assert seen == pytest.approx([50] * 4 + [200] * 4, abs=12)
    assert [model.predict(tmp_path / "test" / k).labels for k in "01"] == [["0"] * 4, ["1"] * 4]


@pytest.mark.parametrize("pages", [False, True])
def test_channels_can_be_chosen(pages, tiny, tmp_path):
    images, labels = colour_images(4, 0)
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        five = np.dstack([image[..., :2] * 0, image[..., ::-1]])
        layout = {} if pages else {"planarconfig": "contig"}
        tifffile.imwrite(
            tmp_path / label / f"{i:02d}.tif",
            five.transpose(2, 0, 1) if pages else five,
            photometric="minisblack",
            **layout,
        )
    model = bt.fit(tmp_path, channels=[4, 3, 2], **tiny)
    assert np.array_equal(
        model._as_trained(open_images(tmp_path / "red")).pictures[0].open(), images[0]
    )


def test_what_is_over_a_limit_is_refused_from_its_header(tmp_path, monkeypatch, tiny):
    for depth in (8, 16):
        header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, depth, 2, 0, 0, 0)
        chunks = [
            struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
            for c in (header, b"IDAT")
        ]
        (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
        with pytest.raises(ValueError, match="limit"):
            Picture("huge", tmp_path / "huge.png").open()
    monkeypatch.setattr("bayes_transfer.data.arrays.MOST_NPZ_BYTES", 10**6)
    np.savez_compressed(tmp_path / "a.npz", images=np.zeros((2, 1000, 1000), np.uint8))
    with pytest.raises(ValueError, match="the limit is"):
        open_images(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="25,001 classes"):
        bt.fit((np.zeros((25_001, 2, 2), np.uint8), np.arange(25_001)), **tiny)


@seeded
@given(
    st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP"]),
    st.integers(0, 300),
    st.binary(max_size=3),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_decodes_or_is_named(kind, place, junk, cut):
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(colour_images(1, 0)[0][0]).save(path := Path(folder) / "x", kind)
        data = path.read_bytes()
        path.write_bytes(data[:place] + junk + (b"" if cut else data[place + len(junk) :]))
        try:
            assert Picture("x", path).open().mode == "RGB"
        except ValueError as error:
            assert str(error).startswith("Cannot read x")


def test_augment_turns_off_crops_and_adds_quarter_turns():
    pixels = np.zeros((30, 60, 3), np.uint8)
    pixels[:6, :12] = 255  # a corner that a central crop would lose

    def corners(augment_):
        r = Recipe(**augmentation(augment_))
        data = from_arrays("x", [pixels], [0])
        crops = augment.Crops(1, 14, r.crop_area, r.flip, r.rotate)
        draw = Draw(data.subset(np.zeros(40, int)), np.random.default_rng(0))
        assert data.pictures[0].centre(14, r.test_crop)[0, 0, 0] == 255
        found = crops(draw, torch.device("cpu")).pixels[:, 0, ::13, ::13].flatten(1)
        assert torch.equal((found > 200).sum(1), torch.ones(40, dtype=torch.long))
        return set(found.argmax(1).tolist())

    assert [corners(a) for a in (False, "flip", ["rotate"])] == [{0}, {0, 1}, {0, 1, 2, 3}]


def test_folds_validate_on_every_image_once():
    held = [val for _, val in splits.folds(np.arange(40) % 4, None, 0.2, 0, 5)]
    assert sorted(np.concatenate(held)) == list(range(40))
