"""From a comparison's losses to its tables: perplexities, and their ratios with intervals."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kit.evaluation.measure import RECENT, Losses

INDEX = "method"
MOST_RANGES = 8  # of positions that get a column each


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
        ratios = paired_ratios(whole, RECENT, long)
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


def paired_ratios(losses: Mapping[str, Tensor], other: str, tokens: Tensor) -> pd.DataFrame:
    """Each perplexity as a `ratio` to that of `other`, with a 95% interval from `low` to `high`.

    Only the `tokens` count that are marked in that bool [documents, T - 1].
    """
    has_tokens = tokens.any(dim=1)
    rows = {}
    for label, own in losses.items():
        differences = (own - losses[other]).double().where(tokens, torch.nan)[has_tokens]
        margin = _margin_of_error(differences)
        logs = differences.nanmean() + torch.tensor([0, -margin, margin])
        rows[label] = logs.exp().tolist()
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["ratio", "low", "high"])
    return table.rename_axis(INDEX)


def _margin_of_error(differences: Tensor) -> float:
    """Half of a 95% interval for the mean of `differences` [documents, T], which skips NaN.

    Tokens of one document are not independent. So the sample is the documents, each weighted by
    its tokens, and one document gives NaN.
    """
    documents = len(differences)
    if documents < 2:
        return math.nan
    sums = differences.nansum(dim=1)
    if not sums.isfinite().all():
        return 0.0
    counts = (~differences.isnan()).sum(dim=1)
    residuals = sums - counts * sums.sum() / counts.sum()
    standard_error = residuals.std() * math.sqrt(documents) / counts.sum()
    return _student_t(documents - 1) * float(standard_error)


def _student_t(degrees: int) -> float:
    """The 97.5% quantile of Student's t.

    With t = sqrt(degrees) tan(a), the density of a is proportional to cos(a)^(degrees - 1).
    """
    edges = np.linspace(0, math.pi / 2, 10_001)
    middles = (edges[1:] + edges[:-1]) / 2
    mass = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(0.95 * mass[-1], mass, edges[1:])
    return math.sqrt(degrees) * math.tan(angle)
