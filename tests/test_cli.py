import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import colour_images, write_folders
from PIL import Image

import bayes_transfer as bt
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


def test_tables_by_their_columns_and_names_that_are_not_utf8(
    capsys, small_timm, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_folders(Path("pics"), *colour_images(4, 0))
    files = sorted(Path("pics").rglob("*.png"))
    rows = "".join(f"{files[0]},{f},é{f.parent.name},{i % 4},x\n" for i, f in enumerate(files))
    Path("t.csv").write_text("image,scan,main finding,patient,label\n" + rows, "cp850")
    Path("u.csv").write_text("image,b,c,patient,label\n" + rows, "utf-16")
    fit = ["fit", "t.csv", "--backbone", small_timm, "--image-size", 32, "--set", "method=probe"]
    columns = ["--columns", "file=scan,label=main finding", "--encoding", "cp850"]
    status, _, said = run(capsys, *fit, *columns, "--groups", "patient")
    assert status == 0 and "éblue (4)" in said and "warning" not in said
    found = json.loads(run(capsys, "predict", "model", "t.csv", "--format", "json")[1])
    assert [row["path"] for row in found] == list(map(str, files))
    other = ["u.csv", "--columns", "file=b", "--columns", "label=c", "--encoding", "utf-16"]
    scores = json.loads(run(capsys, "evaluate", "model", "t.csv")[1])
    assert json.loads(run(capsys, "evaluate", "model", *other)[1]) == scores

    try:
        odd = files[0].rename(os.fsdecode(b"caf\xe9.png"))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode names")
    assert [run(capsys, "predict", "model", odd, "--out", o)[0] for o in ("p.csv", "p.json")] == [
        0,
        0,
    ]
    assert Path(json.loads(Path("p.json").read_bytes())[0]["path"]).exists()
    assert "caf\\udce9.png" in Path("p.csv").read_text("utf-8")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bayes-transfer {bt.__version__}\n"


def test_predicting_does_not_load_the_compiler(small_timm, tmp_path):
    images, labels = colour_images(4, 0)
    bt.fit((images, labels), backbone=small_timm, image_size=32, out=tmp_path / "model")
    Image.fromarray(images[0]).save(tmp_path / "one.png")
    code = "import sys; from bayes_transfer.cli import main; "
    code += "sys.exit(main() or 'torch._dynamo' in sys.modules)"
    command = [sys.executable, "-c", code, "predict", tmp_path / "model", tmp_path / "one.png"]
    assert "one.png" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
