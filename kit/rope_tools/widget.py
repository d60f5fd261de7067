"""The RoPE widget: the controls of a scaling or a remapping, what it does, and every run so far."""

import math
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets as widgets
import pandas as pd
from matplotlib.figure import Figure

from kit.display.figures import as_png
from kit.display.pictures import stacked, text_picture
from kit.display.summaries import as_plain_text
from kit.display.widgets import Panel, compact, row
from kit.errors import KitError
from kit.evaluation.comparison_plots import RECENT, draw_losses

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


class RopeLab(Panel):
    """`options` is the current setting, as keywords of `scale_rope` or `remap_positions`.

    `runs` has a row for each run so far, with the columns of `compare_methods` and the line of `code` that applies the
    setting. `losses` holds the loss by position of the model as loaded and of each setting.
    """

    def __init__(
        self,
        theta: float,
        pairs: int,
        trained_length: int,
        explain: Callable[[dict[str, object]], Figure],
        runs: Any,
    ) -> None:
        """`runs` measures settings and keeps the results, or is None if there is no model."""
        super().__init__(self._redraw)
        self._explain, self._runs, self._trained_length = explain, runs, trained_length
        self._explained: dict[str, Any] = {}
        self.runs, self.losses = pd.DataFrame(), dict[str, pd.DataFrame]()
        self.kind = widgets.Dropdown(description="kind", options=list(KINDS), **compact(160))
        self.controls = {
            control.description: control for control in _new_controls(theta, pairs, trained_length)
        }
        self.analytic, self.measured = (
            widgets.Image(
                format="png",
                layout={"max_width": "100%", "object_fit": "contain", "align_self": "flex-start"},
            )
            for _ in range(2)
        )
        self.listing = widgets.HTML()
        self.follow(self.kind, *self.controls.values())
        buttons = (
            []
            if runs is None
            else [self.button("measure", self.measure), self.button("clear", self.clear)]
        )
        controls = row(self.kind, *self.controls.values())
        self.show(controls, row(*buttons, self.status), self.analytic, self.listing, self.measured)
        self._redraw()

    @property
    def options(self) -> dict[str, Any]:
        values = {name: self._read(name) for name in KINDS[self.kind.value]}
        return {"kind": self.kind.value} | {
            name: value for name, value in values.items() if value != USUAL.get(name)
        }

    def measure(self) -> None:
        """Run the model with the current setting. The baselines run first, unless they are there already."""
        with self.changing():
            if self._runs is None:
                raise KitError(
                    "There is nothing to measure. Pass a model and documents to kit.rope_lab."
                )
            for label in self._runs.add(self.options):
                self._show_runs()
                self.say(f"Measuring: {label}")

    def clear(self) -> None:
        """Forget every run. That includes the baselines, which are out of date if the model has changed."""
        with self.changing():
            self._runs.clear()

    def _read(self, name: str) -> Any:
        value = self.controls[name].value
        if isinstance(value, float):  # a logarithmic slider gives sixteen digits
            return float(f"{value:.{8 if name == 'rope_theta' else 3}g}")
        if not isinstance(value, str):
            return value
        try:
            numbers = [float(word) for word in value.replace(",", " ").split()]
            return numbers if name in PER_PAIR else float(value) if numbers else None
        except ValueError as error:
            raise KitError(
                f"{name} must be {'numbers' if name in PER_PAIR else 'a number'}; got {value!r}."
            ) from error

    def _redraw(self) -> None:
        for name, control in self.controls.items():
            control.layout.display = None if name in KINDS[self.kind.value] else "none"
        self._show_runs()
        if (options := self.options) != self._explained:
            self.analytic.value, self._explained = as_png(self._explain(options)), options
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        pictures, text = [self.analytic.value], ""
        if len(self.runs):
            table = self.runs.filter(
                ["short_ppl", "long_ppl", "vs_recent", "far_ppl", "far_tokens"]
            ).rename_axis(None)
            text = "\n".join(
                [
                    table.to_string(float_format="{:.2f}".format),
                    "",
                    *filter(None, self.runs["code"]),
                ]
            )
            pictures += [text_picture(text), self.measured.value]
        self.snapshot.value, self.snapshot.tooltip = stacked(pictures), text

    def _show_runs(self) -> None:
        if self._runs is not None and not (table := self._runs.table).equals(self.runs):
            curves: Mapping[str, pd.DataFrame] = self._runs.curves
            self.losses = {label: curve for label, curve in curves.items() if label != RECENT}
            self.listing.value = _as_html(table) if curves else ""
            self.measured.value = (
                as_png(draw_losses(curves, self._trained_length, baseline=RECENT))
                if curves
                else b""
            )
            self.runs = table
        self.measured.layout.display = None if self.losses else "none"


