"""One translator for each family, from a raw config to a `ModelSpec`. ChatGLM's are in `chatglm.py`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from kit.config.decoder import read_decoder
from kit.config.fields import Fields, count, flag, fraction, list_of, positive, size
from kit.config.spec import Experts, ModelSpec
from kit.errors import check_choice

LLAMA_IDS = {"bos_token_id": 1, "eos_token_id": 2}
QWEN_LENGTH = {"max_length": 32_768}


def llama(fields: Fields) -> ModelSpec:
    return read_decoder(
        fields,
        "llama",
        defaults=LLAMA_IDS,
        settings=fields.present(pretraining_tp=size),
        mlp_bias=fields.read("mlp_bias", "mlp_bias", check=flag, default=False),
        **_attention_biases(fields, "attention_bias", False),
    )


def gpt_neox(fields: Fields, *, large: bool = False) -> ModelSpec:
    """`large` is the 13B variant, which has RMSNorm and other defaults."""
    norms = partial(check_choice, choices=("layer", "rms"))
    spec = read_decoder(
        fields,
        "gpt_neox",
        keys={"norm_eps": ["layer_norm_eps"]},
        defaults={"norm_eps": 1e-5, "activation": "gelu", "bos_token_id": 0, "eos_token_id": 2}
        | ({"activation": "gelu_pytorch_tanh", "max_length": 4096} if large else {}),
        rope={"share": 1.0 if large else 0.25},
        settings=fields.present(hidden_dropout=fraction),
        norm=fields.read("norm", "norm", check=norms, default="rms" if large else "layer"),
        parallel_residual=fields.read("parallel_residual", "use_parallel_residual", check=flag, default=not large),
        gated_mlp=False,
        mlp_bias=True,
        block_prefix="gpt_neox.layers",
        **_attention_biases(fields, "attention_bias", True),
    )
    if spec.num_kv_heads != spec.num_heads or spec.head_dim * spec.num_heads != spec.hidden_size:
        raise fields.error("GPT-NeoX cannot have a num_key_value_heads or a head_dim of its own.")
    return replace(spec, _layout="gpt_neox_13b") if spec.norm == "rms" else spec


def mistral(fields: Fields) -> ModelSpec:
    spec = read_decoder(fields, "mistral", defaults=LLAMA_IDS | {"num_kv_heads": 8, "max_length": 131_072})
    return _with_window(fields, spec, 4096)


def mixtral(fields: Fields) -> ModelSpec:
    defaults = LLAMA_IDS | {"num_kv_heads": 8, "max_length": 131_072, "norm_eps": 1e-5}
    settings = fields.present(router_jitter_noise=fraction)
    spec = read_decoder(fields, "mixtral", defaults=defaults, rope={"theta": 1e6}, settings=settings)
    return _with_experts(fields, _with_window(fields, spec, None), spec.intermediate_size, range(spec.num_layers))


def phi3(fields: Fields) -> ModelSpec:
    defaults = {"norm_eps": 1e-5, "max_length": 4096, "bos_token_id": 1, "eos_token_id": 32_000}
    settings = fields.present(resid_pdrop=fraction, embd_pdrop=fraction)
    spec = read_decoder(fields, "phi3", defaults=defaults, rope={"share": 1.0}, settings=settings)
    return _with_window(fields, spec, None)


def qwen(fields: Fields) -> ModelSpec:
    """Qwen 1 computes what Qwen2 does, but for two switches. Its `intermediate_size` counts both projections."""
    switches = {"use_dynamic_ntk": True, "use_logn_attn": True, "scale_attn_weights": False, "no_bias": False}
    odd = [key for key, unusual in switches.items() if fields.get(key, check=flag, default=True) is unusual]
    keys = {"head_dim": ["kv_channels"], "norm_eps": ["layer_norm_epsilon"], "trained_length": ["seq_length"]}
    spec = read_decoder(fields, "qwen2", keys=keys, rope={"share": 1.0}, qkv_bias=True, block_prefix="transformer.h")
    odd += ["rotary_pct"] * (spec.rope.width != spec.head_dim)
    if "intermediate_size" not in fields.overrides:
        width = fields.derive("intermediate_size", spec.intermediate_size // 2, "half of intermediate_size")
        spec = replace(spec, intermediate_size=width)
    return replace(spec, unsupported=tuple(f"no transformers class follows its {key}" for key in odd), _layout="qwen")


def qwen2(fields: Fields) -> ModelSpec:
    fields.used.add("attention_bias")  # which the class ignores
    spec = read_decoder(fields, "qwen2", defaults=QWEN_LENGTH, qkv_bias=True)
    return _with_qwen_window(fields, spec, lambda layer, boundary: layer >= boundary)


def qwen3(fields: Fields) -> ModelSpec:
    biases = _attention_biases(fields, "attention_bias", False)
    spec = read_decoder(fields, "qwen3", defaults=QWEN_LENGTH, qk_norm=True, **biases)
    return _with_qwen_window(fields, spec, lambda layer, boundary: layer >= boundary)


def qwen2_moe(fields: Fields) -> ModelSpec:
    shared = fields.get("shared_expert_intermediate_size", check=count)
    bias = fields.read("qkv_bias", "qkv_bias", check=flag, default=True)
    settings = {"shared_expert_intermediate_size": shared}
    spec = read_decoder(fields, "qwen2_moe", defaults=QWEN_LENGTH, settings=settings, qkv_bias=bias)
    spec = _with_qwen_window(fields, spec, lambda layer, boundary: layer < boundary and layer % 2 == 0)
    return _with_qwen_experts(fields, spec, shared_size=shared, shared_gate=True)


def qwen3_moe(fields: Fields) -> ModelSpec:
    biases = _attention_biases(fields, "attention_bias", False)
    spec = read_decoder(fields, "qwen3_moe", defaults=QWEN_LENGTH, qk_norm=True, **biases)
    return _with_qwen_experts(fields, _with_qwen_window(fields, spec, lambda *_: True))


def deepseek_moe(fields: Fields) -> ModelSpec:
    spec = read_decoder(fields, None, **_attention_biases(fields, "attention_bias", False))
    spec = replace(spec, unsupported=("transformers has no class for DeepSeek-MoE",))
    if fields.get("n_routed_experts", check=size, default=None) is None:
        fields.used.update(("n_shared_experts", "num_experts_per_tok"))
        return spec
    width = fields.get("moe_intermediate_size", check=size)
    shared = fields.get("n_shared_experts", check=count, default=0)
    first = fields.get("first_k_dense_replace", check=count, default=0)
    step = fields.get("moe_layer_freq", check=size, default=1)
    layers = (layer for layer in range(first, spec.num_layers) if layer % step == 0)
    return _with_experts(fields, spec, width, layers, shared_size=shared * width)


def internlm2(fields: Fields) -> ModelSpec:
    """Llama's maths, in tensors of other names."""
    biases = _attention_biases(fields, "bias", True)
    return read_decoder(fields, "llama", defaults=LLAMA_IDS, **biases, _layout="internlm2")


