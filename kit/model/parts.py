"""Finding the parts of a live transformers decoder, whoever loaded or wrapped it."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.errors import KitError, as_list, check_index


def find_outer(model: Any) -> Any:
    """The transformers model inside any peft wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    outer = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if outer is None:
        raise KitError(f"Expected a transformers decoder; got a {type(model).__name__}.")
    return outer


def find_decoder(model: Any) -> Any:
    """The stack of layers inside `model`, under any head."""
    return find_outer(model).base_model


def attention_layers(model: Any) -> list[Any]:
    """The causal self-attention module of each layer, in order."""
    decoder = find_decoder(model)
    found = [module for module in decoder.modules() if hasattr(module, "is_causal") and hasattr(module, "layer_idx")]
    one_each = [module.layer_idx for module in found] == list(range(getattr(decoder.config, "num_hidden_layers", -1)))
    if not (found and one_each and decoder._supports_attention_backend and all(m.is_causal for m in found)):
        raise KitError(
            f"{type(decoder).__name__} is not supported. The kit needs a decoder with one causal attention in each "
            "layer, called through transformers' attention interface."
        )
    return found


def blocks_of(model: Any) -> list[Any]:
    """The module that holds each layer's attention, in order."""
    attentions = set(attention_layers(model))
    return [module for module in find_decoder(model).modules() if attentions.intersection(module.children())]


def norms_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith(("RMSNorm", "LayerNorm"))]


def mixtures_of(model: nn.Module) -> list[Any]:
    """The modules that route tokens to experts."""
    return [module for module in model.modules() if "experts" in module._modules]


def final_norm_name(decoder: Any) -> str:
    return "final_layer_norm" if hasattr(decoder, "final_layer_norm") else "norm"


def forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move weights, and keeps the real one in `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def select_layers(model: Any, layers: int | Iterable[int] | None) -> list[int]:
    """`layers` as sorted indices. None means all, and a negative index counts from the end."""
    count = len(attention_layers(model))
    chosen = range(count) if layers is None else as_list(layers)
    if not (indices := sorted({check_index("layer", layer, count) for layer in chosen})):
        raise KitError("layers is empty, so there is nothing to act on. Pass None for all of them.")
    return indices


def input_device(model: Any) -> torch.device:
    """Where token ids should be. An offloaded embedding has no device of its own, and accelerate moves them."""
    device = find_decoder(model).get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def hidden_dtype(model: Any) -> torch.dtype:
    """The dtype of the hidden states, which no weight of a quantized model need have."""
    token = torch.zeros(1, dtype=torch.long, device=input_device(model))
    return find_decoder(model).get_input_embeddings()(token).dtype


def cache_keyword(module: Any) -> str:
    """transformers renamed it."""
    return "cache" if "cache" in inspect.signature(type(module).forward).parameters else "past_key_values"


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@contextmanager
def final_states(model: Any) -> Iterator[list[Tensor]]:
    """A list that gains the final hidden states [B, T, hidden] of each pass inside the block."""
    states: list[Tensor] = []
    decoder = find_decoder(model)
    # The replicas that nn.DataParallel makes share one table of hooks.
    with decoder.register_forward_hook(lambda module, _, out: states.append(out[0]) if module is decoder else None):
        yield states


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside the block. Each module then gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
