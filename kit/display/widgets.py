"""What the widgets share."""

import base64
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from weakref import WeakSet

import ipywidgets as widgets
from traitlets import Bunch

from kit.display.pictures import PICTURE_WIDTH
from kit.display.progress import in_notebook
from kit.display.summaries import as_plain_text
from kit.errors import KitError

PANEL_CLASS = "kit-panel"
# While a panel shows, this hides the picture that follows it in a saved notebook.
HIDE_PICTURE = (
    f"<style>.jp-OutputArea-child:has(.{PANEL_CLASS}) + "
    f'.jp-OutputArea-child:has(img[width="{PICTURE_WIDTH}"]) {{ display: none }}</style>'
)
MimeBundle = dict[str, str | dict[str, str | int]]


@dataclass(frozen=True)
class _CellRun:
    request_id: str
    made: WeakSet[widgets.Widget] = field(default_factory=WeakSet)


_LATEST_RUNS: dict[str, _CellRun] = {}  # by a cell's id


def close_on_rerun(widget: widgets.Widget) -> None:
    """Close what an earlier run of the running cell made, which ipywidgets would keep for ever."""
    if not in_notebook():
        return
    request = sys.modules["IPython"].get_ipython().get_parent()
    cell = request.get("metadata", {}).get("cellId")
    if not cell:
        return
    this_run = _CellRun(request["header"]["msg_id"])
    latest = _LATEST_RUNS.setdefault(cell, this_run)
    if latest.request_id != this_run.request_id:
        for old in list(latest.made):
            old.close()
        _LATEST_RUNS[cell] = this_run
    _LATEST_RUNS[cell].made.add(widget)


class Panel(widgets.VBox):
    """Controls and pictures, over a status line that shows the exceptions which Jupyter hides."""

    def __init__(self, refresh: Callable[[], None]) -> None:
        super().__init__()
        self.status = widgets.HTML()
        # What a saved notebook keeps.
        self.snapshot = widgets.Image(format="png", layout={"display": "none"})
        self.add_class(PANEL_CLASS)
        close_on_rerun(self)
        self._inherited = {*vars(self), "_inherited"}
        self._refresh = refresh
        self._held = False

    def show(self, *parts: widgets.Widget) -> None:
        style = widgets.HTML(HIDE_PICTURE, layout={"display": "none"})
        self.children = [*parts, style, self.snapshot]

    def follow(self, *controls: widgets.Widget) -> None:
        for control in controls:
            control.observe(self._on_change, "value")

    def button(self, description: str, action: Callable[[], None]) -> widgets.Button:
        def on_click(_: widgets.Button) -> None:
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
        self.status.value = as_plain_text(f"<b>{escape(message)}</b>") if message else ""

    def close(self) -> None:
        """Remove the widget and its private attributes, which may hold a model. Results stay."""
        close_parts(self)
        super().close()
        # ipywidgets also closes a widget whose construction failed.
        inherited = getattr(self, "_inherited", vars(self))
        for name in vars(self).keys() - inherited:
            if name.startswith("_") and name != "_repr_mimebundle_":
                delattr(self, name)

    def _repr_mimebundle_(self, **options: Sequence[str] | None) -> MimeBundle:
        return with_picture(super()._repr_mimebundle_(**options), self.snapshot.value)

    def _on_change(self, _: Bunch) -> None:
        with self.changing():
            pass

    def __repr__(self) -> str:
        return f"{type(self).__name__} widget: run the notebook to use it."


def with_picture(data: MimeBundle, png: bytes | None) -> MimeBundle:
    """A widget's output, with a picture to show wherever the widget cannot run."""
    if not png:
        return data
    return data | {"image/png": base64.b64encode(png).decode()}


def close_parts(widget: widgets.Widget, *others: widgets.Widget) -> None:
    """Close what is inside `widget`, and `others`. Until then ipywidgets keeps each alive."""
    parts = [*_parts(widget), *others]
    for other in others:
        parts += _parts(other)
    for part in parts:
        part.close()


def _parts(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    # Not `getattr`, which would make a layout that nobody asked for.
    for value in widget._trait_values.values():
        items = value if isinstance(value, tuple) else [value]
        for item in items:
            if isinstance(item, widgets.Widget):
                yield item
                yield from _parts(item)


def row(*controls: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(controls, layout={"flex_flow": "row wrap", "align_items": "center"})


def compact(width: int) -> dict[str, dict[str, str]]:
    """Keywords for a control `width` pixels wide whose label is never cut."""
    return {
        "layout": {"width": f"{width}px", "margin": "2px 14px 2px 0"},
        "style": {"description_width": "initial"},
    }
