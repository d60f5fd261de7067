"""A real JupyterLab on loopback, driven by headless Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return value


@contextmanager
def running_in_lab(notebook: Path):
    """The page on which `notebook` has been told to run all its cells. It must ask no other host for anything."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    home, token = notebook.parent / ".jupyter", secrets.token_hex()
    env = os.environ | {f"JUPYTER_{name}_DIR": str(home) for name in ("CONFIG", "RUNTIME", "DATA")}
    env |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[1])}
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    flags += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen([sys.executable, "-m", "kit", "lab", notebook.parent, *flags], env=env)
    try:
        record = wait_for(lambda: "".join(path.read_text() for path in home.glob("jpserver-*.json")))
        url, foreign = json.loads(record)["url"], []
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
            page = browser.new_page(viewport={"width": 1400, "height": 1800})
            page.set_default_timeout(180_000)
            page.route(
                lambda to: not to.startswith(url), lambda route: foreign.append(route.request.url) or route.abort()
            )
            page.goto(f"{url}lab/tree/{notebook.name}?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            yield page
            assert foreign == []
    finally:
        server.terminate()
        server.wait(60)
