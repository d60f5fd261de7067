"""The attention explorer as a widget. The browser draws it from tiles that the kernel sends."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import ipywidgets as widgets
import traitlets
from anywidget import AnyWidget
from matplotlib.figure import Figure

from kit.display.figures import as_png, new_figure
from kit.display.widgets import MimeBundle, close_on_rerun, close_parts, with_picture
from kit.errors import KitError, check_number
from kit.tracing.explorer.controls import CONTROLS, EDGE_SCORE, main_side, opening_controls
from kit.tracing.explorer.front_end import SCRIPT, STYLE
from kit.tracing.explorer.packets import EXACT_TOKENS, EdgeInEveryHead, Tile, about_packet, as_slice
from kit.tracing.explorer.stand_in import WIDGET_ID
from kit.tracing.view_data import ViewData
from kit.tracing.view_plots import outline_head, plot_heads, plot_map

NARROWEST = 8


class Explorer(AnyWidget):
    """Each of `CONTROLS` is an attribute, so `explorer.head.value = 3` does what a click does.

    `rows` and `cols` hold the first and last query and key in view. `shade` is "row" to shade the
    text by what the query looks at, or "column" by who looks at the key. `close()` frees the trace,
    and so does running the explorer's cell again.
    """

    _esm = SCRIPT
    _css = STYLE

    view = traitlets.Dict().tag(sync=True)  # the value of each control
    message = traitlets.Unicode().tag(sync=True)  # the error that the browser's last change caused
    about = traitlets.Bytes().tag(sync=True)
    overview = traitlets.Bytes().tag(sync=True)
    detail = traitlets.Bytes().tag(sync=True)
    row = traitlets.Bytes().tag(sync=True)
    column = traitlets.Bytes().tag(sync=True)
    edge = traitlets.Bytes().tag(sync=True)

    def __init__(self, view: ViewData, layer: int | None, head: int, score: str) -> None:
        first = opening_controls(view, layer, head, score)
        sides = {main_side(view): view, **view.sides}
        super().__init__(about=about_packet(sides), view=first, _anywidget_id=WIDGET_ID)
        self._sides = sides
        self._changing = False
        self._sent: dict[str, Tile | EdgeInEveryHead] = {}  # by kind
        close_on_rerun(self)

        # The front end draws controls of its own. These check the values, and Python sets them.
        def choice(name: str, options: Iterable[str | int]) -> widgets.Dropdown:
            return widgets.Dropdown(description=name, options=list(options), value=first.get(name))

        scores = view.scores()
        last = len(view.tokens) - 1
        self.side = choice("side", sides)
        self.score = choice("score", [*view.labels, EDGE_SCORE])
        self.layer = choice("layer", scores["layer"].unique().tolist())
        self.head = choice("head", scores["head"].unique().tolist())
        self.mode = choice("mode", ["max", "mean"])
        self.shade = choice("shade", ["row", "column"])
        self.log_scale = widgets.Checkbox(description="log colour")
        self.query = widgets.BoundedIntText(first["query"], max=last)
        self.key = widgets.BoundedIntText(first["key"], max=last)
        self.rows = widgets.IntRangeSlider(value=first["rows"], max=last)
        self.cols = widgets.IntRangeSlider(value=first["cols"], max=last)
        for name in CONTROLS:
            getattr(self, name).observe(self._update, "value")
        self._update()
        self.observe(self._follow_browser, "view")

    @property
    def figure(self) -> Figure:
        """The grid of heads and the map as they are now, drawn with matplotlib."""
        figure = new_figure(9, 3.8)
        heads, heads_bar, weights, weights_bar = figure.subplots(1, 4, width_ratios=[12, 1, 24, 1])
        score = "entropy" if self.score.value == EDGE_SCORE else self.score.value
        plot_heads(self._shown, score, ax=heads, cax=heads_bar)
        outline_head(heads, self.layer.index, self.head.value)
        plot_map(
            self._shown,
            self.layer.value,
            self.head.value,
            rows=as_slice(self.rows.value),
            cols=as_slice(self.cols.value),
            mode=self.mode.value,
            log=self.log_scale.value,
            ax=weights,
            cax=weights_bar,
        )
        return figure

    def zoom(self, by: float) -> None:
        """Multiply the map's extent by `by`, about the query and its strongest key in view."""
        by = check_number("by", by, above=0)
        query = self.query.value
        top, bottom = self.rows.value
        left, right = self.cols.value
        weights = self._shown.shade(self.layer.value, self.head.value, query).weights
        in_view = abs(weights[left : right + 1])
        centre_row = query if top <= query <= bottom else (top + bottom) // 2
        centre_column = left + int(in_view.argmax()) if len(in_view) else (left + right) // 2
        with self.changing():
            _zoom_axis(self.rows, by, centre_row)
            _zoom_axis(self.cols, by, centre_column)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Change any number of controls inside the block, and compute tiles once at its end."""
        was_changing = self._changing
        self._changing = True
        try:
            yield
        finally:
            self._changing = was_changing
        self._update()

    def close(self) -> None:
        """Remove the widget, and let go of its trace."""
        self._sides = {}
        # ipywidgets also closes a widget whose construction failed.
        controls = [vars(self)[name] for name in CONTROLS if name in vars(self)]
        close_parts(self, *controls)
        super().close()

    @property
    def _shown(self) -> ViewData:
        if not self._sides:
            raise KitError("This explorer is closed. Call view.explore() for a new one.")
        return self._sides[self.side.value]

    def _follow_browser(self, change: traitlets.Bunch) -> None:
        if self._changing or change.new == self._values():
            return
        # Jupyter hides a callback's exception, so the widget shows it.
        try:
            with self.changing():
                for name, value in change.new.items():
                    getattr(self, name).value = value
        except (Exception, KeyboardInterrupt) as error:
            self.message = f"{type(error).__name__}: {error}"

    def _values(self) -> dict[str, str | int | list[int]]:
        """With lists for ranges, as they come from the browser."""
        values = {name: getattr(self, name).value for name in CONTROLS}
        return values | {"rows": list(self.rows.value), "cols": list(self.cols.value)}

    def _update(self, _: traitlets.Bunch | None = None) -> None:
        """Send the controls' values, and each packet that the browser does not have yet."""
        if self._changing:
            return
        view = self._shown
        self.view = self._values()
        self.message = ""
        for part in self._needed():
            if self._sent.get(part.kind) != part:
                setattr(self, part.kind, part.packet(view))
                self._sent[part.kind] = part

    def _needed(self) -> list[Tile | EdgeInEveryHead]:
        """What the browser needs for the present controls, with the slowest last."""
        head = self.side.value, self.layer.value, self.head.value
        query, key = self.query.value, self.key.value
        rows, cols = self.rows.value, self.cols.value
        last = self.query.max
        whole = (0, last)
        needed: list[Tile | EdgeInEveryHead] = []
        needed.append(Tile("row", *head, "max", (query, query), (0, query)))
        if self.score.value == EDGE_SCORE:
            needed.append(EdgeInEveryHead(self.side.value, query, key))
        if self.shade.value == "column":
            needed.append(Tile("column", *head, "max", (key, last), (key, key)))
        is_zoomed = rows != whole or cols != whole
        if is_zoomed and last + 1 > EXACT_TOKENS:
            needed.append(Tile("detail", *head, self.mode.value, rows, cols))
        needed.append(Tile("overview", *head, self.mode.value, whole, whole))
        return needed

    def _repr_mimebundle_(self, **options: dict) -> tuple[MimeBundle, dict]:
        if not self._sides:
            return {"text/plain": "A closed explorer."}, {}
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return with_picture(data, as_png(self.figure)), metadata

    def __repr__(self) -> str:
        return "Explorer widget: run the notebook to use it."


def _zoom_axis(slider: widgets.IntRangeSlider, by: float, centre: int) -> None:
    length = slider.max + 1
    extent = round((slider.upper - slider.lower + 1) * by)
    extent = min(length, max(NARROWEST, extent))
    start = min(max(centre - extent // 2, 0), length - extent)
    slider.value = (start, start + extent - 1)
