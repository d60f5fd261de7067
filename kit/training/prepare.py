"""`prepare_for_training`."""

import importlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import deepspeed

from kit.attention.interface import IMPLEMENTATION
from kit.display import Summarized
from kit.dtypes import dtype_name
from kit.errors import KitError, as_list, check_choice
from kit.model.lm_head import check_plain_head
from kit.model.parts import (
    evaluating,
    final_states,
    find_outer,
    forward_slot,
    hidden_dtype,
    input_device,
    mixtures_of,
    norms_of,
)
from kit.patches.patch import edit_config
from kit.quantization.bnb import keep_nf4_layout
from kit.training.chunked_loss import ChunkedForward
from kit.training.family_settings import family_settings


@dataclass(frozen=True, repr=False)
class Preparation(Summarized):
    """`changes` has each setting that changed, as (before, after)."""

    changes: dict[str, tuple[Any, Any]]

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rows = {name: f"{before} \N{RIGHTWARDS ARROW} {after}" for name, (before, after) in self.changes.items()}
        return "Prepared for training" + ("" if rows else ": nothing to change"), rows


def prepare_for_training(
    model: Any,
    *,
    dtype: Any = "auto",
    attn_implementation: str | None = None,
    checkpointing: bool = True,
    fp32_norms: bool = False,
    fp32_head: bool = False,
    aux_loss_coef: float | None = None,
    tags: str | Iterable[str] = "kit",
) -> Preparation:
    """Set `model` up for long texts, in place: a chunked loss, activation checkpointing, and no cache.

    `dtype` is what the model computes in. A half type that the weights are not in runs under autocast.
    `fp32_norms` and `fp32_head` raise the norms, and the head's output, to fp32. It does not call `model.train()`.
    """
    outer, held = find_outer(model), hidden_dtype(model)
    name = check_choice("dtype", dtype_name(dtype), ("auto", "float32", "bfloat16", "float16"))
    compute = held if name == "auto" else getattr(torch, name)
    family = family_settings(outer.config, compute, aux_loss_coef)
    keep_nf4_layout(outer)
    _rehearse(outer)
    before, old_config = _settings(outer), outer.config
    if attn_implementation not in (None, outer.config._attn_implementation):
        _set_attention(model, attn_implementation)

    edit_config(model, family | {"use_cache": False})
    if "router_aux_loss_coef" in family:
        outer.router_aux_loss_coef = family["router_aux_loss_coef"]  # the model keeps its own copy
    if compute == torch.float32 != held:
        nn.Module.float(outer)
    inner = getattr(outer, slot := forward_slot(outer))
    autocast = None if compute in (held, torch.float32) else compute
    setattr(outer, slot, ChunkedForward(outer, inner.inner if isinstance(inner, ChunkedForward) else inner, autocast))
    _set_checkpointing(outer, checkpointing)
    for norm in norms_of(outer) if fp32_norms else ():
        if norm.weight.dtype != torch.float32:
            norm.float().forward = _InFloat32(norm)
    if fp32_head and _to_float32 not in (head := outer.get_output_embeddings())._forward_hooks.values():
        head.register_forward_hook(_to_float32)
    outer.model_tags = list(dict.fromkeys([*(outer.model_tags or ()), *as_list(tags)]))
    _mark_zero3_leaves(outer)

    changes = {name: (before[name], value) for name, value in _settings(outer).items() if value != before[name]}
    return Preparation(changes | {key: (getattr(old_config, key, None), value) for key, value in family.items()})


class _InFloat32:
    """A norm's `forward`, which gives back the dtype that it got, so that the next layer needs no autocast."""

    def __init__(self, norm: nn.Module) -> None:
        self.norm = norm

    def __call__(self, x: Tensor) -> Tensor:
        return type(self.norm).forward(self.norm, x.float()).to(x.dtype)


def _to_float32(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
    return logits.float()


def _settings(outer: Any) -> dict[str, Any]:
    forward, held = getattr(outer, forward_slot(outer)), hidden_dtype(outer)
    fp32_head = _to_float32 in outer.get_output_embeddings()._forward_hooks.values()
    return {
        "compute dtype": dtype_name(getattr(forward, "autocast", None) or held),
        "attention": outer.config._attn_implementation,
        "loss": "chunked" if isinstance(forward, ChunkedForward) else "whole logits",
        "activation checkpointing": any(getattr(module, "gradient_checkpointing", False) for module in outer.modules()),
        "use_cache": outer.config.use_cache,
        "norms": ", ".join(sorted({dtype_name(norm.weight.dtype) for norm in norms_of(outer)})),
        "head output": "float32" if fp32_head else dtype_name(held),
        "tags": ", ".join(outer.model_tags or ()) or None,
        "ZeRO-3 leaves": sum(bool(getattr(module, "_z3_leaf", False)) for module in outer.modules()),
    }


def _rehearse(outer: Any) -> None:
    """Refuse, before anything changes, a model whose loss the chunks would not give."""
    head = outer.get_output_embeddings()
    if head is None or "logits_to_keep" not in inspect.signature(outer.forward).parameters:
        raise KitError(f"{type(outer).__name__} is not a causal language model with a head.")
    if deepspeed.is_deepspeed_zero3_enabled():  # the weights are partitioned, and cannot run yet
        return
    ids = torch.arange(2, device=input_device(outer))[None]
    forward = getattr(outer.forward, "inner", outer.forward)
    with evaluating(outer), final_states(outer) as hidden:
        logits = forward(input_ids=ids, use_cache=False, logits_to_keep=1).logits
        check_plain_head(outer, head, hidden[0], logits)


def _set_attention(model: Any, name: str) -> None:
    outer = find_outer(model)
    if outer.config._attn_implementation == IMPLEMENTATION:
        raise KitError(f"A patch keeps this model on the kit's attention. Undo it to train on {name!r}.")
    edit_config(model, {"_attn_implementation": outer.config._attn_implementation})  # a copy, for transformers to edit
    try:
        outer.set_attn_implementation(name)
    except (ValueError, ImportError) as error:
        raise KitError(f"attn_implementation={name!r} is not available: {error}") from error


def _set_checkpointing(outer: Any, on: bool) -> None:
    word = "activation" if hasattr(outer, "activation_checkpointing_enable") else "gradient"  # transformers renamed it
    if on:
        getattr(outer, f"{word}_checkpointing_enable")({"use_reentrant": False})
        outer.disable_input_require_grads()  # only the reentrant kind needs them
    else:
        getattr(outer, f"{word}_checkpointing_disable")()


def _mark_zero3_leaves(outer: Any) -> None:
    """Ranks that route to different experts would wait for each other's gathers for ever."""
    routed = {type(module) for module in mixtures_of(outer)}
    if routed and deepspeed.is_deepspeed_zero3_enabled():
        importlib.import_module("deepspeed.utils").set_z3_leaf_modules(outer, list(routed))