def _new_controls(theta: float, pairs: int, trained_length: int) -> list[Any]:
    def slider(name: str, value: float, low: float, high: float, step: float = 0.25) -> Any:
        options = {
            "min": low,
            "max": high,
            "step": step,
            "readout_format": ".2f",
            "continuous_update": False,
        }
        return widgets.FloatLogSlider(
            description=name, value=value, base=2, **options, **compact(300)
        )

    def whole(name: str, value: int, low: int, high: int) -> Any:
        return widgets.IntSlider(
            value, low, high, description=name, continuous_update=False, **compact(300)
        )

    def text(name: str, value: str, width: int) -> Any:
        return widgets.Text(
            description=name,
            value=value,
            placeholder="auto",
            continuous_update=False,
            **compact(width),
        )

    slow_half = " ".join(["1"] * (pairs // 2) + ["4"] * (pairs - pairs // 2))
    return [
        slider("factor", 4, 0, 6),
        slider("beta_fast", 32, 0, 8),
        slider("beta_slow", 1, -3, 4),
        slider("low_freq_factor", 1, -3, 4),
        slider("high_freq_factor", 4, 0, 7),
        slider("rope_theta", theta, math.log2(theta) - 2, math.log2(theta) + 10, step=0.01),
        text("short_factor", " ".join(["1"] * pairs), 420),
        text("long_factor", slow_half, 420),
        text("stretch", slow_half, 420),
        text("attention_factor", "", 180),
        whole("window", trained_length // 2, 1, trained_length),
        whole("group", 8, 1, 64),
        whole("sinks", 4, 0, 32),
        widgets.FloatSlider(
            0, min=0, max=2, description="damping", continuous_update=False, **compact(300)
        ),
    ]


def _as_html(runs: pd.DataFrame) -> str:
    """The best setting on far tokens is bold. Each setting's code has a line of its own, which one click selects."""
    figures = [name for name in runs if name != "code" and not name.startswith("ppl ")]
    settings = runs["far_ppl" if runs["far_ppl"].notna().any() else "long_ppl"][
        runs["code"] != ""
    ].dropna()

    def line(name: str, values: list[str]) -> str:
        cells = "".join(
            f'<td style="padding-left:16px;text-align:right">{value}</td>' for value in values
        )
        return f'<tr style="border-top:1px solid #8884"><td>{name}</td>{cells}</tr>'

    lines = [line("run", figures)]
    for label, run in runs.iterrows():
        name = (
            f"<b>{escape(label)}</b>"
            if len(settings) and label == settings.idxmin()
            else escape(label)
        )
        lines.append(
            line(
                name,
                [
                    "" if math.isnan(value) else f"{value:,.3f}".removesuffix(".000")
                    for value in run[figures]
                ],
            )
        )
        if code := escape(run["code"]):
            lines.append(
                f'<tr><td colspan="{len(figures) + 1}"><code style="user-select:all">{code}</code></td></tr>'
            )
    return as_plain_text(
        f'<table style="border-collapse:collapse;line-height:1.6">{"".join(lines)}</table>'
    )
