"""`RopeSpec`: a rotary embedding, its frequencies, and the scalings that it may be given."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from transformers.modeling_rope_utils import RopeParameters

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
# The kinds for which transformers keeps the trained length among the parameters.
KINDS_WITH_TRAINED_LENGTH = ("yarn", "llama3", "longrope")
# Phi-3.5-MoE and vLLM take longrope's attention factor from these keys, and from no other.
MSCALES = ("short_mscale", "long_mscale")
REQUIRED = ("low_freq_factor", "high_freq_factor", "short_factor", "long_factor")
YARN_BETA_FAST = 32
YARN_BETA_SLOW = 1
LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # as in Llama 3.1

Parameter = bool | float | tuple[float, ...]  # a tuple has a number for each pair

check_factor = partial(check_number, low=1, high=1e6)
check_theta = partial(check_number, above=1)


@dataclass(frozen=True, repr=False)
class RopeSpec(Summarized):
    """A rotary position embedding (RoPE) and its scaling.

    The first `width` channels of a head rotate in pairs. Before scaling, pair i rotates by
    theta^(-2i / width) radians for each token. `kind` is transformers' `rope_type`, and `params`
    holds that kind's further parameters under transformers' names. `factor` is relative to
    `trained_length`.
    """

    kind: str
    theta: float
    factor: float
    width: int
    pairing: str
    trained_length: int
    params: Mapping[str, Parameter] = field(default_factory=dict, hash=False)

    @property
    def pairs(self) -> int:
        return self.width // 2

    @property
    def attention_factor(self) -> float:
        """What cos and sin are multiplied by. The rotated part of a score grows by its square."""
        if "attention_factor" in self.params:
            return self._number("attention_factor")
        log_factor = math.log(self.factor)
        if self.kind == "yarn":
            over = self._number("mscale", 0)
            under = self._number("mscale_all_dim", 0)
            if over and under:
                return (1 + 0.1 * over * log_factor) / (1 + 0.1 * under * log_factor)
            return 1 + 0.1 * log_factor
        if self.kind == "longrope":
            return math.sqrt(1 + log_factor / math.log(self.trained_length))
        return 1.0

    @property
    def label(self) -> str:
        return "unscaled" if self.kind == "default" else f"{self.kind} x{self.factor:g}"

    def unscaled(self) -> "RopeSpec":
        return replace(self, kind="default", factor=1.0, params={})

    def as_longrope(self) -> "RopeSpec":
        """The same rotation, as a factor for each pair. `dynamic` has no such form."""
        plain = self.unscaled().frequencies()
        short = plain / self.frequencies(1)
        long = plain / self.frequencies(self.trained_length + 1)
        params: dict[str, Parameter] = {
            "short_factor": tuple(short.tolist()),
            "long_factor": tuple(long.tolist()),
            "attention_factor": self.attention_factor,
        }
        return replace(self, kind="longrope", params=params)

    def frequencies(self, length: int | None = None) -> np.ndarray:
        """Each pair's frequency in radians per token, in float64.

        `dynamic` and `longrope` depend on the text's `length`, by default `factor` times the
        trained length.
        """
        plain = self.theta ** (-np.arange(self.pairs) / self.pairs)
        if length is None:
            length = round(self.trained_length * self.factor)
        match self.kind:
            case "linear":  # Chen et al., 2023
                return plain / self.factor
            case "dynamic":
                growth = max(self.factor * (length / self.trained_length - 1) + 1, 1)
                return replace(self.unscaled(), theta=self.ntk_theta(growth)).frequencies()
            case "longrope":  # Ding et al., 2024
                name = "long_factor" if length > self.trained_length else "short_factor"
                return plain / np.array(self.params[name])
            case "yarn":  # Peng et al., 2023
                slowed = self._yarn_ramp()
            case "llama3":  # Grattafiori et al., 2024
                slowed = self._llama3_ramp()
            case _:
                return plain
        return plain * (1 - slowed + slowed / self.factor)

    def ntk_theta(self, factor: float) -> float:
        """The theta that slows the slowest pair by `factor`, and the fastest not at all."""
        return self.theta * factor ** (self.pairs / max(self.pairs - 1, 1))

    def table(self, length: int | None = None) -> pd.DataFrame:
        """A row for each pair, with its `wavelength` in tokens and its `stretch` under scaling.

        `trained_turns` and `full_turn` say how many rotations the unscaled pair completes within
        the trained length.
        """
        frequencies = self.frequencies(length)
        turns = self._trained_turns()
        columns = {
            "frequency": frequencies,
            "wavelength": math.tau / frequencies,
            "stretch": self.unscaled().frequencies() / frequencies,
            "trained_turns": turns,
            "full_turn": turns >= 1,
        }
        return pd.DataFrame(columns).rename_axis("pair")

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Each pair's wavelength against the trained length."""
        tables = {spec.label: spec.table() for spec in (self.unscaled(), self)}
        return plot_wavelengths(tables, self.trained_length, ax=ax)

    def to_transformers(self, head_dim: int) -> RopeParameters:
        """transformers' `rope_parameters`."""
        parameters: RopeParameters = {"rope_type": self.kind, "rope_theta": self.theta}
        if self.width != head_dim:
            share = self.width / head_dim
            # transformers truncates this product, which rounding may leave just short of the width.
            if int(head_dim * share) != self.width:
                share = math.nextafter(share, 1)
            parameters["partial_rotary_factor"] = share
        if self.kind != "default":
            parameters["factor"] = self.factor
        if self.kind in KINDS_WITH_TRAINED_LENGTH:
            parameters["original_max_position_embeddings"] = self.trained_length
        for name, value in self.params.items():
            parameters[name] = list(value) if isinstance(value, tuple) else value
        return parameters

    def _number(self, name: str, default: float | None = None) -> float:
        return check_number(name, self.params.get(name, default))

    def _trained_turns(self) -> np.ndarray:
        return self.trained_length * self.unscaled().frequencies() / math.tau

    def _pair_that_turned(self, turns: float) -> float:
        """The fractional index of the pair that made `turns` rotations in training."""
        return self.pairs * math.log(self.trained_length / (math.tau * turns), self.theta)

    def _yarn_ramp(self) -> np.ndarray:
        """From 0 at the pair that made `beta_fast` turns in training to 1 at `beta_slow` turns."""
        fast = self._pair_that_turned(self._number("beta_fast", YARN_BETA_FAST))
        slow = self._pair_that_turned(self._number("beta_slow", YARN_BETA_SLOW))
        if self.params.get("truncate", True):
            fast = math.floor(fast)
            slow = math.ceil(slow)
        fast = max(fast, 0)
        slow = min(slow, self.width - 1)
        span = 0.001 if slow == fast else slow - fast
        return np.clip((np.arange(self.pairs) - fast) / span, 0, 1)

    def _llama3_ramp(self) -> np.ndarray:
        """From 0 at `high_freq_factor` turns in training to 1 at `low_freq_factor` turns."""
        low = self._number("low_freq_factor")
        high = self._number("high_freq_factor")
        span = 1e-9 if high == low else high - low  # Llama 4 has them equal
        return np.clip((high - self._trained_turns()) / span, 0, 1)

    def _summary(self) -> tuple[str, Mapping[str, str | Parameter]]:
        rows = {
            "theta": f"{self.theta:,.10g}",
            "width": f"{self.width} channels, paired as {self.pairing}",
            "trained length": f"{self.trained_length:,}",
        }
        return f"RoPE, {self.label}", {**rows, **self.params}


