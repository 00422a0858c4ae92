"""Masks as annotation tools, converters and people save them."""

import io
import json
import warnings

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from bayes_transfer.data.mask_sets import has_validation, locate_images, open_masks
from bayes_transfer.data.masks import IGNORED, LabelMap, MaskFile, check_masks

GREYS = np.uint8([0, 128, 255])
PAINTS = np.uint8([[0, 0, 0], [250, 50, 83], [36, 179, 83]])


def scene(i, classes=3, size=64):
    """A disc of the last class and, if there are three, a box of the middle one."""
    y, x = (np.mgrid[:size, :size] + 0.5) * 64 / size
    mask = np.uint8((x - 20 - i) ** 2 + (y - 22) ** 2 < 190) * np.uint8(classes - 1)
    mask[(x > 35) & (y > 33 + i) & (x < 59)] = classes == 3
    return mask


def write(root, masks, image="images/{}.jpg", mask="masks/{}.png", **options):
    for i, content in enumerate(masks):
        content = Image.fromarray(content) if isinstance(content, np.ndarray) else content
        for name, picture in ((image, Image.new("RGB", content.size)), (mask, content)):
            (path := root / name.format(i)).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, **options)
    return root


def read(root, **options):
    """The classes, and the masks as a saved model would read them."""
    images = open_masks(root, "train", **options)
    check_masks(images)
    stored = LabelMap.restored(images.classes, json.loads(json.dumps(images.reading.stored())))
    return images.classes, np.stack([MaskFile(m.path, stored).open() for m in images.masks])


def quietly(root, **options):
    with warnings.catch_warnings(action="error"):
        return read(root, **options)


def through_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


BLURS = {
    "jpeg": lambda large, small: small,
    "jpeg, then png": lambda large, small: through_jpeg(small, 75),
    "lanczos": lambda large, small: large.resize(small.size, Image.Resampling.LANCZOS),
    "bilinear": lambda large, small: large.resize(small.size, Image.Resampling.BILINEAR),
    "feathered": lambda large, small: small.filter(ImageFilter.GaussianBlur(1.5)),
}


@pytest.mark.parametrize("blur", BLURS)
@pytest.mark.parametrize(
    "shades", [GREYS[::2], GREYS, PAINTS[:2], PAINTS], ids=["white", "greys", "red", "colours"]
)
def test_blurred_masks_give_their_classes_back(tmp_path, shades, blur):
    count = len(shades)
    sizes = [[Image.fromarray(shades[scene(i, count, s)]) for s in (256, 64)] for i in range(4)]
    name = "masks/{}.jpg" if blur == "jpeg" else "masks/{}.png"
    write(tmp_path, [BLURS[blur](*pair) for pair in sizes], mask=name)
    with pytest.warns(UserWarning, match="smoothed or saved as JPEG"):
        classes, masks = read(tmp_path)
    order = [0, 2, 1] if shades is PAINTS else range(count)  # colours sort by their red
    wanted = np.array(order)[[scene(i, count) for i in range(4)]]
    assert len(classes) == count and (masks != wanted).mean() < 0.015
    assert shades.ndim == 2 or classes == tuple(map(str, shades))
    if shades is GREYS:  # no fringe of grey between black and white
        assert not (masks[:, :30, :34] == 1).any()


def test_blurred_masks_take_a_class_list_and_ignore(tmp_path):
    write(tmp_path, [PAINTS[scene(i)] for i in range(4)], mask="masks/{}.jpg")
    with pytest.warns(UserWarning, match="JPEG"):
        assert read(tmp_path, ignore=[(250, 50, 83)])[1][0, 50, 50] == IGNORED
        (tmp_path / "classes.txt").write_text("sky #000000\nbox #fa3253\ndisc #24b353")
        classes, masks = read(tmp_path)
    assert [classes[masks[0, at, at]] for at in (0, 50, 22)] == ["sky", "box", "disc"]


def test_cracks_too_thin_to_fill_an_area(tmp_path):
    drawn = Image.new("L", (256, 256))
    ImageDraw.Draw(drawn).line([(9, 20), (120, 150), (250, 170)], 255, width=9)
    write(tmp_path, [drawn.resize((64, 64), Image.Resampling.BOX)])
    with pytest.warns(UserWarning, match="smoothed"):
        classes, masks = read(tmp_path)
    assert classes == ("0", "255")
    assert masks.mean() == pytest.approx(np.mean(drawn) / 255, rel=0.1)


