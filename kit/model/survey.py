"""What no config says about a model's attention, learned by running it once on three tokens.

Two sequences stand at different positions, and fixed values replace the output of each projection. So a layer's
queries differ between them only by their rotation. A third sequence is like the first, but for what attention gives
its padding.
"""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from kit.attention.interface import build_call, chooses_keys
from kit.attention.masks import span_mask
from kit.errors import KitError
from kit.kernels.dispatch import PAIRINGS
from kit.model.changes import Bound, all_or_nothing, edit_config, snapshot
from kit.model.parts import evaluating, forward_slot, has_hooks, input_device
from kit.model.rotary import Layout, Rotary, rotary_modules

IMPLEMENTATION = "kit_survey"
POSITION = 5  # far enough that the fastest pairs turn clearly, and within any trained length


@dataclass(frozen=True)
class Heads:
    """One layer's queries, as its attention function gets them."""

    count: int
    size: int
    rotary: tuple[str, str | None] | None  # the rotary module's name and layer type, or None if nothing rotates
    layout: Layout | None  # None too where the rotation is not a plain one, as when a learned norm follows it
    sparse: bool = False  # the model chooses each query's keys, and passes them as a dense mask
    gated: bool = False  # the family applies its sinks to the output, and counts them in no attention weight


@dataclass(frozen=True)
class Survey:
    obstacle: str | None = None  # why the model cannot run on the kit's attention
    heads: Mapping[int, Heads] = field(default_factory=dict)
    causal: bool = True


_DONE: WeakKeyDictionary[nn.Module, tuple[list[int], Survey]] = WeakKeyDictionary()


def survey(decoder: Any, modules: Mapping[int, nn.Module]) -> Survey:
    """`modules` has each layer's attention module. The answer is kept for as long as they are the same."""
    if not modules:
        return Survey(f"{type(decoder).__name__} has no attention that goes through transformers' attention interface.")
    if any(hasattr(weight, "ds_id") for weight in decoder.parameters()):  # ZeRO-3 has partitioned it, so it cannot run
        return Survey()
    identity = [id(module) for module in modules.values()]
    if _DONE.get(decoder, [None])[0] != identity:
        _DONE[decoder] = identity, _run(decoder, modules)
    return _DONE[decoder][1]


@all_or_nothing
def _run(model: Any, modules: Mapping[int, Any]) -> Survey:
    restore, name = snapshot(model), type(model).__name__
    for module in model.modules():
        # A user's hooks must not see this pass. Those of a streamed layer bring its weights.
        if has_hooks(module) and (module is model or not any(weight.is_meta for weight in module.parameters())):
            module._forward_hooks.clear()
            module._forward_pre_hooks.clear()
    for module in modules.values():
        module._kit_calls = []
        for projection in (part for part in module.modules() if hasattr(part, "in_features")):
            projection.register_forward_hook(partial(_varied_until_called, module))
        if isinstance(vars(module).get(slot := forward_slot(module)), Bound):
            setattr(module, slot, Bound(type(module).forward, module))
    used: dict[str, None] = {}
    for path, module in rotary_modules(model).items():
        module.register_forward_hook(lambda *_, path=path: used.setdefault(path))
    model.get_input_embeddings().register_forward_hook(_varied)  # a padding token's embedding may be zero
    edit_config(model, {"_attn_implementation_internal": IMPLEMENTATION})

    mask = torch.tensor([[0, 1, 1]] * 3, device=input_device(model))
    positions = torch.tensor([[0] * 3, [POSITION] * 3, [0] * 3], device=mask.device)
    try:
        with evaluating(model):
            hidden = model(input_ids=mask * 0, attention_mask=mask, position_ids=positions, use_cache=False)[0]
            found = _conclude(model, modules, list(used))
        if found.obstacle is None and _padding_leaks(hidden):
            obstacle = f"{name} lets padding reach real tokens, so the kit's attention would change its results."
            found = replace(found, obstacle=obstacle)
    except KitError as error:
        found = Survey(str(error))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a family's own code makes of a mask that it does not know
        found = Survey(f"{name} does not run on the kit's attention: {type(error).__name__}: {str(error)[:200]}")
    restore()
    return found


