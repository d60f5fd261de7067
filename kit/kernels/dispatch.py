"""The two public kernels: check the arguments, choose a backend, and call it."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal, Unpack, overload

import torch
from torch import Tensor

from kit.errors import KitError, check_choice, check_integer, check_number
from kit.kernels import checks, reference
from kit.kernels.arguments import DECODE_QUERIES, FAR, Attended, Keywords, Modifier, Options
from kit.kernels.edited_bands import edited_attention
from kit.kernels.launch import (
    HAS_TRITON,
    NO_C_COMPILER,
    NO_EDITS,
    SETTINGS,
    Edits,
    capability,
    lacks_c_compiler,
    tally,
)
from kit.kernels.sdpa import sdpa_attention
from kit.kernels.user_functions import is_kernel, needs_gradient

if TYPE_CHECKING:
    from triton import JITFunction

if HAS_TRITON:
    from kit.kernels import ops
    from kit.kernels.translation.fuse import fuse

BACKENDS = ("auto", "triton", "torch")
MAX_HEAD_DIM = 256
MAX_BATCH = 65_535  # CUDA's limit on the last axis of a grid
PAIRINGS = ("halves", "adjacent")
# cuDNN builds a plan for each new shape, which takes far longer than one pass gains from it. So
# "auto" gives it only the round lengths at which people train and evaluate, since those come again.
CUDNN_SHORTEST = 1024
CUDNN_LENGTH_STEP = 512
CUDNN_HEAD_DIMS = (64, 128)


def resolve_backend(backend: str, x: Tensor, *, bound_by_memory: bool = False) -> str:
    """Which of "triton" and "torch" serves `backend` for heads like `x`. "triton" runs or raises.

    "auto" takes Triton where it uses the matrix units: in half precision on NVIDIA's GPUs from
    Ampere on. It also takes it in fp32 for work that is `bound_by_memory`, such as a rotation or a
    decode step.
    """
    if check_choice("backend", backend, BACKENDS) == "torch":
        return "torch"
    if backend == "auto":
        return "triton" if _suits_triton(x, bound_by_memory) else "torch"
    reason = _why_triton_cannot_run(x)
    if reason is None and x.is_cuda and lacks_c_compiler():
        reason = NO_C_COMPILER
    if reason is not None:
        raise KitError(f'backend="triton" cannot run: {reason}. Use backend="torch".')
    return "triton"


def _suits_triton(x: Tensor, bound_by_memory: bool) -> bool:
    on_nvidia = x.is_cuda and torch.version.hip is None
    if not on_nvidia or capability(x.device) < 80:
        return False
    if x.dtype == torch.float32 and not bound_by_memory:
        return False
    return _why_triton_cannot_run(x) is None and not lacks_c_compiler(warn=True)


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
    """Apply RoPE (Su et al., 2021) to `x` [B, H, T, D], and return a new tensor.

    The first R channels of each head rotate, in fp32, and the rest pass through.

    Args:
        x: The queries or keys, with any strides.
        cos: The cosine of each pair's angle, [B or 1, T, R/2].
        sin: The sines, of the same shape.
        pairing: Pair i is channels (i, i + R/2) for "halves", and (2i, 2i + 1) for "adjacent".
        backend: "triton", "torch", or "auto" for Triton on the GPUs where it suits.

    Example:
        >>> x = torch.randn(1, 4, 32, 64)
        >>> frequencies = 10_000 ** -(torch.arange(32) / 32)
        >>> angles = torch.outer(torch.arange(32), frequencies)[None]
        >>> kit.kernels.rope(x, angles.cos(), angles.sin()).shape
        torch.Size([1, 4, 32, 64])
    """
    checks.check_heads("x", x)
    checks.check_tables(x, cos, sin)
    check_choice("pairing", pairing, PAIRINGS)
    if _runs_on_triton(backend, x, cos, sin, bound_by_memory=True) and x.numel() > 0:
        return ops.rope(x, cos, sin, pairing, _edits)
    tally("torch rope")
    return reference.rope(x, cos, sin, pairing=pairing)


class _Keywords(Keywords, total=False):
    backend: str
    score_mod_grad: "JITFunction | None"
    _edits: Edits


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Unpack[_Keywords]
) -> Attended: ...


@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Unpack[_Keywords]) -> Tensor: ...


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
    score_mod: Modifier | None = None,
    mask_mod: Modifier | None = None,
    backend: str = "auto",
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod_grad: "JITFunction | None" = None,
    extra: tuple[Tensor, ...] = (),
    _edits: Edits = NO_EDITS,  # the workbench's edited kernels
) -> Tensor | Attended:
    """Compute softmax(q k^T * scale) v without building the matrix of scores.

    Query i stands at position p = i + Tk - Tq. It sees key j where `causal`, `window`, `spans` and
    `mask_mod` all allow that, and gives zeros if it sees no key. A score is scaled, then capped,
    then passed to `score_mod`, and then masked. Gradients reach q, k, v and `sinks`, also through
    `lse`.

    `score_mod` and `mask_mod` are written for one score at a time, as in FlexAttention. In PyTorch,
    they are translated into the kernels under `backend="triton"`, and otherwise run on bands of
    explicit scores. A `@triton.jit` function always runs on Triton.

    Args:
        q: The queries, [B, H, Tq, D].
        k: The keys, [B, Hkv, Tk, D], already rotated. H is a multiple of Hkv.
        v: The values, [B, Hkv, Tk, Dv].
        causal: Whether a query sees only the keys j <= p.
        window: A query sees only the keys with p - j < window.
        scale: The factor of the scores. The default is 1 / sqrt(D).
        spans: int32 [B or 1, H or 1, Tq, 2], with each query's (first, stop). It sees only the
            keys first <= j < stop.
        prefix: So many of the first keys are exempt from `window` and `spans`.
        cos: With `sin`, tables [B or 1, Tq, R/2] that rotate `q` on the way in, as `rope` does.
        sin: The sines that go with `cos`.
        pairing: Which channels rotate together: "halves" or "adjacent".
        score_mod: A function `(score, batch, head, p, j)` that returns a new score.
        mask_mod: A function `(batch, head, p, j)` that returns False to hide a key.
        backend: "triton", "torch", or "auto" for Triton on the GPUs where it suits.
        softcap: With a cap c, each scaled score becomes c * tanh(score / c).
        sinks: Learned logits [H] that join each softmax's denominator.
        return_lse: Whether to return the log-sum-exp too.
        score_mod_grad: Needed to train through a `@triton.jit` `score_mod`. It takes the same
            arguments, and returns d(new score) / d(score).
        extra: Tensors for your `@triton.jit` functions, which get a tuple of pointers to them as
            a last argument, and for an edited kernel. They get no gradient.

    Returns:
        The output [B, H, Tq, Dv], or with `return_lse` the pair `(out, lse)`. `lse` is fp32
        [B, H, Tq]: the natural log of the softmax's denominator, or -inf where that is empty.
        `kernels.merge` joins two such pairs.

    Example:
        >>> q = torch.randn(1, 8, 300, 64)
        >>> k, v = torch.randn(2, 1, 2, 300, 64)
        >>> kit.kernels.attention(q, k, v, window=128, prefix=4).shape
        torch.Size([1, 8, 300, 64])
    """
    checks.check_heads("q", q)
    checks.check_heads("k", k)
    checks.check_heads("v", v)
    if _autocasting(q):
        q, k, v = (_autocast(x, q.device) for x in (q, k, v))
    checks.check_qkv(q, k, v)
    if spans is not None:
        checks.check_spans(q, spans)
    check_choice("pairing", pairing, PAIRINGS)
    if cos is not None or sin is not None:
        checks.check_tables(q, cos, sin)
    if sinks is not None:
        sinks = checks.check_sinks(q, sinks)
    if window is not None:
        window = min(check_integer("window", window), FAR)
    prefix = min(check_integer("prefix", prefix, low=0), FAR)
    scale = q.shape[-1] ** -0.5 if scale is None else check_number("scale", scale)
    if softcap is not None:
        softcap = check_number("softcap", softcap, above=0, high=1e30)
    extra = checks.check_extra(q, extra)
    has_modifier = score_mod is not None or mask_mod is not None
    if has_modifier or score_mod_grad is not None or extra:
        edited = _edits is not NO_EDITS
        checks.check_modifiers(score_mod, mask_mod, score_mod_grad, () if edited else extra)
        backend = _backend_for_modifiers(backend, is_kernel(score_mod) or is_kernel(mask_mod))

    if scale <= 0:  # both backends scale after masking with -inf
        q = q * scale
        scale = 1.0
    options = Options(
        spans=spans,
        cos=cos,
        sin=sin,
        sinks=sinks,
        pairing=pairing,
        causal=bool(causal),
        window=window,
        prefix=prefix,
        scale=scale,
        softcap=softcap,
        return_lse=bool(return_lse),
        score_mod=score_mod if is_kernel(score_mod) else None,
        score_mod_grad=score_mod_grad,
        extra=extra,
    )
    out, lse = _attend(q, k, v, options, backend, _edits, score_mod, mask_mod)
    return (out, lse) if return_lse and lse is not None else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    backend: str,
    edits: Edits,
    score_mod: Modifier | None,
    mask_mod: Modifier | None,
) -> tuple[Tensor, Tensor | None]:
    cos, sin = options.cos, options.sin
    widest = v if v.shape[3] > q.shape[3] else q
    decoding = q.shape[2] <= DECODE_QUERIES
    on_triton = _runs_on_triton(backend, widest, cos, sin, bound_by_memory=decoding)
    if q.numel() == 0 or k.numel() == 0:
        return reference.attention(q, k, v, sinks=options.sinks, return_lse=True)
    may_choose = on_triton and not decoding and backend == "auto" and edits is NO_EDITS
    left_to_cudnn = may_choose and _sdpa_calls_cudnn(q.device) and _suits_cudnn(q, v, options)
    is_edited = mask_mod is not None or (score_mod is not None and not is_kernel(score_mod))
    if on_triton and is_edited:
        training = needs_gradient(q, k, v, options.sinks)
        options = fuse(q, k, options, score_mod, mask_mod, derivative=training).options
    if on_triton and not left_to_cudnn:
        return ops.attention(q, k, v, options, edits)
    if cos is not None and sin is not None:
        q = rope(q, cos, sin, pairing=options.pairing, backend="triton" if on_triton else "torch")
    tally("torch attention")
    with without_autocast(q):
        if is_edited:
            return edited_attention(q, k, v, options, score_mod, mask_mod)
        return sdpa_attention(q, k, v, options)


def _suits_cudnn(q: Tensor, v: Tensor, options: Options) -> bool:
    """Whether this is plain causal prefill, of a shape at which cuDNN beats the Triton kernel."""
    changes = (options.spans, options.window, options.softcap, options.sinks, options.score_mod)
    if any(change is not None for change in changes) or options.return_lse or not options.causal:
        return False
    _, _, length, head_dim = q.shape
    _, _, k_len, v_dim = v.shape
    if k_len != length or v_dim != head_dim or head_dim not in CUDNN_HEAD_DIMS:
        return False
    return length >= CUDNN_SHORTEST and length % CUDNN_LENGTH_STEP == 0


@torch.compiler.assume_constant_result
def _sdpa_calls_cudnn(device: torch.device) -> bool:
    """As it does on sm_90. The workbench, when it sets tiles or a target, is asking for Triton."""
    settings = SETTINGS.get()
    if settings.tiles is not None or settings.target is not None:
        return False
    return capability(device) == 90 and torch.backends.cuda.cudnn_sdp_enabled()


def _autocast(x: Tensor, device: torch.device) -> Tensor:
    """`x` as SDPA would cast it, which leaves float64 alone."""
    return x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device.type))


def _autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def _backend_for_modifiers(backend: str, any_in_triton: bool) -> str:
    """PyTorch functions are translated only on request, until that has passed on a GPU."""
    check_choice("backend", backend, BACKENDS)
    if any_in_triton and backend == "torch":
        raise KitError(
            'A @triton.jit function is compiled into the kernels, so it cannot use backend="torch".'
        )
    return "triton" if any_in_triton or backend == "triton" else "torch"
