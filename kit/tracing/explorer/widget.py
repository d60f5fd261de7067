"""The attention explorer as a widget. The browser draws it, and the kernel sends it tiles of the map."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import ipywidgets as widgets
import traitlets
from anywidget import AnyWidget
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kit.display.figures import as_png, colour, new_figure
from kit.display.widgets import close_on_rerun, close_parts, with_picture
from kit.errors import KitError, check_number
from kit.tracing.explorer.front_end import SCRIPT, STYLE
from kit.tracing.explorer.packets import (
    EDGE_SCORE,
    EXACT_TOKENS,
    about_packet,
    edge_packet,
    opening_controls,
    tile_packet,
)
from kit.tracing.explorer.stand_in import WIDGET_ID

CONTROLS = (
    "side",
    "score",
    "layer",
    "head",
    "mode",
    "log_scale",
    "query",
    "key",
    "shade",
    "rows",
    "cols",
)
NARROWEST = 8


class Explorer(AnyWidget):
    """Each of `CONTROLS` is an attribute, so `explorer.head.value = 3` does what a click does.

    `rows` and `cols` hold the first and last query and key in view. `shade` is "row" to shade the text by what
    the query looks at, or "column" by who looks at the key. `close()` frees the trace, and so does running the
    explorer's cell again.
    """

    _esm, _css = SCRIPT, STYLE

    view = traitlets.Dict().tag(sync=True)  # the value of each control
    message = traitlets.Unicode().tag(sync=True)
    about = traitlets.Bytes().tag(sync=True)
    overview = traitlets.Bytes().tag(sync=True)
    detail = traitlets.Bytes().tag(sync=True)
    row = traitlets.Bytes().tag(sync=True)
    column = traitlets.Bytes().tag(sync=True)
    edge = traitlets.Bytes().tag(sync=True)

    def __init__(self, view: Any, layer: int | None, head: int, score: str) -> None:
        first, scores, last = (
            opening_controls(view, layer, head, score),
            view.scores(),
            len(view.tokens) - 1,
        )
        sides = {"change": view, **view.sides} if view.sides else {"": view}
        super().__init__(about=about_packet(sides), view=first, _anywidget_id=WIDGET_ID)
        self._sides, self._changing = sides, False
        self._sent: dict[str, Any] = {}
        close_on_rerun(self)

        # The front end draws controls of its own. These check the values, and are what Python code sets.
        def choice(name: str, options: Iterable[object]) -> Any:
            return widgets.Dropdown(description=name, options=list(options), value=first[name])

        self.side, self.score = choice("side", sides), choice("score", [*view.labels, EDGE_SCORE])
        self.layer, self.head = (
            choice(name, scores[name].unique().tolist()) for name in ("layer", "head")
        )
        self.mode, self.shade = choice("mode", ["max", "mean"]), choice("shade", ["row", "column"])
        self.log_scale = widgets.Checkbox(description="log colour")
        self.query, self.key = (
            widgets.BoundedIntText(first[name], max=last) for name in ("query", "key")
        )
        self.rows, self.cols = (
            widgets.IntRangeSlider(value=first[name], max=last) for name in ("rows", "cols")
        )
        for name in CONTROLS:
            getattr(self, name).observe(self._update, "value")
        self._update()
        self.observe(self._follow_browser, "view")

    @property
    def figure(self) -> Figure:
        """The grid of heads and the map as they are now, drawn with matplotlib."""
        figure, layer, head = new_figure(9, 3.8), self.layer.value, self.head.value
        heads, heads_bar, weights, weights_bar = figure.subplots(1, 4, width_ratios=[12, 1, 24, 1])
        rows, cols = (slice(slider.lower, slider.upper + 1) for slider in (self.rows, self.cols))
        self._shown.plot_heads(
            "entropy" if self.score.value == EDGE_SCORE else self.score.value,
            ax=heads,
            cax=heads_bar,
        )
        options: dict[str, Any] = {"mode": self.mode.value, "log": self.log_scale.value}
        self._shown.plot_map(layer, head, rows, cols, **options, ax=weights, cax=weights_bar)
        heads.add_patch(
            Rectangle(
                (head - 0.5, self.layer.index - 0.5), 1, 1, fill=False, color=colour(2), lw=2.5
            )
        )
        return figure

    @property
    def text(self) -> SimpleNamespace:
        """Its `value` is the shaded text of the current query, as HTML."""
        shaded = self._shown.shade(self.layer.value, self.head.value, self.query.value)
        return SimpleNamespace(value=shaded._repr_html_())

    @property
    def status(self) -> SimpleNamespace:
        """Its `value` is the error that the last change in the browser caused, or an empty string."""
        return SimpleNamespace(value=self.message)

    def zoom(self, by: float) -> None:
        """Multiply the map's extent by `by`, about the query and the key that it weighs most within view."""
        by, length = check_number("by", by, above=0), self.query.max + 1
        text = self._shown.shade(self.layer.value, self.head.value, self.query.value)
        (top, bottom), (left, right) = self.rows.value, self.cols.value
        in_view = abs(text.weights[left : right + 1])
        centres = (
            self.query.value if top <= self.query.value <= bottom else (top + bottom) // 2,
            left + int(in_view.argmax()) if len(in_view) else (left + right) // 2,
        )
        with self.changing():
            for slider, centre in zip((self.rows, self.cols), centres, strict=True):
                extent = min(length, max(NARROWEST, round((slider.upper - slider.lower + 1) * by)))
                start = min(max(centre - extent // 2, 0), length - extent)
                slider.value = (start, start + extent - 1)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Change any number of controls inside the block, and compute tiles once at its end."""
        outer, self._changing = self._changing, True
        try:
            yield
        finally:
            self._changing = outer
        self._update()

    def close(self) -> None:
        """Remove the widget, and let go of its trace."""
        self._sides = {}
        close_parts(self, *(vars(self)[name] for name in CONTROLS if name in vars(self)))
        super().close()

    @property
    def _shown(self) -> Any:
        if not self._sides:
            raise KitError("This explorer is closed. Call view.explore() for a new one.")
        return self._sides[self.side.value]

    def _follow_browser(self, change: Any) -> None:
        if self._changing or change.new == self._values():
            return
        # Jupyter hides a callback's exception, so the widget shows it.
        try:
            with self.changing():
                for name, value in change.new.items():
                    getattr(self, name).value = value
        except (Exception, KeyboardInterrupt) as error:
            self.message = f"{type(error).__name__}: {error}"

    def _values(self) -> dict[str, object]:
        """With lists for ranges, as they come from the browser."""
        values = {name: getattr(self, name).value for name in CONTROLS}
        return values | {"rows": list(values["rows"]), "cols": list(values["cols"])}

    def _update(self, _: object = None) -> None:
        """Send the controls' values, and each tile that the browser does not have yet."""
        if self._changing:
            return
        view, query, whole = self._shown, self.query.value, (0, self.query.max)
        head, region = (
            (self.side.value, self.layer.value, self.head.value),
            (self.rows.value, self.cols.value),
        )
        tiles: dict[str, tuple[Any, ...]] = {"row": (*head, "max", (query, query), (0, query))}
        if self.score.value == EDGE_SCORE:
            tiles["edge"] = (self.side.value, query, self.key.value)
        if self.shade.value == "column":
            tiles["column"] = (
                *head,
                "max",
                (self.key.value, self.query.max),
                (self.key.value, self.key.value),
            )
        if region != (whole, whole) and len(view.tokens) > EXACT_TOKENS:
            tiles["detail"] = (*head, self.mode.value, *region)
        tiles["overview"] = (
            *head,
            self.mode.value,
            whole,
            whole,
        )  # last, since it takes the longest
        self.view, self.message = self._values(), ""
        for kind, tile in tiles.items():
            if self._sent.get(kind) != tile:
                setattr(
                    self, kind, (edge_packet if kind == "edge" else tile_packet)(view, kind, *tile)
                )
                self._sent[kind] = tile

    def _repr_mimebundle_(self, **options: Any) -> Any:
        if not self._sides:
            return {"text/plain": "A closed explorer."}
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return with_picture(data, as_png(self.figure)), metadata

    def __repr__(self) -> str:
        return "Explorer widget: run the notebook to use it."