def test_thin_and_close_classes_are_not_taken_for_blur(tmp_path):
    lines = 40 * scene(0)
    lines[44::4, :30] = np.c_[1:6]
    classes, masks = quietly(write(tmp_path, [lines]))
    assert np.array_equal(np.array(classes, int)[masks[0]], lines)


def test_jpeg_that_cannot_be_mended_is_refused(tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    for name, mask in (("numbers", scene(0)), ("photo", photo)):
        with pytest.raises(ValueError, match="JPEG.*Export them as PNG"):
            read(write(tmp_path / name, [mask], mask="masks/{}.jpg", quality=95))


@pytest.mark.parametrize("form", ["black", "white", "grey and alpha", "cut-out", "cleared cut-out"])
def test_a_mask_in_the_alpha_channel(tmp_path, form):
    inside, photo = scene(0, 2), np.random.default_rng(0).integers(1, 256, (64, 64, 3), np.uint8)
    colours = {
        "black": 0 * photo,
        "white": 0 * photo + 255,
        "grey and alpha": 0 * inside,
        "cut-out": photo,
        "cleared cut-out": photo * inside[..., None],
    }[form]
    classes, masks = quietly(write(tmp_path, [np.dstack([colours, 255 * inside])]))
    assert classes == ("0", "255") and np.array_equal(masks[0], inside)


def test_soft_alpha_and_paint_on_a_clear_layer(tmp_path):
    soft = Image.fromarray(255 * scene(0, 2)).filter(ImageFilter.GaussianBlur(1))
    with pytest.warns(UserWarning, match="smoothed"):
        masks = read(write(tmp_path / "soft", [np.dstack([0 * scene(0), soft])]))[1]
    assert np.array_equal(masks[0], np.array(soft) > 127)
    for name, paints, wanted in (
        ("colours", PAINTS, ["0", "#fa3253", "#24b353"]),
        ("black paint", PAINTS[[0, 0, 1]], ["255", "0", "#fa3253"]),
    ):
        layer = np.dstack([paints[scene(0)], np.uint8(255) * (scene(0) > 0)])
        classes, masks = quietly(write(tmp_path / name, [layer]))
        assert np.array_equal(np.array(classes)[masks[0]], np.array(wanted)[scene(0)])


@pytest.mark.parametrize(
    ("values", "options", "classes", "warning"),
    [
        ([0, 128, 255], {}, "0 128 255", None),
        ([0, 127, 255], {"ignore": 255}, "0 127", None),
        ([0, 1, 255], {}, "0 1", None),
        ([0, 76, 255], {}, "0 76 255", "255 is a class.*ignore=255"),
        ([0, 26, 255], {}, "0 26", "255 is left out"),
        ([0, 26, 255], {"ignore": []}, "0 26 255", None),
    ],
)
def test_white_is_a_class_among_shades(tmp_path, values, options, classes, warning):
    write(tmp_path, [np.uint8(values)[scene(0)]])
    with pytest.warns(match=warning) if warning else warnings.catch_warnings(action="error"):
        assert read(tmp_path, **options)[0] == tuple(classes.split())


def test_masks_of_0_and_1_among_masks_of_0_and_255_are_questioned(tmp_path):
    with pytest.warns(UserWarning, match="255 is left out"):
        read(write(tmp_path, [scene(0, 2), 255 * scene(1, 2)]))


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([0, 1, 2], "__ignore__\n{}\n{}\n{}\n"),
        ([0, 1, 2], "-1 __ignore__\n0 {}\n1 {}\n2 {}\n"),
        ([0, 1, 2], "class_names\n{}\n{}\n{}"),
        ([0, 1, 2], "# my classes\n{}\n{}\n{}"),
        ([0, 1, 2], "Pixel Value, Class\n0, {}\n1, {}\n2, {}"),
        ([0, 1, 2], "Wert;Klasse\r\n0;{}\r\n1;{}\r\n2;{}"),
        ([0, 5, 9], "name,id\n{},0\n{},5\n{},9"),
        ([1, 2, 3], "{}\n{}\n{}"),
        ([1, 2, 3], "__ignore__\n{}\n{}\n{}"),
        (GREYS, "Classes:\n{}\n{}\n{}"),
        (GREYS, "0 {}\n128 {}\n255 {}"),
        (PAINTS, "name,r,g,b\n{},0,0,0\n{},250,50,83\n{},36,179,83"),
        (PAINTS, "# label:color_rgb:parts:actions\n{}:0,0,0::\n{}:250,50,83::\n{}:36,179,83::"),
    ],
)
def test_class_lists(tmp_path, values, text):
    names = np.array(["sky", "red box", "disc"])
    write(tmp_path, [np.uint8(values)[scene(0)]])
    (tmp_path / "classes.txt").write_bytes(text.format(*names).encode())
    classes, masks = quietly(tmp_path)
    assert len(classes) == 3 and np.array_equal(np.array(classes)[masks[0]], names[scene(0)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "names",
    [
        ("label", "cap", "bottle"),
        ("grade 0", "grade 1", "grade 2"),
        ("none", "1 euro", "2 euro"),
        ("0", "#c80000", "#00c800"),
        ("背景", "猫", "狗"),
        ("é", "ß", "µm²"),
    ],
)
def test_names_that_only_look_special_are_kept(tmp_path, names, encoding):
    (write(tmp_path, [scene(0)]) / "classes.txt").write_text("\n".join(names), encoding)
    assert quietly(tmp_path)[0] == names


def test_a_doubtful_class_list_is_questioned(tmp_path):
    listed = write(tmp_path, [scene(0, 2)]) / "classes.txt"
    listed.write_text("Überschrift\nsky\ndisc", "utf-8")
    with pytest.warns(UserWarning, match="No pixel .* is 'disc'"):
        read(tmp_path)
    listed.write_text("arrière-plan\nfenêtre", "cp1252")
    with pytest.warns(UserWarning, match="not UTF-8.*fenêtre"):
        assert read(tmp_path)[0] == ("arrière-plan", "fenêtre")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}_mask.png"),
        ("p{}_jpg.rf.0a1.jpg", "p{}_jpg.rf.0a1_mask.png"),
        ("benign/benign ({}).png", "benign/benign ({})_mask.png"),
        ("mask_{}.jpg", "mask_{}-Mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("images/{}.jpg", "masks/{}_mask.gif"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("images/img{}.jpg", "masks/mask{}.png"),
        ("images/ISIC_{}.jpg", "masks/ISIC_{}_segmentation.png"),
        ("Images/{}.jpg", "Labels/{}.png"),
        ("case{}/image.png", "case{}/mask.png"),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, image, mask):
    wanted = [scene(i) for i in range(3)]
    assert np.array_equal(quietly(write(tmp_path, wanted, image, mask))[1], wanted)
    found = locate_images(tmp_path)
    assert found in (tmp_path / "images", [tmp_path / image.format(i) for i in range(3)])


