"""A model that holds one layer at a time, and reads each when the forward pass reaches it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.config.empty_model import empty_model
from kit.errors import KitError
from kit.loading.from_pretrained import load_tensors
from kit.loading.selection import EVERYTHING, Selection
from kit.loading.weights import SavedWeights
from kit.model.parts import head_and_embedding, layer_stack

NO_LAYERS = range(0)


def streamed(
    saved: SavedWeights, selection: Selection, device: torch.device, attention: str | None
) -> PreTrainedModel:
    """A model that loads its embedding and each layer for one use. The rest stays in memory."""
    # The files are fetched now, so that no pass waits for one.
    saved.checkpoint.weight_files(saved.wanted_by(selection))
    reader = _Reader(saved, selection, device)
    model = empty_model(saved.model.config, reader.dtype, attention)
    head, embedding = head_and_embedding(model)
    _leave_a_placeholder(device, embedding)

    # On a CPU the head is applied in fp32 chunks, so it can stay in the checkpoint's type.
    reader.read_table("head", head, None if device.type == "cpu" else reader.dtype)
    resident = reader.load(NO_LAYERS, ["norm", "rest"])
    # Its layers have no weights, and their buffers were never computed.
    resident.set_submodule(selection.stack, nn.ModuleList())
    _fill(model, resident, device)

    embedding.register_forward_pre_hook(reader.before_embedding)
    embedding.register_forward_hook(partial(_leave_a_placeholder, device), always_call=True)
    stack = layer_stack(model)
    for index in selection.layers:
        stack[index].register_forward_pre_hook(partial(reader.before_layer, index))
        stack[index].register_forward_hook(_unload, always_call=True)
    model.all_tied_weights_keys = {}
    model.save_pretrained = _refuse_to_save
    return model.requires_grad_(False)


@dataclass(frozen=True)
class _Reader:
    saved: SavedWeights
    selection: Selection
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return self.saved.model.config.dtype

    def load(self, layers: range, parts: Iterable[str]) -> PreTrainedModel:
        """A new model, in which only these layers and parts have real weights."""
        selection = self._only(layers, parts)
        weights = self.saved.copies(self.saved.tensors(selection), self.device)
        return load_tensors(self.saved, selection, weights, [], dtype=self.dtype)

    def before_layer(self, index: int, layer: nn.Module, _args: tuple[Tensor, ...]) -> None:
        loaded = self.load(range(index, index + 1), [])
        _fill(layer, layer_stack(loaded)[index], self.device)

    def before_embedding(self, embedding: nn.Module, args: tuple[Tensor]) -> Tensor:
        self.read_table("embedding", embedding, self.dtype)
        return args[0].to(self.device)

    def read_table(self, part: str, module: nn.Module, dtype: torch.dtype | None) -> None:
        """Fill the head or the embedding. Of two tied weights, a checkpoint may hold either one."""
        is_tied = bool(self.saved.model.all_tied_weights_keys)
        tensors = self.saved.tensors(self._only(NO_LAYERS, EVERYTHING if is_tied else [part]))
        found = {self.saved.native_name(name): tensor for name, tensor in tensors}
        for attribute, empty in module.state_dict().items():
            name = f"{self.selection.modules[part][0]}.{attribute}"
            tensor = self._own_or_tied(name, found)
            if tensor is None or tensor.shape != empty.shape:
                raise KitError(
                    f"{self.saved.checkpoint.name!r} has no {name} of shape {list(empty.shape)}."
                )
            copy = tensor.to(self.device, dtype, copy=True)
            module.load_state_dict({attribute: copy}, strict=False, assign=True)

    def _own_or_tied(self, name: str, found: dict[str, Tensor]) -> Tensor | None:
        if name in found:
            return found[name]
        sources = self.saved.model.all_tied_weights_keys
        for other, tensor in found.items():
            if sources.get(other, other) == sources.get(name, name):
                return tensor
        return None

    def _only(self, layers: range, parts: Iterable[str]) -> Selection:
        return replace(self.selection, layers=layers, parts=frozenset(parts))


def _fill(empty: nn.Module, loaded: nn.Module, device: torch.device) -> None:
    """Give `empty` the tensors of `loaded` that it lacks.

    A state dict would not do, because some buffers are computed, and are in none.
    """
    buffers = loaded.named_buffers(remove_duplicate=False)
    for name, tensor in itertools.chain(loaded.named_parameters(), buffers):
        path, _, attribute = name.rpartition(".")
        owner = empty.get_submodule(path)
        if not getattr(owner, attribute).is_meta:
            continue
        moved = tensor.detach().to(device)
        if isinstance(tensor, nn.Parameter):
            moved = nn.Parameter(moved, requires_grad=False)
        setattr(owner, attribute, moved)


def _unload(module: nn.Module, *_: object) -> None:
    empty = {name: weight.to("meta") for name, weight in module.named_parameters()}
    module.load_state_dict(empty, strict=False, assign=True)


def _leave_a_placeholder(device: torch.device, embedding: nn.Embedding, *_: object) -> None:
    """Some decoders move the token ids to the device of this weight, so that must be a real one."""
    one_number = torch.full((), torch.nan, dtype=embedding.weight.dtype, device=device)
    embedding.weight = nn.Parameter(one_number.expand(embedding.weight.shape), requires_grad=False)


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise KitError("A streamed model holds no weights to save. They are in its checkpoint.")
