"""From a request to a model: the steps that every loader shares."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from kit.adapters.load_adapter import attach_adapter, fit_base, open_adapter
from kit.attention.interface import IMPLEMENTATION
from kit.config.altered import is_altered, with_alterations
from kit.config.open_config import OpenedConfig
from kit.config.skeleton import empty_model, skeleton_of
from kit.devices import choose_device
from kit.display import progress
from kit.errors import KitError, check_choice, check_integer
from kit.loading.convert_adapter import with_native_names
from kit.loading.report import LoadReport
from kit.loading.request import Request, check_loadable
from kit.loading.saved_weights import SavedWeights
from kit.loading.selection import EVERYTHING, Selection, check_first_layers, select
from kit.loading.stream import stream
from kit.loading.tuned_prefix import PREFIX_TABLE, connect_prefix, read_prefix
from kit.loading.weights import dtypes_in, fill, load_native, prepare_to_fill, read_weights, spread
from kit.model.lm_head import chunk_half_head
from kit.model.rotary import keep_rotary_exact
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


def open_model(request: Request, selection: Selection | None = None) -> Any:
    """The whole model, or an ordinary model of `selection`."""
    check_loadable(opened := request.opened)
    checkpoint, device = request.checkpoint, choose_device(request.device)
    packed, scheme = plan_quantization(opened, request.quantize)
    _check_combination(request, packed, is_part=selection is not None or request.layers is not None)
    if request.layers is not None or request.stream:
        selection = _first_layers(request)
    adapter = None if request.adapter_checkpoint is None else open_adapter(request.adapter_checkpoint)
    prefix = {} if request.prefix is None else _read_prefix(request)
    config = with_alterations(opened.config, prefix_length=len(prefix[PREFIX_TABLE])) if prefix else opened.config
    generation, notes = request.generation_config(), _notes_on(request)

    # Floats that are about to be quantized or spread out need not fit the accelerator, and ZeRO-3 places its own.
    first = torch.device("cpu") if scheme or request.placement or is_deepspeed_zero3_enabled() else device
    # transformers would apply an adapter that lies beside the weights by itself, and without its RoPE scaling.
    if opened.translation.layout != "native" or is_altered(config) or packed or selection or request.has_own_adapter:
        model = _assemble(request, config, selection, prefix, first, notes)
        model.generation_config = generation
    else:
        options = {"dtype": request.torch_dtype, "attn_implementation": request.attn_implementation}
        options |= request.placement or ({} if first.type == "cpu" else {"device_map": first})
        model = load_native(checkpoint, config, notes, generation_config=generation, **options)
    if packed:
        record(model, packed_settings(packed), {})
    elif not request.stream and (selection is None or "head" in selection.parts):
        _untie_if_the_head_differs(model, request)
    if request.attn_implementation is None:
        notes += _avoid_sdpa_where_it_differs(model)
    keep_rotary_exact(model)
    adapter = adapter and with_native_names(adapter, model, opened.translation)
    floats = [] if adapter is None else fit_base(model, adapter)
    if scheme:
        notes += _quantize(model, scheme, floats)
        torch.nn.Module.to(model, device)  # transformers' own `to` is wary of bitsandbytes
    keep_nf4_layout(model)
    chunk_half_head(model)
    model._kit_load_report = LoadReport(checkpoint.name, checkpoint.licence(), tuple(request.repairs), tuple(notes))
    return model if adapter is None else attach_adapter(model, adapter)


def _check_combination(request: Request, packed: str | None, *, is_part: bool) -> None:
    saved = scheme_in(getattr(request.opened.config, "quantization_config", None))
    if request.placement and (packed or request.quantize):
        raise KitError("device_map cannot place the kit's packed layers, and cannot be combined with quantize.")
    if request.placement and (request.device != "auto" or request.stream):
        raise KitError("device_map chooses the devices, so it cannot be combined with device or stream.")
    if request.placement and is_deepspeed_zero3_enabled():
        raise KitError("DeepSpeed ZeRO-3 places the weights itself. Leave out device_map and max_memory.")
    if request.stream and (saved or packed or request.quantize or request.adapter):
        raise KitError("stream needs an unquantized checkpoint, and cannot be combined with quantize or adapter.")
    if saved and not packed and is_part:
        raise KitError(f"A checkpoint that is quantized with {saved} can only be loaded whole.")
    if request.has_own_adapter and (is_part or request.stream or (saved and not packed)):
        raise KitError(
            f"{request.checkpoint.name!r} holds an adapter beside its weights, so it can only be loaded whole and "
            "unquantized. Move the adapter's files to a folder of their own, and pass that as adapter=."
        )


def _first_layers(request: Request) -> Selection:
    count = len(request.skeleton.blocks)
    layers = count if request.layers is None else check_integer("layers", request.layers, high=count)
    selection = select(request.skeleton, range(layers), EVERYTHING)
    if layers < count:
        check_first_layers(request.opened.config, selection)
    return selection


def _assemble(
    request: Request,
    config: Any,
    selection: Selection | None,
    prefix: Mapping[str, Tensor],
    device: torch.device,
    notes: list[str],
) -> Any:
    """Build the model empty and fill it, for all that `from_pretrained` cannot do."""
    attention, has_prefix = request.attn_implementation, getattr(config, "prefix_length", 0) and is_altered(config)
    if has_prefix and attention not in (None, IMPLEMENTATION):
        notes.append(f"a tuned prefix runs on the kit's attention, and not on {attention}")
    model = empty_model(config, request.torch_dtype, IMPLEMENTATION if has_prefix else attention)
    whole = skeleton_of(empty_model(config, request.torch_dtype, "eager")) if prefix else request.skeleton
    saved = SavedWeights(request.checkpoint, request.opened.translation, whole, prefix)
    prepare_to_fill(model, device)
    if has_prefix:
        connect_prefix(model)
    if selection:
        selection.hollow(model, device)
    if selection and request.stream:
        stream(model, selection, saved, device)
    else:
        tensors = progress(saved.read(selection), desc="reading", unit=" tensors")
        fill(model, saved, read_weights(tensors, device, dtypes_in(model)), notes)
    if selection:
        selection.close_up(model)
    if request.placement:
        spread(model, **request.placement)
    return model.eval()


def _avoid_sdpa_where_it_differs(model: Any) -> list[str]:
    """transformers' eager attention is the reference. SDPA has no soft cap, and gives padding other values."""
    config = model.config.get_text_config()
    reasons = {
        "has no soft cap": getattr(config, "attn_logit_softcapping", None),
        "gives other results where padding reaches recurrent layers": "recurrent" in getattr(config, "block_types", ()),
    }
    if config._attn_implementation != "sdpa" or not any(reasons.values()):
        return []
    model.set_attn_implementation("eager")
    return [f"attention is eager, because SDPA {reason}" for reason, applies in reasons.items() if applies]


