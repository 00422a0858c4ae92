"""Checks of everything that runs on a device. Each raises if it fails, and needs no network."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import bayes_transfer as bt
from bayes_transfer.data.loader import Batches
from bayes_transfer.methods import pixel_layer
from bayes_transfer.rescale import Diverged
from benchmarks.common import flatten, synthetic_prior

FIT: dict[str, Any] = {"image_size": 32, "steps": 8, "batch_size": 4}
LEARN: dict[str, Any] = {"image_size": 32, "batch_size": 4, "burn_in": 0, "cycles": 2}
LEARN |= {"cycle_steps": 3, "head_steps": 2, "fisher_batches": 6}


def fused_against_plain(device: str) -> float:
    """The largest difference after five MAP steps, as a share of the largest move."""
    ends = []
    for fused in (True, False):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(30, 70, 3), nn.Linear(999, 5))
        prior, weights = synthetic_prior(net, 3), dict(net.to(device).named_parameters())
        optimizer = bt.SGHMC(weights.items(), prior, num_data=50, temperature=0, fused=fused)
        for _ in range(5):
            for weight in weights.values():
                weight.grad = torch.randn(weight.shape).to(device)
            optimizer.step()
        ends.append(flatten(weights).detach().cpu() - flatten(prior.mean))
    gap = float((ends[0] - ends[1]).abs().max() / ends[1].abs().max())
    assert gap < 1e-3, gap
    return gap


def conjugate_posterior(device: str, steps: int = 8000) -> float:
    """The largest error in the whitened covariance of SGHMC's draws, with a stiff prior."""
    torch.manual_seed(0)
    variance, peak, count = 10 ** torch.linspace(-8, 0, 12), torch.randn(12), 50
    factor = torch.randn(2, 12) * variance.sqrt()
    covariance = (variance.diag() + factor.T @ factor).double()
    exact = (covariance.inverse() + count * torch.eye(12)).inverse()
    weight, draws = nn.Parameter(torch.zeros(12, device=device)), []
    prior, target = bt.GaussianPrior(None, {"w": variance}, {"w": factor}), peak.to(device)
    optimizer = bt.SGHMC([("w", weight)], prior, lr=0.05, num_data=count, seed=0)
    for _ in range(steps):
        weight.grad = weight.detach() - target
        optimizer.step()
        draws.append(weight.detach().clone())
    offsets = torch.stack(draws[300:]).cpu() - exact @ (count * peak.double())
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(exact), offsets.T, upper=False)
    gap = float((white @ white.T / white.shape[1] - torch.eye(12)).abs().max())
    assert gap < 0.2, gap
    return gap


def _resumed(run: Callable[..., Tensor]) -> float:
    """The largest difference between a run and one that was stopped and made to go on."""
    real = Batches.__getitem__

    def stopping(self: Batches, step: int) -> Any:
        if step == 4:
            raise InterruptedError
        return real(self, step)

    with tempfile.TemporaryDirectory() as name:
        with patch.object(Batches, "__getitem__", stopping), suppress(InterruptedError):
            run(out=Path(name) / "out", checkpoint_every=0)
        assert list(Path(name).rglob("state.pt")), "it left no checkpoint"
        again, whole = run(out=Path(name) / "out"), run()
    gap = float((again - whole).abs().max() / whole.abs().max())
    assert gap < 0.05, gap  # a GPU's sums do not repeat exactly
    return gap


def _network(name: str) -> Any:
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=3)


def _images() -> tuple[Any, Any]:
    """Of several sizes, and tinted by their class."""
    rng, labels = np.random.default_rng(0), np.arange(24) % 3
    noise = [rng.integers(0, 180, (24 + 2 * i, 40, 3)) for i in range(24)]
    return [np.uint8(x + 70 * np.eye(3)[y]) for x, y in zip(noise, labels, strict=True)], labels


def _prior(device: str, **options: Any) -> Tensor:
    prior = bt.learn_prior(_network("test_resnet"), _images(), device=device, **LEARN, **options)
    assert isinstance(prior, bt.GaussianPrior)
    return flatten(prior.variance).cpu().sqrt()


def _classes(device: str, learned: bool, **options: Any) -> Tensor:
    net = _network("test_resnet")
    net.reset_classifier(0)
    prior = synthetic_prior(net, 2) if learned else None
    model = bt.fit(_images(), backbone=net, prior=prior, device=device, **FIT, **options)
    return torch.from_numpy(model.predict(_images()[0]).probs)


