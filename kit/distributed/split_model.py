"""A forward pass through a model whose layers are split over ranks.

Rank 0 has an ordinary model of the first layers, the embedding and the head. A hook before its
final norm takes the hidden states to each other rank in turn, so `generate` and the losses need to
know nothing of it. The other ranks run `serve`.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from kit.display.summaries import Summarized
from kit.distributed.messages import Header, Links
from kit.errors import KitError
from kit.loading.blocks import Blocks
from kit.loading.selection import Selection
from kit.model.parts import cache_keyword, find_decoder
from kit.model.quantized import scheme_of
from kit.patches.patch import SCALE_ROPE, active_patches, suspended
from kit.patches.scale_rope import RopePatch, active_changes, saved_rope_patch

FORWARDED_INPUTS = ("attention_mask", "position_ids")


@dataclass
class _Pass:
    """What rank 0 knows of the forward pass that is under way."""

    header: Header
    inputs: dict[str, Tensor]
    cache: Cache | None
    other_states: list[Tensor] = field(default_factory=list)  # the inputs of other ranks' layers


class Split(Summarized):
    """A model over several ranks. `model` is on rank 0, and None elsewhere.

    `ranges` has each rank's layers. Closing it, as a `with` block does, ends the other ranks.
    """

    _pass: _Pass

    def __init__(
        self, model: PreTrainedModel | None, links: Links, ranges: list[range], selection: Selection
    ) -> None:
        self.model = model
        self.ranges = ranges
        self._links = links
        self._cleanup = ExitStack()
        self._why_stopped: str | None = None
        if model is None:
            self._why_stopped = "This rank's work is done."
            return

        self._scheme = scheme_of(model)
        self._last_keys: Tensor | None = None  # those in the first layer's cache after a pass
        decoder = find_decoder(model)
        final_norm = model.get_submodule(selection.modules["norm"][0])
        decoder.register_forward_pre_hook(self._begin_pass, with_kwargs=True)
        final_norm.register_forward_pre_hook(self._visit_other_ranks)
        decoder.register_forward_hook(self._add_other_states)
        model.requires_grad_(False)
        model.save_pretrained = _refuse_to_save

    def __reduce__(self) -> NoReturn:
        raise KitError("A split model cannot be copied or pickled: rank 0 has only its own layers.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, error: str | None = None) -> None:
        if self._why_stopped is None:
            self._why_stopped = error or "It was closed."
            self._links.close(error)
        self._cleanup.close()

    def _begin_pass(
        self, decoder: PreTrainedModel, _args: tuple[Tensor, ...], given: dict[str, Any]
    ) -> None:
        """Refuse a call that the other ranks could not follow, and note what they must be told."""
        if self._why_stopped:
            raise KitError(f"This split model has stopped. {self._why_stopped}")
        model: PreTrainedModel = self.model
        local_changes = self._local_changes(model)
        if local_changes:
            raise KitError(
                f"A split model supports only scale_rope: {local_changes[0]} would change rank 0's "
                "layers alone."
            )
        if given.get("output_attentions", decoder.config.output_attentions):
            raise KitError(
                "output_attentions would give only the layers of rank 0. Use kit.load_blocks for "
                "those."
            )

        cache = given.get(cache_keyword(decoder))
        past = 0 if cache is None else int(cache.get_seq_length())
        is_another_cache = past > 0 and _first_keys(cache) is not self._last_keys
        has_dense_mask = getattr(given.get("attention_mask"), "ndim", 2) != 2
        if is_another_cache or has_dense_mask:
            raise KitError(
                "Each rank keeps one plain cache, so a split model supports no beam search, no "
                "static cache, and only one generation at a time."
            )

        header: Header = {
            "past": past,
            "cached": cache is not None,
            "rope": active_changes(model),
            "states": bool(given.get("output_hidden_states", decoder.config.output_hidden_states)),
        }
        inputs = {name: given[name] for name in FORWARDED_INPUTS if given.get(name) is not None}
        self._pass = _Pass(header, inputs, cache)

    def _local_changes(self, model: PreTrainedModel) -> list[str]:
        """What has been done to rank 0's model that does not reach the other ranks."""
        names = [patch.name for patch in active_patches(model) if not isinstance(patch, RopePatch)]
        if scheme_of(model) != self._scheme:
            names.append("quantize")
        if hasattr(model, "peft_config"):
            names.append("an adapter")
        return names

    def _visit_other_ranks(self, _norm: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        hidden = args[0]
        try:
            for rank in range(1, self._links.size):
                self._links.send(rank, self._pass.header, self._pass.inputs | {"hidden": hidden})
                _, outputs = self._links.receive(rank, self._links.timeout)
                hidden, *layer_inputs = outputs.values()
                self._pass.other_states += layer_inputs
        except BaseException as error:  # after an interrupt too, the ranks are out of step
            self.close(str(error) or "Rank 0 was interrupted. Load it again.")
            raise
        self._last_keys = _first_keys(self._pass.cache)
        return (hidden,)

    def _add_other_states(
        self, _decoder: nn.Module, _args: tuple[Tensor, ...], output: ModelOutput
    ) -> None:
        """transformers lists each layer's input, and then the final states."""
        if getattr(output, "hidden_states", None):
            *own_states, final = output.hidden_states
            output.hidden_states = (*own_states, *self._pass.other_states, final)
        self._pass.other_states.clear()

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = f"A model over {len(self.ranges)} ranks"
        if self._why_stopped:
            title += " (stopped)"
        rows = {
            f"rank {rank}": f"layers {layers.start} to {layers.stop - 1}"
            for rank, layers in enumerate(self.ranges)
        }
        return title, rows


def _first_keys(cache: Cache | None) -> Tensor | None:
    """Beam search replaces this tensor between passes, and another generation has its own."""
    return None if cache is None else cache.layers[0].keys


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise KitError("A split model cannot be saved: rank 0 has only its own layers.")


@torch.no_grad()
def serve(links: Links, blocks: Blocks, idle_timeout: float) -> None:
    """Run `blocks` on the hidden states that rank 0 sends, until it closes the split."""
    cache = None
    rope = None
    layer_inputs: list[Tensor] = []
    for layer in blocks.layers:
        layer.register_forward_hook(lambda _, args, __: layer_inputs.append(args[0]))

    while True:
        header, inputs = links.receive(0, idle_timeout)
        if "past" not in header:
            return
        if header["rope"] != rope:
            rope = header["rope"]
            change = saved_rope_patch(blocks, rope) if rope else suspended(blocks, SCALE_ROPE)
            change._apply()
        if header["past"] == 0:
            cache = blocks.new_cache() if header["cached"] else None

        outputs = [blocks(**inputs, cache=cache)]
        if header["states"]:
            outputs += layer_inputs
        links.send(0, {}, {str(index): tensor for index, tensor in enumerate(outputs)})
        layer_inputs.clear()
