"""`prepare_for_training`: set a model and its family's config keys up for training on long sequences."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.integrations import deepspeed

from kit.attention.interface import IMPLEMENTATION
from kit.devices import DType, choose_device, dtype_name
from kit.display.summaries import Summarized
from kit.errors import KitError, as_list, check_choice, check_number
from kit.internals import forward_slot
from kit.model.changes import all_or_nothing, edit_config, replace_forward, unobserved
from kit.model.layers import needs_kit_attention
from kit.model.lm_head import check_plain_head, logits_head, token_losses
from kit.model.parts import (
    final_states,
    find_decoder,
    find_outer,
    hidden_dtype,
    input_device,
    moe_modules,
    norms_of,
)
from kit.model.quantized import keep_nf4_layout
from kit.model.state import model_state, update_state
from kit.patches.patch import Patch
from kit.quantization.dequantize import dequantize_head

ROUTER_WEIGHT, ROUTER_LOGITS = "router_aux_loss_coef", "output_router_logits"
# These train with their router loss by default. Any other MoE does once `aux_loss_coef` is given.
ALWAYS_BALANCED = ("mixtral", "qwen2_moe", "qwen3_moe")
QWEN_DTYPE_FLAGS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
QWEN_ATTENTION = {
    "flash_attention_2": True,
    "flash_attention_3": True,
    "sdpa": False,
    "eager": False,
}
IGNORED = -100


@dataclass(frozen=True, repr=False)
class Preparation(Summarized):
    """`changes` has each setting that changed, as (before, after)."""

    changes: dict[str, tuple[Any, Any]]

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rows = {
            name: f"{before} \N{RIGHTWARDS ARROW} {after}"
            for name, (before, after) in self.changes.items()
        }
        return "Prepared for training" + ("" if rows else ": nothing to change"), rows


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
    """Prepare `model` for training on long sequences, with a chunked loss, activation checkpointing and no cache.

    `dtype` is what the model computes in. A half type that the weights are not in runs under autocast.
    `fp32_norms` and `fp32_head` raise the norms, and the head's output, to fp32. Given `labels`, the model returns no
    logits; `eval_logits` keeps them in eval mode, for `Trainer.predict`. It does not call `model.train()`.
    """
    outer, held = find_outer(model), hidden_dtype(model)
    name = check_choice("dtype", dtype_name(dtype), ("auto", "float32", "bfloat16", "float16"))
    compute = held if name == "auto" else getattr(torch, name)
    old_config = find_decoder(model).config
    family = family_settings(old_config, compute, aux_loss_coef, None)
    if aux_loss_coef is not None and not (moe_modules(outer) and hasattr(outer, ROUTER_WEIGHT)):
        raise KitError(
            f"aux_loss_coef weights the router loss of an MoE, and {type(outer).__name__} computes none."
        )
    keep_nf4_layout(outer)
    _check_loss_can_be_chunked(outer)
    before = _settings(outer)
    if attn_implementation not in (None, old_config._attn_implementation):
        _set_attention(model, attn_implementation)
    # A Trainer moves a model that is still on the CPU.
    device = choose_device("auto") if input_device(model).type == "cpu" else input_device(model)
    if attn_implementation is None and needs_kit_attention(model, device, compute):
        Patch("attention in linear memory", model, kit_attention=True)._apply()

    switched = {
        key: getattr(old_config, key)
        for key in ("use_cache", ROUTER_LOGITS)
        if hasattr(old_config, key)
    }
    update_state(model, inference_settings=model_state(model).inference_settings or switched)
    edit_config(model, family | {"use_cache": False})
    if ROUTER_WEIGHT in family:
        outer.router_aux_loss_coef = family[ROUTER_WEIGHT]  # the model keeps its own copy
    if compute == torch.float32 != held:
        nn.Module.float(outer)
    dequantize_head(
        outer
    )  # each chunk of the loss would expand it again, and trl reads it as floats
    autocast = None if compute in (held, torch.float32) else compute
    replace_forward(outer, ChunkedForward(_plain_forward(outer), autocast, eval_logits))
    _set_checkpointing(outer, checkpointing)
    for norm in _weighted_norms(outer) if fp32_norms else ():
        if norm.weight.dtype != torch.float32:
            replace_forward(norm.float(), _norm_in_float32)
    if (
        fp32_head
        and _to_float32 not in (head := outer.get_output_embeddings())._forward_hooks.values()
    ):
        head.register_forward_hook(_to_float32)
    outer.model_tags = list(dict.fromkeys([*(outer.model_tags or ()), *as_list(tags)]))
    _mark_zero3_leaves(outer)

    changes = {
        name: (before[name], value)
        for name, value in _settings(outer).items()
        if value != before[name]
    }
    return Preparation(
        changes | {key: (getattr(old_config, key, None), value) for key, value in family.items()}
    )


def _plain_forward(outer: PreTrainedModel) -> Any:
    """The unbound forward under the chunked loss: the class's, or one that another library installed."""
    forward = getattr(outer, forward_slot(outer))
    return (
        _chunked(outer).inner
        if _chunked(outer)
        else getattr(forward, "__func__", type(outer).forward)
    )


