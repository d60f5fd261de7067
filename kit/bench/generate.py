"""Speed, size and perplexity of quantized SmolLM2-135M, against transformers and llama.cpp."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import pandas as pd
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from kit.bench import llama_cpp
from kit.bench.models import SMOLLM, byte_tokenizer, needs_random_weights
from kit.bench.results import Goal, Options, Results
from kit.devices import choose_device
from kit.display.progress import progress
from kit.evaluation.documents import sample_text
from kit.evaluation.loss import perplexity
from kit.generation.generate import generate
from kit.loading.load import load
from kit.quantization.compare_quantization import quantized_copy
from kit.quantization.quantize import bytes_held
from kit.workbench.timing import seconds_of

Models = Mapping[str, PreTrainedModel]
Timer = Callable[[], float]  # runs once, and returns its seconds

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
NEW_TOKENS = 96
PAGE_TOKENS = 512
CALIBRATION_TOKENS = 8192
SCORED_TOKENS = 2048

SCHEMES = ("fp32", "int8", "int4")
STOCK = "transformers, fp32"
LLAMA_CPP = "llama.cpp, Q8_0"
COMPILED = "int8, compiled"
CALIBRATED = "int4, calibrated"


def measure(options: Options) -> Results:
    random_weights = needs_random_weights(SMOLLM, options)
    if random_weights:
        stock = LlamaForCausalLM(LlamaConfig(**SIZES)).to(choose_device("auto")).eval()
        tokenizer = byte_tokenizer()
    else:
        stock, tokenizer = load(SMOLLM, dtype="float32")
    ids = tokenizer(sample_text(), verbose=False)["input_ids"]

    models = {"fp32": stock}
    for scheme in ("int8", "int4"):
        models[scheme] = quantized_copy(stock, scheme)
    if not random_weights:
        models[CALIBRATED] = quantized_copy(stock, "int4", calibration=ids[-CALIBRATION_TOKENS:])

    quality = pd.DataFrame(index=list(models))
    quality["mb"] = [bytes_held(model) / 1e6 for model in models.values()]
    if not random_weights:
        quality["ppl"] = [perplexity(model, ids[:SCORED_TOKENS]) for model in models.values()]
    page = tokenizer.decode(ids[:PAGE_TOKENS])
    prefill = _time_prefill(models, tokenizer, page, options.rounds)
    speed = _time_generation(models, tokenizer, options.rounds)

    subject = "Its sizes with random weights" if random_weights else SMOLLM
    method = (
        f"{subject} on {stock.device}. {NEW_TOKENS} greedy tokens, prompt included; medians of "
        f"{options.rounds} rounds that take turns. Perplexity is of the first {SCORED_TOKENS:,} "
        f"tokens of sample_text(), and calibration is on its last {CALIBRATION_TOKENS:,}. "
        "Compiling is quicker once PyTorch's cache on disk holds the code. llama.cpp runs on a CPU "
        f"if {llama_cpp.PROGRAM} and gguf are installed."
    )
    tables = {
        "speed": _speed_table(speed, NEW_TOKENS).reset_index(names="run"),
        "prefill": _speed_table(prefill, PAGE_TOKENS).reset_index(names="model"),
        "quality": quality.reset_index(names="model"),
    }
    return Results(method, tables, [*_speed_goals(speed), *_quality_goals(quality)])


def _speed_goals(seconds: pd.DataFrame) -> list[Goal]:
    warm = seconds[1:]

    def speedup(title: str, run: str, baseline: str, limit: float) -> Goal:
        ratios = warm[baseline] / warm[run]
        return Goal(title, ratios.median(), limit, at_least=True).over(ratios.tolist())

    goals = [
        speedup("int8 tokens/s / stock", "int8", STOCK, 2),
        speedup("int8 compiled tokens/s / stock", COMPILED, STOCK, 2.8),
        speedup("int4 tokens/s / stock", "int4", STOCK, 1.5),
    ]
    if LLAMA_CPP in seconds:
        goals.append(speedup("int8 compiled tokens/s / llama.cpp", COMPILED, LLAMA_CPP, 1.3))
    compiling = seconds[COMPILED][0] - warm[COMPILED].median()
    return [*goals, Goal("seconds of compiling", compiling, 30)]


def _quality_goals(quality: pd.DataFrame) -> list[Goal]:
    relative = quality / quality.loc["fp32"]
    goals = [Goal("int8 bytes / stock", relative["mb"]["int8"], 0.3)]
    if "ppl" in quality:
        percent = 100 * (relative["ppl"] - 1)
        goals.append(Goal("int8 perplexity, % above stock", percent["int8"], 1))
        goals.append(Goal("calibrated int4 perplexity, % above stock", percent[CALIBRATED], 12))
    return goals


def _time_prefill(
    models: Models, tokenizer: PreTrainedTokenizerBase, page: str, rounds: int
) -> pd.DataFrame:
    calls = {
        name: partial(generate, models[name], tokenizer, page, max_new_tokens=1) for name in SCHEMES
    }
    return _take_turns(_timers(calls, models["fp32"]), rounds)


def _time_generation(
    models: Models, tokenizer: PreTrainedTokenizerBase, rounds: int
) -> pd.DataFrame:
    stock = models["fp32"]
    prompt = tokenizer(PROMPT, return_tensors="pt").to(stock.device)
    full_length = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    calls = {STOCK: partial(stock.generate, **prompt, **full_length, pad_token_id=0)}
    for name in SCHEMES:
        call = partial(generate, models[name], tokenizer, PROMPT)
        calls[name] = partial(call, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    calls[COMPILED] = partial(calls["int8"], compile=True)
    timers = _timers(calls, stock)

    with tempfile.TemporaryDirectory() as folder:
        if stock.device.type == "cpu" and llama_cpp.is_installed():
            path = Path(folder, "model.gguf")
            llama_cpp.write_gguf(stock, path)
            length = prompt["input_ids"].shape[1]
            timers[LLAMA_CPP] = partial(llama_cpp.seconds_to_generate, path, length, NEW_TOKENS)
        return _take_turns(timers, rounds)


def _timers(calls: Mapping[str, Callable[[], object]], model: PreTrainedModel) -> dict[str, Timer]:
    return {name: partial(seconds_of, call, model.device) for name, call in calls.items()}


def _take_turns(timers: Mapping[str, Timer], rounds: int) -> pd.DataFrame:
    """The seconds of each timer (columns) in each round (rows). Row 0 only warms up."""
    rows = []
    for _ in progress(range(rounds + 1), unit="round"):
        rows.append({name: timer() for name, timer in timers.items()})
    return pd.DataFrame(rows)


def _speed_table(seconds: pd.DataFrame, tokens: int) -> pd.DataFrame:
    """Each ratio is to the first column in the same round, since a machine's speed drifts."""
    warm = seconds[1:]
    ratios = warm.rdiv(warm.iloc[:, 0], axis="index")
    columns = {
        "tokens_per_second": tokens / warm.median(),
        "ratio": ratios.median(),
        "low": ratios.min(),
        "high": ratios.max(),
        "first_call_seconds": seconds.iloc[0],
    }
    return pd.DataFrame(columns)
