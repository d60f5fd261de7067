"""The rotary embeddings of a live model."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.errors import KitError
from kit.internals import forward_slot, rope_functions
from kit.kernels import reference
from kit.kernels.dispatch import PAIRINGS
from kit.model.changes import Attribute, Bound, forward_attributes
from kit.model.layer_choice import chosen_layer_type
from kit.model.parts import find_decoder, layer_stack
from kit.rope.from_config import (
    FULL_ATTENTION,
    default_layer_type,
    rope_of,
    rope_parameters_by_type,
)
from kit.rope.spec import RopeSpec

# The scalings whose frequencies depend on the length of the text.
BY_LENGTH = ("dynamic", "longrope")


@dataclass(frozen=True)
class RopeLayout:
    """Which channels of a head rotate together, and in which direction."""

    pairing: str = "halves"
    offset: int = 0  # multi-head latent attention keeps its rotating channels last
    sign: int = 1

    def rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        """Rotate `x` [B, H, T, D] further by `angles` [B or 1, T, pairs]."""
        cos, sin = angles.cos(), angles.sin() * self.sign
        rotated = reference.rope(x[..., self.offset :], cos, sin, pairing=self.pairing)
        return torch.cat([x[..., : self.offset], rotated], dim=-1) if self.offset else rotated


def closest_layout(before: Tensor, after: Tensor, angles: Tensor) -> tuple[RopeLayout, float]:
    """The layout in which `angles` [pairs] best turn `before` [..., D] into `after`; its error."""
    size = before.shape[-1]
    before = before.reshape(1, -1, 1, size)
    after = after.reshape(1, -1, 1, size)
    offsets = (0, size - 2 * len(angles))
    errors = {}
    for pairing, offset, sign in itertools.product(PAIRINGS, offsets, (1, -1)):
        layout = RopeLayout(pairing, offset, sign)
        errors[layout] = float((layout.rotate(before, angles[None, None]) - after).norm())
    return min(errors.items(), key=lambda item: item[1])


def rope_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that turn positions into angles, by their names in the text decoder."""
    modules = find_decoder(model).named_modules()
    return {path: module for path, module in modules if _is_rope(module)}


def _is_rope(module: nn.Module) -> bool:
    return "rope_type" in vars(module) and bool(module._buffers)


def find_rope(model: nn.Module, layer_type: str | None = None) -> tuple[nn.Module, str | None]:
    """The rotary module, and the layer type to pass it, or None if it has one set of frequencies.

    `layer_type` is by default the only one that rotates, or else full attention.
    """
    decoder = find_decoder(model)
    config = decoder.config
    name = type(decoder).__name__
    module = next(iter(rope_modules(decoder).values()), None)
    if module is None:
        raise KitError(f"{name} has no rotary embedding module.")
    if layer_type is not None:
        chosen_layer_type(layer_type, getattr(config, "layer_types", None) or [FULL_ATTENTION])
    if hasattr(module, "inv_freq"):
        return module, None
    wanted = layer_type or default_layer_type(config)
    if not hasattr(module, inv_freq_name(wanted)):
        types = rope_parameters_by_type(config)
        others = [other for other in types if hasattr(module, inv_freq_name(other))]
        raise KitError(f"{name} has no rotary embedding for {wanted!r} layers, only for {others}.")
    return module, wanted


def inv_freq_name(layer_type: str | None) -> str:
    return f"{layer_type}_inv_freq" if layer_type else "inv_freq"


def rebuilt(module: nn.Module) -> nn.Module:
    """A rotary module as its config makes it: in fp32, and with no memory of earlier calls."""
    return type(module)(module.config)


def frequencies_of(module: nn.Module, layer_type: str | None, length: int = 1) -> Tensor:
    """Each pair's fp32 radians per token, as the rotary `module` has them for `length` tokens."""
    if follows_length(module):
        module = rebuilt(module)
        rope_tables(module, layer_type, length - 1)  # this call updates its frequencies
    return getattr(module, inv_freq_name(layer_type)).float()


def rope_tables(module: nn.Module, layer_type: str | None, position: int) -> list[Tensor]:
    """What a rotary `module` on the CPU makes of one position: for most families, cos and sin."""
    of_type = [layer_type] if layer_type else []
    positions = torch.tensor([[position]])
    sections = getattr(module, "mrope_section", None)
    if sections:  # it has a position on each axis of a video, and those of a text are all alike
        positions = positions.expand(len(sections), 1, 1)
    tables = module(torch.zeros(1), positions, *of_type)
    return [tables] if isinstance(tables, Tensor) else list(tables)


