"""Reading lengths and rotary embeddings from a transformers text config."""

import math
from collections.abc import Mapping
from typing import Any

from kit.config.fields import Fields
from kit.config.rope import RopeSpec
from kit.config.rope_keys import PARAMETERS, read_rope
from kit.errors import KitError

FULL_ATTENTION = "full_attention"
TRAINED_LENGTH = "original_max_position_embeddings"


def rope_parameters_by_type(config: Any) -> dict[str | None, Mapping[str, Any]]:
    """The `rope_parameters` of each layer type that rotates. A config with one set for all layers has the key None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {name: one for name, one in parameters.items() if isinstance(one, Mapping)}
    return by_type or ({None: parameters} if parameters.get("rope_theta") is not None else {})


def lengths_of(config: Any, parameters: Mapping[str, Any] | None = None) -> tuple[int | None, int | None]:
    """The length that a model was trained to before any scaling, and the length that its config claims.

    `parameters` are those of one layer type, by default the full-attention layers. A model with no limit, such as
    Mamba, gives None twice.
    """
    by_type = rope_parameters_by_type(config)
    if parameters is None:
        parameters = by_type.get(FULL_ATTENTION) or next(iter(by_type.values()), {})
    claimed = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if claimed is None or claimed < 1:
        return None, None
    dual_chunks = getattr(config, "dual_chunk_attention_config", None) or {}
    outer, inner = getattr(config, TRAINED_LENGTH, None), parameters.get(TRAINED_LENGTH)
    # transformers prefers the outer key, unless each layer type has parameters of its own.
    stated = (outer or inner if None in by_type else inner or outer) or dual_chunks.get(TRAINED_LENGTH)
    # Vicuna-16k and LongChat keep the trained length under the usual key, and the scaled one under their own.
    scaled = getattr(config, "max_sequence_length", None)
    if parameters.get("rope_type") == "linear" and scaled == claimed * parameters["factor"]:
        return stated or claimed, scaled
    return stated or claimed, claimed


def supported_length(config: Any) -> float:
    """The length that a model was trained or scaled for, or infinity if its config names none."""
    claimed, by_type = lengths_of(config)[1] or math.inf, rope_parameters_by_type(config)
    dynamic = [rope.get("factor") or 1 for rope in by_type.values() if rope.get("rope_type") == "dynamic"]
    return round(claimed * max(dynamic)) if dynamic else claimed


def is_ordinary(parameters: Mapping[str, Any]) -> bool:
    """Whether a `RopeSpec` can describe these `rope_parameters`. With `alpha`, Hunyuan uses a formula of its own."""
    kind = parameters.get("rope_type", "default")
    return kind in PARAMETERS and not (kind == "dynamic" and parameters.get("alpha"))


def rope_of(config: Any, layer_type: str | None = None, *, pairing: str, pairs: int | None = None) -> RopeSpec:
    """The rotary embedding that a text config gives the layers of `layer_type`, by default the full-attention ones.

    A config with one rotary embedding gives it for any `layer_type`. `pairs` is the number of frequencies in the
    model's rotary module, which settles the width: some classes ignore `partial_rotary_factor`.
    """
    origin, by_type = type(config).__name__, rope_parameters_by_type(config)
    default = FULL_ATTENTION if len(by_type) != 1 or None in by_type else next(iter(by_type))
    if (parameters := by_type.get(None) or by_type.get(layer_type or default)) is None:
        others = f" for {layer_type or default!r} layers, only for {', '.join(map(repr, by_type))}" if by_type else ""
        raise KitError(f"{origin} has no rotary embedding{others}.")
    kind = parameters.get("rope_type", "default")
    if not is_ordinary(parameters):
        raise KitError(f"{origin} has a {kind} rotary embedding of its own design, which the kit cannot describe.")

    known = {key: parameters.get(key) for key in ("rope_type", "rope_theta", "factor", *PARAMETERS[kind])}
    if kind == "longrope" and "long_mscale" in parameters:  # Phi-3.5-MoE's name for it
        known["attention_factor"] = parameters["long_mscale"]
    if None not in by_type:
        known.pop("truncate", None)  # transformers reads it only from a config with one rotary embedding
    if kind == "default":
        known["factor"] = None  # left over from another kind, and not applied
    trained, claimed = lengths_of(config, parameters)
    if trained is None or claimed is None:
        raise KitError(f"{origin} has no max_position_embeddings, so its trained length is unknown.")
    width = 2 * pairs if pairs else _rotary_width(layer_config(config, layer_type or default), parameters)
    return read_rope(Fields({"rope_parameters": known}, origin), width, pairing, trained, claimed)


def layer_config(config: Any, layer_type: str | None = FULL_ATTENTION) -> Any:
    """`config` as the first layer of `layer_type` sees it. Gemma 4's head size, for one, differs by layer."""
    if not getattr(config, "is_heterogeneous", False):
        return config
    types = getattr(config, "layer_types", None) or []
    return config.per_layer_config[types.index(layer_type) if layer_type in types else 0]


def _rotary_width(config: Any, parameters: Mapping[str, Any]) -> int:
    if latent := getattr(config, "qk_rope_head_dim", None):
        return latent
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(head_dim * parameters.get("partial_rotary_factor", 1.0))
