"""Tiny checkpoints in foreign layouts, and what they compute, written out in float64 from their descriptions."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import gelu, silu

from tests.tiny import VOCAB

HIDDEN, HEADS, SIZE, WIDE, LAYERS = 32, 4, 16, 48, 2
CHATGLM = {
    "_name_or_path": "THUDM/chatglm2-6b",
    "model_type": "chatglm",
    "num_layers": LAYERS,
    "padded_vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "ffn_hidden_size": WIDE,
    "kv_channels": SIZE,
    "num_attention_heads": HEADS,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "seq_length": 64,
}
NEOX = {
    "model_type": "gpt_neox",
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCAB,
    "hidden_size": HEADS * SIZE,
    "intermediate_size": WIDE,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
}


def _write(folder, config, shapes):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return {name: tensor.double() for name, tensor in weights.items()}


def _rms(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def _linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _attend(q, k, v):
    """[T, heads, size] on as many keys or more, the extra ones first."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    hidden = torch.full((len(q), len(k)), -torch.inf).triu(1 + len(k) - len(q))
    weights = (torch.einsum("qhd,khd->hqk", q, k) / SIZE**0.5 + hidden).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1), weights


def _rotated(x, first, second):
    angles = torch.arange(len(x))[:, None, None] * 1e4 ** (
        -torch.arange(len(first)).double() / len(first)
    )
    out = x.clone()
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def write_chatglm(folder, **changes):
    """Returns a function from one row of ids to its logits and the last layer's attention weights."""
    config = CHATGLM | changes
    groups, prefix = 2 if config["multi_query_attention"] else HEADS, config.get("pre_seq_len", 0)
    shapes = {
        "embedding.word_embeddings.weight": (VOCAB, HIDDEN),
        "output_layer.weight": (VOCAB, HIDDEN),
    }
    shapes |= (
        {"encoder.final_layernorm.weight": (HIDDEN,)} if config.get("post_layer_norm", True) else {}
    )
    shapes |= (
        {"prefix_encoder.embedding.weight": (prefix, 2 * LAYERS * groups * SIZE)} if prefix else {}
    )
    linears = {
        "self_attention.query_key_value": ((HEADS + 2 * groups) * SIZE, HIDDEN),
        "self_attention.dense": (HIDDEN, HEADS * SIZE),
        "mlp.dense_h_to_4h": (2 * WIDE, HIDDEN),
        "mlp.dense_4h_to_h": (HIDDEN, WIDE),
    }
    for block in (f"encoder.layers.{layer}." for layer in range(LAYERS)):
        shapes |= {
            f"{block}{name}_layernorm.weight": (HIDDEN,) for name in ("input", "post_attention")
        }
        for name, shape in linears.items():
            biased = config.get("add_bias_linear") or ("query" in name and config["add_qkv_bias"])
            shapes |= {f"{block}{name}.weight": shape} | (
                {f"{block}{name}.bias": shape[:1]} if biased else {}
            )
    saved = _write(folder, config, {f"transformer.{name}": shape for name, shape in shapes.items()})
    w = {name.removeprefix("transformer."): tensor for name, tensor in saved.items()}

    def forward(ids):
        x = w["embedding.word_embeddings.weight"][ids.cpu()]
        for layer in range(LAYERS):
            block = f"encoder.layers.{layer}."
            fused = _linear(
                w,
                block + "self_attention.query_key_value",
                _rms(x, w[block + "input_layernorm.weight"]),
            )
            q, k, v = fused.view(len(x), -1, SIZE).split([HEADS, groups, groups], dim=1)
            if not config["multi_query_attention"]:
                q, k, v = fused.view(len(x), HEADS, 3, SIZE).unbind(2)
            q, k = (_rotated(one, [0, 2, 4, 6], [1, 3, 5, 7]) for one in (q, k))
            if prefix:
                table = w["prefix_encoder.embedding.weight"].view(prefix, LAYERS, 2, groups, SIZE)[
                    :, layer
                ]
                k, v = torch.cat([table[:, 0], k]), torch.cat([table[:, 1], v])
            attended, weights = _attend(q, k, v)
            x = x + _linear(w, block + "self_attention.dense", attended)
            normed = _rms(x, w[block + "post_attention_layernorm.weight"])
            gate, up = _linear(w, block + "mlp.dense_h_to_4h", normed).chunk(2, dim=-1)
            x = x + _linear(w, block + "mlp.dense_4h_to_h", silu(gate) * up)
        x = (
            _rms(x, w["encoder.final_layernorm.weight"])
            if config.get("post_layer_norm", True)
            else x
        )
        return _linear(w, "output_layer", x), weights

    return forward


def write_neox_13b(folder, **changes):
    config, hidden = NEOX | changes, HEADS * SIZE
    shapes = {
        "gpt_neox.embed_in.weight": (VOCAB, hidden),
        "gpt_neox.final_layer_norm.scale": (hidden,),
    }
    shapes |= {} if config.get("tie_word_embeddings") else {"embed_out.weight": (VOCAB, hidden)}
    linears = {
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "mlp.dense_h_to_4h": (WIDE, hidden),
        "mlp.dense_4h_to_h": (hidden, WIDE),
    }
    for block in (f"gpt_neox.layers.{layer}." for layer in range(LAYERS)):
        shapes |= {
            f"{block}{name}_layernorm.scale": (hidden,) for name in ("input", "post_attention")
        }
        shapes |= {
            f"{block}attention.{name}": (1,)
            for name in ("bias", "masked_bias", "rotary_emb.inv_freq")
        }
        for name, shape in linears.items():
            shapes |= {f"{block}{name}.weight": shape, f"{block}{name}.bias": shape[:1]}
    w = _write(folder, config, shapes)

    def forward(ids):
        x = w["gpt_neox.embed_in.weight"][ids.cpu()]
        for block in (f"gpt_neox.layers.{layer}." for layer in range(LAYERS)):
            fused = _linear(
                w, block + "attention.query_key_value", _rms(x, w[block + "input_layernorm.scale"])
            )
            q, k, v = fused.view(len(x), HEADS, 3, SIZE).unbind(2)
            attended, weights = _attend(
                *(_rotated(one, [*range(8)], [*range(8, 16)]) for one in (q, k)), v
            )
            x = x + _linear(w, block + "attention.dense", attended)
            wide = _linear(
                w, block + "mlp.dense_h_to_4h", _rms(x, w[block + "post_attention_layernorm.scale"])
            )
            x = x + _linear(w, block + "mlp.dense_4h_to_h", gelu(wide, approximate="tanh"))
        head = w.get("embed_out.weight", w["gpt_neox.embed_in.weight"])
        return _rms(x, w["gpt_neox.final_layer_norm.scale"]) @ head.T, weights

    return forward
