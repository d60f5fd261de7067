"""The config keys that some families need set for training."""

from typing import Any

from transformers import CONFIG_MAPPING

from kit.dtypes import dtype_name
from kit.errors import KitError, check_choice, check_number

ROUTER_WEIGHT, ROUTER_LOGITS = "router_aux_loss_coef", "output_router_logits"
# These train with their router loss by default. Any other MoE does once `aux_loss_coef` is given.
ALWAYS_BALANCED = ("mixtral", "qwen2_moe", "qwen3_moe")
QWEN_DTYPE_FLAGS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
QWEN_ATTENTION = {"flash_attention_2": True, "flash_attention_3": True, "sdpa": False, "eager": False}


def apply_family_settings(
    config: Any, *, dtype: Any = None, aux_loss_coef: float | None = None, attn_implementation: str | None = None
) -> dict[str, Any]:
    """Set the config keys that this model family needs for training, in place, and return those that changed.

    `prepare_for_training` does this. Call it yourself on the config, or the dict, of a model that you will load.
    Qwen 1's own code reads flags in place of `dtype` and `attn_implementation`, so those two are for it alone.
    """
    changes = family_settings(config, dtype, aux_loss_coef, attn_implementation)
    for key, value in changes.items():
        if isinstance(config, dict):
            config[key] = value
        else:
            setattr(config, key, value)
    return changes


def family_settings(config: Any, dtype: Any, aux_loss_coef: float | None, attention: str | None) -> dict[str, Any]:
    def current(key: str) -> Any:
        return config.get(key) if isinstance(config, dict) else getattr(config, key, None)

    if not (family := current("model_type")):
        raise KitError(f"Expected a transformers config, or a dict with a model_type; got a {type(config).__name__}.")
    wanted: dict[str, Any] = {ROUTER_LOGITS: True} if family in ALWAYS_BALANCED else {}
    if aux_loss_coef is not None:
        weight = check_number("aux_loss_coef", aux_loss_coef, low=0)
        if family == "deepseek":
            wanted = {"aux_loss_alpha": weight}
        elif family in CONFIG_MAPPING and all(
            hasattr(CONFIG_MAPPING[family], k) for k in (ROUTER_WEIGHT, ROUTER_LOGITS)
        ):
            wanted = {ROUTER_WEIGHT: weight, ROUTER_LOGITS: True}
        else:
            raise KitError(f"aux_loss_coef weights the router loss of an MoE, and {family} has none.")
    if family == "qwen" and dtype is not None:
        name = check_choice("dtype", dtype_name(dtype), QWEN_DTYPE_FLAGS)
        wanted |= {flag: meaning == name for meaning, flag in QWEN_DTYPE_FLAGS.items()}
    if family == "qwen" and (attention := current("_attn_implementation") if attention is None else attention):
        wanted["use_flash_attn"] = QWEN_ATTENTION[check_choice("attn_implementation", attention, QWEN_ATTENTION)]
    return {key: value for key, value in wanted.items() if current(key) != value}
