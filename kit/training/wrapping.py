"""Putting a peft adapter on a transformers model, and taking it off again or merging it in.

A tuned prompt also needs hooks, for positions that skip padding and for its deep parts.
A deep prompt is peft's table with a slice for each layer, side by side. Slice 0 goes ahead of the text's embeddings,
and slice i is added to those positions at the input of layer i, as in Petals (Borzunov et al., 2022).
"""

import copy
from functools import partial
from types import MethodType
from typing import Any

import peft
import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kit.errors import KitError, warn_user
from kit.model.changes import Bound, all_or_nothing, replace_method
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.quantized import keep_nf4_layout, scheme_of
from kit.model.state import model_state, update_state
from kit.model.tokens import positions_from_mask
from kit.quantization.dequantize import dequantize, dequantize_head
from kit.training.base_weights import (
    base_parameters,
    mark_changed,
    plain_name,
    quantized_changes,
    untie_head,
)
from kit.training.save import find_adapter, save_pretrained

SLICES = "kit_prompts"


def without_adapter(model: nn.Module) -> Any:
    """The transformers model with any adapter removed, so that a cell that adds one can run again."""
    outer = find_outer(model)
    if "peft_config" in vars(outer) or model_state(outer).prompt_hooks:
        if model_state(outer).adapter_is_loaded:
            raise KitError(
                "This model was loaded with an adapter, which a new one would discard. Train it "
                "further, keep a LoRA with kit.merge_adapter(model), or load the model without it."
            )
        warn_user("This replaces the adapter that the model had.")
    elif (
        last := model_state(outer).peft_model
    ) is not None:  # peft's own `merge_and_unload` took the last one off
        mark_changed(
            outer, [f"{name}.weight" for name in vars(last.base_model)["targeted_module_names"]]
        )
    if problem := quantized_changes(remove_adapter(outer)):
        warn_user(problem)
    return outer


def with_adapter(outer: PreTrainedModel, config: peft.PeftConfig) -> Any:
    """A peft model around `outer`, which can be saved, copied and pickled."""
    keep_nf4_layout(outer)
    had_hooks = bool(vars(outer).get("_require_grads_hooks"))
    tuned: Any = peft.get_peft_model(outer, config)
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
    if "peft_config" in vars(outer):
        mark_changed(
            outer, [name for name, weight in base_parameters(outer).items() if weight.requires_grad]
        )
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


def _save_without_adapter(outer: PreTrainedModel, *args: object, **options: object) -> None:
    if "peft_config" in vars(outer):
        raise KitError(
            "This model has a LoRA adapter inside it, so its weights would be saved under names that cannot be loaded. "
            "kit.save(model, folder) saves the adapter, and kit.merge_adapter(model) gives a whole model to save."
        )
    type(outer).save_pretrained(outer, *args, **options)


def _serve_fused_losses(tuned: PeftModel, _: object) -> None:
    """trl and Liger install a forward of their own, which reads the head's weight as a float matrix."""
    if isinstance(vars(outer := find_outer(tuned)).get("forward"), MethodType):
        dequantize_head(outer)


@torch.inference_mode(False)
def merge_adapter(model: nn.Module) -> PreTrainedModel:
    """Add the adapter into the weights, and return the transformers model. The peft model cannot be used afterwards.

    A quantized model comes back as floats, since rounding it again would erase a small update. A tied head is untied
    if it or the embedding has a LoRA. A failure or an interrupt leaves the adapter in place.
    """
    if (tuned := find_adapter(model)) is None or tuned.active_peft_config.is_prompt_learning:
        raise KitError(
            "merge_adapter takes a model with a LoRA adapter. A tuned prompt cannot be merged."
        )
    if (scheme := scheme_of(tuned)) not in (None, "int8", "int4", "nf4", "fp4", "llm.int8"):
        raise KitError(
            f"A {scheme} model cannot be dequantized. Load the adapter on the unquantized model."
        )
    # peft adds into the weights in place. The backup is kept on the CPU, so that a GPU needs no room for it.
    outer, floats = (
        find_outer(tuned),
        [w for w in _adapted(tuned).values() if w.is_floating_point() and not w.is_meta],
    )
    backup = {weight: weight.detach().to("cpu", copy=True) for weight in floats}
    try:
        return _merge(tuned)
    except BaseException:
        for weight, old in backup.items() if "peft_config" in vars(outer) else ():
            weight.data = old.to(weight.device)
        raise


