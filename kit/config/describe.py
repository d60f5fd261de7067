"""From a transformers config to a `ModelSpec`, by looking at the model that it builds on the meta device."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from kit.config.from_transformers import FULL_ATTENTION, layer_config, lengths_of, rope_of, rope_parameters_by_type
from kit.config.memory import Weights
from kit.config.native import keys_of
from kit.config.open_config import OpenedConfig, open_config
from kit.config.overrides import FIELD_KEYS, value_of
from kit.config.pairing import probe_pairing
from kit.config.rehearsal import rehearse, rotary_modules
from kit.config.rope import RopeSpec
from kit.config.skeleton import Skeleton, empty_model, quietly, skeleton_of
from kit.config.spec import Experts, ModelSpec
from kit.errors import KitError, KitWarning

LINEAR = (nn.Linear, Conv1D)
QK_NORM = re.compile(r"(q|qk|query)_(layer_?)?norm$")
BEFORE_BLOCKS = re.compile(r"norm_emb|embeddings_layernorm")
GATE = re.compile(r"gate_(up_)?proj|input_linear|\bw3\b")


def describe(opened: OpenedConfig) -> ModelSpec:
    try:
        with quietly():
            skeleton = skeleton_of(empty_model(opened.config, torch.bfloat16, "eager"))
    except KitError as error:
        raise KitError(f"{opened.origin}: {error}") from error
    model, text = skeleton.model, opened.config.get_text_config()
    config, attention = layer_config(skeleton.decoder.config), _attention_in(skeleton)
    rehearsal = None
    with contextlib.suppress(KitError):
        rehearsal = rehearse(skeleton)
    layers = getattr(config, "num_hidden_layers", None) or len(skeleton.blocks)
    kinds = _layer_types(skeleton.decoder.config, layers, attention)
    rotates = tuple(kind not in ("linear_attention", "conv") for kind in kinds)
    rotates = rehearsal.rotates if rehearsal and rotary_modules(model) and len(rehearsal.rotates) == layers else rotates
    ropes = _ropes(skeleton, attention, {kind for kind, does in zip(kinds, rotates, strict=True) if does})
    windowed = tuple(index for index, kind in enumerate(kinds) if "sliding" in kind and _window(text))
    chunked = tuple(index for index, kind in enumerate(kinds) if kind == "chunked_attention")
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    trained, claimed = lengths_of(config)
    return ModelSpec(
        family=opened.family,
        num_layers=layers,
        **_sizes(skeleton, config, attention),
        trained_length=trained,
        max_length=claimed,
        rope=ropes.get(FULL_ATTENTION) or (next(iter(ropes.values())) if _all_alike(ropes, config) else None),
        ropes=ropes,
        layer_types=kinds,
        rotating_layers=tuple(index for index, kind in enumerate(kinds) if rotates[index] and kind in ropes),
        sliding_window=_window(text) if windowed else None,
        windowed_layers=windowed,
        chunk_size=value_of(config, "chunk_size") if chunked else None,
        **_parts(skeleton, config, attention),
        experts=_experts(skeleton, config),
        tie_embeddings=getattr(head, "weight", None) is getattr(embedding, "weight", embedding),
        prefix_length=value_of(config, "prefix_length") or 0,
        **{name: _token_id(opened.config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
        quantization=opened.translation.quantization or _quantization(opened.config),
        block_prefix=opened.translation.block_prefix or skeleton.prefix,
        unsupported=opened.translation.unsupported,
        sources=_defaults(text) | dict(opened.sources),
        unused=opened.unused,
        _config=opened.config,
        _weights=_weights(skeleton),
        _caches=rehearsal.caches if rehearsal else None,
        _describe_again=_with_edits,
    )


def _with_edits(config: Any, edits: Mapping[str, Any]) -> ModelSpec:
    """The spec of `config` after changes to a spec's fields."""
    overrides = {name: value for name, value in edits.items() if name in FIELD_KEYS and name != "experts"}
    if (rope := edits.get("rope")) is not None:
        overrides["rope_parameters"] = rope.to_transformers(rope.width)
    return describe(open_config(config, overrides=overrides))


def _window(config: Any) -> int | None:
    return value_of(layer_config(config, "sliding_attention"), "sliding_window")


def _all_alike(ropes: dict[str, RopeSpec], config: Any) -> bool:
    """Whether any of `ropes` can stand for the model's, as it cannot where that of the full layers is unknown."""
    return bool(ropes) and (
        FULL_ATTENTION not in rope_parameters_by_type(config) or FULL_ATTENTION not in config.layer_types
    )


