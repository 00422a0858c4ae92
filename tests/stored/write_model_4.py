"""Writes model-4.tar.xz: models of format 4, a head's prior, and an export of format 2.

    PYTHONPATH=.:tests python tests/stored/write_model_4.py

It is a record of how they were made. Once that format is released, never run it again.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import scenes
from scenes import fit, independent, objects

images, labels, _ = objects(9, 4, 0)

with tempfile.TemporaryDirectory() as folder:
    root, tags = Path(folder), [scenes.striped(t, i) for i, t in enumerate(scenes.TAGS)]
    fit(independent(12, 5)).prior().save(root / "prior.safetensors")
    models = {
        "clustered": fit((images, labels)).calibrate(independent(12, 1)),
        "grouped": fit(
            independent(24, 0),
            groups=[f"p{i // 2}" for i in range(24)],
            prior=root / "prior.safetensors",
        ),
        "probe": fit(independent(12, 0), method="probe"),
        "tagger": fit((tags, scenes.TAGS), task="multilabel").update((tags[:2], [["green"]] * 2)),
    }
    deep = [np.uint16(29_000 + 3 * each.astype(int)) for each in independent(24, 0)[0]]
    models["deep"] = fit((deep, np.arange(24) % 3))
    models["bounded"] = fit((independent(24, 0)[0], np.arange(24) % 3), task="regression")
    models["deep"].export(root / "deep.onnx")
    for name, model in models.items():
        model.save(root / name)
    models["grouped"].save(root / "shared", features=False)
    tests = dict.fromkeys(models, independent(3, 9)[0]) | {"deep": deep[:3]}
    wanted = {
        name: m.predict(tests[name]).to_frame().select_dtypes("number").to_dict("list")
        for name, m in models.items()
    }
    (root / "wanted.json").write_text(json.dumps(wanted | {"shared": wanted["grouped"]}))
    with tarfile.open(Path(__file__).with_name("model-4.tar.xz"), "w:xz") as archive:
        archive.add(root, ".")
