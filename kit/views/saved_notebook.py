"""Make a notebook's widgets outlive the kernel. `kit lab` loads this module, and applies it at every save.

Saved widget state is not enough. JupyterLab reads it only once a kernel has started, and drops it at the next save.
An HTML export fetches the widgets' code from the internet. So each explorer gets a second output, which draws the
same view by itself and hides while the widget shows.
"""

import re
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from kit.views.front_end import saved_explorer

VIEW = "application/vnd.jupyter.widget-view+json"
STATE = "application/vnd.jupyter.widget-state+json"
COPY_OF = "kit_copy_of"
NOTE = "This view was saved with the notebook. Run the cell to see other heads, and exact weights anywhere."
TQDM_BAR = re.compile(r"\[\d+:\d\d.*(/s|s/\w+)\]$")


def keep_widgets_visible(notebook: MutableMapping[str, Any], *, keep_state: bool = True) -> None:
    """Change `notebook` in place. A widget with no saved state gives way to its picture, and progress bars go."""
    metadata = notebook.get("metadata", {})
    models = (metadata.get("widgets") or {}).get(STATE, {}).get("state", {})
    for cell in notebook.get("cells", []):
        if cell.get("outputs"):
            cell["outputs"] = list(_lasting_outputs(cell["outputs"], models, keep_state))
    if not keep_state:
        metadata.pop("widgets", None)


def _lasting_outputs(outputs: list[Any], models: Mapping[str, Any], keep_state: bool) -> Iterator[object]:
    copied = set()
    for output in outputs:
        data = output.get("data")
        if data == {} or output.get("metadata", {}).get(COPY_OF) in copied:
            continue  # a progress bar of ours that has cleared itself, or a copy that a newer one has replaced
        if data is None or VIEW not in data:
            yield output
            continue
        if TQDM_BAR.search("".join(data.get("text/plain", ""))):
            continue
        model = models.get(model_id := data[VIEW].get("model_id"))
        if model is None or not keep_state:
            del data[VIEW]
        yield output
        if model is not None and model["state"].get("_anywidget_id") == "kit.views.explorer.Explorer":
            copied.add(model_id)
            yield {"output_type": "display_data", "data": _copy(model), "metadata": {COPY_OF: model_id}}


def _copy(model: Mapping[str, Any]) -> dict[str, str]:
    buffers = {buffer["path"][0]: buffer["data"] for buffer in model["buffers"]}
    packets = [buffers[name] for name in ("about", "overview", "detail", "row") if buffers.get(name)]
    return {"text/html": saved_explorer(model["state"]["view"], packets, NOTE)}


def _load_jupyter_server_extension(server: Any) -> None:
    def before_saving(model: Mapping[str, Any], **_: object) -> None:
        if model.get("type") == "notebook":
            keep_widgets_visible(model["content"])

    server.contents_manager.register_pre_save_hook(before_saving)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]
