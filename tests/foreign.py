"""Tiny checkpoints in foreign layouts, and what they compute, written out in float64."""

import json
from functools import partial

import torch
from safetensors.torch import save_file
from torch.nn.functional import gelu, silu

from tests.tiny import VOCAB

HIDDEN = 32
HEADS = 4
SIZE = 16  # of a head
WIDE = 48  # the MLP's width
LAYERS = 2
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


def write_chatglm(folder, **changes):
    """Returns a function from a row of ids to its logits and the last layer's attention weights."""
    config = CHATGLM | changes
    shapes = {f"transformer.{name}": shape for name, shape in _chatglm_shapes(config).items()}
    weights = _write(folder, config, shapes)
    return partial(_chatglm, config, _under("transformer.", weights))


def write_neox_13b(folder, **changes):
    """Returns a function like that of `write_chatglm`."""
    config = NEOX | changes
    return partial(_neox, _write(folder, config, _neox_shapes(config)))


def _kv_heads(config):
    return 2 if config["multi_query_attention"] else HEADS


def _chatglm_shapes(config):
    kv_heads = _kv_heads(config)
    shapes = {
        "embedding.word_embeddings.weight": (VOCAB, HIDDEN),
        "output_layer.weight": (VOCAB, HIDDEN),
    }
    if config.get("post_layer_norm", True):
        shapes["encoder.final_layernorm.weight"] = (HIDDEN,)
    if config.get("pre_seq_len"):
        width = LAYERS * 2 * kv_heads * SIZE
        shapes["prefix_encoder.embedding.weight"] = (config["pre_seq_len"], width)
    linears = {
        "self_attention.query_key_value": ((HEADS + 2 * kv_heads) * SIZE, HIDDEN),
        "self_attention.dense": (HIDDEN, HEADS * SIZE),
        "mlp.dense_h_to_4h": (2 * WIDE, HIDDEN),
        "mlp.dense_4h_to_h": (HIDDEN, WIDE),
    }
    for index in range(LAYERS):
        layer = f"encoder.layers.{index}"
        shapes[f"{layer}.input_layernorm.weight"] = (HIDDEN,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (HIDDEN,)
        for name, shape in linears.items():
            shapes[f"{layer}.{name}.weight"] = shape
            if config.get("add_bias_linear") or ("query" in name and config["add_qkv_bias"]):
                shapes[f"{layer}.{name}.bias"] = shape[:1]
    return shapes


def _chatglm(config, weights, ids):
    kv_heads = _kv_heads(config)
    prefix = weights.get("prefix_encoder.embedding.weight")
    x = weights["embedding.word_embeddings.weight"][ids.cpu()]
    for index in range(LAYERS):
        layer = _under(f"encoder.layers.{index}.", weights)
        normed = _rms(x, layer["input_layernorm.weight"])
        fused = _linear(layer, "self_attention.query_key_value", normed)
        if config["multi_query_attention"]:
            q, k, v = fused.view(len(x), -1, SIZE).split([HEADS, kv_heads, kv_heads], dim=1)
        else:
            q, k, v = fused.view(len(x), HEADS, 3, SIZE).unbind(2)
        q, k = (_rotated(one, [0, 2, 4, 6], [1, 3, 5, 7]) for one in (q, k))
        if prefix is not None:
            table = prefix.view(-1, LAYERS, 2, kv_heads, SIZE)[:, index]
            k = torch.cat([table[:, 0], k])
            v = torch.cat([table[:, 1], v])
        attended, attention = _attend(q, k, v)
        x = x + _linear(layer, "self_attention.dense", attended)

        normed = _rms(x, layer["post_attention_layernorm.weight"])
        gate, up = _linear(layer, "mlp.dense_h_to_4h", normed).chunk(2, dim=-1)
        x = x + _linear(layer, "mlp.dense_4h_to_h", silu(gate) * up)
    if config.get("post_layer_norm", True):
        x = _rms(x, weights["encoder.final_layernorm.weight"])
    return _linear(weights, "output_layer", x), attention


def _neox_shapes(config):
    hidden = HEADS * SIZE
    shapes = {
        "gpt_neox.embed_in.weight": (VOCAB, hidden),
        "gpt_neox.final_layer_norm.scale": (hidden,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["embed_out.weight"] = (VOCAB, hidden)
    linears = {
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "mlp.dense_h_to_4h": (WIDE, hidden),
        "mlp.dense_4h_to_h": (hidden, WIDE),
    }
    for index in range(LAYERS):
        layer = f"gpt_neox.layers.{index}"
        shapes[f"{layer}.input_layernorm.scale"] = (hidden,)
        shapes[f"{layer}.post_attention_layernorm.scale"] = (hidden,)
        for buffer in ("bias", "masked_bias", "rotary_emb.inv_freq"):
            shapes[f"{layer}.attention.{buffer}"] = (1,)
        for name, shape in linears.items():
            shapes[f"{layer}.{name}.weight"] = shape
            shapes[f"{layer}.{name}.bias"] = shape[:1]
    return shapes


def _neox(weights, ids):
    embedding = weights["gpt_neox.embed_in.weight"]
    x = embedding[ids.cpu()]
    for index in range(LAYERS):
        layer = _under(f"gpt_neox.layers.{index}.", weights)
        normed = _rms(x, layer["input_layernorm.scale"])
        fused = _linear(layer, "attention.query_key_value", normed)
        q, k, v = fused.view(len(x), HEADS, 3, SIZE).unbind(2)
        q, k = (_rotated(one, [*range(8)], [*range(8, 16)]) for one in (q, k))
        attended, attention = _attend(q, k, v)
        x = x + _linear(layer, "attention.dense", attended)

        normed = _rms(x, layer["post_attention_layernorm.scale"])
        wide = _linear(layer, "mlp.dense_h_to_4h", normed)
        x = x + _linear(layer, "mlp.dense_4h_to_h", gelu(wide, approximate="tanh"))
    head = weights.get("embed_out.weight", embedding)
    return _rms(x, weights["gpt_neox.final_layer_norm.scale"]) @ head.T, attention


def _write(folder, config, shapes):
    """Save random weights of these shapes, and return them in float64."""
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        mean = 1 if "norm" in name else 0
        weights[name] = mean + 0.2 * torch.randn(shape)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return {name: tensor.double() for name, tensor in weights.items()}


def _under(prefix, weights):
    inside = [name for name in weights if name.startswith(prefix)]
    return {name.removeprefix(prefix): weights[name] for name in inside}


def _rms(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _attend(q, k, v):
    """[T, heads, size] on as many keys or more, the extra ones first."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    causal = torch.full((len(q), len(k)), -torch.inf).triu(1 + len(k) - len(q))
    scores = torch.einsum("qhd,khd->hqk", q, k) / SIZE**0.5
    attention = (scores + causal).softmax(-1)
    return torch.einsum("hqk,khd->qhd", attention, v).flatten(1), attention


def _rotated(x, first, second):
    """`x` [T, heads, size], with each channel in `first` rotating with its partner in `second`."""
    frequencies = 1e4 ** (-torch.arange(len(first)).double() / len(first))
    angles = torch.arange(len(x))[:, None, None] * frequencies
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    out = x.clone()
    out[..., first] = turned.real
    out[..., second] = turned.imag
    return out
