"""Timing a call, and random inputs of realistic shape to time or compile it on."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from kit.devices import Device, DType, choose_device, choose_dtype
from kit.errors import check_integer
from kit.kernels.launch import HAS_TRITON, lacks_c_compiler


def random_heads(
    tokens: int,
    *,
    queries: int | None = None,
    heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    dtype: DType = torch.bfloat16,
    device: Device = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Make seeded random q, k and v for one sequence. The default sizes are those of Llama 3 8B.

    q is [1, heads, queries, head_dim], and k and v are [1, kv_heads, tokens, head_dim]. `queries` defaults to `tokens`.
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, None, device)
    generator = torch.Generator(device).manual_seed(0)
    tokens, head_dim = check_integer("tokens", tokens), check_integer("head_dim", head_dim)
    q, k, v = (
        torch.randn(1, count, length, head_dim, generator=generator, dtype=dtype, device=device)
        for count, length in ((heads, queries or tokens), (kv_heads, tokens), (kv_heads, tokens))
    )
    return q, k, v


def rotary_tables(
    tokens: int, pairs: int, *, dtype: torch.dtype, device: Device
) -> tuple[Tensor, Tensor]:
    """cos and sin [1, tokens, pairs] for theta 10,000."""
    angles = torch.arange(tokens, device=device)[None, :, None] * 1e4 ** (
        -torch.arange(pairs, device=device) / pairs
    )
    return angles.cos().to(dtype), angles.sin().to(dtype)


def median_milliseconds(
    call: Callable[[], object], device: torch.device, *, repeats: int = 3, graphed: bool = False
) -> float:
    """After a warm-up. Where Triton can run, its timer chooses the repeats and clears the L2 cache between them.

    `graphed` replays a CUDA graph there, for calls so short that Python's time would hide the kernels'.
    """
    if device.type == "cuda" and HAS_TRITON and not lacks_c_compiler():
        from triton.testing import do_bench

        with torch.cuda.device(device):
            return do_bench(_as_graph(call) if graphed else call, return_mode="median")
    ends = []
    for _ in range(1 + repeats):
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        ends.append(time.perf_counter())
    return 1000 * statistics.median(end - start for start, end in itertools.pairwise(ends))


def _as_graph(call: Callable[[], object]) -> Callable[[], object]:
    call()  # nothing may compile during a capture
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay
