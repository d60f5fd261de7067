"""`attention_layers`: the one description of a live model, which every patch, probe and training function uses.

What no config says is learned by running the model on three tokens. Two sequences stand at different positions, and
fixed values replace the output of each projection, so a layer's queries differ between them only by their rotation.
A third sequence is like the first, except for what attention gives its padding.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from kit.attention.interface import SPAN_STOP, build_call, chooses_keys, span_mask
from kit.errors import KitError, as_list, check_index
from kit.internals import eager_attention, forward_slot, has_hooks, is_partitioned, no_hooks
from kit.kernels.sdpa import fuses_grouped_heads, has_fused_kernel
from kit.model.changes import (
    Bound,
    all_or_nothing,
    evaluating,
    implementation_attributes,
    set_attributes,
    snapshot,
)
from kit.model.parts import (
    attention_modules,
    find_decoder,
    input_device,
    layer_stack,
    plain_attributes,
)
from kit.model.rope import RopeLayout, closest_layout, frequencies_of, inv_freq_name, rope_modules
from kit.rope.from_config import head_size

IMPLEMENTATION = "kit_short_pass"
POSITION = 5  # far enough that the fastest pairs rotate clearly, and within any trained length
Arguments = tuple[
    Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]
]  # q, k, v, the mask and the options
_CALLS: ContextVar[defaultdict[nn.Module, list[Arguments]]] = ContextVar("kit_short_pass_calls")


@dataclass(frozen=True)
class Heads:
    """One layer's queries, as its attention function gets them."""

    count: int
    size: int
    rope_module: str | None = None  # its name in the decoder, or None if nothing rotates
    layer_type: str | None = (
        None  # None where that module has one set of frequencies for all layers
    )
    layout: RopeLayout | None = (
        None  # None too where the rotation is not a plain one, as when a norm follows it
    )
    sparse: bool = False  # the model chooses each query's keys, and passes them as a dense mask
    gated: bool = (
        False  # the family applies its sinks to the output, and counts them in no attention weight
    )


@dataclass(frozen=True)
class Findings:
    refusal: str | None = None  # why the model cannot run on the kit's attention
    heads: Mapping[int, Heads] = field(default_factory=dict)
    causal: bool = True


