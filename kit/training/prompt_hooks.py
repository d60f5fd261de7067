"""What a peft model with a tuned prompt needs at run time: positions that skip padding, and the deep parts.

A deep prompt is peft's table with a slice for each layer, side by side. Slice 0 goes ahead of the text's embeddings,
and slice i is added to those positions at the input of block i, as in Petals (Borzunov et al., 2022).
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from kit.model.changes import Bound, replace_method
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.state import model_state, update_state
from kit.model.tokens import positions_from_mask

SLICES = "kit_prompts"


def connect_prompt(tuned: Any) -> None:
    if tuned.active_peft_config.peft_type != "PROMPT_TUNING":
        return
    replace_method(tuned, "get_prompt", _first_slice)
    del tuned.word_embeddings  # peft keeps the embedding that it found, which `quantize` may replace
    tuned.word_embeddings = _CurrentEmbedding(_embed, tuned)
    hooks = [find_decoder(tuned).register_forward_pre_hook(_before_decoder, with_kwargs=True)]
    for index, block in list(enumerate(layer_stack(tuned)))[1:]:
        hooks.append(block.register_forward_pre_hook(partial(_before_block, index), with_kwargs=True))
    update_state(tuned, prompt_hooks=tuple(hooks))


def disconnect_prompt(model: Any) -> None:
    for hook in model_state(model).prompt_hooks:
        hook.remove()
    update_state(model, prompt_hooks=(), prompt_slices=())


class _CurrentEmbedding(Bound):
    @property
    def weight(self) -> Tensor:
        return find_outer(self.module).get_input_embeddings().weight


def _embed(tuned: Any, ids: Tensor) -> Tensor:
    return find_outer(tuned).get_input_embeddings()(ids)


def _first_slice(tuned: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for peft's `get_prompt`, which is called before exactly those passes that start with the prompt."""
    width = find_outer(tuned).get_input_embeddings().embedding_dim
    slices = type(tuned).get_prompt(tuned, *args, **kwargs).split(width, dim=-1)
    update_state(tuned, prompt_slices=slices)
    return slices[0]


def _before_decoder(decoder: nn.Module, args: Any, given: dict[str, Any]) -> Any:
    slices = model_state(decoder).prompt_slices
    update_state(decoder, prompt_slices=())
    if len(slices) > 1:
        given = given | {SLICES: slices}  # as a keyword, a checkpointed layer has them again when it runs again
    mask = given.get("attention_mask")
    if given.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2:
        given = given | {"position_ids": positions_from_mask(mask, args, given)}
    return args, given


def _before_block(index: int, _: nn.Module, args: Any, given: dict[str, Any]) -> Any:
    if SLICES not in given:
        return None
    hidden, prompt = args[0], given[SLICES][index]
    return (hidden + pad(prompt.to(hidden), (0, 0, 0, hidden.shape[1] - prompt.shape[1])), *args[1:]), given
