"""The families and presets by name, and which family a config belongs to.

Every `model_type` of transformers is a family. The ones listed here are those that need more than that.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, __version__
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kit.checkpoint import Checkpoint
from kit.config.fields import Fields, list_of, text
from kit.config.foreign import (
    Translation,
    chatglm,
    deepseek_moe,
    gpt_neox_13b,
    internlm2,
    qwen,
    tell_generation,
)
from kit.errors import KitError, as_list

Rewrite = Callable[[dict[str, Any]], Mapping[str, Any]]
COLUMNS = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size",
    "vocab_size", "max_position_embeddings", "rms_norm_eps",
)  # fmt: skip
LLAMA3_SCALING = {
    "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}  # fmt: skip
LLAMA3 = {
    "rope_theta": 5e5,
    "rope_scaling": LLAMA3_SCALING,
    "bos_token_id": 128_000,
    "eos_token_id": 128_001,
}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN = {"rope_theta": 1e6, "bos_token_id": 151_643, "eos_token_id": 151_645}
GLM = {"multi_query_attention": True, "add_qkv_bias": True}
GLM2_32K, GLM3_32K = GLM | {"rope_ratio": 16}, GLM | {"rope_ratio": 50}
NEOX = {"rotary_pct": 1.0, "hidden_act": "gelu_pytorch_tanh"}
GLM4 = GLM | {"eos_token_id": [151_329, 151_336, 151_338], "pad_token_id": 151_329}
# name: (family, dtype, COLUMNS, further keys)
# fmt: off
PRESETS: dict[str, tuple[str, str, tuple[float, ...], dict[str, Any]]] = {
    "llama-2-7b":      ("llama",        "float16",  (32, 4096, 32, 32, 11008,  32000,   4096, 1e-5), {}),
    "llama-2-70b":     ("llama",        "float16",  (80, 8192, 64,  8, 28672,  32000,   4096, 1e-5), {}),
    "llama-3.1-8b":    ("llama",        "bfloat16", (32, 4096, 32,  8, 14336, 128256, 131072, 1e-5), LLAMA3),
    "mistral-7b":      ("mistral",      "bfloat16", (32, 4096, 32,  8, 14336,  32000,  32768, 1e-5), {}),
    "mixtral-8x7b":    ("mixtral",      "bfloat16", (32, 4096, 32,  8, 14336,  32000,  32768, 1e-5), MIXTRAL),
    "qwen2.5-7b":      ("qwen2",        "bfloat16", (28, 3584, 28,  4, 18944, 152064,  32768, 1e-6), QWEN),
    "chatglm2-6b":     ("chatglm2",     "float16",  (28, 4096, 32,  2, 13696,  65024,  32768, 1e-5), GLM),
    "chatglm2-6b-32k": ("chatglm2",     "float16",  (28, 4096, 32,  2, 13696,  65024,  32768, 1e-5), GLM2_32K),
    "chatglm3-6b":     ("chatglm3",     "float16",  (28, 4096, 32,  2, 13696,  65024,   8192, 1e-5), GLM),
    "chatglm3-6b-32k": ("chatglm3",     "float16",  (28, 4096, 32,  2, 13696,  65024,  32768, 1e-5), GLM3_32K),
    "glm-4-9b":        ("glm-4",        "bfloat16", (40, 4096, 32,  2, 13696, 151552,   8192, 1.5625e-7), GLM4),
    "gpt-neox-13b":    ("gpt_neox_13b", "float16",  (40, 5120, 40,  0, 20480, 250752,   4096, 1e-5), {}),
    "gpt-neox-13b-layernorm": ("gpt_neox", "float16", (40, 5120, 40, 0, 20480, 250752,  4096, 1e-5), NEOX),
}


@dataclass(frozen=True)
class Family:
    name: str
    native_type: str  # the model_type of the transformers class that computes it
    translate: Callable[[Fields], Translation] | None = None
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    preset: str | None = None  # stands in for a missing config.json
    rewrite: Rewrite = dict  # a user's, applied to the raw config


BUILT_IN = (
    Family("gpt_neox", "gpt_neox", model_types=("gpt_neox",), preset="gpt-neox-13b-layernorm"),
    Family("gpt_neox_13b", "gpt_neox", gpt_neox_13b, ("kit_gpt_neox",), preset="gpt-neox-13b"),
    Family("chatglm2", "glm", partial(chatglm, family="chatglm2"), preset="chatglm2-6b"),
    Family("chatglm3", "glm", partial(chatglm, family="chatglm3"), preset="chatglm3-6b"),
    Family("glm-4", "glm", partial(chatglm, family="glm-4"), aliases=("chatglm4",), preset="glm-4-9b"),
    Family("glm", "glm", model_types=("glm", "kit_glm")),
    Family("qwen", "qwen2", qwen, ("qwen",), ("QWenLMHeadModel",), ("qwen1",)),
    Family("deepseek", "glm4_moe", deepseek_moe, ("deepseek",), ("DeepseekForCausalLM",), ("deepseek_moe",)),
    Family("internlm2", "llama", internlm2, ("internlm2",), ("InternLM2ForCausalLM",)),
)
REGISTERED: dict[str, Family] = {}


def register_family(
    name: str,
    translate: Rewrite | None = None,
    *,
    base: str = "llama",
    model_type: str | Iterable[str] = (),
    architecture: str | Iterable[str] = (),
    aliases: str | Iterable[str] = (),
) -> None:
    """Add a model family that has a config format of its own, but the architecture and tensor names of `base`.

    `translate` takes the raw config and returns one in `base`'s keys. A config belongs to the family by its
    `model_type` (by default `name`) or `architecture`, and `family=` may give `name` or one of `aliases`.
    Registering a name again replaces it.
    """
    given = {"model_type": model_type or name, "architecture": architecture, "aliases": aliases}
    types, architectures, others = (tuple(list_of(text)(key, as_list(value))) for key, value in given.items())
    if translate is not None and not callable(translate):
        raise KitError(f"translate must be a function from a dict to a dict; got {translate!r}.")
    parent, key = find_family(base), _plain(text("name", name))

    def rewrite(raw: dict[str, object]) -> Mapping[str, Any]:
        return parent.rewrite(dict(translate(raw) if translate else raw))

    family = Family(name, parent.native_type, parent.translate, types, architectures, others, rewrite=rewrite)
    for other in (*BUILT_IN, _native(parent.native_type), *(one for taken, one in REGISTERED.items() if taken != key)):
        if shared := _claims(family) & _claims(other):
            raise KitError(f"The {other.name} family already has the {' '.join(min(shared))}.")
    REGISTERED[key] = family


def find_family(name: object) -> Family:
    for family in (*BUILT_IN, *REGISTERED.values(), *map(_native, CONFIG_MAPPING.keys())):
        if isinstance(name, str) and ("name", _plain(name)) in _claims(family):
            return family
    translated = ", ".join(one.name for one in (*BUILT_IN, *REGISTERED.values()) if one.name != one.native_type)
    raise KitError(f"family must be one of {translated}, or a model_type of transformers; got {name!r}.")


def recognise(fields: Fields, checkpoint: Checkpoint | None) -> tuple[Family, str]:
    """The family of a config, and how that is known."""
    model_type = fields.get("model_type", check=text, default=None)
    architectures = fields.get("architectures", check=list_of(text), default=[])
    marks = {("model_type", model_type), *(("architecture", _plain(name)) for name in architectures)}
    if family := next((one for one in REGISTERED.values() if marks & _claims(one)), None):
        return family, "registered"
    if model_type == "chatglm" or (model_type is None and any(name.startswith("ChatGLM") for name in architectures)):
        name, evidence = tell_generation(fields, checkpoint)
        return find_family(name), f"derived: {evidence}"

    # An unknown model_type may be any change to the architecture that it names.
    marks = marks if model_type is None else {("model_type", model_type)}
    if model_type is None and (named := next(filter(None, map(_type_of_class, architectures)), None)):
        marks = {("model_type", named)}
    candidates = (*BUILT_IN, *map(_native, CONFIG_MAPPING.keys()))
    if (family := next((one for one in candidates if marks & _claims(one)), None)) is None:
        if model_type is None:
            raise fields.error("model_type is missing. Add it to the file, or pass family=.")
        raise fields.error(
            f"model_type {model_type!r} is not supported: transformers {__version__} has no class for it, and a "
            "checkpoint's own code is never run. A later transformers may have one."
        )
    if family.name == "gpt_neox" and checkpoint is not None and _has_scale_norms(fields, checkpoint):
        return find_family("gpt_neox_13b"), "derived: its norms' tensor names"
    return family, "key architectures" if model_type is None else "key model_type"


def _native(model_type: str) -> Family:
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return Family(model_type, model_type, None, (model_type,), (architecture,) if architecture else ())


def _type_of_class(architecture: str) -> str | None:
    """Several types may share a model class, each with other defaults. This is the type of the class's own config."""
    return getattr(getattr(getattr(transformers, architecture, None), "config_class", None), "model_type", None)


