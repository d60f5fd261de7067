"""`scale_rope`: new rotary modules, and a config that saves them."""

import itertools
from collections.abc import Iterator, Mapping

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
from kit.patches.rope_config import CONFIG_KEYS, config_changes
from kit.patches.stated_length import dynamic_length
from kit.rope.from_config import (
    FULL_ATTENTION,
    rope_of,
    rope_parameters_by_type,
    supported_length,
)
from kit.rope.spec import RopeSpec, scaled_rope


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
    """Scale the rotary embedding of `model` to `factor` times its trained length.

    The scaling starts from the unscaled frequencies. The config follows, so saving the model saves
    the scaling.

    Args:
        model: The model to patch.
        kind: "linear", "ntk", "dynamic", "yarn", "llama3" or "longrope"; "default", with
            `rope_theta=`; or "stretch", with `stretch=`, a number for each pair or a dict for some.
        factor: How many times its trained length the model is to read.
        length: That length in tokens, which may stand in for `factor`. It is also what the model
            states to lm-evaluation-harness, under "dynamic" by default at least four times the
            trained length.
        layers: Where each layer type has its own rotary embedding, the type to scale. By default
            it is "full_attention".
        alone: Undo any `remap_positions`. Otherwise the two stack.
        **params: The scaling's other parameters, named as in transformers.

    Returns:
        The active patch, whose `rope` describes the new rotary embedding.

    Example:
        >>> with kit.scale_rope(model, "yarn", factor=4) as patch:
        ...     kit.perplexity(model, ids)
        >>> patch.rope.factor
        4.0
    """
    patch = rope_patch(model, kind, factor=factor, length=length, layers=layers, **params)
    _warn_of_own_scaling(model, layers, theta_given="rope_theta" in params)
    if alone:
        undo_named(model, REMAP_POSITIONS)
    return patch._apply()


@all_or_nothing
def rope_patch(
    model: nn.Module,
    kind: str,
    *,
    factor: float | None = None,
    length: int | None = None,
    layers: str | None = None,
    **params: object,
) -> RopePatch:
    """The patch of `scale_rope`, checked but not applied until a `with` block enters it."""
    with suspended(model, SCALE_ROPE):
        layer_type = _layer_type_to_scale(model, layers)
        own = model_rope(model, layers)
        rope = scaled_rope(own, kind, factor=factor, length=length, **params)
        scaled = round(rope.trained_length * rope.factor) if length is None else int(length)
        changes = config_changes(find_decoder(model).config, layer_type, rope, scaled)
        details = {
            "scaling": f"{kind} x{rope.factor:g}",
            "theta": f"{rope.theta:,.10g}",
            "length": f"{rope.trained_length:,} to {scaled:,}",
        }
        if layer_type:
            details["layers"] = layer_type
        patch = _as_patch(model, rope, changes, details)
    if length is not None:
        patch._length = scaled
    with patch:
        _check_frequencies(model, layer_type, rope, new_theta=rope.theta != own.theta)
    return patch


def active_changes(model: nn.Module) -> dict[str, object] | None:
    """The config values that the active scaling has set, which `saved_rope_patch` takes."""
    for patch in active_patches(model):
        if patch.name == SCALE_ROPE:
            return dict(patch._config)
    return None


@all_or_nothing
def saved_rope_patch(model: nn.Module, changes: Mapping[str, object]) -> RopePatch:
    """The patch again, not yet applied, from the config values that it had set."""
    unknown = changes.keys() - CONFIG_KEYS
    if unknown:
        raise KitError(f"{min(unknown)!r} is not a setting of a RoPE scaling.")
    with suspended(model, SCALE_ROPE):
        old_config = find_decoder(model).config
        config = edited_config(old_config, changes)
        layer_type = _changed_layer_type(old_config, config)
        own = model_rope(model, layer_type)
        rope = rope_of(config, layer_type, pairing=own.pairing, pairs=own.pairs)
        return _as_patch(model, rope, changes, {"scaling": rope.label})


@all_or_nothing
def checkpoint_rope(model: nn.Module, layer_type: str | None = None) -> RopeSpec:
    """The rotary embedding of `model` without `scale_rope`."""
    with suspended(model, SCALE_ROPE):
        return model_rope(model, layer_type)


def _warn_of_own_scaling(model: nn.Module, layer_type: str | None, *, theta_given: bool) -> None:
    with suspended(model, SCALE_ROPE):
        own = model_rope(model, layer_type)
        claimed = supported_length(find_decoder(model).config)
    if own.kind != "default":
        warn_user(f"This replaces the checkpoint's own {own.label} scaling.")
    elif claimed > own.trained_length and not theta_given:
        warn_user(
            f"This checkpoint was extended from {own.trained_length:,} to {claimed:,} tokens, "
            f"probably by a larger theta, so this scales its theta of {own.theta:,.0f} further. "
            "To start from another, pass rope_theta=."
        )


