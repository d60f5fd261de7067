"""Other implementations, behind the kernels' shapes. Each maker returns the call to time, with its set-up done."""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama import modeling_llama

from kit import kernels

Maker = Callable[..., Callable[[], Any]]

TRITON, TORCH, FLASH = "kit triton", "kit torch", "SDPA flash"
SDPA_BACKENDS = {
    FLASH: SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA math": SDPBackend.MATH,
}
QUADRATIC = ("transformers eager", "SDPA math")


def attention_contenders(on_gpu: bool) -> dict[str, Maker]:
    """Makers of (q, k, v), for causal attention on as many queries as keys, or on one query."""
    found: dict[str, Maker] = {TORCH: partial(kit_attention, "torch"), "transformers eager": _eager_attention}
    found |= {name: partial(_sdpa, SDPA_BACKENDS[name]) for name in (SDPA_BACKENDS if on_gpu else [FLASH, "SDPA math"])}
    if on_gpu:
        found = {TRITON: partial(kit_attention, "triton"), **found, "FlexAttention": _flex}
        if importlib.util.find_spec("flash_attn"):
            found["flash-attn"] = _flash_attn
    return found


def rope_contenders(on_gpu: bool) -> dict[str, Maker]:
    """Makers of (q, k, cos, sin), whose calls return both rotated."""
    found: dict[str, Maker] = {TORCH: partial(_kit_rope, "torch"), "transformers eager": _eager_rope}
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
    return lambda: modeling_llama.eager_attention_forward(module, q, k, v, mask, q.shape[3] ** -0.5)[0].transpose(1, 2)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    def call() -> Tensor:
        # This backend has no grouped heads, so its users pay for the copy.
        group = q.shape[1] // k.shape[1] if backend == SDPBackend.EFFICIENT_ATTENTION else 1
        with sdpa_kernel(backend):
            keys, values = (modeling_llama.repeat_kv(x, group) for x in (k, v))
            return scaled_dot_product_attention(q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=group == 1)

    return call


def _flex(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    torch.compiler.reset()  # or the limit on recompiling would send later lengths to its slow path
    compiled, mask = torch.compile(flex_attention, dynamic=False), None
    if q.shape[2] > 1:
        # Built from blocks, since create_block_mask would first build the whole [T, T] mask.
        row = torch.arange(-(-q.shape[2] // 128), dtype=torch.int32, device=q.device)
        columns = row.repeat(len(row), 1)
        diagonal, below = (torch.ones_like(row), (columns + row[:, None]) % len(row)), (row, columns)
        blocks: Any = [x[None, None] for x in (*diagonal, *below)]
        options: Any = {"mask_mod": lambda b, h, i, j: i >= j, "seq_lengths": (q.shape[2], k.shape[2])}
        mask = BlockMask.from_kv_blocks(*blocks, **options)
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True)


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    function = importlib.import_module("flash_attn").flash_attn_func
    return lambda: function(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)


def _kit_rope(backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], list[Tensor]]:
    return lambda: [kernels.rope(x, cos, sin, backend=backend) for x in (q, k)]


def _eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], Any]:
    return partial(modeling_llama.apply_rotary_pos_emb, q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))


def _liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Callable[[], Any]:
    function = importlib.import_module("liger_kernel.transformers.rope").liger_rotary_pos_emb
    return partial(function, q.clone(), k.clone(), cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))  # it works in place
