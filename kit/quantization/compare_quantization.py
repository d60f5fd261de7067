"""What quantization does to a model: what each scheme saves and costs, and the outliers that set its grid."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedTokenizerBase

from kit.devices import dtype_name
from kit.display.figures import GREY, colour, draw_columns, figure_and_axes, finish, layer_map
from kit.display.progress import progress
from kit.display.summaries import Tabulated
from kit.errors import KitError, as_list, check_choice, check_integer, check_tokenizer
from kit.generation.cache import new_cache
from kit.generation.generate import generate
from kit.model.changes import all_or_nothing, evaluating, post_hooks
from kit.model.lm_head import chunks_of, divergence
from kit.model.parts import cache_keyword, find_outer, layer_stack
from kit.model.quantized import scheme_of
from kit.model.run_once import hidden_and_head
from kit.model.tokens import TokenIds, as_documents, opening_of, opening_tokens, whole_pieces
from kit.quantization.quantize import OPTIONS, SCHEMES, bytes_held, quantize
from kit.tracing.trace import Trace, trace

INSPECTED_TOKENS = 256
DECODED_ROWS = 8
PROMPT_TOKENS = 8


@dataclass(frozen=True, repr=False)
class QuantizationComparison(Tabulated):
    """`table` has a row for the float model, and one for each scheme.

    `ppl`, `kl` (nats, from the float model) and `top1` (agreement with it) are of one pass over the text. The
    `decode_` columns are of a part of it, fed a token at a time as in generation. `layer_errors` is the relative
    error of each layer's output, and `head_shifts` the share of each head's attention that went to other keys.
    """

    table: pd.DataFrame
    layer_errors: pd.DataFrame
    head_shifts: pd.DataFrame

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_tradeoff(self.table, ax=ax)

    def plot_layers(self, *, ax: Axes | None = None) -> Figure:
        return plot_layer_errors(self.layer_errors, ax=ax)

    def plot_heads(self, label: str, *, ax: Axes | None = None) -> Figure:
        shifts = self.head_shifts[check_choice("label", label, list(self.head_shifts))]
        return plot_head_shifts(shifts.unstack("head"), label, ax=ax)


@all_or_nothing
@torch.no_grad()
def compare_quantization(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    input_ids: TokenIds,
    schemes: object = ("int8", "int4"),
    *,
    new_tokens: int = 32,
) -> QuantizationComparison:
    """Quantize a copy of `model` with each of `schemes`, and measure its size, speed and accuracy on `input_ids`.

    `schemes` is a list of names, or a dict from labels to names or to `quantize`'s keywords. `new_tokens` is the
    length of the timed generation, and of each of the runs that are scored a token at a time.
    """
    check_tokenizer(tokenizer)
    if current := scheme_of(model):
        raise KitError(
            f"This model is already quantized to {current}. Load the unquantized model to compare schemes."
        )
    floats = dtype_name(find_outer(model).dtype)
    named, documents = _named(schemes, floats), as_documents(model, input_ids)
    new_tokens = check_integer("new_tokens", new_tokens)
    if min(map(len, documents)) < 2 or len(documents[0]) <= PROMPT_TOKENS + 1:
        raise KitError(
            f"The first text needs more than {PROMPT_TOKENS + 1} tokens, and every other at least 2."
        )
    length = min(len(documents[0]), PROMPT_TOKENS + new_tokens + 1)
    pieces = whole_pieces(documents[0], length, len(opening_of(model, documents[0], tokenizer)))
    runs, start = torch.stack(pieces[:DECODED_ROWS]), documents[0][None, :INSPECTED_TOKENS]
    exact = [hidden_and_head(model, {"input_ids": ids[None]}) for ids in documents]
    exact_runs, (exact_trace, exact_outputs) = (
        hidden_and_head(model, {"input_ids": runs}),
        _inspect(model, start),
    )

    rows, errors, shifts = {}, {}, {}
    for label, options in progress(({floats: {}} | named).items(), unit="scheme"):
        candidate = quantized_copy(model, tokenizer=tokenizer, **options) if options else model
        whole = [
            _score_pass(candidate, ids, *own, same=not options)
            for ids, own in zip(documents, exact, strict=True)
        ]
        rows[label] = {
            "mb": bytes_held(candidate) / 1e6,
            "tokens_per_second": _speed(candidate, tokenizer, runs[0, :PROMPT_TOKENS], new_tokens),
            **_means(torch.cat(whole), ""),
            **_means(_score_steps(candidate, runs, *exact_runs), "decode_"),
        }
        if options:
            traced, outputs = _inspect(candidate, start)
            errors[label] = (
                ((outputs - exact_outputs).norm(dim=-1) / exact_outputs.norm(dim=-1))
                .mean(dim=1)
                .tolist()
            )
            shifts[label] = _shifts(traced, exact_trace)
    return QuantizationComparison(
        pd.DataFrame.from_dict(rows, "index").rename_axis("scheme"),
        pd.DataFrame(errors).rename_axis("layer"),
        pd.DataFrame(shifts).rename_axis(["layer", "head"]),
    )


def quantized_copy(model: nn.Module, scheme: str, **options: Any) -> nn.Module:
    """`quantize` replaces layers and writes to no weight, so the copy can share the model's."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    quantize(twin, scheme, **options)
    return twin


