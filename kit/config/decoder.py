"""The reading that every family shares. A translator says only where its family differs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kit.config.fields import (
    FORMAT_KEY,
    FORMAT_VERSION,
    REQUIRED,
    Check,
    Fields,
    flag,
    fraction,
    positive,
    size,
    text,
    token_id,
    token_ids,
)
from kit.config.rope_keys import read_lengths, read_rope
from kit.config.spec import ModelSpec
from kit.errors import KitError

# A spec's field -> (transformers' usual key, check, default)
USUAL: dict[str, tuple[str, Check, Any]] = {
    "num_layers": ("num_hidden_layers", partial(size, high=10_000), REQUIRED),
    "hidden_size": ("hidden_size", size, REQUIRED),
    "num_heads": ("num_attention_heads", size, REQUIRED),
    "num_kv_heads": ("num_key_value_heads", size, None),
    "head_dim": ("head_dim", size, None),
    "intermediate_size": ("intermediate_size", size, REQUIRED),
    "vocab_size": ("vocab_size", size, REQUIRED),
    "norm_eps": ("rms_norm_eps", positive, 1e-6),
    "activation": ("hidden_act", text, "silu"),
    "tie_embeddings": ("tie_word_embeddings", flag, False),
    "bos_token_id": ("bos_token_id", token_id, None),
    "eos_token_id": ("eos_token_id", token_ids, None),
    "pad_token_id": ("pad_token_id", token_id, None),
}


def read_decoder(
    fields: Fields,
    model_type: str | None,
    *,
    keys: Mapping[str, Sequence[str]] | None = None,
    defaults: Mapping[str, Any] | None = None,
    rope: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    **values: Any,
) -> ModelSpec:
    """A spec for transformers' `model_type`, with `values` as they are given and the rest from the config.

    `keys` has the family's own spellings of a field, and `defaults` its own defaults. `rope` goes to `read_rope`.
    """
    keys, defaults = keys or {}, defaults or {}
    if fields.get(FORMAT_KEY, check=size, default=FORMAT_VERSION) > FORMAT_VERSION:
        raise fields.error(f"{FORMAT_KEY} is above {FORMAT_VERSION}. A later version of the kit saved this: upgrade.")
    for name, (key, check, default) in USUAL.items():
        if name not in values:
            spellings, default = (*keys.get(name, ()), key), defaults.get(name, default)
            values[name] = fields.read(name, *spellings, check=check, default=default, nullable=name.endswith("_id"))

    hidden, heads = values["hidden_size"], values["num_heads"]
    if values["num_kv_heads"] is None:
        values["num_kv_heads"] = fields.derive("num_kv_heads", heads, "as many as the query heads")
    if heads % values["num_kv_heads"]:
        kv_key = keys.get("num_kv_heads", ["num_key_value_heads"])[0]
        raise fields.error(f"num_attention_heads ({heads}) is not a multiple of {kv_key} ({values['num_kv_heads']}).")
    if values["head_dim"] is None:
        if hidden % heads:
            raise fields.error(f"hidden_size ({hidden}) is not a multiple of num_attention_heads ({heads}).")
        values["head_dim"] = fields.derive("head_dim", hidden // heads, "hidden size / heads")
    head_dim = size(f"{fields.origin}: head_dim", values["head_dim"], high=2**16)
    if not fields.get("use_sliding_window", check=flag, default=True):
        fields.used.update(("sliding_window", "max_window_layers"))

    lengths = read_lengths(
        fields, keys.get("max_length", ()), keys.get("trained_length", ()), defaults.get("max_length")
    )
    values["trained_length"], values["max_length"] = lengths
    values["rope"] = read_rope(fields, head_dim, lengths=lengths, **rope or {})
    if values["rope"].width != head_dim and "share" not in (rope or {}):
        raise fields.error("partial_rotary_factor is below 1, but this family rotates whole heads.")

    settings = {
        **fields.present(attention_dropout=fraction, initializer_range=fraction, use_cache=flag),
        **(settings or {}),
    }
    if dtype := fields.get("dtype", "torch_dtype", check=text, default=None):
        settings["dtype"] = dtype.removeprefix("torch.")
    if packed := fields.read("quantization", "quantization_config", check=_an_object, default=None):
        settings["quantization_config"] = packed
        bits = packed.get("bits") or 4 * bool(packed.get("load_in_4bit")) or 8 * bool(packed.get("load_in_8bit"))
        values["quantization"] = str(packed.get("quant_method", "unknown")) + (f", {bits} bits" if bits else "")
    return ModelSpec(family="", **values, _model_type=model_type, _settings=settings)


def _an_object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise KitError(f"{name} must be an object; got {value!r}.")
    return value
