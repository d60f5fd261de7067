"""What an edit knows about the pass that it runs in, and keeps for that pass's backward pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType

import torch
from torch import Tensor

from kit.errors import KitError
from kit.internals import in_backward_pass
from kit.kernels.unchanged import EDIT_CHANGED

_NUMBERS: ContextVar[Mapping["Passes", Tensor]] = ContextVar(
    "kit_text_numbers", default=MappingProxyType({})
)


@dataclass(frozen=True)
class Pass:
    tuned: int = 0  # how many tokens peft has put ahead of each row
    mask: Tensor | None = None  # the attention mask [B, T], where there are such tokens
    position_ids: Tensor | None = None  # which some families do not pass on to attention
    # Under activation checkpointing, a fingerprint of each edited layer's output.
    fingerprints: list[tuple[int, Tensor]] | None = None

    @property
    def origins(self) -> int | Tensor:
        """The first real token behind the tuned ones, in each row."""
        if self.mask is None:
            return self.tuned
        return self.tuned + self.mask[:, self.tuned :].byte().argmax(dim=1)


@dataclass(eq=False)
class Passes:
    """The layers of one patch share this."""

    compiled: Pass  # stands for every pass under torch.compile, which runs no hook of the kit's
    latest: Pass = Pass()
    to_repeat: list[tuple[int, Tensor]] = field(default_factory=list)

    @property
    def current(self) -> Pass:
        return self.compiled if torch.compiler.is_compiling() else self.latest

    @property
    def text_numbers(self) -> Tensor | None:
        """What `batch` is for each row, where a probe runs the user's texts in other batches."""
        return None if torch.compiler.is_compiling() else _NUMBERS.get().get(self)

    def start(self, new: Pass) -> None:
        self.latest = new
        self.to_repeat = []

    def go_back_to(self, earlier: Pass) -> None:
        """Prepare for activation checkpointing to run the layers of `earlier` again."""
        self.latest = earlier
        if earlier.fingerprints is not None:
            self.to_repeat += earlier.fingerprints

    def witness(self, layer: int, out: Tensor) -> None:
        """Note a layer's output, and refuse a backward pass in which it comes out differently."""
        fingerprints = self.current.fingerprints
        if fingerprints is None:
            return
        fingerprint = _fingerprint(out)
        if not in_backward_pass():
            fingerprints.append((layer, fingerprint))
            return
        known = [one for index, one in self.to_repeat if index == layer]
        tolerance = max(1e-5, 2 * torch.finfo(out.dtype).eps)  # another kernel may compute it now
        if known and not any(_is_close(one, fingerprint, tolerance) for one in known):
            raise KitError(EDIT_CHANGED)


@contextmanager
def numbering(edits: list[Passes], rows: Tensor) -> Iterator[None]:
    """Inside the block, these edits take row i of a batch for row `rows[i]` of the outer one."""
    numbers = dict(_NUMBERS.get())
    for passes in edits:
        numbers[passes] = numbered(numbers.get(passes), rows)
    token = _NUMBERS.set(numbers)
    try:
        yield
    finally:
        _NUMBERS.reset(token)


def numbered(numbers: Tensor | None, rows: Tensor) -> Tensor:
    """The `numbers` of `rows`. A single number serves every row."""
    if numbers is None:
        return rows
    return numbers.to(rows.device)[rows.clamp(max=len(numbers) - 1)]


def _fingerprint(out: Tensor) -> Tensor:
    """[B, H, Dv]: a sum over the tokens, with weights that do not repeat."""
    weights = torch.arange(out.shape[2], device=out.device).sin() + 0.5
    return (out.detach().float() * weights[:, None]).sum(dim=2).nan_to_num()


def _is_close(old: Tensor, new: Tensor, tolerance: float) -> bool:
    if old.shape != new.shape:
        return False
    return bool(((new - old).norm(dim=-1) <= tolerance * old.norm(dim=-1)).all())