def _named(schemes: object, taken: str) -> dict[str, dict[str, Any]]:
    if not isinstance(schemes, Mapping):
        schemes = {check_choice("scheme", name, SCHEMES): name for name in as_list(schemes)}
    named = {
        str(label): dict(one) if isinstance(one, Mapping) else {"scheme": one}
        for label, one in schemes.items()
    }
    if not named or taken in named:
        raise KitError(
            f"schemes must name at least one scheme, and none may have the label {taken!r}."
        )
    for options in named.values():
        check_choice("scheme", options.get("scheme"), SCHEMES)
        if unknown := options.keys() - {"scheme", "skip", *OPTIONS}:
            raise KitError(f"A scheme has no option {unknown.pop()!r}.")
    return named


def _score_pass(
    model: nn.Module, ids: Tensor, exact: Tensor, exact_head: Any, *, same: bool
) -> Tensor:
    hidden, head = (exact, exact_head) if same else hidden_and_head(model, {"input_ids": ids[None]})
    hidden, exact = hidden[0, :-1], exact[0, :-1]
    return torch.cat(
        [
            _scores(head(hidden[c]), exact_head(exact[c]), ids[1:][c])
            for c in chunks_of(hidden, head)
        ]
    )


def _score_steps(model: nn.Module, runs: Tensor, exact: Tensor, exact_head: Any) -> Tensor:
    outer, scores = find_outer(model), []
    cache = {cache_keyword(outer): new_cache(outer.config)}
    with evaluating(model):
        model(input_ids=runs[:, :PROMPT_TOKENS], **cache)
        for at in range(PROMPT_TOKENS, runs.shape[1] - 1):
            logits = model(input_ids=runs[:, at, None], **cache).logits[:, 0].float()
            scores.append(_scores(logits, exact_head(exact[:, at]), runs[:, at + 1]))
    return torch.cat(scores)


def _scores(logits: Tensor, exact: Tensor, targets: Tensor) -> Tensor:
    """[tokens, 3]: loss, divergence and agreement."""
    loss = cross_entropy(logits, targets.to(logits.device), reduction="none")
    return torch.stack(
        [loss, divergence(logits, exact), logits.argmax(1) == exact.argmax(1)], dim=1
    )


def _means(scores: Tensor, prefix: str) -> dict[str, float]:
    loss, kl, agreement = scores.mean(dim=0)
    return {
        f"{prefix}ppl": float(loss.exp()),
        f"{prefix}kl": abs(float(kl)),
        f"{prefix}top1": float(agreement),
    }


def _speed(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, ids: Tensor, new_tokens: int
) -> float:
    prompt = tokenizer.decode(ids[len(opening_tokens(tokenizer)) :])  # `generate` adds those again
    runs = [
        generate(model, tokenizer, prompt, max_new_tokens=new_tokens, eos_token_id=None)
        for _ in range(2)
    ]
    return max(run.tokens_per_second for run in runs)


def _inspect(model: nn.Module, ids: Tensor) -> tuple[Trace, Tensor]:
    """A trace, and each layer's output [layers, T, hidden]."""
    outputs = []
    with post_hooks(layer_stack(model), lambda _, __, out: outputs.append(out[0].float().cpu())):
        return trace(model, ids), torch.stack(outputs)


def _shifts(traced: Trace, exact: Trace) -> dict[tuple[int, int], float]:
    """Total variation distance, as a mean over queries."""
    heads = itertools.product(exact.layers, range(exact.num_heads))
    return {
        head: float((traced.weights(*head) - exact.weights(*head)).abs().sum(dim=1).mean() / 2)
        for head in heads
    }


def plot_tradeoff(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Speed against divergence. The first row is the float model."""
    _, ax = figure_and_axes(ax, 8.0, 3.8)
    name = f"{table.index[0]}: {table['mb'].iloc[0]:,.0f} MB"
    ax.axhline(table["tokens_per_second"].iloc[0], color=GREY, linestyle="--", label=name)
    for index, (label, row) in enumerate(table.iloc[1:].iterrows()):
        name = f"{label}: {row['mb']:,.0f} MB"
        ax.scatter(
            max(row["kl"], 1e-9),
            row["tokens_per_second"],
            s=90,
            color=colour(index),
            label=name,
            zorder=2,
        )
    ax.set(
        xscale="log", xlabel="KL divergence from the float model (nats)", ylabel="tokens a second"
    )
    return finish(
        ax,
        ylim=(0, 1.15 * table["tokens_per_second"].max()),
        title="Speed and fidelity: the top left is best",
    )


def plot_layer_errors(errors: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`errors` has a row for each layer and a column for each scheme."""
    _, ax = figure_and_axes(ax, 8.0, 3.6)
    draw_columns(ax, 100 * errors, marker=".")
    ax.set(xlabel="layer", ylabel="relative error (%), mean of tokens", ylim=(0, None))
    return finish(ax, title="Error in each layer's output")


def plot_head_shifts(shifts: pd.DataFrame, label: str, *, ax: Axes | None = None) -> Figure:
    """`shifts` has a row for each layer and a column for each head."""
    title, (_, ax) = f"Attention that moved under {label}", figure_and_axes(ax, 6.0, 4.2)
    return layer_map(
        ax, 100 * shifts, title, "weight on other keys (%), mean of queries", cmap="magma", vmin=0
    )
