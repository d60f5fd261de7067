"""Running a model once for its final hidden states, in memory linear in length."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kit.attention.interface import IMPLEMENTATION
from kit.display.progress import progress
from kit.errors import KitError
from kit.model.changes import (
    Attribute,
    all_or_nothing,
    entered,
    evaluating,
    implementation_attributes,
    post_hooks,
    temporarily,
)
from kit.model.layers import inspect_attention
from kit.model.lm_head import check_plain_head, logits_head
from kit.model.parts import final_states, find_decoder, find_outer, layer_stack, on_every_token
from kit.model.rope import exact_rope_attributes
from kit.model.tokens import with_positions


def on_kit_attention(model: nn.Module) -> ExitStack:
    """For a `with` block inside an `all_or_nothing` function, in which attention takes memory linear in length."""
    switched = temporarily(implementation_attributes(model, IMPLEMENTATION))
    return entered(
        switched, find_decoder(model).register_forward_pre_hook(on_every_token, with_kwargs=True)
    )


def hidden_and_head(
    model: nn.Module, batch: Mapping[str, Tensor]
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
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
    model: nn.Module,
    batch: Mapping[str, Tensor],
    attributes: Sequence[Attribute] = (),
    *,
    gradients: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The final hidden states [B, T, hidden], and the model's own logits for the last token if it has a head.

    The model's patches apply, and `attributes` are set for this pass. Attention is the kit's wherever the model can
    take it: eager attention, and transformers' masks for padding and windows, are quadratic.
    """
    if not (findings := inspect_attention(model)).causal:
        raise KitError(findings.refusal)
    options: dict[str, Any] = {
        "use_cache": False,
        "output_attentions": False,
        "output_hidden_states": False,
    }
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
    return hidden[0][:, -batch["input_ids"].shape[1] :].to(batch["input_ids"].device), getattr(
        output, "logits", None
    )
