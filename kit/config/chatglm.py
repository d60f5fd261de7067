"""The original format of ChatGLM2, ChatGLM3 and GLM-4: its translator, and telling them apart."""

import re
from functools import partial

from kit.checkpoint import MAX_CONFIG_BYTES, Checkpoint
from kit.config.fields import Fields, Values, count, size, token_id, token_ids
from kit.config.foreign import Translation
from kit.errors import check_flag, check_number, check_positive

CHATGLM_VOCABULARY = 65_024
GLM4_VOCABULARY = 151_552
RELEASED_RATIOS: dict[float, str] = {16: "chatglm2", 50: "chatglm3", 500: "chatglm3"}
NAMES = {
    "chatglm2": re.compile(r"chatglm[-_]?2(?!\d)", re.IGNORECASE),
    "chatglm3": re.compile(r"chatglm[-_]?3(?!\d)", re.IGNORECASE),
    "glm-4": re.compile(r"glm[-_]?4(?!\d)", re.IGNORECASE),
}
# No released model has these settings, and transformers' class cannot compute them.
UNUSUAL = {
    "rmsnorm": False,
    "apply_residual_connection_post_layernorm": True,
    "fp32_residual_connection": True,
}
# A key that marks another architecture under the same model_type.
OTHER_ARCHITECTURES = {
    "position_encoding_2d": "ChatGLM 1, with its two-dimensional positions,",
    "inner_hidden_size": "ChatGLM 1, with its two-dimensional positions,",
    "vision_config": "GLM-4V in its original format",
}


def chatglm(fields: Fields, *, family: str) -> Translation:
    """A config of the generation `family`, in the keys of transformers' `GlmConfig`."""
    _refuse_other_architectures(fields)
    # The first of these changes nothing, and the tensors show the second.
    fields.used.update(("original_rope", "prefix_projection"))
    bits = fields.read("quantization", "quantization_bit", check=count, default=0)
    if bits not in (0, 4, 8):
        raise fields.error(f"quantization_bit must be 0, 4 or 8; got {bits}.")
    is_grouped = fields.get("multi_query_attention", check=check_flag, default=False)
    unsupported = tuple(
        f"transformers' GLM cannot follow {key} = {str(setting).lower()}"
        for key, setting in UNUSUAL.items()
        if fields.get(key, check=check_flag, default=None) is setting
    )
    return Translation(
        values={**_sizes(fields, is_grouped), **_parts(fields), **_token_ids(fields, family)},
        defaults={"pad_token_id": None, **_rope(fields, family)},
        unsupported=unsupported,
        layout=family if is_grouped else f"{family} by head",
        block_prefix="transformer.encoder.layers",
        quantization=f"int{bits}" if bits else None,
    )


def _sizes(fields: Fields, is_grouped: bool) -> Values:
    layers = fields.require("num_layers", "num_layers", "num_hidden_layers", check=size)
    hidden = fields.require("hidden_size", "hidden_size", check=size)
    heads = fields.require("num_heads", "num_attention_heads", check=size)
    head_dim = fields.read("head_dim", "kv_channels", "head_dim", check=size, default=None)
    width = fields.require("intermediate_size", "ffn_hidden_size", "intermediate_size", check=size)
    vocabulary = fields.require("vocab_size", "padded_vocab_size", "vocab_size", check=size)
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": _kv_heads(fields, heads, is_grouped),
        "head_dim": head_dim or hidden // heads,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        "max_position_embeddings": _max_length(fields),
    }


def _kv_heads(fields: Fields, heads: int, is_grouped: bool) -> int:
    spellings = ("multi_query_group_num", "num_key_value_heads")
    groups = fields.read("num_kv_heads", *spellings, check=size, default=1)
    if not is_grouped:
        return fields.derive("num_kv_heads", heads, "as many as the query heads")
    if heads % groups:
        raise fields.error(
            f"num_attention_heads ({heads}) is not a multiple of multi_query_group_num ({groups})."
        )
    return groups


def _max_length(fields: Fields) -> int:
    """`seq_length` wins over the usual key, unless that one is an override."""
    usual = fields.get("max_position_embeddings", check=size, default=2048)
    own = fields.read("max_length", "seq_length", check=size, default=usual)
    return usual if "max_position_embeddings" in fields.overrides else own


