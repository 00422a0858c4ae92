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

FOLDER, SEEDS = Path("outputs/quality"), (0, 1, 2)
SETS = ("beans", "blood", "trash", "textures", "ultrasound")
FEW, MANY = 10, 80  # images a class
OPPONENTS = ("probe", "fine_tuning")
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
        (SEEDS, (MANY, FEW), SETS, (*OPPONENTS, "default", "equal_time")),
        (SEEDS[:1], (MANY,), SETS, ("frozen",)),
    ]
    for seeds, counts, names, methods in plan:
        for seed, each, name, method in product(seeds, counts, names, methods):
            yield Run(name, each, seed, method)


def _earlier(run: Run) -> Any:
    """The record of an opponent's run that another depends on. It is made if nobody has begun."""
    record_once(run.path(), partial(_opponent, run))
    while not run.path().exists():  # another process is making it
        time.sleep(5)
    return json.loads(run.path().read_text())


def _opponent(run: Run) -> dict[str, Any]:
    """The rate and then the length are searched with the first seed. The others take the best."""
    images = sample(run.name, run.each, run.seed)

    def attempt(rate: float, length: int = 1) -> dict[str, Any]:
        return Opponents(images, run.seed, length).run(run.method, rate)

    if run.method == "probe":
        return attempt(0)
    if run == (first := run._replace(seed=SEEDS[0])):
        short, *rates = opponents.search(opponents.FIRST_RATE, attempt)
        lengths = [short, *(attempt(short["rate"], each) for each in opponents.LENGTHS[1:])]
        return opponents.longest_of_the_best(lengths) | {"other_rates": rates, "lengths": lengths}
    chosen = _earlier(first)
    return attempt(chosen["rate"], chosen["length"])


def _default(run: Run) -> dict[str, Any]:
    """The opponent's step is timed beside it, since their records may be from other machines."""
    images, options, found = sample(run.name, run.each, run.seed), dict(PINNED), {}
    if run.method == "frozen":
        options["method"] = "head"
    else:
        found["opponent_step_seconds"] = Opponents(images, run.seed).step_seconds()
    if run.method == "equal_time":
        steps = _earlier(run._replace(method="fine_tuning"))["steps"]
        found["time_budget"] = options["time_budget"] = steps * found["opponent_step_seconds"]
    start, model = time.process_time(), bt.fit(images.train, seed=run.seed, **options)
    return found | tested(model, images.test, time.process_time() - start)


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
