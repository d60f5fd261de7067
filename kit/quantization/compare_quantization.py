"""`compare_quantization`: what each scheme saves in size, and costs in speed and accuracy."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Unpack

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
from kit.model.lm_head import Head, chunks_of, divergence
from kit.model.parts import cache_keyword, find_outer, layer_stack
from kit.model.quantized import scheme_of
from kit.model.run_once import hidden_and_head
from kit.model.tokens import TokenIds, as_documents, opening_of, opening_tokens, whole_pieces
from kit.quantization.quantize import OPTIONS, SCHEMES, Options, bytes_held, quantize
from kit.tracing.trace import Trace, trace

INSPECTED_TOKENS = 256
DECODED_ROWS = 8
PROMPT_TOKENS = 8
TIMED_RUNS = 2


class Request(Options):
    """The keywords of one call of `quantize`."""

    scheme: str


Schemes = str | Iterable[str] | Mapping[str, str | Request]


@dataclass(frozen=True, repr=False)
class QuantizationComparison(Tabulated):
    """`table` has a row for the float model, and one for each scheme.

    `ppl`, `kl` (nats, from the float model) and `top1` (agreement with it) are of one pass over the
    text. The `decode_` columns are of a part of it, fed a token at a time as in generation.
    `layer_errors` is the relative error of each layer's output, and `head_shifts` the share of each
    head's attention that went to other keys.
    """

    table: pd.DataFrame
    layer_errors: pd.DataFrame
    head_shifts: pd.DataFrame

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Each scheme's speed against its divergence from the float model."""
        _, ax = figure_and_axes(ax, 8.0, 3.8)
        floats = self.table.iloc[0]
        ax.axhline(floats["tokens_per_second"], color=GREY, linestyle="--", label=_legend(floats))
        for index, (_, row) in enumerate(self.table.iloc[1:].iterrows()):
            kl = max(row["kl"], 1e-9)  # the axis is logarithmic
            speed = row["tokens_per_second"]
            ax.scatter(kl, speed, s=90, color=colour(index), label=_legend(row), zorder=2)
        ax.set(xscale="log", xlabel="KL divergence from the float model (nats)")
        ax.set(ylabel="tokens a second")
        top = 1.15 * self.table["tokens_per_second"].max()
        return finish(ax, ylim=(0, top), title="Speed and fidelity: the top left is best")

    def plot_layers(self, *, ax: Axes | None = None) -> Figure:
        """The error in each layer's output, with a line for each scheme."""
        _, ax = figure_and_axes(ax, 8.0, 3.6)
        draw_columns(ax, 100 * self.layer_errors, marker=".")
        ax.set(xlabel="layer", ylabel="relative error (%), mean of tokens", ylim=(0, None))
        return finish(ax, title="Error in each layer's output")

    def plot_heads(self, label: str, *, ax: Axes | None = None) -> Figure:
        """How much of each head's attention moved under the scheme `label`."""
        check_choice("label", label, list(self.head_shifts))
        percent = 100 * self.head_shifts[label].unstack("head")
        _, ax = figure_and_axes(ax, 6.0, 4.2)
        title = f"Attention that moved under {label}"
        unit = "weight on other keys (%), mean of queries"
        return layer_map(ax, percent, title, unit, cmap="magma", vmin=0)


def _legend(row: pd.Series) -> str:
    return f"{row.name}: {row['mb']:,.0f} MB"


class _Pass(NamedTuple):
    """A model's final hidden states [B, T, hidden], and the head that turns them into logits."""

    hidden: Tensor
    head: Head


