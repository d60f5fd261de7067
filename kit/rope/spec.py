"""`RopeSpec`: a rotary embedding, its scaling, and the frequencies that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display import Summarized
from kit.views.rope import plot_wavelengths


@dataclass(frozen=True, repr=False)
class RopeSpec(Summarized):
    """A rotary position embedding (RoPE) and its scaling.

    The first `width` channels of a head rotate in pairs. Before scaling, pair i rotates by theta^(-2i / width) radians
    for each token.
    `kind` is transformers' `rope_type`, and `params` holds that kind's further parameters under transformers'
    names. `factor` is relative to `trained_length`.
    """

    kind: str
    theta: float
    factor: float
    width: int
    pairing: str
    trained_length: int
    params: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def pairs(self) -> int:
        return self.width // 2

    @property
    def attention_factor(self) -> float:
        """What cos and sin are multiplied by. Scores from the rotating channels grow by its square."""
        if "attention_factor" in self.params:
            return self.params["attention_factor"]
        log_factor = math.log(self.factor)
        if self.kind == "yarn":
            over, under = self.params.get("mscale"), self.params.get("mscale_all_dim")
            if not (over and under):
                over, under = 1, 0
            return (1 + 0.1 * over * log_factor) / (1 + 0.1 * under * log_factor)
        if self.kind == "longrope":
            return math.sqrt(1 + log_factor / math.log(self.trained_length))
        return 1.0

    def unscaled(self) -> "RopeSpec":
        return replace(self, kind="default", factor=1.0, params={})

    def as_longrope(self) -> "RopeSpec":
        """The same rotation as a factor for each pair. `dynamic` has no such form, since it depends on the length."""
        plain = self.unscaled().frequencies()
        short, long = (tuple((plain / self.frequencies(n)).tolist()) for n in (1, self.trained_length + 1))
        params = {"short_factor": short, "long_factor": long, "attention_factor": self.attention_factor}
        return replace(self, kind="longrope", params=params)

    def frequencies(self, length: int | None = None) -> np.ndarray:
        """Each pair's frequency in radians per token, in float64.

        `dynamic` and `longrope` depend on the text's `length`, by default `factor` times the trained length.
        """
        plain = self.theta ** (-np.arange(self.pairs) / self.pairs)
        length = round(self.trained_length * self.factor) if length is None else length
        match self.kind:
            case "linear":  # Chen et al., 2023
                return plain / self.factor
            case "dynamic":
                growth = max(self.factor * (length / self.trained_length - 1) + 1, 1)
                return replace(self.unscaled(), theta=self.ntk_theta(growth)).frequencies()
            case "longrope":  # Ding et al., 2024
                return plain / np.array(self.params["long_factor" if length > self.trained_length else "short_factor"])
            case "yarn":  # Peng et al., 2023
                slowed = self._yarn_ramp()
            case "llama3":  # Grattafiori et al., 2024
                turns = self.trained_length * plain / math.tau
                low, high = self.params["low_freq_factor"], self.params["high_freq_factor"]
                slowed = np.clip((high - turns) / (high - low or 1e-9), 0, 1)  # Llama 4 has them equal
            case _:
                return plain
        return plain * (1 - slowed + slowed / self.factor)

    def ntk_theta(self, factor: float) -> float:
        """The theta that slows the slowest pair by `factor`, and the fastest not at all."""
        return self.theta * factor ** (self.pairs / max(self.pairs - 1, 1))

    def _yarn_ramp(self) -> np.ndarray:
        """From 0 at the pair that turned `beta_fast` times in training to 1 at that of `beta_slow` turns."""
        fast, slow = (
            self.pairs * math.log(self.trained_length / (math.tau * turns), self.theta)
            for turns in (self.params.get("beta_fast", 32), self.params.get("beta_slow", 1))
        )
        if self.params.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, self.width - 1)
        return np.clip((np.arange(self.pairs) - fast) / (slow - fast or 0.001), 0, 1)

    def table(self, length: int | None = None) -> pd.DataFrame:
        """A row for each RoPE dimension pair, with its `wavelength` in tokens and the `stretch` that scaling gives it.

        `trained_turns` and `full_turn` say how many rotations the unscaled pair completes within the trained length.
        """
        frequencies, plain = self.frequencies(length), self.unscaled().frequencies()
        turns = self.trained_length * plain / math.tau
        columns = {
            "frequency": frequencies,
            "wavelength": math.tau / frequencies,
            "stretch": plain / frequencies,
            "trained_turns": turns,
            "full_turn": turns >= 1,
        }
        return pd.DataFrame(columns).rename_axis("pair")

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Each pair's wavelength against the trained length."""
        tables = {spec.label: spec.table() for spec in (self.unscaled(), self)}
        return plot_wavelengths(tables, self.trained_length, ax=ax)

    def to_transformers(self, head_dim: int) -> dict[str, Any]:
        """transformers' `rope_parameters`."""
        parameters = {"rope_type": self.kind, "rope_theta": self.theta}
        if self.width != head_dim:
            share = self.width / head_dim
            # transformers truncates head_dim * share, which rounding may leave just short of the width.
            exact = int(head_dim * share) == self.width
            parameters["partial_rotary_factor"] = share if exact else math.nextafter(share, 1)
        if self.kind != "default":
            parameters["factor"] = self.factor
        if self.kind in ("yarn", "llama3", "longrope"):
            parameters["original_max_position_embeddings"] = self.trained_length
        return parameters | {key: list(v) if isinstance(v, tuple) else v for key, v in self.params.items()}

    @property
    def label(self) -> str:
        return "unscaled" if self.kind == "default" else f"{self.kind} x{self.factor:g}"

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rows = {
            "theta": f"{self.theta:,.10g}",
            "width": f"{self.width} channels, paired as {self.pairing}",
            "trained length": f"{self.trained_length:,}",
        }
        return f"RoPE, {self.label}", rows | dict(self.params)
