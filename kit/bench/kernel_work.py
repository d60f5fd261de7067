"""One step of work for the kernel benchmarks: its inputs, its right answer in float64, and how to time it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.bench.kernel_baselines import Maker
from kit.kernels import reference
from kit.kernels.tolerance import allowed_error, largest_error
from kit.workbench.inputs import rotary_tables
from kit.workbench.timing import median_milliseconds

CHECKED_ROWS = 64  # the last queries, which see the most keys


@dataclass(frozen=True)
class Work:
    """One step at one length. `prepare` turns a contender into (its results for checking, the call to time)."""

    prepare: Callable[[Maker], tuple[Sequence[Tensor], Callable[[], Any]]]
    exact: Sequence[Tensor]
    plain: Sequence[Tensor]
    device: torch.device
    flops: float
    least_bytes: int  # each input read once, and each output written once

    def time(self, call: Callable[[], Any], *, graphed: bool) -> dict[str, Any]:
        ms = median_milliseconds(call, self.device, graphed=graphed)
        return {"ms": ms, "TFLOP/s": self.flops / ms / 1e9 or None, "GB/s": self.least_bytes / ms / 1e6}


def check_and_time(work: Work, maker: Maker, *, graphed: bool) -> dict[str, Any]:
    """A contender's error and time. If it is wrong or fails, it gets a note and no time."""
    try:
        with warnings.catch_warnings(action="ignore"):  # SDPA warns of each backend that it passes over
            results, call = work.prepare(maker)
            pairs = zip(results, work.exact, work.plain, strict=True)
            error = max(largest_error(got, exact) / allowed_error(exact, plain) for got, exact, plain in pairs)
            timing = work.time(call, graphed=graphed) if error <= 1 else {"ms": torch.nan, "note": "WRONG"}
    except Exception as failure:  # a backend that this machine lacks, or tiles that do not fit, must not end the run
        return {"ms": torch.nan, "note": f"failed: {type(failure).__name__}: {failure}".splitlines()[0][:100]}
    return timing | {"error": error}


def rope_work(q: Tensor, k: Tensor) -> Work:
    cos, sin = rotary_tables(q.shape[2], q.shape[3] // 2, dtype=q.dtype, device=q.device)

    def prepare(maker: Maker) -> tuple[Sequence[Tensor], Callable[[], Any]]:
        call = maker(q, k, cos, sin)
        return call(), call

    exact = [reference.rope(x.double(), cos, sin) for x in (q, k)]
    return Work(prepare, exact, [reference.rope(x, cos, sin) for x in (q, k)], q.device, 0, 2 * (q.nbytes + k.nbytes))


def attention_work(q: Tensor, k: Tensor, v: Tensor, *, backward: bool) -> Work:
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
    return Work(prepare, expected(torch.float64), expected(q.dtype), q.device, flops, least_bytes)