def _with_masks(root: Path) -> Path:
    for i, image in enumerate(_images()[0][:4]):
        for folder, pixels in {"images": image, "masks": image[..., 0] // 128}.items():
            (root / folder).mkdir(exist_ok=True, parents=True)
            Image.fromarray(pixels).save(root / folder / f"{i}.png")
    return root


def _masks(device: str, **options: Any) -> Tensor:
    with tempfile.TemporaryDirectory() as name:
        _with_masks(Path(name))
        options |= {"backbone": _network("resnet18"), "device": device, "inference": "map"}
        model = bt.fit(name, task="segmentation", **FIT, **options)
        return torch.from_numpy(model.predict(name).uncertainty[0])


FITS: dict[str, Callable[..., Tensor]] = {
    "SWAG prior": partial(_prior, batchnorm="refresh", distort=True, exact_crops=True),
    "SimCLR prior": partial(_prior, objective="simclr"),
    "Laplace prior": partial(_prior, method="laplace"),
    "default": partial(_classes, learned=False, method="finetune"),
    "SGHMC, marginal likelihood": partial(_classes, learned=True, inference="sghmc", chains=1),
    "SGLD, ELBO": partial(_classes, learned=False, inference="sgld", chains=1, scale="elbo"),
    "segmentation": _masks,
}


def second_week(task: str, device: str) -> float:
    """How far a model that was updated, handed on and reopened lies from the same on the CPU."""
    images, labels = _images()
    targets = {"multilabel": np.eye(3)[labels], "regression": labels / 2}.get(task, labels)

    def on(device: str, folder: Path) -> Tensor:
        data: Any = _with_masks(folder / "data") if task == "segmentation" else (images, targets)
        more = data if task == "segmentation" else ([255 - x for x in images[:6]], targets[:6])
        options: dict[str, Any] = {"task": task, "image_size": 64, "mixed_precision": False}
        options |= {"backbone": _network("test_resnet"), "device": device}
        first = bt.fit(data, **options).update(more)
        bt.fit(data, prior=first, out=folder / "model", **options)
        model: Any = bt.load(folder / "model", device=device)
        bt.suggest([255 - image for image in images[:4]], 2, model=model)
        return torch.tensor(model.predict(images[:4]).to_frame().unfamiliarity)

    with tempfile.TemporaryDirectory() as name, patch.object(pixel_layer, "STEPS", 20):
        gap = float((on(device, Path(name, "a")) / on("cpu", Path(name, "b")) - 1).abs().max())
    assert gap < 0.2, f"the scores differ from the CPU's by {gap:.0%}"
    return gap


def fit_with_a_resume(name: str, device: str) -> float:
    return _resumed(partial(FITS[name], device))


def _two_tasks() -> tuple[nn.Sequential, DataLoader[Any], DataLoader[Any]]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(16, 3))
    old, new = torch.randn(2, 32, 3, 4, 4)
    labelled = TensorDataset(new, new.mean((2, 3)).argmax(1))
    return net, DataLoader(TensorDataset(old), 16), DataLoader(labelled, 16)


def kronecker_transfer(device: str) -> float:
    """How far `transfer`'s predictions under a Kronecker prior lie from the CPU's."""
    net, old, new = _two_tasks()
    prior = bt.learn_prior(net, old, device=device)
    run: Any = partial(bt.transfer, net, new, prior, scale=1.0, epochs=4, mixed_precision=False)
    here, there = (run(device=each).predict(new).probs for each in (device, "cpu"))
    assert (gap := float(abs(here - there).max())) < 0.01, gap
    sampled = run(device=device, inference="sghmc", samples=2)
    assert np.isfinite(sampled.predict(new).probs).all() and sampled.prior().size == prior.size
    return gap


def passing_blow_up(device: str) -> str:
    """A loss that blows up for one step, between two looks at it, must still stop the run."""
    (net, _, new), steps = _two_tasks(), count()

    def spike(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
        now = logits.requires_grad and next(steps) == 12
        return logits + 1e6 * now * torch.arange(logits.shape[1], device=logits.device)

    net.register_forward_hook(spike)
    prior = bt.GaussianPrior.isotropic(net, 1.0)
    try:
        bt.transfer(net, new, prior, scale=1.0, epochs=15, device=device)
    except Diverged as error:
        return str(error)
    raise AssertionError("the run was returned as a result")


def graphed_step(device: str) -> float:
    """Capture a whole training step in a CUDA graph. It must not wait, nor repeat its noise."""
    net, _, loader = _two_tasks()
    prior, (images, labels) = synthetic_prior(net, 2), (x.to(device) for x in next(iter(loader)))
    optimizer = bt.SGHMC(net.to(device).named_parameters(), prior, 1e-3, num_data=32, momentum=0.0)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    states = []
    for _ in range(3):
        graph.replay()
        states.append(flatten(dict(net.named_parameters())).detach())
    likeness = float(torch.corrcoef(torch.stack(states).diff(dim=0))[0, 1])
    assert abs(likeness) < 0.5, f"two replays' moves have a correlation of {likeness}"
    return likeness
