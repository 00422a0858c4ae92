"""Each annotation tool's own files give the masks that were drawn."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import tifffile
import yaml
from PIL import Image
from scenes import put

from bayes_transfer.data.mask_sets import has_validation, open_masks
from bayes_transfer.data.masks import IGNORED, check_masks
from bayes_transfer.data.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES, HEIGHT, WIDTH = ("background", "leaf", "spot"), 40, 30
COLOURS = np.uint8([(0, 0, 0), (0, 170, 0), (200, 0, 0)])


def boxes(i):
    """The inner shape comes first."""
    return {"spot": (8 + i, 10, 14 + i, 18), "leaf": (2 + i, 4, 20 + i, 26)}


def truth(i):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for name, (left, top, right, bottom) in reversed(boxes(i).items()):
        mask[top:bottom, left:right] = NAMES.index(name)
    return mask


def corners(box, inset=0):
    left, top, right, bottom = box
    return [
        [left, top],
        [right - inset, top],
        [right - inset, bottom - inset],
        [left, bottom - inset],
    ]


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def photos(folder, numbers):
    return [put(folder / f"{i}.png", COLOURS[truth(i)]) for i in numbers]


def coco(root, numbers, done, subset):
    photos(root / "images" / subset, numbers)
    shapes = [
        {
            "image_id": str(i),
            "category_id": NAMES.index(name),
            "segmentation": sum(corners(box), []),
        }
        for i in done
        for name, box in boxes(i).items()
    ]
    content = {
        "images": [{"id": i, "file_name": f"{i}.png"} for i in numbers],
        "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES)],
        "annotations": [*shapes, {"image_id": numbers[0], "segmentation": [], "bbox": []}],
    }
    text(root / "annotations" / f"instances_{subset}.json", content)


def labelme(root, numbers, done, subset):
    photos(root / subset, numbers)
    for i in done:
        shapes = [{"label": name, "points": corners(box, 1)} for name, box in boxes(i).items()]
        text(root / subset / f"{i}.json", {"shapes": shapes, "imagePath": f"C:\\old\\{i}.png"})


def cvat(root, numbers, done, subset):
    photos(root / "images" / subset, numbers)
    images = []
    for i in numbers:
        (left, top, *_), leaf = boxes(i).values()
        points = ";".join(f"{x}.00,{y}.00" for x, y in corners(leaf))
        shapes = f'<mask label="spot" rle="0, 48" left="{left}" top="{top}" width="6" height="8"/>'
        shapes += f'<polygon label="leaf" points="{points}" z_order="1"/><tag label="ill"/>'
        sizes = f'width="{WIDTH}" height="{HEIGHT}"'
        images.append(
            f'<image name="{i}.png" subset="{subset}" {sizes}>{shapes * (i in done)}</image>'
        )
    path = root / "annotations.xml"
    earlier = path.read_text()[13:-14] if path.exists() else ""
    text(path, f"<annotations>{earlier}{''.join(images)}</annotations>")


def via_regions(i):
    for name, box in boxes(i).items():
        xs, ys = zip(*corners(box), strict=True)
        shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        yield {"shape_attributes": shape, "region_attributes": {"part": {name: True}, "note": ""}}


def via(root, numbers, done, subset):
    photos(root / subset, numbers)
    files = {
        f"{i}.png-1": {"filename": f"{i}.png", "regions": [*via_regions(i)] * (i in done)}
        for i in numbers
    }
    text(root / subset / "via_project.json", {"_via_settings": {}, "_via_img_metadata": files})


def via_csv(root, numbers, done, subset):
    photos(root / subset, numbers)
    rows = [
        (f"{i}.png", *map(json.dumps, region.values()))
        for i in numbers
        for region in (via_regions(i) if i in done else [{"shape": {}, "attributes": {}}])
    ]
    columns = ["filename", "region_shape_attributes", "region_attributes"]
    pd.DataFrame(rows, columns=columns).to_csv(root / subset / "via_export.csv", index=False)


def yolo(root, numbers, done, subset):
    photos(root / subset / "images", numbers)
    for i in done:
        lines = (
            " ".join(
                map(
                    str,
                    [NAMES.index(name) - 1, *(np.divide(corners(box), [WIDTH, HEIGHT]).ravel())],
                )
            )
            for name, box in boxes(i).items()
        )
        text(root / subset / "labels" / f"{i}.txt", "\n".join(lines))
    path, key = root / "data.yaml", {"default": "train", "valid": "val"}.get(subset, subset.lower())
    content = yaml.safe_load(path.read_text()) if path.exists() else {"names": list(NAMES[1:])}
    text(path, yaml.safe_dump(content | {key: f"../{subset}/images"}))


def voc(root, numbers, done, subset):
    photos(root / "JPEGImages", numbers)
    for i in numbers:
        put(root / "SegmentationClass" / f"{i}.png", COLOURS[truth(i) * (i in done)])
        put(root / "SegmentationObject" / f"{i}.png", 9 * COLOURS[truth(i)])
    text(root / "ImageSets" / "Segmentation" / f"{subset}.txt", "\n".join(map(str, numbers)))
    lines = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True))
    text(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]))


FORMATS = [coco, labelme, cvat, via, via_csv, yolo, voc]


def read(root, split="train", ignore=None, **options):
    """The images' numbers, once their masks are known to be the drawn ones or all background."""
    images = pickle.loads(pickle.dumps(open_masks(root, split, options=ReadOptions(**options))))
    check_masks(images)
    found = {}
    for picture, mask in zip(images.pictures, images.masks, strict=True):
        names, number = np.array(images.classes)[mask.open()], int(picture.source.stem)
        found[number] = "blank" if (names == "background").all() else "drawn"
        assert found[number] == "blank" or np.array_equal(names, np.array(NAMES)[truth(number)])
    return found


