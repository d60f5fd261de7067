"""From the many ways that configs spell RoPE to one checked `RopeSpec`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kit.config.fields import REQUIRED, ROPE_GROUPS, Check, Fields, flag, positive, size, unquote
from kit.config.rope import RopeSpec
from kit.errors import KitError, check_choice, check_number

check_factor = partial(check_number, low=1, high=1e6)
check_theta = partial(check_number, above=1)


def check_stretches(name: str, value: Any) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise KitError(f"{name} must be a list with a number for each rotary pair; got {value!r}.")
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


def read_lengths(
    fields: Fields, claimed_keys: Sequence[str] = (), trained_keys: Sequence[str] = (), default: int | None = None
) -> tuple[int, int]:
    """(trained length, claimed length). A family's own keys for the claimed length come before the usual ones."""
    for keys in (claimed_keys, ["max_position_embeddings"], ["max_sequence_length"]):
        if claimed := fields.read("max_length", *keys, check=size, default=None):
            break
    claimed, key = claimed or default or 2048, "original_max_position_embeddings"
    trained = fields.read("trained_length", *trained_keys, *grouped(key), key, check=partial(size, low=2), default=None)
    return trained or fields.derive("trained_length", claimed, "as max_length"), claimed


def read_rope(
    fields: Fields,
    head_dim: int,
    *,
    lengths: tuple[int, int] | None = None,
    pairing: str = "halves",
    share: float = 1.0,
    theta: float = 10_000.0,
    linear: float = 1.0,
) -> RopeSpec:
    """The last three hold where the config is silent: the part of a head that rotates, theta, a linear factor."""
    share = fields.read(
        "rope.width",
        "partial_rotary_factor",
        "rotary_pct",
        *grouped("partial_rotary_factor"),
        check=partial(positive, high=1),
        default=share,
    )
    width = int(head_dim * share)
    if width < 2 or width % 2:
        raise fields.error(f"head_dim {head_dim} times partial_rotary_factor {share:g} is not a whole number of pairs.")
    theta = fields.read(
        "rope.theta", "rope_theta", "rotary_emb_base", *grouped("rope_theta"), check=check_theta, default=theta
    )

    kind = fields.read("rope.kind", *grouped("rope_type", "type"), check=_check_kind, default=None)
    trained, claimed = lengths or read_lengths(fields)
    ratio = max(claimed / trained, 1.0)
    implied = {None: linear, "default": 1.0, "yarn": ratio, "longrope": ratio}.get(kind, REQUIRED)
    factor = fields.read("rope.factor", *grouped("factor"), check=check_factor, default=implied)
    if kind is None and linear != 1:
        kind = "linear"
    elif kind in ("yarn", "longrope") and fields.sources["rope.factor"] == "default":
        fields.derive("rope.factor", factor, "max_length / trained_length")
    if kind in (None, "default") and factor != 1:
        raise fields.error(f"the rotary factor is {factor:g}, but rope_type names no scaling to apply it with.")
    kind = kind or "default"
    params = {
        name: value
        for name, (check, default) in PARAMETERS[kind].items()
        if (value := fields.get(*grouped(name), check=check, default=default)) is not None
    }
    # Left over from another kind, these change nothing. Any other key might.
    fields.used.update(grouped("finetuned", *(name for names in PARAMETERS.values() for name in names)))
    if unknown := [key for key in fields.unused() if key.startswith(ROPE_GROUPS)]:
        raise fields.error(f"{unknown[0]} is not understood, and may change the rotation.")

    # transformers starts dynamic scaling at the claimed length, whatever else the config says.
    rope = RopeSpec(kind, theta, factor, width, pairing, claimed if kind == "dynamic" else trained, params)
    check_consistent(rope, fields.origin)
    return rope


def check_consistent(rope: RopeSpec, origin: str) -> None:
    """The rules that involve more than one parameter."""
    params = rope.params
    for name in ("short_factor", "long_factor"):
        if name in params and len(params[name]) != rope.pairs:
            raise KitError(f"{origin}: {name} has {len(params[name])} numbers for {rope.pairs} rotary pairs.")
    if rope.kind == "llama3" and params["high_freq_factor"] < params["low_freq_factor"]:
        raise KitError(f"{origin}: high_freq_factor must be at least low_freq_factor.")
    if params.get("beta_fast", 32) < params.get("beta_slow", 1):
        raise KitError(f"{origin}: beta_fast must be at least beta_slow.")


def _check_kind(name: str, value: Any) -> str:
    return check_choice(name, "longrope" if value == "su" else value, PARAMETERS)
