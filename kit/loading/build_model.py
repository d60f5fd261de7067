"""From a request to a model: the steps that every loader shares."""

import importlib.util
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from kit.adapters.load_adapter import attach_adapter, fit_base, open_adapter
from kit.attention.interface import IMPLEMENTATION
from kit.checkpoint import Checkpoint, names_in, open_checkpoint, read_json, tensors_in
from kit.config.native import alterations
from kit.config.presets import find_preset
from kit.config.read_spec import read_spec
from kit.config.spec import ModelSpec
from kit.devices import choose_device, choose_dtype
from kit.display import progress
from kit.errors import KitError, check_choice, check_integer
from kit.loading.chatglm_tokenizer import CHATGLM3_STOPS
from kit.loading.convert_weights import PREFIX_ENCODER, Tensors, is_chatglm, native_tensors
from kit.loading.repairs import repair_generation_config, repair_spec
from kit.loading.report import LoadReport
from kit.loading.selection import PARTS, Selection, select
from kit.loading.stream import stream
from kit.loading.weights import empty_model, fill, load_native, read_weights, spread
from kit.model.lm_head import chunk_half_head
from kit.quantization.bnb import keep_nf4_layout
from kit.quantization.quantize import SCHEMES, packed_settings, quantize, record
from kit.quantization.report import scheme_in
from kit.quantization.saved_format import is_packed

# What transformers reads each kind of checkpoint with.
PACKAGES = {
    "aqlm": "aqlm",
    "awq": "gptqmodel",
    "compressed-tensors": "compressed_tensors",
    "fp4": "bitsandbytes",
    "gptq": "gptqmodel",
    "hqq": "hqq",
    "llm.int8": "bitsandbytes",
    "nf4": "bitsandbytes",
    "torchao": "torchao",
}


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
    layers: int | None = None
    stream: bool = False
    device_map: Any = None
    max_memory: Mapping[Any, Any] | None = None
    offload_folder: Any = None
    repairs: list[str] = field(default_factory=list)

    @property
    def placement(self) -> dict[str, Any]:
        """The options for accelerate, if any is given."""
        given = {"max_memory": self.max_memory and dict(self.max_memory), "offload_folder": self.offload_folder}
        return {"device_map": self.device_map or "auto", **given} if self.device_map or any(given.values()) else {}

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_source(self.source, self.revision, self.token)

    @cached_property
    def spec(self) -> ModelSpec:
        spec = read_spec(
            self.source, family=self.family, revision=self.revision, token=self.token, overrides=self.overrides
        )
        return repair_spec(_loadable(spec), self.repairs)


def open_source(source: Any, revision: str | None, token: str | bool | None) -> Checkpoint:
    checkpoint = open_checkpoint(source, revision, token)
    if find_preset(source) and not checkpoint.is_local:
        raise KitError(f"{source!r} is a preset, which has sizes and no files. Give the model's Hub id or its folder.")
    return checkpoint


def _loadable(spec: ModelSpec) -> ModelSpec:
    reasons = list(spec.unsupported)
    if spec._layout in ("qwen", "internlm2"):
        reasons.insert(0, "transformers has no class for its checkpoints, and their own code is never run")
    if reasons:
        raise KitError(f"This {spec.family} model cannot be loaded: {'; '.join(reasons)}. read_spec still works on it.")
    return spec


