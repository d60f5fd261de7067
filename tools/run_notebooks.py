"""Run notebooks at full size and save their outputs: python tools/run_notebooks.py PATH..."""

import base64
import io
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from PIL import Image

from kit.lab_extension import keep_widgets_visible

MAX_BYTES = 600_000
LOCAL = (Path.home(), Path(tempfile.gettempdir()), Path(__file__).resolve().parents[1])


def with_parameters(notebook: NotebookNode, parameters: Mapping[str, object]) -> NotebookNode:
    """`notebook` with new values for names that its first code cell sets."""
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    for name, value in parameters.items():
        if f"\n{name} = " not in f"\n{first.source}":
            raise ValueError(f"The first cell does not set {name}.")
        first.source += f"\n{name} = {value!r}"
    return notebook


def execute(path: Path, parameters: Mapping[str, object] | None = None) -> NotebookNode:
    notebook = with_parameters(nbformat.read(path, as_version=4), parameters or {})
    with tempfile.TemporaryDirectory() as folder:  # for what the notebook saves
        client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder)
    keep_widgets_visible(notebook, keep_state=False)
    notebook = nbformat.from_dict(notebook)
    if _size(notebook) > MAX_BYTES:
        for output in _outputs(notebook):
            data = output.get("data", {})
            if "image/png" in data:
                data["image/png"] = _in_256_colours(data["image/png"])
    return notebook


def _outputs(notebook: NotebookNode) -> list[NotebookNode]:
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def _size(notebook: NotebookNode) -> int:
    return len(nbformat.writes(notebook).encode())


def _in_256_colours(png: str) -> str:
    """A figure in base64, at about 40% of its size."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    reduced = image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    buffer = io.BytesIO()
    reduced.save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def problems(notebook: NotebookNode) -> list[str]:
    """What makes an executed notebook unfit to commit."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    found = ["a cell was not run" for cell in cells if cell.execution_count is None]
    for output in _outputs(notebook):
        if output.get("name") == "stderr" or output.output_type == "error":
            found.append(f"a warning or an error: {output.get('text') or output.get('evalue')}")
        text = str(output.get("text") or output.get("data", {}).get("text/plain"))
        if any(str(folder) + os.sep in text for folder in LOCAL):
            found.append("a path of this machine")
    size = _size(notebook)
    if size > MAX_BYTES:
        found.append(f"{size:,} bytes, above {MAX_BYTES:,}")
    return found


def main(paths: list[Path]) -> None:
    for path in paths:
        start = time.perf_counter()
        notebook = execute(path)
        found = problems(notebook)
        if found:
            raise SystemExit(f"{path} was not saved: {'; '.join(found)}")
        partial = path.with_suffix(".partial")
        nbformat.write(notebook, partial)
        partial.replace(path)
        print(f"{path}: {time.perf_counter() - start:.0f} s, {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
