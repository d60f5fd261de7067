"""The RoPE widget: the controls of a scaling or a remapping, what it does, and each run so far."""

import math
from collections.abc import Iterable
from html import escape

import ipywidgets as widgets
import pandas as pd
from matplotlib.figure import Figure

from kit.display.figures import as_png
from kit.display.pictures import stacked, text_picture
from kit.display.summaries import as_plain_text
from kit.display.widgets import Panel, compact, row
from kit.errors import KitError
from kit.evaluation.comparison_plots import draw_losses
from kit.evaluation.measure import RECENT
from kit.evaluation.methods import RopeOptions
from kit.rope.remapping import REMAPPINGS
from kit.rope.spec import RopeSpec
from kit.rope_tools.explain_rope import explain_rope
from kit.rope_tools.runs import Runs

# Each kind's controls.
KINDS = {
    "yarn": ("factor", "beta_fast", "beta_slow", "attention_factor"),
    "linear": ("factor",),
    "ntk": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor"),
    "stretch": ("stretch", "attention_factor"),
    "default": ("rope_theta",),
    "rerope": ("window", "damping"),
    "leaky": ("factor", "window", "damping"),
    "self_extend": ("window", "group", "damping"),
    "sinks": ("window", "sinks"),
}
PER_PAIR = ("short_factor", "long_factor", "stretch")
USUAL = {"beta_fast": 32, "beta_slow": 1, "low_freq_factor": 1, "high_freq_factor": 4, "damping": 0}
SNAPSHOT_COLUMNS = ["short_ppl", "long_ppl", "vs_recent", "far_ppl", "far_tokens"]


class RopeLab(Panel):
    """`options` is the current setting, as keywords of `scale_rope` or `remap_positions`.

    `runs` has a row for each run so far, with the columns of `compare_methods` and the line of
    `code` that applies the setting. `losses` holds the loss by position of the model as loaded and
    of each setting.
    """

    def __init__(self, rope: RopeSpec, runs: Runs | None) -> None:
        """`runs` measures settings and keeps the results, or is None if there is no model."""
        super().__init__(self._redraw)
        self._rope = rope
        self._runs = runs
        self._explained: RopeOptions = {}
        self.runs = pd.DataFrame()
        self.losses: dict[str, pd.DataFrame] = {}

        self.kind = widgets.Dropdown(description="kind", options=list(KINDS), **compact(160))
        self.controls = {control.description: control for control in _new_controls(rope)}
        self.analytic = _new_picture()
        self.listing = widgets.HTML()
        self.measured = _new_picture()
        buttons = []
        if runs is not None:
            buttons = [self.button("measure", self.measure), self.button("clear", self.clear)]

        self.follow(self.kind, *self.controls.values())
        controls = row(self.kind, *self.controls.values())
        self.show(controls, row(*buttons, self.status), self.analytic, self.listing, self.measured)
        self._redraw()

    @property
    def options(self) -> RopeOptions:
        options = {"kind": self.kind.value}
        for name in KINDS[self.kind.value]:
            value = _read(name, self.controls[name].value)
            if value != USUAL.get(name):
                options[name] = value
        return options

    def measure(self) -> None:
        """Run the model with the current setting, after any baseline that is not there yet."""
        with self.changing():
            if self._runs is None:
                raise KitError(
                    "There is nothing to measure. Pass a model and documents to kit.rope_lab."
                )
            for label in self._runs.add(self.options):
                self._show_runs()
                self.say(f"Measuring: {label}")

    def clear(self) -> None:
        """Forget every run, and the baselines, which are out of date if the model has changed."""
        with self.changing():
            if self._runs is not None:
                self._runs.clear()

    def _redraw(self) -> None:
        for name, control in self.controls.items():
            control.layout.display = None if name in KINDS[self.kind.value] else "none"
        self._show_runs()
        options = self.options
        if options != self._explained:
            self.analytic.value = as_png(self._explain(options))
            self._explained = options
        self._take_snapshot()

    def _explain(self, options: RopeOptions) -> Figure:
        if options["kind"] not in REMAPPINGS:
            return explain_rope(self._rope, [options]).plot()
        length = None if self._runs is None else max(2, *map(len, self._runs.documents))
        return explain_rope(self._rope, [options], length=length).plot_distances()

    def _show_runs(self) -> None:
        if self._runs is not None:
            table = self._runs.table
            if not table.equals(self.runs):
                self._draw_runs(table, self._runs.curves)
        self.measured.layout.display = None if self.losses else "none"

    def _draw_runs(self, table: pd.DataFrame, curves: dict[str, pd.DataFrame]) -> None:
        self.losses = {label: curve for label, curve in curves.items() if label != RECENT}
        if curves:
            self.listing.value = _as_html(table)
            self.measured.value = as_png(draw_losses(curves, self._rope.trained_length))
        else:
            self.listing.value = ""
            self.measured.value = b""
        self.runs = table

    def _take_snapshot(self) -> None:
        pictures = [self.analytic.value]
        text = ""
        if not self.runs.empty:
            text = _as_text(self.runs)
            pictures += [text_picture(text), self.measured.value]
        self.snapshot.value = stacked(pictures)
        self.snapshot.tooltip = text


