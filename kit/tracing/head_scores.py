"""Scores for every head, in memory linear in length.

The previous-token, duplicate and induction scores follow Olsson et al. (2022), and the sink score Xiao et
al. (2023). Plain causal attention is scored through one call of the attention kernel. Any other call has its
weights computed a band of rows at a time. Both ways give [H, len(SCORES), queries], with 0 where a score does not
apply.
"""

import itertools
from collections.abc import Iterator, Mapping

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

SCORES = ("entropy", "distance", "sink", "previous", "duplicate", "induction")
# The floor turns 0 * -inf into a negligible product, and keeps exp clear of slow subnormal numbers.
LOWEST_LOG = -70
COPIES_AT_ONCE = 128


def score_heads(
    layers: Mapping[int, AttentionCall],
    ids: Tensor,
    texts: list[tuple[int, Tensor]],
    norms: Mapping[int, Tensor],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row of `SCORES` for each head; and entropy by position and layer, as a mean over heads and texts.

    `texts` has each text's row and the indices of its tokens. Positions count from each text's first real token.
    Where a layer has `norms` [B, H, T], its weights are multiplied by them, and each row is scaled to sum to 1.
    """
    lengths = torch.tensor([len(indices) for _, indices in texts])
    sums = [
        torch.zeros(call.q.shape[1], len(SCORES), dtype=torch.float64) for call in layers.values()
    ]
    entropy = torch.zeros(len(layers), int(lengths.max()))
    work = list(itertools.product(texts, enumerate(layers.items())))
    for (row, indices), (index, (number, call)) in progress(
        work, desc="scoring heads", unit="layer"
    ):
        text, queries = ids[row].to(call.q.device), indices.to(call.q.device)
        if _is_plain(call) and number not in norms:
            values = _score_by_kernel(call, row, text).cpu()
        else:
            values = torch.cat(
                list(_score_in_bands(call, row, text, queries, norms.get(number))), dim=2
            ).cpu()
        sums[index] += values.sum(dim=-1, dtype=torch.float64)
        entropy[index, : len(queries)] += values[:, 0].mean(dim=0)

    total, distinct = (
        int(lengths.sum()),
        sum(len(ids[row, indices].unique()) for row, indices in texts),
    )
    counts = torch.tensor([total] * 3 + [total - len(texts)] + [total - distinct] * 2)
    rows = [
        (number, head, call.kv_head(head))
        for number, call in layers.items()
        for head in range(call.q.shape[1])
    ]
    table = pd.DataFrame(rows, columns=["layer", "head", "kv_head"])
    table[list(SCORES)] = (torch.cat(sums) / counts).numpy()
    reaching = (lengths[:, None] > torch.arange(entropy.shape[1])).sum(dim=0)
    by_position = pd.DataFrame((entropy / reaching).T.numpy(), columns=list(layers))
    return table, by_position.rename_axis(index="position", columns="layer")


def _is_plain(call: AttentionCall) -> bool:
    part, *others = call.parts
    extras = (part.spans, part.window, part.bias, call.softcap, call.sinks, call.fallback_reason)
    return not others and not call.prefix and all(extra is None for extra in extras)


def _score_by_kernel(call: AttentionCall, row: int, ids: Tensor) -> Tensor:
    """Attend with each key and its position as the value, and every score follows from the output and its lse.

    Entropy is lse - q . (the weighted mean of the keys), and a weight on a known key is exp(score - lse).
    """
    q, k = call.q[row].float() * call.scale, call.k[row].float()
    k = k - k.mean(dim=1, keepdim=True)  # changes no weight, and keeps the digits of large scores
    positions = torch.arange(len(ids), device=q.device) - len(ids) / 2
    v = torch.cat([k, positions.expand(len(k), -1)[..., None]], dim=2)
    out, lse = (x[0] for x in attention(q[None], k[None], v[None], scale=1.0, return_lse=True))
    entropy, distance = lse - (q * out[..., :-1]).sum(dim=2), positions - out[..., -1]

    k = k.repeat_interleave(len(q) // len(k), dim=0)
    sink = _weight((q * k[:, :1]).sum(dim=2), lse)
    previous = pad(_weight((q[:, 1:] * k[:, :-1]).sum(dim=2), lse[:, 1:]), (1, 0))
    return torch.stack(
        [entropy.clamp(min=0), distance.clamp(min=0), sink, previous, *_on_copies(q, k, lse, ids)],
        dim=1,
    )


def _on_copies(q: Tensor, k: Tensor, lse: Tensor, ids: Tensor) -> Tensor:
    """[2, H, T]: the weight on earlier copies of each query's token, and on the tokens after those copies.

    Sorted by token, the copies stand just before their query, so only scores near the diagonal are needed.
    """
    ids, order = ids.sort(stable=True)
    first_copy, found = torch.searchsorted(ids, ids).tolist(), lse.new_zeros(2, *lse.shape)
    q, lse, keys = q[:, order], lse[:, order, None], (k[:, order], k.roll(-1, dims=1)[:, order])
    for start in range(0, len(ids), COPIES_AT_ONCE):
        rows, cols = (
            slice(start, start + COPIES_AT_ONCE),
            slice(first_copy[start], start + COPIES_AT_ONCE),
        )
        copies = ((ids[rows, None] == ids[cols]) & (order[rows, None] > order[cols])).float()
        for shift, shifted in enumerate(keys):
            weights = _weight(q[:, rows] @ shifted[:, cols].mT, lse[:, rows])
            found[shift, :, order[rows]] = weights.mul_(copies).sum(dim=2)
    return found


def _weight(scores: Tensor, lse: Tensor) -> Tensor:
    return scores.sub_(lse).clamp_(LOWEST_LOG, 0).exp_()


def _score_in_bands(
    call: AttentionCall, row: int, ids: Tensor, real: Tensor, norms: Tensor | None
) -> Iterator[Tensor]:
    """`real` holds the indices of the text's real tokens."""
    for queries in real.split(call.rows_to_read):
        keys = torch.arange(int(queries[-1]) + 1, device=ids.device)
        copies = (
            ((ids[queries, None] == ids[keys]) & (keys < queries[:, None]) & (keys >= real[0]))
            .nonzero()
            .T
        )
        by_head = []
        each_head = (
            scores
            for heads in call.head_groups
            for scores in call.scores(row, heads, queries).float()
        )
        for head, scores in enumerate(each_head):
            if norms is not None:  # the floor is for an ablated head, whose norms are all zero
                scores = (
                    scores[:, -len(keys) :] + norms[row, head, : len(keys)].clamp(min=1e-30).log()
                )
            by_head.append(_score_band(scores, queries, keys, real[0], copies))
        yield torch.stack(by_head)


def _score_band(
    scores: Tensor, queries: Tensor, keys: Tensor, first: Tensor, copies: Tensor
) -> Tensor:
    """One head's band. `copies` [2, n] has the row and the key of each earlier copy. Overwrites `scores`.

    The weights are left unnormalised, and only their sums are divided, which saves a pass.
    """
    logs = scores.sub_(scores.amax(dim=1, keepdim=True)).clamp_(min=LOWEST_LOG)
    weights = logs.exp()
    weighted_logs = logs.mul_(weights).sum(dim=1)
    on_prefix, weights = weights.split([weights.shape[1] - len(keys), len(keys)], dim=1)
    offsets = torch.stack([torch.ones_like(keys), queries[0] - keys], dim=1).float()
    on_text, before_band = (weights @ offsets).unbind(dim=1)
    total = on_text + on_prefix.sum(dim=1)
    rows = torch.arange(len(total), device=total.device)

    def on_copies(shift: int) -> Tensor:
        return torch.zeros_like(total).index_add_(
            0, copies[0], weights[copies[0], copies[1] + shift]
        )

    entropy = total * total.log() - weighted_logs
    distance = before_band + on_text * (queries - queries[0])
    previous = weights[rows, queries - 1] * (queries > first)
    return (
        torch.stack([entropy, distance, weights[:, first], previous, on_copies(0), on_copies(1)])
        / total
    )


def plot_entropy(entropy: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`entropy` has a row for each position and a column for each layer."""
    figure, ax = figure_and_axes(ax)
    layers = ScalarMappable(
        Normalize(entropy.columns.min() - 0.5, entropy.columns.max() + 0.5), colormaps["viridis"]
    )
    means = binned(entropy, 48)
    for layer in entropy:
        ax.plot(means.index, means[layer], color=layers.to_rgba(layer))
    ax.plot(
        means.index, np.log(means.index + 1), color=GREY, linestyle=":", label="uniform attention"
    )
    ax.set(
        xlabel="query position (tokens)",
        ylabel="entropy (nats), mean of heads",
        title="How widely heads attend",
    )
    figure.colorbar(layers, ax=ax, label="layer", ticks=MaxNLocator(integer=True))
    legend(ax, loc="upper left")
    return figure
