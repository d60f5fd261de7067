"""From a comparison's losses to its tables: perplexities, and their ratios with intervals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kit.evaluation.intervals import mean_interval
from kit.evaluation.measure import RECENT, Losses

INDEX = "method"
MOST_RANGES = 8  # of positions that get a column each


@dataclass(frozen=True)
class ByDocument:
    """Each document's count of some kind of token, and a column of perplexities for each method."""

    tokens: pd.Series
    perplexities: pd.DataFrame


def summary(
    measured: Mapping[str, Losses], recent: int, far: Tensor, counted: Tensor
) -> pd.DataFrame:
    """A comparison's table, on the documents that are `counted`. The unchanged model is first."""
    whole = {label: losses.whole[counted] for label, losses in measured.items()}
    short = {label: losses.short[counted] for label, losses in measured.items()}
    far = far[counted]
    long = long_tokens(next(iter(whole.values())), recent)

    table = pd.DataFrame({"short_ppl": _perplexities(short, np.s_[:, : recent - 1])})
    table["short_cost"] = table["short_ppl"] / table["short_ppl"].iloc[0]
    table["long_ppl"] = _perplexities(whole, np.s_[:, recent - 1 :])
    table["vs_recent"] = table["long_ppl"] / table["long_ppl"].get(RECENT, math.nan)
    if RECENT in measured and long.any(dim=1).sum() > 1:
        ratios = paired_ratios(by_document(whole, long), RECENT)
        table["vs_recent_low"] = ratios["low"]
        table["vs_recent_high"] = ratios["high"]
    table["far_ppl"] = _perplexities(whole, far)
    table["far_tokens"] = int(far.sum())

    longest = far.shape[1] + 1
    width = recent * math.ceil(longest / recent / MOST_RANGES)
    for start in range(0, longest, width):
        stop = min(start + width, longest)
        # Entry t is the loss of token t + 1, and token 0 has none.
        table[f"ppl {start}-{stop}"] = _perplexities(whole, np.s_[:, max(start - 1, 0) : stop - 1])
    return table.rename_axis(INDEX)


def long_tokens(losses: Tensor, recent: int) -> Tensor:
    """Bool, aligned with `losses` [documents, T - 1]: each token after the first `recent`."""
    positions = torch.arange(1, losses.shape[1] + 1)
    return ~losses.isnan() & (positions >= recent)


def _perplexities(losses: Mapping[str, Tensor], tokens: Tensor | tuple[slice, slice]) -> pd.Series:
    return pd.Series({label: one[tokens].nanmean().exp().item() for label, one in losses.items()})


def by_document(losses: Mapping[str, Tensor], tokens: Tensor) -> ByDocument:
    """Only the `tokens` count that are marked in that bool [documents, T - 1]."""
    perplexities = {
        label: own.double().where(tokens, torch.nan).nanmean(dim=1).exp().numpy()
        for label, own in losses.items()
    }
    return ByDocument(pd.Series(tokens.sum(dim=1).numpy()), pd.DataFrame(perplexities))


def paired_ratios(documents: ByDocument, other: str) -> pd.DataFrame:
    """Each perplexity as a `ratio` to that of `other`, with a 95% interval from `low` to `high`.

    Tokens of one document are not independent. So the sample is the documents, each weighted by
    its tokens.
    """
    has_tokens = documents.tokens > 0
    losses = documents.perplexities[has_tokens].apply(np.log)
    rows = {}
    for label, own in losses.items():
        differences = (own - losses[other]).fillna(0)  # two infinite losses are a tie
        rows[label] = np.exp(mean_interval(differences, documents.tokens[has_tokens]))
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["ratio", "low", "high"])
    return table.rename_axis(INDEX)
