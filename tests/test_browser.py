"""The labelling widget in Chromium, against a real JupyterLab."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from helpers import colour_images, free_port
from PIL import Image
from playwright.sync_api import Error, expect, sync_playwright

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="it needs the program chromium")
HOSTILE = "<img src=x onerror=alert(1)> $x$"
CELL = f"""
import bayes_transfer as bt
from torch import nn
bt.label("pool", ["red", "green", {HOSTILE!r}], backbone=nn.Conv2d(3, 8, 3), image_size=16)
"""


class Lab:
    """A JupyterLab on this machine with one notebook of one cell, and a page that shows it."""

    def __init__(self, folder, cell):
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(cell)], metadata=kernel
        )
        nbformat.write(notebook, folder / "label.ipynb")
        own = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={self.port}"),
            *(
                "--expose-app-in-browser",
                "--LabApp.news_url=",
                "--LabApp.extension_manager=readonly",
            ),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        environment = os.environ | {name: str(folder / ".jupyter" / name) for name in own}
        self.server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=environment | {"JUPYTER_TOKEN": self.token},
        )

    def open(self, page):
        self.page, self.outside = page, []
        here = f"http://127.0.0.1:{self.port}"
        page.route(lambda url: not url.startswith((here, "blob:", "data:")), self.refuse)
        for _ in range(300):
            try:
                page.goto(f"{here}/lab/tree/label.ipynb?token={self.token}")
                break
            except Error:
                time.sleep(0.2)
        self.wait_for_kernel()

    def refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle'", timeout=120_000)

    def command(self, name, **arguments):
        self.page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])

    def run(self):
        self.command("notebook:clear-all-cell-outputs")
        expect(self.page.locator(".bt-labeller")).to_have_count(0)
        self.command("notebook:run-all-cells")
        self.page.locator(".bt-tile").first.wait_for(timeout=120_000)

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def close(self):
        for process in psutil.Process(self.server.pid).children(recursive=True):
            process.kill()
        self.server.kill()
        self.server.wait()


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "pool").mkdir()
    images, colours = colour_images(4, 0)
    for i, (image, colour) in enumerate(zip(images[:11], colours, strict=False)):  # one page
        Image.fromarray(image).save(tmp_path / "pool" / f"{colour}-{i}<b>.png")
    (tmp_path / "pool" / "bad.png").write_text("not an image")
    lab = Lab(tmp_path, CELL)
    expect.set_options(timeout=60_000)
    try:
        with sync_playwright() as playwright:
            lab.open(playwright.chromium.launch(executable_path=CHROMIUM).new_page())
            yield lab
    finally:
        lab.close()


def test_label_undo_restart_and_go_on(lab):
    page, file = lab.page, lab.folder / "labels.csv"

    def saved(count):
        expect(page.locator(".bt-status")).to_contain_text(f"{count} of 12 labelled")
        expect(page.get_by_text("saving…")).to_have_count(0)
        return dict(pd.read_csv(file).to_numpy())

    def to_do():
        tiles = page.locator(".bt-tile:not(.bt-done):not(.bt-damaged)")
        return [tile.get_attribute("title") for tile in tiles.all()]

    lab.run()
    expect(page.locator(".bt-labeller")).to_have_count(1)
    expect(page.locator(".bt-damaged")).to_contain_text("cannot be read")
    names = to_do()
    page.locator(".bt-labeller").focus()
    page.keyboard.type("1231")  # faster than the kernel answers
    assert saved(4) == dict(zip(names, ["red", "green", HOSTILE, "red"], strict=False))
    page.keyboard.press("u")
    assert list(saved(3)) == names[:3]
    page.keyboard.press("s")
    expect(page.locator(".bt-done")).to_have_count(4)
    expect(page.locator(".bt-tile", has_text=HOSTILE)).to_contain_text("<b>.png")
    assert not page.locator(".bt-labeller img[src=x], .bt-tile b").count()

    lab.restart()
    lab.run()
    assert sorted(to_do()) == sorted(names[4:]) and len(saved(3)) == 3
    names = to_do()
    page.get_by_label("Rename green").click()  # from here on, by the mouse
    page.get_by_label("Name of the class").fill("lime")
    page.get_by_role("button", name="Rename", exact=True).click()
    for name in names[:2]:
        page.get_by_label(f"Select {name}").click()
    page.locator(".bt-class button", has_text="lime").click()
    labels = saved(5)
    assert labels[names[0]] == labels[names[1]] == "lime" and "green" not in labels.values()

    guessed = page.locator(".bt-tile:not(.bt-done)", has_text="?").first
    name, guess = guessed.get_attribute("title"), guessed.locator("i").inner_text()
    guessed.locator("img").click()
    page.keyboard.press("z")
    expect(page.locator(".bt-zoom img")).to_have_attribute("alt", name)
    page.keyboard.press("Enter")
    assert saved(6)[name] == guess[:-1]

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    assert Path(lab.folder / "label.ipynb").stat().st_size < 5000 and not lab.outside
