"""The RoPE widget: a scaling's controls, its analytic plots, and the losses measured so far."""

import math
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import pandas as pd

from kit.errors import KitError
from kit.views.curves import plot_losses
from kit.views.figures import as_png
from kit.views.widgets import Panel, compact, row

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
}
PER_PAIR = ("short_factor", "long_factor", "stretch")


class RopeLab(Panel):
    """`options` is the current setting, as keywords of `scale_rope`. `losses` holds each measured curve."""

    def __init__(
        self, theta: float, pairs: int, trained_length: int, explain: Callable[[dict[str, Any]], Any], measure: Any
    ) -> None:
        super().__init__(self._redraw)
        self._explain, self._measure, self._trained_length = explain, measure, trained_length
        self.losses: dict[str, pd.DataFrame] = {}
        self.kind = widgets.Dropdown(description="kind", options=list(KINDS), **compact(140))

        def slider(name: str, value: float, low: float, high: float, step: float = 0.25) -> Any:
            options = {"min": low, "max": high, "step": step, "readout_format": ".2f", "continuous_update": False}
            return widgets.FloatLogSlider(description=name, value=value, base=2, **options, **compact(300))

        def text(name: str, value: str, width: int) -> Any:
            return widgets.Text(
                description=name, value=value, placeholder="auto", continuous_update=False, **compact(width)
            )

        slow_half = " ".join(["1"] * (pairs // 2) + ["4"] * (pairs - pairs // 2))
        controls = [
            slider("factor", 4, 0, 6),
            slider("beta_fast", 32, 0, 8),
            slider("beta_slow", 1, -3, 4),
            slider("low_freq_factor", 1, -3, 4),
            slider("high_freq_factor", 4, 0, 7),
            slider("rope_theta", theta, math.log2(theta) - 2, math.log2(theta) + 10, step=0.01),
            text("attention_factor", "", 180),
            text("short_factor", " ".join(["1"] * pairs), 420),
            text("long_factor", slow_half, 420),
            text("stretch", slow_half, 420),
        ]
        self.controls = {control.description: control for control in controls}
        self.analytic, self.measured = (
            widgets.Image(format="png", layout={"max_width": "100%", "object_fit": "contain"}) for _ in range(2)
        )
        self.measured.layout.width = "810px"
        self.follow(self.kind, *controls)
        buttons = [self.button("measure", self.measure), self.button("clear", self.losses.clear)] if measure else []
        self.children = [row(self.kind, *controls), self.analytic, row(*buttons, self.status), self.measured]
        self._redraw()

    @property
    def options(self) -> dict[str, Any]:
        values = {name: self._read(name) for name in KINDS[self.kind.value]}
        usual = {"beta_fast": 32, "beta_slow": 1, "low_freq_factor": 1, "high_freq_factor": 4}
        return {"kind": self.kind.value} | {name: v for name, v in values.items() if v != usual.get(name)}

    def measure(self) -> None:
        """Add the loss under the current setting to the plot, and the first time, that of the model as loaded."""
        with self.changing():
            for options in [self.options] if self.losses else [self.options, None]:
                self.say("Measuring...")
                label, losses = self._measure(options)
                if options and not options.keys().isdisjoint(PER_PAIR):  # too many numbers to tell apart in a label
                    label = f"{label} (run {max(len(self.losses), 1)})"
                self.losses[label] = losses
                self.measured.value = as_png(plot_losses(self.losses, self._trained_length, baseline="as loaded"))

    def _read(self, name: str) -> Any:
        value = self.controls[name].value
        if not isinstance(value, str):
            return value
        try:
            numbers = [float(word) for word in value.replace(",", " ").split()]
            return numbers if name in PER_PAIR else float(value) if numbers else None
        except ValueError as error:
            raise KitError(f"{name} must be {'numbers' if name in PER_PAIR else 'a number'}; got {value!r}.") from error

    def _redraw(self) -> None:
        for name, control in self.controls.items():
            control.layout.display = None if name in KINDS[self.kind.value] else "none"
        self.measured.layout.display = None if self.losses else "none"
        self.analytic.value = as_png(self._explain(self.options).plot())
