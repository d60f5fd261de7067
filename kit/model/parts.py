"""Finding the parts of a live transformers decoder, whoever loaded or wrapped it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.errors import KitError

DECODER_NAMES = ("model", "language_model", "text_model", "decoder", "transformer")


def find_outer(model: Any) -> Any:
    """The transformers model inside any peft wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    outer = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if outer is None:
        raise KitError(f"Expected a transformers decoder; got a {type(model).__name__}.")
    return outer


def find_decoder(model: Any) -> Any:
    """The stack of text layers inside `model`, under any head and any multimodal wrapper."""
    return decoder_path(model)[-1]


def decoder_path(model: Any) -> list[Any]:
    """The transformers models from the outermost to the text decoder, each a child of the one before."""
    path = [find_outer(model)]
    while True:
        children = map(path[-1]._modules.get, (path[-1].base_model_prefix, *DECODER_NAMES))
        if (inner := next((child for child in children if isinstance(child, PreTrainedModel)), None)) is None:
            return path
        path.append(inner)


def norms_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith(("RMSNorm", "LayerNorm"))]


def mixtures_of(model: nn.Module) -> list[Any]:
    """The modules that route tokens to experts."""
    return [module for module in model.modules() if "experts" in module._modules]


def has_hooks(module: nn.Module) -> bool:
    """The hooks that transformers leaves behind after a pass with `output_hidden_states` do not count."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move weights, and keeps the real one in `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def input_device(model: Any) -> torch.device:
    """Where token ids should be. An offloaded embedding has no device of its own, and accelerate moves them."""
    embedding = find_decoder(model).get_input_embeddings()
    device = (embedding.weight if hasattr(embedding, "weight") else next(embedding.parameters())).device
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


class evaluating:
    """No dropout and no gradients inside the block. Each module then gets its own mode back.

    This is no generator, since one that Ctrl-C left suspended would restore stale modes whenever it is collected.
    """

    def __init__(self, model: nn.Module) -> None:
        self.training = [module for module in model.modules() if module.training]
        self.grad_enabled = torch.is_grad_enabled()

    def __enter__(self) -> None:
        self._set(training=False, grad_enabled=False)

    def __exit__(self, *exception: object) -> None:
        self._set(training=True, grad_enabled=self.grad_enabled)

    def _set(self, *, training: bool, grad_enabled: bool) -> None:
        for module in self.training:
            module.training = training
        torch.set_grad_enabled(grad_enabled)
