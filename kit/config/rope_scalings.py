"""From a user's request for a scaling to a `RopeSpec`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kit.config.fields import REQUIRED, positive
from kit.config.rope import RopeSpec
from kit.config.rope_keys import PARAMETERS, check_consistent, check_factor, check_stretches, check_theta
from kit.errors import KitError, check_choice, check_index, check_integer

KINDS = ("default", "linear", "ntk", "dynamic", "yarn", "llama3", "longrope", "stretch")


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
    defaults = {
        "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0},  # Llama 3.1's own
        "longrope": {"short_factor": (1.0,) * rope.pairs},
    }
    params = defaults.get(kind, {}) | params  # type: ignore[operator]
    for name, (check, default) in PARAMETERS[kind].items():
        if name in params:
            params[name] = check(name, params[name])
        elif default is REQUIRED:
            raise KitError(f"{kind} scaling needs {name}=, with a number for each of the {rope.pairs} RoPE pairs.")
    rope = replace(rope, kind=kind, factor=factor, params=params)
    check_consistent(rope, kind)
    return rope


def describe_scaling(kind: str, factor: Any = None, **params: Any) -> str:
    """A short label, such as "yarn x4, beta_fast 16"."""
    words = [f"{kind} x{factor:.3g}" if isinstance(factor, int | float) else str(kind)]
    return ", ".join(words + [f"{name} {v:g}" for name, v in params.items() if isinstance(v, int | float)])


def _each_pairs_stretch(stretch: Any, pairs: int) -> tuple[float, ...]:
    if isinstance(stretch, Mapping):
        given = {check_index("a pair in stretch", pair, pairs): positive("stretch", by) for pair, by in stretch.items()}
        return tuple(given.get(pair, 1.0) for pair in range(pairs))
    if len(stretch := check_stretches("stretch", stretch)) != pairs:
        raise KitError(f"stretch has {len(stretch)} numbers for {pairs} RoPE pairs. A dict may name only some.")
    return stretch


def _refuse_unknown(kind: str, params: Mapping[str, Any], known: list[str]) -> None:
    if unknown := sorted(params.keys() - known):
        raise KitError(f"{kind} scaling has no {unknown[0]}=. It takes {', '.join([*known, 'rope_theta'])}.")
