"""The PyTorch backend under a `score_mod` or a `mask_mod`, each written for one score at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kit.errors import KitError
from kit.internals import saving_finite_tensors
from kit.kernels.arguments import Attended, Options
from kit.kernels.bands import add_sinks, attend_to_scores, capped_scores, in_bands
from kit.kernels.reference import visible
from kit.kernels.sdpa import SCORES_AT_ONCE, is_capturing
from kit.kernels.unchanged import Unchanged
from kit.kernels.user_functions import name_of

FEWEST_ROWS = 32  # in a band


def mapped(function: Callable[..., object], *arguments: Tensor) -> Tensor:
    """`function` on each scalar of `arguments`, which broadcast to [B, H, rows, keys].

    The result has size 1 along any axis that it does not vary on.
    """
    tensors = [x[(None,) * (4 - x.ndim)] for x in arguments]
    sizes = torch.broadcast_shapes(*(x.shape for x in tensors))

    def each(*scalars: Tensor) -> Tensor:
        return torch.as_tensor(function(*scalars), device=tensors[0].device).reshape(())

    def without_shared_axes(x: Tensor) -> Tensor:
        return x.squeeze([axis for axis in range(4) if x.shape[axis] != sizes[axis]])

    for axis in reversed(range(4)):
        in_dims = tuple(0 if x.shape[axis] == sizes[axis] else None for x in tensors)
        each = torch.vmap(each, in_dims, randomness="different")
    result = each(*map(without_shared_axes, tensors))
    # vmap expands an axis that the result does not depend on, which shows as a stride of 0.
    return result[tuple(slice(None) if stride else slice(1) for stride in result.stride())]


def edited_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    score_mod: Callable[..., Tensor] | None,
    mask_mod: Callable[..., Tensor] | None,
) -> Attended:
    """The output for a rotated `q`, and its log-sum-exp. A band skips the keys that it hides."""
    batch, heads, q_len, _ = q.shape
    k_len = k.shape[2]
    rows = max(SCORES_AT_ONCE.get(q.device.type, 2**24) // (batch * heads * k_len), FEWEST_ROWS)
    recompute = torch.is_grad_enabled()
    checked = recompute and not torch.compiler.is_compiling()
    checks: dict[int, Unchanged] = defaultdict(lambda: Unchanged(checked))
    arange = partial(torch.arange, device=q.device)
    batch_and_head = arange(batch).view(-1, 1, 1, 1), arange(heads).view(-1, 1, 1)

    def attend(queries: Tensor, start: int) -> Attended:
        positions = arange(queries.shape[2]) + (start + k_len - q_len)
        keys = arange(k_len)
        spans = None if options.spans is None else options.spans[:, :, start : start + rows]
        causal, window, prefix = options.causal, options.window, options.prefix
        seen = visible(positions, keys, causal=causal, window=window, spans=spans, prefix=prefix)
        keys, seen = _without_hidden(keys, seen)
        if mask_mod is not None:
            shown = _call("mask_mod", mask_mod, *batch_and_head, positions[:, None], keys)
            keys, seen = _without_hidden(keys, seen & shown)

        scores = capped_scores(queries, k[:, :, keys], options.scale, options.softcap)
        if score_mod is not None:
            edited = _call(
                "score_mod", score_mod, scores, *batch_and_head, positions[:, None], keys
            )
            scores = edited.to(scores.dtype).expand_as(scores)
        scores = scores.masked_fill(~seen, -torch.inf)
        checks[start].check(scores)
        return attend_to_scores(scores, v[:, :, keys])

    out, lse = in_bands(attend, q, rows, recompute=recompute, may_be_random=True)
    return (out, lse) if options.sinks is None else add_sinks((out, lse), options.sinks)


def _without_hidden(keys: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that some query sees, or else the first, and their columns of `seen`."""
    if is_capturing(keys):
        return keys, seen
    kept = seen.flatten(0, 2).any(dim=0)
    kept[0] |= ~kept.any()
    return keys[kept], seen[..., kept]


def _call(role: str, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    try:
        with saving_finite_tensors():  # one of its steps may hide a key with -inf
            result = mapped(function, *arguments)
        if (result.dtype == torch.bool) != (role == "mask_mod"):
            raise TypeError(f"it returned {result.dtype}")
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        raise KitError(not_on_scalars(role, name_of(function), error)) from error
    return result


def not_on_scalars(role: str, name: str, error: Exception) -> str:
    """The message for a function that fails when it is given one score at a time."""
    first, returns = ("score, ", "floats") if role == "score_mod" else ("", "booleans")
    return (
        f"{role} must be a PyTorch function ({first}batch, head, q_idx, kv_idx) that treats each "
        f"score by itself and returns {returns}, but {name} failed on scalars: {error!s:.200}. Use "
        "&, | and torch.where in place of and, or and if."
    )