def _attention_in(skeleton: Skeleton) -> Any:
    """The softmax attention of the first full-attention block, or else of any. Mamba has none."""
    kinds = getattr(skeleton.decoder.config, "layer_types", None) or ()
    full = [block for block, kind in zip(skeleton.blocks, kinds, strict=False) if kind == FULL_ATTENTION]
    modules = (module for block in (*full, *skeleton.blocks) for module in block.modules())
    found = [one for one in modules if type(one).__name__.endswith(("Attention", "Attn", "MLA"))]
    return next((one for one in found if hasattr(one, "is_causal")), found[0] if found else None)


def _layer_types(config: Any, layers: int, attention: Any) -> tuple[str, ...]:
    """transformers' own names. Where a config lists none, its window or its chunks apply to every layer."""
    if len(listed := getattr(config, "layer_types", None) or ()) == layers:
        return tuple(listed)
    if attention is None:
        return ("linear_attention",) * layers
    if value_of(config, "sliding_window"):
        return ("sliding_attention",) * layers
    return ("chunked_attention" if value_of(config, "chunk_size") else FULL_ATTENTION,) * layers


def _ropes(skeleton: Skeleton, attention: Any, kinds: set[str]) -> dict[str, RopeSpec]:
    """The rotary embedding of each of `kinds`. One that cannot be described is left out, with a warning."""
    config, modules = skeleton.decoder.config, rotary_modules(skeleton.decoder)
    if width := vars(config).get("rotary_dim") if not modules else None:  # GPT-J and CodeGen keep a table of angles
        return {FULL_ATTENTION: RopeSpec("default", 1e4, 1.0, width, "adjacent", config.max_position_embeddings)}
    by_type, ropes = rope_parameters_by_type(config), {}
    for kind in sorted(kinds) if modules and by_type else ():
        layer_type = None if None in by_type else kind
        try:
            rotary = type(modules[0])(config)
            pairs = len(getattr(rotary, f"{layer_type}_inv_freq" if layer_type else "inv_freq"))
            pairing = probe_pairing(attention, rotary, layer_type, 2 * pairs)
            ropes[kind] = rope_of(config, layer_type, pairing=pairing, pairs=pairs)
        except (KitError, AttributeError, TypeError) as error:
            message = f"The spec leaves out the rotary embedding of the {kind} layers: {error}"
            warnings.warn(message, KitWarning, stacklevel=4)
    return ropes


