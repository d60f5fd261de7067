"""Checks of the kernels' tensor arguments. A kernel reads raw memory, so a wrong shape would not fail by itself."""

import inspect
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.arguments import Options
from kit.kernels.user_functions import needs_gradient


def check_heads(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point() or x.shape[3] == 0:
        raise KitError(f"{name} must be a float tensor [batch, heads, tokens, head size]; got {_describe(x)}.")


def check_tables(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> None:
    batch, _, tokens, head_dim = x.shape
    for name, table in (("cos", cos), ("sin", sin)):
        rows, length, pairs = table.shape if isinstance(table, Tensor) and table.ndim == 3 else (0, 0, 0)
        fits = rows in (1, batch) and length == tokens and 0 < pairs <= head_dim // 2
        if table is None or not (fits and table.is_floating_point() and table.device == x.device):
            raise KitError(
                f"{name} must be a float tensor [{batch} or 1, {tokens}, at most {head_dim // 2}] on {x.device}, "
                f"with one column for each RoPE pair; got {_describe(table)}. "
                "transformers repeats each column, so pass the first half of its tables."
            )
    if cos is not None and sin is not None and cos.shape != sin.shape:
        raise KitError(f"cos and sin must have one shape; got {_describe(cos)} and {_describe(sin)}.")


def check_attention_inputs(q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None) -> None:
    batch, heads, q_len, head_dim = q.shape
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
            "q must be [B, H, Tq, D], k [B, Hkv, Tk, D] and v [B, Hkv, Tk, Dv], with H a multiple of Hkv and one "
            f"dtype and device; got q {_describe(q)}, k {_describe(k)}, v {_describe(v)}."
        )
    if spans is not None and not (
        isinstance(spans, Tensor)
        and spans.ndim == 4
        and spans.dtype in (torch.int32, torch.int64)
        and spans.device == q.device
        and spans.shape[0] in (1, batch)
        and spans.shape[1] in (1, heads)
        and spans.shape[2:] == (q_len, 2)
    ):
        raise KitError(
            f"spans must be int32 [{batch} or 1, {heads} or 1, {q_len}, 2] on {q.device}; got {_describe(spans)}."
        )


def check_sinks(q: Tensor, sinks: Tensor) -> Tensor:
    if not (
        isinstance(sinks, Tensor)
        and sinks.is_floating_point()
        and sinks.shape == q.shape[1:2]
        and sinks.device == q.device
    ):
        raise KitError(
            f"sinks must be a float tensor [{q.shape[1]}] on {q.device}, with one logit for each query head; "
            f"got {_describe(sinks)}. To keep the first keys visible to every query, use prefix=."
        )
    return sinks.contiguous()


def check_extra(q: Tensor, extra: Any) -> tuple[Tensor, ...]:
    """`extra` as contiguous tensors, since a kernel gets only their addresses."""
    if not isinstance(extra, tuple | list):
        raise KitError(f"extra must be a tuple of tensors, such as (slopes,); got {_describe(extra)}.")
    for index, x in enumerate(extra):
        if not isinstance(x, Tensor) or x.device != q.device:
            raise KitError(f"extra[{index}] must be a tensor on {q.device}; got {_describe(x)}.")
        if needs_gradient(x):
            raise KitError(f"extra[{index}] requires a gradient, and the kernels give none for it. Detach it.")
    return tuple([x.contiguous() for x in extra])


def check_modifiers(options: Options) -> None:
    arguments = ["score", "batch", "head", "position", "key"] + ["extra"] * bool(options.extra)
    for function in (options.score_mod, options.score_mod_grad):
        if function is None:
            continue
        try:
            inspect.signature(function.fn).bind(*arguments)
        except TypeError:
            raise KitError(
                f"{function.__name__} takes {len(function.arg_names)} arguments. In a call with "
                f"{'' if options.extra else 'no '}extra tensors, it must take ({', '.join(arguments)})."
            ) from None


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
