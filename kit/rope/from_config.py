"""Reading lengths and rotary embeddings from a transformers text config."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from kit.errors import KitError
from kit.rope.spec import PARAMETERS, RopeSpec, check_theta, with_scaling

FULL_ATTENTION = "full_attention"
TRAINED_LENGTH = "original_max_position_embeddings"


def rope_parameters_by_type(config: PreTrainedConfig) -> dict[str | None, Mapping[str, Any]]:
    """The `rope_parameters` of each layer type that rotates. A config with one set for all layers has the key None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {name: one for name, one in parameters.items() if isinstance(one, Mapping)}
    return by_type or ({None: parameters} if parameters.get("rope_theta") is not None else {})


def lengths_of(
    config: PreTrainedConfig, parameters: Mapping[str, Any] | None = None
) -> tuple[int | None, int | None]:
    """The length that a model was trained to before any scaling, and the length that its config claims.

    `parameters` are those of one layer type, by default the full-attention layers. A model with no limit, such as
    Mamba, gives None twice.
    """
    by_type = rope_parameters_by_type(config)
    if parameters is None:
        parameters = by_type.get(FULL_ATTENTION) or next(iter(by_type.values()), {})
    claimed = getattr(config, "max_position_embeddings", None) or getattr(
        config, "max_seq_len", None
    )
    if claimed is None or claimed < 1:
        return None, None
    dual_chunks = getattr(config, "dual_chunk_attention_config", None) or {}
    outer, inner = getattr(config, TRAINED_LENGTH, None), parameters.get(TRAINED_LENGTH)
    # transformers prefers the outer key, unless each layer type has parameters of its own.
    stated = (outer or inner if None in by_type else inner or outer) or dual_chunks.get(
        TRAINED_LENGTH
    )
    # Vicuna-16k and LongChat keep the trained length under the usual key, and the scaled one under their own.
    scaled = getattr(config, "max_sequence_length", None)
    if parameters.get("rope_type") == "linear" and scaled == claimed * parameters["factor"]:
        return stated or claimed, scaled
    return stated or claimed, claimed


def supported_length(config: PreTrainedConfig) -> float:
    """The length that a model was trained or scaled for, or infinity if its config names none."""
    claimed, by_type = lengths_of(config)[1] or math.inf, rope_parameters_by_type(config)
    dynamic = [
        rope.get("factor") or 1 for rope in by_type.values() if rope.get("rope_type") == "dynamic"
    ]
    return round(claimed * max(dynamic)) if dynamic else claimed


def is_ordinary(parameters: Mapping[str, object]) -> bool:
    """Whether a `RopeSpec` can describe these `rope_parameters`. With `alpha`, Hunyuan uses a formula of its own."""
    kind = parameters.get("rope_type", "default")
    return kind in PARAMETERS and not (kind == "dynamic" and parameters.get("alpha"))


def rope_of(
    config: PreTrainedConfig,
    layer_type: str | None = None,
    *,
    pairing: str,
    pairs: int | None = None,
) -> RopeSpec:
    """The rotary embedding that a text config gives the layers of `layer_type`, by default the full-attention ones.

    A config with one rotary embedding gives it for any `layer_type`. `pairs` is the number of frequencies in the
    model's rotary module, which settles the width: some classes ignore `partial_rotary_factor`.
    """
    origin, by_type = type(config).__name__, rope_parameters_by_type(config)
    layer_type = layer_type or default_layer_type(config)
    if (parameters := by_type.get(None) or by_type.get(layer_type)) is None:
        others = (
            f" for {layer_type!r} layers, only for {', '.join(map(repr, by_type))}"
            if by_type
            else ""
        )
        raise KitError(f"{origin} has no rotary embedding{others}.")
    kind = parameters.get("rope_type", "default")
    if not is_ordinary(parameters):
        raise KitError(
            f"{origin} has a {kind} rotary embedding of its own design, which the kit cannot describe."
        )
    trained, claimed = lengths_of(config, parameters)
    if trained is None or claimed is None:
        raise KitError(
            f"{origin} has no max_position_embeddings, so its trained length is unknown."
        )
    width = 2 * pairs if pairs else _rotary_width(layer_config(config, layer_type), parameters)
    if width < 2 or width % 2:
        raise KitError(
            f"head_dim times partial_rotary_factor is {width}, which is not a whole number of pairs."
        )

    theta = check_theta("rope_parameters.rope_theta", parameters.get("rope_theta"))
    # transformers starts dynamic scaling at the claimed length, whatever else the config says.
    rope = RopeSpec(
        "default", theta, 1.0, width, pairing, claimed if kind == "dynamic" else trained
    )
    if kind == "default":
        return rope
    given = dict(parameters)
    if kind == "longrope" and config.model_type == "phimoe":  # other classes ignore this key
        given["attention_factor"] = given.get("long_mscale")
    if None not in by_type:
        given.pop(
            "truncate", None
        )  # transformers reads it only from a config with one rotary embedding
    if given.get("factor") is None and kind in ("yarn", "longrope"):
        given["factor"] = max(claimed / trained, 1.0)
    return with_scaling(rope, kind, given.get("factor"), given, "rope_parameters.")


def default_layer_type(config: PreTrainedConfig) -> str:
    """The only layer type that has a rotary embedding, or else full attention."""
    types = list(filter(None, rope_parameters_by_type(config)))
    return types[0] if len(types) == 1 else FULL_ATTENTION


def layer_config(
    config: PreTrainedConfig, layer_type: str | None = FULL_ATTENTION
) -> PreTrainedConfig:
    """`config` as the first layer of `layer_type` sees it. Gemma 4's head size, for one, differs by layer."""
    if not getattr(config, "is_heterogeneous", False):
        return config
    types = getattr(config, "layer_types", None) or []
    return config.per_layer_config[types.index(layer_type) if layer_type in types else 0]


def _rotary_width(config: PreTrainedConfig, parameters: Mapping[str, Any]) -> int:
    if latent := getattr(config, "qk_rope_head_dim", None):
        return latent
    return int(head_size(config) * parameters.get("partial_rotary_factor", 1.0))


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
