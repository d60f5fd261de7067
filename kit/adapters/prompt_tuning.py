"""`add_prompt`: prompt tuning (Lester et al., 2021), shallow or deep."""

from typing import Any

import peft
import torch
from torch.nn.functional import pad

from kit.adapters.prompt_hooks import connect_prompt
from kit.adapters.saved_format import saving_whole, without_adapter
from kit.errors import check_integer
from kit.model.parts import blocks_of, find_outer, input_device


def add_prompt(model: Any, *, length: int = 16, deep: bool = False) -> Any:
    """A peft model that puts `length` trained vectors ahead of each text, with `model` frozen.

    They start as the embeddings of random tokens. `deep` also trains what each later block adds to them, from zero.
    """
    length, config = check_integer("length", length, high=4096), find_outer(model).config
    width = config.hidden_size * (len(blocks_of(model)) if deep else 1)
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=length, token_dim=width)
    tuned: Any = peft.get_peft_model(without_adapter(model), settings)
    connect_prompt(tuned)
    with torch.no_grad():
        start = tuned.word_embeddings(torch.randint(config.vocab_size, (length,), device=input_device(model)))
        tuned.prompt_encoder["default"].embedding.weight.copy_(pad(start, (0, width - config.hidden_size)))
    return saving_whole(tuned)
