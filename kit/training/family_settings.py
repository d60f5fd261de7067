"""The config keys that a model family needs for training."""

from collections.abc import Mapping

from transformers import CONFIG_MAPPING, PreTrainedConfig

from kit.devices import DType, dtype_name
from kit.errors import KitError, check_choice, check_number

ROUTER_WEIGHT = "router_aux_loss_coef"
ROUTER_LOGITS = "output_router_logits"
# These train with their router loss by default. Any other MoE does once `aux_loss_coef` is given.
ALWAYS_BALANCED = ("mixtral", "qwen2_moe", "qwen3_moe")
QWEN_DTYPE_FLAGS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
QWEN_USES_FLASH = {
    "flash_attention_2": True,
    "flash_attention_3": True,
    "sdpa": False,
    "eager": False,
}
Settings = dict[str, float | bool]


def apply_family_settings(
    config: PreTrainedConfig | dict[str, object],
    *,
    dtype: DType | None = None,
    aux_loss_coef: float | None = None,
    attn_implementation: str | None = None,
) -> Settings:
    """Set the config keys that this model family needs for training, in place.

    `prepare_for_training` does this. Call it yourself on the config of a model that you will load.

    Args:
        config: A transformers config, or a dict with a `model_type`.
        dtype: For Qwen 1 alone, whose own code reads flags in place of a dtype.
        aux_loss_coef: The weight of an MoE's router loss. Giving it switches that loss on.
        attn_implementation: For Qwen 1 alone, whose own code reads `use_flash_attn`.

    Returns:
        The keys that changed, with their new values.

    Example:
        >>> kit.apply_family_settings({"model_type": "mixtral"}, aux_loss_coef=0.02)
        {'router_aux_loss_coef': 0.02, 'output_router_logits': True}
    """
    changes = family_settings(config, dtype, aux_loss_coef, attn_implementation)
    for key, value in changes.items():
        if isinstance(config, dict):
            config[key] = value
        else:
            setattr(config, key, value)
    return changes


def family_settings(
    config: PreTrainedConfig | dict[str, object],
    dtype: DType | None,
    aux_loss_coef: float | None,
    attention: str | None = None,
) -> Settings:
    """The values that `config` needs, and does not have yet."""
    family = _value_in(config, "model_type")
    if not family:
        raise KitError(
            "Expected a transformers config, or a dict with a model_type; "
            f"got a {type(config).__name__}."
        )
    wanted = _router_settings(str(family), aux_loss_coef)
    if family == "qwen":
        own_attention = _value_in(config, "_attn_implementation")
        wanted |= _qwen_flags(dtype, own_attention if attention is None else attention)
    return {key: value for key, value in wanted.items() if _value_in(config, key) != value}


def _value_in(config: PreTrainedConfig | Mapping[str, object], key: str) -> object:
    return config.get(key) if isinstance(config, dict) else getattr(config, key, None)


def _router_settings(family: str, aux_loss_coef: float | None) -> Settings:
    if aux_loss_coef is None:
        return {ROUTER_LOGITS: True} if family in ALWAYS_BALANCED else {}
    weight = check_number("aux_loss_coef", aux_loss_coef, low=0)
    if family == "deepseek":
        return {"aux_loss_alpha": weight}
    settings = {ROUTER_WEIGHT: weight, ROUTER_LOGITS: True}
    if family in CONFIG_MAPPING and all(hasattr(CONFIG_MAPPING[family], key) for key in settings):
        return settings
    raise KitError(f"aux_loss_coef weights the router loss of an MoE, and {family} has none.")


def _qwen_flags(dtype: DType | None, attention: object) -> Settings:
    flags: Settings = {}
    if dtype is not None:
        chosen = check_choice("dtype", dtype_name(dtype), QWEN_DTYPE_FLAGS)
        flags = {flag: name == chosen for name, flag in QWEN_DTYPE_FLAGS.items()}
    if attention:
        chosen = check_choice("attn_implementation", attention, QWEN_USES_FLASH)
        flags["use_flash_attn"] = QWEN_USES_FLASH[chosen]
    return flags
