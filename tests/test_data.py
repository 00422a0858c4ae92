import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bayes_transfer.data import augment, named
from bayes_transfer.data.images import Picture
from bayes_transfer.utils import splits
from bayes_transfer.utils.files import data_root


@pytest.mark.parametrize(
    ("name", "train", "test", "classes"),
    [
        ("cifar10", 5000, 2000, 10),
        ("cifar100", 5000, 2000, 100),
        ("pets", 1051, 783, 37),
        ("flowers", 1020, 1020, 102),
    ],
)
def test_named_samples(samples, name, train, test, classes):
    first, second = named.open_images(name, "train"), named.open_images(name, "test")
    assert (len(first), len(second), len(set(first.labels))) == (train, test, classes)
    assert first.classes == second.classes and second.pictures[-1].centre(8).shape == (8, 8, 3)


def test_the_odd_samples_decode(samples):
    assert [p.open().mode for p in named.open_images(samples / "odd").pictures] == ["RGB"] * 4


def test_an_unknown_name_and_a_failed_download_say_what_to_do(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route to host")

    with pytest.raises(ValueError, match="Did you mean 'pets'"):
        named.open_images("pest")
    monkeypatch.setattr(named.datasets, "OxfordIIITPet", offline)
    with pytest.raises(OSError, match="no route.*BAYES_TRANSFER_DATA"):
        named.open_images("pets", "train")


def test_cifar10_1_downloads_in_its_authors_format(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), dtype=np.uint8)
    np.save(tmp_path / "cifar10.1_v4_data.npy", images)
    np.save(tmp_path / "cifar10.1_v4_labels.npy", np.arange(20, dtype=np.int32) % 10)
    monkeypatch.setattr(named, "CIFAR10_1", (tmp_path / "nowhere").as_uri())
    with pytest.raises(OSError, match="downloading it failed"):
        named.open_images("cifar10.1", "test")
    assert not data_root().exists()
    monkeypatch.setattr(named, "CIFAR10_1", tmp_path.as_uri())
    found = named.open_images("cifar10.1", "test")
    assert found.classes[found.labels[13]] == "cat"
    assert np.array_equal(found.pictures[13].open(), images[13])


def test_an_npz_never_unpickles(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.array([object()]))
    with pytest.raises(ValueError, match="plain arrays"):
        named.open_images(tmp_path / "a.npz")


def test_the_same_picture_however_it_was_saved(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (6, 9), dtype=np.uint8)
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    for mode in ("L", "LA", "P", "RGBA", "CMYK"):
        image.convert(mode).save(tmp_path / f"{mode}.TIF")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    image.rotate(90, expand=True).save(tmp_path / "turned.jpg", "png", exif=exif)
    for path in tmp_path.iterdir():
        assert np.array_equal(Picture("", path).open(), image.convert("RGB")), path.name


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1, max_size=60))
def test_a_split_keeps_groups_whole_and_every_class_in_training(pairs):
    labels, groups = np.array(pairs).T
    train, val = splits.hold_out(labels, groups, 0.2, 0)
    assert sorted([*train, *val]) == list(range(len(pairs)))
    assert set(labels[train]) == set(labels) and not set(groups[train]) & set(groups[val])


def test_crops_stay_inside_and_keep_their_shape():
    aspects = np.tile([0.4, 1.0, 3.0], 200)
    matrices = augment.random_crops(aspects, 0.3, True, np.random.default_rng(0)).numpy()
    assert np.abs(matrices).sum(2).max() <= 1 + 1e-6
    shape = np.abs(matrices[:, 0, 0]) * aspects / matrices[:, 1, 1]
    assert (
        shape.min() > 0.749 and shape.max() < 1.334 and 0.4 < (matrices[:, 0, 0] < 0).mean() < 0.6
    )
    canvas = torch.arange(3 * 64.0).view(1, 3, 8, 8)
    top_right_flipped = torch.tensor([[[-0.5, 0, 0.5], [0, 0.5, -0.5]]])
    torch.testing.assert_close(
        augment.cut(canvas, top_right_flipped, 4), canvas[..., :4, 4:].flip(-1)
    )
