"""The Jupyter server extension with which `kit lab` keeps widgets visible in saved notebooks."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kit.display.saved_notebook import add_stand_ins
from kit.tracing.explorer.stand_in import WIDGET_ID, explorer_stand_in

keep_widgets_visible = partial(add_stand_ins, stand_ins={WIDGET_ID: explorer_stand_in})


def _load_jupyter_server_extension(server: Any) -> None:
    def before_saving(model: Mapping[str, Any], path: str, **_: object) -> None:
        if model.get("type") == "notebook":
            earlier = None
            with suppress(OSError, ValueError):
                earlier = json.loads(Path(server.root_dir, path.lstrip("/")).read_bytes())
            keep_widgets_visible(model["content"], earlier=earlier)

    server.contents_manager.register_pre_save_hook(before_saving)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]
