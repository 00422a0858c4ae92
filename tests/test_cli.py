import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import colour_images, write_folders

from bayes_transfer.cli import main


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_every_command_in_turn(capsys, small_timm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "held", "test")):
        write_folders(tmp_path / split, *colour_images(5, seed))
        (tmp_path / split / "red").rename(tmp_path / split / "=1+1")
    learn = ["--backbone", small_timm, "--set", "image_size=32 cycles=2 cycle_steps=2 burn_in=0"]
    assert run(capsys, "learn-prior", "train", *learn)[:2] == (0, "")
    assert json.loads(run(capsys, "inspect", "prior.safetensors")[1])["rank"] == 2
    fit = ["fit", "train", "--prior", "prior.safetensors", "--image-size", 32, "--set", "steps=4"]
    assert run(capsys, *fit, "--scale", "1e3", "--augment", "none")[:2] == (0, "")
    status, _, error = run(capsys, "predict", "model", "test", "--sets", 0.8)
    assert status == 1 and "calibrate" in error and error.count("\n") == 1

    assert (
        "already holds"
        in run(capsys, *fit, "--scale", "1e3", "--augment", "none", "--calibrate", "held")[2]
    )
    assert json.loads(run(capsys, "inspect", "model")[1])["calibrated"]
    rows = list(
        csv.DictReader(io.StringIO(run(capsys, "predict", "model", "test", "--sets", 0.8)[1]))
    )
    assert run(capsys, "predict", "model", "test", "--out", "new/p.json")[0] == 0
    records = json.loads((tmp_path / "new" / "p.json").read_text())
    assert "=1+1" in {record["label"] for record in records}
    assert [row["label"] for row in rows] == [r["label"].replace("=", "'=") for r in records]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    wrong = sum(record["label"] != Path(record["path"]).parent.name for record in records)
    assert json.loads(run(capsys, "evaluate", "model", "test")[1])["error"] == pytest.approx(
        wrong / 15
    )
    assert run(capsys, "report", "model", "test")[0] == 0 and (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "no/where"],
        ["inspect", "/no/where"],
        ["evaluate", "a", "b"],
        ["fit", "digits", "--set", "stesp=3"],
    ],
)
def test_a_failure_is_one_line(capsys, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    status, output, error = run(capsys, *arguments)
    assert (status, output) == (1, "") and error.startswith("error: ") and error.count("\n") == 1


def test_help_loads_nothing_heavy():
    program = Path(sys.executable).with_name("bayes-transfer")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", program, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "learn-prior" in done.stdout and not any(
        name in done.stderr for name in ("torch", "numpy")
    )
