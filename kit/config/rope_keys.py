"""The parameters of each kind of RoPE scaling, and the checks that turn them into a `RopeSpec`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kit.config.fields import REQUIRED, ROPE_GROUPS, Check, Fields, flag, positive, text, unquote
from kit.config.rope import RopeSpec
from kit.errors import KitError, check_number

check_factor = partial(check_number, low=1, high=1e6)
check_theta = partial(check_number, above=1)


def check_stretches(name: str, value: Any) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise KitError(f"{name} must be a list with a number for each RoPE pair; got {value!r}.")
    return tuple(positive(f"{name}[{index}]", unquote(item)) for index, item in enumerate(value))


# kind -> its own parameters -> (check, default). A default of None leaves the parameter out.
PARAMETERS: dict[str, dict[str, tuple[Check, Any]]] = {
    "default": {},
    "linear": {},
    "dynamic": {},
    "yarn": {
        "beta_fast": (positive, None),
        "beta_slow": (positive, None),
        "attention_factor": (positive, None),
        "mscale": (partial(check_number, low=0), None),
        "mscale_all_dim": (partial(check_number, low=0), None),
        "truncate": (flag, None),
    },
    "llama3": {"low_freq_factor": (positive, REQUIRED), "high_freq_factor": (positive, REQUIRED)},
    "longrope": {
        "short_factor": (check_stretches, REQUIRED),
        "long_factor": (check_stretches, REQUIRED),
        "attention_factor": (positive, None),
    },
}


def grouped(*names: str) -> list[str]:
    return [f"{group}.{name}" for group in ROPE_GROUPS for name in names]


def read_rope(fields: Fields, width: int, pairing: str, trained: int, claimed: int) -> RopeSpec:
    """`fields` holds one set of `rope_parameters`, for a model with those trained and claimed lengths."""
    if width < 2 or width % 2:
        raise fields.error(f"head_dim times partial_rotary_factor is {width}, which is not a whole number of pairs.")
    theta = fields.get(*grouped("rope_theta"), check=check_theta)
    kind = fields.get(*grouped("rope_type"), check=text, default="default")
    ratio = max(claimed / trained, 1.0)
    implied = {"default": 1.0, "yarn": ratio, "longrope": ratio}.get(kind, REQUIRED)
    factor = fields.get(*grouped("factor"), check=check_factor, default=implied)
    params = {
        name: value
        for name, (check, default) in PARAMETERS[kind].items()
        if (value := fields.get(*grouped(name), check=check, default=default)) is not None
    }
    # transformers starts dynamic scaling at the claimed length, whatever else the config says.
    rope = RopeSpec(kind, theta, factor, width, pairing, claimed if kind == "dynamic" else trained, params)
    check_consistent(rope, fields.origin)
    return rope


def check_consistent(rope: RopeSpec, origin: str) -> None:
    """The rules that involve more than one parameter."""
    params = rope.params
    for name in ("short_factor", "long_factor"):
        if name in params and len(params[name]) != rope.pairs:
            raise KitError(f"{origin}: {name} has {len(params[name])} numbers for {rope.pairs} RoPE pairs.")
    if rope.kind == "llama3" and params["high_freq_factor"] < params["low_freq_factor"]:
        raise KitError(f"{origin}: high_freq_factor must be at least low_freq_factor.")
    if params.get("beta_fast", 32) < params.get("beta_slow", 1):
        raise KitError(f"{origin}: beta_fast must be at least beta_slow.")
