"""The explorer's JavaScript and CSS, and the HTML that runs them with no kernel."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
MODULES = ("elements", "colours", "store", "heads", "map", "text", "explorer")  # each after those that it imports

# A widget and a self-contained page both need a single module, so the files are joined without their imports.
SCRIPT = re.sub(r"(?m)^import .*\n", "", "".join((FOLDER / f"{name}.js").read_text("utf-8") for name in MODULES))
STYLE = (FOLDER / "explorer.css").read_text("utf-8")


def saved_explorer(view: Mapping[str, object], packets: Sequence[str], note: str) -> str:
    """HTML that draws an explorer, opened at `view`, from `packets` in base64. The first packet is "about"."""
    data = json.dumps({"view": view, "note": note, "packets": packets}).replace("<", r"\u003c")
    name = hashlib.sha256(data.encode()).hexdigest()[:16]
    return (
        f'<div class="kit-saved" data-name="{name}"></div><script type="module">{SCRIPT}\n'
        f"const saved = {data};\n"
        # JupyterLab would confine a <style> to this output, so the script adds it to the page.
        f'document.head.append(element("style", "", {json.dumps(STYLE)}));\n'
        f"""for (const parent of document.querySelectorAll('[data-name="{name}"]:not(.kit-drawn)')) {{\n"""
        '  parent.classList.add("kit-drawn");\n'
        "  renderSaved(parent, saved);\n"
        "}</script>"
    )
