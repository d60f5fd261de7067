"""The explorer's JavaScript and CSS, and the script that runs them with no kernel."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
MODULES = (
    "elements",
    "colours",
    "store",
    "heads",
    "map",
    "text",
    "explorer",
)  # each after those that it imports

# A widget and a self-contained page both need a single module, so the files are joined without their imports.
SCRIPT = re.sub(
    r"(?m)^import .*\n", "", "".join((FOLDER / f"{name}.js").read_text("utf-8") for name in MODULES)
)
STYLE = (FOLDER / "explorer.css").read_text("utf-8")


def saved_explorer(view: Mapping[str, object], packets: Sequence[str], note: str) -> str:
    """JavaScript that draws an explorer into the node `element`, as Jupyter names an output's.

    It opens at `view`. `packets` are in base64, and the first is "about".
    """
    saved = json.dumps({"view": view, "note": note, "packets": packets, "style": STYLE}).replace(
        "<", r"\u003c"
    )
    functions = re.sub(r"(?m)^export (default .*)?", "", SCRIPT)
    return f"((parent) => {{\n{functions}\nrenderSaved(parent, {saved});\n}})(element);"
