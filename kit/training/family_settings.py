"""The config keys that some families need set for training."""

from typing import Any, NamedTuple

from kit.dtypes import dtype_name
from kit.errors import KitError, check_choice, check_number


class Keys(NamedTuple):
    aux_loss: str | None = None
    router_logits: str | None = None
    dtype_flags: tuple[tuple[str, str], ...] = ()  # each flag, and the dtype that it stands for


ROUTED = Keys("router_aux_loss_coef", "output_router_logits")
FAMILY_KEYS = {
    "mixtral": ROUTED,
    "qwen2_moe": ROUTED,
    "qwen3_moe": ROUTED,
    "deepseek": Keys("aux_loss_alpha"),
    "qwen": Keys(dtype_flags=(("fp16", "float16"), ("bf16", "bfloat16"), ("fp32", "float32"))),
}


def apply_family_settings(config: Any, *, dtype: Any = None, aux_loss_coef: float | None = None) -> dict[str, Any]:
    """Set what the family of `config` needs for training, in place, and return what changed.

    `prepare_for_training` does this. Call it yourself on the config, or the dict, of a model that you will load.
    """
    changes = family_settings(config, dtype, aux_loss_coef)
    for key, value in changes.items():
        if isinstance(config, dict):
            config[key] = value
        else:
            setattr(config, key, value)
    return changes


def family_settings(config: Any, dtype: Any, aux_loss_coef: float | None) -> dict[str, Any]:
    def current(key: str) -> Any:
        return config.get(key) if isinstance(config, dict) else getattr(config, key, None)

    if not current("model_type"):
        raise KitError(f"Expected a transformers config, or a dict with a model_type; got a {type(config).__name__}.")
    keys, wanted = FAMILY_KEYS.get(current("model_type"), Keys()), dict[str, Any]()
    if aux_loss_coef is not None:
        if keys.aux_loss is None:
            raise KitError(f"aux_loss_coef is for a mixture of experts, and {current('model_type')} has no such loss.")
        wanted[keys.aux_loss] = check_number("aux_loss_coef", aux_loss_coef, low=0)
    if keys.router_logits:
        wanted[keys.router_logits] = True
    if dtype is not None and keys.dtype_flags:
        name = check_choice("dtype", dtype_name(dtype), [meaning for _, meaning in keys.dtype_flags])
        wanted |= {flag: meaning == name for flag, meaning in keys.dtype_flags}
    return {key: value for key, value in wanted.items() if current(key) != value}
