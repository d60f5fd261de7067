"""The few changes that make a native model compute what a foreign checkpoint's own code does."""

from typing import Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from kit.attention.interface import IMPLEMENTATION
from kit.attention.tuned_prefix import TunedPrefix
from kit.config.native import alterations
from kit.config.spec import ModelSpec
from kit.errors import KitError
from kit.model.tokens import positions_from_mask


def alter_layers(model: Any, spec: ModelSpec) -> None:
    """Give a model whose weights are still empty the parts that `native.alterations` lists."""
    if not alterations(spec):
        return
    decoder = model.base_model
    if spec._model_type == "gpt_neox":
        for name, module in list(decoder.named_modules()):
            if isinstance(module, nn.LayerNorm):
                decoder.set_submodule(name, LlamaRMSNorm(spec.hidden_size, spec.norm_eps))
        return

    if not spec.final_norm:
        decoder.norm = nn.Identity()
    for layer in decoder.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj) * spec.mlp_bias:
            linear.bias = nn.Parameter(torch.empty(linear.out_features))
        for name in ("prefix_keys", "prefix_values") * bool(spec.prefix_length):
            empty = torch.empty(spec.num_kv_heads, spec.prefix_length, spec.head_dim)
            layer.self_attn.register_parameter(name, nn.Parameter(empty))
            layer.self_attn._kit_steps = [TunedPrefix()]
    if spec.prefix_length:
        decoder.register_forward_pre_hook(_before_a_prefixed_pass, with_kwargs=True)


def _before_a_prefixed_pass(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Prefix keys do not rotate, so absolute positions matter: left padding must not shift them."""
    if decoder.config._attn_implementation != IMPLEMENTATION:
        raise KitError(f"A model with a tuned prefix needs the {IMPLEMENTATION!r} attention implementation.")
    given = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    if given.get("position_ids") is not None or mask is None or mask.ndim != 2:
        return None
    positions = positions_from_mask(mask, args, given)
    return (
        (args, kwargs | {"position_ids": positions}) if len(args) < 3 else ((*args[:2], positions, *args[3:]), kwargs)
    )
