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


def wait_for(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


@contextmanager
def offline_page(allowed: str, **options):
    """A page of 1280x720. It must raise no error in the kit's scripts, and ask only for URLs under `allowed`."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720}, **options)
        page.set_default_timeout(180_000)
        page.refused, errors = [], []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.route(
            lambda to: not to.startswith(allowed),
            lambda route: page.refused.append(route.request.url) or route.abort(),
        )
        yield page
        ours = [stack for stack in errors if "blob:" in stack or "file:" in stack]
        assert not ours, "The kit's scripts raised:\n" + "\n".join(ours)
        assert not page.refused, f"The page asked for {page.refused}."


@contextmanager
def running_in_lab(notebook: Path):
    """The page on which `notebook` has been told to run all its cells."""
    home, token = notebook.parent / ".jupyter", secrets.token_hex()
    env = os.environ | {f"JUPYTER_{name}_DIR": str(home) for name in ("CONFIG", "RUNTIME", "DATA")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[1])}
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
    ]
    flags += [
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    # The question about news would cover a corner of the page.
    (settings := home / "lab/user-settings/@jupyterlab/apputils-extension").mkdir(
        parents=True, exist_ok=True
    )
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    server = subprocess.Popen(
        [sys.executable, "-m", "kit", "lab", notebook.parent, *flags], env=env
    )
    try:
        url = json.loads(
            wait_for(lambda: "".join(path.read_text() for path in home.glob("jpserver-*.json")))
        )["url"]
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
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel
        ),
        path,
    )
    return path


class ExplorerOnPage:
    """An explorer, used through the mouse and read by what it shows."""

    def __init__(self, page, index=0):
        self.page, self.root = page, page.locator(".kit-explorer:visible").nth(index)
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
        return [
            [int(number.replace(",", "")) for number in label.split()[1::2]] for label in labels
        ]

    def point(self, across, down):
        box = self.canvas.bounding_box()
        self.page.mouse.move(
            *(place := (box["x"] + across * box["width"], box["y"] + down * box["height"]))
        )
        return place

    def point_at(self, query, key):
        (top, bottom), (left, right) = self.in_view()
        return self.point(
            (key + 0.5 - left) / (right + 1 - left), (query + 0.5 - top) / (bottom + 1 - top)
        )

    def zoom(self, across, down, halvings):
        self.point(across, down)
        for _ in range(halvings):
            before = self.in_view()
            self.page.mouse.wheel(0, -200)
            wait_for(lambda before=before: self.in_view() != before, pause=0.02)
        self.settle()

    def weight_shown(self):
        """The query, key and exact weight under the pointer."""
        found = re.fullmatch(
            r"query ([\d,]+) .* on key ([\d,]+) .*: [a-z ]*weight (\S+)", self.read("readout")
        )
        assert found, self.read("readout")
        return int(found[1].replace(",", "")), int(found[2].replace(",", "")), float(found[3])

    def colour_at(self, across, down):
        script = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y * c.height, 1, 1).data]"
        return self.canvas.evaluate(script, [across, down])[:3]
