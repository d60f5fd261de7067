"""A part of a model: which tensors it needs, and the empty model cut down to it."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kit.config.empty_model import empty_model, run_on_meta, signature
from kit.config.overrides import per_layer_lists
from kit.errors import KitError, as_list, check_choice
from kit.model.changes import post_hooks
from kit.model.parts import find_decoder, layer_stack, module_name

PARTS = ("embedding", "norm", "head")
# The rest is what lies outside the text decoder, such as a vision tower.
EVERYTHING = (*PARTS, "rest")


@dataclass(frozen=True)
class Selection:
    layers: range
    parts: frozenset[str]
    modules: Mapping[str, list[str]]  # for each part of the whole model, the names of its modules
    stack: str  # the name of the model's list of layers
    ignore: tuple[re.Pattern[str], ...] = ()  # saved names to skip

    def holds(self, name: str) -> bool:
        """Whether the tensor with this native name lies in the selection."""
        layer = re.match(rf"{re.escape(self.stack)}\.(\d+)\.", name)
        if layer:
            return int(layer[1]) in self.layers
        return any(_is_within(name, module) for module in self._modules_of(self.parts))

    def cut(self, model: PreTrainedModel) -> None:
        """Make `model` an ordinary model of the selected parts and layers, numbered from 0."""
        for name in self._modules_of({"norm", "rest"} - self.parts):
            _remove(model, name)
        if "head" not in self.parts:
            model.set_output_embeddings(None)
            model.all_tied_weights_keys = {}
        if "embedding" not in self.parts:
            # One row stays, so that a patch can run the model on a few tokens.
            width = model.get_input_embeddings().weight.shape[1]
            row = torch.zeros(1, width, dtype=model.config.dtype)
            model.set_input_embeddings(nn.Embedding.from_pretrained(row))
        self._cut_layers(model)

    def _cut_layers(self, model: PreTrainedModel) -> None:
        whole = model.get_submodule(self.stack)
        if len(self.layers) == len(whole):
            return
        kept = nn.ModuleList([whole[index] for index in self.layers])
        model.set_submodule(self.stack, kept)
        for module in kept.modules():
            index = getattr(module, "layer_idx", None)
            if index is not None:
                module.layer_idx = index - self.layers.start
        _cut_config(model.config.get_text_config(), len(whole), self.layers)

    def _modules_of(self, parts: Iterable[str]) -> list[str]:
        return [name for part in parts for name in self.modules[part]]


def _is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _remove(model: PreTrainedModel, name: str) -> None:
    """A module becomes the identity, and a bare weight becomes None."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    is_module = isinstance(getattr(owner, attribute), nn.Module)
    setattr(owner, attribute, nn.Identity() if is_module else None)


def _cut_config(config: PreTrainedConfig, total: int, layers: range) -> None:
    kept = slice(layers.start, layers.stop)
    kept_types = _layer_types(config)[kept]
    config.update(per_layer_lists(vars(config), total, kept) | {"num_hidden_layers": len(layers)})
    if _layer_types(config) != kept_types:
        raise KitError(
            f"A {config.model_type} model takes each layer's type from its number, so its layers "
            "must start at 0."
        )


def _layer_types(config: PreTrainedConfig) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())


def select(
    model: PreTrainedModel,
    blocks: range | int,
    parts: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
) -> Selection:
    """Check the arguments of `load_blocks` against the empty `model`.

    A tied embedding and head are one tensor, so either brings the other.
    """
    total = len(layer_stack(model))
    layers = _check_layers(blocks, total)
    choices = EVERYTHING if parts is EVERYTHING else PARTS  # users cannot name the rest
    chosen = {check_choice("each part", part, choices) for part in as_list(parts)}
    if not layers and not chosen:
        raise KitError("There is nothing to load: name some blocks or parts.")
    if model.all_tied_weights_keys and chosen - {"norm"}:
        chosen |= {"embedding", "head"}
    patterns = _check_patterns(ignore)

    stack = module_name(model, layer_stack(model))
    if any(_is_within(name, stack) for name in model.all_tied_weights_keys):
        raise KitError(
            f"The layers of {type(model).__name__} share weights, so it can only be loaded whole."
        )
    if layers and layers.start > 0:
        # A trial on a copy refuses before any weight is fetched.
        _cut_config(copy.deepcopy(find_decoder(model).config), total, layers)
    return Selection(layers, frozenset(chosen), _modules_of_parts(model), stack, patterns)


