"""`KeptCall`: an attention call that outlives its pass, and goes on giving the weights that ran or refuses to."""

import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kit.attention.call import EDIT_CHANGED, AttentionCall, digest
from kit.errors import KitError


@dataclass(frozen=True)
class KeptCall(AttentionCall):
    """Reading an edited call runs the user's functions again, on fixed bands whose checksums were taken in the pass."""

    digests: Tensor = field(default_factory=Tensor)  # [B, bands, H]
    band_rows: int = 1

    @torch.no_grad()
    def scores(self, batch: int, heads: slice, queries: Tensor) -> Tensor:
        bands, width = (
            queries // self.band_rows,
            1 + self.prefix + int(queries.max()) + 1,
        )  # the first is the sink's
        shape = len(range(self.q.shape[1])[heads]), len(queries), width
        scores = self.q.new_full(
            shape, -torch.inf, dtype=torch.promote_types(self.q.dtype, torch.float32)
        )
        for index in bands.unique().tolist():
            band, chosen = self._fixed_band(batch, heads, index), bands == index
            if not digest(band).equal(self.digests[batch, index, heads]):
                raise KitError(EDIT_CHANGED)
            scores[:, chosen, : band.shape[2]] = band[:, queries[chosen] % self.band_rows, :width]
        return scores

    def _fixed_band(self, batch: int, heads: slice, index: int) -> Tensor:
        rows = torch.arange(self.q.shape[2], device=self.q.device)[index * self.band_rows :][
            : self.band_rows
        ]
        return super().scores(batch, heads, rows)


@torch.no_grad()
def kept(call: AttentionCall, *, with_values: bool = False) -> AttentionCall:
    """`call` with tensors of its own. Views would keep whole projections alive, and training changes the sinks."""

    def own(x: Tensor) -> Tensor:
        return x.detach().clone(memory_format=torch.contiguous_format)

    parts = tuple(replace(part, q=own(part.q), k=own(part.k)) for part in call.parts)
    v, sinks = (
        own(call.v if with_values else call.v[..., :0]),
        None if call.sinks is None else own(call.sinks),
    )
    call = replace(call, parts=parts, v=v, sinks=sinks, q_start=0, k_start=0)
    row_mods = tuple(row_mod.unchecked() for row_mod in call.row_mods)
    call = replace(call, row_mods=row_mods, output_mods=(), tile_counters=(), witnesses=())
    if not call.has_edited_weights:
        return call
    edited = KeptCall(**vars(call), band_rows=call.rows_to_read)
    places = itertools.product(
        range(len(call.q)), range(-(-call.q.shape[2] // edited.band_rows)), call.head_groups
    )
    digests = torch.cat(
        [digest(edited._fixed_band(batch, heads, index)) for batch, index, heads in places]
    )
    return replace(edited, digests=digests.view(len(call.q), -1, call.q.shape[1]))
