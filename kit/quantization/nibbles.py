"""Two 4-bit levels to a byte: in the order that files hold, and in the order that this CPU's product wants."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

ROW_MULTIPLE = 64  # whole blocks in every order


class Order(NamedTuple):
    """Rows come in blocks of `rows`, stored column by column. A byte pairs two halves of a block, or neighbours."""

    rows: int
    halves: bool


# As PyTorch's AVX2, AVX-512 and generic kernels have it.
ORDERS = (Order(32, True), Order(64, True), Order(32, False))


@cache
def cpu_order() -> Order | None:
    """The order of PyTorch's int4 product on this CPU, or None if it has none that is known here."""
    levels = torch.randint(16, (2 * ROW_MULTIPLE, 32), generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        theirs = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1)
    except (AttributeError, RuntimeError):
        return None
    return next((order for order in ORDERS if pack(levels.byte(), order).equal(theirs)), None)


def pack(levels: Tensor, order: Order | None = None) -> Tensor:
    """uint8 [out, in] from 0 to 15, as [out, in / 2]. With no `order`, column 2c is byte c's low nibble."""
    blocks = levels if order is None else levels.unflatten(0, (-1, order.rows)).mT
    low, high = blocks.chunk(2, dim=-1) if order and order.halves else (blocks[..., 0::2], blocks[..., 1::2])
    return (low | high << 4).reshape(len(levels), -1).contiguous()


def pack_groups(levels: Tensor, group_size: int) -> Tensor:
    """[out, in] from -8 to 7, as files hold it: uint8 [out, groups, group_size / 2], the last group padded."""
    return pack(pad(levels + 8, (0, -levels.shape[1] % group_size)).byte()).unflatten(1, (-1, group_size // 2))


def unpack_transposed(packed: Tensor, order: Order | None = None) -> Tensor:
    """The levels as [in, out], which a CPU's order gives several times faster than [out, in]."""
    if order is None:
        return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).T
    blocks = packed.view(len(packed) // order.rows, -1, order.rows // 2)
    halves = [(blocks & 15).transpose(0, 1), (blocks >> 4).transpose(0, 1)]
    return torch.stack(halves, dim=-2 if order.halves else -1).flatten(1)
