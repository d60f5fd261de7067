"""Loss at each position, from one forward pass that builds neither [T, T] nor [T, vocabulary]."""

import torch
from torch import Tensor, nn

from kit.display.progress import progress
from kit.errors import KitError, warn_user
from kit.model.changes import all_or_nothing
from kit.model.layers import inspect_attention
from kit.model.lm_head import token_losses
from kit.model.precision import watching_precision
from kit.model.regrouping import regrouped
from kit.model.run_once import hidden_and_head
from kit.model.tokens import TokenIds, as_batch, real_tokens, restarts
from kit.patches.edit_attention import numbering_texts


@all_or_nothing
@torch.no_grad()
def loss_by_position(model: nn.Module, input_ids: TokenIds) -> Tensor:
    """Measure the loss of each token in nats, as fp32 [B, T - 1]. Entry t is the loss of
    predicting token t + 1.

    An entry is NaN where either token is padding, or where they are of two packed texts, so
    average with `nanmean`. A loss that the model fails to compute is infinite, with a warning.

    Args:
        model: A causal language model.
        input_ids: Token ids [T] or [B, T], a tokenizer's output, or a list of these, such as the
            result of `kit.documents`.

    Example:
        >>> losses = kit.loss_by_position(model, ids)
        >>> losses.shape
        torch.Size([1, 63])
        >>> losses[:, 32:].nanmean()  # of the later tokens
    """
    batch = as_batch(model, input_ids)
    scored = _real_pairs(batch) & ~restarts(batch)[:, 1:]
    if not scored.any():
        raise KitError("A loss needs at least two tokens in a row that are not padding.")
    # A model whose attention the kit cannot read is not known to ignore padding.
    may_pad = inspect_attention(model).refusal is None

    losses = torch.full(scored.shape, torch.nan, device=scored.device)
    with watching_precision(model):
        for group in progress(regrouped(batch, may_pad=may_pad), unit="batch"):
            with numbering_texts(model, group.rows):
                hidden, head = hidden_and_head(model, group.batch)
            rows, columns = _real_pairs(group.batch).nonzero().T
            targets = group.batch["input_ids"][rows, columns + 1]
            found = token_losses(head, hidden[rows, columns], targets)
            found = found.nan_to_num(nan=torch.inf, posinf=torch.inf)
            losses[group.rows[rows], group.starts[rows] + columns] = found

    failed = int(losses.isinf().sum())
    if failed:
        warn_user(
            f"The loss of {failed:,} tokens is not finite. If the model overflows, load it with "
            'dtype="float32".'
        )
    return losses


def perplexity(model: nn.Module, input_ids: TokenIds) -> float:
    """Measure perplexity: the exponential of the mean loss over all tokens that are not padding.

    Args:
        model: A causal language model.
        input_ids: Token ids [T] or [B, T], a tokenizer's output, or a list of these, such as the
            result of `kit.documents`.

    Example:
        >>> texts = kit.documents(["A short text.", "And a somewhat longer one."], tokenizer)
        >>> kit.perplexity(model, texts)
    """
    return loss_by_position(model, input_ids).nanmean().exp().item()


def _real_pairs(batch: dict[str, Tensor]) -> Tensor:
    """Bool [B, T - 1]: True where neither a token nor the next one is padding."""
    real = real_tokens(batch)
    return real[:, :-1] & real[:, 1:]
