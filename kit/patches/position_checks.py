"""Finding out whether a `position_mod` places a text in a pass as it would while decoding it alone.

The operations of one call usually show that it does. If not, the function is called again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kit.devices import keeping_random_state
from kit.patches.operations import Operation, Recording
from kit.patches.scalar_mods import LOOKUPS
from kit.rope.position_mod import (
    PositionAt,
    PositionMod,
    Positions,
    broadcast_result,
    new_positions,
    result_of,
)

LEAST_CHANGE = 1e-5  # relative to the positions. It allows for a function that works in fp32.


class Uses(TorchFunctionMode):
    """Each PyTorch call in a `with` block, also those that run no operation, such as `.shape`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[list[object], object]] = []  # its arguments and its result

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        self.calls.append((tree_leaves((args, kwargs)), result))
        return result

    def stay_among(self, tensors: set[int]) -> bool:
        """Whether nothing but a dtype or a device was taken out of the tensors with these ids."""
        return all(
            id(result) in tensors or isinstance(result, torch.dtype | torch.device)
            for arguments, result in self.calls
            if not tensors.isdisjoint(map(id, arguments))
        )


def watched_positions(
    function: PositionMod, q_pos: Tensor, k_pos: Tensor, at: PositionAt, batch: int = 1
) -> tuple[Positions, bool]:
    """`new_positions`, and whether it is certain that each token got its own from its old one."""
    with Recording() as recording, Uses() as uses:
        result = result_of(function, q_pos, k_pos, at)
    positions = broadcast_result(function, result, q_pos, k_pos, at, batch)
    made_from: list[set[int]] = []
    for source in (q_pos, k_pos):
        steps = list(recording.following([source]))
        if not all(_is_for_each_token(operation, inputs) for operation, inputs in steps):
            return positions, False
        made_from.append({id(x) for operation, _ in steps for x in operation.outputs})
    from_queries, from_keys = made_from
    is_crossed = id(result[0]) in from_keys or id(result[1]) in from_queries
    is_mixed = is_crossed or not from_queries.isdisjoint(from_keys)
    return positions, not is_mixed and uses.stay_among(from_queries | from_keys)


def _is_for_each_token(operation: Operation, inputs: list[Tensor]) -> bool:
    """`inputs` are those that depend on the positions."""
    tokens = inputs[0].shape[2]
    if any(x.ndim != 4 or x.shape[2] != tokens for x in operation.outputs):
        return False
    if operation.writes and all(x is not operation.args[0] for x in inputs):
        return False  # it writes into another tensor, whose views are not followed
    if operation.name in LOOKUPS:
        table = operation.args[LOOKUPS[operation.name]]
        return all(x is not table for x in inputs)
    return operation.is_pointwise


@dataclass(frozen=True)
class WholePass:
    """What `function` gets in one pass. The first query's own key is in slot `cached`."""

    function: PositionMod
    q_pos: Tensor
    k_pos: Tensor
    at: PositionAt
    batch: int
    cached: int

    @torch.no_grad()
    def agrees_with_decoding(self, queries: Iterable[int]) -> bool:
        """Whether each of `queries` has the same distances when its text is decoded alone.

        That is tried in the rows with the most and the least padding ahead of it.
        """
        whole = self._positions(self.q_pos, self.k_pos)
        for query in queries:
            indices = self.q_pos[:, 0, query, 0]
            rows = {int(indices.argmin()), int(indices.argmax())}
            if not all(self._agrees(whole, row, query) for row in rows):
                return False
        return True

    def _positions(self, q_pos: Tensor, k_pos: Tensor) -> Positions:
        with keeping_random_state(q_pos.device):  # so every call draws the same numbers
            return new_positions(self.function, q_pos, k_pos, self.at, self.batch)

    def _agrees(self, whole: Positions, row: int, query: int) -> bool:
        """This compares distances, which a shift of all tokens alike does not change."""
        length = int(self.q_pos[row, 0, query]) + 1
        text = torch.arange(length).to(self.q_pos).view(1, 1, -1, 1)
        text = text.expand(len(self.q_pos), -1, -1, -1)
        alone = self._positions(text[:, :, -1:], text)
        step_q_pos, step_k_pos = (_row_of(x, row) for x in alone)

        stop = self.cached + query + 1
        keys = min(length, stop)  # a sliding cache may have dropped the first ones
        q_pos = _row_of(whole[0], row)[:, query : query + 1]
        k_pos = _row_of(whole[1], row)[:, stop - keys : stop]
        change = (q_pos - k_pos) - (step_q_pos - step_k_pos[:, -keys:])
        return bool((change.abs() <= LEAST_CHANGE * (1 + q_pos.abs() + k_pos.abs())).all())


def _row_of(x: Tensor, row: int) -> Tensor:
    return x[row if len(x) > 1 else 0]
