"""One layer's rotated queries and keys, from which any part of its attention can be computed again."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kit.kernels.reference import visible

# A band of scores this size stays in a CPU's cache through the several passes over it.
SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class RecordedLayer:
    q: Tensor  # [B, H, T, D]
    k: Tensor  # [B, Hkv, P + T, D], with any tuned prefix first
    spans: Tensor | None  # [B, 1, T, 2], or None for plain causal attention
    scale: float

    @property
    def prefix(self) -> int:
        return self.k.shape[2] - self.q.shape[2]

    def kv_head(self, head: int) -> int:
        return head // (self.q.shape[1] // self.k.shape[1])

    def bands(self, queries: Tensor) -> Iterator[tuple[int, Tensor]]:
        """`queries` in runs small enough to score at once, each with its offset."""
        step = max(64, SCORES_AT_ONCE.get(self.q.device.type, 2**22) // self.k.shape[2])
        for start in range(0, len(queries), step):
            yield start, queries[start : start + step]

    def scores(self, batch: int, head: int, queries: Tensor) -> Tensor:
        """Scaled scores in fp32 on the prefix and keys 0 to the last of `queries`, with -inf where a key is masked."""
        earliest, stop = int(queries.min()), int(queries.max()) + 1
        q, k = self.q[batch, head, queries].float(), self.k[batch, self.kv_head(head), : self.prefix + stop].float()
        scores = (q @ k.T).mul_(self.scale)
        # Only keys that some query may not see need a mask: for plain causal attention, one small square.
        spans = None if self.spans is None else self.spans[batch, 0, queries]
        start = earliest if spans is None or bool((spans[:, 0] == 0).all() and (spans[:, 1] > earliest).all()) else 0
        seen = visible(queries, torch.arange(start, stop, device=q.device), spans=spans)
        scores[:, self.prefix + start :].masked_fill_(~seen[0, 0], -torch.inf)
        return scores

    def weights(self, batch: int, head: int, queries: Tensor) -> Tensor:
        """The softmax of `scores` on the text's keys, with zeros for a query that sees no key."""
        weights = self.scores(batch, head, queries).softmax(dim=-1)[:, self.prefix :]
        if self.spans is not None:
            first, stop = self.spans[batch, 0, queries].unbind(dim=-1)
            weights[first >= stop] = 0
        return weights
