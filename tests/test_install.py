"""What must work with less than a full install."""

import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import bayes_transfer as bt

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = ConfigParser()
SETTINGS.read(ROOT / "settings.ini", encoding="utf-8")

BARE = """
import importlib.metadata, sys
for name in "imagecodecs openpyxl segmentation_models_pytorch papermill dask distributed".split():
    sys.modules[name] = None
for name in "seaborn nbdev fastcore IPython".split():
    sys.modules[name] = None
find = importlib.metadata.Distribution.from_name
importlib.metadata.Distribution.from_name = lambda name: find(name.replace("bayes", "absent"))

import numpy as np
from PIL import Image
import bayes_transfer as bt

assert "checkout" in bt.__file__
Image.new("RGB", (20, 20), "red").save("photos/red/a.jpg")
Image.fromarray(np.full((20, 20), 257 * 90, np.uint16)).save("photos/blue/deep.png")
bt.fit("photos", backbone=sys.argv[1], image_size=32, steps=4, out="model")
assert bt.load("model").predict("photos/red/a.jpg").labels == ["red"]
"""


def test_fit_and_predict_need_no_metadata_and_no_optional_library(photos, small_timm, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "bayes_transfer", checkout / "bayes_transfer")
    shutil.copytree(photos / "train", checkout / "photos")
    subprocess.run([sys.executable, "-c", BARE, small_timm], cwd=checkout, check=True)


def test_the_version_is_that_of_the_settings():
    assert SETTINGS["DEFAULT"]["version"] == bt.__version__


def test_the_lock_satisfies_every_requirement_and_names_no_index():
    text = (ROOT / "requirements.lock").read_text()
    assert "://" not in text and "--" not in text
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    lists = [value for key, value in SETTINGS["DEFAULT"].items() if key.endswith("requirements")]
    for wanted in map(Requirement, " ".join(lists).split()):
        own = [pin for pin in pins if pin.name == canonicalize_name(wanted.name)]
        assert own and all(next(iter(pin.specifier)).version in wanted.specifier for pin in own)
