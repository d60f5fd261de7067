"""Putting a peft adapter on a transformers model, and taking it off again or merging it in."""

import copy
from types import MethodType

import peft
import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.errors import KitError, warn_user
from kit.model.changes import all_or_nothing, replace_method
from kit.model.parts import find_outer
from kit.model.quantized import keep_nf4_layout, scheme_of
from kit.model.state import model_state, update_state
from kit.quantization.bnb import BNB_SCHEMES
from kit.quantization.dequantize import dequantize, dequantize_head
from kit.training.base_weights import (
    base_parameters,
    mark_changed,
    plain_name,
    quantized_changes,
    trained_names,
    untie_head,
)
from kit.training.prompt_hooks import connect_prompt, disconnect_prompt
from kit.training.save import find_adapter, save_pretrained


def without_adapter(model: nn.Module) -> PreTrainedModel:
    """The transformers model with any adapter removed, so that a cell that adds one can rerun."""
    outer = find_outer(model)
    state = model_state(outer)
    if _has_lora(outer) or state.prompt_hooks:
        if state.adapter_is_loaded:
            raise KitError(
                "This model was loaded with an adapter, which a new one would discard. Train it "
                "further, keep a LoRA with kit.merge_adapter(model), or load the model without it."
            )
        warn_user("This replaces the adapter that the model had.")
    elif state.peft_model is not None:  # peft's own `merge_and_unload` took the last one off
        merged = vars(state.peft_model.base_model)["targeted_module_names"]
        mark_changed(outer, [f"{name}.weight" for name in merged])
    remove_adapter(outer)
    problem = quantized_changes(outer)
    if problem:
        warn_user(problem)
    return outer


def with_adapter(outer: PreTrainedModel, config: peft.PeftConfig) -> PeftModel:
    """A peft model around `outer`, which can be saved, copied and pickled."""
    keep_nf4_layout(outer)
    had_hooks = bool(vars(outer).get("_require_grads_hooks"))
    tuned = _peft_model(outer, config)
    if not had_hooks:  # only reentrant checkpointing needs peft's hooks, and they cannot be pickled
        outer.disable_input_require_grads()
    replace_method(tuned, "save_pretrained", save_pretrained)
    tuned.register_forward_pre_hook(_serve_fused_losses)
    if config.is_prompt_learning:
        connect_prompt(tuned)
    else:
        update_state(outer, peft_model=tuned)
        replace_method(outer, "save_pretrained", _save_without_adapter)
    return tuned


def remove_adapter(model: nn.Module) -> PreTrainedModel:
    """Unlike peft's `unload`, this puts back the originals of modules that were trained whole."""
    outer = find_outer(model)
    if _has_lora(outer):
        mark_changed(outer, trained_names(outer))
    for name, module in reversed(list(outer.named_modules())):
        if isinstance(module, AuxiliaryTrainingWrapper):
            outer.set_submodule(name, module.original_module)
        elif isinstance(module, BaseTunerLayer):
            outer.set_submodule(name, module.get_base_layer())
    vars(outer).pop("peft_config", None)
    if model_state(outer).peft_model is not None:
        update_state(outer, peft_model=None)
        del outer.save_pretrained
    disconnect_prompt(outer)
    update_state(outer, adapter_is_loaded=False)
    return outer


def _has_lora(outer: PreTrainedModel) -> bool:
    """Whether peft has put layers inside the model, of a LoRA or its like. A prompt has none."""
    return "peft_config" in vars(outer)


def _peft_model(outer: PreTrainedModel, config: peft.PeftConfig) -> PeftModel:
    tuned = peft.get_peft_model(outer, config)
    assert isinstance(tuned, PeftModel)  # the other kind is for `mixed=True`
    return tuned