def _parts(fields: Fields) -> Values:
    spellings = ("layernorm_epsilon", "rms_norm_eps")
    norm_eps = fields.read("norm_eps", *spellings, check=check_positive, default=1e-5)
    qkv_bias = fields.read("qkv_bias", "add_qkv_bias", check=check_flag, default=False)
    every_bias = fields.read("mlp_bias", "add_bias_linear", check=check_flag, default=False)
    return {
        "rms_norm_eps": norm_eps,
        "attention_bias": qkv_bias or every_bias,
        "mlp_bias": every_bias,
        "final_norm": fields.read("final_norm", "post_layer_norm", check=check_flag, default=True),
        "prefix_length": fields.read("prefix_length", "pre_seq_len", check=count, default=0),
    }


def _token_ids(fields: Fields, family: str) -> Values:
    eos = None if family == "glm-4" else 2
    pad = None if family == "glm-4" else 0
    return {
        "eos_token_id": fields.read("eos_token_id", "eos_token_id", check=token_ids, default=eos),
        "pad_token_id": fields.read("pad_token_id", "pad_token_id", check=token_id, default=pad),
    }


def _rope(fields: Fields, family: str) -> Values:
    """`rope_ratio` divides positions in ChatGLM2, and multiplies theta from ChatGLM3 on."""
    ratio = fields.get("rope_ratio", check=partial(check_number, low=1, high=1e6), default=1)
    if ratio == 1:
        return {}
    if family != "chatglm2":
        return {"rope_theta": fields.derive("rope.theta", 10_000.0 * ratio, "rope_ratio")}
    kind = fields.derive("rope.kind", "linear", "rope_ratio")
    factor = fields.derive("rope.factor", ratio, "rope_ratio")
    return {"rope_scaling": {"rope_type": kind, "factor": factor}}


def _refuse_other_architectures(fields: Fields) -> None:
    values = fields.values | fields.overrides
    for key, architecture in OTHER_ARCHITECTURES.items():
        if values.get(key) is not None:
            raise fields.error(f"{architecture} is not supported (the config has {key}).")


def tell_generation(fields: Fields, checkpoint: Checkpoint | None) -> tuple[str, str]:
    """The family and the evidence for it. No key declares it, so the strongest sign decides."""
    _refuse_other_architectures(fields)
    vocabulary = fields.get("padded_vocab_size", "vocab_size", check=size, default=None)
    if vocabulary == GLM4_VOCABULARY:
        return "glm-4", "its vocabulary"

    named = _named_in(str(fields.values.get("_name_or_path")))
    if named is None and checkpoint is not None and not checkpoint.is_local:
        named = _named_in(checkpoint.name)
    if named is not None:
        return named, "its name"

    by_tokenizer = None if checkpoint is None else _by_tokenizer(checkpoint)
    if by_tokenizer is not None:
        return by_tokenizer

    stop_ids = fields.get("eos_token_id", check=token_ids, default=None)
    if isinstance(stop_ids, tuple) and len(stop_ids) > 1:
        family = "chatglm3" if vocabulary == CHATGLM_VOCABULARY else "glm-4"
        return family, "its stop ids"
    return _by_rope_ratio(fields, vocabulary)


def _named_in(name: str) -> str | None:
    """The generation that `name` mentions, if it mentions only one."""
    families = [family for family, pattern in NAMES.items() if pattern.search(name)]
    return families[0] if len(families) == 1 else None


def _by_tokenizer(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """ChatGLM3 brought the role tokens. Only the tokenizer's code proves that there are none."""
    for filename in ("tokenizer_config.json", "tokenization_chatglm.py"):
        path = checkpoint.find(filename, absent_if_offline=True)
        if path is None:
            continue
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES)
        if b"<|user|>" in content:
            return "chatglm3", filename
        if filename.endswith(".py"):
            return "chatglm2", filename
    return None


def _by_rope_ratio(fields: Fields, vocabulary: int | None) -> tuple[str, str]:
    ratio = fields.get("rope_ratio", check=check_positive, default=1)
    if ratio == 1:
        # The arithmetic is the same, so only the chat format depends on this guess.
        length = fields.get("seq_length", check=size, default=None)
        family = "chatglm3" if length == 8192 else "chatglm2"
        return family, "a guess from seq_length"
    if vocabulary == CHATGLM_VOCABULARY and ratio in RELEASED_RATIOS:
        return RELEASED_RATIOS[ratio], "the rope_ratio of a released model"
    raise fields.error(
        f"rope_ratio {ratio:g} divides positions in ChatGLM2 and multiplies theta in ChatGLM3, and "
        'nothing here says which this is. Pass family="chatglm2" or family="chatglm3".'
    )
