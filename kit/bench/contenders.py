"""Who can do a step of the kernel benchmarks: the kit's two backends, and the alternatives.

Each contender is a maker, which does its set-up and returns the call to time.
"""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama import modeling_llama

from kit import kernels

Call = Callable[[], object]
Maker = Callable[..., Call]
Mod = Callable[..., Tensor]  # a score_mod or a mask_mod, in PyTorch

TRITON = "kit triton"
TORCH = "kit torch"
EAGER = "transformers eager"
FLASH = "SDPA flash"
EFFICIENT = "SDPA efficient"
CUDNN = "SDPA cuDNN"
MATH = "SDPA math"
FLEX = "FlexAttention"
QUADRATIC = (EAGER, MATH)  # in memory
SDPA_BACKENDS = {
    FLASH: SDPBackend.FLASH_ATTENTION,
    EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    MATH: SDPBackend.MATH,
}
FLEX_BLOCK = 128


def attention_contenders(on_gpu: bool) -> dict[str, Maker]:
    """Makers of (q, k, v), for causal attention on as many queries as keys, or on one query."""
    found: dict[str, Maker] = {}
    if on_gpu:
        found[TRITON] = partial(kit_attention, "triton")
    found[TORCH] = partial(kit_attention, "torch")
    found[EAGER] = _eager_attention
    for name, backend in SDPA_BACKENDS.items():
        if on_gpu or name in (FLASH, MATH):
            found[name] = partial(_sdpa, backend)
    if on_gpu:
        found[FLEX] = flex
    if on_gpu and importlib.util.find_spec("flash_attn"):
        found["flash-attn"] = _flash_attn
    return found


def rope_contenders(on_gpu: bool) -> dict[str, Maker]:
    """Makers of (q, k, cos, sin), whose calls return both rotated."""
    found: dict[str, Maker] = {}
    if on_gpu:
        found[TRITON] = partial(_kit_rope, "triton")
    found[TORCH] = partial(_kit_rope, "torch")
    found[EAGER] = _eager_rope
    if on_gpu and importlib.util.find_spec("liger_kernel"):
        found["Liger"] = _liger
    return found


def kit_attention(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Call:
    return partial(kernels.attention, q, k, v, backend=backend)


def _eager_attention(q: Tensor, k: Tensor, v: Tensor) -> Call:
    _, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    module = SimpleNamespace(num_key_value_groups=heads // kv_heads, training=False)
    mask = q.new_full((1, 1, queries, keys), -torch.inf).triu(1 + keys - queries)

    def call() -> Tensor:
        out, _ = modeling_llama.eager_attention_forward(module, q, k, v, mask, head_dim**-0.5)
        return out.transpose(1, 2)

    return call


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Call:
    # The efficient backend has no grouped heads, so its users pay for copying them.
    copies = q.shape[1] // k.shape[1] if backend == SDPBackend.EFFICIENT_ATTENTION else 1

    def call() -> Tensor:
        keys = modeling_llama.repeat_kv(k, copies)
        values = modeling_llama.repeat_kv(v, copies)
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=copies == 1
            )

    return call


def flex(
    q: Tensor, k: Tensor, v: Tensor, *, score_mod: Mod | None = None, mask_mod: Mod | None = None
) -> Call:
    """Compiled FlexAttention, with its block mask already built."""
    torch.compiler.reset()  # or the limit on recompiling would send later lengths to its slow path
    compiled = torch.compile(flex_attention, dynamic=False)
    tokens = q.shape[2]
    mask = None  # one query sees every key
    if mask_mod is not None:
        both = and_masks(_is_causal, mask_mod)
        mask = create_block_mask(both, None, None, tokens, tokens, q.device, FLEX_BLOCK)
    elif tokens > 1:
        mask = _causal_block_mask(tokens, q.device)
    return partial(compiled, q, k, v, score_mod=score_mod, block_mask=mask, enable_gqa=True)


def _is_causal(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def _causal_block_mask(tokens: int, device: torch.device) -> BlockMask:
    """Built from blocks, since `create_block_mask` would first build the whole [T, T] mask.

    Each row of blocks has one that needs the mask, on the diagonal, and full ones before that.
    """
    blocks = math.ceil(tokens / FLEX_BLOCK)
    rows = torch.arange(blocks, dtype=torch.int32, device=device)
    in_order = rows.repeat(blocks, 1)
    diagonal_first = (in_order + rows[:, None]) % blocks
    return BlockMask.from_kv_blocks(
        kv_num_blocks=torch.ones_like(rows)[None, None],
        kv_indices=diagonal_first[None, None],
        full_kv_num_blocks=rows[None, None],
        full_kv_indices=in_order[None, None],
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=_is_causal,
        seq_lengths=(tokens, tokens),
    )


def _flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Call:
    attend = importlib.import_module("flash_attn").flash_attn_func

    def call() -> Tensor:
        token_major = [x.transpose(1, 2) for x in (q, k, v)]
        return attend(*token_major, causal=True).transpose(1, 2)

    return call


def _kit_rope(backend: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    return lambda: [kernels.rope(x, cos, sin, backend=backend) for x in (q, k)]


def _eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    return partial(modeling_llama.apply_rotary_pos_emb, q, k, *_doubled(cos, sin))


def _liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    rotate_in_place = importlib.import_module("liger_kernel.transformers.rope").liger_rotary_pos_emb
    return partial(rotate_in_place, q.clone(), k.clone(), *_doubled(cos, sin))


def _doubled(cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    """transformers' tables hold each angle twice."""
    return cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