def _chunked(outer: PreTrainedModel) -> Any:
    function = getattr(getattr(outer, forward_slot(outer)), "function", None)
    return function if isinstance(function, ChunkedForward) else None


def _weighted_norms(outer: PreTrainedModel) -> list[Any]:
    return [norm for norm in norms_of(outer) if getattr(norm, "weight", None) is not None]


def _norm_in_float32(norm: nn.Module, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """It gives back the dtype that it got, so that the next layer needs no autocast."""
    return type(norm).forward(norm, x.float(), *args, **kwargs).to(x.dtype)


def _to_float32(_: nn.Module, __: object, logits: Tensor) -> Tensor:
    return logits.float()


def _settings(outer: PreTrainedModel) -> dict[str, Any]:
    forward, held, config = _chunked(outer), hidden_dtype(outer), find_decoder(outer).config
    fp32_head = _to_float32 in outer.get_output_embeddings()._forward_hooks.values()
    return {
        "compute dtype": dtype_name(getattr(forward, "autocast", None) or held),
        "attention": config._attn_implementation,
        "loss": "chunked" if forward else "whole logits",
        "eval_logits": bool(forward and forward.eval_logits),
        "activation checkpointing": any(
            getattr(module, "gradient_checkpointing", False) for module in outer.modules()
        ),
        "use_cache": getattr(config, "use_cache", False),
        "norms": ", ".join(
            sorted({dtype_name(norm.weight.dtype) for norm in _weighted_norms(outer)})
        ),
        "head weight": dtype_name(outer.get_output_embeddings().weight.dtype),
        "head output": "float32" if fp32_head else dtype_name(held),
        "tags": ", ".join(outer.model_tags or ()) or None,
        "ZeRO-3 leaves": sum(
            bool(getattr(module, "_z3_leaf", False)) for module in outer.modules()
        ),
    }


def _check_loss_can_be_chunked(outer: PreTrainedModel) -> None:
    """Before anything changes, refuse a model for which the chunked loss would be wrong."""
    if (
        outer.get_output_embeddings() is None
        or "logits_to_keep" not in inspect.signature(outer.forward).parameters
    ):
        raise KitError(f"{type(outer).__name__} is not a causal language model with a head.")
    if deepspeed.is_deepspeed_zero3_enabled():  # the weights are partitioned, and cannot run yet
        return
    ids = torch.arange(2, device=input_device(outer))[None]
    with unobserved(outer), final_states(outer) as hidden:
        logits = outer(input_ids=ids, use_cache=False, logits_to_keep=1).logits
        check_plain_head(outer, logits_head(outer), hidden[0], logits)


def _set_attention(model: nn.Module, name: str) -> None:
    outer, current = find_outer(model), find_decoder(model).config._attn_implementation
    if current == IMPLEMENTATION:
        raise KitError(
            f"A patch keeps this model on the kit's attention. Undo it to train on {name!r}."
        )
    edit_config(model, {"_attn_implementation": current})  # a copy, for transformers to edit
    try:
        outer.set_attn_implementation(name)
    except (ValueError, ImportError) as error:
        raise KitError(f"attn_implementation={name!r} is not available: {error}") from error


def _set_checkpointing(outer: PreTrainedModel, on: bool) -> None:
    word = (
        "activation" if hasattr(outer, "activation_checkpointing_enable") else "gradient"
    )  # transformers renamed it
    if on:
        getattr(outer, f"{word}_checkpointing_enable")({"use_reentrant": False})
        outer.disable_input_require_grads()  # only the reentrant kind needs them
    else:
        getattr(outer, f"{word}_checkpointing_disable")()


def _mark_zero3_leaves(outer: PreTrainedModel) -> None:
    """Ranks that route to different experts would wait for each other's gathers for ever."""
    routed = {type(module) for module in moe_modules(outer)}
    if routed and deepspeed.is_deepspeed_zero3_enabled():
        importlib.import_module("deepspeed.utils").set_z3_leaf_modules(outer, list(routed))


def apply_family_settings(
    config: PreTrainedConfig | dict[str, object],
    *,
    dtype: DType | None = None,
    aux_loss_coef: float | None = None,
    attn_implementation: str | None = None,
) -> dict[str, object]:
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


def family_settings(
    config: PreTrainedConfig | dict[str, object],
    dtype: DType | None,
    aux_loss_coef: float | None,
    attention: str | None,
) -> dict[str, Any]:
    def current(key: str) -> Any:
        return config.get(key) if isinstance(config, dict) else getattr(config, key, None)

    if not (family := current("model_type")):
        raise KitError(
            f"Expected a transformers config, or a dict with a model_type; got a {type(config).__name__}."
        )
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
            raise KitError(
                f"aux_loss_coef weights the router loss of an MoE, and {family} has none."
            )
    if family == "qwen" and dtype is not None:
        name = check_choice("dtype", dtype_name(dtype), QWEN_DTYPE_FLAGS)
        wanted |= {flag: meaning == name for meaning, flag in QWEN_DTYPE_FLAGS.items()}
    if family == "qwen" and (
        attention := current("_attn_implementation") if attention is None else attention
    ):
        wanted["use_flash_attn"] = QWEN_ATTENTION[
            check_choice("attn_implementation", attention, QWEN_ATTENTION)
        ]
    return {key: value for key, value in wanted.items() if current(key) != value}


@dataclass(frozen=True)
class ChunkedForward:
    """Wraps `inner`, a causal model's unbound `forward`. Given `labels`, it returns the same loss and no logits.

    The head is applied to a few hundred tokens at a time, forward and backward. With `eval_logits`, eval mode takes the
    model's own path, which does return logits.
    """

    inner: Callable[..., Any]
    autocast: torch.dtype | None
    eval_logits: bool

    def __call__(self, outer: PreTrainedModel, *args: Any, **given: Any) -> Any:
        if args:
            given |= dict(
                zip(list(inspect.signature(self.inner).parameters)[1:], args, strict=False)
            )
        with (
            nullcontext()
            if self.autocast is None
            else torch.autocast(input_device(outer).type, self.autocast)
        ):
            if given.get("labels") is not None and (outer.training or not self.eval_logits):
                return self._with_loss(outer, given)
            if (
                getattr(find_decoder(outer).config, "output_router_logits", False)
                and not outer.training
            ):
                return self._without_router_logits(outer, given)
            return self.inner(outer, **given)

    def _with_loss(self, outer: PreTrainedModel, given: dict[str, Any]) -> Any:
        labels, as_tuple = given.pop("labels"), given.pop("return_dict", None) is False
        with final_states(outer) as hidden:
            output = self.inner(outer, **given | {"logits_to_keep": 1, "return_dict": True})
        targets = (
            pad(labels, (-1, 1), value=IGNORED)
            if given.get("shift_labels") is None
            else given["shift_labels"]
        )
        if targets.shape != hidden[0].shape[:2]:
            raise KitError(
                f"labels are {list(targets.shape)}, but the inputs are {list(hidden[0].shape[:2])}."
            )
        counted = (targets != IGNORED).to(hidden[0].device)
        rows, targets = hidden[0][counted], targets.to(counted.device)[counted]
        total = token_losses(logits_head(outer), rows, targets).sum()
        count = given.get("num_items_in_batch")
        loss = total / torch.as_tensor(counted.sum() if count is None else count).to(total.device)
        if output.get("aux_loss") is not None:
            loss = loss + outer.router_aux_loss_coef * torch.as_tensor(output["aux_loss"]).to(
                loss.device
            )
        output = type(output)(
            **{name: value for name, value in output.items() if name != "logits"}, loss=loss
        )
        return output.to_tuple() if as_tuple else output

    def _without_router_logits(self, outer: PreTrainedModel, given: dict[str, object]) -> Any:
        """An MoE in eval mode. `Trainer` would take router logits for predictions, and a cache breaks their loss."""
        if (
            given.get("labels") is None
            or "output_router_logits" in given
            or given.get("return_dict") is False
        ):
            return self.inner(outer, **{"output_router_logits": False} | given)
        output = self.inner(outer, **given)
        return type(output)(loss=output.loss, logits=output.logits)
