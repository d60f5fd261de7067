"""One step of work for the kernel benchmarks: its right answer in float64, who can do it, and how to time them.

Each contender is a maker, which does its set-up and returns the call to time.
"""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama import modeling_llama

from kit import kernels
from kit.kernels import reference
from kit.kernels.reference import allowed_error, largest_error
from kit.workbench.timing import median_milliseconds, rotary_tables

CHECKED_ROWS = 64  # the last queries, which see the most keys
Maker = Callable[..., Callable[[], Any]]
TRITON, TORCH, FLASH = "kit triton", "kit torch", "SDPA flash"
SDPA_BACKENDS = {
    FLASH: SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA math": SDPBackend.MATH,
}
QUADRATIC = ("transformers eager", "SDPA math")


@dataclass(frozen=True)
class Work:
    """One step at one length. `prepare` turns a contender into (its results for checking, the call to time)."""

    prepare: Callable[[Maker], tuple[Sequence[Tensor], Callable[[], Any]]]
    exact: Sequence[Tensor]
    plain: Sequence[Tensor]
    device: torch.device
    flops: float
    least_bytes: int  # each input read once, and each output written once

    def time(self, call: Callable[[], object], *, graphed: bool) -> dict[str, Any]:
        ms = median_milliseconds(call, self.device, graphed=graphed)
        return {
            "ms": ms,
            "TFLOP/s": self.flops / ms / 1e9 or None,
            "GB/s": self.least_bytes / ms / 1e6,
        }


def check_and_time(work: Work, maker: Maker, *, graphed: bool) -> dict[str, object]:
    """A contender's error and time. If it is wrong or fails, it gets a note and no time."""
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # SDPA warns of each backend that it passes over
            results, call = work.prepare(maker)
            pairs = zip(results, work.exact, work.plain, strict=True)
            error = max(
                largest_error(got, exact) / allowed_error(exact, plain)
                for got, exact, plain in pairs
            )
            timing = (
                work.time(call, graphed=graphed)
                if error <= 1
                else {"ms": torch.nan, "note": "WRONG"}
            )
    except Exception as failure:  # a backend that this machine lacks, or tiles that do not fit, must not end the run
        return {
            "ms": torch.nan,
            "note": f"failed: {type(failure).__name__}: {failure}".splitlines()[0][:100],
        }
    return timing | {"error": error}


