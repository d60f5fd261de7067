"""The rotary embeddings of a live model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kit.config.from_transformers import FULL_ATTENTION, rope_of, rope_parameters_by_type
from kit.config.rope import RopeSpec
from kit.errors import KitError
from kit.kernels import reference
from kit.model.changes import Attribute, Bound, forward_attributes
from kit.model.parts import find_decoder, forward_slot

BY_LENGTH = ("dynamic", "longrope")  # the scalings whose frequencies depend on the length of the text


@dataclass(frozen=True)
class Layout:
    """Which channels of a head rotate together, as the attention function gets them, and in which direction."""

    pairing: str = "halves"
    offset: int = 0  # multi-head latent attention keeps its rotating channels last
    sign: int = 1

    def rotate(self, x: Tensor, angles: Tensor, rope: Callable[..., Tensor] = reference.rope) -> Tensor:
        """Turn `x` [B, H, T, D] further by `angles` [B or 1, T, pairs]."""
        rotated = rope(x[..., self.offset :], angles.cos(), angles.sin() * self.sign, pairing=self.pairing)
        return torch.cat([x[..., : self.offset], rotated], dim=-1) if self.offset else rotated


@dataclass(frozen=True)
class Rotary:
    """One set of frequencies. It is found by name at each use, since `scale_rope` replaces the module."""

    decoder: Any
    path: str
    layer_type: str | None  # None where the module has one set for all layers

    @staticmethod
    def at(decoder: Any, path: str, layer_type: str | None) -> "Rotary | None":
        """The frequencies that the rotary module at `path` has for layers of `layer_type`, if any."""
        module = decoder.get_submodule(path)
        if hasattr(module, "inv_freq"):
            return Rotary(decoder, path, None)
        return Rotary(decoder, path, layer_type) if hasattr(module, f"{layer_type}_inv_freq") else None

    @staticmethod
    def of(model: Any, layer_type: str | None = None) -> "Rotary":
        """The model's rotary embedding for `layer_type`: by default its only one, or that of full attention."""
        decoder = find_decoder(model)
        types = list(rope_parameters_by_type(decoder.config))
        if (path := next(iter(rotary_modules(decoder)), None)) is None:
            raise KitError(f"{type(decoder).__name__} has no rotary embedding module.")
        wanted = layer_type or (types[0] if len(types) == 1 else FULL_ATTENTION)
        if (rotary := Rotary.at(decoder, path, wanted)) is None:
            others = [name for name in types if Rotary.at(decoder, path, name)]
            raise KitError(
                f"{type(decoder).__name__} has no rotary embedding for {wanted!r} layers, only for {others}."
            )
        return rotary

    @property
    def module(self) -> Any:
        return self.decoder.get_submodule(self.path)

    @property
    def kind(self) -> str:
        return self.module.rope_type if self.layer_type is None else self.module.rope_type[self.layer_type]

    @property
    def pairs(self) -> int:
        return len(self._buffer(self.module))

    def spec(self, pairing: str) -> RopeSpec:
        return rope_of(self.module.config, self.layer_type, pairing=pairing, pairs=self.pairs)

    def frequencies(self, length: int) -> Tensor:
        """Each pair's frequency in radians per token, in fp32, as the model computes it for `length` tokens."""
        module = self.module
        if self.kind in BY_LENGTH:
            self.tables(torch.tensor([[length - 1]]), module := type(module)(module.config))
        return self._buffer(module).float()

    def tables(self, positions: Tensor, module: Any = None) -> Any:
        """What the family's own code makes of `positions` [B, T] on the CPU: for most families, cos and sin."""
        module = module or type(self.module)(self.module.config)
        return module(torch.zeros(1), positions, *[self.layer_type] * bool(self.layer_type))

    def _buffer(self, module: Any) -> Tensor:
        return getattr(module, f"{self.layer_type}_inv_freq" if self.layer_type else "inv_freq")


def rotary_modules(model: Any) -> dict[str, Any]:
    """The modules that turn positions into angles, by their names in the text decoder."""
    modules = find_decoder(model).named_modules()
    return {path: module for path, module in modules if "rope_type" in vars(module) and module._buffers}


def rotary_kinds(model: Any) -> set[str]:
    return {kind for module in rotary_modules(model).values() for kind in _kinds(module)}


def exact_rotary_attributes(module: Any) -> list[Attribute]:
    """The attributes that protect one of transformers' rotary modules from two of its bugs.

    `model.to(torch.bfloat16)` rounds its frequencies, which ruins far positions. And under dynamic or longrope scaling,
    a text's angles depend on the longest text of its batch, or on an earlier call.
    """
    attributes: list[Attribute] = [(module, "_apply", Bound(_apply_in_fp32, module))]
    if any(buffer.dtype in (torch.float16, torch.bfloat16) for buffer in module.buffers()):
        fresh = dict(type(module)(module.config).named_buffers())
        attributes += [
            (module, name, fresh[name].to(old.device)) for name, old in module.named_buffers() if name in fresh
        ]
    if _kinds(module) & set(BY_LENGTH) and (forward_slot(module) != "forward" or "forward" not in vars(module)):
        attributes += forward_attributes(module, _forward_each_text)
    return attributes


def keep_rotary_exact(model: Any) -> None:
    """Protect the rotary modules of `model` permanently. Patches and probes protect any model's while they run."""
    for module in rotary_modules(model).values():
        for attribute in exact_rotary_attributes(module):
            setattr(*attribute)


def _kinds(module: Any) -> set[str]:
    return set(module.rope_type.values() if isinstance(module.rope_type, dict) else [module.rope_type])


def _apply_in_fp32(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """`module.to(...)`, which follows a change of device but not of dtype."""
    return type(module)._apply(module, lambda x: convert(x) if x.is_meta else x.to(convert(x).device), recurse)


def _forward_each_text(module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`, for each row of the batch alone, with no memory of other rows or calls."""
    # In transformers 5.17, a longrope module with several layer types fails on its second long text.
    remembers, tables = "dynamic" in _kinds(module) or isinstance(module.rope_type, dict), []
    for row in position_ids.split(1, dim=-2):
        alone = type(module)(module.config).to(x.device) if remembers else module
        tables.append(type(module).forward(alone, x, row, *args, **kwargs))
    return torch.cat(tables) if isinstance(tables[0], Tensor) else tuple(map(torch.cat, zip(*tables, strict=True)))
