"""Scores for every head, in one streamed pass over the attention weights.

The previous-token, duplicate and induction scores follow Olsson et al. (2022), and the sink score Xiao et
al. (2023).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.display import progress

SCORES = ("entropy", "distance", "sink", "previous", "duplicate", "induction")


@dataclass(frozen=True)
class _Band:
    """Some real queries of one text, and what every head needs to know of them."""

    queries: Tensor  # [n]
    first: Tensor  # the text's first real token
    offsets: Tensor  # [keys, 2]: ones, and each key's distance before the band's first query
    repeat_rows: Tensor  # with repeat_keys: each earlier key that holds its query's own token
    repeat_keys: Tensor


def score_heads(
    layers: Mapping[int, AttentionCall], ids: Tensor, real: Tensor, norms: Mapping[int, Tensor]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row of `SCORES` for each head; and entropy by position and layer, as a mean over heads and texts.

    Positions count from each text's first real token. Where a layer has `norms` [B, H, T], its weights are
    multiplied by them, and each row is scaled to sum to 1.
    """
    any_layer = next(iter(layers.values()))
    heads, longest = any_layer.q.shape[1], int(real.sum(dim=1).max())
    sums = torch.zeros(len(layers), heads, len(SCORES), dtype=torch.float64)
    counts = torch.zeros(len(SCORES), dtype=torch.float64)
    entropy = torch.zeros(len(layers), longest)

    work = [(row, *band) for row in range(len(ids)) for band in any_layer.bands(real[row].nonzero()[:, 0])]
    for row, offset, queries in progress(work, desc="scoring heads", unit="band"):
        band = _describe_band(ids[row], real[row], queries)
        repeats = len(band.repeat_rows.unique())
        counts += torch.tensor([len(queries)] * 3 + [int((queries > band.first).sum()), repeats, repeats])
        for index, (number, layer) in enumerate(layers.items()):
            local = _Band(*(x.to(layer.q.device) for x in vars(band).values()))
            by_head = (_log_weights(layer, norms.get(number), row, head, local) for head in range(heads))
            values = torch.stack([_score_band(scores, local) for scores in by_head]).cpu()
            sums[index] += values.sum(dim=-1, dtype=torch.float64)
            entropy[index, offset : offset + len(queries)] += values[:, 0].mean(dim=0)

    rows = [(index, head, layer.kv_head(head)) for index, layer in layers.items() for head in range(heads)]
    table = pd.DataFrame(rows, columns=["layer", "head", "kv_head"])
    table[list(SCORES)] = (sums / counts).flatten(0, 1).numpy()
    texts = (real.sum(dim=1, keepdim=True) > torch.arange(longest)).sum(dim=0)
    by_position = pd.DataFrame((entropy / texts).T.numpy(), columns=list(layers))
    return table, by_position.rename_axis(index="position", columns="layer")


def _describe_band(ids: Tensor, real: Tensor, queries: Tensor) -> _Band:
    keys = torch.arange(int(queries[-1]) + 1)
    repeats = (ids[queries, None] == ids[keys]) & (keys < queries[:, None]) & real[keys]
    offsets = torch.stack([torch.ones(len(keys)), (queries[0] - keys).float()], dim=1)
    repeat_rows, repeat_keys = repeats.nonzero(as_tuple=True)
    return _Band(queries, real.byte().argmax(), offsets, repeat_rows, repeat_keys)


def _log_weights(layer: AttentionCall, norms: Tensor | None, row: int, head: int, band: _Band) -> Tensor:
    """Up to a constant in each row."""
    scores, keys = layer.scores(row, head, band.queries), len(band.offsets)
    # The floor is for an ablated head, whose norms are all zero.
    return scores if norms is None else scores[:, -keys:] + norms[row, head, :keys].clamp(min=1e-30).log()


def _score_band(scores: Tensor, band: _Band) -> Tensor:
    """[len(SCORES), queries], with 0 where a score does not apply. Overwrites `scores`.

    The weights are left unnormalised, and only their sums are divided, which saves a pass.
    """
    # The floor turns 0 * -inf into a negligible product, and keeps exp clear of slow subnormal numbers.
    logs = scores.sub_(scores.amax(dim=1, keepdim=True)).clamp_(min=-70)
    weights = logs.exp()
    weighted_logs = logs.mul_(weights).sum(dim=1)
    on_prefix, weights = weights.split([weights.shape[1] - len(band.offsets), len(band.offsets)], dim=1)
    on_text, before_band = (weights @ band.offsets).unbind(dim=1)
    total = on_text + on_prefix.sum(dim=1)
    rows = torch.arange(len(total), device=total.device)

    def on_repeats(shift: int) -> Tensor:
        found = weights[band.repeat_rows, band.repeat_keys + shift]
        return torch.zeros_like(total).index_add_(0, band.repeat_rows, found)

    entropy = total * total.log() - weighted_logs
    distance = before_band + on_text * (band.queries - band.queries[0])
    previous = weights[rows, band.queries - 1] * (band.queries > band.first)
    return torch.stack([entropy, distance, weights[:, band.first], previous, on_repeats(0), on_repeats(1)]) / total
