"""The experiments, and papermill as a user types it."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import SETTINGS, SOURCE, colour_images, write_folders, write_stripes

from bayes_transfer import papermill_engine
from bayes_transfer.data.images import Picture
from bayes_transfer.experiments import trust
from bayes_transfer.experiments.records import table
from bayes_transfer.experiments.study import Study
from bayes_transfer.methods.full_network import FullNetwork

NOTEBOOK = Path(__file__).resolve().parents[1] / "nbs" / "04_classification.ipynb"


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
    code, shown = on_a_terminal(
        tmp_path, *(part for item in options.items() for part in ("-p", *item))
    )
    assert code == 0, shown
    assert "validation NLL" in shown and "mean_class_error" in shown
    results = pd.read_csv(tmp_path / "outputs" / "digits" / "results.csv")
    assert list(results.columns[:5]) == ["dataset", "method", "n", "seed", "error"]
    assert list(results.method) == ["probe", "sgd_init", "sgd_learned", "bnn_learned"]
    assert len(list(tmp_path.glob("outputs/04_classification-*.ipynb"))) == 1
    assert {path.suffix for path in tmp_path.glob("outputs/digits/methods.*")} == {".png", ".pdf"}


def run_chapter(name, folder, **options):
    """Returns the folder of its results."""
    options = {"out": "out", "settings": SETTINGS, "source_settings": SOURCE} | options
    arguments = [str(part) for item in options.items() for part in ("-p", *item)]
    code, shown = on_a_terminal(folder, *arguments, notebook=NOTEBOOK.with_name(f"{name}.ipynb"))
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
    foreign, ours = str(shutil.copy(NOTEBOOK, tmp_path)), str(NOTEBOOK)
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