def rope_work(q: Tensor, k: Tensor) -> Work:
    cos, sin = rotary_tables(q.shape[2], q.shape[3] // 2, dtype=q.dtype, device=q.device)

    def prepare(maker: Maker) -> tuple[Sequence[Tensor], Callable[[], object]]:
        call = maker(q, k, cos, sin)
        return call(), call

    exact = [reference.rope(x.double(), cos, sin) for x in (q, k)]
    return Work(
        prepare,
        exact,
        [reference.rope(x, cos, sin) for x in (q, k)],
        q.device,
        0,
        2 * (q.nbytes + k.nbytes),
    )


def attention_work(q: Tensor, k: Tensor, v: Tensor, *, backward: bool) -> Work:
    """Only the last rows are checked, and only they get a gradient in the check, so that the reference fits."""
    rows = slice(-CHECKED_ROWS, None)
    d_out, d_rows = torch.randn_like(q), torch.zeros_like(q)
    d_rows[:, :, rows] = d_out[:, :, rows]

    def expected(dtype: torch.dtype) -> Sequence[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_(backward) for x in (q[:, :, rows], k, v)]
        out = reference.attention(*inputs)
        return torch.autograd.grad(out, inputs, d_out[:, :, rows].to(dtype)) if backward else [out]

    def prepare(maker: Maker) -> tuple[Sequence[Tensor], Callable[[], object]]:
        inputs = [x.detach().requires_grad_(backward) for x in (q, k, v)]
        out = (call := maker(*inputs))()
        if not backward:
            return [out[:, :, rows]], call
        d_q, d_k, d_v = torch.autograd.grad(out, inputs, d_rows, retain_graph=True)
        return [d_q[:, :, rows], d_k, d_v], lambda: torch.autograd.grad(
            out, inputs, d_out, retain_graph=True
        )

    # FlashAttention's convention: half of the square if causal, and 2.5 times the forward pass for the backward.
    flops = 4 * q.numel() * k.shape[2] / (2 if q.shape[2] > 1 else 1) * (2.5 if backward else 1)
    least_bytes = 2 * (q.nbytes + k.nbytes) * (2 if backward else 1)
    return Work(prepare, expected(torch.float64), expected(q.dtype), q.device, flops, least_bytes)


def attention_contenders(on_gpu: bool) -> dict[str, Maker]:
    """Makers of (q, k, v), for causal attention on as many queries as keys, or on one query."""
    found: dict[str, Maker] = {
        TORCH: partial(kit_attention, "torch"),
        "transformers eager": _eager_attention,
    }
    found |= {
        name: partial(_sdpa, SDPA_BACKENDS[name])
        for name in (SDPA_BACKENDS if on_gpu else [FLASH, "SDPA math"])
    }
    if on_gpu:
        found = {TRITON: partial(kit_attention, "triton"), **found, "FlexAttention": _flex}
        if importlib.util.find_spec("flash_attn"):
            found["flash-attn"] = _flash_attn
    return found


def rope_contenders(on_gpu: bool) -> dict[str, Maker]:
    """Makers of (q, k, cos, sin), whose calls return both rotated."""
    found: dict[str, Maker] = {
        TORCH: partial(_kit_rope, "torch"),
        "transformers eager": _eager_rope,
    }
    if on_gpu:
        found = {TRITON: partial(_kit_rope, "triton"), **found}
        if importlib.util.find_spec("liger_kernel"):
            found["Liger"] = _liger
    return found


def kit_attention(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    return lambda: kernels.attention(q, k, v, backend=backend)


def _eager_attention(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    module = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], training=False)
    mask = q.new_full((1, 1, q.shape[2], k.shape[2]), -torch.inf).triu(1 + k.shape[2] - q.shape[2])
    return lambda: modeling_llama.eager_attention_forward(
        module, q, k, v, mask, q.shape[3] ** -0.5
    )[0].transpose(1, 2)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    def call() -> Tensor:
        # This backend has no grouped heads, so its users pay for the copy.
        group = q.shape[1] // k.shape[1] if backend == SDPBackend.EFFICIENT_ATTENTION else 1
        with sdpa_kernel(backend):
            keys, values = (modeling_llama.repeat_kv(x, group) for x in (k, v))
            return scaled_dot_product_attention(
                q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=group == 1
            )

    return call


def _flex(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], object]:
    torch.compiler.reset()  # or the limit on recompiling would send later lengths to its slow path
    compiled, mask = torch.compile(flex_attention, dynamic=False), None
    if q.shape[2] > 1:
        # Built from blocks, since create_block_mask would first build the whole [T, T] mask.
        row = torch.arange(-(-q.shape[2] // 128), dtype=torch.int32, device=q.device)
        columns = row.repeat(len(row), 1)
        diagonal, below = (
            (torch.ones_like(row), (columns + row[:, None]) % len(row)),
            (row, columns),
        )
        blocks: Any = [x[None, None] for x in (*diagonal, *below)]
        options: Any = {
            "mask_mod": lambda b, h, i, j: i >= j,
            "seq_lengths": (q.shape[2], k.shape[2]),
        }
        mask = BlockMask.from_kv_blocks(*blocks, **options)
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True)


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    function = importlib.import_module("flash_attn").flash_attn_func
    return lambda: function(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)


def _kit_rope(
    backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> Callable[[], list[Tensor]]:
    return lambda: [kernels.rope(x, cos, sin, backend=backend) for x in (q, k)]


def _eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], object]:
    return partial(
        modeling_llama.apply_rotary_pos_emb, q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    )


def _liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], object]:
    function = importlib.import_module("liger_kernel.transformers.rope").liger_rotary_pos_emb
    return partial(
        function, q.clone(), k.clone(), cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    )  # it works in place