def _sizes(skeleton: Skeleton, config: Any, attention: Any) -> dict[str, Any]:
    def of_attention(*names: str) -> Any:
        return next(filter(None, (getattr(attention, name, None) for name in names)), None)

    hidden, heads = config.hidden_size, (attention and value_of(config, "num_heads")) or 0
    width = value_of(config, "intermediate_size")
    widest = max((max(one.weight.shape) for one in skeleton.blocks[0].modules() if isinstance(one, LINEAR)), default=0)
    return {
        "hidden_size": hidden,
        "num_heads": heads,
        "num_kv_heads": heads and (of_attention("num_kv_heads") or value_of(config, "num_kv_heads") or heads),
        "head_dim": of_attention("qk_head_dim", "head_dim") or (hidden // heads if heads else 0),
        "intermediate_size": max(width) if isinstance(width, list) else width or widest,
        "vocab_size": config.vocab_size,
    }


def _parts(skeleton: Skeleton, config: Any, attention: Any) -> dict[str, Any]:
    block = next((one for one in skeleton.blocks if attention in set(one.modules())), skeleton.blocks[0])
    inside = dict(attention.named_modules()) if attention else {}
    projections = {name: one.bias is not None for name, one in inside.items() if isinstance(one, LINEAR)}
    rest = {name: one for name, one in block.named_modules() if one not in inside.values()}
    mlp = [name for name, _ in block.named_parameters() if re.match(r"mlp|feed_forward|ffn|fc\d|\w*moe", name)]
    norms = [one for name, one in rest.items() if _is_norm(one) or name.endswith("norm")]
    outputs = [biased for name, biased in projections.items() if re.search(r"^(o_|out|dense|c_proj)", name)]
    parallel = value_of(config, "parallel_residual")
    after_blocks = [
        name for name, one in skeleton.decoder.named_children() if _is_norm(one) and not BEFORE_BLOCKS.search(name)
    ]
    return {
        "norm": "layer" if any("LayerNorm" in type(one).__name__ for one in norms) else "rms",
        "norm_eps": value_of(config, "norm_eps") or getattr(next(iter(norms), None), "eps", None) or 1e-5,
        "final_norm": bool(after_blocks),
        "qk_norm": any(QK_NORM.search(name) and _is_norm(one) for name, one in skeleton.blocks.named_modules()),
        "activation": value_of(config, "activation"),
        "gated_mlp": any(map(GATE.search, mlp)),
        "qkv_bias": next(iter(projections.values()), False),
        "output_bias": any(outputs),
        "mlp_bias": any(
            name.endswith((".bias", "_proj_bias")) and not re.search(r"router|gate\.|norm", name) for name in mlp
        ),
        "parallel_residual": bool(attention and mlp and len(norms) == 1) if parallel is None else parallel,
    }


def _is_norm(module: nn.Module) -> bool:
    return re.search(r"Norm(1P)?$", type(module).__name__) is not None


def _experts(skeleton: Skeleton, config: Any) -> Experts | None:
    mixtures = {
        index: module
        for index, block in enumerate(skeleton.blocks)
        for module in block.modules()
        if "experts" in module._modules
    }
    if not mixtures or not isinstance(count := value_of(config, "experts"), int):
        return None
    index, mixture = next(iter(mixtures.items()))

    def width(module: nn.Module, pattern: str) -> int:
        """Of an MLP that is as large as the matrices whose names match."""
        sizes = {name: one.numel() for name, one in module.named_parameters() if re.search(pattern, name)}
        matrices = sum(size for name, size in sizes.items() if "bias" not in name and size > config.hidden_size)
        return matrices // (config.hidden_size * (3 if any(map(GATE.search, sizes)) else 2))

    return Experts(
        count=count,
        per_token=next(getattr(config, key) for key in PER_TOKEN if hasattr(config, key)),
        size=getattr(config, "moe_intermediate_size", None) or width(mixture, r"^experts\.") // count,
        layers=tuple(mixtures),
        normalised=getattr(config, "norm_topk_prob", config.model_type == "mixtral" or None),
        shared_size=width(skeleton.blocks[index], r"shared_(experts?|mlp)\."),
        shared_gate=hasattr(mixture, "shared_expert_gate"),
    )


PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def _weights(skeleton: Skeleton) -> Weights:
    """Sorted as `kit.quantize` treats them. It leaves a vision tower as it is."""
    model, decoder, hidden = skeleton.model, skeleton.decoder, skeleton.decoder.config.hidden_size
    vocabulary = {
        one.weight for one in (model.get_input_embeddings(), model.get_output_embeddings()) if hasattr(one, "weight")
    }
    linear = {one.weight for one in decoder.modules() if type(one) is nn.Linear and one.out_features > 1} - vocabulary
    matrices = Counter[Any](tuple(weight.shape) for weight in linear)
    for name, weight in decoder.named_parameters():
        if weight.ndim == 3 and ".experts." in name:
            inner = weight[0].numel() // hidden  # some families store these matrices transposed
            matrices[(hidden, inner) if "down" in name else (inner, hidden)] += len(weight)
    tables = Counter[Any](tuple(weight.shape) for weight in vocabulary)
    return Weights(sum(weight.numel() for weight in model.parameters()), dict(matrices), dict(tables))


def _token_id(config: Any, name: str) -> Any:
    value = getattr(config, name, None)
    value = getattr(config.get_text_config(), name, None) if value is None else value
    return tuple(value) if isinstance(value, list) else value


def _quantization(config: Any) -> str | None:
    if not (packed := getattr(config, "quantization_config", None)):
        return None
    bits = packed.get("bits") or 4 * bool(packed.get("load_in_4bit")) or 8 * bool(packed.get("load_in_8bit"))
    return str(packed.get("quant_method", "unknown")) + (f", {bits} bits" if bits else "")


def _defaults(config: Any) -> dict[str, str]:
    """The sources of the fields that a config could have given."""
    declared = keys_of(type(config))
    sources = {field: "default" for field, keys in FIELD_KEYS.items() if declared.intersection(keys) or "." in field}
    return (
        sources | {"trained_length": "derived: as max_length"}
        if lengths_of(config)[0] == lengths_of(config)[1]
        else sources
    )
