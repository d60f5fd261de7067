"""The config keys that the kit adds, for its altered models and its saved patches."""

from collections.abc import Mapping

import torch
from torch import nn
from transformers import GlmConfig, GPTNeoXConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from kit.config.fields import Fields, Values, count, nested, size
from kit.errors import check_choice, check_flag

# A saved config has the lowest version that can read it, so that an older release refuses only what
# it would get wrong.
FORMAT_KEY = "kit_format_version"
ALTERED_VERSION = 1  # has changed layers
FORMAT_VERSION = 2  # may also have a remapping or an ablation
REMAPPING_KEY = "kit_remapping"
ABLATIONS_KEY = "kit_ablations"

# The config keys that ask for changed layers, with the values that leave the class as it is.
UNALTERED: dict[str, dict[str, bool | int | str]] = {
    "glm": {"mlp_bias": False, "prefix_length": 0, "final_norm": True},
    "gpt_neox": {"norm": "layer"},
}


# An altered model saves under a type that transformers does not know. Under its class's own type,
# stock transformers would load it without the changes, and compute something else.
class AlteredGlmConfig(GlmConfig):
    model_type = "kit_glm"


class AlteredGPTNeoXConfig(GPTNeoXConfig):
    model_type = "kit_gpt_neox"


ALTERED = {"glm": AlteredGlmConfig, "gpt_neox": AlteredGPTNeoXConfig}


def check_own_keys(values: Values, origin: str) -> None:
    """Refuse a bad value in a key that the kit reads, and that transformers does not check."""
    fields = Fields(values, origin)
    if fields.get(FORMAT_KEY, check=size, default=FORMAT_VERSION) > FORMAT_VERSION:
        raise fields.error(
            f"{FORMAT_KEY} is above {FORMAT_VERSION}. A later version saved this. Upgrade the kit."
        )
    if values.get("quantization_config"):
        nested(values, "quantization_config", origin)
    if values["model_type"] == "gpt_neox":
        check_choice(f"{origin}: norm", values.get("norm", "layer"), ("layer", "rms"))
    if values["model_type"] == "glm":
        fields.get("mlp_bias", check=check_flag, default=None)
        fields.get("final_norm", check=check_flag, default=None)
        fields.get("prefix_length", check=count, default=None)


def is_altered(config: PreTrainedConfig) -> bool:
    return type(config) in ALTERED.values()


def with_alterations(config: PreTrainedConfig, **changes: bool | int | str) -> PreTrainedConfig:
    """`config` with `changes`, as an altered config if any of its keys asks for that."""
    model_type = config.model_type.removeprefix("kit_")
    usual = UNALTERED.get(model_type, {})
    values = usual | config.to_dict() | changes
    if all(values[key] == value for key, value in usual.items()):
        for key in usual:
            vars(config).pop(key, None)
        return config
    del values["model_type"]
    values[FORMAT_KEY] = ALTERED_VERSION
    return ALTERED[model_type](**values)


def set_patch_keys(config: PreTrainedConfig, patches: Mapping[str, object]) -> None:
    """Give `config` these remapping and ablation keys and no others, and the version for that."""
    for part in (config, config.get_text_config()):
        for key in (REMAPPING_KEY, ABLATIONS_KEY, FORMAT_KEY):
            vars(part).pop(key, None)
    config.get_text_config().update(dict(patches))
    if patches:
        setattr(config, FORMAT_KEY, FORMAT_VERSION)
    elif is_altered(config):
        setattr(config, FORMAT_KEY, ALTERED_VERSION)


def alter_layers(model: PreTrainedModel) -> None:
    """Make the changes that an altered config asks for, in a model whose weights are empty."""
    if isinstance(model.config, AlteredGPTNeoXConfig):
        _alter_gpt_neox(model.base_model, model.config)
    elif isinstance(model.config, AlteredGlmConfig):
        _alter_glm(model.base_model, model.config)


def _alter_gpt_neox(decoder: PreTrainedModel, config: AlteredGPTNeoXConfig) -> None:
    for name, module in list(decoder.named_modules()):
        if isinstance(module, nn.LayerNorm):
            decoder.set_submodule(name, LlamaRMSNorm(config.hidden_size, config.layer_norm_eps))


def _alter_glm(decoder: PreTrainedModel, config: AlteredGlmConfig) -> None:
    if not config.final_norm:
        decoder.norm = nn.Identity()
    for layer in decoder.layers:
        if config.mlp_bias:
            for linear in (layer.self_attn.o_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj):
                linear.bias = nn.Parameter(torch.empty(linear.out_features))
        if config.prefix_length:
            shape = (config.num_key_value_heads, config.prefix_length, config.head_dim)
            layer.self_attn.prefix_keys = nn.Parameter(torch.empty(shape))
            layer.self_attn.prefix_values = nn.Parameter(torch.empty(shape))
