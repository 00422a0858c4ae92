"""`make bench`, or `make bench ONLY="update memory"`. Run it on an otherwise idle machine."""

import json
import logging
import sys
from pathlib import Path

import torch

from bayes_transfer.methods.records import versions
from bayes_transfer.networks.hardware import choose
from bayes_transfer.utils.checks import one_of
from benchmarks import (
    embeddings,
    inputs,
    labelling,
    memory,
    penalty,
    reading,
    scaling,
    update,
    whole_run,
)

BENCHMARKS = {
    "update": update.prior_and_update,
    "host": update.host_time,
    "step": update.whole_step,
    "penalty": penalty.kronecker,
    "inputs": inputs.host_time,
    "run": whole_run.pets,
    "scaling": scaling.tenfold,
    "reading": reading.tenfold,
    "memory": memory.peaks,
    "labelling": labelling.speed,
    "embeddings": embeddings.at_scale,
}


def main(names: list[str]) -> None:
    logging.getLogger("bayes_transfer").setLevel("WARNING")
    for name in names:
        one_of("benchmark", name, BENCHMARKS)
    folder = Path("outputs/bench")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or BENCHMARKS:
        figures = BENCHMARKS[name]()
        print(
            name, *(f"  {key}: {value:.4g}" for key, value in figures.items()), sep="\n", flush=True
        )
        setting = {"device": choose().describe(), "threads": torch.get_num_threads()}
        record = {"figures": figures, **setting, "versions": versions()}
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
