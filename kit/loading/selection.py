"""A part of a model: which saved tensors it needs, and the empty model cut down to it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kit.config.spec import ModelSpec
from kit.errors import KitError, as_list, check_choice
from kit.loading.convert_weights import PREFIX_ENCODER
from kit.model.parts import final_norm_name

# How every loadable family names them in its files.
PARTS = {
    "embedding": re.compile(r"\.(embed_tokens|embed_in|word_embeddings)\."),
    "norm": re.compile(r"(^model\.norm|\.final_layer_?norm)\."),
    "head": re.compile(r"^(lm_head|embed_out|transformer\.output_layer)\."),
}


@dataclass(frozen=True)
class Selection:
    spec: ModelSpec
    blocks: range
    parts: frozenset[str]
    ignore: tuple[re.Pattern[str], ...] = ()

    def wants(self, name: str) -> bool:
        """Whether the saved tensor `name` is needed."""
        if any(pattern.search(name) for pattern in self.ignore):
            return False
        if block := re.match(rf"{re.escape(self.spec.block_prefix)}\.(\d+)\.", name):
            return int(block[1]) in self.blocks
        if name.startswith(PREFIX_ENCODER):
            return bool(self.blocks)
        return any(PARTS[part].search(name) for part in self.parts)

    def hollow(self, model: Any, device: torch.device) -> None:
        """Take out of an empty `model` what is not selected. The blocks keep their names until `close_up`."""
        decoder = model.base_model
        for index in set(range(self.spec.num_layers)).difference(self.blocks):
            decoder.layers[index] = nn.Identity()
        if "norm" not in self.parts:
            setattr(decoder, final_norm_name(decoder), nn.Identity())
        if "head" not in self.parts:
            model.set_output_embeddings(None)
        if "embedding" not in self.parts:  # one row, on which a patch can rehearse
            row = torch.zeros(1, self.spec.hidden_size, dtype=model.config.dtype, device=device)
            model.set_input_embeddings(nn.Embedding.from_pretrained(row))

    def close_up(self, model: Any) -> None:
        """Make `model` an ordinary model of the selected blocks, numbered from 0."""
        decoder, config, kept = model.base_model, model.config, slice(self.blocks.start, self.blocks.stop)
        decoder.layers = nn.ModuleList(list(decoder.layers)[kept])
        for module in decoder.layers.modules():
            if getattr(module, "layer_idx", None) is not None:
                module.layer_idx -= self.blocks.start
        if vars(config).get("layer_types"):
            config.layer_types = config.layer_types[kept]
        config.num_hidden_layers = len(self.blocks)


def select(
    spec: ModelSpec, blocks: Any, parts: str | Iterable[str] = (), ignore: str | Iterable[str] = ()
) -> Selection:
    """`blocks` is a range or one index. A tied embedding and head are one tensor, so either brings the other."""
    blocks = range(blocks, blocks + 1) if type(blocks) is int else blocks
    if not (isinstance(blocks, range) and blocks.step == 1 and 0 <= blocks.start <= blocks.stop <= spec.num_layers):
        raise KitError(f"blocks must be a range within range({spec.num_layers}), with no step; got {blocks!r}.")
    chosen = {check_choice("each part", part, PARTS) for part in as_list(parts)}
    if not blocks and not chosen:
        raise KitError("There is nothing to load: name some blocks or parts.")
    if spec.tie_embeddings and chosen - {"norm"}:
        chosen |= {"embedding", "head"}
    try:
        patterns = tuple(map(re.compile, as_list(ignore)))
    except (re.error, TypeError) as error:
        raise KitError(f"ignore takes regular expressions: {error}") from error
    return Selection(spec, blocks, frozenset(chosen), patterns)
