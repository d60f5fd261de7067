"""What the widgets share."""

import base64
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any
from weakref import WeakSet

import ipywidgets as widgets

from kit.display.pictures import PICTURE_WIDTH
from kit.display.progress import in_notebook
from kit.display.summaries import as_plain_text
from kit.errors import KitError

PANEL_CLASS = "kit-panel"
# While a panel shows, this hides the picture that follows it in a saved notebook.
HIDE_PICTURE = (
    f'<style>.jp-OutputArea-child:has(.{PANEL_CLASS}) + .jp-OutputArea-child:has(img[width="{PICTURE_WIDTH}"]) '
    "{ display: none }</style>"
)
_MADE_IN_CELL: dict[
    str, tuple[str, WeakSet[Any]]
] = {}  # by a cell's id: its latest run, and that run's widgets


def close_on_rerun(widget: Any) -> None:
    """Close the widgets that an earlier run of the running cell made. ipywidgets would keep them alive for ever."""
    request = sys.modules["IPython"].get_ipython().get_parent() if in_notebook() else {}
    if cell := request.get("metadata", {}).get("cellId"):
        run, made = _MADE_IN_CELL.get(cell, ("", WeakSet()))
        if run != request["header"]["msg_id"]:
            for old in list(made):
                old.close()
            _MADE_IN_CELL[cell] = request["header"]["msg_id"], WeakSet()
        _MADE_IN_CELL[cell][1].add(widget)


class Panel(widgets.VBox):
    """Controls and pictures, over a status line. Jupyter hides a callback's exception, so the line shows it."""

    def __init__(self, refresh: Callable[[], None]) -> None:
        super().__init__()
        self.status = widgets.HTML()
        self.snapshot = widgets.Image(
            format="png", layout={"display": "none"}
        )  # what a saved notebook keeps
        self.add_class(PANEL_CLASS)
        close_on_rerun(self)
        self._inherited = {*vars(self), "_inherited"}
        self._refresh, self._held = refresh, False

    def show(self, *parts: Any) -> None:
        self.children = [
            *parts,
            widgets.HTML(HIDE_PICTURE, layout={"display": "none"}),
            self.snapshot,
        ]

    def follow(self, *controls: Any) -> None:
        for control in controls:
            control.observe(self._on_change, "value")

    def button(self, description: str, action: Callable[[], None]) -> Any:
        def on_click(_: object) -> None:
            with self.changing():
                action()

        button = widgets.Button(description=description, layout={"width": "auto"})
        button.on_click(on_click)
        return button

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Change any number of controls inside the block, and redraw once at its end."""
        if self.comm is None:
            raise KitError("This widget is closed. Make a new one.")
        if self._held:
            yield
            return
        self._held = True
        try:
            try:
                yield
            finally:
                self._refresh()
            self.say("")
        except KitError as error:
            self.say(str(error))
        except KeyboardInterrupt:
            self.say("Interrupted.")
        except Exception as error:
            self.say(f"{type(error).__name__}: {error}")
            raise
        finally:
            self._held = False

    def say(self, message: str) -> None:
        self.status.value = message and as_plain_text(f"<b>{escape(message)}</b>")

    def close(self) -> None:
        """Remove the widget, and drop its private attributes, which may hold a model. Public results stay."""
        close_parts(self)
        super().close()
        for name in vars(self).keys() - getattr(self, "_inherited", vars(self)):
            if name.startswith("_") and name != "_repr_mimebundle_":
                delattr(self, name)

    def _repr_mimebundle_(self, **options: object) -> dict[str, object]:
        return with_picture(super()._repr_mimebundle_(**options), self.snapshot.value or None)

    def _on_change(self, _: object) -> None:
        with self.changing():
            pass

    def __repr__(self) -> str:
        return f"{type(self).__name__} widget: run the notebook to use it."


def with_picture(data: dict[str, object], png: bytes | None) -> dict[str, object]:
    """A widget's output, with a picture to show wherever the widget cannot run."""
    return data if png is None else data | {"image/png": base64.b64encode(png).decode()}


def close_parts(widget: object, *others: Any) -> None:
    """Close what is inside `widget`, and `others`. ipywidgets keeps each alive until then, with its callbacks."""
    for part in [*_parts(widget), *others, *(part for other in others for part in _parts(other))]:
        part.close()


def _parts(widget: Any) -> Iterator[Any]:
    for value in (
        widget._trait_values.values()
    ):  # not `getattr`, which would make a layout that nobody asked for
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, widgets.Widget):
                yield part
                yield from _parts(part)


def row(*controls: Any) -> Any:
    return widgets.HBox(controls, layout={"flex_flow": "row wrap", "align_items": "center"})


def compact(width: int) -> dict[str, object]:
    """Keywords for a control `width` pixels wide whose label is never cut."""
    return {
        "layout": {"width": f"{width}px", "margin": "2px 14px 2px 0"},
        "style": {"description_width": "initial"},
    }
