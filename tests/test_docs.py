"""The README's snippets run as typed, and the docs say what the records say."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from helpers import colour_images, write_folders

from bayes_transfer.cli import main
from bayes_transfer.methods import select
from bayes_transfer.networks import backbones
from bayes_transfer.source import learn
from benchmarks import pages, quality, quality_tables

ROOT = Path(__file__).resolve().parents[1]


def test_every_snippet_of_the_readme_runs(photos, small_timm, tmp_path, monkeypatch):
    """With a small network in place of each download, and a short source run."""
    real = backbones._from_name

    def small(name, pretrained):
        found = real(small_timm, pretrained)
        return replace(found, spec=replace(found.spec, name=name))

    monkeypatch.setattr(backbones, "_from_name", small)
    monkeypatch.setattr(select, "SIZES", (32,))
    monkeypatch.setattr(learn, "SourceRecipe", partial(learn.SourceRecipe, 32, 4, cycle_steps=2))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "photos")
    shutil.copytree(photos / "held" / "red", "photos/new")
    for seed, name in enumerate(("week2", "site_b"), 3):
        write_folders(Path("photos", name), *colour_images(4, seed))
    text, names = (ROOT / "README.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"(?s)```python\n(.*?)```", text):
        exec(code, names)
    commands = re.findall(r"(?m)^bayes-transfer (.*)", text)
    assert [main(shlex.split(command, comments=True)) for command in commands] == [0, 0, 0]
    assert names["found"].labels == ["red"] * 10 and names["posterior"].scale > 0
    assert Path("predictions.csv").exists() and Path("report.html").exists()


def test_the_tables_of_results_are_those_of_the_records():
    page = pages.PAGE.read_text(encoding="utf-8")
    assert pages.filled(page) == page, "Run: make tables"
    assert set(re.findall(r"<!-- (\w+) -->", page)) == {*pages.TABLES, "end"}


def test_a_missing_record_of_the_quality_benchmark_is_an_error(tmp_path):
    for run in quality.runs():
        run.path(tmp_path).write_text("{}")
    (tmp_path / "trash-80-2-probe.json").unlink()
    with pytest.raises(FileNotFoundError, match="trash-80-2-probe"):
        quality_tables.results(tmp_path)


def test_every_link_leads_to_a_file():
    texts = {
        path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    }
    for path in [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[a-z]*/*.ipynb")]:
        cells = json.loads(path.read_text("utf-8"))["cells"]
        texts[path] = "".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    links = [
        (p, link) for p, text in texts.items() for link in re.findall(r"\]\(([\w./]+)[#)]", text)
    ]
    broken = [(path.name, link) for path, link in links if not (path.parent / link).exists()]
    assert len(links) > 50 and not broken
