"""`scale_rope`: new rotary modules, and a config that saves them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kit.config.empty_model import empty_model, run_on_meta
from kit.errors import KitError, warn_user
from kit.internals import ATTENTION_KEY, is_partitioned, quietly
from kit.model.changes import Attribute, all_or_nothing, edited_config
from kit.model.layers import inspect_attention
from kit.model.parts import find_decoder, find_outer, input_device, layer_stack
from kit.model.rope import find_rope, frequencies_of, model_rope, rope_modules
from kit.patches.patch import (
    REMAP_POSITIONS,
    SCALE_ROPE,
    Patch,
    active_patches,
    suspended,
    undo_named,
)
from kit.rope.from_config import (
    FULL_ATTENTION,
    TRAINED_LENGTH,
    head_size,
    rope_of,
    rope_parameters_by_type,
    supported_length,
)
from kit.rope.spec import MSCALES, PARAMETERS, RopeSpec, scaled_rope

# The keys of one scaling, which another replaces. Any others in `rope_parameters` describe the model, and stay.
SCALING_KEYS = {"type", "factor", "finetuned", TRAINED_LENGTH}.union(MSCALES, *PARAMETERS.values())


class RopePatch(Patch):
    """`rope` is the rotary embedding that the patch gives the model."""

    rope: RopeSpec


@all_or_nothing
def scale_rope(
    model: nn.Module,
    kind: str,
    *,
    factor: float | None = None,
    length: int | None = None,
    layers: str | None = None,
    alone: bool = False,
    **params: object,
) -> RopePatch:
    """Scale the rotary embedding of `model` from its unscaled frequencies, to `factor` times its trained length.

    `kind` is "linear", "ntk", "dynamic", "yarn", "llama3" or "longrope"; "default", with `rope_theta=`; or
    "stretch", with `stretch=`, a number for each pair or a dict for some. `length` may stand in for `factor`.
    `params` are named as in transformers. Where each layer type has its own rotary embedding, `layers` names the
    type to scale, by default "full_attention". The config follows, so saving the model saves the scaling.
    A scaling and a remapping stack, unless `alone=True` undoes the remapping.
    """
    patch = rope_patch(model, kind, factor=factor, length=length, layers=layers, **params)
    with suspended(model, SCALE_ROPE):
        own, claimed = model_rope(model, layers), supported_length(find_decoder(model).config)
    if own.kind != "default":
        warn_user(f"This replaces the checkpoint's own {own.label} scaling.")
    elif claimed > own.trained_length and "rope_theta" not in params:
        message = (
            f"This checkpoint was extended from {own.trained_length:,} to {claimed:,} tokens, probably by a larger "
            f"theta, so this scales its theta of {own.theta:,.0f} further. To start from another, pass rope_theta=."
        )
        warn_user(message)
    undo_named(model, REMAP_POSITIONS if alone else None)
    return patch._apply()


@all_or_nothing
def rope_patch(
    model: nn.Module,
    kind: str,
    *,
    length: int | None = None,
    layers: str | None = None,
    **params: Any,
) -> RopePatch:
    """The patch of `scale_rope`, checked but not applied until a `with` block enters it."""
    with suspended(model, SCALE_ROPE):
        layer_type, own = _layer_type_to_scale(model, layers), model_rope(model, layers)
        rope = scaled_rope(own, kind, length=length, **params)
        length = round(rope.trained_length * rope.factor) if length is None else int(length)
        changes = _config_changes(find_decoder(model).config, layer_type, rope, length)
        details = {"scaling": f"{kind} x{rope.factor:g}", "theta": f"{rope.theta:,.10g}"}
        details["length"] = f"{rope.trained_length:,} to {length:,}"
        patch = _as_patch(
            model, rope, changes, details | ({"layers": layer_type} if layer_type else {})
        )
    with patch:
        _check_frequencies(model, layer_type, rope, new_theta=rope.theta != own.theta)
    return patch


def active_changes(model: nn.Module) -> dict[str, object] | None:
    """The config values that the active scaling has set, which `saved_rope_patch` takes."""
    return next(
        (dict(patch._config) for patch in active_patches(model) if patch.name == SCALE_ROPE), None
    )


@all_or_nothing
def saved_rope_patch(model: nn.Module, changes: Mapping[str, object]) -> RopePatch:
    """The patch again, not yet applied, from the config values that it had set."""
    if unknown := changes.keys() - {
        "rope_parameters",
        "max_position_embeddings",
        "head_dim",
        TRAINED_LENGTH,
    }:
        raise KitError(f"{unknown.pop()!r} is not a setting of a RoPE scaling.")
    with suspended(model, SCALE_ROPE):
        config = edited_config(old := find_decoder(model).config, changes)
        before = rope_parameters_by_type(old)
        changed = (
            name for name, now in rope_parameters_by_type(config).items() if now != before.get(name)
        )
        own = model_rope(model, layer_type := next(changed, None))
        rope = rope_of(config, layer_type, pairing=own.pairing, pairs=own.pairs)
        return _as_patch(model, rope, changes, {"scaling": rope.label})


@all_or_nothing
def checkpoint_rope(model: nn.Module, layer_type: str | None = None) -> RopeSpec:
    """The rotary embedding of `model` without `scale_rope`."""
    with suspended(model, SCALE_ROPE):
        return model_rope(model, layer_type)


def _layer_type_to_scale(model: nn.Module, asked: str | None) -> str | None:
    """The key of `rope_parameters` to change, or None where all layers share one set."""
    decoder, name = find_decoder(model), type(find_decoder(model)).__name__
    types = getattr(decoder.config, "layer_types", None) or [FULL_ATTENTION] * len(
        layer_stack(model)
    )
    _, layer_type = find_rope(model, asked)
    if not is_partitioned(decoder) and (heads := inspect_attention(model).heads):
        rotating = {types[index] for index in heads if heads[index].rope_module}
    else:  # Falcon with ALiBi, for one, has a rotary module and never uses it
        try:
            rotating = set(
                itertools.compress(
                    types, run_on_meta(empty_model(find_outer(model).config)).rotates
                )
            )
        except KitError:
            return layer_type
    if not rotating:
        raise KitError(
            f"{name} has no rotary embedding in any layer, so there is nothing to scale."
        )
    if (wanted := asked or layer_type) and wanted not in rotating:
        raise KitError(
            f"The {wanted} layers of {name} have no rotary embedding. Pass layers={min(rotating)!r}."
        )
    if asked and layer_type is None and len(rotating) > 1:
        raise KitError(
            f"All layers of {name} share one rotary embedding. Leave layers out to scale it."
        )
    return layer_type


@torch.inference_mode(False)
def _as_patch(
    model: nn.Module, rope: RopeSpec, changes: Mapping[str, object], details: Mapping[str, str]
) -> RopePatch:
    with quietly():  # a length is whole, so with a factor such as 1.3 transformers would warn that the two disagree
        attributes = list(_differences(find_decoder(model), changes))
    patch = RopePatch(SCALE_ROPE, model, attributes=attributes, config=changes, details=details)
    patch.rope = rope
    return patch


def _differences(decoder: PreTrainedModel, changes: Mapping[str, object]) -> Iterator[Attribute]:
    """What a decoder built from the changed config would have in place of this one's.

    That is its rotary modules, and any number that follows from them, such as DeepSeek's softmax scale.
    """
    buildable = {
        ATTENTION_KEY: "eager",
        "dtype": torch.float32,
    }  # `save_pretrained` leaves the dtype as a string
    with torch.device("meta"):
        configs = (edited_config(decoder.config, {**buildable, **some}) for some in ({}, changes))
        old, new = (dict(type(decoder)(config).named_modules()) for config in configs)
    ropes = rope_modules(decoder)
    for path, module in decoder.named_modules():
        if path in ropes:
            parent, _, name = path.rpartition(".")
            yield (
                decoder.get_submodule(parent),
                name,
                type(module)(new[path].config).to(input_device(decoder)),
            )
        elif path in new:
            for name, value in vars(new[path]).items():
                if isinstance(value, int | float) and value != vars(old[path]).get(name):
                    yield module, name, value


def _check_frequencies(
    model: nn.Module, layer_type: str | None, rope: RopeSpec, *, new_theta: bool
) -> None:
    """Refuse a family whose own code does not turn the scaled config into the frequencies that were asked for."""
    modules, length = list(rope_modules(model).values()), 2 * rope.trained_length
    wanted = (
        torch.tensor(rope.frequencies(length), dtype=torch.float32).sort().values
    )  # some families reorder pairs
    for module in (
        modules if new_theta else modules[:1]
    ):  # the others may each have a theta of their own
        got = frequencies_of(module, layer_type, length).cpu().sort().values
        if got.shape != wanted.shape or not torch.allclose(got, wanted, rtol=1e-3, atol=0):
            raise KitError(
                f"{type(find_decoder(model)).__name__} does not follow this scaling. Try linear or yarn."
            )


def _config_changes(
    config: PreTrainedConfig, layer_type: str | None, rope: RopeSpec, length: int
) -> dict[str, object]:
    """The config values for `rope`, or for an equivalent where this family's config cannot hold its kind."""
    has_two_sets = rope.params.get("short_factor") != rope.params.get("long_factor")
    if has_two_sets and config.model_type == "phimoe":
        raise KitError("transformers' PhiMoE never uses long_factor. Try yarn or stretch.")
    own = rope_parameters_by_type(config)[layer_type]
    kept = {key: value for key, value in own.items() if key not in SCALING_KEYS}
    if "llama_4_scaling_beta" in own:  # this scale on the queries counts in trained lengths
        kept[TRAINED_LENGTH] = own[TRAINED_LENGTH]
    for candidate in [rope] if rope.kind == "dynamic" else [rope, rope.as_longrope()]:
        parameters = kept | candidate.to_transformers(rope.width)
        if candidate.kind == "longrope":
            factors = ("attention_factor", *MSCALES)
            parameters |= dict.fromkeys(factors, candidate.attention_factor)
        # transformers starts dynamic scaling at max_position_embeddings.
        claimed = rope.trained_length if rope.kind == "dynamic" else length
        nested = (
            parameters if layer_type is None else config.rope_parameters | {layer_type: parameters}
        )
        changes = {"rope_parameters": nested, "max_position_embeddings": claimed}
        if vars(config).get("head_dim", 0) is None:  # transformers' scalings fail on None
            changes["head_dim"] = head_size(config)
        if hasattr(config, TRAINED_LENGTH) or (
            TRAINED_LENGTH not in parameters and claimed != rope.trained_length
        ):
            changes[TRAINED_LENGTH] = rope.trained_length
        if _kind_read_back(edited_config(config, changes), layer_type) == candidate.kind:
            return changes
    raise KitError(
        f"{type(config).__name__} cannot hold {rope.kind} scaling, so it could not be saved. Try ntk or yarn."
    )


def _kind_read_back(config: PreTrainedConfig, layer_type: str | None) -> str | None:
    with quietly():
        try:
            return rope_parameters_by_type(type(config).from_dict(config.to_dict()))[layer_type][
                "rope_type"
            ]
        except Exception:  # transformers' validators raise several classes
            return None
