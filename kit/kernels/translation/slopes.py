"""A cheaper form of a bias that is linear in distance, such as ALiBi (Press et al., 2022).

It rounds as if the distance were 128 tokens more, which only half precision does not show.
"""

from dataclasses import replace

import torch

from kit.kernels.translation.source import in_order
from kit.kernels.translation.values import Value, computed

SIGNS: dict[tuple[str, ...], str] = {("q_idx", "kv_idx"): "", ("kv_idx", "q_idx"): "-"}


def with_cheap_slopes(*results: Value) -> list[Value]:
    """`results`, with `times_distance` for each product of a slope and `q_idx - kv_idx`."""
    new: dict[Value, Value] = {}
    for value in in_order(*results):
        operands = tuple(new[operand] for operand in value.operands)
        new[value] = replace(value, operands=operands) if operands else value
        if value.code == "{} * {}" and value.dtype == torch.float32:
            left, right = operands
            new[value] = _cheaper(left, right) or _cheaper(right, left) or new[value]
    return [new[result] for result in results]


def _cheaper(slope: Value, factor: Value) -> Value | None:
    if factor.code != "{}.to(tl.float32)" or slope.reads & {"score", "kv_idx"}:
        return None
    (difference,) = factor.operands
    names = tuple(operand.code for operand in difference.operands)
    if difference.code != "{} - {}" or names not in SIGNS:
        return None
    indices = sorted(difference.operands, key=lambda index: index.code == "kv_idx")
    return computed(f"times_distance({SIGNS[names]}{{}}, {{}}, {{}})", slope.dtype, slope, *indices)