def check_stretches(name: str, value: object) -> tuple[float, ...]:
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, Sequence) or isinstance(items, str):
        raise KitError(f"{name} must be a list with a number for each RoPE pair; got {items!r}.")
    with suppress(ValueError):
        items = [float(item) if isinstance(item, str) else item for item in items]
    return tuple(check_positive(f"{name}[{index}]", item) for index, item in enumerate(items))


# The parameters of each of transformers' kinds, with the check for each.
PARAMETERS: dict[str, dict[str, Callable[[str, object], Parameter]]] = {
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
    """`rope` with a scaling of one of transformers' kinds, once `factor` and `given` are checked.

    Error messages put `prefix` before a parameter's name.
    """
    params = {}
    for name, check in PARAMETERS[kind].items():
        if given.get(name) is None:
            if name in REQUIRED:
                raise KitError(f"{prefix}{name} is missing, and {kind} scaling needs it.")
            continue
        value = check(prefix + name, given[name])
        if isinstance(value, tuple) and len(value) != rope.pairs:
            raise KitError(f"{prefix}{name} has {len(value)} numbers for {rope.pairs} RoPE pairs.")
        params[name] = value

    scaled = replace(rope, kind=kind, factor=check_factor(f"{prefix}factor", factor), params=params)
    if scaled._number("high_freq_factor", 0) < scaled._number("low_freq_factor", 0):
        raise KitError(f"{prefix}high_freq_factor must be at least low_freq_factor.")
    if scaled._number("beta_fast", YARN_BETA_FAST) < scaled._number("beta_slow", YARN_BETA_SLOW):
        raise KitError(f"{prefix}beta_fast must be at least beta_slow.")
    return scaled


def scaled_rope(
    rope: RopeSpec,
    kind: str,
    *,
    factor: float | None = None,
    length: int | None = None,
    **params: object,
) -> RopeSpec:
    """`rope` without its own scaling, and then scaled by the arguments of `kit.scale_rope`.

    The result has one of transformers' kinds: "ntk" becomes a new theta, and "stretch" becomes
    "longrope".
    """
    kind = check_choice("kind", kind, KINDS)
    params = {name: value for name, value in params.items() if value is not None}
    trained = params.pop("original_max_position_embeddings", rope.trained_length)
    trained = check_integer("original_max_position_embeddings", trained, low=2)
    theta = check_theta("rope_theta", params.pop("rope_theta", rope.theta))
    rope = replace(rope.unscaled(), theta=theta, trained_length=trained)

    if length is not None:
        length = check_integer("length", length, low=trained)
    if kind == "default":
        return _without_scaling(rope, factor, length, params)
    if factor is None and length is not None:
        factor = length / trained
    if kind == "stretch":
        return _stretched(rope, factor, params)
    if factor is None:
        raise KitError(f"{kind} scaling needs factor=, or length= for the length to reach.")
    factor = check_factor("factor", factor)
    if kind == "ntk":  # bloc97, 2023
        _refuse_unknown(kind, params, [])
        return replace(rope, theta=rope.ntk_theta(factor), factor=factor)

    _refuse_unknown(kind, params, list(PARAMETERS[kind]))
    defaults = {**LLAMA3_DEFAULTS, "short_factor": (1.0,) * rope.pairs}
    return with_scaling(rope, kind, factor, defaults | params)


def _without_scaling(
    rope: RopeSpec, factor: float | None, length: int | None, params: Mapping[str, object]
) -> RopeSpec:
    """The "default" kind. Its factor only records the length that a new theta is meant for."""
    if factor is None:
        factor = 1.0 if length is None else length / rope.trained_length
    elif check_factor("factor", factor) != 1:
        raise KitError(
            'The "default" kind takes rope_theta= and no factor. For a theta from a factor, '
            'use "ntk".'
        )
    _refuse_unknown("default", params, [])
    return with_scaling(rope, "default", factor, params)


def _stretched(rope: RopeSpec, factor: float | None, params: Mapping[str, object]) -> RopeSpec:
    stretch = _each_pairs_stretch(params.get("stretch"), rope.pairs)
    _refuse_unknown("stretch", params, ["stretch", "attention_factor"])
    if factor is None:
        factor = max(*stretch, 1.0)
    given = {
        "short_factor": stretch,
        "long_factor": stretch,
        "attention_factor": params.get("attention_factor", 1.0),
    }
    return with_scaling(rope, "longrope", factor, given)


def _each_pairs_stretch(stretch: object, pairs: int) -> tuple[float, ...]:
    if isinstance(stretch, Mapping):
        stretches = [1.0] * pairs
        for pair, by in stretch.items():
            index = check_index("a pair in stretch", pair, pairs)
            stretches[index] = check_positive("stretch", by)
        return tuple(stretches)
    listed = check_stretches("stretch", stretch)
    if len(listed) != pairs:
        raise KitError(
            f"stretch has {len(listed)} numbers for {pairs} RoPE pairs. A dict may name only some."
        )
    return listed


def _refuse_unknown(kind: str, params: Mapping[str, object], known: list[str]) -> None:
    unknown = params.keys() - known
    if unknown:
        names = ", ".join([*known, "rope_theta"])
        raise KitError(f"{kind} scaling has no {min(unknown)}=. It takes {names}.")


def describe_scaling(kind: str, factor: object = None, **params: object) -> str:
    """A short label, such as "yarn x4, beta_fast 16"."""
    scaling = f"{kind} x{factor:.3g}" if isinstance(factor, int | float) else str(kind)
    numbers = {name: value for name, value in params.items() if isinstance(value, int | float)}
    return ", ".join([scaling, *(f"{name} {value:g}" for name, value in numbers.items())])