def test_missing_spare_and_doubled_masks_are_named(tmp_path):
    write(tmp_path, [scene(0), scene(1)], "{}.jpg", "{}_mask.png")
    (tmp_path / "1_mask.png").rename(tmp_path / "0_mask_1.png")
    with pytest.raises(FileNotFoundError, match="no mask for 1.jpg"):
        read(tmp_path)
    (tmp_path / "1.jpg").unlink()
    with pytest.warns(UserWarning, match="no image.*0_mask_1.png"):
        read(tmp_path)
    (tmp_path / "0_mask_1.png").rename(tmp_path / "0_gt.png")
    with pytest.raises(ValueError, match="several masks"):
        read(tmp_path)


@pytest.mark.parametrize(
    "splits", ["train valid test", "Training Validation Testing", "training_set val_set test_set"]
)
@pytest.mark.parametrize(
    "layout",
    [
        "S/images/{}.jpg S/masks/{}.png",
        "S/S/images/{}.jpg S/S/masks/{}.png",
        "images/S/{}.jpg masks/S/{}.png",
        "S_images/{}.jpg S_masks/{}.png",
        "S/{}.jpg S/{}_mask.png",
    ],
)
def test_splits_in_any_spelling(tmp_path, layout, splits):
    for count, split in zip((3, 2, 1), splits.split(), strict=True):
        write(tmp_path, map(scene, range(count)), *layout.replace("S", split).split())
        assert has_validation(tmp_path) == (count < 3)
    assert [len(open_masks(tmp_path, split)) for split in ("train", "val", "test")] == [3, 2, 1]


def test_a_reading_stored_before_alpha_and_blur_were_read(tmp_path):
    path = tmp_path / "mask.png"
    old = LabelMap.restored("ab", {"table": [[0, 0], [128, 1], [255, IGNORED]], "by_colour": False})
    Image.fromarray(np.uint8([[[0, 255], [128, 0], [255, 9]]])).save(path)
    assert MaskFile(path, old).open().tolist() == [[0, 1, IGNORED]]
    Image.fromarray(np.uint8([[0, 127]])).save(path)
    with pytest.raises(ValueError, match="outside the classes: 127"):
        MaskFile(path, old).open()