def open_model(request: Request, selection: Selection | None = None) -> Any:
    """The whole model, or an ordinary model of `selection`."""
    checkpoint, spec, device = request.checkpoint, request.spec, choose_device(request.device)
    packed, scheme = plan_quantization(spec, request.quantize)
    if request.layers is not None:
        selection = select(spec, range(check_integer("layers", request.layers, high=spec.num_layers)), PARTS)
    _check_combination(request, selection, packed)
    adapter = None if request.adapter is None else open_adapter(open_checkpoint(request.adapter, token=request.token))
    if encoder := {} if request.prefix is None else _read_prefix(request.prefix, spec, checkpoint.token):
        spec = replace(spec, prefix_length=len(encoder[f"{PREFIX_ENCODER}embedding.weight"]))
    config, notes = spec.to_transformers(), _notes_on(spec)
    if spec.prefix_length and request.attn_implementation not in (None, IMPLEMENTATION):
        notes.append(f"a tuned prefix runs on the kit's attention, and not on {request.attn_implementation}")
    generation = _generation_settings(checkpoint, spec, config)
    options = {
        "dtype": choose_dtype(request.dtype, spec._settings.get("dtype"), device),
        "attn_implementation": IMPLEMENTATION if spec.prefix_length else request.attn_implementation,
        "generation_config": repair_generation_config(generation, spec.vocab_size, request.repairs),
    }

    # Floats that are about to be quantized or spread out need not fit the accelerator.
    first = torch.device("cpu") if scheme or request.placement else device
    if spec._layout == "native" and not (alterations(spec) or packed or selection or request.stream):
        placement = request.placement or {"device_map": None if first.type == "cpu" else first}
        model = load_native(checkpoint, config, notes, **options, **placement)
    else:
        model = empty_model(checkpoint, spec, first, **options)
        if request.stream:
            selection = selection or select(spec, range(spec.num_layers), PARTS)
            read = partial(_read, {path: names_in(path) for path in checkpoint.weight_files(selection.wants)}, encoder)
            stream(model, selection, read, device)
        else:
            _fill(model, checkpoint, spec, selection, encoder, first, notes)
        if selection:
            selection.close_up(model)
        if request.placement:
            spread(model, **request.placement)
    if packed:
        record(model, packed_settings(packed), {})
    floats = [] if adapter is None else fit_base(model, adapter)
    if scheme:
        notes += _quantize(model, scheme, floats)
        torch.nn.Module.to(model, device)  # transformers' own `to` is wary of bitsandbytes
    keep_nf4_layout(model)
    chunk_half_head(model)
    model._kit_load_report = LoadReport(checkpoint.name, checkpoint.licence(), tuple(request.repairs), tuple(notes))
    return model if adapter is None else attach_adapter(model, adapter)


def _check_combination(request: Request, selection: Selection | None, packed: str | None) -> None:
    saved = request.spec.quantization
    if request.placement and (packed or request.quantize):
        raise KitError("device_map cannot place the kit's packed layers, or quantize.")
    if request.placement and (request.device != "auto" or request.stream):
        raise KitError("device_map stands in for device and stream.")
    if request.stream and (saved or request.quantize or request.adapter):
        raise KitError("stream takes a float checkpoint, with no quantize or adapter.")
    if saved and not packed and selection:
        raise KitError(f"A checkpoint in {saved} loads only as a whole.")


def _read(files: Mapping[Path, list[str]], encoder: Mapping[str, Tensor], selection: Selection) -> Tensors:
    paths = [path for path, names in files.items() if any(map(selection.wants, names))]
    return _native(selection.spec, paths, selection.wants, encoder)


def _native(
    spec: ModelSpec, paths: list[Path], wanted: Callable[[str], bool], encoder: Mapping[str, Tensor]
) -> Tensors:
    return native_tensors(spec, itertools.chain.from_iterable(tensors_in(path, wanted) for path in paths), encoder)


def _fill(
    model: Any,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    selection: Selection | None,
    encoder: Mapping[str, Tensor],
    device: torch.device,
    notes: list[str],
) -> None:
    wanted: Callable[[str], bool] = selection.wants if selection else bool
    tensors = _native(spec, checkpoint.weight_files(wanted), wanted, encoder)
    if selection:
        selection.hollow(model, device)
        # A tuned prefix comes for all layers at once.
        tensors = (
            item for item in tensors if ".prefix_" not in item[0] or int(item[0].split(".")[2]) in selection.blocks
        )
    weights = read_weights(model, progress(tensors, desc="reading", unit=" tensors"), device, model.config.dtype)
    fill(model, checkpoint, spec, weights, notes)


def _quantize(model: Any, scheme: str, floats: list[str]) -> list[str]:
    """Quantize all but `floats`, and return notes on any matrix that is treated specially."""
    groups = quantize(model, scheme, skip=floats).groups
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


def plan_quantization(spec: ModelSpec, wanted: str | None) -> tuple[str | None, str | None]:
    """The scheme of the checkpoint, if it goes on the kit's packed layers; and the scheme still to apply."""
    settings = spec._settings.get("quantization_config")
    packed = is_packed(settings)
    saved = scheme_in(settings) or (spec.quantization if is_chatglm(spec) else None)
    if wanted is not None and check_choice("quantize", wanted, SCHEMES) != saved and saved:
        raise KitError(f"This checkpoint is already quantized to {saved}. Load it without quantize=.")
    if settings and not packed:
        _check_readable(str(saved), settings.get("quant_method"))
    return (saved if packed or not settings else None), (None if saved else wanted)


def _check_readable(scheme: str, method: str | None) -> None:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    if scheme in PACKAGES:
        if importlib.util.find_spec(PACKAGES[scheme]) is None:
            raise KitError(f"This checkpoint is quantized with {scheme}, which needs the {PACKAGES[scheme]} package.")
    elif method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # transformers would only warn, and take it for floats
        raise KitError(f"quantization_config names the method {method!r}, which transformers cannot read.")
