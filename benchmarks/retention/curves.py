"""Each method over its range of strength: the target's error against the source's loss."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from bayes_transfer.networks import hardware
from benchmarks.retention import records
from benchmarks.retention.images import EPOCHS, NETWORKS, Target, source_scores, target_scores
from benchmarks.retention.methods import METHODS, Case

TARGETS = ("blood", "beans", "trash")
# Plain fine-tuning and the frozen backbone are the ends of every curve, so these lie between.
# LoRA on the ResNet diverges at a rate of 0.02.
_SHARED: dict[str, Sequence[float]] = {"plain": (1, 0.3), "early": (10, 30), "lwf": (0.2, 2)}
STRENGTHS: dict[str, dict[str, Sequence[float]]] = {
    "resnet": {
        "kfac": (0.1, 1, 10, 100),
        "laplace": (30, 1000),
        "lora": (2e-3, 6e-3),
        "l2sp": (0.1, 2),
        "swag": (0.1, 2),
        **_SHARED,
    },
    "vit": {
        "kfac": (10, 100, 1000),
        "laplace": (1000, 10000),
        "lora": (3e-4, 1.5e-3),
        "l2sp": (0.5, 10),
        "swag": (0.5, 10),
        **_SHARED,
    },
}
LONGER = 3  # times the epochs, in the check of convergence
# The Kronecker prior's strength nearest the geometric mean of those that validation images chose.
TYPICAL = {"resnet": 10, "vit": 100}


def _scored(
    network: str, target: str, seed: int, method: str, strength: float, epochs: int = EPOCHS
) -> Iterator[records.Row]:
    spec = NETWORKS[network]
    case = Case(spec, Target.named(target, spec.size, seed), seed, epochs)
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


def run_longer(out: Path, networks: Sequence[str], targets: Sequence[str]) -> None:
    """Plain fine-tuning and the prior for several times as long, with the first seed."""
    for network, target in product(networks, targets):
        named, scored = {"network": network, "target": target}, partial(_scored, network, target, 0)
        records.once(out / "longer.jsonl", named, partial(scored, "longer", LONGER))
        under_prior = partial(scored, "kfac", TYPICAL[network], LONGER * EPOCHS)
        records.once(out / "longer.jsonl", named | {"trained": "kfac"}, under_prior)
