"""Learning what no config says about a model's attention, by running it on three tokens.

Two sequences stand at different positions, and fixed values replace the output of each projection,
so a layer's queries differ between them only by their rotation. A third sequence is like the
first, except for what attention gives its padding.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kit.attention.interface import SPAN_STOP, build_call, chooses_keys, span_mask
from kit.errors import KitError
from kit.internals import eager_attention, forward_slot, has_hooks, no_hooks
from kit.model.changes import (
    Bound,
    all_or_nothing,
    evaluating,
    implementation_attributes,
    set_attributes,
    snapshot,
)
from kit.model.parts import input_device
from kit.model.rope import RopeLayout, closest_layout, frequencies_of, inv_freq_name, rope_modules

IMPLEMENTATION = "kit_short_pass"
POSITION = 5  # far enough that the fastest pairs rotate clearly, and within any trained length


@dataclass(frozen=True)
class Heads:
    """One layer's queries, as its attention function gets them."""

    count: int
    size: int
    # The rotary module's name in the decoder, or None if nothing rotates.
    rope_module: str | None = None
    # None where that module has one set of frequencies for all layers.
    layer_type: str | None = None
    # None too where the rotation is not a plain one, as when a norm follows it.
    layout: RopeLayout | None = None
    # The model chooses each query's keys, and passes them as a dense mask.
    sparse: bool = False
    # The family applies its learned sinks to the output, and counts them in no attention weight.
    gated: bool = False


@dataclass(frozen=True)
class Findings:
    refusal: str | None = None  # why the model cannot run on the kit's attention
    heads: Mapping[int, Heads] = field(default_factory=dict)
    causal: bool = True


class Call(NamedTuple):
    """What a layer gave its attention function."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: dict[str, object]


_CALLS: ContextVar[defaultdict[nn.Module, list[Call]]] = ContextVar("kit_short_pass_calls")


@all_or_nothing
def run_short_pass(decoder: PreTrainedModel, modules: Mapping[int, nn.Module]) -> Findings:
    """`modules` has each layer's attention. The decoder is left as it was."""
    name = type(decoder).__name__
    restore = snapshot(decoder)
    calls = defaultdict[nn.Module, list[Call]](list)
    token = _CALLS.set(calls)
    try:
        _prepare(decoder, modules, calls)
        ropes = _noting_ropes(decoder)
        with evaluating(decoder):
            hidden = decoder(**_inputs(input_device(decoder)), use_cache=False)[0]
            findings = _conclude(decoder, modules, calls, ropes)
    except (KitError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # whatever a family's own code makes of a mask that it does not know
        raise KitError(f"{name} does not run on the kit's attention: {error!r:.200}") from error
    finally:
        restore()
        _CALLS.reset(token)
    if findings.refusal is None and _padding_leaks(hidden):
        refusal = (
            f"{name} lets padding reach real tokens, so the kit's attention would change its "
            "results."
        )
        return replace(findings, refusal=refusal)
    return findings


def _inputs(device: torch.device) -> dict[str, Tensor]:
    mask = torch.tensor([[0, 1, 1]] * 3, device=device)
    positions = torch.tensor([[0] * 3, [POSITION] * 3, [0] * 3], device=device)
    return {"input_ids": torch.zeros_like(mask), "attention_mask": mask, "position_ids": positions}


def _prepare(
    decoder: PreTrainedModel, modules: Mapping[int, nn.Module], called: Collection[nn.Module]
) -> None:
    """Take off hooks and patches, and put in fixed values. `called` grows as the layers attend."""

    def fixed(_: nn.Module, __: object, out: Tensor) -> Tensor:
        values = torch.arange(out.shape[-1]).square().sin()
        return values.to(out).expand_as(out).clone()

    def fixed_until_called(
        attention: nn.Module, projection: nn.Module, args: object, out: Tensor
    ) -> Tensor:
        return out if attention in called else fixed(projection, args, out)

    # A user's hooks must not see this pass. Those of a streamed layer bring its weights.
    for module in filter(has_hooks, decoder.modules()):
        is_streamed = any(weight.is_meta for weight in module.parameters())
        if module is decoder or not is_streamed:
            vars(module).update(no_hooks())
    for module in modules.values():
        # Trained queries may be next to nothing in the channels that rotate, as in Pythia.
        for part in module.modules():
            if hasattr(part, "in_features"):
                part.register_forward_hook(partial(fixed_until_called, module))
        slot = forward_slot(module)
        if isinstance(vars(module).get(slot), Bound):
            setattr(module, slot, Bound(type(module).forward, module))
    # A padding token's embedding may be zero.
    decoder.get_input_embeddings().register_forward_hook(fixed)
    set_attributes(implementation_attributes(decoder, IMPLEMENTATION))


def _noting_ropes(decoder: PreTrainedModel) -> dict[str, nn.Module]:
    """A dict that gains each rotary module, by its name, when it is called."""
    used = {}

    def note(path: str, module: nn.Module, *_: object) -> None:
        used[path] = module

    for path, module in rope_modules(decoder).items():
        module.register_forward_hook(partial(note, path))
    return used


def _note_the_call(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: object,
) -> tuple[Tensor, None]:
    """The attention function of the short pass."""
    _CALLS.get()[module].append(Call(q, k, v, attention_mask, options))
    batch, heads, length, _ = q.shape
    out = v.new_zeros(batch, length, heads, v.shape[3])
    out[2, 0] = 10  # the padding of the third sequence
    return out, None


def _padding_leaks(hidden: Tensor) -> bool:
    """Implementations disagree on a query that sees no key, so it must reach no real token."""
    plain = hidden[0, -1].float()
    disturbed = hidden[2, -1].float()
    tolerance = max(1e-3, 16 * torch.finfo(hidden.dtype).eps)
    return bool((disturbed - plain).norm() > tolerance * plain.norm())


def _conclude(
    decoder: PreTrainedModel,
    modules: Mapping[int, nn.Module],
    calls: Mapping[nn.Module, list[Call]],
    ropes: Mapping[str, nn.Module],
) -> Findings:
    types = getattr(decoder.config, "layer_types", None) or []
    heads = {}
    refusal = None
    for index, module in modules.items():
        name = type(module).__name__
        made = calls[module]
        if not made and index >= decoder.config.num_hidden_layers:
            return Findings(
                f"The model never runs its layer {index}. Set config.num_hidden_layers to include "
                "it."
            )
        # Differential attention calls twice with the same Q and K, so it has one set of weights.
        if len({(id(call.q), id(call.k)) for call in made}) != 1:
            return Findings(
                f"{name} attends {len(made)} times in a pass, where the kit expects once."
            )
        call = made[0]
        if not _is_causal(module, call):
            refusal = f"This {name} is not causal: it lets a token see later ones."
            return Findings(refusal, causal=False)
        layer_type = types[index] if index < len(types) else None
        heads[index] = _heads_of(module, call, ropes, layer_type)
        if refusal is None:
            refusal = _refusal_of(module, call)
    return Findings(refusal, heads)


def _is_causal(module: nn.Module, call: Call) -> bool:
    asked = call.options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if asked is None else asked)