def _read(name: str, value: float | str) -> float | list[float] | None:
    """The option that a control's `value` stands for. An empty text box gives no number."""
    if isinstance(value, float):
        digits = 8 if name == "rope_theta" else 3  # a logarithmic slider gives sixteen
        return float(f"{value:.{digits}g}")
    if not isinstance(value, str):
        return value
    words = value.replace(",", " ").split()
    try:
        if name in PER_PAIR:
            return [float(word) for word in words]
        return float(value) if words else None
    except ValueError as error:
        wanted = "numbers" if name in PER_PAIR else "a number"
        raise KitError(f"{name} must be {wanted}; got {value!r}.") from error


def _new_controls(rope: RopeSpec) -> list[widgets.ValueWidget]:
    log_theta = math.log2(rope.theta)
    fast_pairs = rope.pairs // 2
    slow_half = " ".join(["1"] * fast_pairs + ["4"] * (rope.pairs - fast_pairs))
    return [
        _log_slider("factor", 4, 0, 6),
        _log_slider("beta_fast", 32, 0, 8),
        _log_slider("beta_slow", 1, -3, 4),
        _log_slider("low_freq_factor", 1, -3, 4),
        _log_slider("high_freq_factor", 4, 0, 7),
        _log_slider("rope_theta", rope.theta, log_theta - 2, log_theta + 10, step=0.01),
        _text_box("short_factor", " ".join(["1"] * rope.pairs), 420),
        _text_box("long_factor", slow_half, 420),
        _text_box("stretch", slow_half, 420),
        _text_box("attention_factor", "", 180),
        _slider(widgets.IntSlider, "window", rope.trained_length // 2, 1, rope.trained_length),
        _slider(widgets.IntSlider, "group", 8, 1, 64),
        _slider(widgets.IntSlider, "sinks", 4, 0, 32),
        _slider(widgets.FloatSlider, "damping", 0, 0, 2),
    ]


def _slider(
    kind: type[widgets.ValueWidget],
    name: str,
    value: float,
    low: float,
    high: float,
    **options: float | str,
) -> widgets.ValueWidget:
    settings = compact(300) | options
    return kind(value, min=low, max=high, description=name, continuous_update=False, **settings)


def _log_slider(
    name: str, value: float, low: float, high: float, step: float = 0.25
) -> widgets.FloatLogSlider:
    """`low`, `high` and `step` are exponents of 2."""
    kind = widgets.FloatLogSlider
    return _slider(kind, name, value, low, high, base=2, step=step, readout_format=".2f")


def _text_box(name: str, value: str, width: int) -> widgets.Text:
    return widgets.Text(
        value, description=name, placeholder="auto", continuous_update=False, **compact(width)
    )


def _new_picture() -> widgets.Image:
    layout = {"max_width": "100%", "object_fit": "contain", "align_self": "flex-start"}
    return widgets.Image(format="png", layout=layout)


def _as_text(runs: pd.DataFrame) -> str:
    table = runs.filter(SNAPSHOT_COLUMNS).rename_axis(None)
    lines_of_code = [code for code in runs["code"] if code]
    return "\n".join([table.to_string(float_format="{:.2f}".format), "", *lines_of_code])


def _as_html(runs: pd.DataFrame) -> str:
    """The best setting is bold. Each one's code has a line of its own, which one click selects."""
    columns = [name for name in runs if name != "code" and not name.startswith("ppl ")]
    best = _best_setting(runs)
    lines = [_html_row("run", columns)]
    for label, run in runs.iterrows():
        name = f"<b>{escape(label)}</b>" if label == best else escape(label)
        lines.append(_html_row(name, map(_html_number, run[columns])))
        if run["code"]:
            code = f'<code style="user-select:all">{escape(run["code"])}</code>'
            lines.append(f'<tr><td colspan="{len(columns) + 1}">{code}</td></tr>')
    style = "border-collapse:collapse;line-height:1.6"
    return as_plain_text(f'<table style="{style}">{"".join(lines)}</table>')


def _best_setting(runs: pd.DataFrame) -> str | None:
    """By far tokens, if there are any. A baseline has no code, and is no setting."""
    column = "far_ppl" if runs["far_ppl"].notna().any() else "long_ppl"
    perplexities = runs.loc[runs["code"] != "", column].dropna()
    return None if perplexities.empty else perplexities.idxmin()


def _html_row(name: str, values: Iterable[str]) -> str:
    style = "padding-left:16px;text-align:right"
    cells = "".join(f'<td style="{style}">{value}</td>' for value in values)
    return f'<tr style="border-top:1px solid #8884"><td>{name}</td>{cells}</tr>'


def _html_number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.3f}".removesuffix(".000")
