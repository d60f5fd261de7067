"""What a peft model with a tuned prompt needs at run time: positions that skip padding, and the deep parts.

A deep prompt is peft's table with a slice for each layer, side by side. Slice 0 goes ahead of the text's embeddings,
and slice i is added to those positions at the input of block i, as in Petals (Borzunov et al., 2022).
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from kit.model.parts import blocks_of, find_decoder, find_outer
from kit.model.tokens import positions_from_mask


class _Connection:
    """Stands in for peft's `get_prompt`, which is called before exactly those passes that start with the prompt."""

    def __init__(self, model: Any) -> None:
        decoder = find_decoder(model)
        self.model, self.width, self.pending = model, decoder.config.hidden_size, list[Tensor]()
        self.hooks = [decoder.register_forward_pre_hook(self.before_decoder, with_kwargs=True)]
        for index, block in list(enumerate(blocks_of(model)))[1:]:
            self.hooks.append(block.register_forward_pre_hook(partial(_before_block, index), with_kwargs=True))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        slices = type(self.model).get_prompt(self.model, *args, **kwargs).split(self.width, dim=-1)
        self.pending = list(slices)
        return slices[0]

    def before_decoder(self, _: nn.Module, args: Any, given: dict[str, Any]) -> Any:
        slices, self.pending = self.pending, []
        if len(slices) > 1:  # as a keyword, a checkpointed block has them again when it runs again
            given = given | {"kit_prompts": slices}
        mask = given.get("attention_mask")
        if given.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2:
            given = given | {"position_ids": positions_from_mask(mask, args, given)}
        return args, given


class _CurrentEmbedding(nn.Module):
    """peft keeps the embedding that it found, which `quantize` may replace. This finds it anew at each call."""

    def __init__(self, outer: Any) -> None:
        super().__init__()
        self.find = outer.get_input_embeddings

    @property
    def weight(self) -> Tensor:
        return self.find().weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.find()(ids)


def _before_block(index: int, _: nn.Module, args: Any, given: dict[str, Any]) -> Any:
    if "kit_prompts" not in given:
        return None
    hidden, prompt = args[0], given["kit_prompts"][index]
    return (hidden + pad(prompt.to(hidden), (0, 0, 0, hidden.shape[1] - prompt.shape[1])), *args[1:]), given


def connect_prompt(model: Any) -> None:
    if model.active_peft_config.peft_type == "PROMPT_TUNING":
        model.get_prompt = find_decoder(model)._kit_prompt = _Connection(model)
        model.word_embeddings = _CurrentEmbedding(find_outer(model))


def disconnect_prompt(model: Any) -> None:
    for hook in getattr(vars(find_decoder(model)).pop("_kit_prompt", None), "hooks", ()):
        hook.remove()
