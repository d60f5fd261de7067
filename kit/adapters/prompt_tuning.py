"""`add_prompt`: prompt tuning (Lester et al., 2021), shallow or deep."""

from contextlib import ExitStack
from typing import Any

import peft
import torch
from torch.nn.functional import pad

from kit.adapters.prompt_hooks import SLICES
from kit.adapters.wrapping import with_adapter, without_adapter
from kit.errors import KitError, check_integer
from kit.model.changes import all_or_nothing
from kit.model.layers import blocks_of
from kit.model.parts import evaluating, find_decoder, input_device


@all_or_nothing
def add_prompt(model: Any, *, length: int = 16, deep: bool = False) -> Any:
    """Freeze `model`, and return a peft model that puts `length` trainable vectors before each sequence.

    They start as the embeddings of random tokens. `deep` also trains a vector that each later layer adds to each of
    them, starting from zero.
    """
    length, config = check_integer("length", length, high=4096), find_decoder(model).config
    outer, depth = without_adapter(model), len(blocks_of(model))
    hidden = outer.get_input_embeddings().embedding_dim
    width = hidden * (depth if deep else 1)
    sizes = {"token_dim": width, "num_layers": depth, "num_attention_heads": getattr(config, "num_attention_heads", 1)}
    tuned = with_adapter(outer, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=length, **sizes))
    with torch.no_grad():
        start = tuned.word_embeddings(torch.randint(config.vocab_size, (length,), device=input_device(model)))
        tuned.prompt_encoder["default"].embedding.weight.copy_(pad(start, (0, width - hidden)))
    if deep and depth > 1:
        _check_slices_arrive(tuned)
    return tuned


def _check_slices_arrive(tuned: Any) -> None:
    """They travel as a keyword argument, which some decoders do not hand on to their layers."""
    arrived = []
    with ExitStack() as stack, evaluating(tuned):
        for block in blocks_of(tuned):
            hook = block.register_forward_pre_hook(lambda _, __, kw: arrived.append(SLICES in kw), with_kwargs=True)
            stack.enter_context(hook)
        tuned(input_ids=torch.zeros(1, 1, dtype=torch.long, device=input_device(tuned)), use_cache=False)
    if not all(arrived):
        raise KitError(f"{type(find_decoder(tuned)).__name__} cannot take a deep prompt. Pass deep=False.")
