"""`merge_adapter`: add a LoRA adapter into the weights under it."""

import copy
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

from kit.adapters.base_weights import base_parameters, mark_changed, plain_name, untie_head
from kit.adapters.saved_format import find_adapter
from kit.adapters.wrapping import remove_adapter
from kit.errors import KitError
from kit.model.changes import all_or_nothing
from kit.model.parts import find_outer
from kit.quantization.dequantize import dequantize
from kit.quantization.report import scheme_of


def merge_adapter(model: Any) -> Any:
    """Add the adapter into the weights, and return the transformers model. The peft model cannot be used afterwards.

    A quantized model comes back as floats, since rounding it again would erase a small update. A tied head is untied
    if it or the embedding has a LoRA. A failure or an interrupt leaves the adapter in place.
    """
    if (tuned := find_adapter(model)) is None or tuned.active_peft_config.is_prompt_learning:
        raise KitError("merge_adapter takes a model with a LoRA adapter. A tuned prompt cannot be merged.")
    if (scheme := scheme_of(tuned)) not in (None, "int8", "int4", "nf4", "fp4", "llm.int8"):
        raise KitError(f"A {scheme} model cannot be dequantized. Load the adapter on the unquantized model.")
    # peft adds into the weights in place. The backup is kept on the CPU, so that a GPU needs no room for it.
    outer, floats = find_outer(tuned), [w for w in _adapted(tuned).values() if w.is_floating_point() and not w.is_meta]
    backup = {weight: weight.detach().to("cpu", copy=True) for weight in floats}
    try:
        return _merge(tuned)
    except BaseException:
        for weight, old in backup.items() if "peft_config" in vars(outer) else ():
            weight.data = old.to(weight.device)
        raise


@all_or_nothing
def _merge(model: Any) -> Any:
    outer = find_outer(model)
    mark_changed(
        outer, [*_adapted(outer), *(n for n, weight in base_parameters(outer).items() if weight.requires_grad)]
    )
    if scheme_of(outer):  # peft picks its layers' classes by what they wrap, so the adapter is built again on floats
        config = copy.deepcopy(model.active_peft_config)
        state = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        dequantize(remove_adapter(model))
        outer._kit_changed = frozenset(base_parameters(outer))
        peft.set_peft_model_state_dict(model := peft.get_peft_model(outer, config), state)
    if any(isinstance(one, BaseTunerLayer) for one in (outer.get_input_embeddings(), outer.get_output_embeddings())):
        untie_head(outer)
    for layer in outer.modules():
        if isinstance(layer, BaseTunerLayer):  # peft appends to this list, which could not be undone
            layer.merged_adapters = list(layer.merged_adapters)
    return remove_adapter(model.merge_and_unload()).requires_grad_()


def _adapted(model: Any) -> dict[str, Tensor]:
    """The base weights that merging changes."""
    kinds, modules = BaseTunerLayer | AuxiliaryTrainingWrapper, find_outer(model).named_modules()
    owners = tuple(f"{plain_name(name)}." for name, module in modules if isinstance(module, kinds))
    return {name: weight for name, weight in base_parameters(model).items() if name.startswith(owners)}
