"""Rope, prefill, backward and decode, each checked against float64 and timed beside alternatives.

On a GPU each attention kernel is also timed with other tiles than the table's, so that one run
settles the table.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kit.bench.contenders import (
    EAGER,
    FLASH,
    QUADRATIC,
    TORCH,
    TRITON,
    attention_contenders,
    kit_attention,
    rope_contenders,
)
from kit.bench.kernel_work import attention_work, check_and_time, rope_work, untimed
from kit.bench.results import Goal, Options, Results, Row, in_rounds
from kit.display.progress import progress
from kit.kernels.launch import HAS_TRITON, choose_tiles, launch_settings
from kit.kernels.tile_sizes import HEAD_DIMS, Tiles
from kit.workbench.compiler_report import kernel_report
from kit.workbench.timing import random_heads


class Heads(NamedTuple):
    """The kind of q, k and v that the kernels are timed on."""

    heads: int
    kv_heads: int
    dtype: str
    device: str

    def random(self, tokens: int, *, decode: bool, head_dim: int = 128) -> Sequence[Tensor]:
        queries = 1 if decode else tokens
        return random_heads(tokens, queries=queries, head_dim=head_dim, **self._asdict())


GPU_HEADS = Heads(32, 8, "bfloat16", "cuda")
CPU_HEADS = Heads(8, 2, "float32", "cpu")
GPU_LENGTHS = (1024, 4096, 16_384, 32_768)
CPU_LENGTHS = (1024, 2048, 4096)
CPU_BYTES = 8e9
STEPS = ("rope", "prefill", "backward", "decode")
COPY = "copy"

# (queries, keys, warps, stages). The table's own tiles are always tried as well.
# fmt: off
CANDIDATES = {
    "prefill":    [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 2),
                   (128, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 2)],
    "decode":     [(16, 128, 4, 3), (16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 3),
                   (16, 64, 8, 3)],
    "query_grad": [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2),
                   (64, 32, 4, 2)],
    "key_grad":   [(64, 128, 8, 2), (32, 128, 8, 3), (64, 64, 8, 2), (64, 64, 4, 2),
                   (32, 64, 4, 2), (32, 64, 8, 2)],
}
# fmt: on
TOKENS = {"prefill": 4096, "decode": 32_768, "query_grad": 4096, "key_grad": 4096}

GPU_METHOD = (
    "Rope and decode replay CUDA graphs, which leaves Python's time out. Tiles are (queries, keys, "
    "warps, stages), timed at 4,096 tokens, or 32,768 for decode. A backward kernel's time is that "
    "of the whole backward pass, with the other kernel on the table's tiles."
)
CPU_METHOD = (
    "There is no GPU, so these are the PyTorch backend's times. The Triton kernels are only "
    "compiled, and their instruction counts are a proxy for speed."
)


def measure(options: Options) -> Results:
    on_gpu = torch.cuda.is_available()
    heads = GPU_HEADS if on_gpu else CPU_HEADS
    own_lengths = GPU_LENGTHS if on_gpu else CPU_LENGTHS
    timed = in_rounds(partial(time_steps, options.lengths or own_lengths, heads), options.rounds)

    tables = dict(timed.tables)
    if on_gpu:
        tables["tiles"] = time_tiles(heads)
        tables["best tiles"] = best_tiles(tables["tiles"])
    elif HAS_TRITON:
        tables["compiled, bfloat16"] = pd.concat(
            kernel_report(head_dim=size, backward=True).table.assign(head_dim=size)
            for size in HEAD_DIMS
        )
    return replace(timed, tables=tables)


def time_steps(lengths: Sequence[int], heads: Heads) -> Results:
    rows: list[Row] = []
    for step, length in progress(list(itertools.product(STEPS, lengths))):
        for contender, timing in _time_step(step, length, heads):
            rows.append({"step": step, "tokens": length, "contender": contender, **timing})
    times = pd.DataFrame(rows)
    ours = times[times["contender"].isin([TRITON, TORCH])]

    on_gpu = heads.device == "cuda"
    method = (
        f"Batch 1, {heads.heads}/{heads.kv_heads} heads of 128, {heads.dtype}, causal. "
        f"error is a share of the tolerance. {GPU_METHOD if on_gpu else CPU_METHOD}"
    )
    goals = gpu_goals(times) if on_gpu else cpu_goals(times)
    return Results(method, {"times": times}, goals, correct=bool(ours["ms"].notna().all()))


def _time_step(step: str, length: int, heads: Heads) -> Iterator[tuple[str, Row]]:
    """Each contender's name and timing."""
    q, k, v = heads.random(length, decode=step == "decode")
    if step != "decode":  # a cache is contiguous
        q, k, v = map(token_major, (q, k, v))

    if step == "rope":
        work = rope_work(q, k)
        for name, maker in rope_contenders(q.is_cuda).items():
            yield name, check_and_time(work, maker, graphed=True)
        yield COPY, work.time(lambda: (q.clone(), k.clone()), graphed=True)
        return

    work = attention_work(q, k, v, backward=step == "backward")
    for name, maker in attention_contenders(q.is_cuda).items():
        if name in QUADRATIC and not _scores_fit(q, length):
            yield name, untimed("skipped: its scores would fill the memory")
        else:
            yield name, check_and_time(work, maker, graphed=step == "decode")


