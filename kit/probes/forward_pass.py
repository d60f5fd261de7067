"""One forward pass that builds neither [T, T] nor [T, vocabulary]."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from kit.display import progress
from kit.errors import KitError
from kit.model.changes import Attribute, all_or_nothing
from kit.model.layers import layers, surveyed
from kit.model.parts import evaluating, final_states, find_outer
from kit.model.positions import with_positions
from kit.patches.patch import Patch


@all_or_nothing
def run_once(
    model: Any, batch: Mapping[str, Tensor], attributes: Sequence[Attribute] = ()
) -> tuple[Tensor, Tensor | None]:
    """The final hidden states [B, T, hidden], and the model's own logits for the last token if it has a head.

    The model's patches apply, and `attributes` are set for this pass. Attention is the kit's wherever the model can
    take it: eager attention, and transformers' masks for padding and windows, are quadratic.
    """
    if not (facts := surveyed(model)).causal:
        raise KitError(facts.obstacle)
    options: dict[str, Any] = {"use_cache": False, "output_attentions": False, "output_hidden_states": False}
    if "logits_to_keep" in inspect.signature(find_outer(model).forward).parameters:
        options["logits_to_keep"] = 1
    blocks = [layer.block for layer in layers(model)]
    with ExitStack() as stack:
        stack.enter_context(Patch("probe", model, attributes=attributes, kit_attention=facts.obstacle is None))
        stack.enter_context(evaluating(model))
        bar = stack.enter_context(progress(total=len(blocks), unit="layer"))
        for block in blocks:
            stack.enter_context(block.register_forward_hook(lambda *_: bar.update() and None))
        hidden = stack.enter_context(final_states(model))
        output = model(**with_positions(model, batch), **options)
    # Tuned prompts, if there are any, come first.
    return hidden[0][:, -batch["input_ids"].shape[1] :], getattr(output, "logits", None)
