"""`read_spec`: a model's description from its config alone, by looking at the empty model that the config builds."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kit.config.empty_model import empty_model, run_on_meta
from kit.config.open_config import OpenedConfig, open_config
from kit.config.overrides import FIELD_KEYS, value_of
from kit.config.spec import Experts, ModelSpec, Weights
from kit.errors import KitError, as_list, warn_user
from kit.internals import quietly
from kit.model.parts import find_decoder, head_and_embedding, layer_stack, module_name, moe_modules
from kit.model.quantized import scheme_in
from kit.model.rope import model_rope, rope_modules
from kit.rope.from_config import FULL_ATTENTION, layer_config, lengths_of, rope_parameters_by_type
from kit.rope.spec import RopeSpec

LINEAR = (nn.Linear, Conv1D)
QK_NORM = re.compile(r"(q|qk|query)_(layer_?)?norm$")
BEFORE_LAYERS = re.compile(r"norm_emb|embeddings_layernorm")
GATE = re.compile(r"gate_(up_)?proj|input_linear|\bw3\b")
MLP = re.compile(r"(^|[._])(mlps?|feed_forward|ffns?|ff|fc2)([._]|$)|\d\.output\.dense")
PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def read_spec(
    source: object,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> ModelSpec:
    """Describe the model of `source`: a Hub id, a folder, a JSON file, a preset, a dict, or a model or its config.

    `family` names the architecture where the config does not, or the preset for a folder with no config.json.
    `overrides` replaces values, named as in the config or as fields of `ModelSpec`; None removes one. No weights
    are read.
    """
    if not isinstance(source, ModelSpec):
        return describe(
            open_config(source, family=family, revision=revision, token=token, overrides=overrides)
        )
    if family or overrides:
        raise KitError(
            "family= and overrides= apply to a config, but this source is already a spec."
        )
    return source


def describe(opened: OpenedConfig) -> ModelSpec:
    try:
        with quietly():
            stack = layer_stack(model := empty_model(opened.config))
    except KitError as error:
        raise KitError(f"{opened.origin}: {error}") from error
    text, own_config = opened.config.get_text_config(), find_decoder(model).config
    config, attention, found = layer_config(own_config), _attention_in(model), None
    with contextlib.suppress(KitError):
        found = run_on_meta(model)
    layers = getattr(config, "num_hidden_layers", None) or len(stack)
    kinds = _layer_types(own_config, layers, attention)
    rotates = tuple(kind not in ("linear_attention", "conv") for kind in kinds)
    rotates = (
        found.rotates if found and rope_modules(model) and len(found.rotates) == layers else rotates
    )
    ropes = _ropes(model, {kind for kind, does in zip(kinds, rotates, strict=True) if does})
    windowed = tuple(
        index for index, kind in enumerate(kinds) if "sliding" in kind and _window(text)
    )
    chunked = tuple(index for index, kind in enumerate(kinds) if kind == "chunked_attention")
    head, embedding = head_and_embedding(model)
    trained, claimed = lengths_of(config)
    return ModelSpec(
        family=opened.family,
        num_layers=layers,
        **_sizes(model, config, attention),
        trained_length=trained,
        max_length=claimed,
        rope=ropes.get(FULL_ATTENTION)
        or (next(iter(ropes.values())) if _all_alike(ropes, config) else None),
        ropes=ropes,
        layer_types=kinds,
        rotating_layers=tuple(
            index for index, kind in enumerate(kinds) if rotates[index] and kind in ropes
        ),
        sliding_window=_window(text) if windowed else None,
        windowed_layers=windowed,
        chunk_size=value_of(config, "chunk_size") if chunked else None,
        **_parts(model, config, attention),
        experts=_experts(model, config),
        tie_embeddings=getattr(head, "weight", None) is getattr(embedding, "weight", embedding),
        prefix_length=value_of(config, "prefix_length") or 0,
        **{
            name: _token_id(opened.config, name)
            for name in ("bos_token_id", "eos_token_id", "pad_token_id")
        },
        quantization=opened.translation.quantization
        or scheme_in(getattr(opened.config, "quantization_config", None)),
        block_prefix=opened.translation.block_prefix or module_name(model, stack),
        unsupported=opened.translation.unsupported,
        sources=opened.sources,
        unused=opened.unused,
        _config=opened.config,
        _weights=_weights(model),
        _caches=found.caches if found else None,
        _describe_again=_with_edits,
    )


def _with_edits(config: PreTrainedConfig, edits: Mapping[str, Any]) -> ModelSpec:
    """The spec of `config` after changes to a spec's fields."""
    overrides = {
        name: value for name, value in edits.items() if name in FIELD_KEYS and name != "experts"
    }
    if (rope := edits.get("rope")) is not None:
        overrides["rope_parameters"] = rope.to_transformers(rope.width)
    return describe(open_config(config, overrides=overrides))


