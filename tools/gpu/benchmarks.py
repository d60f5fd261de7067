"""`kit bench`, cut into steps that each take a minute or two on a GPU. The first matter most.

They are written for pytest so that the workers can run them. A step fails if a kernel is wrong, and
not if it misses a goal.
"""

from collections.abc import Callable
from functools import partial

import pytest
import torch

from kit.bench import kernels
from kit.bench.results import Options, Results
from kit.bench.run import BENCHMARKS
from kit.kernels.tile_sizes import HEAD_DIMS

ON_GPU = torch.cuda.is_available()
TINY = 64  # tokens


def _named(name: str, length: int) -> Results:
    return BENCHMARKS[name](Options([length], random_weights=True, rounds=1))


def _tiles(kernel: str, head_dim: int) -> Results:
    times = kernels.time_tiles(kernels.GPU_HEADS, [head_dim], [kernel])
    tables = {"tiles": times, "best tiles": kernels.best_tiles(times)}
    table_is_right = times.loc[times["in table"], "ms"].notna().all()
    return Results(kernels.GPU_METHOD, tables, goals=[], correct=bool(table_is_right))


def _steps() -> dict[str, Callable[[], Results]]:
    steps = {}

    def add(name: str, *lengths: int) -> None:
        for length in lengths if ON_GPU else [TINY]:
            if name == "kernels":  # without its tiles, which take far longer
                heads = kernels.GPU_HEADS if ON_GPU else kernels.CPU_HEADS
                steps[f"{name}-{length}"] = partial(kernels.time_steps, [length], heads)
            else:
                steps[f"{name}-{length}"] = partial(_named, name, length)

    fused = ("alibi", "window", "head_scores", "soft_cap")
    for name in fused:
        add(name, 32_768)
    add("prefill", 1024, 4096, 3000)
    for name in fused:
        add(name, 4096)
    add("kernels", 4096, 1024, 32_768, 16_384)
    add("prefill", 32_768, 16_384)
    for name in fused:
        add(name, 16_384)
    if ON_GPU:
        steps["generate"] = partial(_named, "generate", TINY)  # its sizes are fixed
        for head_dim in sorted(HEAD_DIMS, key=lambda size: size != 128):
            for kernel in kernels.CANDIDATES:
                steps[f"tiles-{kernel}-{head_dim}"] = partial(_tiles, kernel, head_dim)
    return steps


STEPS = _steps()


@pytest.mark.parametrize("step", STEPS)
def test_bench(step: str, record_property: Callable[[str, object], None]) -> None:
    results = STEPS[step]()
    record_property("text", str(results))
    record_property("figures", results.to_json())
    if not results.correct:
        pytest.fail("One of the kit's kernels was wrong or failed.", pytrace=False)
