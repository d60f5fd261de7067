"""Loss at each position, from one forward pass that builds neither [T, T] nor [T, vocabulary]."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kit.display import progress
from kit.errors import KitError, warn_user
from kit.model.changes import Attribute, all_or_nothing, evaluating, post_hooks, temporarily
from kit.model.layers import inspect_attention
from kit.model.lm_head import check_plain_head, logits_head, token_losses
from kit.model.parts import final_states, find_outer, layer_stack
from kit.model.rope import exact_rope_attributes
from kit.model.tokens import TokenIds, as_batch, real_tokens, restarts, with_positions
from kit.patches.edit_attention import numbering_texts
from kit.patches.patch import on_kit_attention
from kit.probes.precision import watching_precision
from kit.probes.regrouping import regrouped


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
    may_pad = inspect_attention(model).refusal is None  # other models are not known to ignore padding
    with watching_precision(model):
        for group in progress(regrouped(batch, may_pad=may_pad), unit="batch"):
            with numbering_texts(model, group.rows):
                hidden, head = hidden_and_head(model, group.batch)
            real = real_tokens(group.batch)
            rows, columns = (real[:, :-1] & real[:, 1:]).nonzero().T
            found = token_losses(head, hidden[rows, columns], group.batch["input_ids"][rows, columns + 1])
            losses[group.rows[rows], group.starts[rows] + columns] = found.nan_to_num(torch.inf, torch.inf)
    if failed := int(losses.isinf().sum()):
        message = f'The loss of {failed:,} tokens is not finite. If the model overflows, load it with dtype="float32".'
        warn_user(message)
    return losses


def perplexity(model: nn.Module, input_ids: TokenIds) -> float:
    """Measure perplexity: the exponential of the mean loss over all tokens that are not padding."""
    return loss_by_position(model, input_ids).nanmean().exp().item()


def hidden_and_head(model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The final hidden states, and the function that turns any of them into fp32 logits."""
    outer, own_head = find_outer(model), logits_head(model)
    in_training = any(module.training for module in outer.modules())

    def head(hidden: Tensor) -> Tensor:
        with evaluating(outer) if in_training else torch.no_grad():
            return own_head(hidden).float()

    hidden, own = run_once(model, batch)
    check_plain_head(outer, head, hidden, own)
    return hidden, head


@all_or_nothing
def run_once(
    model: nn.Module, batch: Mapping[str, Tensor], attributes: Sequence[Attribute] = (), *, gradients: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The final hidden states [B, T, hidden], and the model's own logits for the last token if it has a head.

    The model's patches apply, and `attributes` are set for this pass. Attention is the kit's wherever the model can
    take it: eager attention, and transformers' masks for padding and windows, are quadratic.
    """
    if not (findings := inspect_attention(model)).causal:
        raise KitError(findings.refusal)
    options: dict[str, Any] = {"use_cache": False, "output_attentions": False, "output_hidden_states": False}
    if "logits_to_keep" in inspect.signature(find_outer(model).forward).parameters:
        options["logits_to_keep"] = 1
    with (
        temporarily([*exact_rope_attributes(model), *attributes]),
        nullcontext() if findings.refusal else on_kit_attention(model),
        evaluating(model),
        torch.set_grad_enabled(gradients),
        progress(total=len(layer_stack(model)), unit="layer") as bar,
        post_hooks(layer_stack(model), lambda *_: bar.update() and None),
        final_states(model) as hidden,
    ):
        output = model(**with_positions(model, batch), **options)
    # Tuned prompts, if there are any, come first.
    return hidden[0][:, -batch["input_ids"].shape[1] :].to(batch["input_ids"].device), getattr(output, "logits", None)