def drawn(*numbers):
    return dict.fromkeys(numbers, "drawn")


@pytest.mark.parametrize("export", FORMATS)
def test_each_format_gives_the_masks_and_keeps_its_subsets_apart(tmp_path, export):
    export(tmp_path, [0, 1, 2], [0, 1, 2], "default")
    assert read(tmp_path) == drawn(0, 1, 2) and not has_validation(tmp_path)
    export(tmp_path, [3, 4], [3, 4], "Test")
    export(tmp_path, [5], [5], "valid")
    assert [read(tmp_path, split) for split in ("train", "test", "val")] == [
        drawn(0, 1, 2),
        drawn(3, 4),
        drawn(5),
    ]
    assert has_validation(tmp_path)


@pytest.mark.parametrize("export", FORMATS)
def test_a_test_subset_alone_is_not_trained_on(tmp_path, export):
    export(tmp_path, [0, 1], [0, 1], "test")
    with pytest.raises(FileNotFoundError, match="no train split"):
        read(tmp_path)


@pytest.mark.parametrize("export", FORMATS)
def test_an_unfinished_export(tmp_path, export):
    export(tmp_path, range(8), range(6), "default")
    if export is labelme:
        with pytest.warns(UserWarning, match="Left out 2 images"):
            assert read(tmp_path) == drawn(*range(6))
    else:
        with pytest.raises(ValueError, match="2 of the 8 images.*unannotated="):
            read(tmp_path)
    assert read(tmp_path, unannotated="skip") == drawn(*range(6))
    assert read(tmp_path, unannotated="background") == drawn(*range(6)) | {6: "blank", 7: "blank"}


def test_a_few_images_without_annotations_are_background_and_later_many_are_left_out(tmp_path):
    coco(tmp_path / "a", range(4), [0, 2, 3], "default")
    coco(tmp_path / "b", range(4), [0], "default")
    with pytest.warns(UserWarning, match="taken to be background"):
        first = open_masks(tmp_path / "a", "train")
    with pytest.warns(UserWarning, match="They are left out"):
        assert (len(first), len(open_masks(tmp_path / "b", "test", reading=first.reading))) == (
            4,
            1,
        )
    told = open_masks(tmp_path / "a", "train", options=ReadOptions(unannotated="background"))
    assert len(open_masks(tmp_path / "b", "test", reading=told.reading)) == 4


def test_shapes_that_only_overlap_keep_their_order(tmp_path):
    photos(tmp_path, [0])
    shapes = [
        {"label": "a", "points": corners((0, 0, 6, 6))},
        {"label": "b", "points": corners((3, 0, 20, 20))},
    ]
    for order, on_top in ((1, 2), (-1, 1)):
        text(tmp_path / "0.json", {"shapes": shapes[::order]})
        assert open_masks(tmp_path, "train").masks[0].open()[2, 4] == on_top


