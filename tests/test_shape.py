"""A model is a plain value, `fit` says what it does, and the process is left alone."""

import copy
import gc
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import colour_images, states, write_stripes

import bayes_transfer as bt
from bayes_transfer.data.named import open_images

HOT = {"inference": "sghmc", "temperature": 1.0, "scale": 1e-2}


def test_threads_get_the_answers_that_one_caller_gets(photos, tiny):
    model = bt.fit(photos / "train", **HOT, **tiny)
    before, parts = states(model), [colour_images(11, seed)[0] for seed in range(24)]
    alone = [model.predict(part).probs for part in parts]
    with ThreadPoolExecutor(4) as pool:
        together = [found.probs for found in pool.map(model.predict, parts)]
    np.testing.assert_allclose(together, alone, atol=1e-6)
    assert states(model) == before and len(set(before)) == 4


@pytest.mark.parametrize("kind", ["default", "sampled", "segmenter"])
def test_a_model_survives_pickling_copying_and_a_cleaned_temp_folder(
    kind, photos, tiny, resnet18, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    data, options = photos / "train", tiny | (HOT if kind == "sampled" else {})
    if kind == "segmenter":
        data = write_stripes(tmp_path / "data")
        options = {"task": "segmentation", "backbone": resnet18, "method": "sgd_init"}
        options |= {"image_size": 32, "steps": 2, "batch_size": 2}

    def answer(model):
        found = model.predict(data)
        return found.uncertainty[0] if kind == "segmenter" else found.probs

    model = bt.fit(data, **options)
    assert isinstance(model, bt.Segmenter if kind == "segmenter" else bt.Classifier)
    wanted, pickled, copied = answer(model), pickle.dumps(model), copy.deepcopy(model)
    shutil.rmtree(temporary)
    assert np.array_equal(answer(model), wanted)
    del model
    gc.collect()
    assert all(np.array_equal(answer(each), wanted) for each in (copied, pickle.loads(pickled)))


def test_one_module_gives_the_calibrated_probabilities(photos, tiny):
    model = bt.fit(photos / "train", **HOT, **tiny).calibrate(photos / "held")
    module, found = model._state.posterior, model.predict(photos / "test")
    pictures = open_images(photos / "test").pictures
    (pixels,) = module.samples[0].batches(pictures, 16, model._state.recipe.test_crop)
    assert isinstance(module, torch.nn.Module) and isinstance(found, bt.Predictions)
    powers = module(pixels).uncalibrated ** (1 / module.calibration.softmax_temperature)
    np.testing.assert_allclose(found.probs, powers / powers.sum(1, keepdim=True), atol=1e-5)
    assert abs(module.calibration.softmax_temperature - 1) > 0.1


@pytest.mark.parametrize(
    ("asked", "ignored"),
    [
        ({"method": "l2sp", "inference": "sghmc"}, ["inference"]),
        ({"method": "sgd_init", "scale": 2.0}, ["scale"]),
        ({"inference": "map", "chains": 3, "temperature": 0.1}, ["chains", "temperature"]),
        ({"method": "probe", "lr": 0.1}, ["batch_size", "lr", "steps"]),
        ({"inference": "map", "variances": [1e-3]}, ["variances"]),
        ({"zoom": 2.0}, ["zoom"]),
        ({"method": "l2sp", "inference": "map", "scale": "grid", "variances": [1e-3]}, []),
        ({"method": "bnn_nonlearned", "inference": "sgld", "chains": 1, "augment": False}, []),
    ],
)
def test_an_argument_that_would_be_ignored_gets_a_warning(asked, ignored, photos, tiny, recwarn):
    bt.fit(photos / "train", **asked, **tiny)
    told = [w for w in recwarn if "is ignored" in str(w.message)]
    assert sorted(str(w.message).split("=")[0] for w in told) == ignored
    assert all(w.filename == __file__ for w in told)


def test_fit_says_what_it_read_and_chose_and_what_to_do_next(photos, tiny, capsys):
    by_default = ["24 images", "Chose TinyNet at 16 px", "error", "Next, score it"]
    for asked, words in (({}, by_default), ({"lr": 0.01}, ["by SGHMC, as lr= asks"])):
        bt.fit(photos / "train", **asked, **tiny)
        output, progress = capsys.readouterr()
        assert all(each in progress for each in words) and not output, progress


UNTOUCHED = """
import ctypes, logging, os, sys, warnings
import torch
from helpers import SETTINGS, TinyNet

def state():
    root = logging.getLogger()
    torchs = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()
    return warnings.formatwarning, warnings.showwarning, root.level, root.handlers[:], torchs

def library(name, *args, real=ctypes.CDLL, **options):
    assert "bayes_transfer" not in sys._getframe(1).f_code.co_filename, "the allocator was set"
    return real(name, *args, **options)

net = TinyNet()
before, ctypes.CDLL = state(), library
import bayes_transfer as bt
from bayes_transfer.experiments.parameters import check_parameters
from bayes_transfer.experiments.study import Study
check_parameters({})
bt.fit(sys.argv[1], backbone=net, image_size=16).predict(sys.argv[1])
Study("classification", sys.argv[1], methods="probe", backbone=net, settings=SETTINGS, out="out")
assert state() == before
"""


def test_the_library_changes_nothing_process_wide(photos, tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=":")
    subprocess.run([sys.executable, "-c", UNTOUCHED, photos], cwd=tmp_path, check=True)
