"""`Effects`: a trace whose values are the effects of edges on an answer.

This is attribution patching (Nanda, 2023; Syed et al., 2023) with the softmax recomputed (Kramár et
al., 2024), for the attention knockout of Geva et al. (2023). With A a weight, v a value, o a head's
output and g the metric's gradient at o, the gradient at a score is A g . (v - o). Hiding that one
key lowers the metric by about that over 1 - A.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.display.progress import progress
from kit.tracing.result import Trace

LEAST_REST = 1e-30  # below this, an edge counts as holding all of its row's weight
EDGE = ["layer", "head", "query", "key"]
EDGE_COLUMNS = [*EDGE, "weight", "effect"]


class Terms(NamedTuple):
    """Each is [queries, columns], in the shape of a band of scores."""

    weights: Tensor
    gradients: Tensor  # of the metric, at the scores
    effects: Tensor


class Scan(NamedTuple):
    edges: pd.DataFrame  # those with the largest effects, the largest first
    by_key: Tensor  # the sum of the gradients at each key's scores


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Trace):
    _gradients: Mapping[int, Tensor] = field(default_factory=dict)  # g for each layer, [H, T, Dv]

    def scan(self, count: int) -> Scan:
        """Go through every edge, a band of queries at a time, and keep the `count` strongest."""
        best = torch.zeros(0, len(EDGE_COLUMNS), dtype=torch.float64)
        by_key = torch.zeros(self._length)
        for layer, head in progress(self._every_head, desc="edges", unit="head"):
            # Late queries tend to have the largest effects, which rule out most earlier rows.
            for queries in reversed(self._reached_queries(layer, head)):
                scores = self._layers[layer].scores(0, slice(head, head + 1), queries)[0]
                keys = int(queries[-1]) + 1
                terms = self._terms(layer, head, queries, scores)
                weights, gradients, effects = (term[:, -keys:] for term in terms)
                by_key[:keys] += gradients.sum(dim=0).cpu()

                least = best[-1, -1].abs().item() if len(best) == count else 0.0
                rows, cols = _largest(effects.abs(), count, least)
                layers, heads = torch.full_like(rows, layer), torch.full_like(rows, head)
                found = layers, heads, queries[rows], cols, weights[rows, cols], effects[rows, cols]
                best = _merged(best, found, count)
        edges = pd.DataFrame(best.numpy(), columns=EDGE_COLUMNS)
        return Scan(edges.astype(dict.fromkeys(EDGE, int)), by_key)

    def _reached_queries(self, layer: int, head: int) -> tuple[Tensor, ...]:
        """In bands. No gradient reaches most of the last layer, or anything after the answer."""
        reached = self._gradients[layer][head].any(dim=1).nonzero()[:, 0]
        return reached.split(self._layers[layer].rows_to_read) if len(reached) else ()

    def _from_scores(self, layer: int, head: int, queries: Tensor, scores: Tensor) -> Tensor:
        return self._terms(layer, head, queries, scores).effects

    def _terms(self, layer: int, head: int, queries: Tensor, scores: Tensor) -> Terms:
        call = self._layers[layer]
        weights = scores.softmax(dim=-1)
        keys = call.prefix + int(queries.max()) + 1
        v = call.v[0, call.kv_head(head), :keys].to(scores.dtype)
        v = pad(v, (0, 0, scores.shape[1] - keys, 0))  # a learned sink has no value
        gains = self._gradients[layer][head, queries].to(v.dtype) @ v.T

        # Near A = 1, both v - o and 1 - A would lose their digits. So each is summed over the keys
        # other than the strongest.
        peak, strongest = weights.max(dim=1, keepdim=True)
        gains -= gains.gather(1, strongest)
        weights.scatter_(1, strongest, 0)
        on_others = weights.sum(dim=1, keepdim=True)
        mean_gain = torch.einsum("qk,qk->q", weights, gains)[:, None]
        weights.scatter_(1, strongest, peak)

        gradients = gains.sub_(mean_gain).mul_(weights)
        on_others.masked_fill_(on_others < LEAST_REST, torch.inf)
        rest = (1 - weights).scatter_(1, strongest, on_others)
        return Terms(weights, gradients, torch.div(gradients, rest, out=rest))


def _largest(sizes: Tensor, count: int, least: float) -> tuple[Tensor, Tensor]:
    """The rows and columns of up to `count` nonzero `sizes`, from the rows that exceed `least`."""
    width = sizes.shape[1]
    rows = (sizes.amax(dim=1) > least).nonzero()[:, 0]
    top = sizes[rows].flatten().topk(min(count, len(rows) * width))
    places = top.indices[top.values > 0]
    return rows[places // width], places % width


def _merged(best: Tensor, columns: tuple[Tensor, ...], count: int) -> Tensor:
    """The `count` strongest edges among the rows of `best`, and those given as `columns`."""
    found = torch.stack([column.cpu().double() for column in columns], dim=1)
    edges = torch.cat([best, found])
    order = edges[:, -1].abs().argsort(descending=True, stable=True)
    return edges[order[:count]]
