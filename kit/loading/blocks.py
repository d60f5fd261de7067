"""`load_blocks`: some layers of a model, from only the shards that hold them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from kit.config.empty_model import empty_model, run_on_meta
from kit.devices import Device, DType
from kit.display.summaries import Tabulated
from kit.errors import KitError
from kit.loading.load import open_model
from kit.loading.request import Request
from kit.loading.selection import Selection, check_is_a_chain, select
from kit.loading.weights import SavedWeights
from kit.model.lm_head import logits_head
from kit.model.parts import cache_keyword, find_decoder, input_device
from kit.quantization.quantize import bytes_held


class _Reached(Exception):
    """Ends a pass early, with the hidden states at that point."""


class Blocks(nn.Module):
    """Consecutive layers of a model. The patches and `quantize` accept this in place of a model.

    `embed`, `norm` and `head` are the other parts, where they were loaded. Chained in that order, the parts give the
    whole model's logits, with any scaling that it applies to its embeddings or its logits.
    """

    def __init__(self, model: PreTrainedModel, selection: Selection) -> None:
        super().__init__()
        self.model, self.indices, self.parts, self.training = (
            model,
            selection.layers,
            selection.parts,
            False,
        )
        self._stack = selection.stack
        self.final_norm = next(map(model.get_submodule, selection.modules["norm"]), nn.Identity())
        for name in selection.modules["norm"]:
            model.set_submodule(name, nn.Identity())

    def forward(
        self,
        hidden: Tensor,
        *,
        attention_mask: object = None,
        position_ids: Any = None,
        cache: Any = None,
    ) -> Tensor:
        """[B, T, hidden] to the same. `cache` comes from `new_cache`, and `attention_mask` covers it too."""
        decoder, width = find_decoder(self), find_decoder(self).config.hidden_size
        if not (
            isinstance(hidden, Tensor)
            and hidden.ndim == 3
            and hidden.shape[2] == width
            and hidden.numel()
        ):
            raise KitError(
                f"Blocks take hidden states [batch, tokens, {width}]; got {getattr(hidden, 'shape', hidden)}."
            )
        if not self.indices:
            return hidden
        device, given = (
            input_device(decoder),
            {"attention_mask": attention_mask, "position_ids": position_ids},
        )
        given = {name: value.to(device) for name, value in given.items() if value is not None}
        given |= {cache_keyword(decoder): cache, "use_cache": cache is not None}
        hidden = hidden.to(device, decoder.config.dtype)
        # Some decoders scale what they are given as embeddings, so the first layer gets the hidden states directly.
        with self._first.register_forward_pre_hook(
            lambda _, args: (hidden, *args[1:]), prepend=True
        ):
            return decoder(inputs_embeds=hidden, **given)[0]

    def new_cache(self) -> DynamicCache:
        if self.indices and not self._can_cache:
            name = type(self.model).__name__
            raise KitError(
                f"These layers of {name} cannot keep a cache, probably because none of them has attention."
            )
        return DynamicCache(config=self.model.config)

    def embed(self, input_ids: Tensor) -> Tensor:
        """What the model's first layer would receive."""
        self._part("embedding", None)

        def stop(_: nn.Module, args: tuple[Tensor]) -> None:
            raise _Reached(args[0])

        try:
            with self._first.register_forward_pre_hook(stop, prepend=True):
                return find_decoder(self)(
                    input_ids=input_ids.to(input_device(self.model)), use_cache=False
                )[0]
        except _Reached as reached:
            return reached.args[0]

    def norm(self, hidden: Tensor) -> Tensor:
        return self._part("norm", self.final_norm)(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        return logits_head(self._part("head", self.model))(hidden)

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_submodule(self._stack)

    @cached_property
    def _can_cache(self) -> bool:
        with suppress(KitError):
            return run_on_meta(empty_model(self.model.config)).caches is not None
        return False

    @property
    def _first(self) -> nn.Module:
        """The first layer or, with no layers, a module that is never called."""
        return next(iter(self.layers), nn.Identity())

    def _part(self, name: str, module: Any) -> Any:
        if name not in self.parts:
            raise KitError(f"The {name} was not loaded. Pass parts=[{name!r}] to load_blocks.")
        return module

    def __repr__(self) -> str:
        held = ", ".join([repr(self.indices), *sorted(self.parts)])
        return f"Blocks({held} of {self.model.name_or_path}: {bytes_held(self) / 1e6:,.1f} MB)"


def load_blocks(
    source: Any,
    blocks: range | int,
    *,
    parts: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    dtype: DType = "auto",
    device: Device = "auto",
    quantize: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Blocks:
    """Load a range of a model's layers, and fetch and open only the shards that hold them.

    The result takes hidden states [B, T, hidden], and gives those after the layers numbered `blocks`.
    `parts` adds any of "embedding", "norm" and "head". The options from `dtype` on are those of `load`.
    `ignore` has regular expressions for saved names to skip as well. Skipping a weight that the layers need is still
    an error.
    """
    request = Request(
        source,
        dtype,
        device,
        quantize,
        family=family,
        revision=revision,
        token=token,
        overrides=overrides,
    )
    check_is_a_chain(request.empty, "load_blocks")
    selection = select(request.empty, blocks, parts, ignore)
    return Blocks(open_model(request, selection), selection)


@dataclass(frozen=True, repr=False)
class Plan(Tabulated):
    """A row for each shard that is needed: its `bytes`, and how many `tensors` come from it, where an index says."""

    table: pd.DataFrame
    shards: int  # in the whole checkpoint

    @property
    def bytes(self) -> int:
        return int(self.table["bytes"].sum())

    def _caption(self) -> str:
        return f"{len(self.table)} of {self.shards} shards, {self.bytes / 1e6:,.1f} MB"


def plan_blocks(
    source: Any,
    blocks: range | int,
    *,
    parts: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Plan:
    """List the shards that `load_blocks` would open. This fetches the config and the index, but no weights."""
    request = Request(source, family=family, revision=revision, token=token, overrides=overrides)
    selection, shards, rows = (
        select(request.empty, blocks, parts, ignore),
        request.checkpoint.shards,
        {},
    )
    wanted = SavedWeights(
        request.checkpoint, request.opened.translation, request.empty, {}
    ).wanted_by(selection)
    for shard, names in shards.items():
        if (count := None if names is None else sum(map(wanted, names))) != 0:
            if (size := request.checkpoint.size(shard)) is None:
                raise request.checkpoint.missing(shard)
            rows[shard] = {"bytes": size, "tensors": count}
    return Plan(
        pd.DataFrame.from_dict(rows, "index", columns=["bytes", "tensors"]).rename_axis("shard"),
        len(shards),
    )
