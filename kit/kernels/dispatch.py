"""The two public kernels: check the arguments, choose a backend, and call it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError, check_choice, check_integer, check_number
from kit.kernels import reference
from kit.kernels.launch import HAS_TRITON, tally
from kit.kernels.options import Options
from kit.kernels.sdpa import sdpa_attention
from kit.kernels.user_functions import needs_gradient

if HAS_TRITON:
    from kit.kernels import ops

BACKENDS = ("auto", "triton", "torch")
MAX_HEAD_DIM = 256
MAX_BATCH = 65_535  # CUDA's limit on the last axis of a grid
PAIRINGS = ("halves", "adjacent")


def resolve_backend(backend: str, x: Tensor) -> str:
    """Which of "triton" and "torch" serves `backend` for heads like `x`. "triton" runs or raises."""
    if check_choice("backend", backend, BACKENDS) == "torch":
        return "torch"
    obstacle = _triton_obstacle(x)
    if backend == "auto":
        # Before Ampere, Triton does not use the matrix units. The tiles are chosen for NVIDIA's chips.
        suits = x.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(x.device)[0] >= 8
        return "triton" if suits and obstacle is None else "torch"
    if obstacle is not None:
        raise KitError(f'backend="triton" cannot run: {obstacle}. Use backend="torch".')
    return "triton"


def _triton_obstacle(x: Tensor) -> str | None:
    if not HAS_TRITON:
        return "triton is not installed (it exists for Linux only)"
    if x.device.type not in ("cpu", "cuda"):
        return f"the tensors are on {x.device}"
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the kernels take float16, bfloat16 and float32, not {x.dtype}"
    if x.shape[-1] > MAX_HEAD_DIM:
        return f"the head size is {x.shape[-1]}, above {MAX_HEAD_DIM}"
    if x.shape[0] > MAX_BATCH:
        return f"the batch has {x.shape[0]:,} rows, above {MAX_BATCH:,}"
    return None


def _on_triton(backend: str, x: Tensor, cos: Tensor | None, sin: Tensor | None) -> bool:
    chosen = resolve_backend(backend, x) == "triton"
    if chosen and needs_gradient(cos, sin):
        if backend == "triton":
            raise KitError('The Triton kernels give no gradient for cos and sin. Use backend="torch".')
        return False
    return chosen and x.numel() > 0


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, pairing: str = "halves", backend: str = "auto") -> Tensor:
    """Rotary embedding (Su et al., 2021) of `x` [B, H, T, D], with any strides, into a new tensor.

    `cos` and `sin` are [B or 1, T, R/2]. The first R channels rotate, in fp32, and the rest pass through.
    Pair i is channels (i, i + R/2) for "halves", and (2i, 2i + 1) for "adjacent".
    """
    check_heads("x", x)
    check_tables(x, cos, sin, pairing)
    if _on_triton(backend, x, cos, sin):
        return ops.rope(x, cos, sin, pairing)
    tally("torch rope")
    return reference.rope(x, cos, sin, pairing=pairing)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    spans: Tensor | None = None,
    prefix: int = 0,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    pairing: str = "halves",
    score_mod: Any = None,
    backend: str = "auto",
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(q k^T * scale) v, as [B, H, Tq, Dv], for `q` [B, H, Tq, D], `k` [B, Hkv, Tk, D], `v` [B, Hkv, Tk, Dv].

    Query i stands at position p = i + Tk - Tq. It sees key j where all of these hold:
    - `causal`: j <= p;
    - `window`: p - j < window;
    - `spans`, int32 [B or 1, H or 1, Tq, 2]: first <= j < stop.
    The first `prefix` keys are exempt from the last two. A query that sees no key gives zeros.

    `softcap=c` turns each scaled score into c * tanh(score / c). `sinks` [H] are logits that join each softmax's
    denominator. `return_lse=True` gives `(out, lse)`, where `lse`, fp32 [B, H, Tq], is the natural log of that
    denominator, or -inf where it is empty. `kernels.merge` joins two such results. All of these have gradients.

    With `cos` and `sin`, `q` is rotated on the way in, as by `rope`; `k` arrives rotated.
    `score_mod` is a `@triton.jit` function `(score, batch, head, position, key) -> score`, applied to scaled
    scores before the mask. It always runs on Triton, and has no gradient.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_heads(name, x)
    if _autocasting(q):  # as in SDPA, which leaves float64 alone
        q, k, v = (x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    check_attention_inputs(q, k, v, spans)
    check_choice("pairing", pairing, PAIRINGS)
    if cos is not None or sin is not None:
        check_tables(q, cos, sin, pairing)
    window = None if window is None else min(check_integer("window", window), 2**30)
    prefix = min(check_integer("prefix", prefix, low=0), 2**30)
    scale = q.shape[-1] ** -0.5 if scale is None else check_number("scale", scale)
    if score_mod is not None:
        if check_choice("backend", backend, BACKENDS) == "torch":
            raise KitError('score_mod is compiled into the Triton kernels, so it cannot use backend="torch".')
        backend = "triton"
    on_triton = _on_triton(backend, q, cos, sin)
    softcap = None if softcap is None else check_number("softcap", softcap, above=0)
    check_sinks(q, sinks)
    if scale <= 0:  # both backends scale after masking with -inf
        q, scale = q * scale, 1.0
    options = Options(spans, cos, sin, sinks, pairing, bool(causal), window, prefix, scale, softcap, bool(return_lse))

    if q.numel() == 0 or k.numel() == 0 or v.numel() == 0:
        return reference.attention(q, k, v, sinks=sinks, return_lse=return_lse)
    if on_triton and softcap is None and sinks is None and not return_lse and v.shape == k.shape:
        return ops.attention(q, k, v, spans, cos, sin, pairing, bool(causal), window, prefix, scale, score_mod)
    if backend == "triton":
        raise KitError('The Triton kernels take no softcap, sinks, return_lse or V head size. Use backend="torch".')
    if cos is not None and sin is not None:
        q = rope(q, cos, sin, pairing=pairing, backend="torch")
    tally("torch attention")
    with without_autocast(q):
        out, lse = sdpa_attention(q, k, v, options)
    return (out, lse) if return_lse else out


def _autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def check_sinks(q: Tensor, sinks: Tensor | None) -> None:
    if sinks is not None and not (
        isinstance(sinks, Tensor)
        and sinks.is_floating_point()
        and sinks.shape == q.shape[1:2]
        and sinks.device == q.device
    ):
        raise KitError(
            f"sinks must be a float tensor [{q.shape[1]}] on {q.device}, with one logit for each query head; "
            f"got {_describe(sinks)}. To keep the first keys visible to every query, use prefix=."
        )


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
    batch, heads, q_len, head_dim = q.shape
    if not (
        k.shape[:3] == v.shape[:3]
        and (k.shape[0], k.shape[3]) == (batch, head_dim)
        and k.shape[1] > 0
        and heads % k.shape[1] == 0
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


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
