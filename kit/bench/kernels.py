"""Rope, prefill, backward and decode, each checked against float64 and then timed beside the alternatives."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kit.bench.kernel_baselines import FLASH, QUADRATIC, TORCH, TRITON, Maker, attention_contenders, rope_contenders
from kit.bench.results import Goal, Results
from kit.display import progress
from kit.kernels import reference
from kit.kernels.launch import HAS_TRITON
from kit.kernels.tolerance import allowed_error, largest_error
from kit.workbench.compiler_report import kernel_report
from kit.workbench.inputs import random_heads, rotary_tables
from kit.workbench.timing import median_milliseconds

STEPS = ("rope", "prefill", "backward", "decode")
COPY = "copy"
CHECKED_ROWS = 64  # the last queries, which see the most keys
TOO_LARGE = "skipped: its scores would fill the memory"


@dataclass(frozen=True)
class Work:
    """One step at one length. `prepare` turns a contender into (its results for checking, the call to time)."""

    prepare: Callable[[Maker], tuple[Sequence[Tensor], Callable[[], Any]]]
    exact: Sequence[Tensor]
    plain: Sequence[Tensor]
    flops: float
    least_bytes: int  # each input read once, and each output written once


def measure(lengths: Sequence[int] | None) -> Results:
    on_gpu = torch.cuda.is_available()
    lengths = lengths or ([1024, 4096, 16_384, 32_768] if on_gpu else [1024, 2048, 4096])
    heads: dict[str, Any] = {"heads": 32, "kv_heads": 8, "dtype": "bfloat16", "device": "cuda"}
    if not on_gpu:
        heads = {"heads": 8, "kv_heads": 2, "dtype": "float32", "device": "cpu"}
    cases = progress(list(itertools.product(STEPS, lengths)))
    times = pd.DataFrame([row for step, length in cases for row in _time_step(step, length, heads)])

    tables = {"times": times}
    method = "Batch 1, {heads}/{kv_heads} heads of 128, {dtype}, causal. ".format(**heads)
    method += "error is a share of the tolerance. "
    if on_gpu:
        method += "Rope and decode replay CUDA graphs, which leaves Python's time out."
    else:
        method += "There is no GPU, so these are the PyTorch backend's times. The Triton kernels are only compiled."
    if HAS_TRITON and not on_gpu:
        tables["compiled, bfloat16"] = pd.concat(
            kernel_report(head_dim=size, backward=True).table.assign(head_dim=size) for size in (64, 128)
        )
    correct = times.loc[times["contender"].isin([TRITON, TORCH]), "ms"].notna().all()
    return Results(method, tables, gpu_goals(times) if on_gpu else [], bool(correct))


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
    goals.append(Goal(f"decode time / the best other, {longest:,} tokens", (ours / best)["decode", longest], 1.1))
    share = (ms[COPY] / ours)["rope", longest]
    return [*goals, Goal(f"rope speed / copying, {longest:,} tokens", share, 0.8, at_least=True)]


def _time_step(step: str, length: int, heads: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # Token-major, as a model's projections give them. A cache is contiguous.
    q, k, v = random_heads(length, queries=1 if step == "decode" else length, **heads)
    if step != "decode":
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    work = _rope_work(q, k) if step == "rope" else _attention_work(q, k, v, backward=step == "backward")
    room = torch.cuda.get_device_properties(q.device).total_memory if q.is_cuda else 8e9
    too_large = 20 * q.shape[1] * q.shape[2] * length > room  # some five fp32 matrices of scores

    def timed(call: Callable[[], Any]) -> dict[str, Any]:
        ms = median_milliseconds(call, q.device, graphed=step in ("rope", "decode"))
        return {"ms": ms, "TFLOP/s": work.flops / ms / 1e9 or None, "GB/s": work.least_bytes / ms / 1e6}

    for name, maker in (rope_contenders if step == "rope" else attention_contenders)(q.is_cuda).items():
        row: dict[str, Any] = {"step": step, "tokens": length, "contender": name, "ms": torch.nan}
        if too_large and step != "rope" and name in QUADRATIC:
            yield row | {"note": TOO_LARGE}
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # SDPA warns of each backend that it passes over
                results, call = work.prepare(maker)
                pairs = zip(results, work.exact, work.plain, strict=True)
                error = max(largest_error(got, exact) / allowed_error(exact, plain) for got, exact, plain in pairs)
                row |= (timed(call) if error <= 1 else {"note": "WRONG"}) | {"error": error}
        except Exception as failure:  # a backend that this machine lacks must not end the run
            row["note"] = f"failed: {type(failure).__name__}: {failure}".splitlines()[0][:100]
        yield row
    if step == "rope":
        yield {"step": step, "tokens": length, "contender": COPY} | timed(lambda: (q.clone(), k.clone()))


def _rope_work(q: Tensor, k: Tensor) -> Work:
    cos, sin = rotary_tables(q.shape[2], q.shape[3] // 2, dtype=q.dtype, device=q.device)

    def prepare(maker: Maker) -> tuple[Sequence[Tensor], Callable[[], Any]]:
        call = maker(q, k, cos, sin)
        return call(), call

    exact = [reference.rope(x.double(), cos, sin) for x in (q, k)]
    return Work(prepare, exact, [reference.rope(x, cos, sin) for x in (q, k)], 0, 2 * (q.nbytes + k.nbytes))


def _attention_work(q: Tensor, k: Tensor, v: Tensor, *, backward: bool) -> Work:
    """Only the last rows are checked, and only they get a gradient in the check, so that the reference fits."""
    rows = slice(-CHECKED_ROWS, None)
    d_out, d_rows = torch.randn_like(q), torch.zeros_like(q)
    d_rows[:, :, rows] = d_out[:, :, rows]

    def expected(dtype: torch.dtype) -> Sequence[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_(backward) for x in (q[:, :, rows], k, v)]
        out = reference.attention(*inputs)
        return torch.autograd.grad(out, inputs, d_out[:, :, rows].to(dtype)) if backward else [out]

    def prepare(maker: Maker) -> tuple[Sequence[Tensor], Callable[[], Any]]:
        inputs = [x.detach().requires_grad_(backward) for x in (q, k, v)]
        out = (call := maker(*inputs))()
        if not backward:
            return [out[:, :, rows]], call
        d_q, d_k, d_v = torch.autograd.grad(out, inputs, d_rows, retain_graph=True)
        return [d_q[:, :, rows], d_k, d_v], lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True)

    # FlashAttention's convention: half of the square if causal, and 2.5 times the forward pass for the backward.
    flops = 4 * q.numel() * k.shape[2] / (2 if q.shape[2] > 1 else 1) * (2.5 if backward else 1)
    least_bytes = 2 * (q.nbytes + k.nbytes) * (2 if backward else 1)
    return Work(prepare, expected(torch.float64), expected(q.dtype), flops, least_bytes)
