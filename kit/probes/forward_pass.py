"""One forward pass that builds neither [T, T] nor [T, vocabulary]."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from kit.display import progress
from kit.model.parts import attention_layers, evaluating, final_states, find_outer
from kit.patches.patch import Patch


def run_once(model: Any, batch: Mapping[str, Tensor], **options: Any) -> tuple[Tensor, Tensor | None]:
    """The final hidden states [B, T, hidden], and the model's own logits for the last token if it has a head.

    The model's patches apply. Without `use_kernels`, attention is SDPA, whatever the config names: eager
    attention, and transformers' masks for padding and windows, are quadratic.
    """
    layers = attention_layers(model)
    if "logits_to_keep" in inspect.signature(find_outer(model).forward).parameters:
        options["logits_to_keep"] = 1
    with ExitStack() as stack:
        stack.enter_context(Patch("probe", model, kit_attention=True))
        stack.enter_context(evaluating(model))
        bar = stack.enter_context(progress(total=len(layers), unit="layer"))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(lambda *_: bar.update() and None))
        hidden = stack.enter_context(final_states(model))
        output = model(**batch, use_cache=False, output_attentions=False, output_hidden_states=False, **options)
    # Tuned prompts, if there are any, come first.
    return hidden[0][:, -batch["input_ids"].shape[1] :], getattr(output, "logits", None)
