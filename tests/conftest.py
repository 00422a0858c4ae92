import gc
import os
from pathlib import Path

import pytest
from helpers import TinyNet, colour_images, write_folders

from bayes_transfer.methods import pixel_head, pixel_layer

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_TRANSFER_DATA", str(tmp_path / "data-root"))
    monkeypatch.setenv("BAYES_TRANSFER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def samples(private_folders, monkeypatch):
    if not SAMPLES.is_dir():
        pytest.skip("the sample data (../shared/data) is not here")
    monkeypatch.setenv("BAYES_TRANSFER_DATA", os.fspath(SAMPLES))
    return SAMPLES


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """train/, held/ and test/, each with the classes blue, green and red."""
    root = tmp_path_factory.mktemp("photos")
    for seed, (split, count) in enumerate({"train": 8, "held": 10, "test": 10}.items()):
        write_folders(root / split, *colour_images(count, seed))
    return root


@pytest.fixture
def tiny():
    """Settings for a fit that takes a fraction of a second."""
    return {"backbone": TinyNet(), "image_size": 16, "steps": 8, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def small_heads(monkeypatch):
    """A segmenter's head that trains in a fraction of a second."""
    monkeypatch.setattr(pixel_head, "HIDDEN", 24)
    monkeypatch.setattr(pixel_head, "BATCH", 128)
    monkeypatch.setattr(pixel_layer, "STEPS", 120)
    monkeypatch.setattr(pixel_layer, "AN_IMAGE", 600)


@pytest.fixture(scope="session")
def small_timm(tmp_path_factory):
    """A small timm architecture with random weights, so that nothing is downloaded."""
    import timm
    import torch

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("timm")
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet", num_classes=3), folder, safe_serialization=False
    )
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def resnet18(tmp_path_factory):
    """A torchvision ResNet-18 checkpoint with random weights."""
    import torch
    import torchvision

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("resnet") / "resnet18.pt"
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), path)
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A name that is not UTF-8 reaches the captured log, which xdist could not send as it is."""
    report = yield
    report.sections = [
        (title, text.encode("utf-8", "backslashreplace").decode())
        for title, text in report.sections
    ]
    return report


def pytest_collection_finish():
    """Or each full collection walks through all that torch and timm imported."""
    gc.freeze()
