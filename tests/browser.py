"""A real JupyterLab on loopback, driven by headless Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
LAB_FLAGS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


def wait_for(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


@contextmanager
def offline_page(allowed: str, **options):
    """A page of 1280x720, which may ask only for URLs under `allowed`.

    The kit's scripts must raise no error in it.
    """
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on the PATH")
    refused = []
    errors = []

    def refuse(route):
        refused.append(route.request.url)
        route.abort()

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720}, **options)
        page.set_default_timeout(180_000)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.route(lambda url: not url.startswith(allowed), refuse)
        yield page
        ours = [stack for stack in errors if "blob:" in stack or "file:" in stack]
        assert not ours, "The kit's scripts raised:\n" + "\n".join(ours)
        assert not refused, f"The page asked for {refused}."


@contextmanager
def running_in_lab(notebook: Path):
    """The page on which `notebook` has been told to run all its cells."""
    home = notebook.parent / ".jupyter"
    token = secrets.token_hex()
    env = os.environ | {f"JUPYTER_{name}_DIR": str(home) for name in ("CONFIG", "RUNTIME", "DATA")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[1])}
    # The question about news would cover a corner of the page.
    settings = home / "lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "kit", "lab", notebook.parent, *LAB_FLAGS]
    server = subprocess.Popen(command, env=env)
    try:
        about = wait_for(lambda: "".join(path.read_text() for path in home.glob("jpserver-*.json")))
        url = json.loads(about)["url"]
        with offline_page(url) as page:
            page.goto(f"{url}lab/tree/{notebook.name}?token={token}")
            wait_for_kernel(page)
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            yield page
    finally:
        server.terminate()
        server.wait(60)


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def write_notebook(path: Path, cells):
    nbformat = pytest.importorskip("nbformat")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    code_cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=code_cells, metadata=kernel), path)
    return path


class ExplorerOnPage:
    """An explorer, used through the mouse and read by what it shows."""

    def __init__(self, page, index=0):
        self.page = page
        self.root = page.locator(".kit-explorer:visible").nth(index)
        self.canvas = self.root.locator("canvas")
        self.root.scroll_into_view_if_needed()
        self.settle()

    def settle(self):
        wait_for(lambda: self.root.get_attribute("aria-busy") == "false")

    def read(self, part):
        return self.root.locator(f".kit-{part}").text_content()

    def in_view(self):
        """The first and last query, and the first and last key."""
        labels = self.root.locator(".kit-ticks b").all_text_contents()
        return [[as_int(number) for number in label.split()[1::2]] for label in labels]

    def point(self, across, down):
        box = self.canvas.bounding_box()
        place = box["x"] + across * box["width"], box["y"] + down * box["height"]
        self.page.mouse.move(*place)
        return place

    def point_at(self, query, key):
        (top, bottom), (left, right) = self.in_view()
        across = (key + 0.5 - left) / (right + 1 - left)
        down = (query + 0.5 - top) / (bottom + 1 - top)
        return self.point(across, down)

    def zoom(self, across, down, halvings):
        self.point(across, down)
        for _ in range(halvings):
            before = self.in_view()
            self.page.mouse.wheel(0, -200)
            wait_for(lambda before=before: self.in_view() != before, pause=0.02)
        self.settle()

    def weight_shown(self):
        """The query, key and exact weight under the pointer."""
        readout = self.read("readout")
        found = re.fullmatch(r"query ([\d,]+) .* on key ([\d,]+) .*: [a-z ]*weight (\S+)", readout)
        assert found, readout
        return as_int(found[1]), as_int(found[2]), float(found[3])

    def number_shown(self):
        return float(self.read("readout").split()[-1])

    def colour_at(self, across, down):
        script = """(canvas, [x, y]) => {
            const context = canvas.getContext("2d");
            return [...context.getImageData(x * canvas.width, y * canvas.height, 1, 1).data];
        }"""
        return self.canvas.evaluate(script, [across, down])[:3]


def as_int(grouped):
    return int(grouped.replace(",", ""))
