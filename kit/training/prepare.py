"""`prepare_for_training`: set a model up for training on long sequences."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from kit.attention.interface import IMPLEMENTATION
from kit.devices import DType, choose_device, dtype_name
from kit.display.summaries import Summarized
from kit.errors import KitError, as_list, check_choice
from kit.model.changes import all_or_nothing, edit_config, replace_forward
from kit.model.layers import needs_kit_attention
from kit.model.parts import (
    check_differentiable,
    find_decoder,
    find_outer,
    hidden_dtype,
    input_device,
    moe_modules,
    norms_of,
)
from kit.model.quantized import keep_nf4_layout
from kit.model.state import model_state, update_state
from kit.patches.patch import LinearMemoryPatch
from kit.quantization.dequantize import dequantize_head
from kit.training.chunked_loss import (
    check_loss_can_be_chunked,
    chunked_forward,
    install_chunked_loss,
)
from kit.training.family_settings import ROUTER_LOGITS, ROUTER_WEIGHT, Settings, family_settings

Value = str | float | bool | None


@dataclass(frozen=True, repr=False)
class Preparation(Summarized):
    """`changes` has each setting that changed, as (before, after)."""

    changes: dict[str, tuple[Value, Value]]

    def _summary(self) -> tuple[str, dict[str, str]]:
        if not self.changes:
            return "Prepared for training: nothing to change", {}
        rows = {
            name: f"{before} \N{RIGHTWARDS ARROW} {after}"
            for name, (before, after) in self.changes.items()
        }
        return "Prepared for training", rows


@all_or_nothing
@torch.inference_mode(False)
def prepare_for_training(
    model: nn.Module,
    *,
    dtype: DType = "auto",
    attn_implementation: str | None = None,
    checkpointing: bool = True,
    fp32_norms: bool = False,
    fp32_head: bool = False,
    aux_loss_coef: float | None = None,
    tags: str | Iterable[str] = "kit",
    eval_logits: bool = False,
) -> Preparation:
    """Prepare `model` for long sequences: a chunked loss, activation checkpointing and no cache.

    It works in place, and has no undo. Given `labels`, the model then returns the same loss and no
    logits. It does not call `model.train()`.

    Args:
        model: A causal language model, with or without an adapter.
        dtype: What the model computes in. A half type that the weights are not in runs under
            autocast.
        attn_implementation: As in transformers. By default the model keeps its own, unless that
            would take memory quadratic in the length.
        checkpointing: Whether each layer runs again in the backward pass, to save memory.
        fp32_norms: Whether to hold and compute the norms in fp32.
        fp32_head: Whether to raise the head's output to fp32.
        aux_loss_coef: The weight of an MoE's router loss. Giving it switches that loss on.
        tags: Tags for the model card.
        eval_logits: Whether eval mode returns logits with the loss, as `Trainer.predict` needs.

    Returns:
        A report whose `changes` has each setting that changed, as (before, after).

    Example:
        >>> kit.prepare_for_training(model).changes["loss"]
        ('whole logits', 'chunked')
        >>> model.train()(input_ids=ids, labels=ids).loss.backward()
    """
    outer = find_outer(model)
    check_differentiable(outer)
    name = check_choice("dtype", dtype_name(dtype), ("auto", "float32", "bfloat16", "float16"))
    held = hidden_dtype(outer)
    compute = held if name == "auto" else getattr(torch, name)
    old_config = find_decoder(outer).config
    family = family_settings(old_config, compute, aux_loss_coef)
    if aux_loss_coef is not None and not (moe_modules(outer) and hasattr(outer, ROUTER_WEIGHT)):
        raise KitError(
            "aux_loss_coef weights the router loss of an MoE, "
            f"and {type(outer).__name__} computes none."
        )
    keep_nf4_layout(outer)
    check_loss_can_be_chunked(outer)
    before = _settings(outer)

    if attn_implementation is None:
        _keep_attention_linear(model, compute)
    else:
        _set_attention(outer, attn_implementation)
    _switch_config(outer, family)
    if compute == torch.float32 and held != torch.float32:
        nn.Module.float(outer)
    # Each chunk of the loss would expand a packed head again, and trl reads it as floats.
    dequantize_head(outer)
    autocast = None if compute in (held, torch.float32) else compute
    install_chunked_loss(outer, autocast, eval_logits)
    _set_checkpointing(outer, checkpointing)
    if fp32_norms:
        _raise_norms(outer)
    if fp32_head and not _head_is_raised(outer):
        outer.get_output_embeddings().register_forward_hook(_to_float32)
    _add_tags(outer, as_list(tags))
    _mark_zero3_leaves(outer)

    after = _settings(outer)
    changes = {key: (before[key], after[key]) for key in after if after[key] != before[key]}
    for key, value in family.items():
        changes[key] = (getattr(old_config, key, None), value)
    return Preparation(changes)


def _settings(outer: PreTrainedModel) -> dict[str, Value]:
    """What a `Preparation` reports on, as it is now."""
    config = find_decoder(outer).config
    held = hidden_dtype(outer)
    forward = chunked_forward(outer)
    autocast = None if forward is None else forward.autocast
    norm_dtypes = {dtype_name(weight.dtype) for weight in _norm_weights(outer).values()}
    modules = list(outer.modules())
    checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in modules)
    return {
        "compute dtype": dtype_name(held if autocast is None else autocast),
        "attention": config._attn_implementation,
        "loss": "whole logits" if forward is None else "chunked",
        "eval_logits": forward is not None and forward.eval_logits,
        "activation checkpointing": checkpoints,
        "use_cache": getattr(config, "use_cache", False),
        "norms": ", ".join(sorted(norm_dtypes)),
        "head weight": dtype_name(outer.get_output_embeddings().weight.dtype),
        "head output": "float32" if _head_is_raised(outer) else dtype_name(held),
        "tags": ", ".join(outer.model_tags) if outer.model_tags else None,
        "ZeRO-3 leaves": sum(bool(getattr(module, "_z3_leaf", False)) for module in modules),
    }


def _keep_attention_linear(model: nn.Module, compute: torch.dtype) -> None:
    device = input_device(model)
    if device.type == "cpu":  # a Trainer moves a model that is still there
        device = choose_device("auto")
    if needs_kit_attention(model, device, compute):
        LinearMemoryPatch(model)._apply()


def _set_attention(outer: PreTrainedModel, name: str) -> None:
    current = find_decoder(outer).config._attn_implementation
    if name == current:
        return
    if current == IMPLEMENTATION:
        raise KitError(
            f"A patch keeps this model on the kit's attention. Undo it to train on {name!r}."
        )
    edit_config(outer, {"_attn_implementation": current})  # a copy, for transformers to edit
    try:
        outer.set_attn_implementation(name)
    except (ValueError, ImportError) as error:
        raise KitError(f"attn_implementation={name!r} is not available: {error}") from error


def _switch_config(outer: PreTrainedModel, family: Settings) -> None:
    """Switch the cache off and `family` on, and remember the values that a save must restore."""
    if not model_state(outer).inference_settings:
        config = find_decoder(outer).config
        keys = [key for key in ("use_cache", ROUTER_LOGITS) if hasattr(config, key)]
        update_state(outer, inference_settings={key: getattr(config, key) for key in keys})
    edit_config(outer, family | {"use_cache": False})
    if ROUTER_WEIGHT in family:
        outer.router_aux_loss_coef = family[ROUTER_WEIGHT]  # the model keeps its own copy


def _set_checkpointing(outer: PreTrainedModel, on: bool) -> None:
    # transformers renamed these methods.
    word = "activation" if hasattr(outer, "activation_checkpointing_enable") else "gradient"
    if on:
        getattr(outer, f"{word}_checkpointing_enable")({"use_reentrant": False})
        outer.disable_input_require_grads()  # only the reentrant kind needs them
    else:
        getattr(outer, f"{word}_checkpointing_disable")()


def _norm_weights(outer: PreTrainedModel) -> dict[nn.Module, Tensor]:
    weights = {norm: getattr(norm, "weight", None) for norm in norms_of(outer)}
    return {norm: weight for norm, weight in weights.items() if weight is not None}


def _raise_norms(outer: PreTrainedModel) -> None:
    for norm, weight in _norm_weights(outer).items():
        if weight.dtype != torch.float32:
            replace_forward(norm.float(), _norm_in_float32)


def _norm_in_float32(norm: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """It gives back the dtype that it got, so that the next layer needs no autocast."""
    return type(norm).forward(norm, x.float(), *args, **kwargs).to(x.dtype)


def _head_is_raised(outer: PreTrainedModel) -> bool:
    return _to_float32 in outer.get_output_embeddings()._forward_hooks.values()


def _to_float32(_: nn.Module, __: object, logits: Tensor) -> Tensor:
    return logits.float()


def _add_tags(outer: PreTrainedModel, tags: list[str]) -> None:
    """transformers' `add_model_tags` appends in place, which could not be undone."""
    earlier = outer.model_tags or []
    outer.model_tags = list(dict.fromkeys([*earlier, *tags]))


def _mark_zero3_leaves(outer: PreTrainedModel) -> None:
    """Ranks that route to different experts would wait for each other's gathers for ever."""
    routed = {type(module) for module in moe_modules(outer)}
    if routed and deepspeed.is_deepspeed_zero3_enabled():
        importlib.import_module("deepspeed.utils").set_z3_leaf_modules(outer, list(routed))