def _attention_biases(fields: Fields, key: str, default: bool) -> dict[str, Any]:
    bias = fields.read("qkv_bias", key, check=flag, default=default)
    return {"qkv_bias": bias, "output_bias": fields.derive("output_bias", bias, "as qkv_bias")}


def _with_window(
    fields: Fields, spec: ModelSpec, default: int | None, layers: Iterable[int] | None = None
) -> ModelSpec:
    if not fields.get("use_sliding_window", check=flag, default=True):
        return fields.derive("sliding_window", spec, "use_sliding_window is off")
    window = fields.read("sliding_window", "sliding_window", check=size, default=default, nullable=True)
    layers = tuple(range(spec.num_layers) if layers is None else layers)
    return replace(spec, sliding_window=window, windowed_layers=layers) if window and layers else spec


def _with_qwen_window(fields: Fields, spec: ModelSpec, is_windowed: Callable[[int, int], bool]) -> ModelSpec:
    """`is_windowed` takes a layer and `max_window_layers`, which each class reads in its own way."""
    boundary = fields.get("max_window_layers", check=count, default=28)
    kinds = list_of(partial(check_choice, choices=("full_attention", "sliding_attention")))
    listed = None if spec._model_type == "qwen3_moe" else fields.get("layer_types", check=kinds, default=None)
    fields.used.add("sliding_window")
    if not fields.get("use_sliding_window", check=flag, default="sliding_window" in fields.overrides):
        return fields.derive("sliding_window", spec, "use_sliding_window is off")
    if listed is not None and len(listed) < spec.num_layers:
        raise fields.error(f"layer_types has {len(listed)} entries for {spec.num_layers} layers.")
    layers = range(spec.num_layers)
    chosen = [i for i in layers if (listed[i] == "sliding_attention" if listed else is_windowed(i, boundary))]
    return _with_window(fields, spec, 4096, chosen)


def _with_qwen_experts(fields: Fields, spec: ModelSpec, **shared: Any) -> ModelSpec:
    settings = {
        "moe_intermediate_size": fields.get("moe_intermediate_size", check=size),
        "decoder_sparse_step": fields.get("decoder_sparse_step", check=size, default=1),
        "mlp_only_layers": fields.get("mlp_only_layers", check=list_of(count), default=[]),
    }
    width, step, dense = settings.values()
    layers = (layer for layer in range(step - 1, spec.num_layers, step) if layer not in dense)
    return _with_experts(fields, replace(spec, _settings={**spec._settings, **settings}), width, layers, **shared)


def _with_experts(fields: Fields, spec: ModelSpec, width: int, layers: Iterable[int], **shared: Any) -> ModelSpec:
    total = fields.read("experts", "num_experts", "num_local_experts", "n_routed_experts", check=size)
    per_token = fields.get("num_experts_per_tok", check=partial(size, high=total))
    settings = {"num_local_experts" if spec._model_type == "mixtral" else "num_experts": total}
    settings |= {"num_experts_per_tok": per_token}
    settings |= fields.present(
        norm_topk_prob=flag, output_router_logits=flag, router_aux_loss_coef=partial(positive, above=-1)
    )
    normalised = bool(settings.get("norm_topk_prob", spec._model_type == "mixtral"))
    experts = Experts(total, per_token, width, tuple(layers), normalised, **shared)
    return replace(spec, experts=experts, _settings={**spec._settings, **settings})
