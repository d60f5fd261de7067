"""`load_blocks`: some layers of a model, from only the shards that hold them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import pandas as pd
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from kit.config.empty_model import empty_model, run_on_meta
from kit.devices import Device, DType
from kit.display.summaries import Tabulated
from kit.errors import KitError
from kit.loading.open_model import open_model
from kit.loading.request import Request
from kit.loading.selection import Selection, check_is_a_chain, select
from kit.loading.weights import SavedWeights
from kit.model.lm_head import logits_head
from kit.model.parts import cache_keyword, find_decoder, input_device
from kit.quantization.quantize import bytes_held
from kit.writing import PathLike


class _Reached(Exception):
    """Ends a pass early, with the hidden states at that point."""


class Blocks(nn.Module):
    """Consecutive layers of a model. The patches and `quantize` accept this in place of a model.

    `embed`, `norm` and `head` are the other parts, where they were loaded. In a chain with the
    layers they give the whole model's logits, with any scaling of its embeddings or its logits.
    """

    def __init__(self, model: PreTrainedModel, selection: Selection) -> None:
        super().__init__()
        self.model = model
        self.indices = selection.layers
        self.parts = selection.parts
        self.training = False
        self._stack = selection.stack

        # The norm leaves the decoder, which then returns what its last layer gives.
        self.final_norm = nn.Identity()
        for name in selection.modules["norm"]:  # a chain has one at most
            self.final_norm = model.get_submodule(name)
            model.set_submodule(name, nn.Identity())

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_submodule(self._stack)

    def forward(
        self,
        hidden: Tensor,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
    ) -> Tensor:
        """From [B, T, hidden] to the same.

        `cache` comes from `new_cache`, and `attention_mask` covers the cached tokens too.
        """
        decoder = find_decoder(self)
        _check_hidden_states(hidden, decoder.config.hidden_size)
        if not self.indices:
            return hidden

        device = input_device(decoder)
        hidden = hidden.to(device, decoder.config.dtype)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        inputs = {name: x.to(device) for name, x in inputs.items() if x is not None}
        caching = {cache_keyword(decoder): cache, "use_cache": cache is not None}

        # Some decoders scale their input embeddings, so the first layer gets the states directly.
        def give_states(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return hidden, *args[1:]

        with self.layers[0].register_forward_pre_hook(give_states, prepend=True):
            return decoder(inputs_embeds=hidden, **inputs, **caching)[0]

    def new_cache(self) -> DynamicCache:
        if self.indices and not self._can_cache:
            raise KitError(
                f"These layers of {type(self.model).__name__} cannot keep a cache, probably "
                "because none of them has attention."
            )
        return DynamicCache(config=self.model.config)

    def embed(self, input_ids: Tensor) -> Tensor:
        """What the model's first layer would receive."""
        self._check_loaded("embedding")
        decoder = find_decoder(self)
        input_ids = input_ids.to(input_device(self.model))

        def stop(_: nn.Module, args: tuple[Tensor, ...]) -> NoReturn:
            raise _Reached(args[0])

        if not self.indices:
            return decoder(input_ids=input_ids, use_cache=False)[0]
        try:
            with self.layers[0].register_forward_pre_hook(stop, prepend=True):
                return decoder(input_ids=input_ids, use_cache=False)[0]
        except _Reached as reached:
            return reached.args[0]

    def norm(self, hidden: Tensor) -> Tensor:
        self._check_loaded("norm")
        return self.final_norm(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        self._check_loaded("head")
        return logits_head(self.model)(hidden)

    @cached_property
    def _can_cache(self) -> bool:
        try:
            return run_on_meta(empty_model(self.model.config)).caches is not None
        except KitError:
            return False

    def _check_loaded(self, part: str) -> None:
        if part not in self.parts:
            raise KitError(f"The {part} was not loaded. Pass parts=[{part!r}] to load_blocks.")

    def __repr__(self) -> str:
        held = ", ".join([repr(self.indices), *sorted(self.parts)])
        return f"Blocks({held} of {self.model.name_or_path}: {bytes_held(self) / 1e6:,.1f} MB)"


def _check_hidden_states(hidden: object, width: int) -> None:
    has_the_shape = isinstance(hidden, Tensor) and hidden.shape[2:] == (width,) and hidden.numel()
    if not has_the_shape:
        found = getattr(hidden, "shape", hidden)
        raise KitError(f"Blocks take hidden states [batch, tokens, {width}]; got {found}.")


def load_blocks(
    source: PathLike,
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

    The result takes hidden states [B, T, hidden], and gives those after the last of its layers.
    The patches and `quantize` accept it in place of a model, and count its layers from 0.

    Args:
        source: A Hub id, a folder, or the path of a config.
        blocks: The layers to load: a range with no step, or one index.
        parts: Any of "embedding", "norm" and "head", which become `.embed`, `.norm` and `.head`.
        ignore: Regular expressions for saved names to skip. Skipping a weight that the layers
            need is still an error.
        dtype: A float type, or its name. "auto" is the checkpoint's half type on a GPU, and
            otherwise float32.
        device: A torch device. "auto" is the accelerator, if there is one.
        quantize: A scheme of `kit.quantize`.
        family: The family or the preset, as for `read_spec`.
        revision: A branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated model.
        overrides: Values in place of the config's, as for `read_spec`.

    Example:
        >>> source = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> blocks = kit.load_blocks(source, range(2), parts="embedding")
        >>> hidden = blocks(blocks.embed(ids))
    """
    request = Request(
        source,
        dtype=dtype,
        device=device,
        quantize=quantize,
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
    """A row for each shard that is needed.

    It has the shard's `bytes` and, where an index says, how many `tensors` come from it.
    """

    table: pd.DataFrame
    shards: int  # in the whole checkpoint

    @property
    def bytes(self) -> int:
        return int(self.table["bytes"].sum())

    def _caption(self) -> str:
        return f"{len(self.table)} of {self.shards} shards, {self.bytes / 1e6:,.1f} MB"


def plan_blocks(
    source: PathLike,
    blocks: range | int,
    *,
    parts: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Plan:
    """List the shards that `load_blocks` would open. This fetches the config and the index, but no
    weights.

    Args:
        source: A Hub id, a folder, or the path of a config.
        blocks: The layers to load: a range with no step, or one index.
        parts: Any of "embedding", "norm" and "head".
        ignore: Regular expressions for saved names to skip.
        family: The family or the preset, as for `read_spec`.
        revision: A branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated model.
        overrides: Values in place of the config's, as for `read_spec`.

    Returns:
        A `table` with a row for each shard, and the sum of their `bytes`.

    Example:
        >>> plan = kit.plan_blocks("EleutherAI/pythia-70m", range(2))
        >>> megabytes_to_fetch = plan.bytes / 1e6
    """
    request = Request(source, family=family, revision=revision, token=token, overrides=overrides)
    selection = select(request.empty, blocks, parts, ignore)
    checkpoint = request.checkpoint
    saved = SavedWeights(checkpoint, request.opened.translation, request.empty, {})
    is_wanted = saved.wanted_by(selection)

    rows = {}
    for shard, names in checkpoint.shards.items():
        count = None if names is None else sum(map(is_wanted, names))
        if count == 0:
            continue
        size = checkpoint.size(shard)
        if size is None:
            raise checkpoint.missing(shard)
        rows[shard] = {"bytes": size, "tensors": count}
    table = pd.DataFrame.from_dict(rows, "index", columns=["bytes", "tensors"])
    return Plan(table.rename_axis("shard"), len(checkpoint.shards))
