"""Peak memory while a generated checkpoint is converted from ChatGLM2's layout, or streamed."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from kit.bench.costs import in_fresh_processes, peak_gb
from kit.bench.results import Goal, Options, Results, Row
from kit.config.empty_model import empty_model
from kit.config.open_config import open_config
from kit.display.progress import progress
from kit.evaluation.loss import loss_by_position
from kit.loading.convert import saved_name
from kit.loading.load import load_model
from kit.quantization.quantize import bytes_held
from kit.tracing.trace import trace

Config = Mapping[str, str | int]
CHATGLM: Config = {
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
TINY_CHATGLM: Config = {**CHATGLM, "num_layers": 1, "hidden_size": 64, "padded_vocab_size": 64}
# Each format of checkpoint, and the dtypes to load it in.
FORMATS = {"safetensors": ["float16", "float32"], "bin": ["float16"], "int4": ["float16"]}

LLAMA_SIZES = {
    "num_hidden_layers": 43,
    "hidden_size": 2048,
    "intermediate_size": 5504,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
}
STREAMED_TOKENS = 256
TENSORS_IN_A_SHARD = 40


def measure_convert(options: Options) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        _write_chatglm(root / "tiny", TINY_CHATGLM, "bin")
        calls = []
        for form, dtypes in FORMATS.items():
            _write_chatglm(root / form, CHATGLM, form)
            calls += [partial(_load, root, form, dtype) for dtype in dtypes]
        costs = pd.DataFrame(in_fresh_processes(calls))

    ratios = costs["added_gb"] / costs["model_gb"]
    is_int4 = costs["checkpoint"] == "int4"
    goals = [
        Goal("added memory / the loaded model's size, for floats", ratios[~is_int4].max(), 1.3),
        Goal("the same for int4", ratios[is_int4].max(), 1.3),
    ]
    method = (
        "Random weights in one file, on the CPU. added_gb is the peak less that after loading a "
        "tiny model."
    )
    return Results(method, {"costs": costs}, goals)


def _load(root: Path, form: str, dtype: str) -> Row:
    load_model(root / "tiny", device="cpu")  # so that imports do not count
    before = peak_gb()
    start = time.perf_counter()
    model = load_model(root / form, dtype=dtype, device="cpu")
    return {
        "checkpoint": form,
        "loaded as": dtype,
        "seconds": time.perf_counter() - start,
        "files_gb": _gb_in(root / form),
        "model_gb": bytes_held(model) / 1e9,
        "added_gb": peak_gb() - before,
    }


def _write_chatglm(folder: Path, config: Config, form: str) -> None:
    folder.mkdir()
    bits = 4 if form == "int4" else 0
    (folder / "config.json").write_text(json.dumps({**config, "quantization_bit": bits}))

    weights = {}
    for name, shape in _chatglm_shapes(config).items():
        if form == "int4" and ".layers." in name and len(shape) == 2:
            rows, columns = shape
            weights[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            weights[f"{name}_scale"] = torch.rand(rows, dtype=torch.float16)
        else:
            weights[name] = torch.rand(shape, dtype=torch.float16)
    if form == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")


def _chatglm_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Each weight's shape under its ChatGLM name. The rows of q, k and v add up in a fused one."""
    opened = open_config(dict(config))
    shapes: dict[str, tuple[int, ...]] = {}
    for own_name, weight in empty_model(opened.config).named_parameters():
        name = saved_name(opened.translation, own_name)
        rows_so_far = shapes[name][0] if name in shapes else 0
        shapes[name] = (rows_so_far + len(weight), *weight.shape[1:])
    return shapes


def measure_stream(options: Options) -> Results:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_llama(folder)
        size = _gb_in(folder)
        calls = [partial(_stream, folder, trace), partial(_stream, folder, loss_by_position)]
        costs = pd.DataFrame(in_fresh_processes(calls))

    goal = Goal("peak memory / the checkpoint", costs["peak_gb"].max() / size, 1 / 3)
    method = (
        f"A Llama of {size:.2f} GB with random bf16 weights, run in fp32 on the CPU over "
        f"{STREAMED_TOKENS} tokens."
    )
    return Results(method, {"costs": costs}, [goal])


def _stream(folder: Path, probe: Callable[..., object]) -> Row:
    before = peak_gb()
    start = time.perf_counter()
    model = load_model(folder, stream=True, device="cpu")
    probe(model, torch.randint(LLAMA_SIZES["vocab_size"], (1, STREAMED_TOKENS)))
    seconds = time.perf_counter() - start
    return {"probe": probe.__name__, "seconds": seconds, "peak_gb": peak_gb(), "imports_gb": before}


def _write_llama(folder: Path) -> None:
    """One shard at a time, so that the whole model is never in memory."""
    config = LlamaConfig(**LLAMA_SIZES, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = list(LlamaForCausalLM(config).named_parameters())

    index: dict[str, str] = {}
    starts = range(0, len(parameters), TENSORS_IN_A_SHARD)
    for start in progress(starts, desc="writing", unit="shard"):
        weights = {
            name: torch.empty(weight.shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
            for name, weight in parameters[start : start + TENSORS_IN_A_SHARD]
        }
        shard = f"{start}.safetensors"
        save_file(weights, folder / shard)
        index |= dict.fromkeys(weights, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def _gb_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e9
