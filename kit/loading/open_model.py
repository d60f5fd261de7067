"""The steps from a request to a model: read it, repair it, quantize it, adapt it and patch it."""

import gc
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from kit.devices import choose_device, dtype_name
from kit.errors import KitError
from kit.loading.convert_adapter import with_native_names
from kit.loading.half_precision import overflows
from kit.loading.quantization_plan import QuantizationPlan, plan_quantization
from kit.loading.read_model import read_model
from kit.loading.repairs import avoid_sdpa_where_it_differs, untie_if_the_head_differs
from kit.loading.report import add_to_report, load_report
from kit.loading.request import Request, check_loadable
from kit.loading.selection import EVERYTHING, Selection, check_first_layers, select
from kit.model.changes import set_attributes
from kit.model.layer_choice import chosen_layer_count
from kit.model.lm_head import chunk_half_head
from kit.model.load_report import LoadReport
from kit.model.parts import layer_stack
from kit.model.quantized import keep_nf4_layout, packed_settings, scheme_in
from kit.model.rope import exact_rope_attributes
from kit.model.state import update_state
from kit.patches.patch import active_patches
from kit.patches.stated_length import state_own_length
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


@torch.inference_mode(False)
def open_model(request: Request, selection: Selection | None = None) -> PreTrainedModel:
    """The whole model, or an ordinary model of `selection`, with its adapter and saved patches."""
    check_loadable(request.opened)
    adapter = None
    if request.adapter_checkpoint is not None:
        adapter = open_adapter(request.adapter_checkpoint)
    patches = _patches_for(request, adapter)

    model = _assemble(request, selection, adapter)
    if selection is None and _may_choose_float32(request) and overflows(model):
        del model
        gc.collect()  # hooks and patches refer to their model, which would stay on the device
        model = _assemble_in_float32(request, adapter)

    if patches:
        restore_patches(model, patches, _loaded_layers(request, selection))
        names = ", ".join(patch.name for patch in active_patches(model))
        note = f"the saved patches are applied: {names or 'none is for these layers'}"
        add_to_report(model, notes=[note])
    update_state(model, checkpoint_has_patches=bool(request.patches))
    return model


def _patches_for(request: Request, adapter: SavedAdapter | None) -> SavedPatches:
    """Those that an adapter was trained under take the place of the checkpoint's."""
    if adapter is None or adapter.settings.get("patches") is None:
        return request.patches
    config = request.opened.config.get_text_config()
    return read_patches(adapter.settings["patches"], config, adapter.name)


def _loaded_layers(request: Request, selection: Selection | None) -> range | None:
    """None stands for all of them."""
    if request.layers is not None:
        return range(request.layers)
    return None if selection is None else selection.layers


def _may_choose_float32(request: Request) -> bool:
    """ZeRO-3's weights cannot run yet, and the layers of other packages keep to their own dtype."""
    chose_half = dtype_name(request.dtype) == "auto" and request.torch_dtype.itemsize == 2
    is_foreign = scheme_in(request.quantization_config) not in (None, "int8", "int4", *BNB_SCHEMES)
    return chose_half and not is_foreign and not is_deepspeed_zero3_enabled()


def _assemble_in_float32(request: Request, adapter: SavedAdapter | None) -> PreTrainedModel:
    """The second attempt, for a model that has overflowed in its half type."""
    half = dtype_name(request.torch_dtype)
    try:
        model = _assemble(request.in_float32(), None, adapter)
    except torch.OutOfMemoryError as error:
        raise KitError(
            f"This model's numbers are too large for {half}, and it does not fit in float32. "
            f'Pass quantize= or device_map=, or accept the rounding with dtype="{half}".'
        ) from error
    # The first attempt made the same repairs, and also has those of the tokenizer.
    update_state(model, load_report=replace(load_report(model), repairs=tuple(request.repairs)))
    note = f"the dtype is float32, because the model's numbers are too large for {half}"
    add_to_report(model, notes=[note])
    return model


def _assemble(
    request: Request, selection: Selection | None, adapter: SavedAdapter | None
) -> PreTrainedModel:
    """The model on its device, with its quantization, its report and its adapter."""
    device = choose_device(request.device)
    plan = plan_quantization(request, adapter)
    _check_placement(request, plan)
    _check_way_of_reading(request, plan, selection)
    if request.layers is not None or request.stream:
        selection = _first_layers(request)
    notes = _notes_on(request)

    # Neither placeholders nor floats that are about to be quantized need fit the accelerator.
    has_placeholders = selection is not None and selection.parts != set(EVERYTHING)
    moves_later = plan.quantizes or plan.packed is not None or has_placeholders
    is_placed_by_others = bool(request.placement) or is_deepspeed_zero3_enabled()
    first_device = torch.device("cpu") if moves_later or is_placed_by_others else device
    model = read_model(request, selection, first_device, notes, is_packed=bool(plan.packed))

    if plan.packed:
        _record_packed(model, request, plan.packed)
    elif not request.stream and (selection is None or "head" in selection.parts):
        request.repairs.extend(untie_if_the_head_differs(model))
    if request.attn_implementation is None:
        notes += avoid_sdpa_where_it_differs(model)
    set_attributes(exact_rope_attributes(model))
    state_own_length(model)

    if adapter is not None:
        adapter = with_native_names(adapter, model, request.opened.translation)
    notes += _fit_and_quantize(model, plan, adapter)
    if moves_later:
        nn.Module.to(model, device)  # transformers' own `to` is wary of bitsandbytes
    keep_nf4_layout(model)
    forget_unpacking(model)
    chunk_half_head(model)

    update_state(model, load_report=_new_report(request, notes))
    return model if adapter is None else attach_adapter(model, adapter)


