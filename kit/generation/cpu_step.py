"""The decode step of a Llama layer on a CPU, for when nothing is compiled. It makes half as many calls.

With packed weights, a small model spends more time between its products than in them: on module calls, attribute
lookups and reshapes. This does transformers' arithmetic in the same order without those, so its logits are equal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kit.model.changes import Attribute
from kit.model.parts import cache_keyword, find_decoder, has_hooks
from kit.quantization.layers import MOST_PACKED_ROWS, PackedLinear

BLOCKS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer")
Function = Callable[[Tensor], Tensor]


def short_steps(model: Any) -> list[Attribute]:
    """The attributes that give this step to each layer that is known to compute exactly the same."""
    decoder = find_decoder(model)
    plain = decoder.config._attn_implementation == "sdpa" and getattr(decoder.config, "hidden_act", None) == "silu"
    blocks = [block for block in getattr(decoder, "layers", ()) if plain and _is_stock(block)]
    return [(block, "forward", _step_of(block)) for block in blocks]


def _is_stock(block: Any) -> bool:
    """A user's hook or replacement must still run. One on a linear layer does, in `_bound`."""
    if type(block).__name__ not in BLOCKS or "forward" in vars(block):
        return False
    parts = (block.input_layernorm, block.self_attn, block.post_attention_layernorm, block.mlp)
    home = type(block).__module__
    if not home.startswith("transformers.") or any(type(part).__module__ != home for part in parts):
        return False
    dtypes = {(norm.weight.device.type, norm.weight.dtype) for norm in parts[::2]}
    activation = block.mlp.act_fn
    is_silu = type(activation).__name__ in ("SiLU", "SiLUActivation")
    return dtypes == {("cpu", torch.float32)} and is_silu and all(map(_is_untouched, (*parts, activation)))


def _is_untouched(module: nn.Module) -> bool:
    return not (has_hooks(module) or "forward" in vars(module))


def _bound(layer: Any) -> Function:
    """`layer` as a function from [B, in] to [B, out]."""
    if _is_untouched(layer) and type(layer) is nn.Linear:
        return partial(linear, weight=layer.weight, bias=layer.bias)
    if _is_untouched(layer) and isinstance(layer, PackedLinear) and layer.has_product:
        return layer.step()
    return lambda x: layer(x[:, None])[:, 0]


def _bound_norm(norm: Any) -> Function:
    return partial(torch.rms_norm, normalized_shape=norm.weight.shape, weight=norm.weight, eps=norm.variance_epsilon)


def _step_of(block: Any) -> Callable[..., Tensor]:
    attention, mlp, stock, keyword = block.self_attn, block.mlp, block.forward, cache_keyword(block)
    norm_1, norm_2 = map(_bound_norm, (block.input_layernorm, block.post_attention_layernorm))
    to_q, to_k, to_v, to_out = (_bound(getattr(attention, f"{name}_proj")) for name in "qkvo")
    gate, up, down = map(_bound, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    index, scale, size = attention.layer_idx, attention.scaling, attention.head_dim
    heads = (attention.config.num_attention_heads, attention.config.num_key_value_heads)
    signs = torch.ones(size).index_fill(0, torch.arange(size // 2), -1)

    def step(hidden: Tensor, *args: Any, **given: Any) -> Tensor:
        batch, tokens, _ = hidden.shape
        if tokens > 1 or batch > MOST_PACKED_ROWS or given.get(keyword) is None:
            return stock(hidden, *args, **given)
        (cos, sin), x = given["position_embeddings"], hidden.view(batch, -1)
        normed = norm_1(x)
        both = torch.cat([to_q(normed), to_k(normed)], dim=1).view(batch, -1, size)
        both = (both * cos).add_(both.roll(size // 2, 2).mul_(sin * signs))
        q, k = both.unsqueeze(2).split_with_sizes(heads, 1)
        k, v = given[keyword].layers[index].update(k, to_v(normed).view(batch, -1, 1, size))
        if (mask := given.get("attention_mask")) is None:
            out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        else:  # how transformers groups the heads under a mask varies by version, and changes the last bit
            out, _ = sdpa_attention_forward(attention, q, k, v, mask, scaling=scale)
        x = x + to_out(out.view(batch, -1))
        normed = norm_2(x)
        return x.add_(down(silu(gate(normed)).mul_(up(normed)))).unsqueeze(1)

    return step
