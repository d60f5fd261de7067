"""Reading lengths and rotary embeddings from a transformers text config."""

import math
from collections.abc import Mapping

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from kit.errors import KitError
from kit.rope.spec import PARAMETERS, RopeSpec, check_theta, with_scaling

FULL_ATTENTION = "full_attention"
TRAINED_LENGTH = "original_max_position_embeddings"


def rope_parameters_by_type(config: PreTrainedConfig) -> dict[str | None, RopeParameters]:
    """The `rope_parameters` of each layer type that rotates.

    A config with one set for all layers has the key None.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {name: one for name, one in parameters.items() if isinstance(one, Mapping)}
    if not by_type and parameters.get("rope_theta") is not None:
        return {None: parameters}
    return by_type


def lengths_of(
    config: PreTrainedConfig, parameters: RopeParameters | None = None
) -> tuple[int | None, int | None]:
    """The length that a model was trained to before any scaling, and the one its config claims.

    `parameters` are those of one layer type, by default the full-attention layers. A model with no
    limit, such as Mamba, gives None twice.
    """
    usual = getattr(config, "max_position_embeddings", None)
    claimed = usual or getattr(config, "max_seq_len", None)
    if claimed is None or claimed < 1:
        return None, None
    if parameters is None:
        parameters = _main_parameters(config)
    trained = _stated_trained_length(config, parameters) or claimed

    # Vicuna-16k and LongChat keep the trained length under the usual key, and the scaled one here.
    scaled = getattr(config, "max_sequence_length", None)
    if parameters.get("rope_type") == "linear" and scaled == claimed * parameters["factor"]:
        return trained, scaled
    return trained, claimed


def _main_parameters(config: PreTrainedConfig) -> RopeParameters:
    """Those of the full-attention layers, or else the first. They are empty without a RoPE."""
    by_type = rope_parameters_by_type(config)
    return by_type.get(FULL_ATTENTION) or next(iter(by_type.values()), {})


def _stated_trained_length(config: PreTrainedConfig, parameters: RopeParameters) -> int | None:
    outer = getattr(config, TRAINED_LENGTH, None)
    inner = parameters.get(TRAINED_LENGTH)
    dual_chunks = getattr(config, "dual_chunk_attention_config", None) or {}
    # transformers prefers the outer key, unless each layer type has parameters of its own.
    first, second = (outer, inner) if None in rope_parameters_by_type(config) else (inner, outer)
    return first or second or dual_chunks.get(TRAINED_LENGTH)


def supported_length(config: PreTrainedConfig) -> float:
    """The length that a model was trained or scaled for, or infinity if its config names none."""
    _, claimed = lengths_of(config)
    if claimed is None:
        return math.inf
    ropes = rope_parameters_by_type(config).values()
    factors = [rope.get("factor") or 1 for rope in ropes if rope.get("rope_type") == "dynamic"]
    return round(claimed * max(factors, default=1))


def is_ordinary(parameters: RopeParameters) -> bool:
    """Whether a `RopeSpec` can describe these `rope_parameters`."""
    kind = parameters.get("rope_type", "default")
    is_hunyuans_formula = kind == "dynamic" and parameters.get("alpha")
    return kind in PARAMETERS and not is_hunyuans_formula


def rope_of(
    config: PreTrainedConfig,
    layer_type: str | None = None,
    *,
    pairing: str,
    pairs: int | None = None,
) -> RopeSpec:
    """The RoPE that a text config gives the layers of `layer_type`, by default full attention.

    A config with one RoPE gives it for any `layer_type`. `pairs` is the number of frequencies in
    the model's rotary module, which settles the width: some classes ignore `partial_rotary_factor`.
    """
    origin = type(config).__name__
    layer_type = layer_type or default_layer_type(config)
    parameters = _parameters_for(config, layer_type)
    kind = parameters.get("rope_type", "default")
    if not is_ordinary(parameters):
        raise KitError(
            f"{origin} has a {kind} rotary embedding of its own design, which the kit cannot "
            "describe."
        )
    trained, claimed = lengths_of(config, parameters)
    if trained is None or claimed is None:
        raise KitError(
            f"{origin} has no max_position_embeddings, so its trained length is unknown."
        )
    if kind == "dynamic":
        trained = claimed  # where transformers starts this scaling, whatever else the config says

    width = 2 * pairs if pairs else _rope_width(layer_config(config, layer_type), parameters)
    theta = check_theta("rope_parameters.rope_theta", parameters.get("rope_theta"))
    rope = RopeSpec("default", theta, 1.0, width, pairing, trained)
    if kind == "default":
        return rope

    followed = _as_followed(config, parameters)
    factor = parameters.get("factor")
    if factor is None and kind in ("yarn", "longrope"):
        factor = max(claimed / trained, 1.0)
    return with_scaling(rope, kind, factor, followed, "rope_parameters.")


def _parameters_for(config: PreTrainedConfig, layer_type: str) -> RopeParameters:
    by_type = rope_parameters_by_type(config)
    parameters = by_type.get(None) or by_type.get(layer_type)
    if parameters is not None:
        return parameters
    fault = f"{type(config).__name__} has no rotary embedding"
    if not by_type:
        raise KitError(f"{fault}.")
    raise KitError(f"{fault} for {layer_type!r} layers, only for {', '.join(map(repr, by_type))}.")


def _as_followed(config: PreTrainedConfig, parameters: RopeParameters) -> RopeParameters:
    """`parameters` as transformers reads them."""
    followed = dict(parameters)
    if parameters["rope_type"] == "longrope" and config.model_type == "phimoe":
        followed["attention_factor"] = parameters.get("long_mscale")  # other classes ignore it
    if None not in rope_parameters_by_type(config):
        followed.pop("truncate", None)  # which is read only from a config with one RoPE
    return followed


def _rope_width(config: PreTrainedConfig, parameters: RopeParameters) -> int:
    width = getattr(config, "qk_rope_head_dim", None)  # under latent attention
    if not width:
        width = int(head_size(config) * parameters.get("partial_rotary_factor", 1.0))
    if width < 2 or width % 2:
        raise KitError(
            f"head_dim times partial_rotary_factor is {width}, which is not a whole number of "
            "pairs."
        )
    return width


def default_layer_type(config: PreTrainedConfig) -> str:
    """The only layer type that has a rotary embedding, or else full attention."""
    types = [name for name in rope_parameters_by_type(config) if name]
    return types[0] if len(types) == 1 else FULL_ATTENTION


def layer_config(
    config: PreTrainedConfig, layer_type: str | None = FULL_ATTENTION
) -> PreTrainedConfig:
    """`config` as the first layer of `layer_type` sees it. Gemma 4's head size differs by layer."""
    if not getattr(config, "is_heterogeneous", False):
        return config
    types = getattr(config, "layer_types", None) or []
    index = types.index(layer_type) if layer_type in types else 0
    return config.per_layer_config[index]


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
