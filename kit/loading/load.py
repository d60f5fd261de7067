"""`load`, `load_model` and `load_tokenizer`: the steps from a request to a model, and the report of what they did."""

import gc
import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from kit.attention.interface import IMPLEMENTATION
from kit.checkpoint import open_checkpoint
from kit.config.empty_model import empty_model
from kit.config.open_config import preset_for
from kit.config.own_keys import is_altered, with_alterations
from kit.devices import Device, DType, choose_device, dtype_name
from kit.display.progress import in_notebook, progress
from kit.errors import KitError
from kit.loading.convert import with_native_names
from kit.loading.half_precision import overflows
from kit.loading.quantization_plan import plan_quantization, restores_quantization
from kit.loading.request import Request, check_loadable
from kit.loading.selection import EVERYTHING, Selection, check_first_layers, select
from kit.loading.stream import streamed
from kit.loading.tokenizer import open_tokenizer, repair_tokenizer_length
from kit.loading.tuned_prefix import PREFIX_TABLE, connect_prefix, read_prefix
from kit.loading.weights import SavedWeights, load_tensors, load_whole
from kit.model.changes import set_attributes
from kit.model.layer_choice import chosen_layer_count
from kit.model.lm_head import chunk_half_head
from kit.model.load_report import LoadReport
from kit.model.parts import find_outer, head_and_embedding, layer_stack
from kit.model.quantized import keep_nf4_layout, packed_settings, scheme_in, scheme_of
from kit.model.rope import exact_rope_attributes
from kit.model.state import model_state, update_state
from kit.model.token_text import remember_tokenizer
from kit.patches.patch import active_patches
from kit.patches.remap_positions import active_remapping
from kit.quantization.bnb import BNB_SCHEMES, forget_unpacking
from kit.quantization.quantize import describe, quantize, record_loaded
from kit.training.load_adapter import (
    SavedAdapter,
    attach_adapter,
    fit_base,
    open_adapter,
    quantize_base,
)
from kit.training.saved_patches import SavedPatches, read_patches, restore_patches
from kit.writing import PathLike


