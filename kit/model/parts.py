"""Finding the parts of a live transformers decoder, whoever loaded or wrapped it."""

import inspect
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


def find_decoder(model: PreTrainedModel) -> Any:
    """The stack of text layers inside `model`, under any head and any multimodal wrapper."""
    return decoder_path(model)[-1]


def decoder_path(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models from the outermost to the text decoder, each a child of the one before."""
    path = [find_outer(model)]
    while True:
        children = map(path[-1]._modules.get, (path[-1].base_model_prefix, *DECODER_NAMES))
        if (
            inner := next((child for child in children if isinstance(child, PreTrainedModel)), None)
        ) is None:
            return path
        path.append(inner)


def layer_stack(model: nn.Module) -> nn.ModuleList:
    """The decoder's list of layers: the one as long as its config says, or else the outermost list."""
    decoder = find_decoder(model)
    stacks, level = [], [decoder]
    while level := [child for module in level for child in module.children()]:
        stacks += [
            one
            for one in level
            if isinstance(one, nn.ModuleList) and any(layer._modules for layer in one)
        ]
        level = [one for one in level if not isinstance(one, nn.ModuleList)]
    if not stacks:
        raise KitError(f"{type(decoder).__name__} has no list of layers.")
    count = getattr(decoder.config, "num_hidden_layers", None)
    return next((stack for stack in stacks if len(stack) == count), stacks[0])


def attention_modules(model: nn.Module) -> dict[int, nn.Module]:
    """The self-attention of each layer that has one on transformers' attention interface, by the layer's index."""
    found = {}
    for index, layer in enumerate(layer_stack(model)):
        # A layer may also attend to an encoder or over earlier layers, neither of which is causal.
        if modules := list(filter(uses_attention_interface, layer.modules())):
            found[index] = max(modules, key=lambda module: getattr(module, "is_causal", True))
    return found


def norms_of(model: nn.Module) -> list[object]:
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    ]


def moe_modules(model: nn.Module) -> list[Any]:
    """The modules that route tokens to experts."""
    return [module for module in model.modules() if "experts" in module._modules]


def input_device(model: nn.Module) -> torch.device:
    """Where token ids should be. An offloaded embedding has no device of its own, and accelerate moves them."""
    embedding = find_decoder(model).get_input_embeddings()
    device = (
        embedding.weight if hasattr(embedding, "weight") else next(embedding.parameters())
    ).device
    return torch.device("cpu") if device.type == "meta" else device


def hidden_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the hidden states, which no weight of a quantized model need have."""
    token = torch.zeros(1, dtype=torch.long, device=input_device(model))
    return (
        find_decoder(model).get_input_embeddings().forward(token).dtype
    )  # `forward`, which no hook sees


def check_differentiable(model: nn.Module) -> None:
    if any(weight.is_inference() for weight in model.parameters()):
        raise KitError(
            "This needs a backward pass, and the model's weights were made under torch.inference_mode(), "
            "which allows none. Build or load the model outside that block, or with kit.load."
        )


def cache_keyword(module: nn.Module) -> str:
    """transformers renamed it."""
    return (
        "cache"
        if "cache" in inspect.signature(type(module).forward).parameters
        else "past_key_values"
    )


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
    """A decoder's pre-hook. Told `logits_to_keep`, Gemma 4 would run its KV-sharing layers on the last tokens only."""
    return args, {name: value for name, value in kwargs.items() if name != "logits_to_keep"}


def plain_attributes(module: nn.Module) -> dict[str, object]:
    """The numbers, strings and switches that `module` was set up with."""
    settings = {
        name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"
    }
    return {
        name: value
        for name, value in settings.items()
        if isinstance(value, int | float | str | None)
    }


def head_and_embedding(model: nn.Module) -> list[Any]:
    """The two modules, under any LoRA. A model with no head has None for it."""
    outer = find_outer(model)
    return [
        getattr(one, "base_layer", one)
        for one in (outer.get_output_embeddings(), outer.get_input_embeddings())
    ]


def module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, one in model.named_modules() if one is module)
