"""The attention explorer: an overview of heads, a zoomable map and shaded text, linked."""

from typing import Any
from unittest.mock import patch

import ipywidgets as widgets
import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kit.errors import KitError, check_choice, check_index
from kit.views.figures import SCORE_LABELS
from kit.views.widgets import Panel, compact, row

HELP = "Click a head to open it. On the map, click to pick a query, and drag to zoom in."
MARK = "#009E73"
NARROWEST = 8
DRAG_PIXELS = 5

# Fixed places, since a layout engine would double the time of a redraw.
HEADS, HEADS_BAR = (0.055, 0.22, 0.215, 0.71), (0.28, 0.22, 0.012, 0.71)
MAP, MAP_BAR = (0.49, 0.22, 0.40, 0.71), (0.902, 0.22, 0.012, 0.71)


class Explorer(Panel):
    """Each control is an attribute, so `explorer.head.value = 3` does what a click does."""

    def __init__(self, view: Any, layer: int | None, head: int, score: str) -> None:
        super().__init__(self._redraw)
        self._views = {"change": view, **view.sides} if view.sides else {"": view}
        scores, length = view.scores(), len(view.tokens)
        layers, heads = scores["layer"].unique().tolist(), scores["head"].unique().tolist()
        if layer is not None and (layer := check_index("layer", layer, view.depth)) not in layers:
            raise KitError(f"This trace has layers {layers}, and not layer {layer!r}.")
        score, head = check_choice("score", score, SCORE_LABELS), check_index("head", head, len(heads))

        self.side = widgets.Dropdown(description="show", options=list(self._views), **compact(140))
        self.score = widgets.Dropdown(description="score", options=list(SCORE_LABELS), value=score, **compact(150))
        self.layer = widgets.Dropdown(description="layer", options=layers, value=layer or layers[0], **compact(100))
        self.head = widgets.Dropdown(description="head", options=heads, value=head, **compact(100))
        self.mode = widgets.Dropdown(description="pool", options=["max", "mean"], **compact(120))
        self.log_scale = widgets.Checkbox(description="log colour", indent=False, **compact(100))
        self.query = widgets.BoundedIntText(description="query", value=length - 1, max=length - 1, **compact(140))
        self.rows, self.cols = (
            widgets.IntRangeSlider(
                description=name, value=(0, length - 1), max=length - 1, continuous_update=False, **compact(330)
            )
            for name in ("queries", "keys")
        )
        self.text = widgets.HTML()
        self.figure = Figure(figsize=(10, 5.2), dpi=90)
        self._heads, self._heads_bar, self._map, self._map_bar = map(
            self.figure.add_axes, (HEADS, HEADS_BAR, MAP, MAP_BAR)
        )
        self._drawn: dict[Any, Any] = {}
        self._marks: list[Any] = []
        self._pressed: Any = None
        self.canvas = self._make_canvas()

        choices = [self.score, self.layer, self.head, self.mode, self.log_scale, self.query]
        zooms = {"zoom in": 0.25, "zoom out": 4, "whole text": length}
        buttons = [self.button(name, lambda by=by: self.zoom(by)) for name, by in zooms.items()]  # type: ignore[misc]
        self.follow(self.side, *choices, self.rows, self.cols)
        self.children = [
            row(*([self.side] if view.sides else []), *choices),
            row(self.rows, self.cols, *buttons),
            widgets.Label(HELP),
            self.canvas,
            self.status,
            self.text,
        ]
        self._redraw()

    def zoom(self, by: float) -> None:
        """Multiply the map's extent by `by`, about the query and the key that it weighs most within view."""
        text = self._views[self.side.value].shade(self.layer.value, self.head.value, self.query.value)
        length = self.query.max + 1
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

    def _make_canvas(self) -> Any:
        """ipympl's canvas, made by hand so that the user's matplotlib backend stays as it is."""
        with patch.object(matplotlib, "use"):  # which ipympl calls when it is imported
            from ipympl.backend_nbagg import Canvas, FigureManager

        canvas = Canvas(self.figure)
        FigureManager(canvas, 0)
        canvas.header_visible = canvas.footer_visible = canvas.toolbar_visible = canvas.resizable = False
        canvas.mpl_connect("button_press_event", self._on_press)
        canvas.mpl_connect("motion_notify_event", self._on_move)
        canvas.mpl_connect("button_release_event", self._on_release)
        return canvas

    def _on_press(self, event: Any) -> None:
        self._pressed = event if event.inaxes is self._map else None
        if event.inaxes is self._heads:
            with self.changing():
                self.layer.index = min(max(round(event.ydata), 0), len(self.layer.options) - 1)
                self.head.index = min(max(round(event.xdata), 0), len(self.head.options) - 1)

    def _on_move(self, event: Any) -> None:
        if self._pressed is not None and event.inaxes is self._map:
            x, y = self._pressed.xdata, self._pressed.ydata
            self._marks[-1].set_bounds(x, y, event.xdata - x, event.ydata - y)
            self.canvas.draw_idle()

    def _on_release(self, event: Any) -> None:
        start, self._pressed = self._pressed, None
        if start is None:
            return
        key, query = self._map.transData.inverted().transform((event.x, event.y))  # also outside the axes
        with self.changing():
            if max(abs(event.x - start.x), abs(event.y - start.y)) < DRAG_PIXELS:
                self.query.value = round(start.ydata)
                return
            for slider, ends in ((self.rows, (start.ydata, query)), (self.cols, (start.xdata, key))):
                slider.value = sorted(min(max(round(end), slider.lower), slider.upper) for end in ends)

    def _redraw(self) -> None:
        view, layer, head = self._views[self.side.value], self.layer.value, self.head.value
        rows, cols = (slice(slider.lower, slider.upper + 1) for slider in (self.rows, self.cols))
        while self._marks:
            self._marks.pop().remove()
        self._draw(self._heads, self._heads_bar, view.plot_heads, self.score.value)
        options = {"mode": self.mode.value, "log": self.log_scale.value}
        self._draw(self._map, self._map_bar, view.plot_map, layer, head, rows, cols, **options)

        outline: dict[str, Any] = {"fill": False, "edgecolor": MARK}
        self._marks = [
            self._heads.add_patch(Rectangle((head - 0.5, self.layer.index - 0.5), 1, 1, linewidth=2.5, **outline)),
            self._map.add_patch(
                Rectangle((cols.start - 1, self.query.value - 0.5), cols.stop - cols.start + 1, 1, **outline)
            ),
            self._map.add_patch(Rectangle((0, 0), 0, 0, linestyle="--", **outline)),  # the box being dragged
        ]
        self.text.value = view.shade(layer, head, self.query.value)._repr_html_()
        self.canvas.draw_idle()

    def _draw(self, ax: Any, bar: Any, plot: Any, *args: Any, **options: Any) -> None:
        """Call `plot` on fresh axes, unless they show that already."""
        if self._drawn.pop(ax, None) != (plot, args, options):
            ax.clear()
            bar.clear()
            bar.set_axes_locator(None)  # each colour bar would wrap the last one's
            plot(*args, **options, ax=ax, cax=bar)
        self._drawn[ax] = (plot, args, options)