def _refusal_of(module: nn.Module, call: Call) -> str | None:
    """Why the kit's attention cannot run `call`, if it cannot."""
    try:
        build_call(module, *call)
    except KitError as error:
        return str(error)
    if chooses_keys(call.options) or _is_span_mask(call.mask):
        return None
    name = type(module).__name__
    return f"{name} builds a mask of its own, which the kit's attention does not support."


def _is_span_mask(mask: object) -> bool:
    shape = (3, 1, 3, SPAN_STOP + 1)
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape == shape


def _heads_of(
    module: nn.Module, call: Call, ropes: Mapping[str, nn.Module], layer_type: str | None
) -> Heads:
    own_ropes = {path: rope for path, rope in ropes.items() if rope in module.children()}
    before, after = call.q[:2, :, -1].float().cpu()
    heads = _rotation_between(before, after, own_ropes if own_ropes else ropes, layer_type)
    gated = call.options.get("s_aux") is not None and _sinks_only_gate(module, call)
    return replace(heads, sparse=chooses_keys(call.options), gated=gated)


def _sinks_only_gate(module: nn.Module, call: Call) -> bool:
    """Whether the family's eager attention gives a lone key all weight, however low its score."""
    eager = eager_attention(module)
    if eager is None or any(weight.is_meta for weight in module.parameters(recurse=False)):
        return False
    q, k, v = (torch.ones_like(x[:, :, :1]) for x in (call.q, call.k, call.v))
    options = call.options | {"scaling": 100 / q.shape[-1]}
    _, weights = eager(module, q, -k, v, None, **options)
    return bool(weights.min() > 0.5)


def _rotation_between(
    before: Tensor, after: Tensor, ropes: Mapping[str, nn.Module], layer_type: str | None
) -> Heads:
    """Which of `ropes` rotated a query [H, D] from position 0 to `POSITION`, and how."""
    count, size = before.shape
    unrotated = Heads(count, size)
    change = (after - before).norm()
    if change <= 1e-3 * before.norm():
        return unrotated
    errors = {}
    for path, module in ropes.items():
        own_type = None if hasattr(module, "inv_freq") else layer_type
        if not hasattr(module, inv_freq_name(own_type)):
            continue
        heads = Heads(count, size, path, own_type)
        angles = POSITION * frequencies_of(module, own_type, POSITION + 1).cpu()
        error = math.inf
        if 2 * len(angles) <= size:
            layout, error = closest_layout(before, after, angles)
            if error <= 0.04 * change:
                heads = replace(heads, layout=layout)
        errors[heads] = error
    return min(errors, key=errors.__getitem__, default=unrotated)


AttentionInterface.register(IMPLEMENTATION, _note_the_call)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
