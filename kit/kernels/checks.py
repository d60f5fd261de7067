"""Checks of the tensors that a kernel is given.

A kernel reads raw memory, so a tensor of a wrong shape would not fail by itself.
"""

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.user_functions import is_kernel, needs_gradient


def check_heads(name: str, x: object) -> None:
    if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point() or x.shape[3] == 0:
        raise KitError(
            f"{name} must be a float tensor [batch, heads, tokens, head size]; got {_describe(x)}."
        )


def check_tables(x: Tensor, cos: object, sin: object) -> None:
    """Check that `cos` and `sin` can rotate `x`."""
    if _check_table("cos", cos, x).shape != _check_table("sin", sin, x).shape:
        raise KitError(
            f"cos and sin must have one shape; got {_describe(cos)} and {_describe(sin)}."
        )


def _check_table(name: str, table: object, x: Tensor) -> Tensor:
    batch, _, tokens, head_dim = x.shape
    if not (
        isinstance(table, Tensor)
        and table.ndim == 3
        and table.is_floating_point()
        and table.device == x.device
        and table.shape[0] in (1, batch)
        and table.shape[1] == tokens
        and 0 < table.shape[2] <= head_dim // 2
    ):
        raise KitError(
            f"{name} must be a float tensor [{batch} or 1, {tokens}, at most {head_dim // 2}] on "
            f"{x.device}, with one column for each RoPE pair; got {_describe(table)}. "
            "transformers repeats each column, so pass the first half of its tables."
        )
    return table


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Check that heads, each of which has passed `check_heads`, fit together."""
    batch, heads, _, head_dim = q.shape
    v_batch, kv_heads, k_len, _ = v.shape
    if not (
        k.shape == (batch, kv_heads, k_len, head_dim)
        and v_batch == batch
        and kv_heads > 0
        and heads % kv_heads == 0
        and q.dtype == k.dtype == v.dtype
        and q.device == k.device == v.device
    ):
        raise KitError(
            "q must be [B, H, Tq, D], k [B, Hkv, Tk, D] and v [B, Hkv, Tk, Dv], with H a "
            "multiple of Hkv and one dtype and device; "
            f"got q {_describe(q)}, k {_describe(k)}, v {_describe(v)}."
        )


def check_spans(q: Tensor, spans: object) -> None:
    batch, heads, q_len, _ = q.shape
    if not (
        isinstance(spans, Tensor)
        and spans.ndim == 4
        and spans.dtype in (torch.int32, torch.int64)
        and spans.device == q.device
        and spans.shape[0] in (1, batch)
        and spans.shape[1] in (1, heads)
        and spans.shape[2:] == (q_len, 2)
    ):
        raise KitError(
            f"spans must be int32 [{batch} or 1, {heads} or 1, {q_len}, 2] on {q.device}; "
            f"got {_describe(spans)}."
        )


def check_sinks(q: Tensor, sinks: object) -> Tensor:
    """`sinks` as a contiguous tensor."""
    if not (
        isinstance(sinks, Tensor)
        and sinks.is_floating_point()
        and sinks.shape == q.shape[1:2]
        and sinks.device == q.device
    ):
        raise KitError(
            f"sinks must be a float tensor [{q.shape[1]}] on {q.device}, with one logit for each "
            f"query head; got {_describe(sinks)}. "
            "To keep the first keys visible to every query, use prefix=."
        )
    return sinks.contiguous()


def check_extra(q: Tensor, extra: object) -> tuple[Tensor, ...]:
    """`extra` as contiguous tensors, since a kernel gets only their addresses."""
    if not isinstance(extra, tuple | list):
        raise KitError(
            f"extra must be a tuple of tensors, such as (slopes,); got {_describe(extra)}."
        )
    for index, x in enumerate(extra):
        if not isinstance(x, Tensor) or x.device != q.device:
            raise KitError(f"extra[{index}] must be a tensor on {q.device}; got {_describe(x)}.")
        if needs_gradient(x):
            raise KitError(
                f"extra[{index}] requires a gradient, and the kernels give none for it. Detach it."
            )
    return tuple([x.contiguous() for x in extra])


def check_modifiers(
    score_mod: object, mask_mod: object, score_mod_grad: object, extra: tuple[Tensor, ...]
) -> None:
    """`extra` is what a modifier must take, since no edited kernel does."""
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise KitError(f"{name} must be a function; got {_describe(function)}.")
    if score_mod_grad is not None and not is_kernel(score_mod):
        raise KitError(
            "score_mod_grad is the derivative of a @triton.jit score_mod, and none was given."
        )
    if score_mod_grad is not None and not is_kernel(score_mod_grad):
        raise KitError(f"score_mod_grad must be a @triton.jit function; got {score_mod_grad!r}.")
    if extra and not (is_kernel(score_mod) or is_kernel(mask_mod)):
        raise KitError(
            "extra is passed to a @triton.jit modifier or an edited kernel, and this call has "
            "neither. A PyTorch function reads its tensors directly."
        )


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