def _window(config: PreTrainedConfig) -> int | None:
    return value_of(layer_config(config, "sliding_attention"), "sliding_window")


def _all_alike(ropes: dict[str, RopeSpec], config: PreTrainedConfig) -> bool:
    """Whether any of `ropes` can stand for the model's, as it cannot where that of the full layers is unknown."""
    return bool(ropes) and (
        FULL_ATTENTION not in rope_parameters_by_type(config)
        or FULL_ATTENTION not in config.layer_types
    )


def _attention_in(model: PreTrainedModel) -> Any:
    """The softmax attention of the first full-attention layer, or else of any. Mamba has none."""
    kinds = getattr(find_decoder(model).config, "layer_types", None) or ()
    full = [
        layer
        for layer, kind in zip(layer_stack(model), kinds, strict=False)
        if kind == FULL_ATTENTION
    ]
    modules = (module for layer in (*full, *layer_stack(model)) for module in layer.modules())
    found = [one for one in modules if type(one).__name__.endswith(("Attention", "Attn", "MLA"))]
    return next((one for one in found if hasattr(one, "is_causal")), found[0] if found else None)


def _layer_types(config: PreTrainedConfig, layers: int, attention: nn.Module) -> tuple[str, ...]:
    """transformers' own names. Where a config lists none, its window or its chunks apply to every layer."""
    if len(listed := getattr(config, "layer_types", None) or ()) == layers:
        return tuple(listed)
    if attention is None:
        return ("linear_attention",) * layers
    if value_of(config, "sliding_window"):
        return ("sliding_attention",) * layers
    return ("chunked_attention" if value_of(config, "chunk_size") else FULL_ATTENTION,) * layers


def _ropes(model: PreTrainedModel, kinds: set[str]) -> dict[str, RopeSpec]:
    """The rotary embedding of each of `kinds`. One that cannot be described is left out, with a warning."""
    config, ropes = find_decoder(model).config, {}
    has_rope = (rope_modules(model) and rope_parameters_by_type(config)) or vars(config).get(
        "rotary_dim"
    )
    for kind in sorted(kinds) if has_rope else ():
        try:
            ropes[kind] = model_rope(model, kind if getattr(config, "layer_types", None) else None)
        except (KitError, AttributeError, TypeError) as error:
            message = f"The spec leaves out the rotary embedding of the {kind} layers: {error}"
            warn_user(message)
    return ropes


