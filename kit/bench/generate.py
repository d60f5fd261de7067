"""Generation speed, bytes and perplexity of the quantized SmolLM2-135M, against stock transformers in fp32."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import pandas as pd
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from kit.bench.models import SMOLLM, byte_tokenizer, is_available
from kit.bench.results import Goal, Results
from kit.devices import choose_device
from kit.display import progress
from kit.generation.generate import generate
from kit.loading.load import load
from kit.probes.compare_quantization import quantized_copy
from kit.probes.loss import perplexity
from kit.probes.sample_text import sample_text
from kit.quantization.report import bytes_held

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
NEW_TOKENS, PAGE_TOKENS, ROUNDS = 96, 512, 5
CALIBRATION_TOKENS, SCORED_TOKENS = 8192, 2048


def measure(random_weights: bool) -> Results:
    if real := not random_weights and is_available(SMOLLM):
        stock, tokenizer = load(SMOLLM, dtype="float32")
    else:
        stock, tokenizer = LlamaForCausalLM(LlamaConfig(**SIZES)).to(choose_device("auto")).eval(), byte_tokenizer()
    ids = tokenizer(sample_text(), verbose=False)["input_ids"]
    scored, calibration = ids[:SCORED_TOKENS], ids[-CALIBRATION_TOKENS:]
    models = {"fp32": stock, "int8": quantized_copy(stock, "int8"), "int4": quantized_copy(stock, "int4")}
    if real:
        models["int4, calibrated"] = quantized_copy(stock, "int4", calibration=calibration)
    quality = pd.DataFrame({"mb": {name: bytes_held(model) / 1e6 for name, model in models.items()}})
    if real:
        quality["ppl"] = [perplexity(model, scored) for model in models.values()]

    page = tokenizer.decode(scored[:PAGE_TOKENS])
    prefill = _time(
        {name: partial(generate, models[name], tokenizer, page, max_new_tokens=1) for name in SCHEMES}, PAGE_TOKENS
    )
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    prompt = tokenizer(PROMPT, return_tensors="pt").to(stock.device)
    calls = {"transformers, fp32": partial(stock.generate, **prompt, **options, pad_token_id=0)}
    calls |= {name: partial(generate, models[name], tokenizer, PROMPT, **options) for name in SCHEMES}
    calls["int8, compiled"] = partial(calls["int8"], compile=True)
    speed = _time(calls, NEW_TOKENS)

    ratio, relative = speed["ratio"], quality / quality.loc["fp32"]
    goals = [
        Goal("int8 tokens/s / stock", ratio["int8"], 2, at_least=True),
        Goal("int8 compiled tokens/s / stock", ratio["int8, compiled"], 2.8, at_least=True),
        Goal("int4 tokens/s / stock", ratio["int4"], 1.5, at_least=True),
        Goal("int8 bytes / stock", relative["mb"]["int8"], 0.3),
    ]
    if real:
        goals.append(Goal("int8 perplexity, % above stock", 100 * (relative["ppl"]["int8"] - 1), 1))
        goals.append(Goal("calibrated int4 perplexity, % above stock", 100 * (relative["ppl"].iloc[-1] - 1), 12))
    method = (
        f"{SMOLLM if real else 'Its sizes with random weights'} on {stock.device}. {NEW_TOKENS} greedy tokens, prompt "
        f"included; medians of {ROUNDS} rounds that take turns. Perplexity is of the first {SCORED_TOKENS:,} tokens "
        f"of sample_text(), and calibration is on its last {CALIBRATION_TOKENS:,}."
    )
    return Results(
        method,
        {
            "speed": speed.reset_index(names="run"),
            "prefill": prefill.reset_index(names="model"),
            "quality": quality.reset_index(names="model"),
        },
        goals,
    )


def _time(calls: Mapping[str, Callable[[], Any]], tokens: int) -> pd.DataFrame:
    """Each round has its own baseline, since a shared machine's speed drifts. The first only warms up."""

    def seconds(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first, *rounds = ([seconds(call) for call in calls.values()] for _ in progress(range(ROUNDS + 1), unit="round"))
    rows = {
        name: {
            "tokens_per_second": tokens / median(times[i] for times in rounds),
            "ratio": median(times[0] / times[i] for times in rounds),
            "first_call_seconds": first[i],
        }
        for i, name in enumerate(calls)
    }
    return pd.DataFrame.from_dict(rows, "index")
