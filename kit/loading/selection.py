"""A part of a model: which tensors it needs, and the empty model cut down to it."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kit.config.empty_model import empty_model, run_on_meta, signature
from kit.config.overrides import per_layer_lists
from kit.errors import KitError, as_list, check_choice
from kit.model.changes import post_hooks
from kit.model.parts import find_decoder, layer_stack, module_name

PARTS = ("embedding", "norm", "head")
EVERYTHING = (
    *PARTS,
    "rest",
)  # the rest is what lies outside the text decoder, such as a vision tower


@dataclass(frozen=True)
class Selection:
    """`modules` names the modules of each part of the whole model, and `stack` its list of layers."""

    layers: range
    parts: frozenset[str]
    modules: Mapping[str, list[str]]
    stack: str
    ignore: tuple[re.Pattern[str], ...] = ()

    def holds(self, name: str) -> bool:
        """Whether the tensor with this native name lies in the selection."""
        if layer := re.match(rf"{re.escape(self.stack)}\.(\d+)\.", name):
            return int(layer[1]) in self.layers
        return any(
            f"{name}.".startswith(f"{module}.")
            for part in self.parts
            for module in self.modules[part]
        )

    def cut(self, model: PreTrainedModel) -> None:
        """Make `model` an ordinary model of the selected parts and layers, numbered from 0."""
        stack, config = model.get_submodule(self.stack), model.config.get_text_config()
        for name in (name for part in {"norm", "rest"} - self.parts for name in self.modules[part]):
            owner, _, child = name.rpartition(".")
            is_module = isinstance(getattr(model.get_submodule(owner), child), nn.Module)
            setattr(model.get_submodule(owner), child, nn.Identity() if is_module else None)
        if "head" not in self.parts:
            model.set_output_embeddings(None)
            model.all_tied_weights_keys = {}
        if (
            "embedding" not in self.parts
        ):  # one row, so that a patch can run the model on a few tokens
            row = torch.zeros(
                1, model.get_input_embeddings().weight.shape[1], dtype=model.config.dtype
            )
            model.set_input_embeddings(nn.Embedding.from_pretrained(row))
        if len(self.layers) == len(stack):
            return
        model.set_submodule(self.stack, nn.ModuleList([stack[index] for index in self.layers]))
        for module in model.get_submodule(self.stack).modules():
            if getattr(module, "layer_idx", None) is not None:
                module.layer_idx -= self.layers.start
        _cut_config(config, len(stack), self.layers)


def _cut_config(config: PreTrainedConfig, count: int, blocks: range) -> None:
    kept = slice(blocks.start, blocks.stop)
    kinds = list(getattr(config, "layer_types", None) or ())[kept]
    config.update(per_layer_lists(vars(config), count, kept) | {"num_hidden_layers": len(blocks)})
    if list(getattr(config, "layer_types", None) or ()) != kinds:
        raise KitError(
            f"A {config.model_type} model takes each layer's type from its number, so its layers must start at 0."
        )


def select(
    model: PreTrainedModel,
    blocks: range | int,
    parts: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
) -> Selection:
    """`blocks` is a range or one index. A tied embedding and head are one tensor, so either brings the other."""
    count, stack = len(layer_stack(model)), module_name(model, layer_stack(model))
    blocks = (
        range(blocks, blocks + 1)
        if isinstance(blocks, int) and not isinstance(blocks, bool)
        else blocks
    )
    if not (
        isinstance(blocks, range) and blocks.step == 1 and 0 <= blocks.start <= blocks.stop <= count
    ):
        raise KitError(
            f"blocks must be a range within range({count}), with no step; got {blocks!r}."
        )
    chosen = {
        check_choice("each part", one, EVERYTHING if parts is EVERYTHING else PARTS)
        for one in as_list(parts)
    }
    if not blocks and not chosen:
        raise KitError("There is nothing to load: name some blocks or parts.")
    if model.all_tied_weights_keys and chosen - {"norm"}:
        chosen |= {"embedding", "head"}
    try:
        patterns = tuple(map(re.compile, as_list(ignore)))
    except (re.error, TypeError) as error:
        raise KitError(f"ignore takes regular expressions: {error}") from error
    if any(name.startswith(f"{stack}.") for name in model.all_tied_weights_keys):
        raise KitError(
            f"The layers of {type(model).__name__} share weights, so it can only be loaded whole."
        )
    if blocks.start and blocks:
        _cut_config(
            copy.deepcopy(find_decoder(model).config), count, blocks
        )  # to refuse before any weight is fetched
    return Selection(blocks, frozenset(chosen), _modules_of_parts(model), stack, patterns)


def _modules_of_parts(model: PreTrainedModel) -> dict[str, list[str]]:
    """Whatever else the decoder holds outside its layers, such as learned positions, counts as its "norm"."""
    names = {module: name for name, module in model.named_modules()}
    decoder = names[find_decoder(model)]
    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    modules = {part: [names[module]] if module in names else [] for part, module in ends.items()}
    taken, others = [names[layer_stack(model)], *modules["embedding"], *modules["head"]], set()
    for name in model.state_dict():
        if not any(name.startswith(f"{one}.") for one in taken):
            paths = (name.rsplit(".", depth)[0] for depth in reversed(range(name.count(".") + 1)))
            others.add(
                next(path for path in paths if not any(one.startswith(f"{path}.") for one in taken))
            )
    for name, module in find_decoder(
        model
    ).named_children():  # OLMo's norm, for one, has no weights
        if type(module).__name__.endswith(("Norm", "Identity")):
            others.add(f"{decoder}.{name}")
    inside = {name for name in others if name.startswith(f"{decoder}.")}
    return modules | {"norm": sorted(inside), "rest": sorted(others - inside)}


def check_is_a_chain(model: PreTrainedModel, tool: str) -> None:
    """Refuse a model unless it is only an embedding, layers that each pass on one tensor, a norm and a head."""
    name, others = type(model).__name__, _modules_of_parts(model)["norm"]
    if len(others) > 1 or not all("norm" in one or ".ln_" in one for one in others):
        raise KitError(
            f"{tool} cannot split {name} into layers, because it has other parts: {', '.join(others)}."
        )
    calls: list[Any] = []
    with post_hooks(map(model.get_submodule, others), lambda *call: calls.append(call)):
        is_chain = run_on_meta(model).is_chain
    if len(calls) > 2:  # that is two passes
        raise KitError(f"{tool} cannot split {name} into layers, because it reuses its final norm.")
    if not is_chain or len(layer_stack(model)) != find_decoder(model).config.num_hidden_layers:
        raise KitError(
            f"{tool} cannot split {name} into layers, because they pass on more than hidden states."
        )


def check_first_layers(config: PreTrainedConfig, selection: Selection) -> None:
    """Cut down a model with no weights, before any is fetched, and refuse if the result would be wrong.

    It must run, and its new config must build the same layers, or it would change when it is saved and loaded.
    """
    cut = empty_model(config)
    refusal = (
        f"The first {len(selection.layers)} layers of {type(cut).__name__} do not work as a model"
    )
    try:
        selection.cut(cut)
        run_on_meta(cut)
        rebuilt = empty_model(cut.config)
    except Exception as error:  # a config may refuse the cut with any error
        raise KitError(f"{refusal}: {error}") from error
    shapes = [
        {name: weight.shape for name, weight in one.named_parameters()} for one in (cut, rebuilt)
    ]
    if shapes[0] != shapes[1] or signature(layer_stack(rebuilt)) != signature(layer_stack(cut)):
        raise KitError(f"{refusal}: what they compute depends on the number of layers.")
