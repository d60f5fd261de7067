"""Parameters and bytes, from a spec alone."""

from typing import TYPE_CHECKING, Any

from kit.errors import check_choice, check_integer

if TYPE_CHECKING:
    from kit.config.spec import ModelSpec

BITS = {"float64": 64, "float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "float": "float32"}


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def bits_of(dtype: Any) -> int:
    return BITS[check_choice("dtype", dtype_name(dtype), BITS)]


def count_parameters(spec: "ModelSpec") -> tuple[int, int]:
    """Those in the blocks' matrices, and all the rest."""
    hidden, layers = spec.hidden_size, spec.num_layers
    q_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    projections = 3 if spec.gated_mlp else 2
    norm = hidden * (2 if spec.norm == "layer" else 1)
    dense_layers = layers - (len(spec.experts.layers) if spec.experts else 0)

    matrices = hidden * (layers * 2 * (q_width + kv_width) + dense_layers * projections * spec.intermediate_size)
    rest = spec.vocab_size * hidden * (1 if spec.tie_embeddings else 2) + norm * (2 * layers + spec.final_norm)
    rest += layers * (spec.qkv_bias * (q_width + 2 * kv_width) + spec.output_bias * hidden)
    rest += layers * 2 * (spec.qk_norm * spec.head_dim + spec.prefix_length * kv_width)
    rest += dense_layers * spec.mlp_bias * ((projections - 1) * spec.intermediate_size + hidden)
    if experts := spec.experts:
        matrices += len(experts.layers) * hidden * projections * (experts.count * experts.size + experts.shared_size)
        rest += len(experts.layers) * hidden * (experts.count + experts.shared_gate)
    return matrices, rest


def weight_bytes(spec: "ModelSpec", dtype: Any) -> int:
    (matrices, rest), bits = count_parameters(spec), bits_of(dtype)
    return (matrices * bits + rest * max(bits, 16)) // 8


def cache_bytes(spec: "ModelSpec", length: int, dtype: Any, batch: int) -> int:
    length, windowed = check_integer("length", length, low=0), len(spec.windowed_layers)
    tokens = windowed * min(length, spec.sliding_window or 0) + (spec.num_layers - windowed) * length
    return check_integer("batch", batch) * tokens * 2 * spec.num_kv_heads * spec.head_dim * bits_of(dtype) // 8
