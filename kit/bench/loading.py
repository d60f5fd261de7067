"""Peak memory while a generated checkpoint is converted from ChatGLM2's layout, or streamed under the probes."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from kit.bench.results import Goal, Results, in_fresh_processes, peak_gb
from kit.config.empty_model import empty_model
from kit.config.open_config import open_config
from kit.display.progress import progress
from kit.evaluation.loss import loss_by_position
from kit.loading.convert import saved_name
from kit.loading.load import load_model
from kit.quantization.quantize import bytes_held
from kit.tracing.trace import trace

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
CASES = [
    ("safetensors", "float16"),
    ("safetensors", "float32"),
    ("bin", "float16"),
    ("int4", "float16"),
]
SIZES = {
    "num_hidden_layers": 43,
    "hidden_size": 2048,
    "intermediate_size": 5504,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
}
TOKENS, TENSORS_IN_A_SHARD = 256, 40


def measure_convert() -> Results:
    with tempfile.TemporaryDirectory() as root:
        _write_chatglm(
            Path(root, "small"),
            CONFIG | {"num_layers": 1, "hidden_size": 64, "padded_vocab_size": 64},
            "bin",
        )
        for form in dict(CASES):
            _write_chatglm(Path(root, form), CONFIG, form)
        costs = pd.DataFrame(
            in_fresh_processes([partial(_load, Path(root), *case) for case in CASES])
        )
    method = "Random weights in one file, on the CPU. added_gb is the peak less that after loading a tiny model."
    worst = (costs["added_gb"] / costs["model_gb"]).groupby(costs["checkpoint"] == "int4").max()
    names = ("added memory / the loaded model's size, for floats", "the same for int4")
    return Results(
        method,
        {"costs": costs},
        [Goal(name, value, 1.3) for name, value in zip(names, worst, strict=True)],
    )


def _load(root: Path, form: str, dtype: str) -> dict[str, object]:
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


def _write_chatglm(folder: Path, config: dict[str, object], form: str) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_bit": 4 if form == "int4" else 0})
    )
    weights = {}
    for name, shape in _shapes(config).items():
        if form == "int4" and ".layers." in name and len(shape) == 2:
            weights[name] = torch.randint(-128, 128, (shape[0], shape[1] // 2), dtype=torch.int8)
            weights[f"{name}_scale"] = torch.rand(shape[0], dtype=torch.float16)
        else:
            weights[name] = torch.rand(shape, dtype=torch.float16)
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")


def _shapes(config: dict[str, object]) -> dict[str, tuple[int, ...]]:
    """Each weight's shape under its ChatGLM name. The rows of q, k and v add up to those of one fused weight."""
    opened, shapes = open_config(config), dict[str, tuple[int, ...]]()
    for name, weight in empty_model(opened.config).named_parameters():
        name = saved_name(opened.translation, name)
        shapes[name] = (shapes.get(name, (0,))[0] + len(weight), *weight.shape[1:])
    return shapes


def measure_stream() -> Results:
    with tempfile.TemporaryDirectory() as folder:
        size = _write_llama(Path(folder)) / 1e9
        costs = pd.DataFrame(
            in_fresh_processes(
                [partial(_run, folder, probe) for probe in (trace, loss_by_position)]
            )
        )
    method = f"A Llama of {size:.2f} GB with random bf16 weights, run in fp32 on the CPU over {TOKENS} tokens."
    return Results(
        method,
        {"costs": costs},
        [Goal("peak memory / the checkpoint", costs["peak_gb"].max() / size, 1 / 3)],
    )


def _run(folder: str, probe: Any) -> dict[str, object]:
    before, start = peak_gb(), time.perf_counter()
    probe(
        load_model(folder, stream=True, device="cpu"),
        torch.randint(SIZES["vocab_size"], (1, TOKENS)),
    )
    seconds = time.perf_counter() - start
    return {"probe": probe.__name__, "seconds": seconds, "peak_gb": peak_gb(), "imports_gb": before}


def _write_llama(folder: Path) -> int:
    (config := LlamaConfig(**SIZES, dtype="bfloat16")).save_pretrained(folder)
    with torch.device("meta"):
        shapes = [
            (name, weight.shape) for name, weight in LlamaForCausalLM(config).named_parameters()
        ]
    index: dict[str, str] = {}
    for start in progress(range(0, len(shapes), TENSORS_IN_A_SHARD), desc="writing", unit="shard"):
        chosen = shapes[start : start + TENSORS_IN_A_SHARD]
        weights = {
            name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
            for name, shape in chosen
        }
        save_file(weights, folder / f"{start}.safetensors")
        index |= dict.fromkeys(weights, f"{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return sum(path.stat().st_size for path in folder.iterdir())
