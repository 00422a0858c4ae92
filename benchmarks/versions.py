"""Runs the default as it is here, or as an earlier commit had it, in a fresh process."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from bayes_transfer.data.dataset import ImageDataset

ROOT = Path(__file__).resolve().parents[1]
EARLIER = "299a0c3"  # the last release


def unpacked(commit: str, folder: Path) -> Path:
    """A folder that holds that commit's package. It needs a clone with its history."""
    archive = subprocess.check_output(
        ["git", "archive", "--format=zip", commit, "bayes_transfer"], cwd=ROOT
    )
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    return folder


def as_folders(images: ImageDataset, root: Path) -> Path:
    for number, (picture, label) in enumerate(zip(images.pictures, images.strata, strict=True)):
        assert isinstance(source := picture.source, Path)
        (folder := root / images.classes[label]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number:04d}{source.suffix}").symlink_to(source.resolve())
    return root


def python(package: Path, *arguments: object) -> str:
    """With the `bayes_transfer` that lies in the folder `package`, compiled as if installed."""
    settings = os.environ | {"PYTHONPATH": str(package), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.check_output(command, env=settings, text=True, stderr=subprocess.DEVNULL)


def fitted(package: Path, folder: Path, **arguments: Any) -> dict[str, Any]:
    """Scores and times, from `folder`'s train/, new/ and test/. It saves model/ there."""
    script = Path(__file__).with_name("one_fit.py")
    said = python(package, script, folder, json.dumps(arguments))
    return dict(json.loads(said.splitlines()[-1]))  # the fit's own account comes first
