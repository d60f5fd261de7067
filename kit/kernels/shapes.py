"""Checks on the kernels' tensors. A kernel trusts its shapes, so a wrong one would read stray memory."""

import torch
from torch import Tensor

from kit.errors import KitError, check_choice

PAIRINGS = ("halves", "adjacent")


def check_heads(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point():
        raise KitError(f"{name} must be a float tensor [batch, heads, tokens, head size]; got {_describe(x)}.")


def check_tables(x: Tensor, cos: Tensor | None, sin: Tensor | None, pairing: str) -> None:
    check_choice("pairing", pairing, PAIRINGS)
    batch, _, tokens, head_dim = x.shape
    for name, table in (("cos", cos), ("sin", sin)):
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
                f"{name} must be a float tensor [{batch} or 1, {tokens}, at most {head_dim // 2}] on {x.device}, "
                f"with one column for each rotary pair; got {_describe(table)}. "
                "transformers repeats each column, so pass the first half of its tables."
            )
    if cos is not None and sin is not None and cos.shape != sin.shape:
        raise KitError(f"cos and sin must have one shape; got {_describe(cos)} and {_describe(sin)}.")


def check_attention_inputs(q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_heads(name, x)
    batch, heads, q_len, head_dim = q.shape
    if not (
        k.shape == v.shape
        and (k.shape[0], k.shape[3]) == (batch, head_dim)
        and k.shape[1] > 0
        and heads % k.shape[1] == 0
        and q.dtype == k.dtype == v.dtype
        and q.device == k.device == v.device
    ):
        raise KitError(
            "q must be [B, H, Tq, D] and both k and v [B, Hkv, Tk, D], with H a multiple of Hkv and one dtype "
            f"and device; got q {_describe(q)}, k {_describe(k)}, v {_describe(v)}."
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


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