def _save_without_adapter(outer: PreTrainedModel, *args: object, **options: object) -> None:
    if _has_lora(outer):
        raise KitError(
            "This model has a LoRA adapter inside it, so its weights would be saved under names "
            "that cannot be loaded. kit.save(model, folder) saves the adapter, and "
            "kit.merge_adapter(model) gives a whole model to save."
        )
    type(outer).save_pretrained(outer, *args, **options)


def _serve_fused_losses(tuned: PeftModel, _: object) -> None:
    """trl and Liger install a forward of their own, which reads the head's weight as floats."""
    outer = find_outer(tuned)
    if isinstance(vars(outer).get("forward"), MethodType):
        dequantize_head(outer)


@torch.inference_mode(False)
def merge_adapter(model: nn.Module) -> PreTrainedModel:
    """Add a LoRA adapter into the weights, and return the transformers model.

    The peft model cannot be used afterwards. A quantized model comes back as floats, since rounding
    it again would erase a small update. A tied head is untied if it or the embedding has a LoRA.
    A failure or an interrupt leaves the adapter in place.

    Args:
        model: A peft model with a LoRA, or the transformers model inside it.

    Example:
        >>> tuned = kit.add_lora(model, targets="q_proj")
        >>> merged = kit.merge_adapter(tuned)
        >>> merged is model
        True
    """
    tuned = find_adapter(model)
    if tuned is None or tuned.active_peft_config.is_prompt_learning:
        raise KitError(
            "merge_adapter takes a model with a LoRA adapter. A tuned prompt cannot be merged."
        )
    scheme = scheme_of(tuned)
    if scheme not in (None, "int8", "int4", *BNB_SCHEMES):
        raise KitError(
            f"A {scheme} model cannot be dequantized. Load the adapter on the unquantized model."
        )
    # peft adds into the weights in place. The backup is on the CPU, so a GPU needs no room for it.
    backup = {
        weight: weight.detach().to("cpu", copy=True)
        for weight in _adapted(tuned).values()
        if weight.is_floating_point() and not weight.is_meta
    }
    try:
        return _merge(tuned)
    except BaseException:
        if _has_lora(find_outer(tuned)):  # otherwise the interrupt came after the merge was done
            for weight, old in backup.items():
                weight.data = old.to(weight.device)
        raise


@all_or_nothing
def _merge(model: PeftModel) -> PreTrainedModel:
    outer = find_outer(model)
    mark_changed(outer, [*_adapted(outer), *trained_names(outer)])
    if scheme_of(outer):
        model = _rebuilt_on_floats(model)
    vocabulary = (outer.get_input_embeddings(), outer.get_output_embeddings())
    if any(isinstance(table, BaseTunerLayer) for table in vocabulary):
        untie_head(outer)
    for layer in outer.modules():
        if isinstance(layer, BaseTunerLayer):
            # peft appends to this list, which could not be undone, so it gets a copy.
            layer.merged_adapters = list(layer.merged_adapters)
    merged = model.merge_and_unload()
    return remove_adapter(merged).requires_grad_()


def _rebuilt_on_floats(tuned: PeftModel) -> PeftModel:
    """peft picks its layers' classes by what they wrap, so new base layers need a new adapter."""
    config = copy.deepcopy(tuned.active_peft_config)
    weights = peft.get_peft_model_state_dict(
        tuned, adapter_name=tuned.active_adapter, save_embedding_layers=False
    )
    outer = remove_adapter(tuned)
    dequantize(outer)
    update_state(outer, changed_weights=frozenset(base_parameters(outer)))
    rebuilt = _peft_model(outer, config)
    peft.set_peft_model_state_dict(rebuilt, weights)
    return rebuilt


def _adapted(model: nn.Module) -> dict[str, Tensor]:
    """The base weights that merging changes."""
    owners = tuple(
        f"{plain_name(name)}."
        for name, module in find_outer(model).named_modules()
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
    )
    weights = base_parameters(model)
    return {name: weight for name, weight in weights.items() if name.startswith(owners)}
