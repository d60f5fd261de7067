"""The rotary embeddings of a live model."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kit.errors import KitError, check_choice
from kit.internals import forward_slot, rope_functions
from kit.kernels import reference
from kit.kernels.dispatch import PAIRINGS
from kit.model.changes import Attribute, Bound, forward_attributes
from kit.model.parts import find_decoder, layer_stack
from kit.rope.from_config import (
    FULL_ATTENTION,
    default_layer_type,
    rope_of,
    rope_parameters_by_type,
)
from kit.rope.spec import RopeSpec

BY_LENGTH = (
    "dynamic",
    "longrope",
)  # the scalings whose frequencies depend on the length of the text


@dataclass(frozen=True)
class RopeLayout:
    """Which channels of a head rotate together, and in which direction."""

    pairing: str = "halves"
    offset: int = 0  # multi-head latent attention keeps its rotating channels last
    sign: int = 1

    def rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        """Rotate `x` [B, H, T, D] further by `angles` [B or 1, T, pairs]."""
        rotated = reference.rope(
            x[..., self.offset :], angles.cos(), angles.sin() * self.sign, pairing=self.pairing
        )
        return torch.cat([x[..., : self.offset], rotated], dim=-1) if self.offset else rotated


def closest_layout(before: Tensor, after: Tensor, angles: Tensor) -> tuple[RopeLayout, float]:
    """The layout under which `angles` [pairs] best rotate `before` [..., D] into `after`, and the remaining error."""
    before, after = (x.reshape(1, -1, 1, x.shape[-1]) for x in (before, after))
    options = itertools.product(PAIRINGS, (0, before.shape[-1] - 2 * len(angles)), (1, -1))
    layouts = itertools.starmap(RopeLayout, options)
    errors = {
        layout: float((layout.rotate(before, angles[None, None]) - after).norm())
        for layout in layouts
    }
    return min(errors.items(), key=lambda item: item[1])


def rope_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that turn positions into angles, by their names in the text decoder."""
    modules = find_decoder(model).named_modules()
    return {
        path: module for path, module in modules if "rope_type" in vars(module) and module._buffers
    }


def find_rope(model: nn.Module, layer_type: str | None = None) -> tuple[nn.Module, str | None]:
    """The rotary module, and the layer type to pass to it, which is None where it has one set of frequencies.

    `layer_type` is by default the only one that rotates, or else full attention.
    """
    decoder = find_decoder(model)
    if (module := next(iter(rope_modules(decoder).values()), None)) is None:
        raise KitError(f"{type(decoder).__name__} has no rotary embedding module.")
    if layer_type is not None:
        check_choice(
            "layers",
            layer_type,
            sorted(set(getattr(decoder.config, "layer_types", None) or [FULL_ATTENTION])),
        )
    if hasattr(module, "inv_freq"):
        return module, None
    if not hasattr(
        module, inv_freq_name(wanted := layer_type or default_layer_type(decoder.config))
    ):
        others = [
            name
            for name in rope_parameters_by_type(decoder.config)
            if hasattr(module, inv_freq_name(name))
        ]
        raise KitError(
            f"{type(decoder).__name__} has no rotary embedding for {wanted!r} layers, only for {others}."
        )
    return module, wanted


def inv_freq_name(layer_type: str | None) -> str:
    return f"{layer_type}_inv_freq" if layer_type else "inv_freq"


def frequencies_of(module: nn.Module, layer_type: str | None, length: int = 1) -> Tensor:
    """Each pair's frequency in radians per token, in fp32, as the rotary `module` computes it for `length` tokens."""
    if follows_length(module):
        module = type(module)(module.config)
        rope_tables(module, layer_type, length - 1)
    return getattr(module, inv_freq_name(layer_type)).float()


def rope_tables(module: nn.Module, layer_type: str | None, position: int) -> list[Tensor]:
    """What a rotary `module` on the CPU makes of one position: for most families, cos and sin."""
    tables = module(torch.zeros(1), torch.tensor([[position]]), *filter(None, [layer_type]))
    return [tables] if isinstance(tables, Tensor) else list(tables)


