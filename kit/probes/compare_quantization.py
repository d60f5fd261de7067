"""`compare_quantization`: what each scheme saves, and what it costs."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy

from kit.devices import dtype_name
from kit.display import Tabulated, progress
from kit.errors import KitError, as_list, check_choice, check_integer, check_tokenizer
from kit.generation.cache import new_cache
from kit.generation.generate import generate
from kit.model.changes import all_or_nothing
from kit.model.lm_head import chunks_of, divergence
from kit.model.parts import cache_keyword, evaluating, find_outer, layer_stack, outputs_of
from kit.model.tokens import as_documents, opening_of, opening_tokens, whole_pieces
from kit.probes.loss import hidden_and_head
from kit.probes.trace import Trace, trace
from kit.quantization.quantize import OPTIONS, SCHEMES, quantize
from kit.quantization.report import bytes_held, scheme_of
from kit.views import quantization as views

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
        return views.plot_tradeoff(self.table, ax=ax)

    def plot_layers(self, *, ax: Axes | None = None) -> Figure:
        return views.plot_layer_errors(self.layer_errors, ax=ax)

    def plot_heads(self, label: str, *, ax: Axes | None = None) -> Figure:
        shifts = self.head_shifts[check_choice("label", label, list(self.head_shifts))]
        return views.plot_head_shifts(shifts.unstack("head"), label, ax=ax)


@all_or_nothing
@torch.no_grad()
def compare_quantization(
    model: Any, tokenizer: Any, input_ids: Any, schemes: Any = ("int8", "int4"), *, new_tokens: int = 32
) -> QuantizationComparison:
    """Quantize a copy of `model` with each of `schemes`, and measure its size, speed and accuracy on `input_ids`.

    `schemes` is a list of names, or a dict from labels to names or to `quantize`'s keywords. `new_tokens` is the
    length of the timed generation, and of each of the runs that are scored a token at a time.
    """
    check_tokenizer(tokenizer)
    if current := scheme_of(model):
        raise KitError(f"This model is already quantized to {current}. Load the unquantized model to compare schemes.")
    floats = dtype_name(find_outer(model).dtype)
    named, documents = _named(schemes, floats), as_documents(model, input_ids)
    new_tokens = check_integer("new_tokens", new_tokens)
    if min(map(len, documents)) < 2 or len(documents[0]) <= PROMPT_TOKENS + 1:
        raise KitError(f"The first text needs more than {PROMPT_TOKENS + 1} tokens, and every other at least 2.")
    length = min(len(documents[0]), PROMPT_TOKENS + new_tokens + 1)
    pieces = whole_pieces(documents[0], length, len(opening_of(model, documents[0], tokenizer)))
    runs, start = torch.stack(pieces[:DECODED_ROWS]), documents[0][None, :INSPECTED_TOKENS]
    exact = [hidden_and_head(model, {"input_ids": ids[None]}) for ids in documents]
    exact_runs, (exact_trace, exact_outputs) = hidden_and_head(model, {"input_ids": runs}), _inspect(model, start)

    rows, errors, shifts = {}, {}, {}
    for label, options in progress(({floats: {}} | named).items(), unit="scheme"):
        candidate = quantized_copy(model, tokenizer=tokenizer, **options) if options else model
        whole = [_score_pass(candidate, ids, *own, same=not options) for ids, own in zip(documents, exact, strict=True)]
        rows[label] = {
            "mb": bytes_held(candidate) / 1e6,
            "tokens_per_second": _speed(candidate, tokenizer, runs[0, :PROMPT_TOKENS], new_tokens),
            **_means(torch.cat(whole), ""),
            **_means(_score_steps(candidate, runs, *exact_runs), "decode_"),
        }
        if options:
            traced, outputs = _inspect(candidate, start)
            errors[label] = ((outputs - exact_outputs).norm(dim=-1) / exact_outputs.norm(dim=-1)).mean(dim=1).tolist()
            shifts[label] = _shifts(traced, exact_trace)
    return QuantizationComparison(
        pd.DataFrame.from_dict(rows, "index").rename_axis("scheme"),
        pd.DataFrame(errors).rename_axis("layer"),
        pd.DataFrame(shifts).rename_axis(["layer", "head"]),
    )


def quantized_copy(model: Any, scheme: str, **options: Any) -> Any:
    """`quantize` replaces layers and writes to no weight, so the copy can share the model's."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    quantize(twin, scheme, **options)
    return twin


def _named(schemes: Any, taken: str) -> dict[str, dict[str, Any]]:
    if not isinstance(schemes, Mapping):
        schemes = {check_choice("scheme", name, SCHEMES): name for name in as_list(schemes)}
    named = {str(label): dict(one) if isinstance(one, Mapping) else {"scheme": one} for label, one in schemes.items()}
    if not named or taken in named:
        raise KitError(f"schemes must name at least one scheme, and none may have the label {taken!r}.")
    for options in named.values():
        check_choice("scheme", options.get("scheme"), SCHEMES)
        if unknown := options.keys() - {"scheme", "skip", *OPTIONS}:
            raise KitError(f"A scheme has no option {unknown.pop()!r}.")
    return named


def _score_pass(model: Any, ids: Tensor, exact: Tensor, exact_head: Any, *, same: bool) -> Tensor:
    hidden, head = (exact, exact_head) if same else hidden_and_head(model, {"input_ids": ids[None]})
    hidden, exact = hidden[0, :-1], exact[0, :-1]
    return torch.cat([_scores(head(hidden[c]), exact_head(exact[c]), ids[1:][c]) for c in chunks_of(hidden, head)])


def _score_steps(model: Any, runs: Tensor, exact: Tensor, exact_head: Any) -> Tensor:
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
    return torch.stack([loss, divergence(logits, exact), logits.argmax(1) == exact.argmax(1)], dim=1)


def _means(scores: Tensor, prefix: str) -> dict[str, float]:
    loss, kl, agreement = scores.mean(dim=0)
    return {f"{prefix}ppl": float(loss.exp()), f"{prefix}kl": abs(float(kl)), f"{prefix}top1": float(agreement)}


def _speed(model: Any, tokenizer: Any, ids: Tensor, new_tokens: int) -> float:
    prompt = tokenizer.decode(ids[len(opening_tokens(tokenizer)) :])  # `generate` adds those again
    runs = [generate(model, tokenizer, prompt, max_new_tokens=new_tokens, eos_token_id=None) for _ in range(2)]
    return max(run.tokens_per_second for run in runs)


def _inspect(model: Any, ids: Tensor) -> tuple[Trace, Tensor]:
    """A trace, and each layer's output [layers, T, hidden]."""
    with outputs_of(layer_stack(model)) as outputs:
        return trace(model, ids), torch.cat(outputs)


def _shifts(traced: Trace, exact: Trace) -> dict[tuple[int, int], float]:
    """Total variation distance, as a mean over queries."""
    heads = itertools.product(exact.layers, range(exact.num_heads))
    return {head: float((traced.weights(*head) - exact.weights(*head)).abs().sum(dim=1).mean() / 2) for head in heads}
