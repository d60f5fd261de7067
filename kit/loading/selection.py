"""A part of a model: which tensors it needs, and the empty model cut down to it."""

import copy
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kit.config.overrides import per_layer_lists
from kit.config.rehearsal import rehearse
from kit.config.skeleton import Skeleton, empty_model, signature, skeleton_of
from kit.errors import KitError, as_list, check_choice

PARTS = ("embedding", "norm", "head")
EVERYTHING = (*PARTS, "rest")  # the rest is what lies outside the text decoder, such as a vision tower


@dataclass(frozen=True)
class Selection:
    """`modules` names the modules of each part of the whole model, `decoder` its text model and `prefix` its blocks."""

    blocks: range
    parts: frozenset[str]
    modules: Mapping[str, list[str]]
    decoder: str
    prefix: str
    ignore: tuple[re.Pattern[str], ...] = ()

    def holds(self, name: str) -> bool:
        """Whether the tensor with this native name lies in the selection."""
        if block := re.match(rf"{re.escape(self.prefix)}\.(\d+)\.", name):
            return int(block[1]) in self.blocks
        return any(f"{name}.".startswith(f"{module}.") for part in self.parts for module in self.modules[part])

    def hollow(self, model: Any, device: torch.device) -> None:
        """Remove whatever is not selected from an empty `model`. Its layers keep their numbers until `close_up`."""
        blocks, width = model.get_submodule(self.prefix), model.get_input_embeddings().weight.shape[1]
        for index in set(range(len(blocks))).difference(self.blocks):
            blocks[index] = nn.Identity()
        for name in (name for part in {"norm", "rest"} - self.parts for name in self.modules[part]):
            owner, _, child = name.rpartition(".")
            is_module = isinstance(getattr(model.get_submodule(owner), child), nn.Module)
            setattr(model.get_submodule(owner), child, nn.Identity() if is_module else None)
        if "head" not in self.parts:
            model.set_output_embeddings(None)
        if "embedding" not in self.parts:  # one row, on which a patch can rehearse
            row = torch.zeros(1, width, dtype=model.config.dtype, device=device)
            model.set_input_embeddings(nn.Embedding.from_pretrained(row))

    def close_up(self, model: Any) -> None:
        """Make `model` an ordinary model of the selected blocks, numbered from 0."""
        blocks, config = model.get_submodule(self.prefix), model.config.get_text_config()
        kept = slice(self.blocks.start, self.blocks.stop)
        if len(self.blocks) == len(blocks):
            return
        model.set_submodule(self.prefix, nn.ModuleList(list(blocks)[kept]))
        for module in model.get_submodule(self.prefix).modules():
            if getattr(module, "layer_idx", None) is not None:
                module.layer_idx -= self.blocks.start
        _cut_config(config, len(blocks), self.blocks)


def _cut_config(config: Any, count: int, blocks: range) -> None:
    kept = slice(blocks.start, blocks.stop)
    kinds = list(getattr(config, "layer_types", None) or ())[kept]
    config.update(per_layer_lists(vars(config), count, kept) | {"num_hidden_layers": len(blocks)})
    if list(getattr(config, "layer_types", None) or ()) != kinds:
        raise KitError(
            f"A {config.model_type} model takes each layer's type from its number, so its blocks must start at 0."
        )


