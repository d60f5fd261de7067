"""Loss at each position, with the LM head applied to a few hundred tokens at a time."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError, KitWarning
from kit.model.changes import all_or_nothing
from kit.model.lm_head import check_plain_head, logits_head, token_losses
from kit.model.parts import evaluating, find_outer
from kit.model.positions import position_limit
from kit.model.tokens import as_batch, real_tokens
from kit.probes.forward_pass import run_once


@all_or_nothing
@torch.no_grad()
def loss_by_position(model: Any, input_ids: Any) -> Tensor:
    """Measure the loss of each token in nats, as fp32 [B, T - 1]. Entry t is the loss of predicting token t + 1.

    It is NaN where either token is padding, so average it with `nanmean`.
    """
    batch = as_batch(model, input_ids)
    ids, real = batch["input_ids"], real_tokens(batch)
    if not (scored := real[:, :-1] & real[:, 1:]).any():
        raise KitError("A loss needs at least two tokens in a row that are not padding.")
    if "position_ids" not in batch and not real[:, 0].all() and position_limit(model):
        message = (
            "This model has learned positions, which left padding can shift. Pad on the right, or pass position_ids."
        )
        warnings.warn(message, KitWarning, stacklevel=4)
    hidden, head = hidden_and_head(model, batch)
    losses = token_losses(head, hidden[:, :-1], ids[:, 1:])
    return losses.masked_fill(~scored.to(losses.device), torch.nan)


def perplexity(model: Any, input_ids: Any) -> float:
    """Measure perplexity: the exponential of the mean loss over all tokens that are not padding."""
    return loss_by_position(model, input_ids).nanmean().exp().item()


def hidden_and_head(model: Any, batch: Mapping[str, Tensor]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The final hidden states, and the function that turns any of them into fp32 logits."""
    outer, own_head = find_outer(model), logits_head(model)
    in_training = any(module.training for module in outer.modules())

    def head(hidden: Tensor) -> Tensor:
        with evaluating(outer) if in_training else torch.no_grad():
            return own_head(hidden).float()

    hidden, own = run_once(model, batch)
    check_plain_head(outer, head, hidden, own)
    return hidden, head
