"""Reading past the trained length: each method's cost, and how well it works on two real models."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.bench.costs import (
    Cost,
    Task,
    baseline,
    costs_of,
    describe_method,
    forward_pass,
    memory_power,
)
from kit.bench.models import PYTHIA, SMOLLM, Pythia, is_available, needs_random_weights
from kit.bench.results import Goal, Options, Results, in_rounds
from kit.evaluation.compare_methods import compare_methods
from kit.evaluation.documents import documents, sample_text
from kit.evaluation.loss import loss_by_position
from kit.evaluation.measure import RECENT
from kit.evaluation.methods import Method, named_methods, patches_for
from kit.evaluation.passkey import passkey
from kit.loading.load import load
from kit.model.changes import entered
from kit.patches.remap_positions import remap_positions
from kit.rope.position_mod import PositionAt, Positions
from kit.rope.remapping import REMAPPINGS
from kit.rope_tools.fit_rope import fit_rope

CONTROL_LENGTH = 512
# Each window for a `position_mod`, and the most that a pass may then take, in plain passes.
WINDOW_GOALS = {0: 1.15, 1024: 1.5}


@dataclass(frozen=True)
class Study:
    """The first `texts` pieces of `sample_text()` are scored, and the fit learns from the rest."""

    name: str
    dtype: str
    length: int
    texts: int
    passkey_length: int
    depths: tuple[float, ...]
    trials: int
    methods: Mapping[str, Method | str]


METHODS = {kind: kind for kind in ("yarn", *REMAPPINGS)}
STUDIES = (
    Study(
        PYTHIA,
        dtype="float32",
        length=8192,
        texts=3,
        passkey_length=4096,
        depths=(0.1, 0.5),
        trials=4,
        methods={**METHODS, "rerope, damping 1": {"kind": "rerope", "damping": 1}},
    ),
    Study(
        SMOLLM,
        dtype="bfloat16",
        length=16_384,
        texts=1,
        passkey_length=12_288,
        depths=(0.1,),
        trials=2,
        methods=METHODS,
    ),
)


def measure(options: Options) -> Results:
    """Lengths and rounds apply to the costs. The studies are seeded, and need published weights."""
    random_weights = needs_random_weights(PYTHIA, options)
    costs = in_rounds(partial(_measure_costs, options.goal_length, random_weights), options.rounds)
    if random_weights:
        return costs

    tables = dict(costs.tables)
    goals = list(costs.goals)
    for study in STUDIES:
        if not is_available(study.name):
            continue
        table, seconds = run_study(study)
        tables[f"{study.name}, {study.dtype}, {study.length:,} tokens"] = table.reset_index()
        if study.name == PYTHIA:
            ratio = table["long_ppl"]["fitted"] / table["long_ppl"]["yarn"]
            goals.append(Goal("perplexity, fitted / YaRN", ratio, 0.88))
            goals.append(Goal("seconds for that fit", seconds, 180))
    return Results(costs.method, tables, goals)


def measure_functions(options: Options) -> Results:
    """Only the cost of a `position_mod`, which `measure` gives among much else."""
    random_weights = needs_random_weights(PYTHIA, options)
    length = options.goal_length
    costs = costs_of([baseline(length), *_function_tasks(length)], random_weights)
    plain, *by_function = costs
    goals = _function_goals(plain, by_function)
    return Results(describe_method(random_weights), {"costs": pd.DataFrame(costs)}, goals)


def _measure_costs(length: int, random_weights: bool) -> Results:
    tasks = [
        Task("transformers loss", _transformers_loss, length),
        Task("loss by position", _loss_by_position, length),
        baseline(length),
        *_function_tasks(length),
        *(_remapped(kind, length) for kind in REMAPPINGS),
        _remapped("rerope", 2 * length),
    ]
    costs = costs_of(tasks, random_weights)
    stock, ours, plain, without_window, with_window, *remapped, longer = costs

    slowest = max(cost.seconds for cost in remapped)
    goals = [
        Goal(f"peak memory of loss_by_position in GB, {length:,} tokens", ours.peak_gb, 2),
        Goal("the same / transformers' loss", ours.peak_gb / stock.peak_gb, 1),
        Goal("slowest remapped pass / plain pass", slowest / plain.seconds, 1.5),
        *_function_goals(plain, [without_window, with_window]),
    ]
    shorter = next(cost for cost in remapped if cost.task == longer.task)
    power = memory_power(shorter, longer)
    if power is not None:
        title = "power of the length in a remapped pass's memory (1 is linear, 2 quadratic)"
        goals.append(Goal(title, power, 1.2))
    return Results(describe_method(random_weights), {"costs": pd.DataFrame(costs)}, goals)


def _transformers_loss(pythia: Pythia) -> None:
    pythia.model(pythia.ids, labels=pythia.ids, use_cache=False)


def _loss_by_position(pythia: Pythia) -> None:
    loss_by_position(pythia.model, pythia.ids)


def _remapped(kind: str, length: int) -> Task:
    return Task(f"forward pass, {kind}", partial(_remapped_pass, kind), length)


def _remapped_pass(kind: str, pythia: Pythia) -> None:
    with remap_positions(pythia.model, kind, length=pythia.ids.shape[1]):
        forward_pass(pythia)


def _function_tasks(length: int) -> list[Task]:
    return [
        Task(
            f"forward pass, position_mod, window {window}", partial(_function_pass, window), length
        )
        for window in WINDOW_GOALS
    ]


def _function_goals(plain: Cost, costs: list[Cost]) -> list[Goal]:
    return [
        Goal(f"position_mod with window={window} / plain pass", cost.seconds / plain.seconds, limit)
        for cost, (window, limit) in zip(costs, WINDOW_GOALS.items(), strict=True)
    ]


def _function_pass(window: int, pythia: Pythia) -> None:
    with remap_positions(pythia.model, _by_head_and_pair, window):
        forward_pass(pythia)


def _by_head_and_pair(q_pos: Tensor, k_pos: Tensor, at: PositionAt) -> Positions:
    """The costliest shape of rule: every head and pair has angles of its own."""
    factor = 4 + (at.head + at.pair) / 8
    return q_pos / factor, k_pos / factor


def run_study(study: Study) -> tuple[pd.DataFrame, float]:
    """Perplexity and passkeys under each method, and the seconds that the fit took."""
    model, tokenizer = load(study.name, dtype=study.dtype)
    pieces = documents(sample_text(), tokenizer, length=study.length, split=True)
    start = time.perf_counter()
    fit = fit_rope(model, pieces[study.texts :], length=study.length)
    seconds = time.perf_counter() - start
    if fit.interrupted:
        raise KeyboardInterrupt
    methods = {**study.methods, "fitted": fit}

    comparison = compare_methods(model, pieces[: study.texts], methods)
    if comparison.partial:
        raise KeyboardInterrupt
    by_position = [column for column in comparison.table if column.startswith("ppl ")]
    perplexities = comparison.table.drop(columns=by_position)
    far_tokens = comparison.versus(RECENT, tokens="far").add_prefix("far_")

    passkeys = {"unscaled": _find_passkeys(model, tokenizer, study)}
    for label, method in named_methods(methods, study.passkey_length).items():
        with entered(*patches_for(model, method)):
            passkeys[label] = _find_passkeys(model, tokenizer, study)
    return perplexities.join(far_tokens).join(pd.DataFrame(passkeys).T), seconds


def _find_passkeys(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, study: Study
) -> dict[str, float]:
    result = passkey(
        model,
        tokenizer,
        lengths=study.passkey_length,
        depths=study.depths,
        trials=study.trials,
        control_length=CONTROL_LENGTH,
    )
    if result.partial:
        raise KeyboardInterrupt
    table = result.table
    tested = table[~table["control"]]
    control = table[table["control"]]
    return {
        "keys": tested["trials"].sum(),
        "found": tested["correct"].sum(),
        "nats_on_key": tested["loss"].mean(),
        "found_in_control": control["correct"].sum(),
    }
