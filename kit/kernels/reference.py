"""What the kernels compute, in the plainest PyTorch. `attention` here builds every score at once.

A kernel's result counts as right by flash-attention's rule, against these in float64.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from kit.kernels.arguments import FAR, Attended, Keywords

# On some CPUs, a process's first cos, sin or exp is now and then off by 1e-4 if several threads
# share it. That would make a model's first pass differ from its later ones. A call too small to
# share comes first here.
torch.ones(1, device="cpu").cos()

MINOR_WEIGHT = (
    2 / 3
)  # well above a half, so that rounding never puts two of a row's weights above it


def split_pairs(x: Tensor, pairs: int, pairing: str) -> tuple[Tensor, Tensor]:
    """The two channels of each RoPE pair, as views of shape [..., pairs]."""
    if pairing == "halves":
        return x[..., :pairs], x[..., pairs : 2 * pairs]
    return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, pairing: str = "halves") -> Tensor:
    """Rotate the first R channels of `x` [B, H, T, D] by tables [B or 1, T, R/2], in fp32 or
    better.

    Args:
        x: The queries or keys.
        cos: The cosine of each pair's angle.
        sin: The sine of each pair's angle.
        pairing: Pair i is channels (i, i + R/2) for "halves", and (2i, 2i + 1) for "adjacent".

    Example:
        >>> x = torch.tensor([[[[1.0, 0.0]]]])
        >>> cos, sin = torch.zeros(1, 1, 1), torch.ones(1, 1, 1)  # a quarter of a turn
        >>> kit.kernels.reference.rope(x, cos, sin)
        tensor([[[[0., 1.]]]])
    """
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
    seen = keys > positions - (FAR if window is None else window)
    if spans is not None:
        seen = seen & (keys >= spans[..., :1]) & (keys < spans[..., 1:])
    seen = seen | (keys < prefix)
    return seen & (keys <= positions) if causal else seen


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Unpack[Keywords]
) -> Attended: ...


@overload
def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Unpack[Keywords]) -> Tensor: ...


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
    mask_mod: Callable[..., Tensor] | None = None,
) -> Tensor | Attended:
    """`kit.kernels.attention`, step by step in the dtype of its inputs. Here `score_mod` and
    `mask_mod` are in PyTorch.

    It builds all [B, H, Tq, Tk] scores, and checks no argument. Query i stands at position
    p = i + Tk - Tq.

    Args:
        q: The queries, [B, H, Tq, D].
        k: The keys, [B, Hkv, Tk, D], already rotated.
        v: The values, [B, Hkv, Tk, Dv].
        causal: Whether a query sees only the keys j <= p.
        window: A query sees only the keys with p - j < window.
        scale: The factor of the scores. The default is 1 / sqrt(D).
        spans: Each query's first key and the one after its last, [B or 1, H or 1, Tq, 2].
        prefix: So many of the first keys are exempt from `window` and `spans`.
        cos: With `sin`, tables [B or 1, Tq, R/2] that rotate `q` first.
        sin: The sines that go with `cos`.
        pairing: Which channels rotate together: "halves" or "adjacent".
        score_mod: A function `(score, batch, head, position, key) -> score`. It gets all scores
            at once, with indices that broadcast against them.
        softcap: With a cap c, each scaled score becomes c * tanh(score / c).
        sinks: Learned logits [H] that join each softmax's denominator.
        return_lse: Whether to return `(out, lse)`, with the log of that denominator.
        extra: Tensors that `score_mod` gets as a sixth argument.
        mask_mod: A function `(batch, head, position, key)` that returns False to hide a key.

    Example:
        >>> q, k, v = torch.randn(3, 1, 2, 40, 16)
        >>> exact = kit.kernels.reference.attention(q.double(), k.double(), v.double(), window=8)
        >>> torch.allclose(kit.kernels.attention(q, k, v, window=8), exact.float(), atol=1e-5)
        True
    """
    if cos is not None and sin is not None:
        q = rope(q, cos, sin, pairing=pairing)
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, k_len, _ = k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
    positions = torch.arange(k_len - q_len, k_len, device=q.device)
    keys = torch.arange(k_len, device=q.device)

    if scale is None:
        scale = head_dim**-0.5
    scores = q @ k.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    batch_index = torch.arange(batch, device=q.device)[:, None, None, None]
    head_index = torch.arange(heads, device=q.device)[:, None, None]
    indices = (batch_index, head_index, positions[:, None], keys)
    if score_mod is not None:
        edited = score_mod(scores, *indices, extra) if extra else score_mod(scores, *indices)
        scores = edited.to(q.dtype).expand_as(scores)

    seen = visible(positions, keys, causal=causal, window=window, spans=spans, prefix=prefix)
    if mask_mod is not None:
        seen = seen & mask_mod(*indices)
    logits = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        sink_column = sinks.to(q.dtype)[:, None, None].expand(batch, heads, q_len, 1)
        logits = torch.cat([logits, sink_column], dim=-1)
    empty = logits.isneginf().all(dim=-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    out = logits.softmax(dim=-1).masked_fill(empty, 0)[..., :k_len] @ v
    if not return_lse:
        return out
    lse = logits.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(dim=-1)
    return out, lse.masked_fill(empty[..., 0], -torch.inf)


def sums_for_heads(weights: Tensor, tokens: Tensor, starts: Tensor) -> Tensor:
    """[7, B, H, Tq]: sums over each row of causal `weights` [B, H, Tq, Tk].

    `tokens` [B, Tk] has each key's id, and `starts` the key at which its text starts. The sums are
    of A, of A log A and of A times the distance, and then of the weights on the text's first token,
    the previous token, earlier copies of the query's token, and the tokens after those copies.
    """
    keys = torch.arange(weights.shape[3], device=weights.device)
    positions = keys[-weights.shape[2] :]
    back = positions[:, None] - keys
    own_starts = starts[:, None, positions, None]
    in_text = keys >= own_starts
    same_token = tokens[:, None, positions, None] == tokens[:, None, None, :]
    copies = same_token & in_text & (back > 0)
    factors = (back, keys == own_starts, back == 1, copies, copies.roll(1, dims=3))
    terms = [weights, weights.xlogy(weights), *(weights * in_text * factor for factor in factors)]
    return torch.stack(terms).sum(dim=4)


def sums_for_edges(weights: Tensor, gains: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Sums of the gradients at the scores, E = A (gain - the row's entry in `means` [B, H, Tq]).

    Returns those by row [3, B, H, Tq], and the sum of E for each key [B, H, Tk]. The first take
    only the weights up to `MINOR_WEIGHT`: a bound on |E| / (1 - A), the sum of A, and that of E.
    """
    gradients = weights * (gains - means[..., None])
    minor = weights <= MINOR_WEIGHT
    bounds = gradients.abs() * (1 + weights / (1 - MINOR_WEIGHT))
    by_row = [(bounds * minor).amax(3), (weights * minor).sum(3), (gradients * minor).sum(3)]
    return torch.stack(by_row), gradients.sum(dim=2)


def allowed_error(exact: Tensor, plain: Tensor) -> float:
    """Twice the error that `plain` PyTorch makes in its own dtype, plus a floor.

    The floor is one rounding of the largest value, or 1e-5 if that is more. Without it, a case that
    PyTorch happens to get exactly right, such as a single key, would allow nothing. For tiny values
    the 1e-5 shrinks to 1e-4 of the largest, unless they are a zero that only rounding has moved.
    """
    largest = exact.abs().nan_to_num(posinf=0).max().item()
    plain_error = largest_error(plain, exact)
    least = 1e-5 if largest <= plain_error else min(1e-5, 1e-4 * largest)
    return 2 * plain_error + max(torch.finfo(plain.dtype).eps * largest, least)


def errors(result: Tensor, exact: Tensor) -> Tensor:
    """Absolute differences. NaN counts as infinite, and an empty log-sum-exp equals another."""
    result = result.to(exact.device).double()
    differences = (result - exact).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return differences.masked_fill(result == exact, 0)


def largest_error(result: Tensor, exact: Tensor) -> float:
    return errors(result, exact).max().item()


def in_float64(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], **options: object
) -> Tensor:
    return function(*(x.double() for x in tensors), **options)
