"""The families by name, and which family a config belongs to.

Every `model_type` of transformers is a family. Those listed here need more than that.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kit.checkpoint import Checkpoint
from kit.config.chatglm import chatglm, tell_generation
from kit.config.fields import Fields, Values, text, texts
from kit.config.foreign import Translation, deepseek_moe, gpt_neox_13b, internlm2, qwen
from kit.config.presets import NEOX_13B
from kit.errors import KitError, as_list

Rewrite = Callable[[dict[str, object]], Values]
# Something that only one family may have, such as ("model_type", "llama") or ("name", "qwen1").
Mark = tuple[str, str]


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

    @property
    def marks(self) -> set[Mark]:
        names = {("name", _plain(name)) for name in (self.name, *self.aliases)}
        return names | _marks(self.model_types, self.architectures)

    @property
    def is_translated(self) -> bool:
        return self.translate is not None or self.rewrite is not dict


BUILT_IN = (
    Family("gpt_neox", "gpt_neox", model_types=("gpt_neox",), preset="gpt-neox-13b-layernorm"),
    Family("gpt_neox_13b", "gpt_neox", gpt_neox_13b, ("kit_gpt_neox",), preset="gpt-neox-13b"),
    Family("chatglm2", "glm", partial(chatglm, family="chatglm2"), preset="chatglm2-6b"),
    Family("chatglm3", "glm", partial(chatglm, family="chatglm3"), preset="chatglm3-6b"),
    Family(
        "glm-4", "glm", partial(chatglm, family="glm-4"), aliases=("chatglm4",), preset="glm-4-9b"
    ),
    Family("glm", "glm", model_types=("glm", "kit_glm")),
    Family("qwen", "qwen2", qwen, ("qwen",), ("QWenLMHeadModel",), aliases=("qwen1",)),
    Family(
        "deepseek",
        "glm4_moe",
        deepseek_moe,
        ("deepseek",),
        ("DeepseekForCausalLM",),
        aliases=("deepseek_moe",),
    ),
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
    """Add a model family that has a config format of its own, but the architecture and tensor
    names of `base`.

    A config belongs to the family by its `model_type` or its `architectures`. Registering a name
    again replaces it.

    Args:
        name: What `family=` and `spec.family` call the family.
        translate: A function that takes the raw config as a dict, and returns one in `base`'s keys.
        base: A `model_type` of transformers, or another family.
        model_type: The `model_type` of the family's configs, or several. By default it is `name`.
        architecture: A class name in the `architectures` of the family's configs, or several.
        aliases: Other names that `family=` may give.

    Example:
        >>> def from_acme(config):
        ...     config["num_hidden_layers"] = config.pop("depth")
        ...     return config
        >>> kit.register_family("acme", from_acme, base="llama")
        >>> kit.read_spec({"model_type": "acme", "depth": 2}).num_layers
        2
    """
    key = _plain(text("name", name))
    if translate is not None and not callable(translate):
        raise KitError(f"translate must be a function from a dict to a dict; got {translate!r}.")
    parent = find_family(base)

    def rewrite(raw: dict[str, object]) -> Values:
        return parent.rewrite(dict(translate(raw) if translate else raw))

    family = Family(
        name,
        parent.native_type,
        parent.translate,
        model_types=texts("model_type", as_list(model_type or name)),
        architectures=texts("architecture", as_list(architecture)),
        aliases=texts("aliases", as_list(aliases)),
        rewrite=rewrite,
    )
    others = [other for other_key, other in REGISTERED.items() if other_key != key]
    for other in (*BUILT_IN, _native(parent.native_type), *others):
        shared = family.marks & other.marks
        if shared:
            raise KitError(f"The {other.name} family already has the {' '.join(min(shared))}.")
    REGISTERED[key] = family


def find_family(name: object) -> Family:
    listed = (*BUILT_IN, *REGISTERED.values())
    if isinstance(name, str):
        family = _first_with({("name", _plain(name))}, (*listed, *_all_native()))
        if family is not None:
            return family
    translated = ", ".join(one.name for one in listed if one.name != one.native_type)
    raise KitError(
        f"family must be one of {translated}, or a model_type of transformers; got {name!r}."
    )


def recognise(fields: Fields, checkpoint: Checkpoint | None) -> tuple[Family, str]:
    """The family of a config, and how that is known."""
    model_type = fields.get("model_type", check=text, default=None)
    architectures = fields.get("architectures", check=texts, default=())
    model_types = [] if model_type is None else [model_type]
    registered = _first_with(_marks(model_types, architectures), REGISTERED.values())
    if registered is not None:
        return registered, "registered"

    has_chatglm_class = any(name.startswith("ChatGLM") for name in architectures)
    if model_type == "chatglm" or (model_type is None and has_chatglm_class):
        name, evidence = tell_generation(fields, checkpoint)
        return find_family(name), f"derived: {evidence}"

    if model_type is None:
        family = _by_architecture(fields, architectures)
        evidence = "key architectures"
    else:
        family = _by_model_type(fields, model_type)
        evidence = "key model_type"
    if family.name == "gpt_neox" and checkpoint and _has_scale_norms(fields, checkpoint):
        return find_family("gpt_neox_13b"), "derived: its norms' tensor names"
    return family, evidence


def _by_model_type(fields: Fields, model_type: str) -> Family:
    """The architecture is no help here: an unknown type may be any change to the class it names."""
    family = _first_with({("model_type", model_type)}, (*BUILT_IN, *_all_native()))
    if family is None:
        raise fields.error(
            f"model_type {model_type!r} is not supported: transformers {transformers.__version__} "
            "has no class for it, and a checkpoint's own code is never run. A later transformers "
            "may have one."
        )
    return family


def _by_architecture(fields: Fields, architectures: tuple[str, ...]) -> Family:
    # Several types may share a model class, each with other defaults. The class's own type wins.
    own_type = next(filter(None, map(_type_of_class, architectures)), None)
    marks = {("model_type", own_type)} if own_type else _marks((), architectures)
    family = _first_with(marks, (*BUILT_IN, *_all_native()))
    if family is None:
        raise fields.error("model_type is missing. Add it to the file, or pass family=.")
    return family


def _type_of_class(architecture: str) -> str | None:
    model_class = getattr(transformers, architecture, None)
    config_class = getattr(model_class, "config_class", None)
    return getattr(config_class, "model_type", None)


def _has_scale_norms(fields: Fields, checkpoint: Checkpoint) -> bool:
    # Looking at the vocabulary first spares most configs a request to the Hub.
    if not checkpoint.is_local and fields.values.get("vocab_size") != NEOX_13B["vocab_size"]:
        return False
    try:
        return "gpt_neox.final_layer_norm.scale" in checkpoint.tensor_names()
    except KitError:  # a spec needs no weights, and `load` will say what is wrong with them
        return False


def _native(model_type: str) -> Family:
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    architectures = (architecture,) if architecture else ()
    return Family(model_type, model_type, model_types=(model_type,), architectures=architectures)


def _all_native() -> Iterable[Family]:
    return map(_native, CONFIG_MAPPING.keys())


def _marks(model_types: Iterable[str], architectures: Iterable[str]) -> set[Mark]:
    types = {("model_type", name) for name in model_types}
    return types | {("architecture", _plain(name)) for name in architectures}


def _first_with(marks: set[Mark], families: Iterable[Family]) -> Family | None:
    return next((family for family in families if marks & family.marks), None)


def _plain(name: str) -> str:
    """So that "chat_glm_2", "ChatGLM-2" and "chatglm2" are one name."""
    return re.sub(r"[-_ ]", "", name.lower())
