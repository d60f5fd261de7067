"""A model that holds one layer at a time. Each is read from the checkpoint when the forward pass reaches it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kit.errors import KitError
from kit.loading.saved_weights import SavedWeights
from kit.loading.selection import Selection
from kit.loading.weights import check_fit, dtypes_in, read_weights


def stream(model: Any, selection: Selection, saved: SavedWeights, device: torch.device) -> None:
    """Make an empty `model` load its embedding and each layer for one use only. Everything else stays in memory."""
    held = saved.native_names(selection)  # which also fetches the files, so that no pass waits for one
    # Of two tied weights, a checkpoint may hold either one.
    pairs = [pair for one, other in model.all_tied_weights_keys.items() for pair in ((one, other), (other, one))]
    stand_ins = {absent: present for absent, present in pairs if absent not in held}
    empty, dtype_of = model.state_dict(), dtypes_in(model)

    def reader(blocks: range, parts: set[str], dtype_of: Callable[[str], Any] = dtype_of) -> _Reader:
        part = replace(selection, blocks=blocks, parts=frozenset(parts))
        places = {name: tensor for name, tensor in empty.items() if part.holds(name)}
        borrowed = {name: stand_ins[name] for name in places if name in stand_ins}
        sources = replace(
            part, modules={"all": [borrowed.get(name, name) for name in places]}, parts=frozenset({"all"})
        )
        return _Reader(saved, sources if borrowed else part, places, borrowed, device, dtype_of)

    model.load_state_dict(reader(range(0), {"norm", "rest"}).read(), strict=False, assign=True)
    # On a CPU the head is applied in fp32 chunks, so it can stay in the checkpoint's type.
    head = reader(range(0), {"head"}, (lambda _: None) if device.type == "cpu" else dtype_of)
    model.load_state_dict(head.read(), strict=False, assign=True)
    passing = {selection.modules["embedding"][0]: reader(range(0), {"embedding"})}
    passing |= {f"{selection.prefix}.{index}": reader(range(index, index + 1), set()) for index in selection.blocks}
    for name, one in passing.items():
        model.get_submodule(name).register_forward_pre_hook(replace(one, prefix=f"{name}."))
        model.get_submodule(name).register_forward_hook(_empty, always_call=True)
    model.get_input_embeddings().register_forward_hook(partial(_leave_a_placeholder, device), always_call=True)
    _leave_a_placeholder(device, model.get_input_embeddings())
    model.all_tied_weights_keys = {}
    model.requires_grad_(False)
    model.save_pretrained = _refuse_to_save


@dataclass(frozen=True)
class _Reader:
    """Reads the tensors for some `places`. As a hook, it fills the module whose names start with `prefix`."""

    saved: SavedWeights
    sources: Selection
    places: dict[str, Tensor]
    borrowed: dict[str, str]  # the places that take another's tensor
    device: torch.device
    dtype_of: Callable[[str], Any]
    prefix: str = ""

    def read(self) -> dict[str, Tensor]:
        weights = read_weights(self.saved.read(self.sources), self.device, self.dtype_of)
        weights |= {place: weights[source] for place, source in self.borrowed.items() if source in weights}
        weights = {name: x for name, x in weights.items() if name in self.places or name not in self.borrowed.values()}
        check_fit(self.saved, [], self.places, weights, weights)
        return weights

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        weights = {name.removeprefix(self.prefix): tensor for name, tensor in self.read().items()}
        module.load_state_dict(weights, strict=False, assign=True)
        return (*(first.to(self.device) for first in args[:1]), *args[1:])


def _empty(module: nn.Module, *_: Any) -> None:
    """Buffers stay, since some of them are computed and not saved."""
    module.load_state_dict({name: x.to("meta") for name, x in module.named_parameters()}, strict=False, assign=True)


def _leave_a_placeholder(device: torch.device, embedding: Any, *_: Any) -> None:
    """Some decoders move the token ids to the device of this weight, so that must be a real one."""
    one_number = torch.full((), torch.nan, dtype=embedding.weight.dtype, device=device)
    embedding.weight = nn.Parameter(one_number.expand(embedding.weight.shape), requires_grad=False)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise KitError("A streamed model holds no weights to save. They are in its checkpoint.")
