"""From a request to a model: the steps that every loader shares."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from kit.config.native import alterations
from kit.config.reading import read_spec
from kit.config.spec import ModelSpec
from kit.errors import KitError
from kit.files import Checkpoint, open_checkpoint, read_json, tensors_in
from kit.loading.glm_tokenizers import CHATGLM3_STOPS
from kit.loading.layouts import PREFIX_ENCODER, native_tensors
from kit.loading.placement import choose_device, choose_dtype
from kit.loading.quantized import plan_quantization
from kit.loading.repairs import repair_generation_config, repair_spec
from kit.loading.report import LoadReport
from kit.loading.weights import load_converted, load_native
from kit.patches.attention import IMPLEMENTATION
from kit.quantization import schemes
from kit.training.adapters import SavedAdapter, attach_adapter, open_adapter


@dataclass(frozen=True)
class Request:
    """The arguments of a loader, and what follows from them before any weight is read."""

    source: Any
    dtype: Any = "auto"
    device: Any = "auto"
    quantize: str | None = None
    adapter: Any = None
    attn_implementation: str | None = None
    family: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    overrides: Mapping[str, Any] | None = None
    prefix: Any = None
    repairs: list[str] = field(default_factory=list)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.source, self.revision, self.token)

    @cached_property
    def spec(self) -> ModelSpec:
        spec = read_spec(
            self.source, family=self.family, revision=self.revision, token=self.token, overrides=self.overrides
        )
        return repair_spec(_loadable(spec), self.repairs)


def _loadable(spec: ModelSpec) -> ModelSpec:
    reasons = list(spec.unsupported)
    if spec._layout in ("qwen", "internlm2"):
        reasons.insert(0, "transformers has no class for its checkpoints, and their own code is never run")
    if reasons:
        raise KitError(f"This {spec.family} model cannot be loaded: {'; '.join(reasons)}. read_spec still works on it.")
    return spec


def open_model(request: Request) -> Any:
    checkpoint, spec, repairs, attention = (
        request.checkpoint,
        request.spec,
        request.repairs,
        request.attn_implementation,
    )
    device, prefix = choose_device(request.device), request.prefix
    dtype = choose_dtype(request.dtype, spec._settings.get("dtype"), device)
    adapter = None if request.adapter is None else open_adapter(open_checkpoint(request.adapter, token=request.token))
    if encoder := {} if prefix is None else _read_prefix(prefix, spec, checkpoint.token):
        spec = replace(spec, prefix_length=len(encoder[f"{PREFIX_ENCODER}embedding.weight"]))
    config, notes = spec.to_transformers(), _notes_on(spec)
    generation = repair_generation_config(_generation_settings(checkpoint, spec, config), spec.vocab_size, repairs)
    if spec.prefix_length and attention not in (None, IMPLEMENTATION):
        notes.append(f"a tuned prefix runs on the kit's attention, and not on {attention}")
    attention = IMPLEMENTATION if spec.prefix_length else attention

    options = {"dtype": dtype, "attn_implementation": attention, "generation_config": generation}
    packed, scheme = plan_quantization(spec, request.quantize)
    first_device = torch.device("cpu") if scheme else device  # the floats need not fit the accelerator
    if spec._layout == "native" and not alterations(spec) and not packed:
        model = load_native(checkpoint, config, first_device, notes, **options)
    else:
        saved = itertools.chain.from_iterable(map(tensors_in, checkpoint.weight_files()))
        model = load_converted(checkpoint, spec, native_tensors(spec, saved, encoder), first_device, notes, **options)
    if packed:
        schemes.record(model, schemes.packed_settings(packed), {})
    if scheme:
        notes += _quantize(model, scheme, adapter)
        torch.nn.Module.to(model, device)  # transformers' own `to` is wary of bitsandbytes
    model._kit_load_report = LoadReport(checkpoint.name, checkpoint.licence(), tuple(repairs), tuple(notes))
    return model if adapter is None else attach_adapter(model, adapter)


def _quantize(model: Any, scheme: str, adapter: SavedAdapter | None) -> list[str]:
    """Leave as floats what the adapter holds whole, and return notes on any matrix that is treated specially."""
    whole = [] if adapter is None else getattr(adapter.config, "modules_to_save", None) or []
    names = [name for name, _ in model.named_modules()]
    groups = schemes.quantize(model, scheme, skip=[one for one in whole if any(n.endswith(one) for n in names)]).groups
    return [f"{held}: {which}" for held, which in groups.items() if "," in held and "shared" not in held]


def _notes_on(spec: ModelSpec) -> list[str]:
    notes = {
        "the checkpoint's own code was not run: this is transformers' class": "auto_map" in spec.unused,
        "there is no config.json, so a preset stands in for it": spec.sources["family"] == "preset",
        f"taken for {spec.family} by a guess, which sets only the chat format": "guess" in spec.sources["family"],
    }
    return [note for note, applies in notes.items() if applies]


def _read_prefix(source: Any, spec: ModelSpec, token: str | bool | None) -> dict[str, Tensor]:
    if spec._model_type != "glm":
        raise KitError(f"prefix= takes ChatGLM's P-tuning checkpoints, and this is a {spec.family} model.")
    checkpoint = open_checkpoint(source, token=token)
    named = None if checkpoint.config_name.endswith(".json") else checkpoint.find(checkpoint.config_name)
    saved = itertools.chain.from_iterable(map(tensors_in, [named] if named else checkpoint.weight_files()))
    encoder = {name: tensor for name, tensor in saved if name.startswith(PREFIX_ENCODER)}
    if f"{PREFIX_ENCODER}embedding.weight" not in encoder:
        raise KitError(f"{str(source)!r} has no {PREFIX_ENCODER}embedding.weight, so it is not a tuned prefix.")
    return encoder


def _generation_settings(checkpoint: Checkpoint, spec: ModelSpec, config: Any) -> dict[str, Any]:
    """generation_config.json or, from before that file, the decoding options in config.json."""
    settings = {key: getattr(config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if path := checkpoint.find("generation_config.json"):
        settings |= read_json(path)
    elif checkpoint.find(checkpoint.config_name):
        options = vars(GenerationConfig()).keys() - {"use_cache"}
        settings = {key: value for key, value in checkpoint.config().items() if key in options} | settings
    if spec._layout.startswith("chatglm3") and settings["eos_token_id"] == CHATGLM3_STOPS[0]:
        settings["eos_token_id"] = list(CHATGLM3_STOPS)  # its own code adds the two roles that end a reply
    return settings