_KNOWN: WeakKeyDictionary[nn.Module, tuple[object, Findings]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of a text decoder that has attention. `index` is its place in the decoder's list."""

    index: int
    module: nn.Module
    attention: nn.Module
    heads: Heads
    decoder: PreTrainedModel = field(repr=False)

    @property
    def window(self) -> int | None:
        """The size of the layer's sliding window or chunks."""
        cached = DynamicCache(config=self.decoder.config).layers
        types = getattr(self.decoder.config, "layer_types", None)
        # A layer that shares the keys of an earlier one of its type has no cache of its own.
        alike = [self.index, types.index(types[self.index])] if types else [self.index]
        windows = (
            getattr(cached[index], "sliding_window", None) for index in alike if index < len(cached)
        )
        return next(filter(None, windows), None)

    @property
    def rope(self) -> nn.Module | None:
        """The rotary module, or None in a NoPE layer. It is found by name, since `scale_rope` replaces it."""
        return (
            None
            if self.heads.rope_module is None
            else self.decoder.get_submodule(self.heads.rope_module)
        )

    def frequencies(self, length: int = 1) -> Tensor:
        """Each RoPE pair's frequency in a text of `length` tokens. The layer must have a `rope`."""
        return frequencies_of(
            self.decoder.get_submodule(self.heads.rope_module), self.heads.layer_type, length
        )


def attention_layers(model: nn.Module, chosen: int | Iterable[int] | None = None) -> list[Layer]:
    """The `chosen` layers in order, by default all that have attention. A negative index counts from the end.

    A hybrid's Mamba or linear layers have none. This refuses a model that cannot run on the kit's attention.
    """
    if (findings := inspect_attention(model)).refusal:
        raise KitError(findings.refusal)
    decoder, stack, modules = find_decoder(model), layer_stack(model), attention_modules(model)
    asked = modules if chosen is None else as_list(chosen)
    indices = sorted({check_index("layer", index, len(stack)) for index in asked})
    if not indices:
        raise KitError("layers is empty, so there is nothing to act on. Pass None for all of them.")
    if lacking := sorted(set(indices) - modules.keys()):
        raise KitError(
            f"Layer {lacking[0]} has no attention. The layers that have it are {list(modules)}."
        )
    return [
        Layer(index, stack[index], modules[index], findings.heads[index], decoder)
        for index in indices
    ]


def inspect_attention(model: nn.Module) -> Findings:
    """The pass runs again once the model has changed. A pass that fails is not remembered."""
    decoder, name = find_decoder(model), type(find_decoder(model)).__name__
    if not (modules := attention_modules(decoder)):
        return Findings(
            f"{name} has no attention that goes through transformers' attention interface."
        )
    if is_partitioned(decoder):  # it cannot run, so the config has to do
        return Findings(
            heads=dict.fromkeys(
                modules, Heads(decoder.config.num_attention_heads, head_size(decoder.config))
            )
        )
    known, structure = _KNOWN.get(decoder), _structure(decoder)
    if known is None or known[0] != structure:
        try:
            known = _KNOWN[decoder] = structure, _run(decoder, modules)
        except KitError as error:
            return Findings(str(error))
    return known[1]


def needs_kit_attention(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model's own SDPA would hold all scores there even with no mask, and the kit's can stand in."""
    config, like = find_decoder(model).config, torch.empty(0, device=device, dtype=dtype)
    heads = getattr(config, "num_attention_heads", None)
    is_plain = (getattr(config, "num_key_value_heads", None) or heads) == heads
    fused = has_fused_kernel(device, dtype) and (is_plain or fuses_grouped_heads(like))
    return (
        config._attn_implementation == "sdpa"
        and not fused
        and inspect_attention(model).refusal is None
    )


def _structure(decoder: PreTrainedModel) -> object:
    """What a change by hand could alter and the findings depend on. The kit's own patches alter none of it."""
    ignored = re.compile(
        "^_|training|rope_parameters|position_embeddings|use_cache|gradient_checkpointing"
    )
    structure: list[object] = [
        repr(item) for item in vars(decoder.config).items() if not ignored.search(item[0])
    ]
    for module in decoder.modules():
        own = vars(module).get(forward_slot(module))
        structure += [
            type(module).forward,
            None if isinstance(own, Bound) else getattr(own, "__code__", None),
        ]
        if "rope_type" not in vars(module):
            structure += [
                item
                for item in plain_attributes(module).items()
                if item[0] != "gradient_checkpointing"
            ]
            structure += [weight.shape for weight in module.parameters(recurse=False)]
    return structure


@all_or_nothing
def _run(model: PreTrainedModel, modules: Mapping[int, nn.Module]) -> Findings:
    restore, name = snapshot(model), type(model).__name__
    calls, used = defaultdict[nn.Module, list[Arguments]](list), {}
    token = _CALLS.set(calls)
    try:
        _prepare(model, modules, calls)
        for path, module in rope_modules(model).items():
            module.register_forward_hook(lambda module, *_, path=path: used.update({path: module}))
        mask = torch.tensor([[0, 1, 1]] * 3, device=input_device(model))
        positions = torch.tensor([[0] * 3, [POSITION] * 3, [0] * 3], device=mask.device)
        with evaluating(model):
            hidden = model(
                input_ids=mask * 0, attention_mask=mask, position_ids=positions, use_cache=False
            )[0]
            found = _conclude(model, modules, calls, used)
    except (KitError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # whatever a family's own code makes of a mask that it does not know
        raise KitError(f"{name} does not run on the kit's attention: {error!r:.200}") from error
    finally:
        restore()
        _CALLS.reset(token)
    if found.refusal is None and _padding_leaks(hidden):
        leak = f"{name} lets padding reach real tokens, so the kit's attention would change its results."
        return replace(found, refusal=leak)
    return found


def _prepare(
    decoder: PreTrainedModel, modules: Mapping[int, nn.Module], calls: Collection[nn.Module]
) -> None:
    """Take off hooks and patches, and put in fixed values."""

    def fixed(_: nn.Module, __: object, out: Tensor) -> Tensor:
        return torch.arange(out.shape[-1]).square().sin().to(out).expand_as(out).clone()

    def fixed_until_called(
        attention: nn.Module, projection: nn.Module, args: object, out: Tensor
    ) -> Tensor:
        """Trained queries may be next to nothing in the channels that rotate, as in the last layers of Pythia."""
        return out if attention in calls else fixed(projection, args, out)

    for module in decoder.modules():
        # A user's hooks must not see this pass. Those of a streamed layer bring its weights.
        if has_hooks(module) and (
            module is decoder or not any(weight.is_meta for weight in module.parameters())
        ):
            vars(module).update(no_hooks())
    for module in modules.values():
        for projection in (part for part in module.modules() if hasattr(part, "in_features")):
            projection.register_forward_hook(partial(fixed_until_called, module))
        if isinstance(vars(module).get(slot := forward_slot(module)), Bound):
            setattr(module, slot, Bound(type(module).forward, module))
    decoder.get_input_embeddings().register_forward_hook(
        fixed
    )  # a padding token's embedding may be zero
    set_attributes(implementation_attributes(decoder, IMPLEMENTATION))


def _note_the_call(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: object,
) -> tuple[Tensor, None]:
    _CALLS.get()[module].append((q, k, v, attention_mask, options))
    out = v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
    out[2, 0] = 10
    return out, None


def _padding_leaks(hidden: Tensor) -> bool:
    """No two implementations agree on the output for a query that sees no key, so it must reach no real token."""
    plain, disturbed = hidden[0, -1].float(), hidden[2, -1].float()
    return bool(
        (disturbed - plain).norm() > max(1e-3, 16 * torch.finfo(hidden.dtype).eps) * plain.norm()
    )


def _conclude(
    decoder: PreTrainedModel,
    modules: Mapping[int, nn.Module],
    calls: Mapping[nn.Module, list[Arguments]],
    ropes: Mapping[str, nn.Module],
) -> Findings:
    heads, refusals, types = {}, [], getattr(decoder.config, "layer_types", None) or []
    for index, module in modules.items():
        name, made = type(module).__name__, calls[module]
        if not made and index >= decoder.config.num_hidden_layers:
            return Findings(
                f"The model never runs its layer {index}. Set config.num_hidden_layers to include it."
            )
        # Differential attention calls twice with the same queries and keys, so one set of weights describes both.
        if len({(id(q), id(k)) for q, k, *_ in made}) != 1:
            return Findings(
                f"{name} attends {len(made)} times in a pass, where the kit expects once."
            )
        q, k, v, mask, options = made[0]
        if not (
            getattr(module, "is_causal", True)
            if options.get("is_causal") is None
            else options["is_causal"]
        ):
            return Findings(
                f"This {name} is not causal: it lets a token see later ones.", causal=False
            )
        own = {path: rope for path, rope in ropes.items() if rope in module.children()}
        described = _describe(
            q[:2, :, -1].float().cpu(), own or ropes, types[index] if index < len(types) else None
        )
        gated = options.get("s_aux") is not None and _sinks_only_gate(module, q, k, v, options)
        heads[index] = replace(described, sparse=chooses_keys(options), gated=gated)
        try:
            build_call(module, q, k, v, mask, options)
        except KitError as error:
            refusals.append(str(error))
        as_given = (
            isinstance(mask, Tensor)
            and mask.dtype == torch.int32
            and mask.shape == (3, 1, 3, SPAN_STOP + 1)
        )
        if not (as_given or heads[index].sparse):
            refusals.append(
                f"{name} builds a mask of its own, which the kit's attention does not support."
            )
    return Findings(next(iter(refusals), None), heads)


def _sinks_only_gate(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, object]
) -> bool:
    """Whether the family's eager attention gives a lone key all the weight, however low its score."""
    eager = eager_attention(module)
    if eager is None or any(weight.is_meta for weight in module.parameters(recurse=False)):
        return False
    q, k, v = (torch.ones_like(x[:, :, :1]) for x in (q, k, v))
    _, weights = eager(module, q, -k, v, None, **{**options, "scaling": 100 / q.shape[-1]})
    return bool(weights.min() > 0.5)


def _describe(q: Tensor, ropes: Mapping[str, nn.Module], layer_type: str | None) -> Heads:
    """`q` [2, H, D] is one query at position 0 and at `POSITION`, and `ropes` are the modules that may rotate it."""
    (before, after), (_, count, size) = q, q.shape
    if (change := (after - before).norm()) <= 1e-3 * before.norm():
        return Heads(count, size)
    errors = {}
    for path, module in ropes.items():
        if hasattr(
            module, inv_freq_name(own_type := None if hasattr(module, "inv_freq") else layer_type)
        ):
            angles = POSITION * frequencies_of(module, own_type, POSITION + 1).cpu()
            layout, error = (
                closest_layout(before, after, angles)
                if 2 * len(angles) <= size
                else (None, math.inf)
            )
            errors[
                Heads(count, size, path, own_type, layout if error <= 0.04 * change else None)
            ] = error
    return min(errors, key=errors.__getitem__, default=Heads(count, size))


AttentionInterface.register(IMPLEMENTATION, _note_the_call)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
