"""A model that holds one block at a time: each is read from the checkpoint as the text reaches it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kit.errors import KitError
from kit.loading.selection import Selection
from kit.loading.weights import read_weights
from kit.model.parts import final_norm_name

Read = Callable[[Selection], Any]


def stream(model: Any, selection: Selection, read: Read, device: torch.device) -> None:
    """Make an empty `model` fill and empty its embedding and each block. The final norm and the head stay."""
    spec, names, dtype = selection.spec, {module: name for name, module in model.named_modules()}, model.config.dtype
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    passing = {embedding: Selection(spec, range(0), frozenset({"embedding"}))}
    passing |= {model.base_model.layers[i]: Selection(spec, range(i, i + 1), frozenset()) for i in selection.blocks}
    for module, part in passing.items():
        module.register_forward_pre_hook(partial(_fill, model, f"{names[module]}.", read, part, device))
        module.register_forward_hook(_empty, always_call=True)

    kept = Selection(spec, range(0), frozenset({"norm", "embedding" if spec.tie_embeddings else "head"}))
    # On a CPU the head is applied in fp32 chunks, so it can stay in the checkpoint's type.
    weights = read_weights(model, read(kept), device, None if device.type == "cpu" else dtype)
    if spec.tie_embeddings and f"{names[embedding]}.weight" in weights:
        weights[f"{names[head]}.weight"] = weights.pop(f"{names[embedding]}.weight")
    head.weight = nn.Parameter(head.weight.detach())  # untied, since the embedding is emptied
    norm = getattr(model.base_model, final_norm_name(model.base_model))
    _assign(norm, f"{names[norm]}.", weights, dtype)
    _assign(head, f"{names[head]}.", weights, None)
    model.requires_grad_(False)
    model.save_pretrained = _refuse_to_save


def _fill(model: Any, prefix: str, read: Read, part: Selection, device: Any, module: nn.Module, args: Any) -> Any:
    _assign(module, prefix, read_weights(model, read(part), device, model.config.dtype), None)
    return (args[0].to(device), *args[1:])


def _assign(module: nn.Module, prefix: str, weights: dict[str, Tensor], dtype: torch.dtype | None) -> None:
    own = {name.removeprefix(prefix): x.to(dtype=dtype) for name, x in weights.items() if name.startswith(prefix)}
    try:
        module.load_state_dict(own, assign=True)
    except RuntimeError as error:
        raise KitError(f"The checkpoint's tensors do not fit {prefix[:-1]}: {error}") from error


def _empty(module: nn.Module, *_: Any) -> None:
    module.to("meta")


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise KitError("A streamed model holds no weights to save. They are in its checkpoint.")
