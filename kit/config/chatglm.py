"""ChatGLM2, ChatGLM3 and GLM-4, which share one `model_type`, and transformers' own GLM."""

import re
from dataclasses import replace
from functools import partial

from kit.checkpoint import MAX_CONFIG_BYTES, Checkpoint
from kit.config.decoder import read_decoder
from kit.config.fields import Fields, count, flag, positive, size, token_ids
from kit.config.spec import ModelSpec
from kit.errors import check_integer

ROTATION = {"pairing": "adjacent", "share": 0.5}
GLM4_VOCABULARY = 151_552
KEYS = {
    "num_layers": ["num_layers"],
    "num_kv_heads": ["multi_query_group_num"],
    "head_dim": ["kv_channels"],
    "intermediate_size": ["ffn_hidden_size"],
    "vocab_size": ["padded_vocab_size"],
    "norm_eps": ["layernorm_epsilon"],
    "max_length": ["seq_length"],
}
# No released model has these, and transformers' class cannot compute them.
UNUSUAL = {"rmsnorm": False, "apply_residual_connection_post_layernorm": True, "fp32_residual_connection": True}


def chatglm(fields: Fields, *, family: str) -> ModelSpec:
    """The original format. `rope_ratio` divides positions in ChatGLM2, and multiplies theta from ChatGLM3 on."""
    fields.used.add("original_rope")  # which changes nothing
    ratio = fields.get("rope_ratio", check=partial(positive, low=1, high=1e6), default=1)
    scaling = {"linear": ratio} if family == "chatglm2" else {"theta": 10_000.0 * ratio}
    bias = fields.read("mlp_bias", "add_bias_linear", check=flag, default=False)
    qkv_bias = fields.read("qkv_bias", "add_qkv_bias", check=flag, default=False)
    bits = fields.read("quantization", "quantization_bit", check=partial(check_integer, low=0), default=0)
    if bits not in (0, 4, 8):
        raise fields.error(f"quantization_bit must be 0, 4 or 8; got {bits}.")
    quantization_source = fields.sources["quantization"]
    grouped = fields.get("multi_query_attention", check=flag, default=False)
    spec = read_decoder(
        fields,
        "glm",
        keys=KEYS,
        defaults={"norm_eps": 1e-5, "num_kv_heads": 1}
        | ({} if family == "glm-4" else {"eos_token_id": 2, "pad_token_id": 0}),
        rope=ROTATION | scaling,
        qkv_bias=qkv_bias or bias,
        output_bias=fields.derive("output_bias", bias, "as mlp_bias"),
        mlp_bias=bias,
        final_norm=fields.read("final_norm", "post_layer_norm", check=flag, default=True),
        prefix_length=fields.read("prefix_length", "pre_seq_len", check=count, default=0),
        quantization=f"int{bits}" if bits else None,
        block_prefix="transformer.encoder.layers",
        unsupported=tuple(
            f"transformers' GLM cannot follow {key} = {str(value).lower()}"
            for key, value in UNUSUAL.items()
            if fields.get(key, check=flag, default=not value) is value
        ),
        **({} if grouped else {"num_kv_heads": None}),
    )
    fields.used.update(("multi_query_group_num", "prefix_projection"))  # the tensors show a projection
    if bits:
        fields.sources["quantization"] = quantization_source
    for name in ("rope.kind", "rope.factor") if family == "chatglm2" else ("rope.theta",):
        if ratio != 1 and fields.sources[name] == "default":
            fields.derive(name, None, "rope_ratio")
    return replace(spec, _layout=family if grouped else f"{family} by head")


def glm(fields: Fields) -> ModelSpec:
    """transformers' own format, in which the kit saves a converted model. The last three keys are the kit's."""
    bias = fields.read("mlp_bias", "mlp_bias", check=flag, default=False)
    return read_decoder(
        fields,
        "glm",
        defaults={"norm_eps": 1.5625e-7, "num_kv_heads": 2, "max_length": 131_072},
        rope=ROTATION,
        qkv_bias=fields.read("qkv_bias", "attention_bias", check=flag, default=True),
        output_bias=fields.derive("output_bias", bias, "as mlp_bias"),
        mlp_bias=bias,
        final_norm=fields.read("final_norm", "final_norm", check=flag, default=True),
        prefix_length=fields.read("prefix_length", "prefix_length", check=count, default=0),
    )


def tell_generation(fields: Fields, checkpoint: Checkpoint | None) -> tuple[str, str]:
    """The family and the evidence for it, strongest first. No key declares it."""
    vocabulary = fields.get("padded_vocab_size", "vocab_size", check=size, default=None)
    if vocabulary == GLM4_VOCABULARY:
        return "glm-4", "its vocabulary"
    hub_id = "" if checkpoint is None or checkpoint.is_local else checkpoint.name
    for name in (str(fields.values.get("_name_or_path")), hub_id):
        if len(named := set(re.findall(r"chatglm[-_]?([23])(?!\d)|glm[-_]?4(?!\d)", name.lower()))) == 1:
            return (f"chatglm{number}" if (number := named.pop()) else "glm-4"), "its name"
    for filename in ("tokenizer_config.json", "tokenization_chatglm.py") if checkpoint else ():
        if checkpoint and (path := checkpoint.find(filename)):
            with path.open("rb") as file:
                if b"<|user|>" in file.read(MAX_CONFIG_BYTES):
                    return "chatglm3", filename
            if filename.endswith(".py"):
                return "chatglm2", filename
    if isinstance(eos := fields.get("eos_token_id", check=token_ids, default=None), tuple) and len(eos) > 1:
        return "chatglm3" if vocabulary == 65_024 else "glm-4", "its stop ids"

    ratio = fields.get("rope_ratio", check=positive, default=1)
    if ratio == 1:  # the maths is the same, and only the chat format hangs on this guess
        is_third = fields.get("seq_length", check=size, default=None) == 8192
        return "chatglm3" if is_third else "chatglm2", "a guess from seq_length"
    if vocabulary == 65_024 and ratio in (16, 50, 500):
        return "chatglm2" if ratio == 16 else "chatglm3", "the rope_ratio of a released model"
    raise fields.error(
        f"rope_ratio {ratio:g} divides positions in ChatGLM2 and multiplies theta in ChatGLM3, and nothing here says "
        'which this is. Pass family="chatglm2" or family="chatglm3".'
    )