def model_rope(model: nn.Module, layer_type: str | None = None) -> RopeSpec:
    """The rotary embedding that `model` has now, in the layers that `find_rope` chooses. It needs no weights."""
    config = find_decoder(model).config
    if not rope_modules(model) and vars(config).get(
        "rotary_dim"
    ):  # GPT-J and CodeGen keep a fixed table of angles
        return RopeSpec(
            "default", 1e4, 1.0, config.rotary_dim, "adjacent", config.max_position_embeddings
        )
    module, layer_type = find_rope(model, layer_type)
    pairs = len(getattr(module, inv_freq_name(layer_type)))
    return rope_of(
        module.config, layer_type, pairing=weight_pairing(model, module, layer_type), pairs=pairs
    )


def weight_pairing(model: nn.Module, module: nn.Module, layer_type: str | None) -> str:
    """How the channels that leave the query projection are paired. No config says, so this asks the family's code."""
    decoder, module = find_decoder(model), type(module)(module.config)
    functions = next(filter(None, map(rope_functions, layer_stack(decoder).modules())), {})
    # DeepSeek-V3 and its kin call one of two functions, as their config says.
    interleaved = getattr(decoder.config, "rope_interleave", False)
    names = sorted(functions, key=lambda name: ("interleave" in name) != interleaved)
    angles = frequencies_of(module, layer_type)
    probe = torch.linspace(1, 2, 2 * len(angles)).view(1, 1, 1, -1)

    def rotated(position: int) -> Tensor:
        rotate, tables = functions[names[0]], rope_tables(module, layer_type, position)
        try:
            return rotate(probe, probe, *tables)[0].flatten()
        except (
            TypeError,
            RuntimeError,
        ):  # some families rotate the queries and the keys in separate calls
            return rotate(probe, *tables).flatten()

    try:
        before, after = rotated(0), rotated(1)
    except Exception as error:  # the family's own code may raise anything
        raise KitError(
            f"{type(decoder).__name__} rotates in a way that the kit cannot probe."
        ) from error
    order = before.argsort()  # the probe's values rise, so this undoes any reordering of channels
    return closest_layout(before[order], after[order], angles)[0].pairing


def rope_kinds(model: nn.Module) -> set[str]:
    return {kind for module in rope_modules(model).values() for kind in _kinds(module)}


def exact_rope_attributes(model: nn.Module) -> list[Attribute]:
    """The attributes that protect a model's rotary modules from two of transformers' bugs.

    `model.to(torch.bfloat16)` rounds its frequencies, which ruins far positions. And under dynamic or longrope scaling,
    a text's angles depend on the longest text of its batch, or on an earlier call.
    """
    attributes: list[Attribute] = []
    for module in rope_modules(model).values():
        attributes.append((module, "_apply", Bound(_apply_in_fp32, module)))
        if any(buffer.dtype in (torch.float16, torch.bfloat16) for buffer in module.buffers()):
            for name, exact in type(module)(module.config).named_buffers():
                attributes.append((module, name, exact.to(module.get_buffer(name).device)))
        if follows_length(module) and (
            forward_slot(module) != "forward" or "forward" not in vars(module)
        ):
            attributes += forward_attributes(module, _forward_each_text)
    return attributes


def follows_length(module: nn.Module | None) -> bool:
    return module is not None and not _kinds(module).isdisjoint(BY_LENGTH)


def _kinds(module: Any) -> set[str]:
    return set(
        module.rope_type.values() if isinstance(module.rope_type, dict) else [module.rope_type]
    )


def _apply_in_fp32(
    module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """`module.to(...)`, which follows a change of device but not of dtype."""
    return type(module)._apply(
        module, lambda x: convert(x) if x.is_meta else x.to(convert(x).device), recurse
    )


def _forward_each_text(
    module: nn.Module, x: Tensor, position_ids: Tensor, *args: object, **kwargs: object
) -> Any:
    """The module's own `forward`, for each row of the batch alone, with no memory of other rows or calls."""
    # In transformers 5.17, a longrope module with several layer types fails on its second long text.
    remembers, tables = "dynamic" in _kinds(module) or isinstance(module.rope_type, dict), []
    for row in position_ids.split(1, dim=-2):
        alone = type(module)(module.config).to(x.device) if remembers else module
        tables.append(type(module).forward(alone, x, row, *args, **kwargs))
    return (
        torch.cat(tables)
        if isinstance(tables[0], Tensor)
        else tuple(map(torch.cat, zip(*tables, strict=True)))
    )
