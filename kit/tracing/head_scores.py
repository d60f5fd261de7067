"""Scores for every head, in memory linear in length.

The previous-token, duplicate and induction scores follow Olsson et al. (2022). The sink score, the
weight on a text's first token, follows Xiao et al. (2023). A call that ran on Triton is scored by
the statistics kernel. Otherwise, plain causal attention is scored through one call of the attention
kernel, and any other call has its weights computed a band of rows at a time. All three ways give
[H, len(SCORES), queries], with 0 where a score does not apply.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from torch.nn.functional import pad

from kit.attention.call import AttentionCall
from kit.display.figures import GREY, binned, figure_and_axes, legend
from kit.display.progress import progress
from kit.kernels.dispatch import attention
from kit.tracing.fused_call import LEAST_NORM, FusedCall

SCORES = ("entropy", "distance", "sink", "previous", "duplicate", "induction")
# The floor turns 0 * -inf into a negligible product, and keeps exp clear of slow subnormal numbers.
LOWEST_LOG = -70
COPIES_AT_ONCE = 128


class HeadScores(NamedTuple):
    by_head: pd.DataFrame  # a row of `SCORES` for each head
    entropy_by_position: pd.DataFrame  # a column for each layer: a mean over heads and texts


def score_heads(
    layers: Mapping[int, AttentionCall],
    ids: Tensor,
    texts: list[tuple[int, Tensor]],
    norms: Mapping[int, Tensor],
) -> HeadScores:
    """Score `texts`, each of which is a row of `ids` and the indices of its tokens there.

    Positions count from each text's first real token. Where a layer has `norms` [B, H, T], its
    weights are multiplied by them, and each row is scaled to sum to 1.
    """
    lengths = torch.tensor([len(indices) for _, indices in texts])
    positions = torch.arange(int(lengths.max()))
    sums = {}
    entropy = {}
    for layer, call in layers.items():
        sums[layer] = torch.zeros(call.q.shape[1], len(SCORES), dtype=torch.float64)
        entropy[layer] = torch.zeros(len(positions))

    with progress(total=len(layers) * len(texts), desc="scoring heads", unit="layer") as bar:
        for layer, call in layers.items():
            for values in _score_texts(call, ids.to(call.q.device), texts, norms.get(layer)):
                sums[layer] += values.sum(dim=-1).cpu()
                entropy[layer][: values.shape[2]] += values[:, 0].mean(dim=0).cpu()
                bar.update()

    by_head = _heads_table(layers)
    means = torch.cat(list(sums.values())) / _queries_scored(ids, texts)
    by_head[list(SCORES)] = means.numpy()
    texts_reaching = (lengths[:, None] > positions).sum(dim=0)
    columns = {layer: (total / texts_reaching).numpy() for layer, total in entropy.items()}
    by_position = pd.DataFrame(columns).rename_axis(index="position", columns="layer")
    return HeadScores(by_head, by_position)


def _heads_table(layers: Mapping[int, AttentionCall]) -> pd.DataFrame:
    rows = []
    for layer, call in layers.items():
        heads = range(call.q.shape[1])
        rows += [(layer, head, call.kv_head(head) // call.kv_copies) for head in heads]
    return pd.DataFrame(rows, columns=["layer", "head", "kv_head"])


def _queries_scored(ids: Tensor, texts: list[tuple[int, Tensor]]) -> Tensor:
    """How many queries each of `SCORES` applies to."""
    total = sum(len(indices) for _, indices in texts)
    with_previous = total - len(texts)
    with_copies = total - sum(len(ids[row, indices].unique()) for row, indices in texts)
    return torch.tensor([total, total, total, with_previous, with_copies, with_copies])


def _score_texts(
    call: AttentionCall, ids: Tensor, texts: list[tuple[int, Tensor]], norms: Tensor | None
) -> Iterator[Tensor]:
    """The scores of each text. They stay on the device, since only their sums are wanted."""
    if isinstance(call, FusedCall):
        yield from _score_fused(call, ids, texts, norms)
        return
    for row, real in texts:
        if norms is None and _is_plain(call):
            yield _score_by_attention(call, row, ids[row])
        else:
            bands = _score_in_bands(call, row, ids[row], real.to(ids.device), norms)
            yield torch.cat(list(bands), dim=2)


def _score_fused(
    call: FusedCall, ids: Tensor, texts: list[tuple[int, Tensor]], norms: Tensor | None
) -> Iterator[Tensor]:
    """All texts at once. The tokens of a text are next to each other."""
    columns = [slice(int(real[0]), int(real[-1]) + 1) for _, real in texts]
    rows = [row for row, _ in texts]
    starts = torch.full(ids.shape, -1)  # which padding keeps
    for row, text in zip(rows, columns, strict=True):
        starts[row, text] = text.start
    starts = starts.to(ids.device)
    scores = call.head_scores(starts[:, None] >= 0, ids, starts, norms)
    for row, text in zip(rows, columns, strict=True):
        yield scores[row, :, :, text]


def _is_plain(call: AttentionCall) -> bool:
    part, *others = call.parts
    extras = (part.spans, part.window, part.bias, call.softcap, call.sinks, call.fallback_reason)
    return not others and not call.prefix and all(extra is None for extra in extras)


def _score_by_attention(call: AttentionCall, row: int, ids: Tensor) -> Tensor:
    """Attend with each key and its position as the value. The output and its lse give every score.

    Entropy is lse - q . (the weighted mean of the keys), and a key's weight is exp(score - lse).
    """
    q = call.q[row].float() * call.scale
    k = call.k[row].float()
    k = k - k.mean(dim=1, keepdim=True)  # changes no weight, and keeps the digits of large scores
    positions = torch.arange(len(ids), device=q.device) - len(ids) / 2
    v = torch.cat([k, positions.expand(len(k), -1)[..., None]], dim=2)
    out, lse = attention(q[None], k[None], v[None], scale=1.0, return_lse=True)
    out, lse = out[0], lse[0]
    mean_key, mean_position = out[..., :-1], out[..., -1]
    entropy = (lse - (q * mean_key).sum(dim=2)).clamp(min=0)
    distance = (positions - mean_position).clamp(min=0)

    k = k.repeat_interleave(len(q) // len(k), dim=0)
    sink = _weight((q * k[:, :1]).sum(dim=2), lse)
    previous = _weight((q[:, 1:] * k[:, :-1]).sum(dim=2), lse[:, 1:])
    previous = pad(previous, (1, 0))
    duplicate, induction = _on_copies(q, k, lse, ids)
    return torch.stack([entropy, distance, sink, previous, duplicate, induction], dim=1)


def _on_copies(q: Tensor, k: Tensor, lse: Tensor, ids: Tensor) -> Tensor:
    """[2, H, T]: the weight on earlier copies of each query's token, and on the tokens after those.

    Sorted by token, the copies stand just before their query, so only scores near the diagonal are
    needed.
    """
    found = lse.new_zeros(2, *lse.shape)
    ids, order = ids.sort(stable=True)
    first_copy = torch.searchsorted(ids, ids).tolist()
    q = q[:, order]
    lse = lse[:, order, None]
    keys_and_next_keys = k[:, order], k.roll(-1, dims=1)[:, order]
    for start in range(0, len(ids), COPIES_AT_ONCE):
        stop = start + COPIES_AT_ONCE
        rows = slice(start, stop)
        cols = slice(first_copy[start], stop)
        same_token = ids[rows, None] == ids[cols]
        earlier = order[rows, None] > order[cols]
        copies = (same_token & earlier).float()
        for shift, keys in enumerate(keys_and_next_keys):
            weights = _weight(q[:, rows] @ keys[:, cols].mT, lse[:, rows])
            found[shift, :, order[rows]] = weights.mul_(copies).sum(dim=2)
    return found


def _weight(scores: Tensor, lse: Tensor) -> Tensor:
    return scores.sub_(lse).clamp_(LOWEST_LOG, 0).exp_()


def _score_in_bands(
    call: AttentionCall, row: int, ids: Tensor, real: Tensor, norms: Tensor | None
) -> Iterator[Tensor]:
    first = real[0]
    for queries in real.split(call.rows_to_read):
        keys = torch.arange(int(queries[-1]) + 1, device=ids.device)
        same_token = ids[queries, None] == ids[keys]
        earlier = (first <= keys) & (keys < queries[:, None])
        copies = (same_token & earlier).nonzero().T
        by_head = []
        for head, scores in enumerate(_scores_by_head(call, row, queries)):
            if norms is not None:
                log_norms = norms[row, head, : len(keys)].clamp(min=LEAST_NORM).log()
                # The first column takes the weight of a query that sees no key.
                lowest = torch.finfo(scores.dtype).min
                scores = pad(scores[:, -len(keys) :] + log_norms, (1, 0), value=lowest)
            by_head.append(_score_band(scores, queries, keys, first, copies))
        yield torch.stack(by_head)


def _scores_by_head(call: AttentionCall, row: int, queries: Tensor) -> Iterator[Tensor]:
    for heads in call.head_groups:
        yield from call.scores(row, heads, queries)


def _score_band(
    scores: Tensor, queries: Tensor, keys: Tensor, first: Tensor, copies: Tensor
) -> Tensor:
    """One head's band. `copies` [2, n] has the row and the key of each earlier copy.

    This overwrites `scores`. The weights are left unnormalised, and only their sums are divided,
    which saves a pass.
    """
    logs = scores.sub_(scores.amax(dim=1, keepdim=True)).clamp_(min=LOWEST_LOG)
    weights = logs.exp()
    weighted_logs = logs.mul_(weights).sum(dim=1)
    on_prefix, weights = weights.split([weights.shape[1] - len(keys), len(keys)], dim=1)
    # One product gives both the sum of the weights, and their distance from the band's first query.
    offsets = torch.stack([torch.ones_like(keys), queries[0] - keys], dim=1).to(weights.dtype)
    on_text, before_band = (weights @ offsets).unbind(dim=1)
    total = on_text + on_prefix.sum(dim=1)
    rows = torch.arange(len(total), device=total.device)
    copy_rows, copy_keys = copies

    def sum_by_row(on_copies: Tensor) -> Tensor:
        return torch.zeros_like(total).index_add_(0, copy_rows, on_copies)

    entropy = total * total.log() - weighted_logs
    distance = before_band + on_text * (queries - queries[0])
    sink = weights[:, first]
    previous = weights[rows, queries - 1] * (queries > first)
    duplicate = sum_by_row(weights[copy_rows, copy_keys])
    induction = sum_by_row(weights[copy_rows, copy_keys + 1])
    return torch.stack([entropy, distance, sink, previous, duplicate, induction]) / total


def plot_entropy(entropy: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`entropy` has a row for each position and a column for each layer."""
    figure, ax = figure_and_axes(ax)
    layer_range = Normalize(entropy.columns.min() - 0.5, entropy.columns.max() + 0.5)
    colours = ScalarMappable(layer_range, colormaps["viridis"])
    means = binned(entropy, 48)
    for layer in entropy:
        ax.plot(means.index, means[layer], color=colours.to_rgba(layer))
    uniform = np.log(means.index + 1)
    ax.plot(means.index, uniform, color=GREY, linestyle=":", label="uniform attention")
    ax.set(xlabel="query position (tokens)", ylabel="entropy (nats), mean of heads")
    ax.set_title("How widely heads attend")
    figure.colorbar(colours, ax=ax, label="layer", ticks=MaxNLocator(integer=True))
    legend(ax, loc="upper left")
    return figure
