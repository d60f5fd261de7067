"""Finding out whether an edit lets later tokens change earlier ones, from one recorded call.

Every tensor here is [B, H, tokens, channels or keys], and they all end with the same tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kit.devices import keeping_random_state
from kit.patches.operations import Operation, Recording

TOKEN_AXIS = -2
DISTURBANCE = 3  # in standard deviations of a token's own values
LEAST_CHANGE = 1e-4  # relative to the size of a token's result
Outcome = Callable[..., Tensor]  # what the model goes on to use, given the edit's outputs


@dataclass(frozen=True)
class RecordedCall:
    """`inputs` are what the function got and may have written to, and `values` what they held."""

    recording: Recording
    inputs: Sequence[Tensor]
    values: Sequence[Tensor]
    outputs: Sequence[Tensor]
    outcome: Outcome

    @cached_property
    def keeps_tokens_apart(self) -> bool:
        """Whether the operations alone show that no token reads another. That saves any replay."""
        steps = self.recording.following(self.inputs)
        return all(_keeps_tokens_apart(operation, inputs) for operation, inputs in steps)

    def reads_later_tokens(self) -> bool:
        if self.keeps_tokens_apart:
            return False
        places = torch.arange(self._count, device=self.values[0].device)
        return any(self._reaches_others(places >= cut) for cut in _cuts(self._count))

    def reads_earlier_tokens(self) -> bool:
        if self.keeps_tokens_apart:
            return False
        places = torch.arange(self._count, device=self.values[0].device)
        return self._reaches_others(places < self._count // 2)

    @property
    def _count(self) -> int:
        return self.values[0].shape[TOKEN_AXIS]

    @cached_property
    def _unchanged(self) -> list[Tensor]:
        return self._replay(self.values)

    @cached_property
    def _disturbed(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [_disturbed(x, generator) for x in self.values]

    def _replay(self, values: Sequence[Tensor]) -> list[Tensor]:
        with keeping_random_state(values[0].device):
            return self.recording.replay(self.inputs, values, self.outputs)

    @torch.no_grad()
    def _reaches_others(self, changed: Tensor) -> bool:
        """Whether disturbing the tokens that `changed` marks alters the result for the others."""
        pairs = zip(self.values, self._disturbed, strict=True)
        values = [torch.where(_for(x, changed)[:, None], new, x) for x, new in pairs]
        try:
            before, after = self._unchanged, self._replay(values)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError):  # its shapes depend on the values
            return False
        if all(_same_elsewhere(old, new, changed) for old, new in zip(before, after, strict=True)):
            return False
        # A change may cancel out, as a shift of all keys or of a row of scores does in the softmax.
        old, new = (self.outcome(*outputs)[:, :, ~changed] for outputs in (before, after))
        rounding = 4 * torch.finfo(self.values[0].dtype).eps
        return _differ(old, new, max(LEAST_CHANGE, rounding))


def _same_elsewhere(old: Tensor, new: Tensor, changed: Tensor) -> bool:
    others = ~_for(old, changed)
    return old[:, :, others].equal(new[:, :, others])


def _keeps_tokens_apart(operation: Operation, inputs: list[Tensor]) -> bool:
    """`inputs` are those that depend on the tokens."""
    tensors = [*inputs, *operation.outputs]
    if any(x.ndim < 2 or x.shape[TOKEN_AXIS] != inputs[0].shape[TOKEN_AXIS] for x in tensors):
        return False
    if operation.writes and not set(map(id, operation.outputs)) <= set(map(id, inputs)):
        return False  # it writes into another tensor, whose views are not followed
    if operation.is_pointwise:
        return True
    rank = inputs[0].ndim
    axes = [dim % rank - rank for dim in operation.dims]
    if not axes or operation.name == "renorm":  # which works along every axis but the one named
        return False
    if all(x.ndim == rank for x in tensors):
        return TOKEN_AXIS not in axes
    return max(axes) < TOKEN_AXIS


def _cuts(count: int) -> list[int]:
    """Places at which to start changing tokens. They are odd, to fall inside any block."""
    near_the_start = (3**power for power in range(count.bit_length()))
    cuts = {*near_the_start, count // 2 | 1, count - 1}
    return sorted((cut for cut in cuts if cut < count), key=lambda cut: abs(cut - count // 2))


def _for(x: Tensor, marks: Tensor) -> Tensor:
    """`marks` for the queries, extended over any cached keys that `x` starts with."""
    return torch.cat([marks.new_zeros(x.shape[TOKEN_AXIS] - len(marks)), marks])


def _disturbed(x: Tensor, generator: torch.Generator) -> Tensor:
    """`x` with noise, half of which all tokens share so that a mean over them moves. -inf stays."""
    finite = x.detach().float().where(x.isfinite(), torch.nan)
    centred = finite - finite.nanmean(dim=-1, keepdim=True)
    spread = centred.square().nanmean(dim=-1, keepdim=True).sqrt()
    own = torch.randn(x.shape[-2:], generator=generator)
    shared = torch.randn(x.shape[-1], generator=generator)
    noise = DISTURBANCE * spread.where(spread > 0, 1) * (own + shared).to(x.device)
    return x.detach() + noise.to(x.dtype)


def _differ(old: Tensor, new: Tensor, tolerance: float) -> bool:
    old = old.float().nan_to_num(0, 0, 0)
    new = new.float().nan_to_num(0, 0, 0)
    sizes = old.norm(dim=-1)
    return bool(((new - old).norm(dim=-1) > tolerance * (sizes + sizes.mean())).any())
