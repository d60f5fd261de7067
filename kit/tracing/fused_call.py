"""A kept call that ran on Triton, and whose statistics therefore come from one Triton kernel.

The kernel sums over one part at a time. Here the parts and any learned sink are put together, and
each row is divided by its total.
"""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.attention.call import AttentionCall
from kit.attention.kernel_parts import KernelPart, kernel_parts
from kit.errors import KitError
from kit.kernels.dispatch import MAX_HEAD_DIM
from kit.kernels.launch import HAS_TRITON
from kit.kernels.unchanged import EDIT_CHANGED

if HAS_TRITON:
    from kit.kernels import statistics

# Above this, the rounding of an lse is so coarse that exp(score - lse) could leave fp32's range.
LARGEST_LSE = 2**24
LEAST_NORM = 1e-30  # for an ablated head, whose norms are all zero
LEAST_REST = 1e-30  # below this, an edge counts as holding all of its row's weight


def can_fuse(call: AttentionCall, lse: Tensor) -> bool:
    largest = lse.masked_fill(lse.isneginf(), 0).abs().max()
    return call.v.shape[3] <= MAX_HEAD_DIM and bool(largest < LARGEST_LSE)


@dataclass(frozen=True)
class FusedCall(AttentionCall):
    """The statistics take `chosen`, bool [B, H or 1, Tq], and leave the other queries out.

    A user's functions may have changed since the pass. So each use translates them again, and
    refuses to go on unless they come out as they did then.
    """

    lse: Tensor = field(default_factory=Tensor)  # [B, H, Tq], saved by the pass
    translations: tuple[Hashable, ...] = ()  # of the edits in each part

    @classmethod
    def of(cls, call: AttentionCall, lse: Tensor) -> "FusedCall":
        translations = _translations(kernel_parts(call)) if call.has_edited_weights else ()
        return cls(**vars(call), lse=lse, translations=translations)

    @torch.no_grad()
    def unchanged_parts(self) -> list[KernelPart]:
        parts = kernel_parts(self)
        if self.has_edited_weights and _translations(parts) != self.translations:
            raise KitError(EDIT_CHANGED)
        return parts

    @torch.no_grad()
    def scores(self, batch: int, heads: slice, queries: Tensor) -> Tensor:
        self.unchanged_parts()
        return super().scores(batch, heads, queries)

    def head_scores(
        self, chosen: Tensor, ids: Tensor, starts: Tensor, norms: Tensor | None
    ) -> Tensor:
        """[B, H, 6, Tq]: each query's entropy, its distance, and its four weights on special keys.

        `starts` [B, Tq] has the column of `ids` at which each token's text starts.
        """
        tokens = pad(ids, (self.prefix, 0), value=-1)
        starts = pad(starts, (self.prefix, 0)) + self.prefix
        on_sink = self._on_sink
        if norms is not None:  # a tuned prefix and a learned sink then have no share
            norms = norms.clamp(min=LEAST_NORM)
            norms = pad(norms / norms.amax(dim=2, keepdim=True), (self.prefix, 0))
            on_sink = torch.zeros_like(on_sink)
        parts = self._weights(chosen)
        by_part = [statistics.sum_for_heads(weights, tokens, starts, norms) for weights in parts]
        on_keys, log_sum, *others = torch.stack(by_part).sum(dim=0)
        total = _one_if_zero(on_keys + on_sink)
        entropy = total.log() - (log_sum + on_sink.xlogy(on_sink)) / total
        return torch.stack([entropy.clamp(min=0), *(other / total for other in others)], dim=2)

    def received(self, chosen: Tensor) -> Tensor:
        """[B, H, Tq]: the weight on each of the text's keys."""
        parts = self._weights(chosen)
        factors, _ = self._factors_and_means(parts, None)
        by_part = [statistics.sum_columns(weights, factors) for weights in parts]
        return torch.stack(by_part).sum(dim=0)[..., self.prefix :]

    def edge_sums(self, chosen: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
        """A bound on each query's effects, and the sum of the gradients at each key's scores.

        Both are [B, H, Tq]. `d_out` is the metric's gradient at the output.
        """
        parts = self._weights(chosen)
        gains = statistics.Gains(self.v, d_out)
        factors, means = self._factors_and_means(parts, gains)
        by_part = [statistics.sum_for_edges(weights, factors, gains, means) for weights in parts]
        by_row, by_key = (torch.stack(sums) for sums in zip(*by_part, strict=True))
        bounds, minor_weight, minor_gradient = by_row.unbind(dim=1)

        # Near A = 1, both E and 1 - A would lose their digits. But a row's gradients add up to 0
        # and its weights to 1, so the other edges give both.
        on_sink = self._on_sink * factors * chosen
        rest = minor_weight.sum(dim=0) + on_sink
        gradient = minor_gradient.sum(dim=0) - on_sink * means
        of_major = gradient.abs() / rest.masked_fill(rest < LEAST_REST, torch.inf)
        return torch.maximum(bounds.amax(dim=0), of_major), by_key.sum(dim=0)[..., self.prefix :]

    def _factors_and_means(
        self, parts: list["statistics.Weights"], gains: "statistics.Gains | None"
    ) -> tuple[Tensor, Tensor]:
        """The factor that makes each row's weights add up to 1, and the row's mean gain."""
        by_part = [statistics.sum_rows(weights, gains) for weights in parts]
        on_keys, gain = torch.stack(by_part).sum(dim=0)
        factors = 1 / _one_if_zero(on_keys + self._on_sink)
        return factors, gain * factors

    @property
    def _on_sink(self) -> Tensor:
        """[B, H, Tq]: the weight of the learned sink."""
        if self.sinks is None:
            return torch.zeros_like(self.lse)
        return (self.sinks.float()[:, None] - self.lse).exp()

    def _weights(self, chosen: Tensor) -> list["statistics.Weights"]:
        """The weights of the `chosen` queries in each part."""
        parts = []
        for q, k, options, bias in self.unchanged_parts():
            lse = self.lse if bias is None else self.lse - bias
            parts.append(statistics.Weights(q, k, lse.masked_fill(~chosen, -torch.inf), options))
        return parts


def _translations(parts: list[KernelPart]) -> tuple[Hashable, ...]:
    """All that the edits have put into the kernels' options. A table is too large to copy."""
    found = []
    for part in parts:
        options = part.options
        source = getattr(options.score_mod, "src", None)
        tensors = [x for x in (options.spans, *options.extra) if x is not None]
        found.append((source, options.prefix, *map(_checksum, tensors)))
    return tuple(found)


def _checksum(x: Tensor) -> int:
    data = x.detach().cpu().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(data.flatten().view(torch.uint8).numpy().data)


def _one_if_zero(total: Tensor) -> Tensor:
    """A query that sees no key has a total of 0, and so have its other sums."""
    return total.masked_fill(total == 0, 1)
