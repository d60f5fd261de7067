"""`compare_rope`: several scalings on the same documents, against a model that sees only recent text."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.config.rope_scalings import named_scalings
from kit.display import Tabulated, progress
from kit.errors import KitError, check_integer
from kit.model.lm_head import token_losses
from kit.model.tokens import as_documents
from kit.patches.patch import suspended
from kit.patches.scale_rope import SCALE_ROPE, checkpoint_rope, rope_patch
from kit.probes.loss import hidden_and_head, loss_by_position
from kit.views import curves

WINDOW = "recent text only"
# Perplexities closer than this are not told apart.
MARGIN = 1.02


@dataclass(frozen=True, repr=False)
class RopeComparison(Tabulated):
    """`losses` has a tensor [documents, T - 1] for each row of `table`, NaN past a document's end.

    `short_ppl` is the perplexity of the first `trained_length` tokens, run alone, and `short_cost` its ratio
    to that of the model as loaded. `long_ppl` is the perplexity of all later tokens, and `vs_recent` its ratio
    to that of the baseline which sees only recent text. Only a ratio below 1 shows that distant text helps.
    """

    table: pd.DataFrame
    losses: Mapping[str, Tensor]
    trained_length: int

    @property
    def conclusion(self) -> str:
        scaled = self.table["vs_recent"].iloc[1:].drop(WINDOW).dropna()
        if scaled.empty:
            return f"Without scaling, perplexity is {self.table['vs_recent'].iloc[0]:.3g} times that on recent text."
        best, ratio = scaled.idxmin(), scaled.min()
        if ratio * MARGIN < 1:
            return f"{best} uses distant text: its perplexity is {1 - ratio:.0%} below that on recent text alone."
        if ratio <= MARGIN:
            return f"{best} holds up, but gains nothing from distant text: it ties with recent text alone."
        return (
            f"None of these works without training: the best, {best}, has {ratio:.2f} times the perplexity of "
            "reading recent text alone."
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_losses(self.losses, self.trained_length, ax=ax)

    def _caption(self) -> str:
        return self.conclusion


def compare_rope(model: Any, input_ids: Any, scalings: Any) -> RopeComparison:
    """Loss by position under each of `scalings`, as loaded, and on recent text only. The model is left as it was.

    `input_ids` is one or more documents: a tensor, a tokenizer's output, or a list of rows of any lengths.
    `scalings` is a list of kinds, (kind, factor) pairs or dicts of `scale_rope`'s keywords, or a dict that labels
    them. One with no factor is scaled to the longest document.
    """
    own, documents = checkpoint_rope(model), as_documents(model, input_ids)
    trained, longest = own.trained_length, max(map(len, documents))
    if longest <= trained:
        raise KitError(f"The longest document has {longest:,} tokens. It must pass the trained length, {trained:,}.")
    named = named_scalings(scalings, longest)
    patches = {label: rope_patch(model, **options) for label, options in named.items()}
    loaded = "unscaled" if own.kind == "default" else f"own: {own.label}"
    if taken := named.keys() & {loaded, WINDOW}:
        raise KitError(f"Every comparison has a row called {taken.pop()!r}. Give your scaling another label.")

    losses, short = {}, {}
    with suspended(model, SCALE_ROPE), progress(total=len(named) + 2, unit="scaling") as bar:
        for label, rope in ({loaded: own} | {label: patch.rope for label, patch in patches.items()}).items():
            with patches.get(label, nullcontext()):
                losses[label] = short[label] = document_losses(model, documents)
                if rope.kind in ("dynamic", "longrope"):  # these turn differently on a short text
                    short[label] = document_losses(model, [ids[:trained] for ids in documents])
            bar.update()
        losses[WINDOW] = _stack(
            [_recent_text_losses(model, ids, trained, short[loaded][i]) for i, ids in enumerate(documents)]
        )
        short[WINDOW] = short[loaded]

    def perplexities(of: Mapping[str, Tensor], part: slice) -> pd.Series:
        return pd.Series({label: curve[:, part].nanmean().exp().item() for label, curve in of.items()})

    within, beyond = perplexities(short, slice(trained - 1)), perplexities(losses, slice(trained - 1, None))
    columns = {
        "short_ppl": within,
        "short_cost": within / within[loaded],
        "long_ppl": beyond,
        "vs_recent": beyond / beyond[WINDOW],
    }
    step = trained * math.ceil(longest / trained / 8)
    for start in range(0, longest, step):
        stop = min(start + step, longest)
        columns[f"ppl {start}-{stop}"] = perplexities(losses, slice(max(start - 1, 0), stop - 1))
    return RopeComparison(pd.DataFrame(columns).rename_axis("scaling"), losses, trained)


def plot_losses(losses: Mapping[str, Tensor], trained_length: int, *, ax: Axes | None = None) -> Figure:
    """A curve for each labelled result of `loss_by_position`."""
    if not (isinstance(losses, Mapping) and losses and all(isinstance(one, Tensor) for one in losses.values())):
        raise KitError('losses must be a dict such as {"yarn": kit.loss_by_position(model, input_ids)}.')
    frames = {str(label): by_position(torch.atleast_2d(one).cpu()) for label, one in losses.items()}
    return curves.plot_losses(frames, check_integer("trained_length", trained_length), baseline=WINDOW, ax=ax)


def document_losses(model: Any, documents: Sequence[Tensor]) -> Tensor:
    """[documents, longest - 1]. One at a time, since dynamic scaling follows the length of a whole batch."""
    return _stack([loss_by_position(model, ids)[0] for ids in documents])


def by_position(losses: Tensor) -> pd.DataFrame:
    return pd.DataFrame(losses.T.numpy(), index=range(1, losses.shape[1] + 1))


def _stack(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence([row.cpu() for row in rows], batch_first=True, padding_value=torch.nan)


def _recent_text_losses(model: Any, ids: Tensor, window: int, known: Tensor) -> Tensor:
    """Score `ids` in overlapping windows, each token after at least three quarters of a window.

    `known` starts with the losses of the first window.
    """
    done = min(window, len(ids))
    losses = [known[: done - 1]]
    while done < len(ids):
        stop = min(done + max(window // 4, 1), len(ids))
        hidden, head = hidden_and_head(model, {"input_ids": ids[None, stop - window : stop]})
        losses.append(token_losses(head, hidden[:, done - stop - 1 : -1], ids[None, done:stop])[0].cpu())
        done = stop
    return torch.cat(losses)
