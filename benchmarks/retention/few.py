"""Whether the prior lowers the target's own error or NLL, with a few images of each class.

`pacs` goes from photos to sketches of the same classes, and the others start from ImageNet.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import bayes_transfer as bt
from bayes_transfer.bayes.updates import usual_scale
from bayes_transfer.uncertainty import scores
from bayes_transfer.utils.files import cache_root, data_root
from benchmarks.retention import records
from benchmarks.retention.images import NETWORKS, TARGET_BATCH, decoded, loader, pretrained
from benchmarks.retention.methods import Flat, body_of, source_prior

CASES = (("blood", 5), ("blood", 10), ("beans", 10), ("pacs", 5))
METHODS = ("plain", "MAP, marglik", "MAP", "SGHMC")
NETWORK, STEPS = NETWORKS["resnet"], 60  # so few images are fitted well before that


def _loaders(name: str, shots: int, seed: int) -> tuple[Any, Any]:
    root = data_root() / "domains" / name
    folder = root / ("sketch" if name == "pacs" else "train")
    labels = decoded(folder, NETWORK.size)[1].numpy()
    order = np.random.default_rng(seed).permutation(len(labels))
    rows = np.concatenate([order[labels[order] == label][:shots] for label in np.unique(labels)])
    others = np.setdiff1d(order, rows)
    test = (
        loader(folder, NETWORK.size, others)
        if name == "pacs"
        else loader(root / "test", NETWORK.size)
    )
    return loader(folder, NETWORK.size, rows, True, TARGET_BATCH), test


def _on_photos() -> tuple[Any, Any]:
    """The network and the prior after learning the photos, under the ImageNet prior."""
    photos = loader(data_root() / "domains" / "pacs" / "photo", NETWORK.size, train=True)
    prior, file = source_prior(NETWORK, "kfac"), cache_root() / "retention" / "photos.safetensors"
    net = pretrained(NETWORK).for_classes(6)
    scale = usual_scale(prior, len(photos.dataset))  # type: ignore[arg-type]
    posterior = bt.transfer(net, photos, prior, scale=scale, out=file)
    return posterior.module, posterior.prior()


def _scored(name: str, shots: int, seed: int, method: str) -> Iterator[records.Row]:
    train, test = _loaders(name, shots, seed)
    net, prior = (
        _on_photos() if name == "pacs" else (pretrained(NETWORK), source_prior(NETWORK, "kfac"))
    )
    net = net.for_classes(len(train.dataset) // shots)
    scale: Any = "marglik" if "marglik" in method else usual_scale(prior, len(train.dataset))
    if method == "plain":
        prior, scale = Flat(body_of(net)), 1.0
    options: dict[str, Any] = {
        "epochs": STEPS / len(train),
        "seed": seed,
        "inference": "sghmc" if method == "SGHMC" else "map",
        "samples": 6,
    }
    posterior = bt.transfer(net, train, prior, scale=scale, **options)
    labels = np.concatenate([labels for _, labels in test])
    found = scores(posterior.predict(test).probs, labels)  # type: ignore[union-attr]
    yield {"error": found["error"], "nll": found["nll"], "scale": posterior.scale}


def run(out: Path, seeds: Sequence[int], cases: Sequence[tuple[str, int]] = CASES) -> None:
    for seed, (name, shots), method in product(seeds, cases, METHODS):
        named = {"target": name, "shots": shots, "seed": seed, "method": method}
        records.once(out / "few.jsonl", named, partial(_scored, name, shots, seed, method))
