"""Which of a config's keys its transformers class ignores, and which of those may matter."""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from kit.config.altered import FORMAT_KEY, UNALTERED
from kit.config.fields import ROPE_GROUPS
from kit.config.from_transformers import TRAINED_LENGTH
from kit.config.native import keys_of
from kit.config.rope_keys import PARAMETERS
from kit.config.skeleton import modeling_module

# Keys that are read by code that all classes share, or by the kit.
SHARED = {"model_type", "torch_dtype", "quantization_config", "transformers_weights", "is_causal", "per_layer_config"}
SHARED |= {"num_labels", "tokenizer_class", "max_sequence_length", TRAINED_LENGTH, FORMAT_KEY}
# Parameters left over from another kind of scaling change nothing, and neither does YaRN's "finetuned".
IN_ROPE_GROUPS = {"rope_type", "type", "rope_theta", "factor", TRAINED_LENGTH, "finetuned"}
IN_ROPE_GROUPS |= {name for names in PARAMETERS.values() for name in names}
# A switch that merely says what a class always does, and the sign of that in the class's code.
ALWAYS_ON = {"use_qk_norm": "self.q_norm", "qk_norm": "self.q_norm", "attention_bias": "head_dim, bias=True"}
# A key with such a name, switched on and ignored, suggests that the checkpoint computes something else.
CHANGES_THE_MATHS = re.compile(
    r"(^|_)(rope|rotary|alibi|ntk|logn|softcap(ping)?|sliding_window$|experts$|multiplier|qk_(layer)?norm|clip_qkv|kv_lora"
    r"|scale_(emb|depth)|logit_scale|(attention|qkv|mlp)_bias|layer_types|dual_chunk|swiglu|vision_config)(_|$)"
)


def ignored_keys(values: Mapping[str, Any], config_classes: Iterable[type]) -> dict[str, Any]:
    """The items of flattened `values` that no class declares, and that its code never mentions.

    A declaration is not enough to go by: Qwen2, for one, follows a `head_dim` that its config does not declare.
    """
    known = SHARED.union(*map(_keys_read_by, config_classes))
    if "rope_parameters" in known:
        known |= {"rope_theta", *(f"{group}.{name}" for group in ROPE_GROUPS for name in IN_ROPE_GROUPS | known)}
    return {
        key: value
        for key, value in values.items()
        if key not in known and not (key.startswith(ROPE_GROUPS) and isinstance(value, Mapping))
    }


def may_change_the_maths(key: str, value: Any) -> bool:
    is_neutral = not value or (key.endswith(("partial_rotary_factor", "rotary_pct", "multiplier")) and value == 1)
    return not is_neutral and CHANGES_THE_MATHS.search(key) is not None


@cache
def _keys_read_by(config_class: Any) -> frozenset[str]:
    modules = (sys.modules[config_class.__module__], modeling_module(config_class))
    code = "".join(inspect.getsource(module) for module in modules if module)
    mentioned = re.findall(r'(?:config|self)\.(\w+)|"(\w+)"', code)
    keys = keys_of(config_class) | {attribute or string for attribute, string in mentioned}
    keys |= {key for key, sign in ALWAYS_ON.items() if sign in code}
    return frozenset(keys | UNALTERED.get(config_class.model_type, {}).keys())
