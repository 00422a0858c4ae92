"""Copies are found, kept on one side of every split, and reported; look-alikes are not."""

import io

import numpy as np
import pytest
from helpers import colour_images, write_folders
from PIL import Image, ImageEnhance, ImageOps
from skimage import data

import bayes_transfer as bt
from bayes_transfer.data.copies import Fingerprints, copy_groups
from bayes_transfer.data.named import open_images
from bayes_transfer.methods.reading import DataSplits


def family_of(images):
    return copy_groups(Fingerprints.of(open_images(list(images)).pictures)).tolist()


def jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=60)
    return Image.open(buffer)


CHANGES = {
    "same": Image.Image.copy,
    "mirrored": ImageOps.mirror,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "re-encoded": jpeg,
    "resized": lambda image: image.resize((70, 50)),
    "turned": lambda image: image.rotate(90),
    "several": lambda image: jpeg(ImageOps.mirror(image.resize((90, 90)))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_finds_its_original(change):
    photos = [Image.fromarray(p) for p in (data.chelsea(), data.astronaut(), data.coffee())]
    tiles = [p.crop((x, 60, x + 100, 160)) for p in photos for x in (100, 200, 300)]
    assert family_of([*tiles, *map(CHANGES[change], tiles)]) == 2 * list(range(9))


def test_images_that_only_look_alike_stay_apart():
    digits = [picture.open() for picture in open_images("digits").pictures[:200]]
    gravel = [
        data.gravel()[y : y + 64, x : x + 64] for y in (0, 64, 128) for x in range(0, 448, 64)
    ]
    plain = [np.full((20, 20, 3), level, np.uint8) for level in (0, 0, 10, 11, 200)]
    scene = np.tile(data.chelsea()[:128, :128], (30, 1, 1, 1))  # a fixed camera, and a moving spot
    for i, frame in enumerate(scene):
        frame[20 * (i // 6) :, 20 * (i % 6) :][:10, :10] = 255
    for images in (digits, gravel, plain, scene, colour_images(20, 0)[0]):
        assert len(set(family_of(images))) == len(images)


@pytest.mark.parametrize("asked", [{}, {"method": "sgd_init"}])
def test_no_split_divides_copies_or_the_users_groups(asked, tiny, monkeypatch, capsys):
    images, labels = colour_images(10, 0)
    made, real = [], DataSplits.validation
    monkeypatch.setattr(
        DataSplits, "validation", lambda *a, **k: made.append(real(*a, **k)) or made[-1]
    )
    doubled = np.concatenate([images, images[:, :, ::-1]]), np.tile(labels, 2)
    groups = np.r_[np.arange(30) % 15, 100 + np.arange(30)]
    bt.fit(doubled, groups=groups, **asked, **tiny)
    assert "30 of the 60 images are copies" in capsys.readouterr().err
    for train, val in made[0].splits:
        assert len(val) and not set(train % 15) & set(val % 15)


def test_a_set_without_copies_gets_no_groups(photos, tiny, monkeypatch, recwarn):
    groups, real = [], DataSplits.validation
    monkeypatch.setattr(
        DataSplits, "validation", lambda *a, **k: groups.append(a[0].groups) or real(*a, **k)
    )
    bt.fit(photos / "train", **tiny)
    assert groups == [None] and not any("copies" in str(w.message) for w in recwarn)


def test_copies_across_labels_and_splits_are_named(tiny, tmp_path):
    (images, labels), (others, theirs) = colour_images(4, 0), colour_images(2, 1)
    with pytest.warns(UserWarning, match=r"1 images .* label .*\[0\] as red and .*\[12\] as blue"):
        bt.fit(([*images, images[0] + 9], [*labels, "blue"]), **tiny)
    others[:2] = images[:2, ::-1]
    with pytest.warns(UserWarning, match="2 of 6 validation images"):
        bt.fit((images, labels), val=(others, theirs), **tiny)
    write_folders(tmp_path / "train", images, labels)
    write_folders(tmp_path / "test", others, theirs)
    with pytest.warns(UserWarning, match="2 of 6 test images"):
        bt.fit(tmp_path, **tiny)


def test_calibrate_accepts_other_images_with_the_same_centre(tiny):
    images, labels = colour_images(5, 0)
    wide = np.tile(images, (1, 1, 4, 1))
    model, others = bt.fit((wide, labels), **tiny), wide.copy()
    others[:, :, :10] = 0
    assert model.calibrate((others, labels)).predict(others).sets(0.8)
    with pytest.raises(ValueError, match="15 of these images were trained on"):
        model.calibrate((wide, labels))
