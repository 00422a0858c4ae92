"""Device mix-ups, caught without a GPU, and input that needs no worker process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_stripes
from PIL import Image
from torchvision.transforms.v2 import functional as V

from bayes_transfer.data import augment, dataset, loader
from bayes_transfer.data.mask_sets import open_masks
from bayes_transfer.methods.trainer import ImageTrainer
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.tasks.masks import MASKS
from bayes_transfer.training.chains import Chain, Hyperparameters
from bayes_transfer.training.settings import Recipe
from bayes_transfer.utils import distributed

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)])}
CPU = torch.device("cpu")

ON_A_PRETEND_DEVICE = """
from types import SimpleNamespace
import pretend, pytest, torch
from helpers import TinyNet, colour_images
import bayes_transfer as bt
from benchmarks import device_checks

here = torch.ones(3, device="pretend")
for mix_up in (
    lambda: here + torch.ones(3),
    lambda: torch.ones(3).add_(here.sum()),
    lambda: torch.ones(3)[here.long()],
    lambda: TinyNet()(torch.ones(1, 3, 8, 8, device="pretend")),
    lambda: here.numpy(),
):
    with pytest.raises((RuntimeError, TypeError)):
        mix_up()

device_checks.fused_against_plain("pretend")
for name in device_checks.FITS:
    device_checks.fit_with_a_resume(name, "pretend")
for task in ("classification", "segmentation"):
    device_checks.second_week(task, "pretend")

net = TinyNet().to("pretend")
prior, weights = bt.GaussianPrior.isotropic(net, 0.1), dict(net.named_parameters())
assert prior.log_prob(prior.sample()) < prior.log_prob(weights)

def waits(steps):
    pretend.waits.clear()
    options = {"image_size": 16, "steps": steps, "scale": "elbo", "inference": "map"}
    bt.fit(colour_images(4, 0), backbone=TinyNet(), device="pretend", **options)
    return len(pretend.waits)
assert waits(10) == waits(30), "a step waits for the device"

def draws(rank):
    from bayes_transfer.training.scales import Elbo
    torch.manual_seed(rank)  # the loop seeds each rank's dropout differently
    elbo = SimpleNamespace(batches=SimpleNamespace(key=(0,)), step=3)
    return Elbo._normals(elbo, here, 0).cpu()
assert torch.equal(draws(0), draws(1))
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a backend in Python needs torch 2.10")
def test_every_kind_of_fit_runs_and_resumes_on_a_pretend_device():
    subprocess.run([sys.executable, "-c", ON_A_PRETEND_DEVICE], env=ENVIRONMENT, check=True)


UNGUARDED = """
import multiprocessing, sys
from helpers import TinyNet
import bayes_transfer as bt
from bayes_transfer.data import loader

multiprocessing.set_start_method("spawn")
loader.MEMORY = 0  # as for a set that is too large to keep
for multiprocessing.current_process().daemon in (False, True):  # Dask's workers are daemons
    bt.fit(sys.argv[1], backbone=TinyNet(), image_size=16, steps=4, method="sgd_init")
"""


def test_a_large_set_trains_without_a_main_guard_and_in_a_daemon(photos, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, script, photos / "train"]
    subprocess.run(command, env=ENVIRONMENT, check=True, timeout=300)


def test_resizing_on_the_device_is_pillows():
    rng = np.random.default_rng(0)
    images = [rng.integers(64, 192, (*shape, 3), dtype=np.uint8) for shape in ((9, 9), (70, 45))]
    found = augment.resized(list(map(torch.from_numpy, images)), 20).permute(0, 2, 3, 1)
    wanted = [Image.fromarray(image).resize((20, 20), Image.Resampling.BICUBIC) for image in images]
    np.testing.assert_allclose(found, np.stack(wanted), atol=1.5)


def test_an_exact_crop_keeps_the_detail_that_the_canvas_loses(monkeypatch):
    """The crop is the top right quarter of each side, mirrored, of stripes 8 px apart."""
    image = np.zeros((256, 512, 3), np.uint8)
    image[:, np.arange(512) % 16 < 8] = 200
    matrix = [[[-0.25, 0, 0.75], [0, 0.25, -0.75]]]
    monkeypatch.setattr(augment, "random_crops", lambda *_: torch.tensor(matrix))
    draw = loader.Draw(dataset.from_arrays("x", [image], [0]), np.random.default_rng(0))
    tensor = torch.from_numpy(image).permute(2, 0, 1)
    wanted = V.resized_crop(tensor, 0, 384, 64, 128, [56, 56], V.InterpolationMode.BICUBIC).flip(-1)
    exact, canvas = (
        (augment.Crops(1, 56, 0.08, True, exact=each)(draw, CPU).pixels[0] - wanted).abs().mean()
        for each in (True, False)
    )
    assert exact < 6 and canvas > 40


def test_a_segmenter_trains_on_one_image_a_rank(tmp_path, resnet18):
    data, recipe = open_masks(write_stripes(tmp_path), "train"), Recipe(32, 4, 2)
    problem = ImageTrainer(MASKS, data, open_backbone(resnet18), recipe, hardware.choose("cpu"), 0)
    chain = Chain(problem, np.arange(4), Hyperparameters(0.01, 1e-4))
    chain.batches.share = slice(0, None, 2)
    assert all(loss.isfinite() for _, loss in chain.steps())


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu:0", "gloo"), (CPU, "gloo"), ("auto", "nccl"), ("cuda", "nccl")]
)
def test_the_backend_follows_the_device_beside_a_gpu(device, backend, monkeypatch):
    def chosen(name, **_):
        raise LookupError(name)

    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setattr(torch.distributed, "init_process_group", chosen)
    with pytest.raises(LookupError, match=backend):
        distributed.join(device)
