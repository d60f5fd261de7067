"""The weights under an adapter that differ from the checkpoint's, and so are saved with it.

They come from an earlier adapter that was merged in, from parameters that the user unfroze, or from
the files of an adapter that another tool wrote. All names here are those of the model without its
adapter.
"""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from kit.errors import KitError
from kit.model.changes import edit_config
from kit.model.parts import find_outer, head_and_embedding
from kit.model.state import model_state, update_state

WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")


def plain_name(name: str) -> str:
    """`name` without the parts that peft's wrappers add."""
    return WRAPPED.sub("", name)


def ends_with_any(name: str, endings: Iterable[str]) -> bool:
    """peft's rule for naming modules: an ending is made of whole parts of a name."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def base_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter that is not an adapter's. A tied one appears under each of its names."""
    outer = find_outer(model)
    # peft keeps each adapter's weights under that adapter's name.
    adapters = set(vars(outer).get("peft_config", ()))
    return {
        plain_name(name): weight
        for name, weight in outer.named_parameters(remove_duplicate=False)
        if adapters.isdisjoint(name.split("."))
    }


def float_names(model: nn.Module) -> set[str]:
    return {name for name, weight in base_parameters(model).items() if weight.is_floating_point()}


def trained_names(model: nn.Module) -> set[str]:
    return {name for name, weight in base_parameters(model).items() if weight.requires_grad}


def mark_changed(model: nn.Module, names: Iterable[str]) -> None:
    update_state(model, changed_weights=model_state(model).changed_weights.union(names))


def changed_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights that were marked as changed or are being trained. A tied one appears once."""
    problem = quantized_changes(model)
    if problem:
        raise KitError(problem)
    weights = base_parameters(model)
    names = sorted(model_state(model).changed_weights | trained_names(model))
    last_names = {weights[name]: name for name in names}
    return {name: weight.detach() for weight, name in last_names.items()}


def quantized_changes(model: nn.Module) -> str | None:
    """Why an adapter on `model` cannot be saved, if it cannot."""
    lost = model_state(model).changed_weights - float_names(model)
    if not lost:
        return None
    return (
        f"{min(lost)} was changed, as by merge_adapter, and then quantized. No checkpoint holds "
        "the result, so an adapter on it cannot be saved. Save the model with kit.save and load it "
        "before adding an adapter, or save kit.merge_adapter(model)."
    )


@torch.no_grad()
def set_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = base_parameters(model)
    for name, weight in weights.items():
        if name not in own or own[name].shape != weight.shape:
            raise ValueError(f"this model has no {name} of shape {list(weight.shape)}")
        if own[name].is_meta:
            raise KitError(
                f"The adapter replaces {name}, which is offloaded. "
                "Load the model without offloading."
            )
        own[name].copy_(weight)
    mark_changed(model, weights)


def vocabulary_names(model: nn.Module) -> list[str]:
    """The names of the embedding and the head."""
    outer = find_outer(model)
    tables = (outer.get_input_embeddings(), outer.get_output_embeddings())
    return [name for name, module in outer.named_modules() if module in tables]


def untie_head(model: nn.Module) -> None:
    """Give a tied head a weight of its own."""
    head, embedding = head_and_embedding(model)
    if head.weight is not embedding.weight:
        return
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for is_outer in (True, False):  # a multimodal model says it twice
        edit_config(model, {"tie_word_embeddings": False}, outer=is_outer)
    find_outer(model).all_tied_weights_keys = {}
    update_state(model, untied=True)
    mark_changed(model, [f"{name}.weight" for name in vocabulary_names(model)])
