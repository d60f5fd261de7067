"""The explorer's JavaScript and CSS, and the script that runs them with no kernel."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from kit.tracing.explorer.controls import Controls

FOLDER = Path(__file__).parent
# Each comes after those that it imports.
MODULES = ("elements", "colours", "store", "heads", "map", "text", "explorer")


def _one_module() -> str:
    """A widget and a self-contained page both need the files joined, without their imports."""
    sources = [(FOLDER / f"{name}.js").read_text("utf-8") for name in MODULES]
    return re.sub(r"(?m)^import [^;]*;\n", "", "".join(sources))


SCRIPT = _one_module()
STYLE = (FOLDER / "explorer.css").read_text("utf-8")


def saved_explorer(controls: Controls, packets: Sequence[str], note: str) -> str:
    """JavaScript that draws an explorer into the node `element`, as Jupyter names an output's.

    `packets` are in base64, and the first is "about".
    """
    saved = json.dumps({"view": controls, "note": note, "packets": packets, "style": STYLE})
    saved = saved.replace("<", r"\u003c")  # so that no text can end the script's tag
    functions = re.sub(r"(?m)^export (default .*)?", "", SCRIPT)
    return f"((parent) => {{\n{functions}\nrenderSaved(parent, {saved});\n}})(element);"
