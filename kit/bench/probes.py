"""Time and peak memory of the probes on pythia-70m, on the CPU. Each measurement has a fresh process."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from kit.bench.models import PYTHIA, goal_length, is_available, pythia_on
from kit.bench.results import Goal, Results, in_fresh_processes, peak_gb
from kit.kernels.user_functions import name_of
from kit.patches.edit_attention import edit_attention
from kit.tracing.attribution import attribute
from kit.tracing.trace import trace

VIEW_ROUNDS = 3
VERY_LONG = 131_072


def measure_trace(lengths: Sequence[int] | None, random_weights: bool) -> Results:
    lengths = lengths or [2048, 4096, 8192, 16_384, 32_768]
    random_weights, method = choose_weights(random_weights)
    length = goal_length(lengths)
    tasks = [(forward_pass, length), *((_trace_and_scores, n) for n in lengths), (_views, length)]
    plain, *traced, views = measure_each(tasks, random_weights)
    main = traced[lengths.index(length)]
    goals = [
        Goal(
            f"trace and head scores / forward pass, {length:,} tokens",
            main["seconds"] / plain["seconds"],
            1.8,
        ),
        Goal("their peak memory in GB", main["peak_gb"], 2),
        Goal("slowest tile in seconds", max(view["seconds"] for view in views["rows"]), 0.3),
        Goal("largest tile in MB", max(view["output_mb"] for view in views["rows"]), 2),
    ]
    if len(traced) > 1 and traced[-2]["added_gb"] > 0 < traced[-1]["added_gb"]:
        power = math.log(traced[-1]["added_gb"] / traced[-2]["added_gb"], lengths[-1] / lengths[-2])
        goals.append(
            Goal("power of the length in added memory (1 is linear, 2 quadratic)", power, 1.2)
        )
    return Results(
        method,
        {"costs": pd.DataFrame([plain, *traced]), "views": pd.DataFrame(views["rows"])},
        goals,
    )


def measure_edits(lengths: Sequence[int] | None, random_weights: bool) -> Results:
    (random_weights, method), length = (
        choose_weights(random_weights),
        goal_length(lengths or [8192]),
    )
    costs = measure_each(
        [(task, length) for task in (forward_pass, _sinks_and_window, _alibi)], random_weights
    )
    goals = [
        Goal(
            f"{cost['task']} / forward pass, {length:,} tokens",
            cost["seconds"] / costs[0]["seconds"],
            goal,
        )
        for cost, goal in zip(costs[1:], (0.9, 2.0), strict=True)
    ]
    return Results(method, {"costs": pd.DataFrame(costs)}, goals)


def _sinks_and_window(model: PreTrainedModel, ids: torch.Tensor, _: object) -> None:
    with edit_attention(
        model, mask_mod=lambda batch, head, q_idx, kv_idx: (kv_idx < 4) | (q_idx - kv_idx < 256)
    ):
        forward_pass(model, ids, None)


def _alibi(model: PreTrainedModel, ids: torch.Tensor, _: object) -> None:
    slopes = 0.5 ** torch.arange(1, model.config.num_attention_heads + 1)
    with edit_attention(
        model,
        score_mod=lambda score, _, head, q_idx, kv_idx: score - slopes[head] * (q_idx - kv_idx),
    ):
        forward_pass(model, ids, None)


def measure_attribution(lengths: Sequence[int] | None, random_weights: bool) -> Results:
    (random_weights, method), lengths = choose_weights(random_weights), lengths or [4096, 8192]
    costs = measure_each(
        [(task, n) for n in lengths for task in (forward_pass, _attribution_and_edges)],
        random_weights,
    )
    plain, first, last = costs[0], costs[1], costs[-1]
    goals = [
        Goal(
            f"attribution and edges / forward pass, {lengths[0]:,} tokens",
            first["seconds"] / plain["seconds"],
            8,
        ),
        Goal("their peak memory in GB", first["peak_gb"], 2.5),
    ]
    fits = (16 - last["peak_gb"] + last["added_gb"]) / max(last["added_gb"], 1e-3) * last["tokens"]
    method += f" At the last length's memory for each token, about {round(fits, -3):,.0f} tokens would fit in 16 GB."
    return Results(method, {"costs": pd.DataFrame(costs)}, goals)


def _attribution_and_edges(model: nn.Module, ids: torch.Tensor, _: object) -> None:
    attribute(model, ids).edges()


def measure_one_layer(lengths: Sequence[int] | None, random_weights: bool) -> Results:
    random_weights, method = choose_weights(random_weights)
    length = max(lengths or [VERY_LONG])
    (steps,) = measure_each([(_look_at_the_first_layer, length)], random_weights)
    return Results(method, {f"layer 0, {length:,} tokens": pd.DataFrame(steps["rows"])}, [])


def forward_pass(model: nn.Module, ids: torch.Tensor, _: object) -> None:
    """The strongest baseline: SDPA, no cache, and logits for the last token alone."""
    model(ids, use_cache=False, logits_to_keep=1)


def _trace_and_scores(model: nn.Module, ids: torch.Tensor, _: object) -> None:
    trace(model, ids).head_scores()


def _views(
    model: nn.Module, ids: torch.Tensor, tokenizer: PreTrainedTokenizerBase | None
) -> list[dict[str, Any]]:
    """Each action on the explorer, from the browser's request to the compressed tiles that answer it."""
    explorer, length = trace(model, ids, layers=3).view(tokenizer).explore(), ids.shape[1]

    def last(tokens: int) -> dict[str, Any]:
        return {axis: [max(0, length - tokens), length - 1] for axis in ("rows", "cols")}

    actions: dict[str, dict[str, Any]] = {
        "another head": {"head": 6},
        "mean pooling": {"mode": "mean"},
        "another query": {"query": length // 2},
        "zoom in a little": last(length * 9 // 10),
        "zoom to a quarter": last(length // 4 + 1),
        "zoom to tokens": last(32),
    }
    rows, sent, opening = [], [], explorer.view
    explorer.observe(lambda change: sent.append(len(change.new)), ["overview", "detail", "row"])
    for name, changes in actions.items():
        seconds = []
        for _ in range(VIEW_ROUNDS):
            explorer.set_state(
                {"view": opening | last(1)}
            )  # so that the next request finds no tile of its own
            explorer.set_state({"view": opening})
            sent.clear()
            start = time.perf_counter()
            explorer.set_state({"view": opening | changes})
            seconds.append(time.perf_counter() - start)
        rows.append(
            {"action": name, "seconds": statistics.median(seconds), "output_mb": sum(sent) / 1e6}
        )
    return rows


def _look_at_the_first_layer(
    model: nn.Module, ids: torch.Tensor, tokenizer: PreTrainedTokenizerBase
) -> list[dict[str, object]]:
    rows = []

    def timed(step: str, call: Callable[[], object]) -> Any:
        start, result = time.perf_counter(), call()
        rows.append({"step": step, "seconds": time.perf_counter() - start, "peak_gb": peak_gb()})
        return result

    view = timed("trace", lambda: trace(model, ids, layers=0).view(tokenizer))
    timed("score its heads", view.scores)
    explorer, end = (
        timed("open the explorer on one head", view.explore),
        [ids.shape[1] - 32, ids.shape[1] - 1],
    )
    timed(
        "zoom to tokens",
        lambda: explorer.set_state({"view": explorer.view | {"rows": end, "cols": end}}),
    )
    return rows


def choose_weights(random_weights: bool) -> tuple[bool, str]:
    random_weights = random_weights or not is_available(PYTHIA)
    subject = (
        "pythia-70m's sizes with random weights"
        if random_weights
        else "pythia-70m on sample_text()"
    )
    return (
        random_weights,
        f"{subject}, fp32, on the CPU. added_gb is the peak less that of loading and warming up.",
    )


def measure_each(
    tasks: Sequence[tuple[Callable[..., object], int]], random_weights: bool
) -> list[dict[str, Any]]:
    return in_fresh_processes(
        [partial(_measure, task, length, random_weights) for task, length in tasks]
    )


@torch.no_grad()
def _measure(task: Callable[..., object], length: int, random_weights: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    logging.disable_progress_bar()
    model, ids, tokenizer = pythia_on(length, random_weights)
    forward_pass(model, ids[:, :32], tokenizer)
    loaded, start = peak_gb(), time.perf_counter()
    rows = task(model, ids, tokenizer)
    cost = {
        "seconds": time.perf_counter() - start,
        "peak_gb": peak_gb(),
        "added_gb": peak_gb() - loaded,
    }
    return (
        {"rows": rows}
        if rows
        else {"task": name_of(task).replace("_", " ").strip(), "tokens": length, **cost}
    )
