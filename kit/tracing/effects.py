"""`Effects`: a trace whose values are the effects of edges on an answer, computed a band of queries at a time.

This is attribution patching (Nanda, 2023; Syed et al., 2023) with the softmax recomputed (Kramár et al., 2024), for the
attention knockout of Geva et al. (2023). With A a weight, v a value, o a head's output and g the metric's gradient at
o, the gradient at a score is A g . (v - o). Hiding that one key lowers the metric by about that over 1 - A.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.display.progress import progress
from kit.tracing.trace import Trace

LEAST_REST = 1e-30  # below this, an edge counts as holding all of its row's weight
EDGE = ["layer", "head", "query", "key", "weight", "effect"]


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Trace):
    _gradients: Mapping[int, Tensor] = field(default_factory=dict)  # g for each layer, [H, T, Dv]

    def scan(self, count: int) -> tuple[pd.DataFrame, Tensor]:
        """The `count` edges with the largest effects, and the sum of the score gradients at each key."""
        best, by_key = torch.zeros(0, len(EDGE), dtype=torch.float64), torch.zeros(self._length)
        for layer, head in progress(self._every_head, desc="edges", unit="head"):
            call = self._layers[layer]
            # No gradient reaches most queries of the last layer, or any after the answer.
            reached = self._gradients[layer][head].any(dim=1).nonzero()[:, 0]
            for queries in reversed(reached.split(call.rows_to_read) if len(reached) else ()):
                scores, keys = (
                    call.scores(0, slice(head, head + 1), queries)[0],
                    int(queries[-1]) + 1,
                )
                weights, gradients, effects = (
                    x[:, -keys:] for x in self._terms(layer, head, queries, scores)
                )
                by_key[:keys] += gradients.sum(dim=0).cpu()
                sizes, least = (
                    effects.abs(),
                    best[-1, -1].abs().item() if len(best) == count else 0.0,
                )
                candidates = (sizes.amax(dim=1) > least).nonzero()[:, 0]
                top = sizes[candidates].flatten().topk(min(count, len(candidates) * keys))
                rows, cols = (
                    candidates[top.indices[top.values > 0] // keys],
                    top.indices[top.values > 0] % keys,
                )
                columns = (
                    rows * 0 + layer,
                    rows * 0 + head,
                    queries[rows],
                    cols,
                    weights[rows, cols],
                    effects[rows, cols],
                )
                best = torch.cat(
                    [best, torch.stack([column.cpu().double() for column in columns], dim=1)]
                )
                best = best[best[:, -1].abs().argsort(descending=True, stable=True)[:count]]
        return pd.DataFrame(best.numpy(), columns=EDGE).astype(dict.fromkeys(EDGE[:4], int)), by_key

    def _from_scores(self, layer: int, head: int, queries: Tensor, scores: Tensor) -> Tensor:
        return self._terms(layer, head, queries, scores)[2]

    def _terms(
        self, layer: int, head: int, queries: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the metric's gradient at the scores, and the effects, each in the shape of `scores`."""
        call, weights = self._layers[layer], scores.softmax(dim=-1)
        v = call.v[0, call.kv_head(head), : call.prefix + int(queries.max()) + 1].to(scores.dtype)
        gains = (
            self._gradients[layer][head, queries].to(v.dtype)
            @ pad(v, (0, 0, scores.shape[1] - len(v), 0)).T
        )
        # Near A = 1, both v - o and 1 - A would lose their digits. So each is summed over the other keys.
        peak, strongest = weights.max(dim=1, keepdim=True)
        gains -= gains.gather(1, strongest)
        others = weights.scatter_(1, strongest, 0).sum(dim=1, keepdim=True)
        mean = torch.einsum("qk,qk->q", weights, gains)[:, None]
        gradients = gains.sub_(mean).mul_(weights.scatter_(1, strongest, peak))
        rest = (1 - weights).scatter_(
            1, strongest, others.masked_fill(others < LEAST_REST, torch.inf)
        )
        return weights, gradients, torch.div(gradients, rest, out=rest)
