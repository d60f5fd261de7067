"""What an empty model's modules say of its architecture: its heads, MLPs, norms and experts.

Where a config does not say, the answer comes from the names and shapes that families usually have.
"""

import re
from collections import Counter
from typing import TypedDict

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kit.config.overrides import value_of
from kit.config.spec import Experts, Weights
from kit.errors import as_list
from kit.model.parts import find_decoder, head_and_embedding, layer_stack, moe_modules
from kit.rope.from_config import FULL_ATTENTION

LINEAR = (nn.Linear, Conv1D)
# The names of classes.
ATTENTION = re.compile(r"(Attention|Attn|MLA)$")
NORM = re.compile(r"Norm(1P)?$")
# The names of modules and of parameters.
QK_NORM = re.compile(r"(q|qk|query)_(layer_?)?norm$")
EMBEDDING_NORM = re.compile(r"norm_emb|embeddings_layernorm")
ATTENTION_OUTPUT = re.compile(r"^(o_|out|dense|c_proj)")
GATE = re.compile(r"gate_(up_)?proj|input_linear|\bw3\b")
MLP_IN_MODEL = re.compile(r"(^|[._])(mlps?|feed_forward|ffns?|ff|fc2)([._]|$)|\d\.output\.dense")
MLP_IN_LAYER = re.compile(r"^(mlp|feed_forward|ffn|fc\d|\w*moe)")
ROUTER_OR_NORM = re.compile(r"router|gate\.|norm")
ROUTED_EXPERTS = re.compile(r"^experts\.")
SHARED_EXPERTS = re.compile(r"shared_(experts?|mlp)\.")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class Heads(TypedDict):
    """Fields of `ModelSpec`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int


class Parts(TypedDict):
    """Fields of `ModelSpec`."""

    norm: str
    norm_eps: float
    final_norm: bool
    qk_norm: bool
    gated_mlp: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    parallel_residual: bool


def typical_attention(model: PreTrainedModel) -> nn.Module | None:
    """The softmax attention of the first full-attention layer, or else of any. Mamba has none."""
    layers = layer_stack(model)
    kinds = getattr(find_decoder(model).config, "layer_types", None) or ()
    full = [layer for layer, kind in zip(layers, kinds, strict=False) if kind == FULL_ATTENTION]
    modules = [module for layer in (*full, *layers) for module in layer.modules()]
    attentions = [module for module in modules if ATTENTION.search(type(module).__name__)]
    # Some families wrap the module that attends in another of a similar name.
    innermost = [module for module in attentions if hasattr(module, "is_causal")]
    return next(iter(innermost or attentions), None)


def heads_of(attention: nn.Module | None, config: PreTrainedConfig) -> Heads:
    if attention is None:
        return Heads(num_heads=0, num_kv_heads=0, head_dim=0)
    heads = value_of(config, "num_heads")
    head_dim = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", None)
    if not heads:
        return Heads(num_heads=0, num_kv_heads=0, head_dim=head_dim or 0)
    kv_heads = getattr(attention, "num_kv_heads", None) or value_of(config, "num_kv_heads")
    return Heads(
        num_heads=heads,
        num_kv_heads=kv_heads or heads,
        head_dim=head_dim or config.hidden_size // heads,
    )


def intermediate_size(model: PreTrainedModel, config: PreTrainedConfig) -> int:
    """The width of the dense MLPs as built. Some classes adjust their config's, or ignore it.

    A model with none has its config's value, or else the width of an expert or of a Mamba mixer.
    """
    stated = max(as_list(value_of(config, "intermediate_size") or 0))
    widths = _widths_before_hidden(model, config.hidden_size)
    in_mlps = [name for name in widths if MLP_IN_MODEL.search(name) and "norm" not in name]
    dense = {widths[name] for name in in_mlps}
    if dense:
        return stated if stated in dense else max(dense)
    if stated:
        return stated
    experts = experts_of(model, config)
    return experts.size if experts else max(widths.values(), default=0)


def _widths_before_hidden(model: PreTrainedModel, hidden_size: int) -> dict[str, int]:
    """The input width of each projection onto the hidden states, outside layers with experts."""
    sparse_layers = [layer for layer in layer_stack(model) if moe_modules(layer)]
    skipped = {module for layer in sparse_layers for module in layer.modules()}
    widths = {}
    for name, module in find_decoder(model).named_modules():
        if isinstance(module, LINEAR) and module not in skipped:
            shape = module.weight.shape
            outputs, inputs = reversed(shape) if isinstance(module, Conv1D) else shape
            if outputs == hidden_size:
                widths[name] = inputs
    return widths


def parts_of(
    model: PreTrainedModel, attention: nn.Module | None, config: PreTrainedConfig
) -> Parts:
    layer = _typical_layer(model, attention)
    in_attention = {} if attention is None else dict(attention.named_modules())
    projections = {name: one for name, one in in_attention.items() if isinstance(one, LINEAR)}
    biased = [name for name, projection in projections.items() if projection.bias is not None]
    mlp_weights = [name for name, _ in layer.named_parameters() if MLP_IN_LAYER.search(name)]
    mlp_biases = [name for name in mlp_weights if name.endswith((".bias", "_proj_bias"))]
    norms = [norm for norm in _norms_in(layer) if norm not in in_attention.values()]
    built_eps = getattr(norms[0], "eps", None) if norms else None

    parallel_residual = value_of(config, "parallel_residual")
    if parallel_residual is None:
        parallel_residual = attention is not None and bool(mlp_weights) and len(norms) == 1
    return Parts(
        norm="layer" if any("LayerNorm" in type(norm).__name__ for norm in norms) else "rms",
        norm_eps=value_of(config, "norm_eps") or built_eps or 1e-5,
        final_norm=_has_final_norm(model),
        qk_norm=_has_qk_norm(model),
        gated_mlp=any(GATE.search(name) for name in mlp_weights),
        qkv_bias=next(iter(projections), None) in biased,
        output_bias=any(ATTENTION_OUTPUT.search(name) for name in biased),
        mlp_bias=any(not ROUTER_OR_NORM.search(name) for name in mlp_biases),
        parallel_residual=parallel_residual,
    )


def _typical_layer(model: PreTrainedModel, attention: nn.Module | None) -> nn.Module:
    layers = layer_stack(model)
    layer = next((layer for layer in layers if attention in set(layer.modules())), layers[0])
    if layer is not attention:
        return layer
    # XLM keeps a list for each part of its layers.
    parts = find_decoder(model).named_children()
    return nn.ModuleDict({name: part[0] for name, part in parts if isinstance(part, nn.ModuleList)})


def _is_norm(module: nn.Module) -> bool:
    return NORM.search(type(module).__name__) is not None


def _norms_in(layer: nn.Module) -> list[nn.Module]:
    modules = layer.named_modules()
    return [module for name, module in modules if _is_norm(module) or name.endswith("norm")]


def _has_final_norm(model: PreTrainedModel) -> bool:
    children = find_decoder(model).named_children()
    return any(_is_norm(child) and not EMBEDDING_NORM.search(name) for name, child in children)


def _has_qk_norm(model: PreTrainedModel) -> bool:
    modules = layer_stack(model).named_modules()
    return any(QK_NORM.search(name) and _is_norm(module) for name, module in modules)


def experts_of(model: PreTrainedModel, config: PreTrainedConfig) -> Experts | None:
    layers = layer_stack(model)
    indices = tuple(index for index, layer in enumerate(layers) if moe_modules(layer))
    count = value_of(config, "experts")
    if not indices or not isinstance(count, int):
        return None
    layer = layers[indices[0]]
    moe = moe_modules(layer)[-1]
    size = getattr(config, "moe_intermediate_size", None)
    always_normalised = True if config.model_type == "mixtral" else None
    return Experts(
        count=count,
        per_token=next(getattr(config, key) for key in EXPERTS_PER_TOKEN if hasattr(config, key)),
        size=size or _mlp_width(moe, ROUTED_EXPERTS, config.hidden_size) // count,
        layers=indices,
        normalised=getattr(config, "norm_topk_prob", always_normalised),
        shared_size=_mlp_width(layer, SHARED_EXPERTS, config.hidden_size),
        shared_gate=hasattr(moe, "shared_expert_gate"),
    )


def _mlp_width(module: nn.Module, pattern: re.Pattern[str], hidden_size: int) -> int:
    """The width of one MLP that is as large as all the matrices whose names match."""
    weights = {name: weight for name, weight in module.named_parameters() if pattern.search(name)}
    sizes = [weight.numel() for name, weight in weights.items() if "bias" not in name]
    in_matrices = sum(size for size in sizes if size > hidden_size)
    projections = 3 if any(GATE.search(name) for name in weights) else 2
    return in_matrices // (projections * hidden_size)


def weights_of(model: PreTrainedModel) -> Weights:
    """The weights, sorted as `kit.quantize` treats them. It leaves a vision tower as it is."""
    decoder = find_decoder(model)
    tables = {module.weight for module in head_and_embedding(model) if hasattr(module, "weight")}
    linears = [module for module in decoder.modules() if type(module) is nn.Linear]
    quantized = {linear.weight for linear in linears if linear.out_features > 1} - tables
    matrices = Counter(tuple(weight.shape) for weight in quantized)

    hidden = decoder.config.hidden_size
    for name, weight in decoder.named_parameters():
        if weight.ndim == 3 and ".experts." in name:
            # Some families store these matrices transposed.
            inner = weight[0].numel() // hidden
            shape = (hidden, inner) if "down" in name else (inner, hidden)
            matrices[shape] += len(weight)
    return Weights(
        total=sum(weight.numel() for weight in model.parameters()),
        matrices=dict(matrices),
        tables=dict(Counter(tuple(table.shape) for table in tables)),
    )