@all_or_nothing
@torch.no_grad()
def compare_quantization(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    input_ids: TokenIds,
    schemes: Schemes = ("int8", "int4"),
    *,
    new_tokens: int = 32,
) -> QuantizationComparison:
    """Quantize a copy of `model` with each of `schemes`, and measure its size, speed and accuracy.

    The model itself is not changed. A copy shares the weights that it leaves as floats.

    Args:
        model: A model that is not quantized.
        tokenizer: Its tokenizer.
        input_ids: The tokens of one text or several. The first needs at least 10.
        schemes: A list of names, or a dict from labels to names or to the keywords of `quantize`.
        new_tokens: The length of the timed generation, and of each of the runs that are scored a
            token at a time.

    Returns:
        A result with `table`, `layer_errors` and `head_shifts`, and a plot of each.

    Example:
        >>> schemes = {"fine": "int8", "coarse": {"scheme": "int4", "group_size": 64}}
        >>> result = kit.compare_quantization(model, tokenizer, ids, schemes, new_tokens=4)
        >>> result.table[["mb", "ppl", "kl"]]
    """
    check_tokenizer(tokenizer)
    current = scheme_of(model)
    if current:
        raise KitError(
            f"This model is already quantized to {current}. "
            "Load the unquantized model to compare schemes."
        )
    float_label = dtype_name(find_outer(model).dtype)
    requests = _requests(schemes, float_label)
    texts = as_documents(model, input_ids)
    new_tokens = check_integer("new_tokens", new_tokens)
    if min(map(len, texts)) < 2 or len(texts[0]) <= PROMPT_TOKENS + 1:
        raise KitError(
            f"The first text needs more than {PROMPT_TOKENS + 1} tokens, "
            "and every other at least 2."
        )
    runs = _runs_to_decode(model, tokenizer, texts[0], new_tokens)
    inspected = texts[0][None, :INSPECTED_TOKENS]

    exact_texts = [_run(model, ids[None]) for ids in texts]
    exact_runs = _run(model, runs)
    exact_trace, exact_outputs = _inspect(model, inspected)

    def measure(candidate: nn.Module) -> dict[str, float]:
        scores = []
        for ids, exact in zip(texts, exact_texts, strict=True):
            own = exact if candidate is model else _run(candidate, ids[None])
            scores.append(_score_pass(own, exact, ids))
        return {
            "mb": bytes_held(candidate) / 1e6,
            "tokens_per_second": _speed(candidate, tokenizer, runs[0, :PROMPT_TOKENS], new_tokens),
            **_means(torch.cat(scores)),
            **_means(_score_steps(candidate, exact_runs, runs), prefix="decode_"),
        }

    rows = {}
    errors = {}
    shifts = {}
    for label in progress([float_label, *requests], unit="scheme"):
        if label == float_label:
            rows[label] = measure(model)
            continue
        candidate = quantized_copy(model, tokenizer=tokenizer, **requests[label])
        rows[label] = measure(candidate)
        traced, outputs = _inspect(candidate, inspected)
        errors[label] = _layer_errors(outputs, exact_outputs)
        shifts[label] = _head_shifts(traced, exact_trace)
    return QuantizationComparison(
        pd.DataFrame.from_dict(rows, "index").rename_axis("scheme"),
        pd.DataFrame(errors).rename_axis("layer"),
        pd.DataFrame(shifts).rename_axis(["layer", "head"]),
    )


def quantized_copy(
    model: nn.Module,
    scheme: str,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **options: Unpack[Options],
) -> nn.Module:
    """`quantize` replaces layers and writes to no weight, so the copy can share the model's."""
    shared = {id(weight): weight for weight in model.parameters()}
    twin = copy.deepcopy(model, shared)
    quantize(twin, scheme, tokenizer=tokenizer, **options)
    return twin


def _requests(schemes: Schemes, float_label: str) -> dict[str, Request]:
    """The checked keywords of `quantize`, by label."""
    if not isinstance(schemes, Mapping):
        schemes = {check_choice("scheme", name, SCHEMES): name for name in as_list(schemes)}
    requests = {}
    for label, given in schemes.items():
        request = Request(**given) if isinstance(given, Mapping) else Request(scheme=given)
        check_choice("scheme", request.get("scheme"), SCHEMES)
        unknown = set(request) - {"scheme", "skip", *OPTIONS}
        if unknown:
            raise KitError(f"A scheme has no option {unknown.pop()!r}.")
        requests[str(label)] = request
    if not requests or float_label in requests:
        raise KitError(
            f"schemes must name at least one scheme, and none may have the label {float_label!r}."
        )
    return requests


