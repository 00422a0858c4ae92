"""Fits, scores and times one model. It uses only what every release has."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import bayes_transfer as bt


def scores(probs: Any, truth: list[int]) -> dict[str, float]:
    nll = -np.log(probs[np.arange(len(truth)), truth].clip(1e-12)).mean()
    return {"error": float(np.mean(probs.argmax(1) != truth)), "nll": float(nll)}


def main(folder: Path, arguments: dict[str, Any]) -> dict[str, Any]:
    fit: Any = bt.fit  # the imports are not timed
    start, busy = time.perf_counter(), time.process_time()
    model = fit(folder / "train", **arguments)
    times = {"fit_seconds": time.perf_counter() - start, "seconds": time.process_time() - busy}
    start, files = time.perf_counter(), sorted(folder.glob("test/*/*"))
    probs = model.predict(files).probs
    times["seconds_a_prediction"] = (time.perf_counter() - start) / len(files)
    model.save(folder / "model")
    start = time.perf_counter()
    model.update(folder / "new")
    times["update_seconds"] = time.perf_counter() - start
    truth = [model.classes.index(file.parent.name) for file in files]
    return scores(probs, truth) | times | {"chosen": model.record["chosen"]}


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), json.loads(sys.argv[2]))))
