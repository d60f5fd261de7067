"""Peak memory while a generated ChatGLM2 checkpoint of 1 GB is converted."""

import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import save_file
from torch import Tensor

from kit.bench.results import Goal, Results, in_fresh_processes, peak_gb
from kit.config.read_spec import read_spec
from kit.loading.load import load_model
from kit.quantization.report import bytes_held

CONFIG: dict[str, Any] = {
    "_name_or_path": "chatglm2",
    "model_type": "chatglm",
    "num_layers": 9,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "ffn_hidden_size": 5504,
    "padded_vocab_size": 32_000,
}
# (the checkpoint's format, the dtype to load it in)
CASES = [("safetensors", "float16"), ("safetensors", "float32"), ("bin", "float16"), ("int4", "float16")]


def measure() -> Results:
    with tempfile.TemporaryDirectory() as root:
        _write(Path(root, "small"), CONFIG | {"num_layers": 1, "hidden_size": 64, "padded_vocab_size": 64}, "bin")
        for form in dict(CASES):
            _write(Path(root, form), CONFIG, form)
        costs = pd.DataFrame(in_fresh_processes([partial(_load, Path(root), *case) for case in CASES]))
    method = "Random weights in one file, on the CPU. added_gb is the peak less that after loading a tiny model."
    worst = (costs["added_gb"] / costs["model_gb"]).groupby(costs["checkpoint"] == "int4").max()
    names = ("added memory / the loaded model's size, for floats", "the same for int4")
    return Results(method, {"costs": costs}, [Goal(name, value, 1.3) for name, value in zip(names, worst, strict=True)])


def _load(root: Path, form: str, dtype: str) -> dict[str, Any]:
    load_model(root / "small", device="cpu")  # so that imports do not count
    before, start = peak_gb(), time.perf_counter()
    model = load_model(root / form, dtype=dtype, device="cpu")
    return {
        "checkpoint": form,
        "loaded as": dtype,
        "seconds": time.perf_counter() - start,
        "files_gb": sum(path.stat().st_size for path in (root / form).iterdir()) / 1e9,
        "model_gb": bytes_held(model) / 1e9,
        "added_gb": peak_gb() - before,
    }


def _write(folder: Path, config: dict[str, Any], form: str) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_bit": 4 if form == "int4" else 0}))
    weights = {}
    for name, shape in _shapes(config):
        if form == "int4" and ".layers." in name and len(shape) == 2:
            weights[f"{name}.weight"] = torch.randint(-128, 128, (shape[0], shape[1] // 2), dtype=torch.int8)
            weights[f"{name}.weight_scale"] = _random(shape[:1])
        else:
            weights[f"{name}.weight"] = _random(shape)
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")


def _random(shape: tuple[int, ...]) -> Tensor:
    return torch.rand(shape, dtype=torch.float16)


def _shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    spec = read_spec(config)
    hidden, wide = spec.hidden_size, spec.intermediate_size
    block = {
        "input_layernorm": (hidden,),
        "self_attention.query_key_value": (hidden + 2 * spec.num_kv_heads * spec.head_dim, hidden),
        "self_attention.dense": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_h_to_4h": (2 * wide, hidden),
        "mlp.dense_4h_to_h": (hidden, wide),
    }
    yield "transformer.embedding.word_embeddings", (spec.vocab_size, hidden)
    for layer in range(spec.num_layers):
        yield from ((f"{spec.block_prefix}.{layer}.{name}", shape) for name, shape in block.items())
    yield "transformer.encoder.final_layernorm", (hidden,)
    yield "transformer.output_layer", (spec.vocab_size, hidden)
