"""Timing a call, and random inputs of realistic shape to time or compile it on."""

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

    Args:
        tokens: The number of keys.
        queries: The number of queries, if it is not `tokens`. A decode step has 1.
        heads: The number of query heads.
        kv_heads: The number of KV heads.
        head_dim: The size of a head.
        dtype: A dtype, or its name.
        device: Where to make them.

    Returns:
        q [1, heads, queries, head_dim], and k and v [1, kv_heads, tokens, head_dim].

    Example:
        >>> q, k, v = kit.workbench.random_heads(512, queries=1)
        >>> q.shape, k.shape
        (torch.Size([1, 32, 1, 128]), torch.Size([1, 8, 512, 128]))
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, None, device)
    tokens = check_integer("tokens", tokens)
    head_dim = check_integer("head_dim", head_dim)
    if queries is None:
        queries = tokens
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(1, *shape, head_dim, generator=generator, dtype=dtype, device=device)

    return random(heads, queries), random(kv_heads, tokens), random(kv_heads, tokens)


def rotary_tables(
    tokens: int, pairs: int, *, dtype: torch.dtype, device: Device
) -> tuple[Tensor, Tensor]:
    """cos and sin [1, tokens, pairs] for theta 10,000."""
    frequencies = 1e4 ** (-torch.arange(pairs, device=device) / pairs)
    angles = torch.arange(tokens, device=device)[None, :, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def median_milliseconds(
    call: Callable[[], object], device: torch.device, *, repeats: int = 3, graphed: bool = False
) -> float:
    """The time of `call`, after a warm-up.

    Where Triton can run, its timer chooses the repeats and clears the L2 cache between them.
    `graphed` replays a CUDA graph there, for calls so short that Python's time would hide the
    kernels'.
    """
    if device.type == "cuda" and HAS_TRITON and not lacks_c_compiler():
        from triton.testing import do_bench

        with torch.cuda.device(device):
            return do_bench(_as_graph(call) if graphed else call, return_mode="median")
    seconds_of(call, device)
    return 1000 * statistics.median(seconds_of(call, device) for _ in range(repeats))


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """The time of one `call`, until `device` has finished its work."""
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def _as_graph(call: Callable[[], object]) -> Callable[[], None]:
    call()  # nothing may compile during a capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
