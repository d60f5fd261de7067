"""The rotary kernel. Its backward pass is the same rotation by the opposite angle."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.kernels.arguments import PER_LENGTH, cdiv, padded, strides, table_arguments
from kit.kernels.launch import launch, target_of
from kit.kernels.tiling import load_rows, row_pointers, store_rows

TILE_ELEMENTS = 2048
INTERPRETED_TILE_ELEMENTS = 32768  # the interpreter pays by the tile, not by the element


@triton.jit
def load_rotated(
    x, strides, batch, head, tokens, live, cos, sin, table_stride, table_rows,
    PAIRS: tl.constexpr, ADJACENT: tl.constexpr, INVERSE: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """`load_rows`, with the first 2 * PAIRS channels rotated in fp32."""
    tile = load_rows(x, strides, batch, head, tokens, live, HEAD_DIM, BLOCK_D)
    if PAIRS > 0:
        SIGN: tl.constexpr = -1.0 if INVERSE else 1.0
        dims = tl.arange(0, BLOCK_D)[None, :]
        table = ((batch.to(tl.int64) * table_rows + tokens) * table_stride)[:, None]
        if ADJACENT:
            # Partners are neighbours, so they are already in the same thread's registers.
            pairs = tl.arange(0, BLOCK_D // 2)[None, :]
            rotates = live[:, None] & (pairs < PAIRS)
            c = tl.load(cos + table + pairs, mask=rotates, other=0.0).to(tl.float32)
            s = tl.load(sin + table + pairs, mask=rotates, other=0.0).to(tl.float32) * SIGN
            a, b = tl.split(tl.reshape(tile.to(tl.float32), [tile.shape[0], BLOCK_D // 2, 2]))
            rotated = tl.reshape(tl.join(a * c - b * s, b * c + a * s), [tile.shape[0], BLOCK_D])
        else:
            # Partners are PAIRS apart. Loading the row again, rolled, hits the cache and saves
            # a shuffle between threads.
            rotates = live[:, None] & (dims < 2 * PAIRS)
            c = tl.load(cos + table + dims % PAIRS, mask=rotates, other=0.0).to(tl.float32)
            s = tl.load(sin + table + dims % PAIRS, mask=rotates, other=0.0).to(tl.float32) * SIGN
            rolled = ((dims + PAIRS) % (2 * PAIRS)).to(tl.int64) * strides[3]
            rows = row_pointers(x, strides, batch, head, tokens)[:, None]
            partner = tl.load(rows + rolled, mask=rotates, other=0.0)
            from_self = tile.to(tl.float32) * c
            from_partner = partner.to(tl.float32) * tl.where(dims < PAIRS, -s, s)
            rotated = from_self + from_partner
        tile = tl.where(dims < 2 * PAIRS, rotated.to(tile.dtype), tile)
    return tile


@triton.jit(do_not_specialize=PER_LENGTH)
def rope_kernel(
    x, out, x_strides, out_strides, heads, q_len, cos, sin, table_stride, table_rows,
    PAIRS: tl.constexpr, ADJACENT: tl.constexpr, INVERSE: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, batch). Heads vary fastest, so a tile's rows share their angles."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    batch = tl.program_id(1)
    head = rows % heads
    tokens = rows // heads
    live = tokens < q_len
    tile = load_rotated(
        x, x_strides, batch, head, tokens, live, cos, sin, table_stride, table_rows,
        PAIRS, ADJACENT, INVERSE, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    store_rows(out, out_strides, batch, head, tokens, live, tile, HEAD_DIM, BLOCK_D)


def launch_rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, inverse: bool) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    out = torch.empty_like(x)
    elements = TILE_ELEMENTS if target_of(x) else INTERPRETED_TILE_ELEMENTS
    rows = elements // padded(head_dim)
    launch(
        rope_kernel, (cdiv(heads * tokens, rows), batch),
        x, out, strides(x), strides(out), heads, tokens,
        **table_arguments(cos, sin, pairing),
        HEAD_DIM=head_dim, BLOCK_D=padded(head_dim), INVERSE=inverse, BLOCK_ROWS=rows,
    )  # fmt: skip
    return out
