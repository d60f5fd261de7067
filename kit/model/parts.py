"""Finding the parts of a live transformers decoder, whoever loaded or wrapped it."""

import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.errors import KitError
from kit.internals import uses_attention_interface

DECODER_NAMES = ("model", "language_model", "text_model", "decoder", "transformer")


def find_outer(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any peft wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    outer = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if outer is None:
        raise KitError(f"Expected a transformers decoder; got a {type(model).__name__}.")
    return outer


def find_decoder(model: nn.Module) -> PreTrainedModel:
    """The stack of text layers inside `model`, under any head and any multimodal wrapper."""
    return decoder_path(model)[-1]


def decoder_path(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models from the outermost to the text decoder, each inside the last."""
    path = [find_outer(model)]
    while (inner := _inner_model(path[-1])) is not None:
        path.append(inner)
    return path


def _inner_model(wrapper: PreTrainedModel) -> PreTrainedModel | None:
    for name in (wrapper.base_model_prefix, *DECODER_NAMES):
        child = wrapper._modules.get(name)
        if isinstance(child, PreTrainedModel):
            return child
    return None


def layer_stack(model: nn.Module) -> nn.ModuleList:
    """The decoder's list of layers: the one as long as its config says, or else the outermost."""
    decoder = find_decoder(model)
    stacks = _stacks_in(decoder)
    if not stacks:
        raise KitError(f"{type(decoder).__name__} has no list of layers.")
    count = getattr(decoder.config, "num_hidden_layers", None)
    return next((stack for stack in stacks if len(stack) == count), stacks[0])


def _stacks_in(decoder: nn.Module) -> list[nn.ModuleList]:
    """The lists of modules that have parts of their own, outermost first."""
    stacks = []
    waiting = deque(decoder.children())
    while waiting:
        module = waiting.popleft()
        if not isinstance(module, nn.ModuleList):
            waiting.extend(module.children())
        elif any(layer._modules for layer in module):
            stacks.append(module)
    return stacks


def attention_modules(model: nn.Module) -> dict[int, nn.Module]:
    """By layer index, the self-attention modules that use transformers' attention interface."""
    found = {}
    for index, layer in enumerate(layer_stack(model)):
        modules = list(filter(uses_attention_interface, layer.modules()))
        # A layer may also attend to an encoder or over earlier layers, neither of which is causal.
        if modules:
            found[index] = max(modules, key=lambda module: getattr(module, "is_causal", True))
    return found


def norms_of(model: nn.Module) -> list[nn.Module]:
    endings = ("RMSNorm", "LayerNorm")
    return [module for module in model.modules() if type(module).__name__.endswith(endings)]


def moe_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that route tokens to experts."""
    return [module for module in model.modules() if "experts" in module._modules]


def input_device(model: nn.Module) -> torch.device:
    """Where token ids should be. For an offloaded embedding, accelerate moves them from the CPU."""
    embedding = find_decoder(model).get_input_embeddings()
    weight = embedding.weight if hasattr(embedding, "weight") else next(embedding.parameters())
    device = weight.device
    return torch.device("cpu") if device.type == "meta" else device


def hidden_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the hidden states, which no weight of a quantized model need have."""
    token = torch.zeros(1, dtype=torch.long, device=input_device(model))
    embedding = find_decoder(model).get_input_embeddings()
    return embedding.forward(token).dtype  # no hook sees a direct call of `forward`


def check_differentiable(model: nn.Module) -> None:
    if any(weight.is_inference() for weight in model.parameters()):
        raise KitError(
            "This needs a backward pass, and the model's weights were made under "
            "torch.inference_mode(), which allows none. Build or load the model outside that "
            "block, or with kit.load."
        )


def cache_keyword(module: nn.Module) -> str:
    """The name under which `module` takes its KV cache, which transformers has renamed."""
    parameters = inspect.signature(type(module).forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


@contextmanager
def final_states(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that gains the final hidden states [B, T, hidden] of each pass inside the block."""
    states: list[Tensor] = []
    decoder = find_decoder(model)

    def keep(module: nn.Module, _: object, out: Sequence[Tensor]) -> None:
        if module is decoder:  # the replicas that nn.DataParallel makes share one table of hooks
            states.append(out[0])

    with (
        decoder.register_forward_pre_hook(on_every_token, with_kwargs=True),
        decoder.register_forward_hook(keep),
    ):
        yield states


def on_every_token(
    _: nn.Module, args: object, kwargs: dict[str, object]
) -> tuple[object, dict[str, object]]:
    """A decoder's pre-hook that drops `logits_to_keep`.

    With it, Gemma 4 would run its KV-sharing layers on the last tokens only.
    """
    return args, {name: value for name, value in kwargs.items() if name != "logits_to_keep"}


def plain_attributes(module: nn.Module) -> dict[str, object]:
    """The numbers, strings and switches that `module` was set up with."""
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and name != "training" and isinstance(value, int | float | str | None)
    }


def head_and_embedding(model: nn.Module) -> list[Any]:
    """The two modules, under any LoRA: plain, packed, or another library's. No head gives None."""
    outer = find_outer(model)
    modules = (outer.get_output_embeddings(), outer.get_input_embeddings())
    return [getattr(module, "base_layer", module) for module in modules]


def module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, one in model.named_modules() if one is module)
