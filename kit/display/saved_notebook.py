"""Make a notebook's widgets outlive the kernel.

Saved widget state is not enough. JupyterLab reads it only once a kernel has started, and drops it at the next save.
An HTML export fetches the widgets' code from the internet. So each widget's output is followed by copies of its
present state: a picture, and for an explorer a script that draws the same view. Styles show only the best that runs.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from kit.display.pictures import PICTURE_WIDTH
from kit.display.widgets import PANEL_CLASS

VIEW = "application/vnd.jupyter.widget-view+json"
STATE = "application/vnd.jupyter.widget-state+json"
COPY_OF = "kit_copy_of"
TQDM_BAR = re.compile(r"\[\d+:\d\d.*(/s|s/\w+)\]$")
Output = dict[str, Any]
# From a widget's state and its buffers in base64, to the data of each output that stands for it.
StandIn = Callable[[Mapping[str, Any], Mapping[str, str]], list[dict[str, str]]]


def add_stand_ins(
    notebook: MutableMapping[str, Any],
    stand_ins: Mapping[str, StandIn],
    *,
    keep_state: bool = True,
    earlier: Mapping[str, Any] | None = None,
) -> None:
    """Change `notebook` in place. Progress bars go, and so does the state of widgets that no output shows.

    `stand_ins` has a function for each anywidget id. A panel needs none.
    A widget whose state is gone keeps the copies that it has, here or in `earlier`, the file that is being replaced.
    """
    metadata = notebook.get("metadata", {})
    models = (metadata.get("widgets") or {}).get(STATE, {}).get("state", {})
    copies = _copies_in(earlier or {}) | _copies_in(notebook)
    for cell in notebook.get("cells", []):
        if cell.get("outputs"):
            cell["outputs"] = list(
                _lasting_outputs(cell["outputs"], models, copies, stand_ins, keep_state)
            )
    shown = [
        output["data"][VIEW]["model_id"]
        for output in _outputs(notebook)
        if VIEW in output.get("data", {})
    ]
    for name in shown:  # the list grows as it is read
        shown += sorted(
            set(re.findall(r"IPY_MODEL_([\w-]+)", json.dumps(models.get(name, {}).get("state"))))
            - set(shown)
        )
    for name in models.keys() - shown:
        del models[name]
    if not keep_state:
        metadata.pop("widgets", None)


def _outputs(notebook: Mapping[str, Any]) -> list[Output]:
    return [output for cell in notebook.get("cells", []) for output in cell.get("outputs", [])]


def _copies_in(notebook: Mapping[str, Any]) -> dict[str, list[Output]]:
    copies = defaultdict[str, dict[str, Output]](
        dict
    )  # one of each kind, though a widget may be shown twice
    for output in _outputs(notebook):
        if name := output.get("metadata", {}).get(COPY_OF):
            copies[name][min(output["data"])] = output
    return {name: list(kinds.values()) for name, kinds in copies.items()}


def _lasting_outputs(
    outputs: list[Output],
    models: Mapping[str, Any],
    copies: Mapping[str, list[Output]],
    stand_ins: Mapping[str, StandIn],
    keep_state: bool,
) -> Iterator[Output]:
    copied = set()
    for output in outputs:
        data = output.get("data")
        if data == {} or output.get("metadata", {}).get(COPY_OF) in copied:
            continue  # a progress bar of ours that has cleared itself, or a copy that has been written again
        if data is None or VIEW not in data:
            yield output
        elif not TQDM_BAR.search("".join(data.get("text/plain", ""))):
            copied.add(name := data[VIEW].get("model_id"))
            fresh = _new_copies(name, models, stand_ins) or copies.get(name, [])
            if name in models and keep_state:
                yield {
                    **output,
                    "data": {
                        kind: x for kind, x in data.items() if kind != "image/png" or not fresh
                    },
                }
            elif not fresh:
                yield {**output, "data": {kind: x for kind, x in data.items() if kind != VIEW}}
            yield from fresh


def _new_copies(
    name: str, models: Mapping[str, Any], stand_ins: Mapping[str, StandIn]
) -> list[Output]:
    state = models.get(name, {}).get("state", {})
    stand_in = stand_ins.get(state.get("_anywidget_id"))
    bundles = []
    if stand_in is not None:
        bundles = stand_in(state, _buffers(models[name]))
    elif PANEL_CLASS in state.get("_dom_classes", ()):
        snapshot = models.get(state["children"][-1].removeprefix("IPY_MODEL_"), {})
        if encoded := _buffers(snapshot).get("value"):
            bundles = [{"image/png": encoded, "text/plain": snapshot["state"].get("tooltip") or ""}]
    metadata = {COPY_OF: name, "image/png": {"width": PICTURE_WIDTH}}
    return [{"output_type": "display_data", "data": data, "metadata": metadata} for data in bundles]


def _buffers(model: Mapping[str, Any]) -> dict[str, Any]:
    return {buffer["path"][0]: buffer["data"] for buffer in model.get("buffers", [])}
