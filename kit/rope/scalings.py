"""The kinds of RoPE scaling and their parameters, checked alike whether a config or a user gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kit.errors import KitError, check_choice, check_flag, check_index, check_integer, check_number, check_positive
from kit.rope.spec import RopeSpec

KINDS = ("default", "linear", "ntk", "dynamic", "yarn", "llama3", "longrope", "stretch")
check_factor = partial(check_number, low=1, high=1e6)
check_theta = partial(check_number, above=1)


def check_stretches(name: str, value: object) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise KitError(f"{name} must be a list with a number for each RoPE pair; got {value!r}.")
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
    "longrope": {"short_factor": check_stretches, "long_factor": check_stretches, "attention_factor": check_positive},
}
REQUIRED = ("low_freq_factor", "high_freq_factor", "short_factor", "long_factor")


def with_scaling(rope: RopeSpec, kind: str, factor: object, given: Mapping[str, object], prefix: str = "") -> RopeSpec:
    """`rope` with a scaling of one of transformers' kinds. Error messages put `prefix` before a parameter's name."""
    params: dict[str, Any] = {}
    for name, check in PARAMETERS[kind].items():
        if given.get(name) is not None:
            params[name] = value = check(prefix + name, given[name])
            if isinstance(value, tuple) and len(value) != rope.pairs:
                raise KitError(f"{prefix}{name} has {len(value)} numbers for {rope.pairs} RoPE pairs.")
        elif name in REQUIRED:
            raise KitError(f"{prefix}{name} is missing, and {kind} scaling needs it.")
    if kind == "llama3" and params["high_freq_factor"] < params["low_freq_factor"]:
        raise KitError(f"{prefix}high_freq_factor must be at least low_freq_factor.")
    if params.get("beta_fast", 32) < params.get("beta_slow", 1):
        raise KitError(f"{prefix}beta_fast must be at least beta_slow.")
    return replace(rope, kind=kind, factor=check_factor(f"{prefix}factor", factor), params=params)


def scaled_rope(
    rope: RopeSpec, kind: str, *, factor: float | None = None, length: int | None = None, **params: Any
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
        kind, params = "longrope", {"attention_factor": 1.0, "short_factor": stretch, "long_factor": stretch} | params
        factor = max(*stretch, 1.0) if factor is None and length is None else factor
    if factor is None and length is None and kind != "default":
        raise KitError(f"{kind} scaling needs factor=, or length= for the length to reach.")
    if kind == "default" and factor is not None and check_factor("factor", factor) != 1:
        raise KitError('The "default" kind takes rope_theta= and no factor. For a theta from a factor, use "ntk".')
    factor = check_factor("factor", (length or trained) / trained if factor is None else factor)
    if kind == "ntk":  # bloc97, 2023
        _refuse_unknown(kind, params, [])
        return replace(rope, theta=rope.ntk_theta(factor), factor=factor)

    _refuse_unknown(kind, params, list(PARAMETERS[kind]))
    defaults = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "short_factor": (1.0,) * rope.pairs}  # as in Llama 3.1
    return with_scaling(rope, kind, factor, defaults | params)


def describe_scaling(kind: str, factor: object = None, **params: Any) -> str:
    """A short label, such as "yarn x4, beta_fast 16"."""
    words = [f"{kind} x{factor:.3g}" if isinstance(factor, int | float) else str(kind)]
    return ", ".join(words + [f"{name} {v:g}" for name, v in params.items() if isinstance(v, int | float)])


def _each_pairs_stretch(stretch: object, pairs: int) -> tuple[float, ...]:
    if isinstance(stretch, Mapping):
        given = {
            check_index("a pair in stretch", pair, pairs): check_positive("stretch", by) for pair, by in stretch.items()
        }
        return tuple(given.get(pair, 1.0) for pair in range(pairs))
    if len(stretch := check_stretches("stretch", stretch)) != pairs:
        raise KitError(f"stretch has {len(stretch)} numbers for {pairs} RoPE pairs. A dict may name only some.")
    return stretch


def _refuse_unknown(kind: str, params: Mapping[str, Any], known: list[str]) -> None:
    if unknown := sorted(params.keys() - known):
        raise KitError(f"{kind} scaling has no {unknown[0]}=. It takes {', '.join([*known, 'rope_theta'])}.")
