"""The options of an attention call, and the kernel arguments that launchers make of them.

Triton compiles a variant for each integer that is or is not a multiple of 16. So whatever follows
the length goes in an argument named in `PER_LENGTH`, which the kernels tell Triton to leave alone.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypedDict

import torch
from torch import Tensor

from kit.kernels.tile_sizes import Tiles

if TYPE_CHECKING:
    from triton import JITFunction

Attended = tuple[Tensor, Tensor]  # the output [B, H, Tq, Dv], and its log-sum-exp [B, H, Tq]
# A score_mod or a mask_mod, in PyTorch or as a `@triton.jit` function.
Modifier = Callable[..., Tensor]
KernelArgument: TypeAlias = "Tensor | tuple[Tensor, ...] | float | JITFunction | None"

DECODE_QUERIES = 16  # a call with at most this many queries is a decode step
FAR = 2**30  # past any token, and with room to add a position in 32 bits
PER_LENGTH = (
    "q_len",
    "k_len",
    "window",
    "prefix",
    "table_rows",
    "span_batch_stride",
    "span_head_stride",
)


class Keywords(TypedDict, total=False):
    """The keywords that `kernels.attention` and its reference share, except for `return_lse`."""

    causal: bool
    window: int | None
    scale: float | None
    spans: Tensor | None
    prefix: int
    cos: Tensor | None
    sin: Tensor | None
    pairing: str
    score_mod: Modifier | None
    mask_mod: Modifier | None
    softcap: float | None
    sinks: Tensor | None
    extra: tuple[Tensor, ...]


class Options(NamedTuple):
    """The keywords of `kernels.attention`, already checked. `scale` is positive.

    Those up to `return_lse` are of types that a torch custom op can take.
    """

    spans: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    sinks: Tensor | None
    pairing: str
    causal: bool
    window: int | None
    prefix: int
    scale: float
    softcap: float | None
    return_lse: bool
    score_mod: "JITFunction | None" = None
    score_mod_grad: "JITFunction | None" = None
    extra: tuple[Tensor, ...] = ()


def strides(x: Tensor) -> tuple[int, ...]:
    """The four strides of `x`, with 0 for an axis of size 1 so that it broadcasts."""
    axes = zip(x.shape, x.stride(), strict=True)
    return tuple([0 if size == 1 else stride for size, stride in axes])


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv`, without the wrapper that makes it slow to call from Python."""
    return -(-count // size)


def padded(size: int) -> int:
    """The side of a tile that holds `size`: a power of two, and at least `tl.dot`'s 16."""
    return 16 if size <= 16 else 1 << (size - 1).bit_length()


def empty_output(q: Tensor, v: Tensor) -> Tensor:
    """[B, H, Tq, Dv], token-major if `q` is, so that a model's output projection needs no copy."""
    if q.shape[3] == v.shape[3]:
        return torch.empty_like(q)
    order = (0, 2, 1, 3) if q.stride(2) > q.stride(1) else (0, 1, 2, 3)
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


def tile_arguments(tiles: Tiles) -> dict[str, int]:
    return {
        "BLOCK_Q": tiles.queries,
        "BLOCK_K": tiles.keys,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def table_arguments(
    cos: Tensor | None, sin: Tensor | None, pairing: str
) -> dict[str, KernelArgument]:
    """The tables as rows of equal stride: token t of batch row b is row b * table_rows + t."""
    if cos is None or sin is None:
        return {
            "cos": None,
            "sin": None,
            "table_stride": 0,
            "table_rows": 0,
            "PAIRS": 0,
            "ADJACENT": False,
        }
    batch, tokens, pairs = cos.shape
    batch_stride, token_stride, pair_stride = cos.stride()
    table_stride = batch_stride if tokens == 1 else token_stride
    evenly_spaced = batch == 1 or batch_stride == tokens * table_stride
    if not (evenly_spaced and pair_stride == 1 and cos.stride() == sin.stride()):
        cos, sin = cos.contiguous(), sin.contiguous()
        table_stride = pairs
    return {
        "cos": cos,
        "sin": sin,
        "table_stride": table_stride,
        "table_rows": tokens if batch > 1 else 0,
        "PAIRS": pairs,
        "ADJACENT": pairing == "adjacent",
    }


def attention_arguments(q: Tensor, v: Tensor, options: Options) -> dict[str, KernelArgument]:
    """What every attention kernel takes, forward and backward. One that is None compiles away."""
    _, heads, q_len, head_dim = q.shape
    _, kv_heads, k_len, v_dim = v.shape
    spans = options.spans
    batch_stride = head_stride = 0
    if spans is not None:
        if spans.dtype != torch.int32:
            spans = spans.clamp(0, k_len).int()
        spans = spans.contiguous()
        batch_stride, head_stride = strides(spans)[:2]
    return {
        "group": heads // kv_heads,
        "scale": options.scale,
        "spans": spans,
        "span_batch_stride": batch_stride,
        "span_head_stride": head_stride,
        "q_len": q_len,
        "k_len": k_len,
        "window": options.window,
        "prefix": options.prefix or None,
        "softcap": options.softcap,
        "extra": options.extra or None,
        "CAUSAL": options.causal,
        "SCORE_MOD": options.score_mod,
        "HEAD_DIM": head_dim,
        "BLOCK_D": padded(head_dim),
        "V_DIM": v_dim,
        "BLOCK_V": padded(v_dim),
    }
