"""`RopeSpec`: a rotary embedding and its frequencies, and the kinds of scaling that a config or a user may give it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from transformers import PreTrainedConfig

from kit.display.summaries import Summarized
from kit.errors import (
    KitError,
    check_choice,
    check_flag,
    check_index,
    check_integer,
    check_number,
    check_positive,
)
from kit.rope.plots import plot_wavelengths

KINDS = ("default", "linear", "ntk", "dynamic", "yarn", "llama3", "longrope", "stretch")
check_factor = partial(check_number, low=1, high=1e6)
check_theta = partial(check_number, above=1)
REQUIRED = ("low_freq_factor", "high_freq_factor", "short_factor", "long_factor")
# Phi-3.5-MoE and vLLM take longrope's attention factor from these keys, and from no other.
MSCALES = ("short_mscale", "long_mscale")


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
        short, long = (
            tuple((plain / self.frequencies(n)).tolist()) for n in (1, self.trained_length + 1)
        )
        params = {
            "short_factor": short,
            "long_factor": long,
            "attention_factor": self.attention_factor,
        }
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
                return plain / np.array(
                    self.params["long_factor" if length > self.trained_length else "short_factor"]
                )
            case "yarn":  # Peng et al., 2023
                slowed = self._yarn_ramp()
            case "llama3":  # Grattafiori et al., 2024
                turns = self.trained_length * plain / math.tau
                low, high = self.params["low_freq_factor"], self.params["high_freq_factor"]
                slowed = np.clip(
                    (high - turns) / (high - low or 1e-9), 0, 1
                )  # Llama 4 has them equal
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

    def to_transformers(self, head_dim: int) -> PreTrainedConfig:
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
        return parameters | {
            key: list(v) if isinstance(v, tuple) else v for key, v in self.params.items()
        }

    @property
    def label(self) -> str:
        return "unscaled" if self.kind == "default" else f"{self.kind} x{self.factor:g}"

    def _summary(self) -> tuple[str, dict[str, object]]:
        rows = {
            "theta": f"{self.theta:,.10g}",
            "width": f"{self.width} channels, paired as {self.pairing}",
            "trained length": f"{self.trained_length:,}",
        }
        return f"RoPE, {self.label}", rows | dict(self.params)


def check_stretches(name: str, value: Any) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise KitError(f"{name} must be a list with a number for each RoPE pair; got {value!r}.")
    with suppress(ValueError):
        value = [float(item) if isinstance(item, str) else item for item in value]
    return tuple(check_positive(f"{name}[{index}]", item) for index, item in enumerate(value))


# The parameters of each of transformers' kinds, with the check for each.
PARAMETERS: dict[str, dict[str, Callable[[str, object], object]]] = {
    "default": {},
    "linear": {},
    "dynamic": {},
    "yarn": {
        "beta_fast": check_positive,
        "beta_slow": check_positive,
        "attention_factor": check_positive,
        "mscale": partial(check_number, low=0),
        "mscale_all_dim": partial(check_number, low=0),
        "truncate": check_flag,
    },
    "llama3": {"low_freq_factor": check_positive, "high_freq_factor": check_positive},
    "longrope": {
        "short_factor": check_stretches,
        "long_factor": check_stretches,
        "attention_factor": check_positive,
    },
}


def with_scaling(
    rope: RopeSpec, kind: str, factor: object, given: Mapping[str, object], prefix: str = ""
) -> RopeSpec:
    """`rope` with a scaling of one of transformers' kinds. Error messages put `prefix` before a parameter's name."""
    params: dict[str, Any] = {}
    for name, check in PARAMETERS[kind].items():
        if given.get(name) is not None:
            params[name] = value = check(prefix + name, given[name])
            if isinstance(value, tuple) and len(value) != rope.pairs:
                raise KitError(
                    f"{prefix}{name} has {len(value)} numbers for {rope.pairs} RoPE pairs."
                )
        elif name in REQUIRED:
            raise KitError(f"{prefix}{name} is missing, and {kind} scaling needs it.")
    if kind == "llama3" and params["high_freq_factor"] < params["low_freq_factor"]:
        raise KitError(f"{prefix}high_freq_factor must be at least low_freq_factor.")
    if params.get("beta_fast", 32) < params.get("beta_slow", 1):
        raise KitError(f"{prefix}beta_fast must be at least beta_slow.")
    return replace(rope, kind=kind, factor=check_factor(f"{prefix}factor", factor), params=params)


def scaled_rope(
    rope: RopeSpec,
    kind: str,
    *,
    factor: float | None = None,
    length: int | None = None,
    **params: object,
) -> RopeSpec:
    """`rope` without its own scaling, and then scaled. The arguments are those of `kit.scale_rope`.

    The result has one of transformers' kinds: "ntk" becomes a new theta, and "stretch" becomes "longrope".
    """
    kind = check_choice("kind", kind, KINDS)
    params = {name: value for name, value in params.items() if value is not None}
    trained = params.pop("original_max_position_embeddings", rope.trained_length)
    trained = check_integer("original_max_position_embeddings", trained, low=2)
    theta = check_theta("rope_theta", params.pop("rope_theta", rope.theta))
    rope = replace(rope.unscaled(), theta=theta, trained_length=trained)
    if length is not None:
        length = check_integer("length", length, low=trained)

    if kind == "stretch":
        stretch = _each_pairs_stretch(params.pop("stretch", None), rope.pairs)
        _refuse_unknown(kind, params, ["stretch", "attention_factor"])
        kind, params = (
            "longrope",
            {"attention_factor": 1.0, "short_factor": stretch, "long_factor": stretch} | params,
        )
        factor = max(*stretch, 1.0) if factor is None and length is None else factor
    if factor is None and length is None and kind != "default":
        raise KitError(f"{kind} scaling needs factor=, or length= for the length to reach.")
    if kind == "default" and factor is not None and check_factor("factor", factor) != 1:
        raise KitError(
            'The "default" kind takes rope_theta= and no factor. For a theta from a factor, use "ntk".'
        )
    factor = check_factor("factor", (length or trained) / trained if factor is None else factor)
    if kind == "ntk":  # bloc97, 2023
        _refuse_unknown(kind, params, [])
        return replace(rope, theta=rope.ntk_theta(factor), factor=factor)

    _refuse_unknown(kind, params, list(PARAMETERS[kind]))
    defaults = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "short_factor": (1.0,) * rope.pairs,
    }  # as in Llama 3.1
    return with_scaling(rope, kind, factor, defaults | params)


def describe_scaling(kind: str, factor: object = None, **params: object) -> str:
    """A short label, such as "yarn x4, beta_fast 16"."""
    words = [f"{kind} x{factor:.3g}" if isinstance(factor, int | float) else str(kind)]
    return ", ".join(
        words + [f"{name} {v:g}" for name, v in params.items() if isinstance(v, int | float)]
    )


def _each_pairs_stretch(stretch: object, pairs: int) -> tuple[float, ...]:
    if isinstance(stretch, Mapping):
        given = {
            check_index("a pair in stretch", pair, pairs): check_positive("stretch", by)
            for pair, by in stretch.items()
        }
        return tuple(given.get(pair, 1.0) for pair in range(pairs))
    if len(stretch := check_stretches("stretch", stretch)) != pairs:
        raise KitError(
            f"stretch has {len(stretch)} numbers for {pairs} RoPE pairs. A dict may name only some."
        )
    return stretch


def _refuse_unknown(kind: str, params: Mapping[str, object], known: list[str]) -> None:
    if unknown := sorted(params.keys() - known):
        raise KitError(
            f"{kind} scaling has no {unknown[0]}=. It takes {', '.join([*known, 'rope_theta'])}."
        )
