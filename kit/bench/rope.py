"""Reading past the trained length: what each method costs, and how well it works on two real models."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.bench.models import PYTHIA, SMOLLM, goal_length, is_available
from kit.bench.probes import choose_weights, forward_pass, measure_each
from kit.bench.results import Goal, Results, in_rounds
from kit.evaluation.compare_methods import compare_methods
from kit.evaluation.comparison_plots import RECENT
from kit.evaluation.documents import documents, sample_text
from kit.evaluation.loss import loss_by_position
from kit.evaluation.methods import Method, named_methods, patches_for
from kit.evaluation.passkey import passkey
from kit.loading.load import load
from kit.model.changes import entered
from kit.patches.remap_positions import remap_positions
from kit.rope.remapping import REMAPPINGS
from kit.rope_tools.fit_rope import fit_rope

CONTROL_LENGTH = 512


@dataclass(frozen=True)
class Study:
    """The first `texts` pieces of `sample_text()` are scored, and the fit learns from the others."""

    name: str
    dtype: str
    length: int
    texts: int
    passkey_length: int
    depths: tuple[float, ...]
    trials: int
    methods: dict[str, Any]


METHODS = {kind: kind for kind in ("yarn", *REMAPPINGS)}
DAMPED = {"rerope, damping 1": {"kind": "rerope", "damping": 1}}
STUDIES = (
    Study(PYTHIA, "float32", 8192, 3, 4096, (0.1, 0.5), 4, METHODS | DAMPED),
    Study(SMOLLM, "bfloat16", 16_384, 1, 12_288, (0.1,), 2, METHODS),
)


def measure(lengths: Sequence[int] | None, random_weights: bool, rounds: int) -> Results:
    """`lengths` and `rounds` apply to the costs. The studies are seeded, and need the published weights."""
    random_weights, method = choose_weights(random_weights)
    costs = in_rounds(partial(measure_costs, goal_length(lengths), random_weights, method), rounds)
    tables, goals = dict(costs.tables), list(costs.goals)
    for study in [] if random_weights else [study for study in STUDIES if is_available(study.name)]:
        table, seconds = run_study(study)
        tables[f"{study.name}, {study.dtype}, {study.length:,} tokens"] = table.reset_index()
        if study.name == PYTHIA:
            ratio = table["long_ppl"]["fitted"] / table["long_ppl"]["yarn"]
            goals += [
                Goal("perplexity, fitted / YaRN", ratio, 0.88),
                Goal("seconds for that fit", seconds, 180),
            ]
    return Results(costs.method, tables, goals)


def measure_costs(length: int, random_weights: bool, method: str) -> Results:
    remapped = {kind: partial(_remapped_pass, kind) for kind in REMAPPINGS}
    tasks: list[Any] = [_transformers_loss, _loss_by_position, forward_pass, *remapped.values()]
    rows = measure_each(
        [*((task, length) for task in tasks), (remapped["rerope"], 2 * length)], random_weights
    )
    stock, ours, plain, *passes, longer = rows
    for row, kind in zip([*passes, longer], [*REMAPPINGS, "rerope"], strict=True):
        row["task"] = f"forward pass, {kind}"
    slowest = max(row["seconds"] for row in passes)
    goals = [
        Goal(f"peak memory of loss_by_position in GB, {length:,} tokens", ours["peak_gb"], 2),
        Goal("the same / transformers' loss", ours["peak_gb"] / stock["peak_gb"], 1),
        Goal("slowest remapped pass / plain pass", slowest / plain["seconds"], 1.5),
    ]
    if passes[0]["added_gb"] > 0 < longer["added_gb"]:
        power = math.log2(longer["added_gb"] / passes[0]["added_gb"])
        goals.append(
            Goal(
                "power of the length in a remapped pass's memory (1 is linear, 2 quadratic)",
                power,
                1.2,
            )
        )
    return Results(method, {"costs": pd.DataFrame(rows)}, goals)


def run_study(study: Study) -> tuple[pd.DataFrame, float]:
    """Perplexity and passkeys under each method, and the seconds that the fit took."""
    model, tokenizer = load(study.name, dtype=study.dtype)
    pieces = documents(sample_text(), tokenizer, length=study.length, split=True)
    start = time.perf_counter()
    fit = fit_rope(model, pieces[study.texts :], length=study.length)
    seconds, methods = time.perf_counter() - start, study.methods | {"fitted": fit}
    comparison = compare_methods(model, pieces[: study.texts], methods)
    table = comparison.table.join(comparison.versus(RECENT, tokens="far").add_prefix("far_"))
    named = {"unscaled": None, **named_methods(methods, study.passkey_length)}
    found = pd.DataFrame(
        {label: find_passkeys(model, tokenizer, study, method) for label, method in named.items()}
    )
    return table.loc[:, ~table.columns.str.startswith("ppl ")].join(found.T), seconds


def find_passkeys(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, study: Study, method: Method | None
) -> dict[str, float]:
    options: dict[str, Any] = {
        "depths": study.depths,
        "trials": study.trials,
        "control_length": CONTROL_LENGTH,
    }
    with entered(*([] if method is None else patches_for(model, method))):
        table = passkey(model, tokenizer, lengths=study.passkey_length, **options).table
    tested, control = table[~table["control"]], table[table["control"]]
    counts = {"keys": tested["trials"].sum(), "found": tested["correct"].sum()}
    return counts | {
        "nats_on_key": tested["loss"].mean(),
        "found_in_control": control["correct"].sum(),
    }


def _transformers_loss(model: nn.Module, ids: Tensor, _: object) -> None:
    model(ids, labels=ids, use_cache=False)


def _loss_by_position(model: nn.Module, ids: Tensor, _: object) -> None:
    loss_by_position(model, ids)


def _remapped_pass(kind: str, model: nn.Module, ids: Tensor, _: object) -> None:
    with remap_positions(model, kind, length=ids.shape[1]):
        forward_pass(model, ids, None)
