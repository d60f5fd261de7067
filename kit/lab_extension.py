"""The Jupyter server extension with which `kit lab` keeps widgets visible in saved notebooks."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kit.display.saved_notebook import JsonObject, Notebook, add_stand_ins
from kit.tracing.explorer.stand_in import WIDGET_ID, explorer_stand_in

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp
    from jupyter_server.services.contents.manager import ContentsManager

keep_widgets_visible = partial(add_stand_ins, stand_ins={WIDGET_ID: explorer_stand_in})


def _load_jupyter_server_extension(server: "ServerApp") -> None:
    def before_saving(model: JsonObject, path: str, **_: "ContentsManager") -> None:
        if model.get("type") == "notebook":
            earlier = _read_notebook(Path(server.root_dir, path.lstrip("/")))
            keep_widgets_visible(model["content"], earlier=earlier)

    server.contents_manager.register_pre_save_hook(before_saving)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _read_notebook(path: Path) -> Notebook | None:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