def token_major(x: Tensor) -> Tensor:
    """`x`, laid out as a model's projections give it."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _scores_fit(q: Tensor, keys: int) -> bool:
    """Eager attention holds some five fp32 matrices of scores at once."""
    room = torch.cuda.get_device_properties(q.device).total_memory if q.is_cuda else CPU_BYTES
    return 5 * 4 * q.shape[1] * q.shape[2] * keys <= room


def cpu_goals(times: pd.DataFrame) -> list[Goal]:
    ms = times.groupby(["step", "contender"])["ms"].sum(min_count=1)
    return [
        Goal(f"{step} time / {other}, over all lengths", ms[step, TORCH] / ms[step, other], 1)
        for step, other in (("rope", EAGER), ("backward", FLASH))
    ]


def gpu_goals(times: pd.DataFrame) -> list[Goal]:
    """The goals are set for an H100. A missing time gives NaN, which is a miss."""
    ms = times.pivot(index=["step", "tokens"], columns="contender", values="ms")
    ours = ms[TRITON]
    best_other = ms.drop(columns=TRITON).min(axis="columns")
    longest = times["tokens"].max()

    prefill = (ms[FLASH] / ours)["prefill"]
    decode = (ours / best_other)["decode", longest]
    rope = (ms[COPY] / ours)["rope", longest]
    goals = [
        Goal(f"prefill speed / SDPA flash, {tokens:,} tokens", ratio, 1.25, at_least=True)
        for tokens, ratio in prefill.loc[4096:].items()
    ]
    goals.append(Goal(f"decode time / the best other, {longest:,} tokens", decode, 1.1))
    goals.append(Goal(f"rope speed / copying, {longest:,} tokens", rope, 0.8, at_least=True))
    return goals


def time_tiles(
    heads: Heads, head_dims: Sequence[int] = HEAD_DIMS, kernels: Sequence[str] = ()
) -> pd.DataFrame:
    """A row for each of `kernels` (by default all), head size and candidate.

    One that is wrong or does not fit has a note and no time.
    """
    rows: list[Row] = []
    pairs = list(itertools.product(kernels or CANDIDATES, head_dims))
    for kernel, head_dim in progress(pairs, desc="tiles"):
        rows += _time_candidates(kernel, head_dim, heads)
    return pd.DataFrame(rows)


def _time_candidates(kernel: str, head_dim: int, heads: Heads) -> Iterator[Row]:
    decode = kernel == "decode"
    q, k, v = heads.random(TOKENS[kernel], decode=decode, head_dim=head_dim)
    work = attention_work(q, k, v, backward=kernel.endswith("grad"))
    in_table = choose_tiles(kernel, q, v)
    if decode:  # one query of each head needs no more rows than this
        in_table = replace(in_table, queries=16)
    others = [Tiles(*sizes) for sizes in CANDIDATES[kernel] if Tiles(*sizes) != in_table]

    for tiles in [in_table, *others]:
        with launch_settings(tiles=tiles, tiles_for=kernel):
            timing = check_and_time(work, partial(kit_attention, "triton"), graphed=decode)
        yield {
            "kernel": kernel,
            "head_dim": head_dim,
            "tiles": str(astuple(tiles)),
            "in table": tiles == in_table,
            **timing,
        }


def best_tiles(times: pd.DataFrame) -> pd.DataFrame:
    """The fastest tiles of each kernel and head size, beside those in the table."""
    keys = ["kernel", "head_dim"]
    columns = [*keys, "tiles", "ms"]
    now = times.loc[times["in table"], columns]
    best = times.dropna(subset="ms").sort_values("ms").drop_duplicates(keys)[columns]
    both = now.merge(best, on=keys, suffixes=(" now", " best"))
    return both.assign(speedup=both["ms now"] / both["ms best"])
