"""What it costs to trace, edit and attribute the attention of pythia-70m, on the CPU."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kit.bench.costs import (
    Task,
    baseline,
    costs_of,
    describe_method,
    forward_pass,
    memory_power,
    on_fresh_model,
    peak_gb,
)
from kit.bench.models import PYTHIA, Pythia, needs_random_weights
from kit.bench.results import Goal, Options, Results, Row
from kit.patches.edit_attention import edit_attention
from kit.tracing.attribution import attribute
from kit.tracing.trace import trace

TRACE_LENGTHS = (2048, 4096, 8192, 16_384, 32_768)
ATTRIBUTION_LENGTHS = (4096, 8192)
VERY_LONG = 131_072
VIEW_ROUNDS = 3
LAPTOP_GB = 16


class Action(NamedTuple):
    """One on the explorer, from the browser's request to the compressed tiles that answer it."""

    action: str
    seconds: float
    output_mb: float


def measure_trace(options: Options) -> Results:
    random_weights = needs_random_weights(PYTHIA, options)
    lengths = options.lengths or TRACE_LENGTHS
    length = replace(options, lengths=lengths).goal_length
    traces = [Task("trace and scores", _trace_and_scores, tokens) for tokens in lengths]
    plain, *traced = costs_of([baseline(length), *traces], random_weights)
    actions = on_fresh_model(_time_the_explorer, length, random_weights)

    main = traced[lengths.index(length)]
    passes = main.seconds / plain.seconds
    goals = [
        Goal(f"trace and head scores / forward pass, {length:,} tokens", passes, 1.8),
        Goal("their peak memory in GB", main.peak_gb, 2),
        Goal("slowest tile in seconds", max(action.seconds for action in actions), 0.3),
        Goal("largest tile in MB", max(action.output_mb for action in actions), 2),
    ]
    power = memory_power(traced[-2], traced[-1]) if len(traced) > 1 else None
    if power is not None:
        title = "power of the length in added memory (1 is linear, 2 quadratic)"
        goals.append(Goal(title, power, 1.2))
    tables = {"costs": pd.DataFrame([plain, *traced]), "views": pd.DataFrame(actions)}
    return Results(describe_method(random_weights), tables, goals)


def _trace_and_scores(pythia: Pythia) -> None:
    trace(pythia.model, pythia.ids).head_scores()


def _time_the_explorer(pythia: Pythia) -> list[Action]:
    length = pythia.ids.shape[1]
    explorer = trace(pythia.model, pythia.ids, layers=3).view(pythia.tokenizer).explore()
    opening = explorer.view
    views = {
        "another head": opening | {"head": 6},
        "mean pooling": opening | {"mode": "mean"},
        "another query": opening | {"query": length // 2},
        "zoom in a little": opening | _last_tokens(length * 9 // 10, length),
        "zoom to a quarter": opening | _last_tokens(length // 4 + 1, length),
        "zoom to tokens": opening | _last_tokens(32, length),
    }
    bytes_sent: list[int] = []
    explorer.observe(
        lambda change: bytes_sent.append(len(change.new)), ["overview", "detail", "row"]
    )

    actions = []
    for name, view in views.items():
        seconds = []
        for _ in range(VIEW_ROUNDS):
            # Look elsewhere first, so that the timed request finds no tile of its own.
            explorer.set_state({"view": opening | _last_tokens(1, length)})
            explorer.set_state({"view": opening})
            bytes_sent.clear()
            start = time.perf_counter()
            explorer.set_state({"view": view})
            seconds.append(time.perf_counter() - start)
        actions.append(Action(name, statistics.median(seconds), sum(bytes_sent) / 1e6))
    return actions


def _last_tokens(count: int, length: int) -> dict[str, list[int]]:
    """The part of the explorer's view that zooms in on them."""
    first = max(0, length - count)
    return {"rows": [first, length - 1], "cols": [first, length - 1]}


def measure_edits(options: Options) -> Results:
    random_weights = needs_random_weights(PYTHIA, options)
    length = options.goal_length
    tasks = [
        baseline(length),
        Task("sinks and window", _sinks_and_window, length),
        Task("alibi", _alibi, length),
    ]
    costs = costs_of(tasks, random_weights)
    plain, masked, biased = costs
    goals = [
        Goal(f"{cost.task} / forward pass, {length:,} tokens", cost.seconds / plain.seconds, limit)
        for cost, limit in ((masked, 0.9), (biased, 2.0))
    ]
    return Results(describe_method(random_weights), {"costs": pd.DataFrame(costs)}, goals)


def _sinks_and_window(pythia: Pythia) -> None:
    """The sinks here are the first 4 tokens."""

    def visible(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx < 4) | (q_idx - kv_idx < 256)

    with edit_attention(pythia.model, mask_mod=visible):
        forward_pass(pythia)


def _alibi(pythia: Pythia) -> None:
    slopes = 0.5 ** torch.arange(1, pythia.model.config.num_attention_heads + 1)

    def biased(score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score - slopes[head] * (q_idx - kv_idx)

    with edit_attention(pythia.model, score_mod=biased):
        forward_pass(pythia)


def measure_attribution(options: Options) -> Results:
    random_weights = needs_random_weights(PYTHIA, options)
    tasks = []
    for length in options.lengths or ATTRIBUTION_LENGTHS:
        tasks += [baseline(length), Task("attribution and edges", _attribution_and_edges, length)]
    costs = costs_of(tasks, random_weights)

    plain, shortest = costs[:2]
    passes = shortest.seconds / plain.seconds
    goals = [
        Goal(f"attribution and edges / forward pass, {shortest.tokens:,} tokens", passes, 8),
        Goal("their peak memory in GB", shortest.peak_gb, 2.5),
    ]

    longest = costs[-1]
    room_gb = LAPTOP_GB - (longest.peak_gb - longest.added_gb)
    gb_per_token = max(longest.added_gb, 1e-3) / longest.tokens
    method = (
        f"{describe_method(random_weights)} At the last length's memory for each token, about "
        f"{round(room_gb / gb_per_token, -3):,.0f} tokens would fit in {LAPTOP_GB} GB."
    )
    return Results(method, {"costs": pd.DataFrame(costs)}, goals)


def _attribution_and_edges(pythia: Pythia) -> None:
    attribute(pythia.model, pythia.ids).edges()


def measure_one_layer(options: Options) -> Results:
    random_weights = needs_random_weights(PYTHIA, options)
    length = max(options.lengths, default=VERY_LONG)
    steps = on_fresh_model(_look_at_the_first_layer, length, random_weights)
    tables = {f"layer 0, {length:,} tokens": pd.DataFrame(steps)}
    return Results(describe_method(random_weights), tables, goals=[])


def _look_at_the_first_layer(pythia: Pythia) -> list[Row]:
    rows: list[Row] = []

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        rows.append({"step": step, "seconds": time.perf_counter() - start, "peak_gb": peak_gb()})

    with timed("trace"):
        view = trace(pythia.model, pythia.ids, layers=0).view(pythia.tokenizer)
    with timed("score its heads"):
        view.scores()
    with timed("open the explorer on one head"):
        explorer = view.explore()
    with timed("zoom to tokens"):
        explorer.set_state({"view": explorer.view | _last_tokens(32, pythia.ids.shape[1])})
    return rows
