"""95% intervals: for a mean, for an accuracy, and for the difference of two accuracies."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

NORMAL = 1.959964  # the 97.5% quantile


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def mean_interval(values: pd.Series, weights: pd.Series | None = None) -> Interval:
    """Student's t. One value has no interval, and an infinite mean needs none."""
    count = len(values)
    shares = np.ones(count) / max(count, 1) if weights is None else weights / weights.sum()
    with np.errstate(invalid="ignore"):
        mean = float((values * shares).sum(min_count=1))
    if count < 2:
        return Interval(mean, math.nan, math.nan)
    if not math.isfinite(mean):
        return Interval(mean, mean, mean)
    standard_error = ((values - mean) * shares).std() * math.sqrt(count)
    margin = _student_t(count - 1) * standard_error
    return Interval(mean, mean - margin, mean + margin)


def accuracy_interval(scores: pd.Series, worst: float, best: float) -> Interval:
    """Wilson's interval. For scores between `worst` and `best` it is wider than it need be."""
    mean = float(scores.mean())
    span = best - worst
    share = min(max((mean - worst) / span, 0), 1)
    prior = NORMAL**2 / len(scores)
    centre = (share + prior / 2) / (1 + prior)
    margin = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    low = worst + span * max(centre - margin, 0)
    high = worst + span * min(centre + margin, 1)
    return Interval(mean, min(low, mean), max(high, mean))


def difference_interval(differences: pd.Series, span: float) -> Interval:
    """For paired differences in a score that ranges over `span`.

    The sample gains one question that each method wins outright, after Bonett and Price (2012).
    So the interval keeps its width where the methods agree on every question.
    """
    mean = float(differences.mean())
    padded = np.append(differences, [span, -span])
    standard_error = padded.std(ddof=1) / math.sqrt(len(padded))
    margin = _student_t(max(len(differences) - 1, 1)) * standard_error
    return Interval(mean, max(padded.mean() - margin, -span), min(padded.mean() + margin, span))


def _student_t(degrees: int) -> float:
    """The 97.5% quantile of Student's t.

    With t = sqrt(degrees) tan(a), the density of a is proportional to cos(a)^(degrees - 1).
    """
    edges = np.linspace(0, math.pi / 2, 10_001)
    middles = (edges[1:] + edges[:-1]) / 2
    mass = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(0.95 * mass[-1], mass, edges[1:])
    return math.sqrt(degrees) * math.tan(angle)
