"""Make a notebook's widgets outlive the kernel.

Saved widget state is not enough. JupyterLab reads it only once a kernel has started, and drops it
at the next save. An HTML export fetches the widgets' code from the internet. So each widget's
output is followed by copies of its present state: a picture, and for an explorer a script that
draws the same view. Styles show only the best that runs.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

from kit.display.pictures import PICTURE_WIDTH
from kit.display.widgets import PANEL_CLASS

VIEW = "application/vnd.jupyter.widget-view+json"
STATE = "application/vnd.jupyter.widget-state+json"
COPY_OF = "kit_copy_of"
TQDM_BAR = re.compile(r"\[\d+:\d\d.*(/s|s/\w+)\]$")
MODEL_REFERENCE = re.compile(r"IPY_MODEL_([\w-]+)")

# Metadata, a widget's state, or an output's data by MIME type: any program may put any JSON there.
JsonObject = dict[str, Any]
# From a widget's state and its buffers in base64, to the data of each output that stands for it.
StandIn = Callable[[JsonObject, Mapping[str, str]], list[dict[str, str]]]


class Output(TypedDict, total=False):
    output_type: str
    data: JsonObject
    metadata: JsonObject


class Cell(TypedDict, total=False):
    outputs: list[Output]


class Notebook(TypedDict, total=False):
    cells: list[Cell]
    metadata: JsonObject


class Buffer(TypedDict):
    path: list[str]
    data: str


class WidgetModel(TypedDict, total=False):
    state: JsonObject
    buffers: list[Buffer]


def add_stand_ins(
    notebook: Notebook,
    stand_ins: Mapping[str, StandIn],
    *,
    keep_state: bool = True,
    earlier: Notebook | None = None,
) -> None:
    """Change `notebook` in place. Progress bars go, as does the state of unshown widgets.

    `stand_ins` has a function for each anywidget id. A panel needs none. A widget whose state is
    gone keeps the copies that it has, here or in `earlier`, the file that is being replaced.
    """
    metadata = notebook.get("metadata", {})
    saved_state = (metadata.get("widgets") or {}).get(STATE, {})
    models: dict[str, WidgetModel] = saved_state.get("state", {})
    old_copies = _copies_in(earlier or {}) | _copies_in(notebook)

    def copies_of(name: str) -> list[Output]:
        return _new_copies(name, models, stand_ins) or old_copies.get(name, [])

    live = set(models) if keep_state else set()
    for cell in notebook.get("cells", []):
        if cell.get("outputs"):
            cell["outputs"] = list(_lasting_outputs(cell["outputs"], live, copies_of))
    for name in models.keys() - _shown_widgets(notebook, models):
        del models[name]
    if not keep_state:
        metadata.pop("widgets", None)


def _outputs(notebook: Notebook) -> list[Output]:
    return [output for cell in notebook.get("cells", []) for output in cell.get("outputs", [])]


def _original(output: Output) -> str | None:
    """The widget of which `output` is a copy, if it is one."""
    return output.get("metadata", {}).get(COPY_OF)


def _copies_in(notebook: Notebook) -> dict[str, list[Output]]:
    """Each widget's copies: one of each kind, though the widget may be shown twice."""
    copies: dict[str, dict[str, Output]] = defaultdict(dict)
    for output in _outputs(notebook):
        name = _original(output)
        if name:
            kind = min(output["data"])
            copies[name][kind] = output
    return {name: list(by_kind.values()) for name, by_kind in copies.items()}


def _shown_widgets(notebook: Notebook, models: Mapping[str, WidgetModel]) -> set[str]:
    """The widgets that an output shows, and all that are inside them."""
    bundles = [output.get("data", {}) for output in _outputs(notebook)]
    waiting = {data[VIEW]["model_id"] for data in bundles if VIEW in data}
    shown = set()
    while waiting:
        name = waiting.pop()
        shown.add(name)
        state = json.dumps(models.get(name, {}).get("state"))
        waiting |= set(MODEL_REFERENCE.findall(state)) - shown
    return shown


def _lasting_outputs(
    outputs: list[Output], live: set[str], copies_of: Callable[[str], list[Output]]
) -> Iterator[Output]:
    """A cell's outputs, each widget followed by its copies. Those in `live` keep their view."""
    copied = set()
    for output in outputs:
        if _is_progress_bar(output) or _original(output) in copied:
            continue
        if VIEW not in output.get("data", {}):
            yield output
            continue
        name = output["data"][VIEW].get("model_id")
        copied.add(name)
        copies = copies_of(name)
        if name in live:
            yield _without(output, "image/png") if copies else output
        elif not copies:
            yield _without(output, VIEW)
        yield from copies


def _is_progress_bar(output: Output) -> bool:
    """Whether `output` is a bar of ours that has cleared itself, or tqdm's widget."""
    data = output.get("data")
    if data is None:
        return False
    if VIEW in data:
        text = "".join(data.get("text/plain", ""))  # a string, or a list of lines
        return TQDM_BAR.search(text) is not None
    return not data


def _without(output: Output, mime_type: str) -> Output:
    data = {kind: value for kind, value in output["data"].items() if kind != mime_type}
    return {**output, "data": data}


def _new_copies(
    name: str, models: Mapping[str, WidgetModel], stand_ins: Mapping[str, StandIn]
) -> list[Output]:
    state = models.get(name, {}).get("state", {})
    widget_id = state.get("_anywidget_id", "")
    if widget_id in stand_ins:
        bundles = stand_ins[widget_id](state, _buffers(models[name]))
    elif PANEL_CLASS in state.get("_dom_classes", ()):
        bundles = _panel_stand_in(state, models)
    else:
        return []
    metadata = {COPY_OF: name, "image/png": {"width": PICTURE_WIDTH}}
    return [Output(output_type="display_data", data=data, metadata=metadata) for data in bundles]


def _panel_stand_in(state: JsonObject, models: Mapping[str, WidgetModel]) -> list[dict[str, str]]:
    """A panel's last child is a hidden picture of it, whose tooltip is its text."""
    last_child = state["children"][-1].removeprefix("IPY_MODEL_")
    snapshot = models.get(last_child, {})
    picture = _buffers(snapshot).get("value")
    if not picture:
        return []
    return [{"image/png": picture, "text/plain": snapshot["state"].get("tooltip") or ""}]


def _buffers(model: WidgetModel) -> dict[str, str]:
    return {buffer["path"][0]: buffer["data"] for buffer in model.get("buffers", [])}
