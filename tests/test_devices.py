"""Device mix-ups, caught without a GPU, and input that needs no worker process."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import colour_images, write_stripes
from PIL import Image
from torchvision.transforms.v2 import functional as V

from bayes_transfer.data import augment, loader
from bayes_transfer.data.arrays import from_arrays
from bayes_transfer.data.mask_sets import open_masks
from bayes_transfer.methods.trainer import ImageTrainer
from bayes_transfer.networks import dinov2, hardware
from bayes_transfer.networks.backbones import open_backbone, rebuild
from bayes_transfer.networks.network import Spec
from bayes_transfer.tasks.classes import CLASSES
from bayes_transfer.tasks.masks import MASKS
from bayes_transfer.training.chains import Chain, Hyperparameters
from bayes_transfer.training.settings import Recipe
from bayes_transfer.utils import distributed
from bayes_transfer.utils.random import seeded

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
device_checks.second_week("classification", "pretend")

planned = set()  # the shapes that cuDNN would plan for
def note(layer, inputs):
    if isinstance(layer, torch.nn.Conv2d) and inputs[0].device.type == "pretend":
        planned.add(inputs[0].shape if torch.backends.cudnn.enabled else None)
with torch.nn.modules.module.register_module_forward_pre_hook(note):
    device_checks.second_week("segmentation", "pretend")
assert planned == {None} and torch.backends.cudnn.enabled, planned

net = TinyNet().to("pretend")
prior, weights = bt.GaussianPrior.isotropic(net, 0.1), dict(net.named_parameters())
assert prior.log_prob(prior.sample()) < prior.log_prob(weights)

def waits(steps):
    pretend.waits.clear()
    options = {"image_size": 16, "steps": steps, "scale": "elbo", "inference": "map"}
    bt.fit(colour_images(4, 0), backbone=TinyNet(), device="pretend", **options)
    return len(pretend.waits)
assert waits(10) == waits(30), "a step waits for the device"

for lr, scale in ((1e3, "marglik"), (30, "elbo"), (1e9, "marglik"), (1e9, "elbo")):
    options = {"image_size": 16, "steps": 40, "lr": lr, "scale": scale, "inference": "map"}
    with pytest.raises(Exception, match="diverged by step"):
        bt.fit(colour_images(4, 0), backbone=TinyNet(), device="pretend", **options)
device_checks.passing_blow_up("pretend")
device_checks.kronecker_transfer("pretend")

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
    draw = loader.Draw(from_arrays("x", [image], [0]), np.random.default_rng(0))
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


def test_no_resize_shrinks_by_more_than_cuda_can(monkeypatch):
    real, factors = augment.F.interpolate, []

    def noting(batch, shape, **options):
        factors.append(max(old / new for old, new in zip(batch.shape[2:], shape, strict=True)))
        return real(batch, shape, **options)

    monkeypatch.setattr(augment.F, "interpolate", noting)
    coarse = np.random.default_rng(0).integers(64, 192, (12, 9, 3), dtype=np.uint8)
    photo = Image.fromarray(coarse).resize((4288, 600), Image.Resampling.BILINEAR)
    found = augment.resized([torch.from_numpy(np.array(photo))], 36)[0].permute(1, 2, 0)
    assert max(factors) < 47
    np.testing.assert_allclose(found, photo.resize((36, 36), Image.Resampling.BICUBIC), atol=1.5)


def test_one_thread_touches_mps_and_waits_for_its_copies(monkeypatch):
    real, copies, mps = torch.Tensor.to, [], torch.device("mps")

    def noting(tensor, *arguments, **options):
        if mps not in arguments:
            return real(tensor, *arguments, **options)
        copies.append((threading.current_thread(), options.get("non_blocking", False)))
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", noting)
    data = from_arrays("x", *colour_images(4, 0))
    batches = loader.Batches(data, augment.Crops(len(data), 16, 0.5, True), 4, (0,))
    for ours, theirs in zip(batches.load(range(5), mps), batches.load(range(5), CPU), strict=True):
        assert torch.equal(ours.pixels, theirs.pixels)
    assert set(copies) == {(threading.current_thread(), False)}


def test_mps_is_seeded_and_restored(monkeypatch):
    states = ["before"]
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: states[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", states.append)
    monkeypatch.setattr(torch.mps, "manual_seed", states.append)
    with seeded("a", 1):
        assert states[-1] == torch.initial_seed()
    assert states[-1] == "before"


@pytest.mark.parametrize(("capability", "word"), [((9, 0), "TF32"), ((7, 5), "float32")])
def test_tf32_is_recorded_as_such(capability, word, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    assert hardware.Hardware(torch.device("cuda"), False).describe() == f"cuda (GPU), {word}"
    assert hardware.Hardware(CPU, False).describe().endswith("float32")


@pytest.mark.skipif(torch.cuda.is_available() or os.name == "nt", reason="it pretends to a GPU")
def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, monkeypatch, request):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 535.104.05'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hardware._idle_gpu.cache_clear()
    request.addfinalizer(hardware._idle_gpu.cache_clear)
    with pytest.warns(UserWarning, match="A100, driver 535.104.05.* 580 or later"):
        assert hardware.choose().device.type != "cuda"
    with pytest.raises(ValueError, match="580 or later"):
        hardware.choose("cuda")


def test_dinov2_rebuilt_from_a_prior_trains_at_224_px():
    stored = Spec(dinov2.NAME, dinov2.ARCHITECTURE)
    images = from_arrays("x", *colour_images(2, 0))
    assert CLASSES.recipe_for(images, rebuild(vars(stored))).image_size == 224
