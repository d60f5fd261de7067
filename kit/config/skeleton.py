"""The model that a config builds, with its weights on the meta device. It takes no memory, and shows every shape."""

import copy
import importlib
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, PreTrainedModel

from kit.config.altered import alter_layers, is_altered
from kit.errors import KitError

# Building a model changes process-wide state while it runs, torch's default dtype among it.
BUILDING = threading.RLock()


@dataclass(frozen=True)
class Skeleton:
    """A model, with the names of the text `decoder` inside it and of that decoder's list of `blocks`."""

    model: Any
    decoder_name: str
    prefix: str

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.decoder_name)

    @property
    def blocks(self) -> Any:
        return self.model.get_submodule(self.prefix)

    def block_index(self, name: str) -> int | None:
        """The block that a tensor's name lies in, if any."""
        index = name.removeprefix(f"{self.prefix}.").partition(".")[0]
        return int(index) if name.startswith(f"{self.prefix}.") and index.isdigit() else None


def modeling_module(config_class: type) -> ModuleType | None:
    try:
        return importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return None


def model_class_for(config: Any) -> tuple[Any, Any]:
    """The class that transformers' auto classes would choose, and the part of `config` that it takes."""
    config_class: Any = type(config).__base__ if is_altered(config) else type(config)
    if config.is_encoder_decoder:
        raise KitError(f"{config.model_type} is an encoder-decoder model, and the kit works on decoders.")
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING):
        if config_class in mapping:
            model_class, text = mapping[config_class], config.get_text_config()
            if text is config or model_class.config_class is not type(text):
                return model_class, config
            text = copy.deepcopy(text)
            text.name_or_path, text.dtype = config.name_or_path, text.dtype or config.dtype
            if getattr(config, "quantization_config", None):
                text.quantization_config = config.quantization_config
            return model_class, text
    # The text half of some multimodal models saves under a type that the auto classes do not list.
    for name, member in vars(modeling_module(config_class) or object).items():
        if name.endswith("ForCausalLM") and member.config_class is config_class:
            return member, config
    raise KitError(f"transformers has no class that generates text from a {config.model_type} config.")


def empty_model(config: Any, dtype: torch.dtype, attn_implementation: str | None) -> Any:
    """A model for a copy of `config`, in eval mode, with every tensor on the meta device."""
    model_class, config = model_class_for(copy.deepcopy(config))
    config._attn_implementation = attn_implementation
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    text = config.get_text_config()
    if (getattr(text, "pad_token_id", None) or 0) >= getattr(text, "vocab_size", torch.inf):
        text.pad_token_id = None  # nn.Embedding would refuse it
    with BUILDING, _default_dtype(dtype), torch.device("meta"):
        try:
            model = model_class(config)
        except Exception as error:  # a model's own checks raise many classes
            raise KitError(f"transformers cannot build {model_class.__name__} from this config: {error}") from error
        alter_layers(model)
    # torch.normal, for one, takes no notice of the default device.
    made = {name: weight.to("meta") for name, weight in model.named_parameters() if not weight.is_meta}
    model.load_state_dict(made, strict=False, assign=True)
    return model.eval()


def skeleton_of(model: Any) -> Skeleton:
    """Find the blocks of `model`: the largest list of modules in its text model."""
    text = type(model.config.get_text_config())
    owners = {name: one for name, one in model.named_modules() if isinstance(one, PreTrainedModel)}
    lists = {}
    for name, module in model.named_modules():
        owner = max((one for one in owners if not one or name.startswith(f"{one}.")), key=len)
        if isinstance(module, nn.ModuleList) and type(owners[owner].config) is text:
            depth = getattr(owners[owner].config, "num_hidden_layers", None)
            lists[name] = (len(module) == depth, sum(weight.numel() for weight in module.parameters()), owner)
    if not lists:
        raise KitError(f"The kit finds no list of layers in {type(model).__name__}.")
    prefix = max(lists, key=lists.__getitem__)
    return Skeleton(model, lists[prefix][2], prefix)


def signature(block: nn.Module) -> str:
    """What a block is made of: its weights' shapes, and its modules' settings apart from its own number."""
    settings = [
        (name, type(module).__name__, key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, bool | int | float | str | None) and not re.match(r"_|training|layer_idx", key)
    ]
    return repr((settings, [(name, weight.shape) for name, weight in block.named_parameters()]))


@contextmanager
def quietly() -> Iterator[None]:
    """transformers' advice on speed does not apply to a model that only shows its shapes."""
    with BUILDING:
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            yield
        finally:
            transformers.logging.set_verbosity(verbosity)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
