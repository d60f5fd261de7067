"""One step of work for the kernel benchmarks: its right answer, and how to check and time it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kit.bench.contenders import Call, Maker, Mod
from kit.bench.results import Row
from kit.kernels import reference
from kit.kernels.reference import allowed_error, largest_error
from kit.workbench.timing import median_milliseconds, rotary_tables

CHECKED_ROWS = 64  # the last queries, which see the most keys
LONGEST_NOTE = 200  # characters
Prepared = tuple[Sequence[Tensor], Call]  # a contender's results for checking, and the call to time


@dataclass(frozen=True)
class Work:
    """One step at one length."""

    prepare: Callable[[Maker], Prepared]
    exact: Sequence[Tensor]  # the reference's results in float64
    plain: Sequence[Tensor]  # and in the inputs' dtype
    device: torch.device
    flops: float | None  # of matrix products
    least_bytes: int  # each input read once, and each output written once
    timed: bool = True  # the interpreter's time says nothing of a kernel's

    def error_of(self, results: Sequence[Tensor]) -> float:
        """The largest, as a share of the tolerance."""
        return max(
            largest_error(got, exact) / allowed_error(exact, plain)
            for got, exact, plain in zip(results, self.exact, self.plain, strict=True)
        )

    def time(self, call: Call, *, graphed: bool) -> Row:
        if not self.timed:
            return {}
        ms = median_milliseconds(call, self.device, graphed=graphed)
        tflops = None if self.flops is None else self.flops / ms / 1e9
        return {"ms": ms, "TFLOP/s": tflops, "GB/s": self.least_bytes / ms / 1e6}


def untimed(note: str) -> Row:
    return {"ms": torch.nan, "note": note}


def failed(failure: Exception) -> Row:
    note = f"failed: {type(failure).__name__}: {failure}"
    return untimed(" ".join(note.split())[:LONGEST_NOTE])


def check_and_time(work: Work, maker: Maker, *, graphed: bool) -> Row:
    """A contender's error and time. If it is wrong or fails, it gets a note and no time."""
    try:
        # SDPA warns of each backend that it passes over.
        with warnings.catch_warnings(action="ignore"):
            results, call = work.prepare(maker)
            error = work.error_of(results)
            timing = work.time(call, graphed=graphed) if error <= 1 else untimed("WRONG")
    except Exception as failure:
        # A backend that this machine lacks, or tiles that do not fit, must not end the run.
        return failed(failure)
    return timing | {"error": error}


def rope_work(q: Tensor, k: Tensor) -> Work:
    cos, sin = rotary_tables(q.shape[2], q.shape[3] // 2, dtype=q.dtype, device=q.device)

    def prepare(maker: Maker) -> Prepared:
        call = maker(q, k, cos, sin)
        return tree_leaves(call()), call

    exact = [reference.rope(x.double(), cos, sin) for x in (q, k)]
    plain = [reference.rope(x, cos, sin) for x in (q, k)]
    return Work(prepare, exact, plain, q.device, flops=None, least_bytes=2 * (q.nbytes + k.nbytes))


def attention_work(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    backward: bool,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Work:
    """So that the reference fits, only the last rows are checked and get a gradient there."""
    rows = slice(-CHECKED_ROWS, None)
    d_out = torch.randn_like(q)
    d_checked = torch.zeros_like(q)
    d_checked[:, :, rows] = d_out[:, :, rows]

    def expected(dtype: torch.dtype) -> Sequence[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_(backward) for x in (q[:, :, rows], k, v)]
        (out,) = tree_leaves(reference.attention(*inputs, score_mod=score_mod, mask_mod=mask_mod))
        return torch.autograd.grad(out, inputs, d_out[:, :, rows].to(dtype)) if backward else [out]

    def prepare(maker: Maker) -> Prepared:
        inputs = [x.detach().requires_grad_(backward) for x in (q, k, v)]
        call = maker(*inputs)
        (out,) = tree_leaves(call())
        if not backward:
            return [out[:, :, rows]], call
        gradients = partial(torch.autograd.grad, out, inputs, retain_graph=True)
        d_q, d_k, d_v = gradients(d_checked)
        return [d_q[:, :, rows], d_k, d_v], partial(gradients, d_out)

    # The counts follow FlashAttention's convention.
    flops: float = 4 * q.numel() * k.shape[2]
    least_bytes = 2 * (q.nbytes + k.nbytes)
    if q.shape[2] > 1:  # the causal mask hides half of the square
        flops /= 2
    if backward:
        flops *= 2.5
        least_bytes *= 2
    return Work(prepare, expected(torch.float64), expected(q.dtype), q.device, flops, least_bytes)
