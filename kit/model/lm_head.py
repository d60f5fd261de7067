"""The LM head, applied to a few hundred tokens at a time so that no [T, vocabulary] tensor is held."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from kit.errors import KitError
from kit.model.changes import replace_forward

WEIGHTS_AT_ONCE = 2**22
HALF = (torch.float16, torch.bfloat16)
LOGITS_AT_ONCE = 2**24
Head = Callable[[Tensor], Tensor]


def chunk_half_head(model: Any) -> None:
    """Make a half-precision head on a CPU compute in fp32. Half types are slow there, and round large logits badly."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and head.weight.is_cpu and head.weight.dtype in HALF and "forward" not in vars(head):
        replace_forward(head, _forward_in_fp32)


def _forward_in_fp32(head: nn.Linear, x: Tensor) -> Tensor:
    """Gives fp32 logits, and holds only a few rows of the weight in fp32."""
    weight, bias = head.weight, head.bias
    if not weight.is_cpu or weight.dtype not in HALF:  # it has been moved or cast since
        return linear(x, weight, bias)
    x, rows = x.float(), max(1, WEIGHTS_AT_ONCE // weight.shape[1])
    logits = torch.cat([linear(x, chunk.float()) for chunk in weight.split(rows)], dim=-1)
    return logits if bias is None else logits + bias


def rows_at_once(hidden: Tensor, head: Head) -> int:
    """How many rows of `hidden` [N, hidden] have logits small enough to hold."""
    return max(1, LOGITS_AT_ONCE // head(hidden[:1]).shape[-1])


def token_losses(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """The fp32 loss of each of `targets` [...] from the hidden state [..., hidden] before it."""

    def of_chunk(rows: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(head(rows).to(rows.device, torch.float32), wanted, reduction="none")

    # Saved for the backward pass, the chunks' logits would add up to [T, vocabulary].
    run = partial(checkpoint, of_chunk, use_reentrant=False) if torch.is_grad_enabled() else of_chunk
    rows, wanted = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
    step = rows_at_once(rows, head)
    return torch.cat([run(*chunk) for chunk in zip(rows.split(step), wanted.split(step), strict=True)]).view_as(targets)


def check_plain_head(outer: Any, head: Head, hidden: Tensor, logits: Tensor | None) -> None:
    """Refuse a model whose own `logits` for the last token are not the head's."""
    expected = head(hidden[:, -1:]).float()
    if logits is None or not torch.allclose(expected, logits[:, -1:].float(), 1e-2, 1e-4, equal_nan=True):
        raise KitError(f"{type(outer).__name__} scales or caps its logits after the head, which is not supported.")


def chunks_of(hidden: Tensor, head: Callable[[Tensor], Tensor]) -> list[slice]:
    """Slices of the rows of `hidden` [N, hidden] whose logits are small enough to hold."""
    step = rows_at_once(hidden, head)
    return [slice(start, start + step) for start in range(0, len(hidden), step)]