def _runs_to_decode(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, ids: Tensor, new_tokens: int
) -> Tensor:
    """Pieces of the text `ids`, as a batch. Each is a prompt and the tokens that follow it."""
    length = min(len(ids), PROMPT_TOKENS + new_tokens + 1)
    opening = opening_of(model, ids, tokenizer)
    pieces = whole_pieces(ids, length, len(opening))
    return torch.stack(pieces[:DECODED_ROWS])


def _run(model: nn.Module, ids: Tensor) -> _Pass:
    return _Pass(*hidden_and_head(model, {"input_ids": ids}))


def _score_pass(own: _Pass, exact: _Pass, ids: Tensor) -> Tensor:
    """The `_scores` of one pass over the text `ids`."""
    hidden = own.hidden[0, :-1]
    exact_hidden = exact.hidden[0, :-1]
    targets = ids[1:]
    scores = [
        _scores(own.head(hidden[chunk]), exact.head(exact_hidden[chunk]), targets[chunk])
        for chunk in chunks_of(hidden, own.head)
    ]
    return torch.cat(scores)


def _score_steps(model: nn.Module, exact: _Pass, runs: Tensor) -> Tensor:
    """The `_scores` of feeding `runs` a token at a time, after their prompts."""
    outer = find_outer(model)
    cache = {cache_keyword(outer): new_cache(outer.config)}
    scores = []
    with evaluating(model):
        model(input_ids=runs[:, :PROMPT_TOKENS], **cache)
        for at in range(PROMPT_TOKENS, runs.shape[1] - 1):
            logits = model(input_ids=runs[:, at, None], **cache).logits[:, 0].float()
            scores.append(_scores(logits, exact.head(exact.hidden[:, at]), runs[:, at + 1]))
    return torch.cat(scores)


def _scores(logits: Tensor, exact: Tensor, targets: Tensor) -> Tensor:
    """[tokens, 3]: loss, divergence and agreement."""
    loss = cross_entropy(logits, targets.to(logits.device), reduction="none")
    agrees = logits.argmax(dim=1) == exact.argmax(dim=1)
    return torch.stack([loss, divergence(logits, exact), agrees], dim=1)


def _means(scores: Tensor, prefix: str = "") -> dict[str, float]:
    loss, kl, agreement = scores.mean(dim=0)
    return {
        f"{prefix}ppl": float(loss.exp()),
        f"{prefix}kl": abs(float(kl)),  # rounding can take it just below zero
        f"{prefix}top1": float(agreement),
    }


def _speed(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, ids: Tensor, new_tokens: int
) -> float:
    prompt = tokenizer.decode(ids[len(opening_tokens(tokenizer)) :])  # `generate` adds those again
    runs = [
        generate(model, tokenizer, prompt, max_new_tokens=new_tokens, eos_token_id=None)
        for _ in range(TIMED_RUNS)
    ]
    return max(run.tokens_per_second for run in runs)


def _inspect(model: nn.Module, ids: Tensor) -> tuple[Trace, Tensor]:
    """A trace, and each layer's output [layers, T, hidden]."""
    outputs = []
    with post_hooks(layer_stack(model), lambda _, __, out: outputs.append(out[0].float().cpu())):
        traced = trace(model, ids)
    return traced, torch.stack(outputs)


def _layer_errors(outputs: Tensor, exact: Tensor) -> list[float]:
    """The relative error of each layer's output, as a mean over tokens."""
    by_token = (outputs - exact).norm(dim=-1) / exact.norm(dim=-1)
    return by_token.mean(dim=1).tolist()


def _head_shifts(traced: Trace, exact: Trace) -> dict[tuple[int, int], float]:
    """Each head's total variation distance, as a mean over queries."""
    shifts = {}
    for layer in exact.layers:
        for head in range(exact.num_heads):
            difference = traced.weights(layer, head) - exact.weights(layer, head)
            shifts[layer, head] = float(difference.abs().sum(dim=1).mean() / 2)
    return shifts
