"""Putting a peft adapter on a transformers model, and taking it off again."""

import warnings
from types import MethodType
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from kit.adapters.base_weights import base_parameters, mark_changed, quantized_changes
from kit.adapters.prompt_hooks import connect_prompt, disconnect_prompt
from kit.adapters.saved_format import save_adapter
from kit.errors import KitError, KitWarning
from kit.model.changes import replace_method
from kit.model.parts import find_outer
from kit.quantization.bnb import keep_nf4_layout
from kit.quantization.dequantize import dequantize_head


def without_adapter(model: Any) -> Any:
    """The transformers model with any adapter removed, so that a cell that adds one can run again."""
    outer = find_outer(model)
    if "peft_config" in vars(outer) or "_kit_prompt" in vars(outer):
        warnings.warn("This replaces the adapter that the model had.", KitWarning, stacklevel=4)
    elif "_kit_tuned" in vars(outer):  # peft's own `merge_and_unload` took the last one off
        mark_changed(outer, [f"{name}.weight" for name in outer._kit_tuned.base_model.targeted_module_names])
    if problem := quantized_changes(remove_adapter(outer)):
        warnings.warn(problem, KitWarning, stacklevel=4)
    return outer


def with_adapter(outer: Any, config: Any) -> Any:
    """A peft model around `outer`, which can be saved, copied and pickled."""
    keep_nf4_layout(outer)
    had_hooks = bool(vars(outer).get("_require_grads_hooks"))
    tuned: Any = peft.get_peft_model(outer, config)
    if not had_hooks:  # only reentrant checkpointing needs peft's hooks, and they cannot be pickled
        outer.disable_input_require_grads()
    replace_method(tuned, "save_pretrained", _save_adapter)
    tuned.register_forward_pre_hook(_serve_fused_losses)
    if config.is_prompt_learning:
        connect_prompt(tuned)
    else:
        vars(outer)["_kit_tuned"] = tuned  # not as a submodule
        replace_method(outer, "save_pretrained", _save_without_adapter)
    return tuned


def remove_adapter(model: Any) -> Any:
    """Unlike peft's `unload`, this puts back the originals of modules that were trained whole."""
    outer = find_outer(model)
    if "peft_config" in vars(outer):
        mark_changed(outer, [name for name, weight in base_parameters(outer).items() if weight.requires_grad])
    for name, module in reversed(list(outer.named_modules())):
        if isinstance(module, AuxiliaryTrainingWrapper):
            outer.set_submodule(name, module.original_module)
        elif isinstance(module, BaseTunerLayer):
            outer.set_submodule(name, module.get_base_layer())
    vars(outer).pop("peft_config", None)
    if vars(outer).pop("_kit_tuned", None) is not None:
        del outer.save_pretrained
    disconnect_prompt(outer)
    return outer


def _save_adapter(tuned: Any, save_directory: Any, **options: Any) -> None:
    """A peft model's `save_pretrained`, so that `Trainer`'s checkpoints have the scaling and new tokens too."""
    if options.get("is_main_process", True):
        save_adapter(tuned, save_directory, **options)


def _save_without_adapter(outer: Any, *args: Any, **options: Any) -> None:
    if "peft_config" in vars(outer):
        raise KitError(
            "This model has a LoRA adapter inside it, so its weights would be saved under names that cannot be loaded. "
            "kit.save(model, folder) saves the adapter, and kit.merge_adapter(model) gives a whole model to save."
        )
    type(outer).save_pretrained(outer, *args, **options)


def _serve_fused_losses(tuned: Any, _: Any) -> None:
    """trl and Liger install a forward of their own, which reads the head's weight as a float matrix."""
    if isinstance(vars(outer := find_outer(tuned)).get("forward"), MethodType):
        dequantize_head(outer)
