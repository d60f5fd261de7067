"""One translator for each family, from a raw config to a `ModelSpec`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kit.config.fields import Fields, flag, fraction, positive, size, text, token_id
from kit.config.rotary_keys import read_lengths, read_rope
from kit.config.spec import ModelSpec


def llama(fields: Fields) -> ModelSpec:
    settings = fields.present(rms_norm_eps=positive, mlp_bias=flag, pretraining_tp=size)
    spec = _decoder(fields, "llama", settings)
    if spec.rope.width != spec.head_dim:
        raise fields.error("partial_rotary_factor is below 1, but Llama rotates whole heads.")
    return spec


def gpt_neox(fields: Fields) -> ModelSpec:
    settings = fields.present(layer_norm_eps=positive, use_parallel_residual=flag, hidden_dropout=fraction)
    spec = _decoder(fields, "gpt_neox", settings, rotary_share=0.25)
    if spec.num_kv_heads != spec.num_heads or spec.head_dim * spec.num_heads != spec.hidden_size:
        raise fields.error("GPT-NeoX cannot have a num_key_value_heads or a head_dim of its own.")
    return spec


# Keyed by transformers' `model_type`.
FAMILIES: dict[str, Callable[[Fields], ModelSpec]] = {"llama": llama, "gpt_neox": gpt_neox}


def _decoder(fields: Fields, family: str, settings: dict[str, Any], *, rotary_share: float = 1.0) -> ModelSpec:
    """Read the keys that transformers' decoders have in common."""
    hidden_size = fields.get("hidden_size", check=size)
    heads = fields.get("num_attention_heads", check=size)
    kv_heads = fields.get("num_key_value_heads", check=size, default=heads)
    if heads % kv_heads:
        raise fields.error(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads}).")
    head_dim = fields.get("head_dim", check=size, default=None)
    if head_dim is None and hidden_size % heads:
        raise fields.error(f"hidden_size ({hidden_size}) is not a multiple of num_attention_heads ({heads}).")
    head_dim = size(f"{fields.origin}: head_dim", head_dim or hidden_size // heads, high=2**16)
    if not fields.get("use_sliding_window", check=flag, default=True):
        fields.used.update(("sliding_window", "max_window_layers"))

    settings = settings | fields.present(
        hidden_act=text,
        attention_bias=flag,
        attention_dropout=fraction,
        initializer_range=fraction,
        tie_word_embeddings=flag,
        use_cache=flag,
        pad_token_id=token_id,
    )
    for key in ("bos_token_id", "eos_token_id"):  # null means "no such token", where absent means the default
        if key in fields.values | fields.overrides:
            settings[key] = fields.get(key, check=token_id, default=None)
    if dtype := fields.get("dtype", "torch_dtype", check=text, default=None):
        settings["dtype"] = dtype.removeprefix("torch.")
    if quantization := fields.get("quantization_config", check=lambda _, value: value, default=None):
        settings["quantization_config"] = quantization

    trained_length, max_length = read_lengths(fields)
    return ModelSpec(
        family=family,
        num_layers=fields.get("num_hidden_layers", check=partial(size, high=10_000)),
        hidden_size=hidden_size,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=fields.get("intermediate_size", check=size),
        vocab_size=fields.get("vocab_size", check=size),
        sliding_window=None,
        trained_length=trained_length,
        max_length=max_length,
        rope=read_rope(fields, head_dim, share=rotary_share),
        settings=settings,
    )
