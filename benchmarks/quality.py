"""`make bench-quality`: the default against an expert's fine-tuning, on one backbone and size.

Each run leaves a record in outputs/quality, and is not run again while that is there. Several
processes can share the work. Times are processor seconds, so that sharing leaves them be.
"""

import json
import logging
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import bayes_transfer as bt
from bayes_transfer.utils.checks import one_of
from bayes_transfer.utils.process import keep_freed_memory
from benchmarks import opponents
from benchmarks.domains import record_once, sample
from benchmarks.opponents import BACKBONE, SIZE, Opponents
from benchmarks.scoring import tested

FOLDER, SETS, SEEDS = Path("outputs/quality"), ("beans", "blood", "trash"), (0, 1, 2)
FEW, MANY = 10, 80  # images a class
OPPONENTS = ("probe", "fine_tuning", "fastai")
PINNED: dict[str, Any] = {"backbone": BACKBONE, "image_size": SIZE}


class Run(NamedTuple):
    name: str
    each: int
    seed: int
    method: str

    def path(self, folder: Path = FOLDER) -> Path:
        return folder / ("-".join(map(str, self)) + ".json")


def runs() -> Iterator[Run]:
    """The frozen backbone, which shows what fine-tuning adds, has the first seed only."""
    plan = [
        (SEEDS, (MANY, FEW), SETS, (*OPPONENTS, "default")),
        (SEEDS[:1], (MANY,), SETS, ("frozen",)),
    ]
    for seeds, counts, names, methods in plan:
        for seed, each, name, method in product(seeds, counts, names, methods):
            yield Run(name, each, seed, method)


def _opponent(run: Run) -> dict[str, Any]:
    """The rate and then the length are searched with the first seed. The others take the best."""
    images = sample(run.name, run.each, run.seed)

    def attempt(rate: float, length: int = 1) -> dict[str, Any]:
        return Opponents(images, run.seed, length).run(run.method, rate)

    if run.method == "probe":
        return attempt(0)
    if run == (first := run._replace(seed=SEEDS[0])):
        short, *rates = opponents.search(opponents.FIRST_RATES[run.method], attempt)
        lengths = [short, *(attempt(short["rate"], each) for each in opponents.LENGTHS[1:])]
        return opponents.longest_of_the_best(lengths) | {"other_rates": rates, "lengths": lengths}
    while not first.path().exists():  # another process is at it
        time.sleep(5)
    chosen = json.loads(first.path().read_text())
    return attempt(chosen["rate"], chosen["length"])


def _default(run: Run) -> dict[str, Any]:
    """The opponent's step is timed beside it, since their records may be from other machines."""
    images = sample(run.name, run.each, run.seed)
    method, start = "head" if run.method == "frozen" else None, time.process_time()
    model = bt.fit(images.train, method=method, seed=run.seed, **PINNED)
    found = tested(model, images.test, time.process_time() - start)
    if run.method == "default":
        found["opponent_step_seconds"] = Opponents(images, run.seed).step_seconds()
    return found


def main(only: list[str]) -> None:
    """`only` names the methods to run, if not all."""
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    keep_freed_memory()
    for method in only:
        one_of("method", method, dict.fromkeys(run.method for run in runs()))
    for run in runs():
        if not only or run.method in only:
            how = _opponent if run.method in OPPONENTS else _default
            record_once(run.path(), partial(how, run))
    print(f"The records are in {FOLDER}. For their tables: python -m benchmarks.quality_tables")


if __name__ == "__main__":
    main(sys.argv[1:])
