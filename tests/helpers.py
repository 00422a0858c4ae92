import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bayes_transfer as bt
from bayes_transfer.networks import backbones

CLASSES = ["red", "green", "blue"]
SETTINGS = "image_size=32 steps=4 batch_size=4 lr=0.001 weight_decay=0.001 variances=1e-4,1e-3"
SOURCE = "image_size=32 batch_size=4 burn_in=0 cycles=3 cycle_steps=2 fisher_batches=2"
COLOURS = np.array([[0, 0, 0], [200, 0, 0], [0, 200, 0]], np.uint8)
# The sampled fit in stored/formats.tar.xz.
STORED_FIT = {"image_size": 16, "steps": 8, "batch_size": 8, "temperature": 0.01, "scale": "elbo"}
STORED_FIT |= {"mixed_precision": False, "device": "cpu"}
OWN_METHOD = """
from dataclasses import dataclass
import json, pathlib, torch
import bayes_transfer as bt

@dataclass(frozen=True)
class Mine:
    lr: float = 0.0
    grid = {"lr": (1e-3, 1e9)}
    prior = "isotropic"

    def fit(self, problem, prior):
        call = [self.lr, problem.seed, problem.images.names, type(prior).__name__]
        with pathlib.Path(__file__).with_name("calls").open("a") as calls:
            print(json.dumps(call), file=calls)
        net = problem.network()
        problem.train(net, torch.optim.Adam(net.parameters(), self.lr))
        return bt.Posterior([net])

@dataclass(frozen=True)
class Greedy(Mine):
    grid = {"lr": range(1, 30)}
"""


class TinyNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 3, stride=2, bias=False)
        self.bn = nn.BatchNorm2d(8)
        self.drop = nn.Dropout(0.1)
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.drop(self.bn(self.conv(x)).relu().mean((2, 3))))


def colour_images(per_class, seed):
    """Noise that is tinted by its class."""
    labels = np.tile(np.arange(3), per_class)
    images = np.random.default_rng(seed).integers(0, 180, (len(labels), 20, 24, 3), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[..., label] += 50
    return images, np.array(CLASSES)[labels]


def unpacked(name, folder):
    """The folder, with an archive of tests/stored unpacked in it."""
    shutil.unpack_archive(Path(__file__).parent / "stored" / name, folder)
    return folder


def write_folders(root, images, labels):
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / label / f"{i:03d}.png")


def stripes(i):
    """An image of three stripes, at a size of its own, and its mask."""
    mask = np.zeros((40 + 3 * i, 50 - i), np.uint8)
    mask[:, 10 + i : 35], mask[25:] = 1, 2
    return COLOURS[mask], mask


def write_stripes(root, encode=Image.fromarray, count=4):
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for i, (image, mask) in enumerate(map(stripes, range(count))):
        Image.fromarray(image).save(root / "images" / f"{i}.jpg", quality=95)
        encode(mask).save(root / "masks" / f"{i}.png")
    return root


def signed(name):
    """A timm model whose weights are of one size and random signs, so that its file packs well."""
    net, rng = backbones.create(name), np.random.default_rng(0)
    for weight in net.parameters():
        if weight.ndim > 1:
            signs = rng.choice([-1.0, 1.0], weight.shape) / weight[0].numel() ** 0.5
            weight.data.copy_(torch.from_numpy(signs))
    return net


def random_prior(shapes, rank, seed=0, decades=(-2, 0), dtype=torch.float64):
    torch.manual_seed(seed)
    mean = {k: torch.randn(s, dtype=dtype) for k, s in shapes.items()}
    variance = {k: 10 ** torch.empty(s, dtype=dtype).uniform_(*decades) for k, s in shapes.items()}
    factor = {k: torch.randn(rank, *v.shape, dtype=dtype) * v.sqrt() for k, v in variance.items()}
    return bt.GaussianPrior(mean, variance, factor)


def flat(tensors):
    return torch.cat([t.detach().reshape(-1) for t in tensors.values()]).double()


def dense(prior):
    """The covariance as the public contract defines it."""
    rows = [f.flatten(1).double() for f in prior.factor.values()]
    factor = torch.cat(rows, 1) if rows else torch.zeros(0, prior.size, dtype=torch.float64)
    return flat(prior.variance).diag() + factor.T @ factor


def parameters_at(weights):
    return {name: nn.Parameter(w.detach().clone()) for name, w in weights.items()}


def states(model):
    """The weights of each of a model's samples, as bytes."""
    samples = model._state.posterior.samples
    return [b"".join(t.numpy().tobytes() for t in s.state_dict().values()) for s in samples]


def peak_memory(code, *arguments):
    """The most bytes that a fresh process holds while it runs `code`."""
    if not Path("/proc/self/status").exists():
        pytest.skip("measuring peak memory needs Linux")
    code += "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", code, *arguments]
    return 1024 * int(subprocess.check_output(command, text=True).split()[-1])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def thinned(net):
    """With most channels zeroed, so that a stored fixture compresses well."""
    with torch.no_grad():
        for weight in net.parameters():
            for axis in range(min(weight.ndim, 2)):
                weight.transpose(0, axis)[torch.arange(weight.shape[axis]) % 256 >= 6] = 0
    return net


def small_resnet():
    import timm

    net, rng = timm.create_model("test_resnet", num_classes=0), np.random.default_rng(0)
    for weight in net.parameters():  # NumPy's draws are the same with every torch
        weight.data = torch.tensor(
            rng.integers(-3, 5, weight.shape) / (2 if weight.ndim == 1 else 32)
        ).float()
    return thinned(net)


def head_examples(root):
    """What the models of each task in stored/model-3.tar.xz were fitted to."""
    images, labels = colour_images(4, 0)
    return {
        "classification": (images, labels),
        "multilabel": (images, [[name] * (name != "blue") for name in labels]),
        "regression": (images, images[..., 0].mean((1, 2))),
        "segmentation": write_stripes(root / "more_stripes"),
    }
