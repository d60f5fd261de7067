"""The weights under an adapter that differ from the checkpoint's, and so must be saved with the adapter.

They come from an earlier adapter that was merged in, from parameters that the user unfroze, or from the files of
an adapter that another tool wrote. All names here are those of the model without its adapter.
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
    return WRAPPED.sub("", name)


def base_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter that is not an adapter's. A tied one appears under each of its names."""
    outer = find_outer(model)
    adapters = set(
        vars(outer).get("peft_config", ())
    )  # peft keeps each adapter's weights under its name
    named = outer.named_parameters(remove_duplicate=False)
    return {
        plain_name(name): weight for name, weight in named if adapters.isdisjoint(name.split("."))
    }


def float_names(model: nn.Module) -> set[str]:
    return {name for name, weight in base_parameters(model).items() if weight.is_floating_point()}


def mark_changed(model: nn.Module, names: Iterable[str]) -> None:
    update_state(model, changed_weights=model_state(model).changed_weights.union(names))


def changed_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights that were marked as changed, and those that are being trained. A tied one appears once."""
    weights = base_parameters(model)
    trained = {name for name, weight in weights.items() if weight.requires_grad}
    names = sorted(model_state(model).changed_weights | trained)
    if problem := quantized_changes(model):
        raise KitError(problem)
    return {
        name: weight.detach() for weight, name in {weights[name]: name for name in names}.items()
    }


def quantized_changes(model: nn.Module) -> str | None:
    """Why an adapter on `model` cannot be saved, if it cannot."""
    if lost := sorted(model_state(model).changed_weights - float_names(model)):
        return (
            f"{lost[0]} was changed, as by merge_adapter, and then quantized. No checkpoint holds the result, so an "
            "adapter on it cannot be saved. Save the model with kit.save and load it before adding an adapter, or "
            "save kit.merge_adapter(model)."
        )
    return None


@torch.no_grad()
def set_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = base_parameters(model)
    for name, weight in weights.items():
        if name not in own or own[name].shape != weight.shape:
            raise ValueError(f"this model has no {name} of shape {list(weight.shape)}")
        if own[name].is_meta:
            raise KitError(
                f"The adapter replaces {name}, which is offloaded. Load the model without offloading."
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
    outer = find_outer(model)
    head, embedding = head_and_embedding(model)
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        for is_outer in (True, False):  # a multimodal model says it twice
            edit_config(model, {"tie_word_embeddings": False}, outer=is_outer)
        outer.all_tied_weights_keys = {}
        update_state(model, untied=True)
        mark_changed(model, [f"{name}.weight" for name in vocabulary_names(model)])
