"""The families by name, and which of them a config belongs to."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kit.checkpoint import Checkpoint
from kit.config import chatglm, families
from kit.config.fields import Fields, list_of, text
from kit.config.spec import ModelSpec
from kit.errors import KitError, as_list

Rewrite = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Family:
    name: str
    translate: Callable[[Fields], ModelSpec]
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    preset: str | None = None  # stands in for a missing config.json
    rewrite: Rewrite = dict  # a user's, applied to the raw config


def _native(name: str, translate: Callable[[Fields], ModelSpec], *further_types: str) -> Family:
    return Family(name, translate, (name, *further_types), (f"{name}ForCausalLM",))


BUILT_IN = (
    _native("llama", families.llama),
    _native("gpt_neox", families.gpt_neox),
    Family("gpt_neox_13b", partial(families.gpt_neox, large=True), ("kit_gpt_neox",), preset="gpt-neox-13b"),
    Family("chatglm2", partial(chatglm.chatglm, family="chatglm2"), preset="chatglm2-6b"),
    Family("chatglm3", partial(chatglm.chatglm, family="chatglm3"), preset="chatglm3-6b"),
    Family("glm-4", partial(chatglm.chatglm, family="glm-4"), aliases=("chatglm4",), preset="glm-4-9b"),
    _native("glm", chatglm.glm, "kit_glm"),
    _native("mistral", families.mistral),
    _native("mixtral", families.mixtral),
    Family("qwen", families.qwen, ("qwen",), ("QWenLMHeadModel",), ("qwen1",)),
    _native("qwen2", families.qwen2),
    _native("qwen2_moe", families.qwen2_moe),
    _native("qwen3", families.qwen3),
    _native("qwen3_moe", families.qwen3_moe),
    Family("deepseek", families.deepseek_moe, ("deepseek",), ("DeepseekForCausalLM",), ("deepseek_moe",)),
    _native("internlm2", families.internlm2),
    _native("phi3", families.phi3),
)
REGISTERED: dict[str, Family] = {}

# A key that marks an architecture which no family here can hold.
FOREIGN = {
    "position_encoding_2d": "ChatGLM 1, with its two-dimensional positions,",
    "inner_hidden_size": "ChatGLM 1, with its two-dimensional positions,",
    "kv_lora_rank": "multi-head latent attention",
    "swiglu_limit": "gpt-oss, with its learned attention sinks and clamped SwiGLU,",
    "vision_config": "a vision model",
}


def register_family(
    name: str,
    translate: Rewrite | None = None,
    *,
    base: str = "llama",
    model_type: str | Iterable[str] = (),
    architecture: str | Iterable[str] = (),
    aliases: str | Iterable[str] = (),
) -> None:
    """Add a family that computes what `base` does, with the same tensor names, under a config of its own.

    `translate` takes the raw config and returns one in `base`'s keys. A config belongs to the family by its
    `model_type` (by default `name`) or `architecture`, and `family=` may give `name` or one of `aliases`.
    Registering a name again replaces it.
    """
    given = {"model_type": model_type or name, "architecture": architecture, "aliases": aliases}
    types, architectures, others = (tuple(list_of(text)(key, as_list(value))) for key, value in given.items())
    if translate is not None and not callable(translate):
        raise KitError(f"translate must be a function from a dict to a dict; got {translate!r}.")
    parent, key = find_family(base), _plain(text("name", name))

    def rewrite(raw: dict[str, Any]) -> Mapping[str, Any]:
        return parent.rewrite(dict(translate(raw) if translate else raw))

    family = Family(name, parent.translate, types, architectures, others, rewrite=rewrite)
    for other in (*BUILT_IN, *(one for taken, one in REGISTERED.items() if taken != key)):
        if shared := _claims(family) & _claims(other):
            raise KitError(f"The {other.name} family already has the {' '.join(min(shared))}.")
    REGISTERED[key] = family


def find_family(name: Any) -> Family:
    for family in _all():
        if isinstance(name, str) and ("name", _plain(name)) in _claims(family):
            return family
    raise KitError(f"family must be one of {', '.join(one.name for one in _all())}; got {name!r}.")


def refuse_foreign(fields: Fields) -> None:
    for key, what in FOREIGN.items():
        if (fields.values | fields.overrides).get(key) is not None:
            raise fields.error(f"{what} is not supported (the config has {key}).")


def recognise(fields: Fields, checkpoint: Checkpoint | None) -> tuple[Family, str]:
    """The family of a config, and how that is known."""
    model_type = fields.get("model_type", check=text, default=None)
    architectures = fields.get("architectures", check=list_of(text), default=[])
    marks = {("model_type", model_type), *(("architecture", _plain(name)) for name in architectures)}
    if family := next((one for one in REGISTERED.values() if marks & _claims(one)), None):
        return family, "registered"

    refuse_foreign(fields)
    if model_type == "chatglm" or (model_type is None and any(name.startswith("ChatGLM") for name in architectures)):
        name, evidence = chatglm.tell_generation(fields, checkpoint)
        return find_family(name), f"derived: {evidence}"
    # An unknown model_type may be any change to the architecture that it names.
    marks = marks if model_type is None else {("model_type", model_type)}
    if (family := next((one for one in BUILT_IN if marks & _claims(one)), None)) is None:
        problem = "model_type is missing" if model_type is None else f"model_type {model_type!r} is not supported"
        raise fields.error(
            f"{problem}. The families are {', '.join(one.name for one in _all())}. If it is one of those under "
            "another name, pass family= or use kit.register_family."
        )
    if family.name == "gpt_neox" and checkpoint is not None and _has_scale_norms(fields, checkpoint):
        return find_family("gpt_neox_13b"), "derived: its norms' tensor names"
    return family, "key architectures" if model_type is None else "key model_type"


def _has_scale_norms(fields: Fields, checkpoint: Checkpoint) -> bool:
    if not checkpoint.is_local and fields.values.get("vocab_size") != 250_752:  # spares most configs a request
        return False
    try:
        return "gpt_neox.final_layer_norm.scale" in checkpoint.tensor_names()
    except KitError:  # a spec needs no weights, and `load` will say what is wrong with them
        return False


def _all() -> list[Family]:
    return [*BUILT_IN, *REGISTERED.values()]


def _claims(family: Family) -> set[tuple[str, Any]]:
    names = {("name", _plain(name)) for name in (family.name, *family.aliases)}
    architectures = {("architecture", _plain(name)) for name in family.architectures}
    return names | architectures | {("model_type", name) for name in family.model_types}


def _plain(name: str) -> str:
    """So that "chat_glm_2", "ChatGLM-2" and "chatglm2" are one name."""
    return re.sub(r"[-_ ]", "", name.lower())
