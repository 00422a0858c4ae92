"""The source and target images, the two networks, and how a trained network is scored."""

import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from bayes_transfer.networks import hardware
from bayes_transfer.uncertainty import scores
from bayes_transfer.utils.files import data_root
from bayes_transfer.utils.splits import subset

BATCH, HELD_OUT_SOURCE = 32, 350
# A target has this many training images and at most this many to validate on.
TRAINING, VALIDATION = 240, 120
TARGET_BATCH, EPOCHS = 16, 8


@dataclass(frozen=True)
class Network:
    """A pretrained ImageNet classifier, the size that it is run at, and Adam's rate for it."""

    name: str
    size: int
    lr: float


NETWORKS = {
    "resnet": Network("resnet18.a1_in1k", 128, 1e-3),
    "vit": Network("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 128, 1e-4),
}


class Classifier(nn.Module):
    """A body from pixels in [0, 255] to features, and a linear head."""

    def __init__(self, body: Any, head: nn.Module) -> None:
        super().__init__()
        self.body, self.head = body, head

    def features(self, pixels: Tensor) -> Tensor:
        mean, std = (
            pixels.new_tensor(self.body.pretrained_cfg[k], dtype=torch.float32)
            for k in ("mean", "std")
        )
        inputs = (pixels.movedim(1, -1) / 255 - mean) / std
        with hardware.choose(pixels.device).autocast():
            features: Tensor = self.body(inputs.contiguous().movedim(-1, 1))
        return features.float()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(pixels))  # type: ignore[no-any-return]

    def for_classes(self, classes: int) -> "Classifier":
        """A copy with a new head."""
        return Classifier(copy.deepcopy(self.body), nn.Linear(self.body.num_features, classes))


@cache
def pretrained(network: Network) -> Classifier:
    sized = {"img_size": network.size} if "vit" in network.name else {}
    body = timm.create_model(network.name, pretrained=True, **sized)
    head = body.get_classifier()
    body.reset_classifier(0)
    for layer in body.modules():
        if hasattr(layer, "fused_attn") and not torch.cuda.is_available():
            layer.fused_attn = False  # the fused kernel's gradient is slow on a CPU
    return Classifier(body.to(memory_format=torch.channels_last), head).eval()


class Images(Dataset[tuple[Tensor, int]]):
    """Decoded images, cropped at random and mirrored for training, or else at their centre."""

    def __init__(self, pixels: Tensor, labels: Tensor, size: int, train: bool) -> None:
        self.pixels, self.labels = pixels, labels
        moves = [v2.RandomCrop(size), v2.RandomHorizontalFlip()]
        self.crop = v2.Compose(moves) if train else v2.CenterCrop(size)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.crop(self.pixels[index]), int(self.labels[index])


@cache
def decoded(folder: Path, size: int) -> tuple[Tensor, Tensor]:
    margin = size * 9 // 8
    steps = [
        v2.Resize(margin, v2.InterpolationMode.BICUBIC),
        v2.CenterCrop(margin),
        v2.PILToTensor(),
    ]
    images = ImageFolder(folder, v2.Compose(steps))
    return torch.stack([pixels for pixels, _ in images]), torch.tensor(images.targets)


def loader(
    folder: Path, size: int, rows: Any = None, train: bool = False, batch: int = BATCH
) -> DataLoader[Any]:
    images = Images(*decoded(folder, size), size, train)
    return DataLoader(images if rows is None else Subset(images, rows.tolist()), batch)


def source_loaders(size: int) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """The ImageNet images that priors are learned on, and the others, which score the source."""
    folder = data_root() / "imagenet" / "train"
    order = np.random.default_rng(0).permutation(len(decoded(folder, size)[1]))
    return loader(folder, size, order[HELD_OUT_SOURCE:], True), loader(
        folder, size, order[:HELD_OUT_SOURCE]
    )


@dataclass(frozen=True)
class Target:
    """A new task. The seed decides which images of its training folder train and validate."""

    train: DataLoader[Any]
    val: DataLoader[Any]
    test: DataLoader[Any]
    classes: int

    @classmethod
    def named(cls, name: str, size: int, seed: int) -> "Target":
        folder = data_root() / "domains" / name
        labels = decoded(folder / "train", size)[1].numpy()
        train = subset(labels, TRAINING, seed)
        val = np.setdiff1d(subset(labels, min(TRAINING + VALIDATION, len(labels)), seed), train)
        return cls(
            loader(folder / "train", size, train, True, TARGET_BATCH),
            loader(folder / "train", size, val),
            loader(folder / "test", size),
            int(labels.max()) + 1,
        )


@torch.no_grad()
def features_of(net: Classifier, batches: DataLoader[Any]) -> tuple[Tensor, Tensor]:
    device = next(net.eval().parameters()).device
    parts = [(net.features(pixels.to(device)).cpu(), labels) for pixels, labels in batches]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


@torch.no_grad()
def logits_of(net: Classifier, head: nn.Module, batches: DataLoader[Any]) -> tuple[Tensor, Tensor]:
    features, labels = features_of(net, batches)
    return copy.deepcopy(head).cpu()(features), labels


@cache
def _source_before(network: Network) -> Tensor:
    net = pretrained(network)
    return logits_of(net, net.head, source_loaders(network.size)[1])[0].log_softmax(1)


def source_scores(net: Classifier, network: Network) -> dict[str, float]:
    """How the source's own head does on the new body, and the KL from its first predictions."""
    logits, labels = logits_of(net, pretrained(network).head, source_loaders(network.size)[1])
    kl = F.kl_div(
        logits.log_softmax(1), _source_before(network), reduction="batchmean", log_target=True
    )
    top = logits.topk(5).indices == labels[:, None]
    found = {"kl": kl, "top1": top[:, 0].float().mean(), "top5": top.any(1).float().mean()}
    return {f"source_{name}": float(value) for name, value in found.items()}


def target_scores(net: Classifier, target: Target) -> dict[str, Any]:
    """The error and NLL on the test images, and each validation image's NLL and error."""
    logits, labels = logits_of(net, net.head, target.test)
    test = scores(logits.softmax(1).numpy(), labels.numpy())
    logits, labels = logits_of(net, net.head, target.val)
    each = F.cross_entropy(logits, labels, reduction="none").tolist()
    val_error = float((logits.argmax(1) != labels).float().mean())
    return {
        "error": test["error"],
        "nll": test["nll"],
        "val_error": val_error,
        "val_nll": [round(x, 3) for x in each],
    }