def _changed_layer_type(old: PreTrainedConfig, new: PreTrainedConfig) -> str | None:
    before = rope_parameters_by_type(old)
    for layer_type, parameters in rope_parameters_by_type(new).items():
        if parameters != before.get(layer_type):
            return layer_type
    return None


def _layer_type_to_scale(model: nn.Module, asked: str | None) -> str | None:
    """The key of `rope_parameters` to change, or None where all layers share one set."""
    _, layer_type = find_rope(model, asked)
    rotating = _rotating_layer_types(model)
    if rotating is None:
        return layer_type
    name = type(find_decoder(model)).__name__
    if not rotating:  # Falcon with ALiBi, for one, has a rotary module and never uses it
        raise KitError(
            f"{name} has no rotary embedding in any layer, so there is nothing to scale."
        )
    wanted = layer_type if asked is None else asked
    if wanted is not None and wanted not in rotating:
        raise KitError(
            f"The {wanted} layers of {name} have no rotary embedding. Pass "
            f"layers={min(rotating)!r}."
        )
    if asked is not None and layer_type is None and len(rotating) > 1:
        raise KitError(
            f"All layers of {name} share one rotary embedding. Leave layers out to scale it."
        )
    return layer_type


def _rotating_layer_types(model: nn.Module) -> set[str] | None:
    """The types of the layers that rotate, or None if no pass can show them."""
    decoder = find_decoder(model)
    types = getattr(decoder.config, "layer_types", None)
    if not types:
        types = [FULL_ATTENTION] * len(layer_stack(model))
    heads = {} if is_partitioned(decoder) else inspect_attention(model).heads
    if heads:
        return {types[index] for index in heads if heads[index].rope_module}
    try:
        on_meta = run_on_meta(empty_model(find_outer(model).config))
    except KitError:
        return None
    return set(itertools.compress(types, on_meta.rotates))


@torch.inference_mode(False)
def _as_patch(
    model: nn.Module, rope: RopeSpec, changes: Mapping[str, object], details: Mapping[str, str]
) -> RopePatch:
    decoder = find_decoder(model)
    # A length is whole, so with a factor such as 1.3 transformers would warn that the two disagree.
    with quietly():
        attributes = list(_differences(decoder, changes))
    patch = RopePatch(SCALE_ROPE, model, attributes=attributes, config=changes, details=details)
    patch.rope = rope
    config = edited_config(decoder.config, changes)
    patch._length = dynamic_length(config) or config.max_position_embeddings
    return patch


def _differences(decoder: PreTrainedModel, changes: Mapping[str, object]) -> Iterator[Attribute]:
    """What a decoder built from the changed config would have in place of this one's.

    That is its rotary modules, and any number that follows, such as DeepSeek's softmax scale.
    """
    old = _empty_modules(decoder, {})
    new = _empty_modules(decoder, changes)
    ropes = rope_modules(decoder)
    for path, module in decoder.named_modules():
        if path in ropes:
            parent, _, name = path.rpartition(".")
            scaled = type(module)(new[path].config).to(input_device(decoder))
            yield decoder.get_submodule(parent), name, scaled
        elif path in new:
            for name, value in vars(new[path]).items():
                if isinstance(value, int | float) and value != vars(old[path]).get(name):
                    yield module, name, value


def _empty_modules(decoder: PreTrainedModel, changes: Mapping[str, object]) -> dict[str, nn.Module]:
    """The modules, by name and with no weights, of a decoder built with `changes` to its config."""
    # `save_pretrained` leaves the config's dtype as a string.
    buildable = {ATTENTION_KEY: "eager", "dtype": torch.float32}
    config = edited_config(decoder.config, {**buildable, **changes})
    with torch.device("meta"):
        return dict(type(decoder)(config).named_modules())


def _check_frequencies(
    model: nn.Module, layer_type: str | None, rope: RopeSpec, *, new_theta: bool
) -> None:
    """Refuse a family whose own code does not make the frequencies of `rope` from the config."""
    modules = list(rope_modules(model).values())
    if not new_theta:
        modules = modules[:1]  # the others may each have a theta of their own
    length = 2 * rope.trained_length
    # Both sides are sorted, because some families reorder the pairs.
    wanted = torch.tensor(rope.frequencies(length), dtype=torch.float32).sort().values
    for module in modules:
        got = frequencies_of(module, layer_type, length).cpu().sort().values
        if got.shape != wanted.shape or not torch.allclose(got, wanted, rtol=1e-3, atol=0):
            name = type(find_decoder(model)).__name__
            raise KitError(f"{name} does not follow this scaling. Try linear or yarn.")
