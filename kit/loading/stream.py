"""A model that holds one layer at a time. Each is read from the checkpoint when the forward pass reaches it."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.config.empty_model import empty_model
from kit.errors import KitError
from kit.loading.selection import EVERYTHING, Selection
from kit.loading.weights import SavedWeights, load_tensors
from kit.model.parts import head_and_embedding, layer_stack


def streamed(
    saved: SavedWeights, selection: Selection, device: torch.device, attention: str | None
) -> PreTrainedModel:
    """A model that loads its embedding and each layer for one use only. Everything else stays in memory."""
    saved.checkpoint.weight_files(
        saved.wanted_by(selection)
    )  # fetched now, so that no pass waits for a file
    model = empty_model(saved.model.config, saved.model.config.dtype, attention)
    reader = _Reader(saved, selection, device)
    head, embedding = head_and_embedding(model)
    _leave_a_placeholder(device, embedding)
    # On a CPU the head is applied in fp32 chunks, so it can stay in the checkpoint's type.
    reader.read_table("head", None if device.type == "cpu" else model.config.dtype, head)
    loaded = reader.load(range(0), {"norm", "rest"})
    loaded.set_submodule(
        selection.stack, nn.ModuleList()
    )  # its layers' buffers were never computed
    _fill(model, loaded, device)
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

    def load(self, layers: range, parts: set[str]) -> PreTrainedModel:
        part = replace(self.selection, layers=layers, parts=frozenset(parts))
        weights = self.saved.copies(self.saved.tensors(part), self.device)
        return load_tensors(self.saved, part, weights, [], dtype=self.saved.model.config.dtype)

    def before_layer(self, index: int, layer: nn.Module, _: object) -> None:
        _fill(layer, layer_stack(self.load(range(index, index + 1), set()))[index], self.device)

    def before_embedding(self, embedding: nn.Module, args: tuple[Tensor]) -> Tensor:
        self.read_table("embedding", self.saved.model.config.dtype, embedding)
        return args[0].to(self.device)

    def read_table(self, part: str, dtype: torch.dtype | None, module: nn.Module) -> None:
        """Fill the head or the embedding. Of two tied weights, a checkpoint may hold either one."""
        tied = self.saved.model.all_tied_weights_keys
        both = replace(
            self.selection, layers=range(0), parts=frozenset(EVERYTHING if tied else {part})
        )
        found = {self.saved.native_name(name): tensor for name, tensor in self.saved.tensors(both)}
        for own, place in module.state_dict().items():
            name = f"{self.selection.modules[part][0]}.{own}"
            same = (
                found[one]
                for one in (name, *found)
                if one in found and tied.get(one, one) == tied.get(name, name)
            )
            if (tensor := next(same, None)) is None or tensor.shape != place.shape:
                raise KitError(
                    f"{self.saved.checkpoint.name!r} has no {name} of shape {list(place.shape)}."
                )
            module.load_state_dict(
                {own: tensor.to(self.device, dtype, copy=True)}, strict=False, assign=True
            )


def _fill(empty: nn.Module, loaded: nn.Module, device: torch.device) -> None:
    """Give `empty` the tensors of `loaded` that it lacks. Some buffers are computed, and are in no state dict."""
    for name, tensor in itertools.chain(
        loaded.named_parameters(), loaded.named_buffers(remove_duplicate=False)
    ):
        path, _, own = name.rpartition(".")
        if getattr(owner := empty.get_submodule(path), own).is_meta:
            moved = tensor.detach().to(device)
            setattr(
                owner,
                own,
                nn.Parameter(moved, requires_grad=False)
                if isinstance(tensor, nn.Parameter)
                else moved,
            )


def _unload(module: nn.Module, *_: object) -> None:
    module.load_state_dict(
        {name: x.to("meta") for name, x in module.named_parameters()}, strict=False, assign=True
    )


def _leave_a_placeholder(device: torch.device, embedding: nn.Embedding, *_: object) -> None:
    """Some decoders move the token ids to the device of this weight, so that must be a real one."""
    one_number = torch.full((), torch.nan, dtype=embedding.weight.dtype, device=device)
    embedding.weight = nn.Parameter(one_number.expand(embedding.weight.shape), requires_grad=False)


def _refuse_to_save(*_: object, **__: object) -> None:
    raise KitError("A streamed model holds no weights to save. They are in its checkpoint.")
