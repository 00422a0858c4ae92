"""DistilBERT from SST-2 to `banking`, and the sentiment that it keeps on `reviews`.

The prior is learned on the Amazon sentences, without their labels, and the Yelp ones score it.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import bayes_transfer as bt
from bayes_transfer.networks import hardware
from bayes_transfer.uncertainty import scores
from bayes_transfer.utils.checks import library
from bayes_transfer.utils.files import cache_root, data_root
from bayes_transfer.utils.random import seeded
from benchmarks.retention import records
from benchmarks.retention.methods import Flat

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EPOCHS = 5
# What is trained, and the weight of the estimated KL on the source beside the mean loss.
RUNS = [("head", 0), ("whole", 0), ("whole", 1), ("whole", 100), ("lora", 0), ("lora", 100)]


@cache
def _pretrained() -> tuple[Any, Any]:
    transformers = library("transformers", "transformers", "The text benchmark")
    net = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    return net.eval(), transformers.AutoTokenizer.from_pretrained(MODEL)


def _loader(file: str) -> DataLoader[Any]:
    table = pd.read_csv(data_root() / "domains" / file)
    rows = list(zip(table.text, pd.factorize(table.label, sort=True)[0], strict=True))

    def collate(batch: list[Any]) -> dict[str, Tensor]:
        texts, labels = zip(*batch, strict=True)
        tokens = _pretrained()[1](
            list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt"
        )
        return {k: tokens[k] for k in ("input_ids", "attention_mask")} | {
            "labels": torch.tensor(labels)
        }

    return DataLoader(rows, 32, collate_fn=collate)  # type: ignore[arg-type]


@torch.no_grad()
def _log_probs(net: Any, file: str) -> tuple[Tensor, Tensor]:
    machine, parts = hardware.choose(), []
    for batch in _loader(file):
        labels = batch.pop("labels")
        with machine.autocast():
            logits = (
                net.to(machine.device)
                .eval()(**{k: v.to(machine.device) for k, v in batch.items()})
                .logits
            )
        parts.append((logits.float().log_softmax(1).cpu(), labels))
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


@cache
def _sentiment_before() -> Tensor:
    return _log_probs(_pretrained()[0], "reviews/yelp.csv")[0]


def _scores(net: Any) -> records.Row:
    logs, labels = _log_probs(net, "banking/test.csv")
    found = scores(logs.exp().numpy(), labels.numpy())
    (old := copy.deepcopy(net)).classifier = _pretrained()[0].classifier
    logs, labels = _log_probs(old, "reviews/yelp.csv")
    kl = F.kl_div(logs, _sentiment_before(), reduction="batchmean", log_target=True)
    kept = {
        "source_error": float((logs.argmax(1) != labels).float().mean()),
        "source_kl": float(kl),
    }
    return {"error": found["error"], "nll": found["nll"]} | kept


def _with_lora(net: Any, seed: int) -> Any:
    """Rank 8 on every linear layer of the encoder. The adapters go into `net` itself."""
    peft = library("peft", "peft", "LoRA")
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=r".*\.(\w_lin|out_lin|lin\d)")
    with seeded(seed, "LoRA"):
        return peft.get_peft_model(net, config)


def _trained(kind: str, weight: float, seed: int) -> Any:
    """The prior is over what is trained: every weight, or the adapters alone."""
    net, train = copy.deepcopy(_pretrained()[0]), _loader("banking/train.csv")
    if kind == "lora":
        _with_lora(net, seed)
    trained = {k: w for k, w in net.named_parameters() if w.requires_grad}
    prior: Any = Flat({k: w for k, w in trained.items() if not k.startswith("classifier")})
    scale = 1.0
    if weight:
        file = cache_root() / "retention" / "distilbert.safetensors" if kind == "whole" else None
        prior = bt.learn_prior(net, _loader("reviews/amazon.csv"), out=file)
        scale = prior.info["examples"] / (weight * len(train.dataset))  # type: ignore[arg-type]
    net.classifier = nn.Linear(net.config.dim, 77)
    # A run starts from a linear probe, so two steps at next to no rate leave just that.
    length = {"epochs": 2 / len(train), "lr": 1e-12} if kind == "head" else {"epochs": EPOCHS}
    options: dict[str, Any] = {"seed": seed, "mixed_precision": True, **length}
    return bt.transfer(net, train, prior, scale=scale, **options).module


def _scored(kind: str, weight: float, seed: int) -> Iterator[records.Row]:
    yield _scores(_trained(kind, weight, seed))


def run(out: Path, seeds: Sequence[int], runs: Sequence[tuple[str, float]] = RUNS) -> None:
    for seed, (kind, weight) in product(seeds, runs):
        named = {"trained": kind, "weight": weight, "seed": seed}
        records.once(out / "text.jsonl", named, partial(_scored, kind, weight, seed))