def test_turned_shapes_and_tracks_of_cvat(tmp_path):
    put(tmp_path / "images" / "frame_000003.PNG", np.zeros((200, 200), np.uint8))
    tracks = {
        "bar": '<box frame="3" xtl="10" ytl="45" xbr="90" ybr="55" rotation="45" outside="0"/>',
        "egg": '<ellipse frame="3" cx="150" cy="150" rx="40" ry="20" rotation="90"/>',
        "gone": '<box frame="3" xtl="0" ytl="0" xbr="199" ybr="199" outside="1"/>',
    }
    body = "".join(f'<track label="{name}">{shape}</track>' for name, shape in tracks.items())
    text(tmp_path / "annotations.xml", f"<annotations>{body}</annotations>")
    mask = open_masks(tmp_path, "train").masks[0].open()
    np.testing.assert_allclose(np.bincount(mask.ravel())[1:], [800, np.pi * 800], rtol=0.04)
    assert [mask[70, 70], mask[30, 70], mask[185, 150], mask[150, 185]] == [1, 0, 2, 0]


@pytest.mark.parametrize("way", ["upright", "stored", "stretched"])
@pytest.mark.parametrize("turn", [6, 8])
def test_photos_that_are_listed_before_their_exif_turn(tmp_path, way, turn):
    scale = 4
    (exif := Image.Exif())[274] = turn
    upright = Image.fromarray(COLOURS[truth(0)].repeat(scale, 0).repeat(scale, 1))
    stored = upright.rotate({6: 90, 8: 270}[turn], expand=True)
    stored.save(tmp_path / "0.png", exif=exif)
    shapes = []
    for name, box in boxes(0).items():
        x, y = scale * np.array(corners(box), float).T
        turned = (y, upright.width - x) if turn == 6 else (upright.height - y, x)
        x, y = {"upright": (x, y), "stored": turned, "stretched": (x * 4 / 3, y * 3 / 4)}[way]
        shapes.append(
            {"image_id": 0, "category_id": name, "segmentation": [np.c_[x, y].ravel().tolist()]}
        )
    image = {"id": 0, "file_name": "0.png", "width": stored.width, "height": stored.height}
    categories = [{"id": name, "name": name} for name in NAMES]
    text(tmp_path / "a.json", {"images": [image], "annotations": shapes, "categories": categories})
    assert np.array_equal(open_masks(tmp_path, "train").masks[0].open()[2::4, 2::4], truth(0))
    Image.new("RGB", stored.size).save(tmp_path / "0.png", exif=exif)  # no edges to go by
    with pytest.raises(ValueError, match="EXIF.*orientation="):
        open_masks(tmp_path, "train")
    told = open_masks(tmp_path, "train", options=ReadOptions(orientation=way))
    assert np.array_equal(told.masks[0].open()[2::4, 2::4], truth(0))


def test_yolo_with_another_machines_paths_and_its_faults(tmp_path):
    yolo(tmp_path, [0, 1], [0, 1], "train")
    text(tmp_path / "train.txt", "data/train/images/0.png\n./train/images/1.png\n")
    for line in (
        "path: /content/leaves\ntrain: train/images\nval: train/images",
        "train: train.txt",
    ):
        text(tmp_path / "data.yaml", line + "\nnames:\n  0: leaf\n  1: spot")
        assert read(tmp_path / "data.yaml") == drawn(0, 1) and not has_validation(tmp_path)
    for line, words in (
        ("0 .5 .5 .2 .2", "a box and no outline"),
        ("7 0 0 0 1 1 1", "no known class"),
        ("0 0 0 0 9 9 9", "from 0 to 1"),
    ):
        text(tmp_path / "train" / "labels" / "0.txt", line)
        with pytest.raises(ValueError, match=words):
            read(tmp_path)


def mask_files(root, masks, **options):
    for i, mask in enumerate(masks):
        put(root / "images" / f"{i}.png", np.zeros(mask.shape[-2:], np.uint8))
        (root / "masks").mkdir(exist_ok=True)
        tifffile.imwrite(root / "masks" / f"{i}.tif", mask, **options)
    return root