def _untie_if_the_head_differs(model: Any, request: Request) -> None:
    """transformers keeps both weights then, but leaves a config that would tie them at the next chance."""
    head, embedding = (
        getattr(one, "weight", None) for one in (model.get_output_embeddings(), model.get_input_embeddings())
    )
    if head is None or embedding is None or head is embedding or head.is_meta or embedding.is_meta:
        return
    if not model.all_tied_weights_keys and model.get_expanded_tied_weights_keys(all_submodels=True):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        request.repairs.append(
            "tie_word_embeddings was on, but the saved head differs from the embedding: switched off"
        )


def _quantize(model: Any, scheme: str, floats: list[str]) -> list[str]:
    """Quantize all but `floats`, and return notes on any matrix that is treated specially."""
    groups = quantize(model, scheme, skip=floats).groups
    return [f"{held}: {which}" for held, which in groups.items() if "," in held and "shared" not in held]


def _notes_on(request: Request) -> list[str]:
    opened = request.opened
    evidence = opened.sources["family"]
    notes = {
        "the checkpoint's own code was not run: this is transformers' class": "auto_map" in opened.unused,
        "there is no config.json, so a preset stands in for it": evidence == "preset",
        f"the family is guessed to be {opened.family}, which affects only the chat format": "guess" in evidence,
        "the adapter in the model's folder is applied": request.adapter is None and request.has_own_adapter,
    }
    return [note for note, applies in notes.items() if applies]


def _read_prefix(request: Request) -> dict[str, Tensor]:
    if request.opened.config.model_type not in ("glm", "kit_glm"):
        raise KitError(f"prefix= takes ChatGLM's P-tuning checkpoints, and this is a {request.opened.family} model.")
    return read_prefix(request.prefix, request.token)


def plan_quantization(opened: OpenedConfig, wanted: str | None) -> tuple[str | None, str | None]:
    """The scheme of the checkpoint, if it goes on the kit's packed layers; and the scheme still to apply."""
    settings = getattr(opened.config, "quantization_config", None)
    packed = is_packed(settings)
    saved = scheme_in(settings) or opened.translation.quantization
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
