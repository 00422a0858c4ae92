"""How the time and memory of reading grow with the number of files, for each kind of reader."""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from bayes_transfer.methods.reading import DataOptions
from bayes_transfer.models.state import TASKS

USUAL, SIDE = 300, 128
CORNERS = [20, 20, 100, 20, 100, 100, 20, 100]


def _encoded(pixels: np.ndarray, kind: str) -> bytes:
    Image.fromarray(pixels).save(buffer := BytesIO(), kind)
    return buffer.getvalue()


PHOTO = _encoded(np.random.default_rng(0).integers(0, 255, (SIDE, SIDE, 3), np.uint8), "JPEG")
DEEP = _encoded(np.random.default_rng(0).integers(0, 4095, (SIDE, SIDE), np.uint16), "TIFF")
MASK = _encoded(np.tri(SIDE, dtype=np.uint8), "PNG")
Files = dict[str, bytes | str]


def _images(count: int) -> Files:
    return {f"images/{i}.jpg": PHOTO for i in range(count)}


def _table(count: int) -> Files:
    """Every file has the same name, and the paths are another machine's."""
    rows = (f"C:/old/case{i}/scan.jpg,{'ab'[i % 2]}" for i in range(count))
    return {f"case{i}/scan.jpg": PHOTO for i in range(count)} | {
        "labels.csv": "\n".join(["file,label", *rows])
    }


def _coco(count: int) -> Files:
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in range(count)]
    shapes = [{"image_id": i, "segmentation": [CORNERS]} for i in range(count)]
    return _images(count) | {"coco.json": json.dumps({"images": images, "annotations": shapes})}


def _labelme(count: int) -> Files:
    shape = {"label": "leaf", "points": np.reshape(CORNERS, (4, 2)).tolist()}
    content = json.dumps({"shapes": [shape], "imageData": "A" * len(PHOTO)})
    return _images(count) | {f"images/{i}.json": content for i in range(count)}


def _cvat(count: int) -> Files:
    shape = '<box label="leaf" xtl="20" ytl="20" xbr="100" ybr="100"/>'
    images = "".join(f'<image name="{i}.jpg">{shape}</image>' for i in range(count))
    return _images(count) | {"annotations.xml": f"<annotations>{images}</annotations>"}


def _yolo(count: int) -> Files:
    line = " ".join(map(str, [0, *np.divide(CORNERS, SIDE)]))
    return (
        _images(count)
        | {f"labels/{i}.txt": line for i in range(count)}
        | {"data.yaml": "train: images\nnames: [leaf]"}
    )


READERS: dict[str, tuple[str, Callable[[int], Files]]] = {
    "class folders": (
        "classification",
        lambda n: {f"{'ab'[i % 2]}/{i}.jpg": PHOTO for i in range(n)},
    ),
    "12-bit TIFF": ("classification", lambda n: {f"{'ab'[i % 2]}/{i}.tif": DEEP for i in range(n)}),
    "a table": ("classification", _table),
    "mask images": (
        "segmentation",
        lambda n: _images(n) | {f"masks/{i}.png": MASK for i in range(n)},
    ),
    "COCO": ("segmentation", _coco),
    "LabelMe": ("segmentation", _labelme),
    "CVAT": ("segmentation", _cvat),
    "YOLO": ("segmentation", _yolo),
}


def _cost(task: str, files: Files) -> tuple[float, int]:
    """The seconds that `fit` takes to read and check the files, and its peak of memory in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        start = time.perf_counter()
        DataOptions().read(TASKS[task], Path(folder), 0)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        DataOptions().read(TASKS[task], Path(folder), 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return seconds, peak


def tenfold() -> dict[str, float]:
    """For each reader, the ratio of the times, and the memory that each further file takes."""
    figures = {}
    for name, (task, files) in READERS.items():
        _, (short, low), (long, high) = (_cost(task, files(n)) for n in (20, USUAL, 10 * USUAL))
        figures[f"{name}: times as long"] = long / short
        figures[f"{name}: kB a file"] = (high - low) / (9 * USUAL) / 1000
    return figures
