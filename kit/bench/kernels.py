"""Rope, prefill, backward and decode, each checked against float64 and then timed beside the alternatives.

On a GPU each attention kernel is also timed with other tiles than the table's, so that one run settles the table.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import pandas as pd
import torch

from kit.bench.kernel_work import (
    FLASH,
    QUADRATIC,
    TORCH,
    TRITON,
    attention_contenders,
    attention_work,
    check_and_time,
    kit_attention,
    rope_contenders,
    rope_work,
)
from kit.bench.results import Goal, Results, in_rounds
from kit.display.progress import progress
from kit.kernels.launch import HAS_TRITON, choose_tiles, launch_settings
from kit.kernels.tile_sizes import HEAD_DIMS, Tiles
from kit.workbench.compiler_report import kernel_report
from kit.workbench.timing import random_heads

STEPS = ("rope", "prefill", "backward", "decode")
COPY = "copy"
TOO_LARGE = "skipped: its scores would fill the memory"
# (queries, keys, warps, stages). The table's own tiles are always tried as well.
# fmt: off
CANDIDATES = {
    "prefill": [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 4, 3), (64, 64, 4, 3),
                (64, 32, 4, 2)],
    "decode": [(16, 128, 4, 3), (16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 3), (16, 64, 8, 3)],
    "query_grad": [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2), (64, 32, 4, 2)],
    "key_grad": [(64, 128, 8, 2), (32, 128, 8, 3), (64, 64, 8, 2), (64, 64, 4, 2), (32, 64, 4, 2), (32, 64, 8, 2)],
}
# fmt: on
TOKENS = {"prefill": 4096, "decode": 32_768, "query_grad": 4096, "key_grad": 4096}
METHOD = (
    "Tiles are (queries, keys, warps, stages), timed at 4,096 tokens, or 32,768 for decode. "
    "A backward kernel's time is that of the whole backward pass, with the other kernel on the table's tiles."
)


def measure(lengths: Sequence[int] | None, rounds: int) -> Results:
    on_gpu = torch.cuda.is_available()
    lengths = lengths or ([1024, 4096, 16_384, 32_768] if on_gpu else [1024, 2048, 4096])
    heads: dict[str, Any] = {"heads": 32, "kv_heads": 8, "dtype": "bfloat16", "device": "cuda"}
    if not on_gpu:
        heads = {"heads": 8, "kv_heads": 2, "dtype": "float32", "device": "cpu"}
    timed = in_rounds(partial(_time_steps, lengths, heads), rounds)
    tables = dict(timed.tables)
    method = "Batch 1, {heads}/{kv_heads} heads of 128, {dtype}, causal. ".format(**heads)
    method += "error is a share of the tolerance. "
    if on_gpu:
        method += "Rope and decode replay CUDA graphs, which leaves Python's time out. " + METHOD
        tables["tiles"] = time_tiles(heads)
        tables["best tiles"] = best_tiles(tables["tiles"])
    else:
        method += "There is no GPU, so these are the PyTorch backend's times. The Triton kernels are only compiled, "
        method += "and their instruction counts are a proxy for speed."
    if HAS_TRITON and not on_gpu:
        tables["compiled, bfloat16"] = pd.concat(
            kernel_report(head_dim=size, backward=True).table.assign(head_dim=size)
            for size in HEAD_DIMS
        )
    return Results(method + timed.method, tables, timed.goals, timed.correct)


def _time_steps(lengths: Sequence[int], heads: dict[str, object]) -> Results:
    cases = progress(list(itertools.product(STEPS, lengths)))
    times = pd.DataFrame([row for step, length in cases for row in _time_step(step, length, heads)])
    correct = times.loc[times["contender"].isin([TRITON, TORCH]), "ms"].notna().all()
    return Results(
        "",
        {"times": times},
        (cpu_goals if heads["device"] == "cpu" else gpu_goals)(times),
        bool(correct),
    )


def cpu_goals(times: pd.DataFrame) -> list[Goal]:
    ms = times.groupby(["step", "contender"])["ms"].sum(min_count=1)
    return [
        Goal(f"{step} time / {other}, over all lengths", ms[step, TORCH] / ms[step, other], 1)
        for step, other in (("rope", "transformers eager"), ("backward", FLASH))
    ]


def gpu_goals(times: pd.DataFrame) -> list[Goal]:
    """The goals are set for an H100. A missing time gives NaN, which is a miss."""
    ms = times.pivot(index=["step", "tokens"], columns="contender", values="ms")
    ours, longest = ms[TRITON], times["tokens"].max()
    goals = [
        Goal(f"prefill speed / SDPA flash, {tokens:,} tokens", ratio, 1.25, at_least=True)
        for tokens, ratio in (ms[FLASH] / ours)["prefill"].items()
        if tokens >= 4096
    ]
    best = ms.drop(columns=TRITON).min(axis=1)
    goals.append(
        Goal(
            f"decode time / the best other, {longest:,} tokens",
            (ours / best)["decode", longest],
            1.1,
        )
    )
    share = (ms[COPY] / ours)["rope", longest]
    return [*goals, Goal(f"rope speed / copying, {longest:,} tokens", share, 0.8, at_least=True)]


def _time_step(step: str, length: int, heads: dict[str, Any]) -> Iterator[dict[str, object]]:
    # Token-major, as a model's projections give them. A cache is contiguous.
    q, k, v = random_heads(length, queries=1 if step == "decode" else length, **heads)
    if step != "decode":
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    work = (
        rope_work(q, k) if step == "rope" else attention_work(q, k, v, backward=step == "backward")
    )
    room = torch.cuda.get_device_properties(q.device).total_memory if q.is_cuda else 8e9
    too_large = 20 * q.shape[1] * q.shape[2] * length > room  # some five fp32 matrices of scores

    for name, maker in (rope_contenders if step == "rope" else attention_contenders)(
        q.is_cuda
    ).items():
        row = {"step": step, "tokens": length, "contender": name}
        if too_large and step != "rope" and name in QUADRATIC:
            yield row | {"ms": torch.nan, "note": TOO_LARGE}
        else:
            yield row | check_and_time(work, maker, graphed=step in ("rope", "decode"))
    if step == "rope":
        yield {"step": step, "tokens": length, "contender": COPY} | work.time(
            lambda: (q.clone(), k.clone()), graphed=True
        )


def time_tiles(heads: Mapping[str, Any], head_dims: Sequence[int] = HEAD_DIMS) -> pd.DataFrame:
    """A row for each kernel, head size and candidate. One that is wrong or does not fit has a note and no time."""
    rows = []
    for kernel, head_dim in progress(
        [(kernel, size) for kernel in CANDIDATES for size in head_dims], desc="tiles"
    ):
        q, k, v = random_heads(
            TOKENS[kernel], queries=1 if kernel == "decode" else None, head_dim=head_dim, **heads
        )
        work = attention_work(q, k, v, backward=kernel.endswith("grad"))
        ours = choose_tiles(kernel, q, v)
        if kernel == "decode":  # one query of each head needs no more rows than this
            ours = Tiles(16, ours.keys, ours.warps, ours.stages)
        for tiles in dict.fromkeys([ours, *(Tiles(*sizes) for sizes in CANDIDATES[kernel])]):
            with launch_settings(tiles=tiles, tiles_for=kernel):
                timing = check_and_time(
                    work, partial(kit_attention, "triton"), graphed=kernel == "decode"
                )
            rows.append(
                {
                    "kernel": kernel,
                    "head_dim": head_dim,
                    "tiles": str(astuple(tiles)),
                    "in table": tiles == ours,
                }
                | timing
            )
    return pd.DataFrame(rows)


def best_tiles(times: pd.DataFrame) -> pd.DataFrame:
    """The fastest tiles of each kernel and head size, beside those in the table."""
    keys = ["kernel", "head_dim"]
    best = times.dropna(subset="ms").sort_values("ms").drop_duplicates(keys)[[*keys, "tiles", "ms"]]
    both = times.loc[times["in table"], [*keys, "tiles", "ms"]].merge(
        best, on=keys, suffixes=(" now", " best")
    )
    return both.assign(speedup=both["ms now"] / both["ms best"])
