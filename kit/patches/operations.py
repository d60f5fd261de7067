"""Recording the tensor operations of one call, and replaying them on other inputs.

A user's function may keep what it is given, so a check must not call it again.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# These leave each element where it is, although PyTorch does not tag all of them as pointwise.
IN_PLACE_OF_EACH = frozenset(
    {"alias", "clone", "copy", "detach", "fill", "floor_divide", "masked_fill", "to_copy", "where"}
    | {"to"}  # what `to_copy` is called under inference_mode
)


@dataclass(frozen=True)
class Operation:
    op: OpOverload
    args: Sequence[object]
    kwargs: dict[str, object]
    result: object

    @property
    def name(self) -> str:
        """The same for each overload, and for the variant that works in place."""
        return self.op.overloadpacket.__name__.strip("_")

    @property
    def inputs(self) -> list[Tensor]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    @property
    def outputs(self) -> list[Tensor]:
        return [x for x in tree_leaves(self.result) if isinstance(x, Tensor)]

    @property
    def writes(self) -> bool:
        return self.op._schema.is_mutable

    @property
    def is_pointwise(self) -> bool:
        tagged = torch.Tag.pointwise in self.op.tags
        return tagged or self.name in IN_PLACE_OF_EACH or self.name.endswith("_like")

    @property
    def dims(self) -> list[int]:
        """The axes that its `dim` argument names. It is empty if there is no such argument."""
        for place, argument in enumerate(self.op._schema.arguments):
            if argument.name == "dim":
                by_keyword = self.kwargs.get("dim", argument.default_value)
                value = self.args[place] if place < len(self.args) else by_keyword
                return [dim for dim in tree_leaves(value) if dim is not None]
        return []


class Recording(TorchDispatchMode):
    """The `operations` that run inside a `with` block. It keeps all of their tensors alive."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        result = op(*args, **kwargs)
        self.operations.append(Operation(op, args, kwargs, result))
        return result

    def following(self, sources: Sequence[Tensor]) -> Iterator[tuple[Operation, list[Tensor]]]:
        """Each operation that reads something made from `sources`, with those of its inputs."""
        derived = set(map(id, sources))
        for operation in self.operations:
            inputs = [x for x in operation.inputs if id(x) in derived]
            if inputs:
                yield operation, inputs
                derived.update(map(id, operation.outputs))

    @torch.no_grad()
    def replay(
        self, inputs: Sequence[Tensor], values: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """What the recorded `outputs` become when the recorded `inputs` have these `values`.

        The replay writes to no tensor of the user's, and draws from no generator of theirs.
        """
        writes = any(operation.writes for operation in self.operations)
        # By the id of each recorded tensor, the one that stands in for it.
        tensors: dict[int, Tensor] = {}
        for x, value in zip(inputs, values, strict=True):
            tensors[id(x)] = torch.empty_like(x).copy_(value)
        # The numbers that `item` took out of a tensor, and their new values.
        numbers: dict[float, float] = {}

        def replayed(x: object) -> object:
            if isinstance(x, Tensor):
                if id(x) not in tensors:
                    tensors[id(x)] = x.clone() if writes else x
                return tensors[id(x)]
            if isinstance(x, float):
                return _following(x, numbers)
            return None if isinstance(x, torch.Generator) else x

        for operation in self.operations:
            args, kwargs = tree_map(replayed, (operation.args, operation.kwargs))
            result = operation.op(*args, **kwargs)
            for old, new in zip(tree_leaves(operation.result), tree_leaves(result), strict=True):
                if isinstance(old, Tensor):
                    tensors[id(old)] = new
                elif isinstance(old, float) and _is_distinctive(old) and new:
                    numbers[old] = new
        return [tensors.get(id(x), x) for x in outputs]


def _following(argument: float, numbers: Mapping[float, float]) -> float:
    """`argument`, changed along with a number that it was made from, as in `x.max().item() / 7`.

    Python's arithmetic is not recorded, so this recognises only a whole-number ratio or product.
    """
    if not _is_distinctive(argument):
        return argument
    for old, new in numbers.items():
        if _is_small_integer(old / argument) or _is_small_integer(argument / old):
            return argument * new / old
        if _is_small_integer(argument * old):
            return argument * old / new
    return argument


def _is_distinctive(number: float) -> bool:
    """Whether it is too odd to meet one of a function's constants by chance."""
    return math.isfinite(number) and not (16 * number).is_integer()


def _is_small_integer(number: float) -> bool:
    return 0.5 < abs(number) <= 1024 and math.isclose(number, round(number), rel_tol=1e-12)