def _check_placement(request: Request, plan: QuantizationPlan) -> None:
    if not request.placement:
        return
    if plan.packed or request.quantize:
        raise KitError(
            "device_map cannot place the kit's packed layers, and cannot be combined with quantize."
        )
    if request.device != "auto" or request.stream:
        raise KitError(
            "device_map chooses the devices, so it cannot be combined with device or stream."
        )
    if is_deepspeed_zero3_enabled():
        raise KitError(
            "DeepSpeed ZeRO-3 places the weights itself. Leave out device_map and max_memory."
        )


def _check_way_of_reading(
    request: Request, plan: QuantizationPlan, selection: Selection | None
) -> None:
    """Refuse to stream a checkpoint, or to read a part of it, where that cannot be done."""
    saved_scheme = scheme_in(request.quantization_config)
    is_foreign = saved_scheme is not None and not plan.packed
    is_part = selection is not None or request.layers is not None
    if request.stream and (saved_scheme or plan.packed or request.quantize or request.adapter):
        raise KitError(
            "stream needs an unquantized checkpoint, and cannot be combined with quantize or "
            "adapter."
        )
    if is_foreign and is_part:
        raise KitError(
            f"A checkpoint that is quantized with {saved_scheme} can only be loaded whole."
        )
    if request.has_own_adapter and (is_part or request.stream or is_foreign):
        raise KitError(
            f"{request.checkpoint.name!r} holds an adapter beside its weights, so it can only be "
            "loaded whole and unquantized. Move the adapter's files to a folder of their own, and "
            "pass that as adapter=."
        )


def _first_layers(request: Request) -> Selection:
    """As many layers as the request names, or else all, and every other part of the model."""
    total = len(layer_stack(request.empty))
    count = chosen_layer_count(request.layers, total)
    selection = select(request.empty, range(count), EVERYTHING)
    if count < total:
        check_first_layers(request.opened.config, selection)
    return selection


def _record_packed(model: PreTrainedModel, request: Request, scheme: str) -> None:
    """Check that no placeholder is left among the packed layers, and note their scheme."""
    for name, weight in model.named_parameters():
        is_placeholder = weight.ndim > 0 and not any(weight.stride())
        if is_placeholder:
            raise KitError(f"{request.checkpoint.name!r} lacks the packed tensors of {name}.")
    # ChatGLM's checkpoints have no quantization_config.
    record_loaded(model, request.quantization_config or packed_settings(scheme))


def _fit_and_quantize(
    model: PreTrainedModel, plan: QuantizationPlan, adapter: SavedAdapter | None
) -> list[str]:
    """Make `model` the adapter's base, if there is one, and then quantize it. Returns notes."""
    stay_floats = [] if adapter is None else fit_base(model, adapter)
    if adapter is not None and plan.as_in_training:
        quantize_base(model, adapter, stay_floats)
    elif plan.scheme:
        quantize(model, plan.scheme, skip=stay_floats)

    notes = _notes_on_special_matrices(model) if plan.quantizes else []
    if adapter is not None and adapter.quantization:
        notes.append(f"the adapter was trained on {adapter.quantization['scheme']} weights")
    return notes


def _notes_on_special_matrices(model: PreTrainedModel) -> list[str]:
    """A group's name has a remark after a comma if quantization treated its matrices specially."""
    groups = describe(model).groups
    special = [name for name in groups if "," in name and "shared" not in name]
    return [f"{name}: {groups[name]}" for name in special]


def _notes_on(request: Request) -> list[str]:
    opened = request.opened
    evidence = opened.sources["family"]
    notes = []
    if "auto_map" in opened.unused:
        notes.append("the checkpoint's own code was not run: this is transformers' class")
    if evidence == "preset":
        notes.append("there is no config.json, so a preset stands in for it")
    if "guess" in evidence:
        notes.append(
            f"the family is guessed to be {opened.family}, which affects only the chat format"
        )
    if request.adapter is None and request.has_own_adapter:
        notes.append("the adapter in the model's folder is applied")
    return notes


def _new_report(request: Request, notes: list[str]) -> LoadReport:
    checkpoint = request.checkpoint
    adapter = request.adapter_checkpoint
    return LoadReport(
        source=checkpoint.name,
        licence=checkpoint.licence(),
        repairs=tuple(request.repairs),
        notes=tuple(notes),
        revision=checkpoint.commit,
        adapter=None if adapter is None else adapter.name,
    )
