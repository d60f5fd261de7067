"""Timing one call."""

import statistics
import time
from collections.abc import Callable

import torch


def median_milliseconds(
    call: Callable[[], object], device: torch.device, *, repeats: int = 3, graphed: bool = False
) -> float:
    """After a warm-up. On a GPU, Triton's timer chooses the repeats and clears the L2 cache between them.

    `graphed` replays a CUDA graph there, for calls so short that Python's time would hide the kernels'.
    """
    if device.type == "cuda":
        from triton.testing import do_bench

        with torch.cuda.device(device):
            return do_bench(_as_graph(call) if graphed else call, return_mode="median")
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def _as_graph(call: Callable[[], object]) -> Callable[[], object]:
    call()  # nothing may compile during a capture
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay
