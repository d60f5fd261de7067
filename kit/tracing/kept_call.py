"""An attention call that outlives its pass. It gives the weights that ran, or refuses to."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.errors import KitError
from kit.kernels.unchanged import EDIT_CHANGED, digest
from kit.tracing.fused_call import FusedCall, can_fuse


@dataclass(frozen=True)
class KeptCall(AttentionCall):
    """An edited call. Reading it runs the user's functions again, which may have changed.

    So it is read in fixed bands of rows, whose checksums were taken during the pass.
    """

    digests: Tensor = field(default_factory=Tensor)  # [B, bands, H]
    band_rows: int = 1

    @torch.no_grad()
    def scores(self, batch: int, heads: slice, queries: Tensor) -> Tensor:
        head_count = len(range(self.q.shape[1])[heads])
        # The first column is for a learned sink in the softmax.
        width = 1 + self.prefix + int(queries.max()) + 1
        dtype = torch.promote_types(self.q.dtype, torch.float32)
        scores = self.q.new_full((head_count, len(queries), width), -torch.inf, dtype=dtype)
        band_of_query = queries // self.band_rows
        for index in band_of_query.unique().tolist():
            band = self._fixed_band(batch, heads, index)
            if not digest(band).equal(self.digests[batch, index, heads]):
                raise KitError(EDIT_CHANGED)
            chosen = band_of_query == index
            rows = queries[chosen] % self.band_rows
            scores[:, chosen, : band.shape[2]] = band[:, rows, :width]
        return scores

    def with_digests(self) -> "KeptCall":
        batch_size, head_count, length, _ = self.q.shape
        digests = []
        for batch in range(batch_size):
            for index in range(math.ceil(length / self.band_rows)):
                for heads in self.head_groups:
                    digests.append(digest(self._fixed_band(batch, heads, index)))
        return replace(self, digests=torch.cat(digests).view(batch_size, -1, head_count))

    def _fixed_band(self, batch: int, heads: slice, index: int) -> Tensor:
        start = index * self.band_rows
        stop = min(start + self.band_rows, self.q.shape[2])
        return super().scores(batch, heads, torch.arange(start, stop, device=self.q.device))


@torch.no_grad()
def kept(
    call: AttentionCall, *, lse: Tensor | None = None, with_values: bool = False
) -> AttentionCall:
    """`call` with tensors of its own. `lse` is its log-sum-exp, if it ran on the Triton kernels.

    Views would keep whole projections alive, and training changes the learned sinks in place.
    """
    call = replace(
        call,
        parts=tuple(replace(part, q=_copy(part.q), k=_copy(part.k)) for part in call.parts),
        v=_copy(call.v if with_values else call.v[..., :0]),
        sinks=None if call.sinks is None else _copy(call.sinks),
        q_start=0,
        k_start=0,
        row_mods=tuple(row_mod.unchecked() for row_mod in call.row_mods),
        output_mods=(),
        tile_counters=(),
        witnesses=(),
    )
    if lse is not None and can_fuse(call, lse):
        return FusedCall.of(call, _copy(lse))
    if not call.has_edited_weights:
        return call
    return KeptCall(**vars(call), band_rows=call.rows_to_read).with_digests()


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)
