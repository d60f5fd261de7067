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
    """Measure the loss of each token in nats, as fp32 [B, T - 1]. Entry t is the loss of predicting token t + 1.

    It is NaN where either token is padding or they are of two packed texts, so average it with `nanmean`. A loss that
    the model fails to compute is infinite.
    """
    batch = as_batch(model, input_ids)
    ids, real = batch["input_ids"], real_tokens(batch)
    if not (scored := real[:, :-1] & real[:, 1:] & ~restarts(batch)[:, 1:]).any():
        raise KitError("A loss needs at least two tokens in a row that are not padding.")
    losses = torch.full(scored.shape, torch.nan, device=ids.device)
    may_pad = (
        inspect_attention(model).refusal is None
    )  # other models are not known to ignore padding
    with watching_precision(model):
        for group in progress(regrouped(batch, may_pad=may_pad), unit="batch"):
            with numbering_texts(model, group.rows):
                hidden, head = hidden_and_head(model, group.batch)
            real = real_tokens(group.batch)
            rows, columns = (real[:, :-1] & real[:, 1:]).nonzero().T
            found = token_losses(
                head, hidden[rows, columns], group.batch["input_ids"][rows, columns + 1]
            )
            losses[group.rows[rows], group.starts[rows] + columns] = found.nan_to_num(
                torch.inf, torch.inf
            )
    if failed := int(losses.isinf().sum()):
        message = f'The loss of {failed:,} tokens is not finite. If the model overflows, load it with dtype="float32".'
        warn_user(message)
    return losses


def perplexity(model: nn.Module, input_ids: TokenIds) -> float:
    """Measure perplexity: the exponential of the mean loss over all tokens that are not padding."""
    return loss_by_position(model, input_ids).nanmean().exp().item()
