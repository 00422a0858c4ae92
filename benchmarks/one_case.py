"""Fits, scores and times the default on one data set, through the public names alone."""

import json
import sys
import time
from typing import Any

import bayes_transfer as bt


def main(data: str, arguments: dict[str, Any]) -> dict[str, Any]:
    fit: Any = bt.fit  # the imports are not timed
    start = time.perf_counter()
    model = fit(data, device="cpu", **arguments)
    fitted = time.perf_counter()
    scores = {k: v for k, v in model.evaluate(data).items() if isinstance(v, int | float)}
    times = {"fit_seconds": fitted - start, "evaluate_seconds": time.perf_counter() - fitted}
    return {"scores": scores, "chosen": model.record["chosen"]} | times


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], json.loads(sys.argv[2]))))
