"""The experiments, and papermill as a user types it."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from symtable import symtable

import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import OWN_METHOD, SETTINGS, SOURCE, colour_images, write_folders, write_stripes
from PIL import Image
from torchvision.datasets import Imagenette

from bayes_transfer import papermill_engine
from bayes_transfer.data.images import Picture
from bayes_transfer.experiments import trust
from bayes_transfer.experiments.records import table
from bayes_transfer.experiments.study import Study
from bayes_transfer.methods.full_network import FullNetwork

NOTEBOOK = Path(__file__).resolve().parents[1] / "nbs" / "04_classification.ipynb"


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Every download goes to a proxy on this machine that refuses it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1")
        yield


def study(photos, backbone, out, **changes):
    options = {
        "n": 12,
        "backbone": backbone,
        "settings": SETTINGS,
        "source_settings": SOURCE,
        "out": out,
    }
    return Study("classification", photos, **options | changes)


def test_no_test_image_reaches_training_tuning_or_the_prior(
    photos, small_timm, tmp_path, monkeypatch
):
    experiment = study(
        photos, small_timm, tmp_path, methods="probe,sgd_init,bnn_learned,bnn_laplace"
    )
    opened, real = [], Picture.open
    monkeypatch.setattr(Picture, "open", lambda self: opened.append(self.name) or real(self))
    monkeypatch.setattr(Study, "_score", lambda *_: {"test": {}})
    runs = experiment.compare()
    assert set(opened) == set(experiment.training(12, 0)[0].names)
    assert not set(opened) & set(experiment.test.names)
    assert runs[2].record["prior"]["source"]["labels"] == "labelled by the pretrained network"
    with pytest.raises(ValueError, match="holds test images"):
        study(photos, small_timm, tmp_path, source=photos / "test")


def test_runs_are_reused_unless_something_changed(photos, small_timm, tmp_path, monkeypatch):
    first = study(photos, small_timm, tmp_path, methods="l2sp").compare()
    monkeypatch.setattr(FullNetwork, "fit", lambda *_: 1 / 0)
    again = study(photos, small_timm, tmp_path / "elsewhere", methods="l2sp")
    assert table(again.compare()).equals(table(first))
    for change in (
        {"n": 13},
        {"seeds": 1},
        {"settings": SETTINGS + " momentum=0.5"},
        {"scale": "elbo"},
    ):
        with pytest.raises(ZeroDivisionError):
            study(photos, small_timm, tmp_path, methods="l2sp", **change).compare()
    sets = {"test": again.test, "blur": trust.shifted_set(again.test, "blur")}
    held = trust.shifted_set(again.test, str(photos / "held"))
    rows = pd.DataFrame(trust.assess(first[0], held, sets, "auto").rows())
    assert rows.nll[0] == pytest.approx(first[0].record["test"]["nll"]) and rows.nll.nunique() == 4


def test_a_researchers_method_gets_the_same_split_seed_and_budget(
    photos, small_timm, tmp_path, monkeypatch
):
    (module := tmp_path / "tuned_here.py").write_text(OWN_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    experiment = study(photos, small_timm, tmp_path, methods="tuned_here:Mine", seeds=3)
    (run,) = experiment.compare()
    problem, calls = experiment.problem(12, 3, None), tmp_path / "calls"
    tuning = sorted(problem.images.subset(problem.split.train).names)
    seen = [json.loads(line) for line in calls.read_text().splitlines()]
    assert [[lr, seed, sorted(names), prior] for lr, seed, names, prior in seen] == [
        [1e-3, 3, tuning, "GaussianPrior"],
        [1e9, 3, tuning, "GaussianPrior"],
        [1e-3, 3, sorted(problem.images.names), "GaussianPrior"],
    ]
    assert run.record["chosen"]["searches"]["lr"][1] == [1e9, None]
    assert experiment.compare()[0].record["test"] == run.record["test"]
    assert len(calls.read_text().splitlines()) == 3
    module.write_text(OWN_METHOD + "# edited")
    assert experiment.compare()[0].record["key"] != run.record["key"]
    for name, message in {"Greedy": "has 29 values", "Absent": "Cannot make"}.items():
        with pytest.raises(ValueError, match=message):
            study(photos, small_timm, tmp_path, methods=f"tuned_here:{name}")


@pytest.mark.parametrize("kind", ["folder", "table"])
def test_unsplit_data_gets_a_test_set_without_copies(kind, small_timm, tmp_path):
    for label in "ab":
        (folder := tmp_path / "all" / label).mkdir(parents=True)
        for i in range(12):
            pixels = np.random.default_rng([i, ord(label)]).integers(0, 255, (40, 40, 3), np.uint8)
            for name in (f"{i}.png", f"{i}-copy.png"):
                Image.fromarray(pixels).save(folder / name)
    files = sorted((data := tmp_path / "all").glob("*/*"))
    if kind == "table":
        rows = pd.DataFrame({"file": files, "label": [file.parent.name for file in files]})
        rows.to_csv(data := tmp_path / "labels.csv", index=False)
    first, again = (study(data, small_timm, tmp_path, methods="probe", seeds=s) for s in (0, 1))
    pool, test = ({n.replace("-copy", "") for n in part.names} for part in (first.pool, first.test))
    assert (len(first.pool), len(first.test)) == (36, 12) and not pool & test
    assert again.test.names == first.test.names
    assert first.compare()[0].record["test_data"]["images"] == 12


def test_imagenette_stands_in_for_imagenet(photos, small_timm, tmp_path, monkeypatch):
    for split, wnid in product(("train", "val"), list(Imagenette._WNID_TO_CLASS)[:3]):
        (folder := tmp_path / "site" / "imagenette2-160" / split / wnid).mkdir(parents=True)
        for i, image in enumerate(colour_images(3, int(wnid[1:]))[0][:7]):
            Image.fromarray(image).save(folder / f"{i}.JPEG")
    with tarfile.open(archive := tmp_path / "site" / "imagenette2-160.tgz", "w:gz") as tar:
        tar.add(tmp_path / "site" / "imagenette2-160", "imagenette2-160")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        options = {"preset": "auto", "device": "cpu", "methods": "sgd_learned"}
        monkeypatch.setitem(Imagenette._ARCHIVES, "160px", (url, "0" * 32))  # a broken download
        assert "own training images" in study(photos, small_timm, tmp_path, **options).describe()
        checksum = hashlib.md5(archive.read_bytes()).hexdigest()
        monkeypatch.setitem(Imagenette._ARCHIVES, "160px", (url, checksum))
        study(photos, small_timm, tmp_path, **options)
        server.shutdown()
    (run,) = study(photos, small_timm, tmp_path, **options).compare()
    source = run.record["prior"]["source"]
    assert (source["name"], source["images"], run.row["source_images"]) == (
        "imagenette",
        21,
        "imagenette",
    )


def on_a_terminal(folder, *arguments, notebook=NOTEBOOK):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("papermill"), notebook, *arguments]
    process = subprocess.Popen(command, cwd=folder, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux's way of saying that the terminal has closed
        while piece := os.read(ours, 65536):
            shown += piece
    os.close(ours)
    return process.wait(), shown.decode(errors="replace")


def test_papermill_on_a_terminal_with_no_output_path(small_timm, tmp_path):
    options = {
        "dataset": "digits",
        "n": "30",
        "backbone": small_timm,
        "settings": SETTINGS,
        "source_settings": SOURCE,
    }
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    options["methods"] = "probe,bnn_learned,sgd_kfac,default,mine:Mine"
    arguments = (part for item in options.items() for part in ("-p", *item))
    copy = shutil.copy(NOTEBOOK, tmp_path / "my study.ipynb")
    code, shown = on_a_terminal(tmp_path, *arguments, notebook=copy)
    assert code == 0, shown
    assert "validation NLL" in shown and "mean_class_error" in shown
    results = pd.read_csv(tmp_path / "outputs" / "digits" / "results.csv")
    assert list(results.columns[:5]) == ["dataset", "method", "n", "seed", "error"]
    assert ",".join(results.method) == options["methods"]
    assert results.source_kept[0] == 1 and results.source_kl[0] < 1e-6 < results.source_kl[4]
    assert "The preset is auto_cpu" in shown and "downloading it failed" in shown
    assert set(results.source_images) == {"the task's own training images"}
    assert len(list(tmp_path.glob("outputs/my study-*.ipynb"))) == 1
    assert {path.suffix for path in tmp_path.glob("outputs/digits/methods.*")} == {".png", ".pdf"}


def experiment_of(name, folder):
    """A copy of a chapter without the lesson's cells, which `make notebooks` runs."""
    notebook = nbformat.read(NOTEBOOK.with_name(f"{name}.ipynb"), 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (given,) = [cell for cell in code if "parameters" in cell.metadata.get("tags", [])]
    needed = re.compile(r"(?m)^(#\| (eval: false|export)|from |import |set_up)")
    notebook.cells = [cell for cell in code if cell is given or needed.search(cell.source)]
    lesson = "\n".join(cell.source for cell in code if cell not in notebook.cells)
    assert not assigned(given.source) & assigned(lesson), "the lesson overwrites a parameter"
    nbformat.write(notebook, copy := folder / f"{name}.ipynb")
    return copy


def assigned(source):
    return {s.get_name() for s in symtable(source, "cell", "exec").get_symbols() if s.is_assigned()}


def run_chapter(name, folder, **options):
    """Returns the folder of its results."""
    options = {"out": "out", "settings": SETTINGS, "source_settings": SOURCE} | options
    arguments = [str(part) for item in options.items() for part in ("-p", *item)]
    code, shown = on_a_terminal(folder, *arguments, notebook=experiment_of(name, folder))
    assert code == 0, shown
    return folder / "out"


def test_the_segmentation_chapter_runs(resnet18, photos, tmp_path):
    for split in ("train", "test"):
        write_stripes(tmp_path / "stripes" / split)
    options = {"backbone": resnet18, "source": photos / "held", "methods": "sgd_init,bnn_learned"}
    out = run_chapter("05_segmentation", tmp_path, dataset="stripes", time_budget=1, **options)
    results = pd.read_csv(out / "results.csv")
    assert list(results.method) == ["sgd_init", "bnn_learned"] and results.miou.gt(0).all()
    assert pd.read_csv(out / "iou.csv").shape == (2, 5) and (out / "examples.png").exists()


def test_the_uncertainty_chapter_runs(small_timm, photos, tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_folders(tmp_path / "colours" / split, *colour_images(14, seed))
    options = {"backbone": small_timm, "unfamiliar": photos / "held", "methods": "probe,l2sp"}
    out = run_chapter("06_uncertainty", tmp_path, dataset="colours", n=12, **options)
    rows = pd.read_csv(out / "uncertainty.csv")
    assert len(rows) == 8 and rows.auroc.count() == 4 and rows.coverage_90.mean() > 0.5
    assert (out / "report.html").exists() and (out / "reliability.png").exists()


def test_the_papers_notebook_runs(small_timm, photos, tmp_path):
    options = {"backbone": small_timm, "n": 12, "seeds": "0,1", "methods": "sgd_init,bnn_learned"}
    out = run_chapter("07_paper", tmp_path, dataset=photos, **options)
    assert len(pd.read_csv(out / "results.csv")) == 4 and (out / "figure_8.png").exists()
    assert "bnn_learned - sgd_init" in (out / "claims.md").read_text()


def test_a_mistyped_parameter_stops_the_notebook(tmp_path):
    code, shown = on_a_terminal(tmp_path, "-p", "datset", "pets")
    assert code != 0 and "Did you mean 'dataset'?" in shown


def test_the_engine_leaves_other_calls_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    foreign, ours = str(shutil.copy(NOTEBOOK.with_name("index.ipynb"), tmp_path)), str(NOTEBOOK)
    for command in (
        ["papermill", foreign],
        ["papermill", ours, "o.ipynb"],
        ["papermill", ours, "-"],
        ["pytest", ours],
    ):
        assert papermill_engine.additions(command) == []
    assert (
        len(papermill_engine.additions(["papermill", "-p", "n", "5", "-k", "python3", ours])) == 2
    )
    subprocess.run(
        [sys.executable, "-c", "import sys, papermill; assert 'torch' not in sys.modules"],
        check=True,
    )


def test_the_engine_knows_papermills_options():
    from papermill.cli import papermill

    options = [p for p in papermill.params if p.param_type_name == "option" and not p.is_flag]
    assert {name: p.nargs for p in options for name in p.opts} == papermill_engine.VALUES
