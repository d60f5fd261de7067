"""Peak memory while the probes stream over a generated checkpoint of 4 GB."""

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
from kit.display import progress
from kit.loading.load import load_model
from kit.probes.loss import loss_by_position
from kit.probes.trace import trace

SIZES = {
    "num_hidden_layers": 43,
    "hidden_size": 2048,
    "intermediate_size": 5504,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
}
TOKENS, TENSORS_IN_A_SHARD = 256, 40


def measure() -> Results:
    with tempfile.TemporaryDirectory() as folder:
        size = _write(Path(folder)) / 1e9
        costs = pd.DataFrame(in_fresh_processes([partial(_run, folder, probe) for probe in (trace, loss_by_position)]))
    method = f"A Llama of {size:.2f} GB with random bf16 weights, run in fp32 on the CPU over {TOKENS} tokens."
    return Results(
        method, {"costs": costs}, [Goal("peak memory / the checkpoint", costs["peak_gb"].max() / size, 1 / 3)]
    )


def _run(folder: str, probe: Any) -> dict[str, Any]:
    before, start = peak_gb(), time.perf_counter()
    probe(load_model(folder, stream=True, device="cpu"), torch.randint(SIZES["vocab_size"], (1, TOKENS)))
    seconds = time.perf_counter() - start
    return {"probe": probe.__name__, "seconds": seconds, "peak_gb": peak_gb(), "imports_gb": before}


def _write(folder: Path) -> int:
    (config := LlamaConfig(**SIZES, dtype="bfloat16")).save_pretrained(folder)
    with torch.device("meta"):
        shapes = [(name, weight.shape) for name, weight in LlamaForCausalLM(config).named_parameters()]
    index: dict[str, str] = {}
    for start in progress(range(0, len(shapes), TENSORS_IN_A_SHARD), desc="writing", unit="shard"):
        chosen = shapes[start : start + TENSORS_IN_A_SHARD]
        weights = {name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03) for name, shape in chosen}
        save_file(weights, folder / f"{start}.safetensors")
        index |= dict.fromkeys(weights, f"{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return sum(path.stat().st_size for path in folder.iterdir())