@pytest.mark.parametrize(
    ("values", "dtype", "classes"),
    [
        ([0, 1, 2], "i8", "0 1 2"),
        ([0, 1, 2], "u8", "0 1 2"),
        ([0, 1, 2], "f8", "0 1 2"),
        ([112, 255, 70_000], "u4", "112 255 70000"),
        ([0, 256, 512], "u2", "0 256 512"),
        ([0, 1, -1], "i1", "0 1"),
        ([0, 1, 65535], "u2", "0 1"),
        ([0, 1, np.nan], "f4", "0 1"),
    ],
)
def test_masks_of_any_type(tmp_path, values, dtype, classes):
    images = open_masks(mask_files(tmp_path, [np.array(values, dtype)[truth(0)]]), "train")
    assert images.classes == tuple(classes.split())
    wanted = np.where(truth(0) < len(images.classes), truth(0), IGNORED)
    assert np.array_equal(images.masks[0].open(), wanted)


@pytest.mark.parametrize("with_background", [False, True])
def test_a_page_for_each_class(tmp_path, with_background):
    pages = np.uint8([truth(0) == 0, truth(0) > 0, truth(0) == 2])[not with_background :]
    text(tmp_path / "classes.txt", "\n".join(NAMES))
    assert read(mask_files(tmp_path, [255 * pages], imagej=True)) == drawn(0)
    with pytest.raises(ValueError, match="slices or times"):
        read(mask_files(tmp_path, [pages], imagej=True, metadata={"axes": "ZYX"}))


@pytest.mark.parametrize(
    "options", [{"photometric": "miniswhite"}, {"extratags": [(42113, "s", 0, "0")]}]
)
def test_a_masks_values_are_those_that_it_stores(tmp_path, options):
    text(tmp_path / "classes.txt", "\n".join(NAMES))
    assert read(mask_files(tmp_path, [np.uint16(truth(0))], **options)) == drawn(0)


def test_other_names_for_a_test_subset(tmp_path):
    labelme(tmp_path / "a", [0], [0], "cells_train")
    labelme(tmp_path / "a", [1], [1], "cells_test")
    voc(tmp_path / "b", [0, 1], [0, 1], "default")
    text(tmp_path / "b/ImageSets/Segmentation/test.txt", "JPEGImages/1.png SegmentationClass/1.png")
    assert read(tmp_path / "a") == read(tmp_path / "b") == drawn(0)


def test_other_files_beside_an_export_stop_nothing(tmp_path):
    coco(tmp_path, [0, 1], [0, 1], "train")
    images = [{"id": 0, "file_name": "0.png"}]
    for name, note in (("captions_train", {"caption": "a leaf"}), ("test", {"bbox": [0, 0, 5, 5]})):
        text(tmp_path / "annotations" / f"{name}.json", {"images": images, "annotations": [note]})
    text(tmp_path / "data.yaml", "train: gone\nnames: [leaf]")
    assert read(tmp_path) == drawn(0, 1)
    with pytest.raises(ValueError, match="a box and no outline"):
        read(tmp_path, "test")


def cells(count, side=20):
    grid = np.arange(1, side**2 + 1).reshape(side, side).repeat(3, 0).repeat(3, 1)
    return np.uint16(grid * (grid <= count))


def test_numbered_objects_are_one_class(tmp_path):
    images = open_masks(mask_files(tmp_path, [cells(count) for count in (300, 17, 40)]), "train")
    assert images.classes == ("background", "object")
    assert np.array_equal(images.masks[0].open(), cells(300) > 0)


def test_values_that_may_be_objects_or_classes(tmp_path):
    mask_files(tmp_path, [cells(12)] * 3)
    with pytest.raises(ValueError, match="instances=True.*instances=False"):
        open_masks(tmp_path, "train")
    counts = [
        len(open_masks(tmp_path, "train", options=ReadOptions(instances=i)).classes)
        for i in (True, False)
    ]
    text(tmp_path / "classes.txt", "\n".join("abcdefghijklm"))
    assert [*counts, len(open_masks(tmp_path, "train").classes)] == [2, 13, 13]
