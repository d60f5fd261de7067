"""What the kernels compute, in the plainest PyTorch. `attention` here builds the whole score matrix.

A kernel's result counts as right by flash-attention's rule, against these in float64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# On some CPUs, a process's first cos, sin or exp is now and then off by 1e-4 if several threads share it. That would
# make a model's first pass differ from its later ones. A call too small to share comes first here.
torch.ones(1, device="cpu").cos()


def split_pairs(x: Tensor, pairs: int, pairing: str) -> tuple[Tensor, Tensor]:
    """The two channels of each RoPE pair, as views of shape [..., pairs]."""
    if pairing == "halves":
        return x[..., :pairs], x[..., pairs : 2 * pairs]
    return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, pairing: str = "halves") -> Tensor:
    """Rotate the first R channels of `x` [B, H, T, D] by tables [B or 1, T, R/2], in fp32 or better."""
    pairs = cos.shape[-1]
    exact = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos[:, None].to(exact), sin[:, None].to(exact)
    a, b = split_pairs(x, pairs, pairing)
    rotated = [(a * cos).sub_(b * sin).to(x.dtype), (b * cos).add_(a * sin).to(x.dtype)]
    if pairing == "adjacent":
        rotated = [torch.stack(rotated, dim=-1).flatten(-2)]
    return torch.cat([*rotated, x[..., 2 * pairs :]], dim=-1)


def visible(
    positions: Tensor,
    keys: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    spans: Tensor | None = None,
    prefix: int = 0,
) -> Tensor:
    """Which `keys` each query sees: bool [B or 1, H or 1, queries, keys].

    A query's position is the index of its own key, so query i of Tq is at i + Tk - Tq.
    """
    positions = positions[None, None, :, None]
    seen = keys > positions - (2**30 if window is None else window)
    if spans is not None:
        seen = seen & (keys >= spans[..., :1]) & (keys < spans[..., 1:])
    seen = seen | (keys < prefix)
    return seen & (keys <= positions) if causal else seen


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
    score_mod: Callable[..., Tensor] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    extra: tuple[Tensor, ...] = (),
) -> Any:
    """`kit.kernels.attention`, step by step in the dtype of its inputs. Here `score_mod` is in PyTorch."""
    if cos is not None and sin is not None:
        q = rope(q, cos, sin, pairing=pairing)
    group, q_len, k_len = q.shape[1] // k.shape[1], q.shape[2], k.shape[2]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    positions, keys = (torch.arange(start, k_len, device=q.device) for start in (k_len - q_len, 0))
    seen = visible(positions, keys, causal=causal, window=window, spans=spans, prefix=prefix)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        batch, head = (torch.arange(size, device=q.device)[:, None, None] for size in q.shape[:2])
        indices = (batch[:, None], head, positions[:, None], keys)
        scores = (score_mod(scores, *indices, extra) if extra else score_mod(scores, *indices)).to(
            q.dtype
        )
    logits = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        logits = torch.cat(
            [logits, sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)], dim=-1
        )
    empty = logits.isneginf().all(dim=-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    out = logits.softmax(dim=-1).masked_fill(empty, 0)[..., :k_len] @ v
    if not return_lse:
        return out
    lse = logits.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(dim=-1)
    return out, lse.masked_fill(empty[..., 0], -torch.inf)


def allowed_error(exact: Tensor, plain: Tensor) -> float:
    """Twice the error that `plain` PyTorch makes in its own dtype, plus a floor.

    The floor is one rounding of the largest value, or 1e-5 if that is more. Without it, a case that PyTorch
    happens to get exactly right, such as a single key, would allow nothing.
    """
    rounding = torch.finfo(plain.dtype).eps * exact.abs().nan_to_num(posinf=0).max().item()
    return 2 * largest_error(plain, exact) + max(rounding, 1e-5)


def errors(result: Tensor, exact: Tensor) -> Tensor:
    """Absolute differences, with NaN counted as infinite. The -inf of an empty log-sum-exp equals itself."""
    result = result.to(exact.device)
    return (
        (result.double() - exact)
        .abs()
        .nan_to_num(torch.inf, torch.inf)
        .masked_fill(result == exact, 0)
    )


def largest_error(result: Tensor, exact: Tensor) -> float:
    return errors(result, exact).max().item()


def in_float64(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], **options: object
) -> Tensor:
    return function(*(x.double() for x in tensors), **options)