def _check_layers(blocks: object, total: int) -> range:
    if isinstance(blocks, int) and not isinstance(blocks, bool):
        blocks = range(blocks, blocks + 1)
    if isinstance(blocks, range) and blocks.step == 1 and 0 <= blocks.start <= blocks.stop <= total:
        return blocks
    raise KitError(f"blocks must be a range within range({total}), with no step; got {blocks!r}.")


def _check_patterns(ignore: str | Iterable[str]) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(map(re.compile, as_list(ignore)))
    except (re.error, TypeError) as error:
        raise KitError(f"ignore takes regular expressions: {error}") from error


def _modules_of_parts(model: PreTrainedModel) -> dict[str, list[str]]:
    """The names of each part's modules.

    Whatever else the decoder holds outside its layers, such as learned positions, is its "norm".
    """
    names = {module: name for name, module in model.named_modules()}
    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    modules = {part: [names[module]] if module in names else [] for part, module in ends.items()}

    taken = [names[layer_stack(model)], *modules["embedding"], *modules["head"]]
    others = set()
    for name in model.state_dict():
        if not any(_is_within(name, module) for module in taken):
            others.add(_outermost_owner(name, taken))
    # OLMo's norm, for one, has no weights.
    decoder = find_decoder(model)
    for name, module in decoder.named_children():
        if type(module).__name__.endswith(("Norm", "Identity")):
            others.add(f"{names[decoder]}.{name}")

    in_decoder = {name for name in others if name.startswith(f"{names[decoder]}.")}
    return modules | {"norm": sorted(in_decoder), "rest": sorted(others - in_decoder)}


def _outermost_owner(name: str, taken: list[str]) -> str:
    """The largest module that holds the tensor `name` and none of `taken`, or else the tensor."""
    pieces = name.split(".")
    for depth in range(1, len(pieces)):
        path = ".".join(pieces[:depth])
        if not any(_is_within(module, path) for module in taken):
            return path
    return name


def check_is_a_chain(model: PreTrainedModel, tool: str) -> None:
    """Refuse all but an embedding, layers that each pass on one tensor, a norm and a head."""
    refusal = f"{tool} cannot split {type(model).__name__} into layers"
    others = _modules_of_parts(model)["norm"]
    if len(others) > 1 or not all("norm" in name or ".ln_" in name for name in others):
        raise KitError(f"{refusal}, because it has other parts: {', '.join(others)}.")

    norm_calls: list[nn.Module] = []
    with post_hooks(map(model.get_submodule, others), lambda norm, *_: norm_calls.append(norm)):
        is_chain = run_on_meta(model).is_chain
    if len(norm_calls) > 2:  # `run_on_meta` makes two passes
        raise KitError(f"{refusal}, because it reuses its final norm.")
    if not is_chain or len(layer_stack(model)) != find_decoder(model).config.num_hidden_layers:
        raise KitError(f"{refusal}, because they pass on more than hidden states.")


def check_first_layers(config: PreTrainedConfig, selection: Selection) -> None:
    """Cut down an empty model, before any weight is fetched, and refuse a wrong result.

    It must run. Its new config must also build the same layers, or it would change when it is
    saved and loaded.
    """
    model = empty_model(config)
    count = len(selection.layers)
    refusal = f"The first {count} layers of {type(model).__name__} do not work as a model"
    try:
        selection.cut(model)
        run_on_meta(model)
        rebuilt = empty_model(model.config)
    except Exception as error:  # a config may refuse the cut with any error
        raise KitError(f"{refusal}: {error}") from error
    same_layers = signature(layer_stack(rebuilt)) == signature(layer_stack(model))
    if not same_layers or _shapes(rebuilt) != _shapes(model):
        raise KitError(f"{refusal}: what they compute depends on the number of layers.")


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters()}