def _has_scale_norms(fields: Fields, checkpoint: Checkpoint) -> bool:
    if not checkpoint.is_local and fields.values.get("vocab_size") != 250_752:  # spares most configs a request
        return False
    try:
        return "gpt_neox.final_layer_norm.scale" in checkpoint.tensor_names()
    except KitError:  # a spec needs no weights, and `load` will say what is wrong with them
        return False


def _claims(family: Family) -> set[tuple[str, Any]]:
    names = {("name", _plain(name)) for name in (family.name, *family.aliases)}
    architectures = {("architecture", _plain(name)) for name in family.architectures}
    return names | architectures | {("model_type", name) for name in family.model_types}


def _plain(name: str) -> str:
    """So that "chat_glm_2", "ChatGLM-2" and "chatglm2" are one name."""
    return re.sub(r"[-_ ]", "", name.lower())




# fmt: on


def find_preset(name: object) -> str | None:
    return (
        key
        if isinstance(name, str) and (key := name.lower().replace("_", "-")) in PRESETS
        else None
    )


def preset_values(name: str) -> dict[str, object]:
    """The preset as a config. A size of 0 is left out, so that it follows from the others."""
    family, dtype, sizes, further = PRESETS[name]
    values = (
        {key: size for key, size in zip(COLUMNS, sizes, strict=True) if size}
        | {"dtype": dtype}
        | further
    )
    if family.startswith("gpt_neox"):
        values["layer_norm_eps"] = values.pop("rms_norm_eps")
    return values