def _sizes(
    model: PreTrainedModel, config: PreTrainedConfig, attention: nn.Module
) -> dict[str, Any]:
    def of_attention(*names: str) -> Any:
        return next(filter(None, (getattr(attention, name, None) for name in names)), None)

    hidden, heads = config.hidden_size, (attention and value_of(config, "num_heads")) or 0
    return {
        "hidden_size": hidden,
        "num_heads": heads,
        "num_kv_heads": heads
        and (of_attention("num_kv_heads") or value_of(config, "num_kv_heads") or heads),
        "head_dim": of_attention("qk_head_dim", "head_dim") or (hidden // heads if heads else 0),
        "intermediate_size": _intermediate_size(model, config),
        "vocab_size": config.vocab_size,
    }


def _intermediate_size(model: PreTrainedModel, config: PreTrainedConfig) -> int:
    """The width of the dense MLPs, as they are built. Some classes adjust their config's, or ignore it.

    A model with none has its config's value, or else the width of an expert or of a Mamba mixer.
    """
    stated = max(as_list(value_of(config, "intermediate_size") or 0))
    sparse = {one for layer in layer_stack(model) if moe_modules(layer) for one in layer.modules()}
    widths = {}  # of the inputs to each projection back to the hidden states
    for name, module in find_decoder(model).named_modules():
        if isinstance(module, LINEAR) and module not in sparse:
            shape = module.weight.shape
            outputs, inputs = reversed(shape) if isinstance(module, Conv1D) else shape
            if outputs == config.hidden_size:
                widths[name] = inputs
    dense = [width for name, width in widths.items() if MLP.search(name) and "norm" not in name]
    if dense:
        return stated if stated in dense else max(dense)
    if stated:
        return stated
    experts = _experts(model, config)
    return experts.size if experts else max(widths.values(), default=0)


def _typical_layer(model: PreTrainedModel, attention: nn.Module) -> nn.Module:
    stack = layer_stack(model)
    layer = next((one for one in stack if attention in set(one.modules())), stack[0])
    if layer is not attention:
        return layer
    # XLM keeps a list for each part of its layers.
    parts = find_decoder(model).named_children()
    return nn.ModuleDict({name: one[0] for name, one in parts if isinstance(one, nn.ModuleList)})


def _parts(
    model: PreTrainedModel, config: PreTrainedConfig, attention: nn.Module
) -> dict[str, Any]:
    layer = _typical_layer(model, attention)
    inside = dict(attention.named_modules()) if attention else {}
    projections = {
        name: one.bias is not None for name, one in inside.items() if isinstance(one, LINEAR)
    }
    rest = {name: one for name, one in layer.named_modules() if one not in inside.values()}
    mlp = [
        name
        for name, _ in layer.named_parameters()
        if re.match(r"mlp|feed_forward|ffn|fc\d|\w*moe", name)
    ]
    norms = [one for name, one in rest.items() if _is_norm(one) or name.endswith("norm")]
    outputs = [
        biased for name, biased in projections.items() if re.search(r"^(o_|out|dense|c_proj)", name)
    ]
    parallel = value_of(config, "parallel_residual")
    after_layers = [
        name
        for name, one in find_decoder(model).named_children()
        if _is_norm(one) and not BEFORE_LAYERS.search(name)
    ]
    return {
        "norm": "layer" if any("LayerNorm" in type(one).__name__ for one in norms) else "rms",
        "norm_eps": value_of(config, "norm_eps")
        or getattr(next(iter(norms), None), "eps", None)
        or 1e-5,
        "final_norm": bool(after_layers),
        "qk_norm": any(
            QK_NORM.search(name) and _is_norm(one)
            for name, one in layer_stack(model).named_modules()
        ),
        "activation": value_of(config, "activation"),
        "gated_mlp": any(map(GATE.search, mlp)),
        "qkv_bias": next(iter(projections.values()), False),
        "output_bias": any(outputs),
        "mlp_bias": any(
            name.endswith((".bias", "_proj_bias")) and not re.search(r"router|gate\.|norm", name)
            for name in mlp
        ),
        "parallel_residual": bool(attention and mlp and len(norms) == 1)
        if parallel is None
        else parallel,
    }


def _is_norm(module: nn.Module) -> bool:
    return re.search(r"Norm(1P)?$", type(module).__name__) is not None


def _experts(model: PreTrainedModel, config: PreTrainedConfig) -> Experts | None:
    moes = {
        index: module
        for index, layer in enumerate(layer_stack(model))
        for module in moe_modules(layer)
    }
    if not moes or not isinstance(count := value_of(config, "experts"), int):
        return None
    index, moe = next(iter(moes.items()))

    def width(module: nn.Module, pattern: str) -> int:
        """Of an MLP that is as large as the matrices whose names match."""
        sizes = {
            name: one.numel() for name, one in module.named_parameters() if re.search(pattern, name)
        }
        matrices = sum(
            size for name, size in sizes.items() if "bias" not in name and size > config.hidden_size
        )
        return matrices // (config.hidden_size * (3 if any(map(GATE.search, sizes)) else 2))

    return Experts(
        count=count,
        per_token=next(getattr(config, key) for key in PER_TOKEN if hasattr(config, key)),
        size=getattr(config, "moe_intermediate_size", None) or width(moe, r"^experts\.") // count,
        layers=tuple(moes),
        normalised=getattr(config, "norm_topk_prob", config.model_type == "mixtral" or None),
        shared_size=width(layer_stack(model)[index], r"shared_(experts?|mlp)\."),
        shared_gate=hasattr(moe, "shared_expert_gate"),
    )


def _weights(model: PreTrainedModel) -> Weights:
    """Sorted as `kit.quantize` treats them. It leaves a vision tower as it is."""
    decoder, hidden = find_decoder(model), find_decoder(model).config.hidden_size
    vocabulary = {one.weight for one in head_and_embedding(model) if hasattr(one, "weight")}
    linear = {
        one.weight for one in decoder.modules() if type(one) is nn.Linear and one.out_features > 1
    } - vocabulary
    matrices = Counter[Any](tuple(weight.shape) for weight in linear)
    for name, weight in decoder.named_parameters():
        if weight.ndim == 3 and ".experts." in name:
            inner = weight[0].numel() // hidden  # some families store these matrices transposed
            matrices[(hidden, inner) if "down" in name else (inner, hidden)] += len(weight)
    tables = Counter[Any](tuple(weight.shape) for weight in vocabulary)
    return Weights(
        sum(weight.numel() for weight in model.parameters()), dict(matrices), dict(tables)
    )


def _token_id(config: PreTrainedConfig, name: str) -> Any:
    value = getattr(config, name, None)
    value = getattr(config.get_text_config(), name, None) if value is None else value
    return tuple(value) if isinstance(value, list) else value