def load(
    source: PathLike,
    *,
    dtype: DType = "auto",
    device: Device = "auto",
    quantize: str | Literal[False] | None = None,
    adapter: PathLike | None = None,
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
    prefix: PathLike | None = None,
    layers: int | None = None,
    stream: bool = False,
    device_map: str | Mapping[str, object] | None = None,
    max_memory: Mapping[object, object] | None = None,
    offload_folder: PathLike | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load an ordinary transformers model, in eval mode, and its tokenizer from a Hub id or a folder.

    Common faults of checkpoints are repaired in memory: see `load_report`. A checkpoint's code is never run.
    `dtype="auto"` is the checkpoint's half type on a GPU, unless the model overflows in it, and
    otherwise float32. `family` and `overrides` are as for `read_spec`, and
    `attn_implementation`, `revision` and `token` are as in transformers.

    `quantize` names a scheme of `kit.quantize`. With `adapter`, a peft folder or Hub id, the result is a peft model.
    Its base is quantized as in training, unless `quantize` is another scheme, or False for floats.
    `prefix` is a P-tuning v2 checkpoint for a ChatGLM model: a folder, a Hub id or a weight file.
    `layers` keeps only that many of the first layers, and `stream` reads each layer when it is needed.
    `device_map`, `max_memory` and `offload_folder` go to accelerate.
    """
    request = Request(**locals())
    check_loadable(opened := request.opened)
    home = request.adapter_checkpoint
    has_own_tokenizer = (
        adapter is not None and home is not None and home.find("tokenizer_config.json")
    )
    # The tokenizer comes first, as it fails sooner.
    if home and has_own_tokenizer:
        tokenizer = open_tokenizer(home, None, request.repairs)
    else:
        tokenizer = open_tokenizer(request.checkpoint, opened, request.repairs)
    outer = find_outer(model := open_model(request))
    if has_own_tokenizer:
        update_state(model, tokenizer=tokenizer)
    for config in (outer.config.get_text_config(), outer.generation_config):
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
    notes = []
    if outer.generation_config.eos_token_id is None and tokenizer.eos_token_id is not None:
        outer.generation_config.eos_token_id = tokenizer.eos_token_id
        notes.append(
            f"the checkpoint names no end token: generation stops at the tokenizer's, {tokenizer.eos_token}"
        )
    report = load_report(model)
    text_config = outer.config.get_text_config()
    repairs = repair_tokenizer_length(tokenizer, text_config, active_remapping(model))
    update_state(
        model,
        load_report=replace(
            report, repairs=(*report.repairs, *repairs), notes=(*report.notes, *notes)
        ),
    )
    remember_tokenizer(model, tokenizer)
    announce(load_report(model))
    return model, tokenizer


def load_model(
    source: PathLike,
    *,
    dtype: DType = "auto",
    device: Device = "auto",
    quantize: str | Literal[False] | None = None,
    adapter: PathLike | None = None,
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
    prefix: PathLike | None = None,
    layers: int | None = None,
    stream: bool = False,
    device_map: str | Mapping[str, object] | None = None,
    max_memory: Mapping[object, object] | None = None,
    offload_folder: PathLike | None = None,
) -> PreTrainedModel:
    """Load only the model. It takes the same options as `load`."""
    model = open_model(Request(**locals()))
    announce(load_report(model))
    return model


def load_tokenizer(
    source: PathLike,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> PreTrainedTokenizerBase:
    """Load only the tokenizer, with the repairs that `load` makes."""
    if (named := open_checkpoint(source)).config_name in ("tokenizer.model", "tokenizer.json"):
        source = named.name
    request = Request(source, family=family, revision=revision, token=token, overrides=overrides)
    checkpoint = request.checkpoint
    if checkpoint.find(checkpoint.config_name) is None and not (
        checkpoint.is_local and preset_for(family)
    ):
        return open_tokenizer(checkpoint, None, [])
    tokenizer = open_tokenizer(checkpoint, request.opened, [])
    text_config = request.opened.config.get_text_config()
    repair_tokenizer_length(tokenizer, text_config, request.patches.remapping)
    return tokenizer


@torch.inference_mode(False)
def open_model(request: Request, selection: Selection | None = None) -> Any:
    """The whole model, or an ordinary model of `selection`, with its adapter and saved patches."""
    check_loadable(request.opened)
    home = request.adapter_checkpoint
    adapter = None if home is None else open_adapter(home)
    patches = _patches_for(request, adapter)
    model = _open_with_adapter(request, selection, adapter)
    if selection is None and _may_choose_float32(request) and overflows(model):
        del model
        gc.collect()  # hooks and patches refer to their model, which would stay on the device
        model = _open_in_float32(request, adapter)
    if patches.as_json:
        if request.layers is not None:
            selection = _first_layers(request)
        restore_patches(model, patches, selection.layers if selection else None)
        names = ", ".join(patch.name for patch in active_patches(model))
        _add_note(model, f"the saved patches are applied: {names or 'none is for these layers'}")
    update_state(model, checkpoint_has_patches=bool(request.patches.as_json))
    return model


def _patches_for(request: Request, adapter: SavedAdapter | None) -> SavedPatches:
    """Those that an adapter was trained under take the place of the checkpoint's."""
    if adapter is None or adapter.settings.get("patches") is None:
        return request.patches
    config = request.opened.config.get_text_config()
    return read_patches(adapter.settings["patches"], config, adapter.name)


def _may_choose_float32(request: Request) -> bool:
    """ZeRO-3's weights cannot run yet, and the layers of other packages keep to their own dtype."""
    settings = getattr(request.opened.config, "quantization_config", None)
    is_foreign = scheme_in(settings) not in (None, "int8", "int4", *BNB_SCHEMES)
    chose_half = dtype_name(request.dtype) == "auto" and request.torch_dtype.itemsize == 2
    return chose_half and not is_foreign and not is_deepspeed_zero3_enabled()


def _open_in_float32(request: Request, adapter: SavedAdapter | None) -> nn.Module:
    half = dtype_name(request.torch_dtype)
    in_float32 = replace(request, dtype="float32", repairs=[])
    vars(in_float32)["checkpoint"] = request.checkpoint  # which stays at its commit
    try:
        model = _open_with_adapter(in_float32, None, adapter)
    except torch.OutOfMemoryError as error:
        raise KitError(
            f"This model's numbers are too large for {half}, and it does not fit in float32. "
            f'Pass quantize= or device_map=, or accept the rounding with dtype="{half}".'
        ) from error
    update_state(model, load_report=replace(load_report(model), repairs=tuple(request.repairs)))
    _add_note(model, f"the dtype is float32, because the model's numbers are too large for {half}")
    return model


def _add_note(model: nn.Module, note: str) -> None:
    report = load_report(model)
    update_state(model, load_report=replace(report, notes=(*report.notes, note)))


def _open_with_adapter(
    request: Request, selection: Selection | None, adapter: SavedAdapter | None
) -> Any:
    opened = request.opened
    checkpoint, device = request.checkpoint, choose_device(request.device)
    packed, scheme = plan_quantization(opened, request.quantize)
    _check_combination(request, packed, is_part=selection is not None or request.layers is not None)
    restores = adapter is not None and restores_quantization(request, adapter)
    if request.layers is not None or request.stream:
        selection = _first_layers(request)
    prefix = {} if request.prefix is None else _read_prefix(request)
    config = (
        with_alterations(opened.config, prefix_length=len(prefix[PREFIX_TABLE]))
        if prefix
        else opened.config
    )
    generation, notes = request.generation_config(), _notes_on(request)

    # Neither placeholders nor floats that are about to be quantized need fit the accelerator. ZeRO-3 places its own.
    has_placeholders = selection is not None and selection.parts != set(EVERYTHING)
    moved_later = scheme or restores or packed or has_placeholders
    first = (
        torch.device("cpu")
        if moved_later or request.placement or is_deepspeed_zero3_enabled()
        else device
    )
    has_prefix, attention = (
        is_altered(config) and vars(config).get("prefix_length"),
        request.attn_implementation,
    )
    if has_prefix and attention not in (None, IMPLEMENTATION):
        notes.append(f"a tuned prefix runs on the kit's attention, and not on {attention}")
    options = {
        "dtype": request.torch_dtype,
        "attn_implementation": IMPLEMENTATION if has_prefix else attention,
    }
    options |= request.placement or ({} if first.type == "cpu" else {"device_map": first})
    # transformers would apply an adapter that lies beside the weights by itself, and without its RoPE scaling.
    if (
        opened.translation.layout != "native"
        or is_altered(config)
        or packed
        or selection
        or request.has_own_adapter
    ):
        saved = SavedWeights(
            checkpoint, opened.translation, empty_model(config, request.torch_dtype), prefix
        )
        if selection and request.stream:
            model = streamed(saved, selection, device, options["attn_implementation"])
        else:
            weights = saved.copies(
                progress(saved.tensors(selection), desc="reading", unit=" tensors"), first
            )
            model = load_tensors(saved, selection, weights, notes, **options)
        if selection:
            selection.cut(model)
        if has_prefix:
            connect_prefix(model)
        model.eval().generation_config = generation
    else:
        model = load_whole(checkpoint, config, notes, generation_config=generation, **options)
    if packed:
        if unfilled := [
            name
            for name, weight in model.named_parameters()
            if weight.ndim and not any(weight.stride())
        ]:
            raise KitError(f"{checkpoint.name!r} lacks the packed tensors of {unfilled[0]}.")
        settings = getattr(config, "quantization_config", None)  # ChatGLM's checkpoints have none
        record_loaded(model, settings or packed_settings(packed))
    elif not request.stream and (selection is None or "head" in selection.parts):
        _untie_if_the_head_differs(model, request)
    if request.attn_implementation is None:
        notes += _avoid_sdpa_where_it_differs(model)
    set_attributes(exact_rope_attributes(model))
    adapter = adapter and with_native_names(adapter, model, opened.translation)
    floats = [] if adapter is None else fit_base(model, adapter)
    if adapter is not None and restores:
        quantize_base(model, adapter, floats)
    elif scheme:
        quantize(model, scheme, skip=floats)
    if scheme or restores:
        notes += _specially_held(model)
    if adapter is not None and adapter.quantization:
        notes.append(f"the adapter was trained on {adapter.quantization['scheme']} weights")
    if moved_later:
        nn.Module.to(model, device)  # transformers' own `to` is wary of bitsandbytes
    keep_nf4_layout(model)
    forget_unpacking(model)
    chunk_half_head(model)
    report = LoadReport(checkpoint.name, checkpoint.licence(), tuple(request.repairs), tuple(notes))
    adapter_name = request.adapter_checkpoint.name if request.adapter_checkpoint else None
    update_state(
        model, load_report=replace(report, revision=checkpoint.commit, adapter=adapter_name)
    )
    return model if adapter is None else attach_adapter(model, adapter)


def _check_combination(request: Request, packed: str | None, *, is_part: bool) -> None:
    saved = scheme_in(getattr(request.opened.config, "quantization_config", None))
    if request.placement and (packed or request.quantize):
        raise KitError(
            "device_map cannot place the kit's packed layers, and cannot be combined with quantize."
        )
    if request.placement and (request.device != "auto" or request.stream):
        raise KitError(
            "device_map chooses the devices, so it cannot be combined with device or stream."
        )
    if request.placement and is_deepspeed_zero3_enabled():
        raise KitError(
            "DeepSpeed ZeRO-3 places the weights itself. Leave out device_map and max_memory."
        )
    if request.stream and (saved or packed or request.quantize or request.adapter):
        raise KitError(
            "stream needs an unquantized checkpoint, and cannot be combined with quantize or adapter."
        )
    if saved and not packed and is_part:
        raise KitError(f"A checkpoint that is quantized with {saved} can only be loaded whole.")
    if request.has_own_adapter and (is_part or request.stream or (saved and not packed)):
        raise KitError(
            f"{request.checkpoint.name!r} holds an adapter beside its weights, so it can only be loaded whole and "
            "unquantized. Move the adapter's files to a folder of their own, and pass that as adapter=."
        )


def _first_layers(request: Request) -> Selection:
    count = len(layer_stack(request.empty))
    layers = chosen_layer_count(request.layers, count)
    selection = select(request.empty, range(layers), EVERYTHING)
    if layers < count:
        check_first_layers(request.opened.config, selection)
    return selection


def _avoid_sdpa_where_it_differs(model: PreTrainedModel) -> list[str]:
    """transformers' eager attention is the reference. SDPA has no soft cap, and gives padding other values."""
    config = model.config.get_text_config()
    reasons = {
        "has no soft cap": getattr(config, "attn_logit_softcapping", None),
        "gives other results where padding reaches recurrent layers": "recurrent"
        in getattr(config, "block_types", ()),
    }
    if config._attn_implementation != "sdpa" or not any(reasons.values()):
        return []
    model.set_attn_implementation("eager")
    return [
        f"attention is eager, because SDPA {reason}"
        for reason, applies in reasons.items()
        if applies
    ]


def _untie_if_the_head_differs(model: PreTrainedModel, request: Request) -> None:
    """transformers keeps both weights then, but leaves a config that would tie them at the next chance."""
    head, embedding = (getattr(one, "weight", None) for one in head_and_embedding(model))
    if head is None or embedding is None or head is embedding or head.is_meta or embedding.is_meta:
        return
    if not model.all_tied_weights_keys and model.get_expanded_tied_weights_keys(all_submodels=True):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
        request.repairs.append(
            "tie_word_embeddings was on, but the saved head differs from the embedding: switched off"
        )


def _specially_held(model: nn.Module) -> list[str]:
    """Notes on any matrix that quantization treated specially."""
    groups = describe(model).groups
    return [
        f"{held}: {which}" for held, which in groups.items() if "," in held and "shared" not in held
    ]


def _notes_on(request: Request) -> list[str]:
    opened = request.opened
    evidence = opened.sources["family"]
    notes = {
        "the checkpoint's own code was not run: this is transformers' class": "auto_map"
        in opened.unused,
        "there is no config.json, so a preset stands in for it": evidence == "preset",
        f"the family is guessed to be {opened.family}, which affects only the chat format": "guess"
        in evidence,
        "the adapter in the model's folder is applied": request.adapter is None
        and request.has_own_adapter,
    }
    return [note for note, applies in notes.items() if applies]


def _read_prefix(request: Request) -> dict[str, Tensor]:
    if request.opened.config.model_type not in ("glm", "kit_glm"):
        raise KitError(
            f"prefix= takes ChatGLM's P-tuning checkpoints, and this is a {request.opened.family} model."
        )
    return read_prefix(request.prefix, request.token)


def load_report(model: nn.Module) -> LoadReport:
    """Show what `load` repaired in `model`, its licence, and the dtype, device and attention that it now uses."""
    if (report := model_state(model).load_report) is None:
        raise KitError(
            f"This {type(model).__name__} has no report, because kit.load did not load it."
        )
    dtype, attention = (
        dtype_name(find_outer(model).dtype),
        find_outer(model).config._attn_implementation,
    )
    return replace(
        report,
        dtype=dtype,
        device=_places(model),
        attention=attention,
        quantization=scheme_of(model),
    )


def _places(model: nn.Module) -> str:
    places = {str(weight.device) for weight in model.parameters()}
    return ", ".join(sorted(places - {"meta"}) + ["read as needed"] * ("meta" in places))


def announce(report: LoadReport) -> None:
    """A notebook shows the report. A script hears of repairs and notes through logging."""
    if in_notebook():
        sys.modules["IPython"].display.display(report)
    else:
        for line in (*report.repairs, *report.notes):
            logging.getLogger("kit").warning("%s: %s", report.source, line)
