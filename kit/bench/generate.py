"""Generation speed, size and perplexity of the quantized SmolLM2-135M, against transformers in fp32 and llama.cpp."""

import importlib.util
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from kit.bench.models import SMOLLM, byte_tokenizer, is_available
from kit.bench.results import Goal, Results
from kit.devices import choose_device
from kit.display.progress import progress
from kit.errors import KitError
from kit.evaluation.documents import sample_text
from kit.evaluation.loss import perplexity
from kit.generation.generate import generate
from kit.loading.load import load
from kit.quantization.compare_quantization import quantized_copy
from kit.quantization.quantize import bytes_held

SIZES = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49_152,
    "tie_word_embeddings": True,
}
PROMPT = "The history of the printing press"
SCHEMES = ("fp32", "int8", "int4")
STOCK, LLAMA_CPP, COMPILED = "transformers, fp32", "llama.cpp, Q8_0", "int8, compiled"
NEW_TOKENS, PAGE_TOKENS = 96, 512
CALIBRATION_TOKENS, SCORED_TOKENS = 8192, 2048
PROGRAM = "llama-bench"


def measure(random_weights: bool, rounds: int) -> Results:
    if real := not random_weights and is_available(SMOLLM):
        stock, tokenizer = load(SMOLLM, dtype="float32")
    else:
        stock, tokenizer = (
            LlamaForCausalLM(LlamaConfig(**SIZES)).to(choose_device("auto")).eval(),
            byte_tokenizer(),
        )
    ids = tokenizer(sample_text(), verbose=False)["input_ids"]
    scored, calibration = ids[:SCORED_TOKENS], ids[-CALIBRATION_TOKENS:]
    models = {
        "fp32": stock,
        "int8": quantized_copy(stock, "int8"),
        "int4": quantized_copy(stock, "int4"),
    }
    if real:
        models["int4, calibrated"] = quantized_copy(stock, "int4", calibration=calibration)
    quality = pd.DataFrame(
        {"mb": {name: bytes_held(model) / 1e6 for name, model in models.items()}}
    )
    if real:
        quality["ppl"] = [perplexity(model, scored) for model in models.values()]

    page = tokenizer.decode(scored[:PAGE_TOKENS])
    calls = {
        name: partial(_seconds, generate, models[name], tokenizer, page, max_new_tokens=1)
        for name in SCHEMES
    }
    prefill = _take_turns(calls, rounds)
    speed = _time_generation(models, tokenizer, rounds)

    def speedup(title: str, run: str, baseline: str, limit: float) -> Goal:
        return Goal(title, 0, limit, at_least=True).over(
            (speed[baseline] / speed[run])[1:].tolist()
        )

    relative = quality / quality.loc["fp32"]
    goals = [
        speedup("int8 tokens/s / stock", "int8", STOCK, 2),
        speedup("int8 compiled tokens/s / stock", COMPILED, STOCK, 2.8),
        speedup("int4 tokens/s / stock", "int4", STOCK, 1.5),
    ]
    if LLAMA_CPP in speed:
        goals.append(speedup("int8 compiled tokens/s / llama.cpp", COMPILED, LLAMA_CPP, 1.3))
    goals.append(
        Goal("seconds of compiling", speed[COMPILED][0] - speed[COMPILED][1:].median(), 30)
    )
    goals.append(Goal("int8 bytes / stock", relative["mb"]["int8"], 0.3))
    if real:
        goals.append(Goal("int8 perplexity, % above stock", 100 * (relative["ppl"]["int8"] - 1), 1))
        goals.append(
            Goal(
                "calibrated int4 perplexity, % above stock",
                100 * (relative["ppl"].iloc[-1] - 1),
                12,
            )
        )
    method = (
        f"{SMOLLM if real else 'Its sizes with random weights'} on {stock.device}. {NEW_TOKENS} greedy tokens, prompt "
        f"included; medians of {rounds} rounds that take turns. Perplexity is of the first {SCORED_TOKENS:,} tokens "
        f"of sample_text(), and calibration is on its last {CALIBRATION_TOKENS:,}. Compiling is quicker once "
        f"PyTorch's cache on disk holds the code. llama.cpp runs on a CPU if {PROGRAM} and gguf are installed."
    )
    tables = {
        "speed": _table(speed, NEW_TOKENS).reset_index(names="run"),
        "prefill": _table(prefill, PAGE_TOKENS).reset_index(names="model"),
        "quality": quality.reset_index(names="model"),
    }
    return Results(method, tables, goals)


def _time_generation(
    models: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, rounds: int
) -> pd.DataFrame:
    stock, options = models["fp32"], {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    prompt = tokenizer(PROMPT, return_tensors="pt").to(stock.device)
    calls = {STOCK: partial(_seconds, stock.generate, **prompt, **options, pad_token_id=0)}
    calls |= {
        name: partial(_seconds, generate, models[name], tokenizer, PROMPT, **options)
        for name in SCHEMES
    }
    calls[COMPILED] = partial(calls["int8"], compile=True)
    with tempfile.TemporaryDirectory() as folder:
        if (
            stock.device.type == "cpu"
            and shutil.which(PROGRAM)
            and importlib.util.find_spec("gguf")
        ):
            write_gguf(stock, path := Path(folder, "model.gguf"))
            calls[LLAMA_CPP] = partial(
                llama_cpp_seconds, path, prompt["input_ids"].shape[1], NEW_TOKENS
            )
        return _take_turns(calls, rounds)


def _seconds(function: Callable[..., object], *args: object, **options: object) -> float:
    start = time.perf_counter()
    function(*args, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _take_turns(calls: Mapping[str, Callable[[], float]], rounds: int) -> pd.DataFrame:
    """The seconds of each call (columns) in each round (rows). Row 0 only warms up."""
    return pd.DataFrame(
        {name: call() for name, call in calls.items()}
        for _ in progress(range(rounds + 1), unit="round")
    )


def _table(seconds: pd.DataFrame, tokens: int) -> pd.DataFrame:
    """Each ratio is to the first column in the same round, since a shared machine's speed drifts."""
    ratios = seconds[1:].rdiv(seconds.iloc[1:, 0], axis=0)
    columns = {"tokens_per_second": tokens / seconds[1:].median(), "ratio": ratios.median()}
    return pd.DataFrame(
        columns | {"low": ratios.min(), "high": ratios.max(), "first_call_seconds": seconds.iloc[0]}
    )


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    """Write a Llama's weights in Q8_0. The file has no tokenizer and another RoPE pairing, so it is for timing only."""
    import gguf  # an optional dependency

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        packed = gguf.quantize(weight.detach().cpu().numpy(), kind)
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=[".weight"])), packed, raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(path: Path, prompt_tokens: int, new_tokens: int) -> float:
    """The time to read a prompt and decode, on as many threads as PyTorch uses, with the faster of its two attentions.

    The first new token comes from the prompt's pass. Loading and warming up are not counted.
    """
    options = f"-p 0 -n 0 -pg {prompt_tokens},{new_tokens - 1} -t {torch.get_num_threads()} -fa 0,1 -ngl 0 -r 1 -o json"
    run = subprocess.run([PROGRAM, "-m", path, *options.split()], capture_output=True, text=True)
    if run.returncode:
        raise KitError(
            f"{PROGRAM} failed. Take it off the PATH to run without it. It said: {run.stderr[-500:]}"
        )
    return min(result["avg_ns"] for result in json.loads(run.stdout)) / 1e9
