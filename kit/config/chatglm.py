"""ChatGLM2, ChatGLM3 and GLM-4 in their original format, in which they share one `model_type`."""

import re
from functools import partial
from typing import Any

from kit.checkpoint import MAX_CONFIG_BYTES, Checkpoint
from kit.config.fields import Fields, count, flag, positive, size, token_id, token_ids
from kit.config.foreign import Translation

GLM4_VOCABULARY = 151_552
# No released model has these, and transformers' class cannot compute them.
UNUSUAL = {"rmsnorm": False, "apply_residual_connection_post_layernorm": True, "fp32_residual_connection": True}
# A key that marks another architecture under the same model_type.
OTHER_ARCHITECTURES = {
    "position_encoding_2d": "ChatGLM 1, with its two-dimensional positions,",
    "inner_hidden_size": "ChatGLM 1, with its two-dimensional positions,",
    "vision_config": "GLM-4V in its original format",
}


def chatglm(fields: Fields, *, family: str) -> Translation:
    """`rope_ratio` divides positions in ChatGLM2, and multiplies theta from ChatGLM3 on."""
    _refuse_other_architectures(fields)
    fields.used.update(("original_rope", "prefix_projection"))  # one changes nothing, and the tensors show the other
    bits = fields.read("quantization", "quantization_bit", check=count, default=0)
    if bits not in (0, 4, 8):
        raise fields.error(f"quantization_bit must be 0, 4 or 8; got {bits}.")
    bias = fields.read("mlp_bias", "add_bias_linear", check=flag, default=False)
    grouped = fields.get("multi_query_attention", check=flag, default=False)
    eos, pad = (None, None) if family == "glm-4" else (2, 0)
    values = _sizes(fields, grouped) | {
        "rms_norm_eps": fields.read("norm_eps", "layernorm_epsilon", "rms_norm_eps", check=positive, default=1e-5),
        "attention_bias": fields.read("qkv_bias", "add_qkv_bias", check=flag, default=False) or bias,
        "mlp_bias": bias,
        "final_norm": fields.read("final_norm", "post_layer_norm", check=flag, default=True),
        "prefix_length": fields.read("prefix_length", "pre_seq_len", check=count, default=0),
        "eos_token_id": fields.read("eos_token_id", "eos_token_id", check=token_ids, default=eos),
        "pad_token_id": fields.read("pad_token_id", "pad_token_id", check=token_id, default=pad),
    }
    unsupported = tuple(
        f"transformers' GLM cannot follow {key} = {str(value).lower()}"
        for key, value in UNUSUAL.items()
        if fields.get(key, check=flag, default=not value) is value
    )
    return Translation(
        values,
        {"pad_token_id": None} | _rope_ratio(fields, family),
        unsupported,
        layout=family if grouped else f"{family} by head",
        block_prefix="transformer.encoder.layers",
        quantization=f"int{bits}" if bits else None,
    )


def _sizes(fields: Fields, grouped: bool) -> dict[str, Any]:
    hidden = fields.read("hidden_size", "hidden_size", check=size)
    heads = fields.read("num_heads", "num_attention_heads", check=size)
    groups = fields.read("num_kv_heads", "multi_query_group_num", "num_key_value_heads", check=size, default=1)
    if not grouped:
        groups = fields.derive("num_kv_heads", heads, "as many as the query heads")
    if heads % groups:
        raise fields.error(f"num_attention_heads ({heads}) is not a multiple of multi_query_group_num ({groups}).")
    usual_length = fields.get("max_position_embeddings", check=size, default=2048)
    length = fields.read("max_length", "seq_length", check=size, default=usual_length)
    return {
        "num_hidden_layers": fields.read("num_layers", "num_layers", "num_hidden_layers", check=size),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": fields.read("head_dim", "kv_channels", "head_dim", check=size, default=hidden // heads),
        "intermediate_size": fields.read("intermediate_size", "ffn_hidden_size", "intermediate_size", check=size),
        "vocab_size": fields.read("vocab_size", "padded_vocab_size", "vocab_size", check=size),
        "max_position_embeddings": usual_length if "max_position_embeddings" in fields.overrides else length,
    }


def _rope_ratio(fields: Fields, family: str) -> dict[str, Any]:
    ratio = fields.get("rope_ratio", check=partial(positive, low=1, high=1e6), default=1)
    if ratio == 1:
        return {}
    if family != "chatglm2":
        return {"rope_theta": fields.derive("rope.theta", 10_000.0 * ratio, "rope_ratio")}
    fields.derive("rope.kind", "linear", "rope_ratio")
    return {"rope_scaling": {"rope_type": "linear", "factor": fields.derive("rope.factor", ratio, "rope_ratio")}}


def _refuse_other_architectures(fields: Fields) -> None:
    for key, what in OTHER_ARCHITECTURES.items():
        if (fields.values | fields.overrides).get(key) is not None:
            raise fields.error(f"{what} is not supported (the config has {key}).")


def tell_generation(fields: Fields, checkpoint: Checkpoint | None) -> tuple[str, str]:
    """The family and the evidence for it, strongest first. No key declares it."""
    _refuse_other_architectures(fields)
    vocabulary = fields.get("padded_vocab_size", "vocab_size", check=size, default=None)
    if vocabulary == GLM4_VOCABULARY:
        return "glm-4", "its vocabulary"
    hub_id = "" if checkpoint is None or checkpoint.is_local else checkpoint.name
    for name in (str(fields.values.get("_name_or_path")), hub_id):
        if len(named := set(re.findall(r"chatglm[-_]?([23])(?!\d)|glm[-_]?4(?!\d)", name.lower()))) == 1:
            return (f"chatglm{number}" if (number := named.pop()) else "glm-4"), "its name"
    for filename in ("tokenizer_config.json", "tokenization_chatglm.py") if checkpoint else ():
        if checkpoint and (path := checkpoint.find(filename, absent_if_offline=True)):
            with path.open("rb") as file:
                if b"<|user|>" in file.read(MAX_CONFIG_BYTES):
                    return "chatglm3", filename
            if filename.endswith(".py"):
                return "chatglm2", filename
    if isinstance(eos := fields.get("eos_token_id", check=token_ids, default=None), tuple) and len(eos) > 1:
        return "chatglm3" if vocabulary == 65_024 else "glm-4", "its stop ids"

    ratio = fields.get("rope_ratio", check=positive, default=1)
    if ratio == 1:  # the arithmetic is the same, so only the chat format depends on this guess
        is_third = fields.get("seq_length", check=size, default=None) == 8192
        return "chatglm3" if is_third else "chatglm2", "a guess from seq_length"
    if vocabulary == 65_024 and ratio in (16, 50, 500):
        return "chatglm2" if ratio == 16 else "chatglm3", "the rope_ratio of a released model"
    raise fields.error(
        f"rope_ratio {ratio:g} divides positions in ChatGLM2 and multiplies theta in ChatGLM3, and nothing here says "
        'which this is. Pass family="chatglm2" or family="chatglm3".'
    )
