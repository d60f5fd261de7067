"""The config keys that the kit adds: for its altered models, saved patches and packed layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import GlmConfig, GPTNeoXConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

# A saved config has the lowest version that can read it, so that an older release refuses only what
# it would get wrong. Version 1 has changed layers, and version 2 a remapping or an ablation.
FORMAT_KEY, FORMAT_VERSION = "kit_format_version", 2
ALTERED_VERSION = 1
REMAPPING_KEY = "kit_remapping"
ABLATIONS_KEY = "kit_ablations"


# Such a model saves under a type that transformers does not know. Under its class's own type, stock transformers
# would load it without the changes, and compute something else.
# The config keys that ask for a change, with the values that leave the class as it is.
UNALTERED: dict[str, dict[str, Any]] = {
    "glm": {"mlp_bias": False, "prefix_length": 0, "final_norm": True},
    "gpt_neox": {"norm": "layer"},
}


class AlteredGlmConfig(GlmConfig):
    model_type = "kit_glm"


class AlteredGPTNeoXConfig(GPTNeoXConfig):
    model_type = "kit_gpt_neox"


ALTERED = {"glm": AlteredGlmConfig, "gpt_neox": AlteredGPTNeoXConfig}


def is_altered(config: PreTrainedConfig) -> bool:
    return type(config) in ALTERED.values()


def with_alterations(config: PreTrainedConfig, **changes: object) -> PreTrainedConfig:
    """`config` with `changes`, as an altered config if any of its keys asks for that."""
    model_type = config.model_type.removeprefix("kit_")
    usual, values = UNALTERED.get(model_type, {}), config.to_dict() | changes
    if all(values.get(key, value) == value for key, value in usual.items()):
        for key in vars(config).keys() & usual.keys():
            delattr(config, key)
        return config
    del values["model_type"]
    return ALTERED[model_type](**usual | values | {FORMAT_KEY: ALTERED_VERSION})


def set_patch_keys(config: PreTrainedConfig, patches: Mapping[str, object]) -> None:
    """Give `config` these remapping and ablation keys and no others, and the version for that."""
    for part in (config, config.get_text_config()):
        for key in (REMAPPING_KEY, ABLATIONS_KEY, FORMAT_KEY):
            vars(part).pop(key, None)
    config.get_text_config().update(dict(patches))
    if patches or is_altered(config):
        setattr(config, FORMAT_KEY, FORMAT_VERSION if patches else ALTERED_VERSION)


def alter_layers(model: PreTrainedModel) -> None:
    """Make the changes that an altered config asks for, in a model whose weights are still empty."""
    decoder, config = model.base_model, model.config
    if isinstance(config, AlteredGPTNeoXConfig):
        for name, module in list(decoder.named_modules()):
            if isinstance(module, nn.LayerNorm):
                decoder.set_submodule(name, LlamaRMSNorm(config.hidden_size, config.layer_norm_eps))
    elif isinstance(config, AlteredGlmConfig):
        if not config.final_norm:
            decoder.norm = nn.Identity()
        for layer in decoder.layers:
            for linear in (
                layer.self_attn.o_proj,
                layer.mlp.gate_up_proj,
                layer.mlp.down_proj,
            ) * config.mlp_bias:
                linear.bias = nn.Parameter(torch.empty(linear.out_features))
            for name in ("prefix_keys", "prefix_values") * bool(config.prefix_length):
                empty = torch.empty(
                    config.num_key_value_heads, config.prefix_length, config.head_dim
                )
                layer.self_attn.register_parameter(name, nn.Parameter(empty))
