"""The config values for a scaled rotary embedding, from which transformers builds it again."""

from transformers import PreTrainedConfig

from kit.errors import KitError
from kit.internals import quietly
from kit.model.changes import edited_config
from kit.rope.from_config import TRAINED_LENGTH, head_size, rope_parameters_by_type
from kit.rope.spec import MSCALES, PARAMETERS, RopeSpec

# The keys of a config that a scaling may set.
CONFIG_KEYS = {"rope_parameters", "max_position_embeddings", "head_dim", TRAINED_LENGTH}
# The keys of `rope_parameters` that another scaling replaces. The rest describe the model.
SCALING_KEYS = {"type", "factor", "finetuned", TRAINED_LENGTH}.union(MSCALES, *PARAMETERS.values())


def config_changes(
    config: PreTrainedConfig, layer_type: str | None, rope: RopeSpec, length: int
) -> dict[str, object]:
    """The config values for `rope`, or for an equivalent if this family cannot hold its kind."""
    has_two_sets = rope.params.get("short_factor") != rope.params.get("long_factor")
    if has_two_sets and config.model_type == "phimoe":
        raise KitError("transformers' PhiMoE never uses long_factor. Try yarn or stretch.")
    if rope.kind == "dynamic":
        candidates = [rope]
        length = rope.trained_length  # transformers starts it at max_position_embeddings
    else:
        candidates = [rope, rope.as_longrope()]
    for candidate in candidates:
        parameters = _rope_parameters(config, layer_type, candidate)
        changes = _with_lengths(config, layer_type, parameters, rope.trained_length, length)
        if _kind_read_back(edited_config(config, changes), layer_type) == candidate.kind:
            return changes
    raise KitError(
        f"{type(config).__name__} cannot hold {rope.kind} scaling, so it could not be saved. Try "
        "ntk or yarn."
    )


def _rope_parameters(
    config: PreTrainedConfig, layer_type: str | None, rope: RopeSpec
) -> dict[str, object]:
    """The new `rope_parameters` of one layer type."""
    own = rope_parameters_by_type(config)[layer_type]
    parameters = {key: value for key, value in own.items() if key not in SCALING_KEYS}
    if "llama_4_scaling_beta" in own:  # this scale on the queries counts in trained lengths
        parameters[TRAINED_LENGTH] = own[TRAINED_LENGTH]
    parameters |= rope.to_transformers(rope.width)
    if rope.kind == "longrope":
        parameters |= dict.fromkeys(("attention_factor", *MSCALES), rope.attention_factor)
    return parameters


def _with_lengths(
    config: PreTrainedConfig,
    layer_type: str | None,
    parameters: dict[str, object],
    trained_length: int,
    length: int,
) -> dict[str, object]:
    """`parameters` in their place in a config, with the other values that they need."""
    changes: dict[str, object] = {"rope_parameters": parameters, "max_position_embeddings": length}
    if layer_type is not None:
        changes["rope_parameters"] = config.rope_parameters | {layer_type: parameters}
    if vars(config).get("head_dim", 0) is None:  # transformers' scalings fail on None
        changes["head_dim"] = head_size(config)
    would_be_lost = TRAINED_LENGTH not in parameters and length != trained_length
    if hasattr(config, TRAINED_LENGTH) or would_be_lost:
        changes[TRAINED_LENGTH] = trained_length
    return changes


def _kind_read_back(config: PreTrainedConfig, layer_type: str | None) -> str | None:
    """The kind of scaling that `config` has after a save and a load, or None if that fails."""
    with quietly():
        try:
            reloaded = type(config).from_dict(config.to_dict())
            return str(rope_parameters_by_type(reloaded)[layer_type]["rope_type"])
        except Exception:  # transformers' validators raise several classes
            return None