def model_rope(model: nn.Module, layer_type: str | None = None) -> RopeSpec:
    """The RoPE that `model` has now in the layers that `find_rope` chooses. It needs no weights."""
    config = find_decoder(model).config
    # GPT-J and CodeGen keep a fixed table of angles.
    if not rope_modules(model) and vars(config).get("rotary_dim"):
        trained_length = config.max_position_embeddings
        return RopeSpec("default", 1e4, 1.0, config.rotary_dim, "adjacent", trained_length)
    module, layer_type = find_rope(model, layer_type)
    pairs = len(getattr(module, inv_freq_name(layer_type)))
    pairing = weight_pairing(model, module, layer_type)
    return rope_of(module.config, layer_type, pairing=pairing, pairs=pairs)


def weight_pairing(model: nn.Module, module: nn.Module, layer_type: str | None) -> str:
    """How the channels that leave the query projection are paired.

    No config says, so this tries the family's code.
    """
    decoder = find_decoder(model)
    module = rebuilt(module)
    angles = frequencies_of(module, layer_type)
    probe = torch.linspace(1, 2, 2 * len(angles)).view(1, 1, 1, -1)

    def rotated(position: int) -> Tensor:
        rotate = _family_rotation(decoder)
        tables = rope_tables(module, layer_type, position)
        try:
            return rotate(probe, probe, *tables)[0].flatten()
        except (TypeError, RuntimeError):  # some families rotate Q and K in separate calls
            return rotate(probe, *tables).flatten()

    try:
        before, after = rotated(0), rotated(1)
    except Exception as error:  # the family's own code may raise anything
        name = type(decoder).__name__
        raise KitError(f"{name} rotates in a way that the kit cannot probe.") from error
    order = before.argsort()  # the probe's values rise, so this undoes any reordering of channels
    layout, _ = closest_layout(before[order], after[order], angles)
    return layout.pairing


def _family_rotation(decoder: PreTrainedModel) -> Callable[..., Tensor]:
    """The function with which the first layer that has one rotates its queries and keys."""
    # DeepSeek-V3 and its kin call one of two functions, as their config says.
    interleaved = getattr(decoder.config, "rope_interleave", False)
    for module in layer_stack(decoder).modules():
        functions = rope_functions(module)
        if functions:
            best = min(functions, key=lambda name: ("interleave" in name) != interleaved)
            return functions[best]
    raise LookupError("No layer calls a function that rotates.")


def rope_kinds(model: nn.Module) -> set[str]:
    return {kind for module in rope_modules(model).values() for kind in _kinds(module)}


def exact_rope_attributes(model: nn.Module) -> list[Attribute]:
    """The attributes that protect a model's rotary modules from two of transformers' bugs.

    `model.to(torch.bfloat16)` rounds its frequencies, which ruins far positions. And under dynamic
    or longrope scaling, a text's angles depend on the longest text of its batch, or on an earlier
    call.
    """
    attributes: list[Attribute] = []
    for module in rope_modules(model).values():
        attributes.append((module, "_apply", Bound(_apply_in_fp32, module)))
        if any(buffer.dtype in (torch.float16, torch.bfloat16) for buffer in module.buffers()):
            for name, exact in rebuilt(module).named_buffers():
                attributes.append((module, name, exact.to(module.get_buffer(name).device)))
        has_own_forward = forward_slot(module) == "forward" and "forward" in vars(module)
        if follows_length(module) and not has_own_forward:
            attributes += forward_attributes(module, _forward_each_text)
    return attributes


def follows_length(module: nn.Module | None) -> bool:
    return module is not None and not _kinds(module).isdisjoint(BY_LENGTH)


def _kinds(module: nn.Module) -> set[str]:
    kind = vars(module)["rope_type"]
    return set(kind.values()) if isinstance(kind, dict) else {kind}


def _apply_in_fp32(
    module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """`module.to(...)`, which follows a change of device but not of dtype."""

    def move(x: Tensor) -> Tensor:
        return convert(x) if x.is_meta else x.to(convert(x).device)

    return type(module)._apply(module, move, recurse)


def _forward_each_text(
    module: nn.Module, x: Tensor, position_ids: Tensor, *args: object, **kwargs: object
) -> Tensor | tuple[Tensor, ...]:
    """The module's own `forward` for each row alone, with no memory of other rows or calls."""
    # In transformers 5.17, a longrope module with several layer types fails on a second long text.
    remembers = "dynamic" in _kinds(module) or isinstance(module.rope_type, dict)
    tables = []
    for row in position_ids.split(1, dim=-2):
        alone = rebuilt(module).to(x.device) if remembers else module
        tables.append(type(module).forward(alone, x, row, *args, **kwargs))
    if isinstance(tables[0], Tensor):
        return torch.cat(tables)
    return tuple(torch.cat(rows) for rows in zip(*tables, strict=True))
