"""The hooks of a tuned prompt, for positions that skip padding and for its deep parts.

A deep prompt is peft's table with a slice for each layer, side by side. Slice 0 goes ahead of the
text's embeddings, and slice i is added to those positions at the input of layer i, as in Petals
(Borzunov et al., 2022).
"""

from collections.abc import Callable
from functools import partial

from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import pad

from kit.model.changes import Bound, assign, replace_method
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.state import model_state, update_state
from kit.model.tokens import positions_from_mask

SLICES = "kit_prompts"  # the keyword under which the layers get them
Arguments = tuple[Tensor, ...]
Keywords = dict[str, object]


def connect_prompt(tuned: PeftModel) -> None:
    if tuned.active_peft_config.peft_type != "PROMPT_TUNING":
        return
    replace_method(tuned, "get_prompt", _first_slice)
    # peft keeps the embedding that it found, which `quantize` may replace.
    del tuned.word_embeddings
    assign(tuned, "word_embeddings", _CurrentEmbedding(_embed, tuned))
    hooks = [find_decoder(tuned).register_forward_pre_hook(_before_decoder, with_kwargs=True)]
    for index, layer in enumerate(layer_stack(tuned)[1:], start=1):
        add_slice = partial(_before_layer, index)
        hooks.append(layer.register_forward_pre_hook(add_slice, with_kwargs=True))
    update_state(tuned, prompt_hooks=tuple(hooks))


def disconnect_prompt(model: nn.Module) -> None:
    for hook in model_state(model).prompt_hooks:
        hook.remove()
    update_state(model, prompt_hooks=(), prompt_slices=())


class _CurrentEmbedding(Bound):
    @property
    def weight(self) -> Tensor:
        return find_outer(self.module).get_input_embeddings().weight


def _embed(tuned: PeftModel, ids: Tensor) -> Tensor:
    return find_outer(tuned).get_input_embeddings()(ids)


def _first_slice(tuned: PeftModel, *args: object, **kwargs: object) -> Tensor:
    """Stands in for peft's `get_prompt`, which precedes just the passes that have the prompt."""
    width = find_outer(tuned).get_input_embeddings().embedding_dim
    get_prompt: Callable[..., Tensor] = type(tuned).get_prompt
    slices = get_prompt(tuned, *args, **kwargs).split(width, dim=-1)
    update_state(tuned, prompt_slices=slices)
    return slices[0]


def _before_decoder(
    decoder: nn.Module, args: Arguments, given: Keywords
) -> tuple[Arguments, Keywords]:
    slices = model_state(decoder).prompt_slices
    update_state(decoder, prompt_slices=())
    if len(slices) > 1:
        # As a keyword, so that a checkpointed layer has them again when it runs again.
        given = given | {SLICES: slices}
    mask = given.get("attention_mask")
    if given.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2:
        given = given | {"position_ids": positions_from_mask(mask, args, given)}
    return args, given


def _before_layer(
    index: int, _: nn.Module, args: Arguments, given: Keywords
) -> tuple[Arguments, Keywords]:
    slices = given.get(SLICES)
    if not isinstance(slices, tuple):
        return args, given
    hidden, *others = args
    prompt = slices[index].to(hidden)
    text_length = hidden.shape[1] - prompt.shape[1]
    return (hidden + pad(prompt, (0, 0, 0, text_length)), *others), given
