"""The two public kernels: check the arguments, choose a backend, and call it.

A kernel reads raw memory, so a tensor of a wrong shape would not fail by itself.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError, check_choice, check_integer, check_number
from kit.kernels import reference
from kit.kernels.arguments import DECODE_QUERIES, Options
from kit.kernels.launch import (
    HAS_TRITON,
    NO_C_COMPILER,
    NO_EDITS,
    Edits,
    capability,
    lacks_c_compiler,
    tally,
)
from kit.kernels.sdpa import sdpa_attention
from kit.kernels.user_functions import needs_gradient

if HAS_TRITON:
    from triton.runtime.jit import KernelInterface

    from kit.kernels import ops

BACKENDS = ("auto", "triton", "torch")
MAX_HEAD_DIM = 256
MAX_BATCH = 65_535  # CUDA's limit on the last axis of a grid
PAIRINGS = ("halves", "adjacent")


def resolve_backend(backend: str, x: Tensor, *, bound_by_memory: bool = False) -> str:
    """Which of "triton" and "torch" serves `backend` for heads like `x`. "triton" runs or raises.

    "auto" takes Triton where it uses the matrix units: in half precision on NVIDIA's GPUs from Ampere on. It also
    takes it in fp32 for work that is `bound_by_memory`, such as a rotation or a decode step.
    """
    if check_choice("backend", backend, BACKENDS) == "torch":
        return "torch"
    if backend == "auto":
        suits = (
            x.is_cuda
            and torch.version.hip is None
            and (bound_by_memory or x.dtype != torch.float32)
        )
        suits = suits and capability(x.device) >= 80 and _why_triton_cannot_run(x) is None
        return "triton" if suits and not lacks_c_compiler(warn=True) else "torch"
    if reason := _why_triton_cannot_run(x) or (x.is_cuda and lacks_c_compiler() and NO_C_COMPILER):
        raise KitError(f'backend="triton" cannot run: {reason}. Use backend="torch".')
    return "triton"


def _why_triton_cannot_run(x: Tensor) -> str | None:
    if not HAS_TRITON:
        return "triton is not installed (it exists for Linux only)"
    if not (x.is_cuda or x.is_cpu):
        return f"the tensors are on {x.device}"
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the kernels take float16, bfloat16 and float32, not {x.dtype}"
    if x.is_cuda and x.dtype == torch.bfloat16 and capability(x.device) < 80:
        return "this GPU has no bfloat16"
    if x.shape[-1] > MAX_HEAD_DIM:
        return f"the head size is {x.shape[-1]}, above {MAX_HEAD_DIM}"
    if x.shape[0] > MAX_BATCH:
        return f"the batch has {x.shape[0]:,} rows, above {MAX_BATCH:,}"
    return None


def _runs_on_triton(
    backend: str, x: Tensor, cos: Tensor | None, sin: Tensor | None, bound_by_memory: bool
) -> bool:
    if resolve_backend(backend, x, bound_by_memory=bound_by_memory) == "torch":
        return False
    trains_tables = needs_gradient(cos, sin)
    if trains_tables and backend == "triton":
        raise KitError('The Triton kernels give no gradient for cos and sin. Use backend="torch".')
    return not trains_tables


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: str = "halves",
    backend: str = "auto",
    _edits: Edits = NO_EDITS,
) -> Tensor:
    """Apply RoPE (Su et al., 2021) to `x` [B, H, T, D], which may have any strides, and return a new tensor.

    `cos` and `sin` are [B or 1, T, R/2]. The first R channels rotate, in fp32, and the rest pass through.
    Pair i is channels (i, i + R/2) for "halves", and (2i, 2i + 1) for "adjacent".
    """
    check_heads("x", x)
    check_tables(x, cos, sin)
    check_choice("pairing", pairing, PAIRINGS)
    if _runs_on_triton(backend, x, cos, sin, bound_by_memory=True) and x.numel() > 0:
        return ops.rope(x, cos, sin, pairing, _edits)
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
    score_mod: object = None,
    backend: str = "auto",
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod_grad: object = None,
    extra: tuple[Tensor, ...] = (),
    _edits: Edits = NO_EDITS,  # the workbench's edited kernels
) -> Any:
    """Compute softmax(q k^T * scale) v without building the matrix of scores.

    `q` is [B, H, Tq, D], `k` is [B, Hkv, Tk, D], `v` is [B, Hkv, Tk, Dv], and the result is [B, H, Tq, Dv].
    Query i stands at position p = i + Tk - Tq. It sees key j where all of these hold:
    - `causal`: j <= p;
    - `window`: p - j < window;
    - `spans`, int32 [B or 1, H or 1, Tq, 2]: first <= j < stop.
    The first `prefix` keys are exempt from the last two. A query that sees no key gives zeros.

    `softcap=c` turns each scaled score into c * tanh(score / c). `sinks` [H] are logits that join each softmax's
    denominator. `return_lse=True` gives `(out, lse)`, where `lse`, fp32 [B, H, Tq], is the natural log of that
    denominator, or -inf where it is empty. `kernels.merge` joins two such results. All of these have gradients.

    With `cos` and `sin`, `q` is rotated on the way in, as by `rope`; `k` arrives rotated.

    `score_mod` is a `@triton.jit` function `(score, batch, head, position, key) -> score`, applied after the scale
    and the soft cap, and before the mask. It always runs on Triton. To train through it, pass `score_mod_grad`, which
    takes the same arguments and returns d(new score) / d(score). If `extra` holds tensors, both functions get a tuple
    of pointers to them as a sixth argument, and so does an edited kernel. Those tensors get no gradient.
    """
    check_heads("q", q)
    check_heads("k", k)
    check_heads("v", v)
    if _autocasting(q):  # as in SDPA, which leaves float64 alone
        q, k, v = (
            x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(q.device.type))
            for x in (q, k, v)
        )
    check_attention_inputs(q, k, v, spans)
    check_choice("pairing", pairing, PAIRINGS)
    if cos is not None or sin is not None:
        check_tables(q, cos, sin)
    if sinks is not None:
        sinks = check_sinks(q, sinks)
    window = None if window is None else min(check_integer("window", window), 2**30)
    prefix = min(check_integer("prefix", prefix, low=0), 2**30)
    scale = q.shape[-1] ** -0.5 if scale is None else check_number("scale", scale)
    softcap = None if softcap is None else check_number("softcap", softcap, above=0, high=1e30)
    extra = check_extra(q, extra)
    if score_mod is not None or score_mod_grad is not None or extra:
        _check_users_code(backend, score_mod, score_mod_grad, edited=_edits is not NO_EDITS)
        backend = "triton"
    if scale <= 0:  # both backends scale after masking with -inf
        q, scale = q * scale, 1.0
    options = Options(
        spans, cos, sin, sinks, pairing, bool(causal), window, prefix, scale, softcap, bool(return_lse),
        score_mod, score_mod_grad, extra,
    )  # fmt: skip

    decoding = q.shape[2] <= DECODE_QUERIES
    on_triton = _runs_on_triton(
        backend, v if v.shape[3] > q.shape[3] else q, cos, sin, bound_by_memory=decoding
    )
    if q.numel() == 0 or k.numel() == 0:
        return reference.attention(q, k, v, sinks=sinks, return_lse=return_lse)
    if on_triton:
        out, lse = ops.attention(q, k, v, options, _edits)
    else:
        if cos is not None and sin is not None:
            q = rope(q, cos, sin, pairing=pairing, backend="torch")
        tally("torch attention")
        with without_autocast(q):
            out, lse = sdpa_attention(q, k, v, options)
    return (out, lse) if return_lse else out


def _autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def _check_users_code(
    backend: str, score_mod: object, score_mod_grad: object, *, edited: bool
) -> None:
    """Check a call that has a `score_mod`, a `score_mod_grad` or `extra`. Only Triton can serve it."""
    if score_mod is None and score_mod_grad is not None:
        raise KitError("score_mod_grad is the derivative of a score_mod, and none was given.")
    if score_mod is None and not edited:
        raise KitError(
            "extra is passed to a score_mod or an edited kernel, and this call has neither."
        )
    if check_choice("backend", backend, BACKENDS) == "torch":
        raise KitError(
            'score_mod is compiled into the Triton kernels, so it cannot use backend="torch".'
        )
    for name, function in (("score_mod", score_mod), ("score_mod_grad", score_mod_grad)):
        if HAS_TRITON and function is not None and not isinstance(function, KernelInterface):
            raise KitError(
                f"{name} must be a @triton.jit function; got {function!r}. kit.edit_attention takes PyTorch functions."
            )


def check_heads(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point() or x.shape[3] == 0:
        raise KitError(
            f"{name} must be a float tensor [batch, heads, tokens, head size]; got {_describe(x)}."
        )


def check_tables(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> None:
    batch, _, tokens, head_dim = x.shape
    for name, table in (("cos", cos), ("sin", sin)):
        rows, length, pairs = (
            table.shape if isinstance(table, Tensor) and table.ndim == 3 else (0, 0, 0)
        )
        fits = rows in (1, batch) and length == tokens and 0 < pairs <= head_dim // 2
        if table is None or not (fits and table.is_floating_point() and table.device == x.device):
            raise KitError(
                f"{name} must be a float tensor [{batch} or 1, {tokens}, at most {head_dim // 2}] on {x.device}, "
                f"with one column for each RoPE pair; got {_describe(table)}. "
                "transformers repeats each column, so pass the first half of its tables."
            )
    if cos is not None and sin is not None and cos.shape != sin.shape:
        raise KitError(
            f"cos and sin must have one shape; got {_describe(cos)} and {_describe(sin)}."
        )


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


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