@all_or_nothing
def _merge(model: PreTrainedModel) -> PreTrainedModel:
    outer = find_outer(model)
    mark_changed(
        outer,
        [
            *_adapted(outer),
            *(n for n, weight in base_parameters(outer).items() if weight.requires_grad),
        ],
    )
    if scheme_of(
        outer
    ):  # peft picks its layers' classes by what they wrap, so the adapter is built again on floats
        config = copy.deepcopy(model.active_peft_config)
        state = peft.get_peft_model_state_dict(
            model, adapter_name=model.active_adapter, save_embedding_layers=False
        )
        dequantize(remove_adapter(model))
        update_state(outer, changed_weights=frozenset(base_parameters(outer)))
        peft.set_peft_model_state_dict(model := peft.get_peft_model(outer, config), state)
    if any(
        isinstance(one, BaseTunerLayer)
        for one in (outer.get_input_embeddings(), outer.get_output_embeddings())
    ):
        untie_head(outer)
    for layer in outer.modules():
        if isinstance(
            layer, BaseTunerLayer
        ):  # peft appends to this list, which could not be undone
            layer.merged_adapters = list(layer.merged_adapters)
    return remove_adapter(model.merge_and_unload()).requires_grad_()


def _adapted(model: nn.Module) -> dict[str, Tensor]:
    """The base weights that merging changes."""
    kinds, modules = BaseTunerLayer | AuxiliaryTrainingWrapper, find_outer(model).named_modules()
    owners = tuple(f"{plain_name(name)}." for name, module in modules if isinstance(module, kinds))
    return {
        name: weight for name, weight in base_parameters(model).items() if name.startswith(owners)
    }


def connect_prompt(tuned: Any) -> None:
    if tuned.active_peft_config.peft_type != "PROMPT_TUNING":
        return
    replace_method(tuned, "get_prompt", _first_slice)
    del (
        tuned.word_embeddings
    )  # peft keeps the embedding that it found, which `quantize` may replace
    tuned.word_embeddings = _CurrentEmbedding(_embed, tuned)
    hooks = [find_decoder(tuned).register_forward_pre_hook(_before_decoder, with_kwargs=True)]
    for index, layer in list(enumerate(layer_stack(tuned)))[1:]:
        hooks.append(
            layer.register_forward_pre_hook(partial(_before_layer, index), with_kwargs=True)
        )
    update_state(tuned, prompt_hooks=tuple(hooks))


def disconnect_prompt(model: nn.Module) -> None:
    for hook in model_state(model).prompt_hooks:
        hook.remove()
    update_state(model, prompt_hooks=(), prompt_slices=())


class _CurrentEmbedding(Bound):
    @property
    def weight(self) -> Tensor:
        return find_outer(self.module).get_input_embeddings().weight


def _embed(tuned: PeftModel, ids: Tensor) -> Tensor:
    return find_outer(tuned).get_input_embeddings()(ids)


def _first_slice(tuned: PeftModel, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for peft's `get_prompt`, which is called before exactly those passes that start with the prompt."""
    width = find_outer(tuned).get_input_embeddings().embedding_dim
    slices = type(tuned).get_prompt(tuned, *args, **kwargs).split(width, dim=-1)
    update_state(tuned, prompt_slices=slices)
    return slices[0]


def _before_decoder(decoder: nn.Module, args: Any, given: dict[str, object]) -> Any:
    slices = model_state(decoder).prompt_slices
    update_state(decoder, prompt_slices=())
    if len(slices) > 1:
        given = given | {
            SLICES: slices
        }  # as a keyword, a checkpointed layer has them again when it runs again
    mask = given.get("attention_mask")
    if given.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2:
        given = given | {"position_ids": positions_from_mask(mask, args, given)}
    return args, given


def _before_layer(index: int, _: nn.Module, args: Any, given: dict[str, Any]) -> Any:
    if SLICES not in given:
        return None
    hidden, prompt = args[0], given[SLICES][index]
    return (
        hidden + pad(prompt.to(hidden), (0, 0, 0, hidden.shape[1] - prompt.shape[1])),
        *args[1:],
    ), given