def _varied(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
    return torch.arange(embedded.shape[-1]).square().sin().to(embedded).expand_as(embedded).clone()


def _varied_until_called(attention: Any, projection: nn.Module, args: Any, out: Tensor) -> Tensor:
    """Trained queries may be next to nothing in the channels that rotate, as in the last layers of Pythia."""
    return out if attention._kit_calls else _varied(projection, args, out)


def _note_the_call(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    getattr(module, "_kit_calls", []).append((q, k, v, attention_mask, options))
    out = v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
    out[2, 0] = 10
    return out, None


def _padding_leaks(hidden: Tensor) -> bool:
    """No two implementations agree on the output for a query that sees no key, so it must reach no real token."""
    plain, disturbed = hidden[0, -1].float(), hidden[2, -1].float()
    return bool((disturbed - plain).norm() > max(1e-3, 16 * torch.finfo(hidden.dtype).eps) * plain.norm())


def _conclude(decoder: Any, modules: Mapping[int, Any], rotaries: list[str]) -> Survey:
    heads, obstacles, types = {}, [], getattr(decoder.config, "layer_types", None)
    for index, module in modules.items():
        name = type(module).__name__
        # Differential attention calls twice with the same queries and keys, so one set of weights describes both.
        if len({(id(q), id(k)) for q, k, *_ in module._kit_calls}) != 1:
            return Survey(f"{name} attends {len(module._kit_calls)} times in a pass, where the kit expects once.")
        q, k, v, mask, options = arguments = module._kit_calls[0]
        own = [path for path in rotaries if decoder.get_submodule(path) in module.children()]
        candidates = [Rotary.at(decoder, path, types[index] if types else None) for path in own or rotaries]
        described = _describe(q[:2, :, -1].float().cpu(), [one for one in candidates if one is not None])
        gated = options.get("s_aux") is not None and _sinks_only_gate(module, q, k, v, options)
        heads[index] = replace(described, sparse=chooses_keys(options), gated=gated)
        if not (getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]):
            return Survey(f"This {name} is not causal: it lets a token see later ones.", causal=False)
        try:
            build_call(module, *arguments)
        except KitError as error:
            obstacles.append(str(error))
        as_given = isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape == (3, 1, 5, 2)
        if not (as_given or heads[index].sparse):
            obstacles.append(f"{name} builds a mask of its own, which the kit's attention does not support.")
    return Survey(next(iter(obstacles), None), heads)


def _sinks_only_gate(module: Any, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> bool:
    """Whether the family's eager attention gives a lone key all the weight, however low its score."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None or any(weight.is_meta for weight in module.parameters(recurse=False)):
        return False
    q, k, v = (torch.ones_like(x[:, :, :1]) for x in (q, k, v))
    _, weights = eager(module, q, -k, v, None, **{**options, "scaling": 100 / q.shape[-1]})
    return bool(weights.min() > 0.5)


def _describe(q: Tensor, rotaries: list[Rotary]) -> Heads:
    """`q` [2, H, D] is one query at position 0 and at `POSITION`."""
    (start, moved), (_, count, size) = q[:, None, :, None], q.shape
    change = (moved - start).norm()
    if not rotaries or change <= 1e-3 * start.norm():
        return Heads(count, size, None, None)

    def error(candidate: tuple[Rotary, Layout]) -> float:
        rotary, layout = candidate
        angles = POSITION * rotary.frequencies(POSITION + 1).cpu()
        return float((layout.rotate(start, angles[None, None]) - moved).norm())

    candidates = [
        (rotary, Layout(pairing, offset, sign))
        for rotary, pairing, sign in itertools.product(rotaries, PAIRINGS, (1, -1))
        for offset in (0, size - 2 * rotary.pairs)
        if 2 * rotary.pairs <= size
    ]
    rotary, layout = min(candidates, key=error, default=(rotaries[0], None))
    plain = layout is not None and error((rotary, layout)) <= 0.04 * change
    return Heads(count, size, (rotary.path, rotary.layer_type), layout if plain else None)


AttentionInterface.register(IMPLEMENTATION, _note_the_call)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