def select(
    skeleton: Skeleton, blocks: Any, parts: str | Iterable[str] = (), ignore: str | Iterable[str] = ()
) -> Selection:
    """`blocks` is a range or one index. A tied embedding and head are one tensor, so either brings the other."""
    count, model = len(skeleton.blocks), skeleton.model
    blocks = range(blocks, blocks + 1) if type(blocks) is int else blocks
    if not (isinstance(blocks, range) and blocks.step == 1 and 0 <= blocks.start <= blocks.stop <= count):
        raise KitError(f"blocks must be a range within range({count}), with no step; got {blocks!r}.")
    chosen = (
        set(EVERYTHING) if parts is EVERYTHING else {check_choice("each part", one, PARTS) for one in as_list(parts)}
    )
    if not blocks and not chosen:
        raise KitError("There is nothing to load: name some blocks or parts.")
    if model.all_tied_weights_keys and chosen - {"norm"}:
        chosen |= {"embedding", "head"}
    try:
        patterns = tuple(map(re.compile, as_list(ignore)))
    except (re.error, TypeError) as error:
        raise KitError(f"ignore takes regular expressions: {error}") from error
    if any(skeleton.block_index(name) is not None for name in model.all_tied_weights_keys):
        raise KitError(f"The layers of {type(model).__name__} share weights, so it can only be loaded whole.")
    if blocks.start and blocks:
        _cut_config(copy.deepcopy(skeleton.decoder.config), count, blocks)  # to refuse before any weight is fetched
    return Selection(
        blocks, frozenset(chosen), _modules_of_parts(skeleton), skeleton.decoder_name, skeleton.prefix, patterns
    )


def _modules_of_parts(skeleton: Skeleton) -> dict[str, list[str]]:
    """Whatever else the decoder holds outside its blocks, such as learned positions, counts as its "norm"."""
    model, names = skeleton.model, {module: name for name, module in skeleton.model.named_modules()}
    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    modules = {part: [names[module]] if module in names else [] for part, module in ends.items()}
    taken, others = [skeleton.prefix, *modules["embedding"], *modules["head"]], set()
    for name in model.state_dict():
        if not any(name.startswith(f"{one}.") for one in taken):
            paths = (name.rsplit(".", depth)[0] for depth in reversed(range(name.count(".") + 1)))
            others.add(next(path for path in paths if not any(one.startswith(f"{path}.") for one in taken)))
    for name, module in skeleton.decoder.named_children():  # OLMo's norm, for one, has no weights
        if type(module).__name__.endswith(("Norm", "Identity")):
            others.add(f"{skeleton.decoder_name}.{name}")
    inside = {name for name in others if name.startswith(f"{skeleton.decoder_name}.")}
    return modules | {"norm": sorted(inside), "rest": sorted(others - inside)}


def check_is_a_chain(skeleton: Skeleton, tool: str) -> None:
    """Refuse a model unless it is only an embedding, layers that each pass on one tensor, a norm and a head."""
    name, others = type(skeleton.model).__name__, _modules_of_parts(skeleton)["norm"]
    if len(others) > 1 or not all("norm" in one or ".ln_" in one for one in others):
        raise KitError(f"{tool} cannot split {name} into layers, because it has other parts: {', '.join(others)}.")
    calls: list[Any] = []
    with ExitStack() as hooks:
        for norm in map(skeleton.model.get_submodule, others):
            hooks.enter_context(norm.register_forward_hook(lambda *call: calls.append(call)))
        is_chain = rehearse(skeleton).is_chain
    if len(calls) > 2:  # a rehearsal is two passes
        raise KitError(f"{tool} cannot split {name} into layers, because it reuses its final norm.")
    if not is_chain or len(skeleton.blocks) != skeleton.decoder.config.num_hidden_layers:
        raise KitError(f"{tool} cannot split {name} into layers, because they pass on more than hidden states.")


def check_first_layers(config: Any, selection: Selection) -> None:
    """Cut down a model with no weights, before any is fetched, and refuse if the result would be wrong.

    It must run, and its new config must build the same layers, or it would change when it is saved and loaded.
    """
    cut = skeleton_of(empty_model(config, torch.bfloat16, "eager"))
    refusal = f"The first {len(selection.blocks)} layers of {type(cut.model).__name__} do not work as a model"
    try:
        selection.close_up(cut.model)
        rehearse(cut)
        rebuilt = skeleton_of(empty_model(cut.model.config, torch.bfloat16, "eager"))
    except Exception as error:  # a config may refuse the cut with any error
        raise KitError(f"{refusal}: {error}") from error
    shapes = [{name: weight.shape for name, weight in one.model.named_parameters()} for one in (cut, rebuilt)]
    if shapes[0] != shapes[1] or signature(rebuilt.blocks) != signature(cut.blocks):
        raise KitError(f"{refusal}: what they compute depends on the number of layers.")
