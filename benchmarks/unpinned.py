"""`make bench-default`: `fit` with nothing pinned, timed in a fresh process on an idle machine.

It needs Linux, for the peak memory, and the weights downloaded already.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import bayes_transfer as bt
from bayes_transfer.basics.checks import one_of
from bayes_transfer.networks.backbones import DEFAULT
from bayes_transfer.storage.files import write_text
from bayes_transfer.training.records import versions
from benchmarks.memory import status
from benchmarks.quality import tested
from benchmarks.tasks import training_and_test

FOLDER, IMAGES, TESTED = Path("outputs/default"), 200, 300
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "pets_in_a_minute": ("pets", {"time_budget": 60}),
    "cifar10_resnet18": ("cifar10", {"backbone": DEFAULT, "image_size": 64}),
}


def run(case: str) -> None:
    name, arguments = CASES[case]
    train, test = training_and_test(name, 0, TESTED, IMAGES)
    start = time.perf_counter()
    model = bt.fit(train, **arguments)
    seconds, peak = time.perf_counter() - start, status("VmHWM")
    record = tested(model, test, seconds) | {"peak_gb": peak / 1e9, "arguments": arguments}
    record["seconds_a_prediction"] = (time.perf_counter() - start - seconds) / len(test)
    record |= {"data": train.describe(), "test_data": test.describe(), "versions": versions()}
    record |= {"device": model.record["device"], "threads": torch.get_num_threads()}
    write_text(FOLDER / f"{case}.json", json.dumps(record, indent=1) + "\n")
    print(case, *(f"{key} {record[key]:.3g}" for key in ("seconds", "peak_gb", "error", "nll")))


if __name__ == "__main__":
    cases = sys.argv[1:] or list(CASES)
    for case in cases:
        one_of("case", case, CASES)
    if len(cases) == 1:
        run(cases[0])
    else:
        for case in cases:
            subprocess.run([sys.executable, "-m", "benchmarks.unpinned", case], check=True)
