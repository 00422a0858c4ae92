"""`make bench-groups`: the default's estimates and sets, on grouped and on independent images.

The control names each image as a group of its own, which leaves the folds random. It is run
only where clusters were found, since it is otherwise the same fit.
"""

import json
import sys
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bayes_transfer as bt
from bayes_transfer import uncertainty
from bayes_transfer.data.dataset import ImageDataset
from bayes_transfer.data.named import open_images
from bayes_transfer.utils.files import data_root
from benchmarks.domains import evenly, record_once

SETS = ("tracks", "objects", "signs", "beans", "blood", "textures", "cifar10")
BACKBONES: dict[str, dict[str, Any]] = {
    "resnet18": {"backbone": "resnet18.a1_in1k", "image_size": 64},
    "chosen": {},
}
RECORDS = Path(__file__).resolve().parents[1] / "outputs" / "kept" / "groups"


def _images(name: str) -> tuple[ImageDataset, ImageDataset]:
    """The training images, and those of other objects."""
    if name == "cifar10":
        return evenly(open_images(name, "train"), 500), evenly(open_images(name, "test"), 1000)
    root = data_root() / "domains" / name
    new = root / ("new" if (root / "new").exists() else "test")
    return open_images(root / "train", "train"), open_images(new, "test")


def _measured(name: str, backbone: str, control: bool) -> dict[str, Any]:
    train, test = _images(name)
    groups = np.arange(len(train)) if control else None
    model = bt.fit(train, groups=groups, **BACKBONES[backbone])
    found, labels = model.predict(test), test.with_classes(model.classes).strata
    sets, scores = found.sets(0.9), uncertainty.scores(found.probs, labels)
    covered = [model.classes[label] in each for label, each in zip(labels, sets, strict=True)]
    return {
        "chosen": model.record["chosen"],
        "images": len(train),
        "test_images": len(test),
        "error": scores["error"],
        "nll": scores["nll"],
        "coverage": float(np.mean(covered)),
        "set_size": float(np.mean([len(each) for each in sets])),
        "empty_sets": sum(not each for each in sets),
        "unfamiliar": float(found.unfamiliar.mean()),
    }


def run(name: str, backbone: str) -> dict[str, Any]:
    """The default's record, and the control's."""
    found = {"default": _measured(name, backbone, control=False)}
    if "clusters" in found["default"]["chosen"]:
        found["random"] = _measured(name, backbone, control=True)
    return found


def table(folder: Path, backbone: str) -> pd.DataFrame:
    rows = []
    for name, folds in product(SETS, ("default", "random")):
        if not (record := json.loads((folder / f"{name}-{backbone}.json").read_text()).get(folds)):
            continue
        estimates = record["chosen"]["estimates"]
        similar = estimates.get("similar_images", estimates["model"])
        rows.append(
            {
                "set": name,
                "folds": folds,
                "clusters": record["chosen"].get("clusters", {}).get("count", 0),
                "estimate, similar images": f"{similar['error']:.1%}",
                "estimate, new objects": f"{estimates['model']['error']:.1%}",
                "test error": f"{record['error']:.1%}",
                "NLL": f"{record['nll']:.3f}",
                "90% sets cover": f"{record['coverage']:.1%}",
                "classes a set": f"{record['set_size']:.2f}",
            }
        )
    return pd.DataFrame(rows)


def main(only: Sequence[str]) -> None:
    """Run those cases whose names hold all of `only`."""
    for backbone, name in product(BACKBONES, SETS):
        case = f"{name}-{backbone}"
        if all(word in case for word in only):
            record_once(RECORDS / f"{case}.json", partial(run, name, backbone))


if __name__ == "__main__":
    main(sys.argv[1:])
