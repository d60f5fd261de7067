"""`Effects`: a trace whose values are the effects of edges on an answer.

This is attribution patching (Nanda, 2023; Syed et al., 2023) with the softmax recomputed (Kramár et
al., 2024), for the attention knockout of Geva et al. (2023). With A a weight, v a value, o a head's
output and g the metric's gradient at o, the gradient at a score is A g . (v - o). Hiding that one
key lowers the metric by about that over 1 - A.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.display.progress import progress
from kit.tracing.fused_call import LEAST_REST, FusedCall
from kit.tracing.result import Trace

BOUND_MARGIN = 1.01  # the kernel and the bands round differently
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
        """Keep the `count` strongest edges, a band of queries at a time.

        In a fused layer, the kernel gives the sums by key and a bound on each query's effects.
        Only the queries that may have one of the strongest edges are then read.
        """
        by_key = torch.zeros(self._length)
        bounds = {}
        for layer, call in progress(self._layers.items(), desc="edges", unit="layer"):
            d_out = self._gradients[layer][None]
            # No gradient reaches most of the last layer, or anything after the answer.
            reached = d_out.any(dim=3)
            if isinstance(call, FusedCall):
                of_queries, of_keys = call.edge_sums(reached, d_out)
                by_key += of_keys.sum(dim=(0, 1)).cpu()
            else:
                of_queries = torch.where(reached, torch.inf, 0)
            for head, of_head in enumerate(of_queries[0].cpu()):
                bounds[layer, head] = of_head * BOUND_MARGIN

        best = _Strongest(count)
        heads = sorted(bounds, key=lambda head: -bounds[head].max().item())
        for layer, head in progress(heads, desc="edges", unit="head"):
            call = self._layers[layer]
            for band in best.candidates(bounds[layer, head], call.rows_to_read):
                queries = band.to(call.q.device)
                scores = call.scores(0, slice(head, head + 1), queries)[0]
                keys = int(band[-1]) + 1
                terms = self._terms(layer, head, queries, scores)
                weights, gradients, effects = (term[:, -keys:] for term in terms)
                if not isinstance(call, FusedCall):
                    by_key[:keys] += gradients.sum(dim=0).cpu()
                best.add(layer, head, queries, weights, effects)
        edges = pd.DataFrame(best.edges.numpy(), columns=EDGE_COLUMNS)
        return Scan(edges.astype(dict.fromkeys(EDGE, int)), by_key)

    def _received_by_head(self, layer: int, batch: int, chosen: Tensor) -> Iterator[Tensor]:
        """The kernel would sum weights, and these are sums of effects."""
        return self._received_in_bands(layer, batch, chosen)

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


class _Strongest:
    """The `count` strongest `edges` so far, as rows of `EDGE_COLUMNS`, the strongest first."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.edges = torch.zeros(0, len(EDGE_COLUMNS), dtype=torch.float64)

    @property
    def least(self) -> float:
        """The size that an effect must exceed to be kept."""
        return self.edges[-1, -1].abs().item() if len(self.edges) == self.count else 0.0

    def candidates(self, bounds: Tensor, rows: int) -> Iterator[Tensor]:
        """Ascending bands of those queries whose `bounds` [T] exceed `least` when their turn comes.

        The highest bounds go first, and among equals the late queries, which tend to have the
        largest effects.
        """
        for band in bounds.argsort(stable=True).flip(0).split(rows):
            hopeful = band[bounds[band] > self.least]
            if len(hopeful) == 0:
                return
            yield hopeful.sort().values

    def add(self, layer: int, head: int, queries: Tensor, weights: Tensor, effects: Tensor) -> None:
        """`weights` and `effects` are [queries, keys]."""
        width = effects.shape[1]
        largest = torch.maximum(effects.amax(dim=1), -effects.amin(dim=1))
        rows = (largest > self.least).nonzero()[:, 0]
        top = effects[rows].abs_().flatten().topk(min(self.count, len(rows) * width))
        places = top.indices[top.values > 0]
        rows, keys = rows[places // width], places % width

        layers, heads = torch.full_like(rows, layer), torch.full_like(rows, head)
        columns = layers, heads, queries[rows], keys, weights[rows, keys], effects[rows, keys]
        found = torch.stack([column.cpu().double() for column in columns], dim=1)
        edges = torch.cat([self.edges, found])
        order = edges[:, -1].abs().argsort(descending=True, stable=True)
        self.edges = edges[order[: self.count]]
