"""Each method over its range of strength: the target's error against the source's loss."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from bayes_transfer.networks import hardware
from benchmarks.retention import records
from benchmarks.retention.images import NETWORKS, Target, source_scores, target_scores
from benchmarks.retention.methods import METHODS, Case

TARGETS = ("blood", "beans", "trash")
_SHARED = {
    "kfac": (0.1, 1, 10),
    "plain": (1, 0.2, 3),
    "early": (15, 45),
    "laplace": (10, 100, 1000),
    "lwf": (0.1, 1),
}
STRENGTHS: dict[str, dict[str, Sequence[float]]] = {
    "resnet": _SHARED | {"l2sp": (0.03, 0.3, 3), "swag": (0.03, 0.3, 3), "lora": (1e-3, 5e-3)},
    "vit": _SHARED | {"l2sp": (0.1, 1, 10), "swag": (0.1, 1, 10), "lora": (2e-4, 1e-3)},
}


def _scored(
    network: str, target: str, seed: int, method: str, strength: float
) -> Iterator[records.Row]:
    spec = NETWORKS[network]
    case = Case(spec, Target.named(target, spec.size, seed), seed)
    for name, value, net in METHODS[method](case, strength):
        scores = target_scores(net, case.target) | source_scores(net, spec)
        if name != "kfac":  # only its scale is chosen on the validation images
            del scores["val_nll"]
        yield {"method": name, "strength": value, **scores, "device": hardware.choose().describe()}


def run(
    out: Path,
    networks: Sequence[str],
    targets: Sequence[str],
    seeds: Sequence[int],
    methods: Sequence[str] = (),
) -> None:
    for seed, network, target in product(seeds, networks, targets):
        for method in methods or STRENGTHS[network]:
            for strength in STRENGTHS[network][method]:
                settings = network, target, seed, method, strength
                named = dict(
                    zip(("network", "target", "seed", "trained", "at"), settings, strict=True)
                )
                records.once(out / "curves.jsonl", named, partial(_scored, *settings))
