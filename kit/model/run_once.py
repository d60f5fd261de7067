"""Running a model once for its final hidden states, in memory linear in length."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext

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
from kit.model.lm_head import Head, check_plain_head, logits_head
from kit.model.parts import final_states, find_decoder, find_outer, layer_stack, on_every_token
from kit.model.rope import exact_rope_attributes
from kit.model.tokens import with_positions


def on_kit_attention(model: nn.Module) -> ExitStack:
    """For a `with` block inside `all_or_nothing`, in which attention takes linear memory."""
    switched = temporarily(implementation_attributes(model, IMPLEMENTATION))
    hook = find_decoder(model).register_forward_pre_hook(on_every_token, with_kwargs=True)
    return entered(switched, hook)


def hidden_and_head(model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Head]:
    """The final hidden states, and the function that turns any of them into fp32 logits."""
    outer = find_outer(model)
    own_head = logits_head(model)
    in_training = any(module.training for module in outer.modules())

    def head(hidden: Tensor) -> Tensor:
        with evaluating(outer) if in_training else torch.no_grad():
            return own_head(hidden).float()

    hidden, last_logits = run_once(model, batch)
    check_plain_head(outer, head, hidden, last_logits)
    return hidden, head


@all_or_nothing
def run_once(
    model: nn.Module,
    batch: Mapping[str, Tensor],
    attributes: Sequence[Attribute] = (),
    *,
    gradients: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The final hidden states [B, T, hidden], and the last token's logits if there is a head.

    The model's patches apply, and `attributes` are set for this pass. Attention is the kit's
    wherever the model can take it: eager attention, and transformers' masks for padding and
    windows, are quadratic.
    """
    findings = inspect_attention(model)
    if not findings.causal:
        raise KitError(findings.refusal)
    layers = layer_stack(model)

    def count_layer(*_: object) -> None:
        bar.update()

    with (
        temporarily([*exact_rope_attributes(model), *attributes]),
        nullcontext() if findings.refusal else on_kit_attention(model),
        evaluating(model),
        torch.set_grad_enabled(gradients),
        progress(total=len(layers), unit="layer") as bar,
        post_hooks(layers, count_layer),
        final_states(model) as states,
    ):
        output = model(**with_positions(model, batch), **_keeping_least(model))
    ids = batch["input_ids"]
    hidden = states[0][:, -ids.shape[1] :]  # a tuned prompt, if there is one, comes first
    return hidden.to(ids.device), getattr(output, "logits", None)


def _keeping_least(model: nn.Module) -> dict[str, int]:
    """The options with which `model` returns as little as it can."""
    options: dict[str, int] = {
        "use_cache": False,
        "output_attentions": False,
        "output_hidden_states": False,
    }
    if "logits_to_keep" in inspect.signature(find_outer(model).forward).parameters:
        options["logits_to_keep"] = 1
    return options
