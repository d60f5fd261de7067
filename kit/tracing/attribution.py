"""`attribute`: the effect on an answer of every edge, head and token, from one backward pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.display.summaries import Summarized
from kit.errors import check_integer
from kit.generation.result import Generation
from kit.model.changes import all_or_nothing
from kit.model.parts import check_differentiable
from kit.model.token_text import tokenizer_of
from kit.model.tokens import TokenIds
from kit.patches.patch import active_patches
from kit.tracing.answer import checked_answer
from kit.tracing.description import describe
from kit.tracing.effects import EDGE, Effects, Scan
from kit.tracing.gradients import differentiate
from kit.tracing.inputs import checked_inputs
from kit.tracing.knockouts import Experiment, knockout_falls
from kit.tracing.result import Selection
from kit.tracing.trace import new_trace
from kit.tracing.view import AttentionView
from kit.tracing.view_data import EVERYTHING, Edge

EDGES_KEPT = 100  # by the first scan, so that most later calls need none
MOST_EDGES = 1_000_000


@all_or_nothing
@torch.inference_mode(False)
def attribute(
    model: nn.Module,
    input_ids: TokenIds | Generation,
    *,
    answer: int | None = None,
    rival: int | None = None,
    layers: int | Iterable[int] | None = None,
) -> "Attribution":
    """Estimate how much each attention edge, head and token helps the model to give an answer.

    The metric is the answer's summed log-probability, and a positive effect helps it. Effects are
    estimates until `confirm` has measured them. Memory is linear in length. The model is left as
    it was, with no gradient.

    Args:
        model: A transformers decoder, with any patches.
        input_ids: One text that ends with the answer, as token ids, a tokenizer's output or a
            result of `generate`.
        answer: How many of the last tokens are explained: by default one, or all that was
            generated.
        rival: The id of another token. The metric is then the answer's logit less the rival's.
        layers: The layers whose effects are kept, by default all that have attention.

    Returns:
        The effects of the edges, the heads and the tokens, in nats.

    Example:
        >>> result = kit.attribute(model, ids, answer=2)
        >>> result.heads().nlargest(3, "effect")
        >>> result.confirm(2)  # the two strongest edges, estimated and measured
    """
    check_differentiable(model)
    described = describe(model, layers)
    inputs = checked_inputs(described, input_ids)
    explained = checked_answer(described, inputs, answer, rival)
    # Copies, since the caller's tensors may change later, or come from inference mode.
    batch = {name: x.clone() for name, x in inputs.batch.items()}
    found = differentiate(described, batch, explained)
    traced = new_trace(described, inputs, found.calls, norms={})
    return Attribution(
        metric=found.metric,
        _effects=Effects(**vars(traced), _gradients=found.at_outputs),
        _heads=found.heads,
        _answer_in_words=explained.in_words(tokenizer_of(model)),
        _model=model,
        _experiment=Experiment(batch, explained, active_patches(model), found.metric),
    )


@dataclass(frozen=True, repr=False, eq=False)
class Attribution(Summarized):
    """Estimates of how far `metric`, in nats, would fall without each edge, head or token."""

    metric: float
    _effects: Effects
    _heads: pd.DataFrame
    _answer_in_words: str
    _model: nn.Module
    _experiment: Experiment
    _scans: dict[int, Scan] = field(default_factory=dict)  # by the number of edges kept

    def effects(
        self,
        layer: int,
        head: int,
        rows: Selection = EVERYTHING,
        cols: Selection = EVERYTHING,
        *,
        max_bytes: int = 2**31,
    ) -> Tensor:
        """The effect of hiding each key in `cols` from each query in `rows`.

        It is shaped as by `trace.weights`. An edge that holds all of its query's weight gets 0.
        """
        return self._effects.weights(layer, head, rows, cols, max_bytes=max_bytes)

    def edges(self, n: int = 20) -> pd.DataFrame:
        """The `n` edges with the largest effects of either sign, the largest first."""
        n = check_integer("n", n, high=MOST_EDGES)
        return self._scan(n).edges.head(n).copy()

    def heads(self) -> pd.DataFrame:
        """A row for each head, with the effect of setting its output to zero."""
        return self._heads.copy()

    def tokens(self) -> pd.DataFrame:
        """A row for each position, with the first-order effect of lowering all its scores by 1."""
        effects = self._scan(1).by_key.tolist()
        return pd.DataFrame({"effect": effects}).reset_index(names="position")

    def confirm(self, n: int = 10) -> pd.DataFrame:
        """`edges(n)`, with the fall that is `measured` when each is hidden for one pass."""
        edges = self.edges(n)
        return edges.assign(measured=knockout_falls(self._model, self._experiment, edges))

    def view(self, tokenizer: PreTrainedTokenizerBase | None = None) -> AttentionView:
        """Make a trace's figures and its explorer, with effects in place of weights.

        The explorer opens on the strongest edge.
        """
        view = self._effects.view(tokenizer)
        answer = self._experiment.answer
        marks = {name: at for name, at in view.marks.items() if at != answer.start}
        marks["answer"] = answer.start
        words = self._answer_in_words if tokenizer is None else answer.in_words(tokenizer)
        caption = f"Estimated effects on {words}, a metric of {self.metric:.3g} nats."
        strongest = self.edges(1)[EDGE].to_numpy().tolist()
        return replace(
            view,
            scores=self.heads,
            labels={"effect": "effect of the head (nats)"},
            quantity="effect",
            signed=True,
            marks=marks,
            caption=f"{caption} {view.caption}",
            opening=Edge(*strongest[0]) if strongest else None,
        )

    def _scan(self, count: int) -> Scan:
        """A scan that kept at least `count` edges."""
        if count > max(self._scans, default=0):
            count = max(count, EDGES_KEPT)
            self._scans[count] = self._effects.scan(count)
        return self._scans[max(self._scans)]

    def _summary(self) -> tuple[str, dict[str, str]]:
        rows = self._heads["effect"].abs().nlargest(3).index
        strongest = self._heads.loc[rows].itertuples(index=False)
        heads = [f"{layer}.{head} ({effect:+.2g})" for layer, head, effect in strongest]
        start = self._experiment.answer.start
        return f"Attribution of a metric of {self.metric:.3g} nats", {
            "model": self._effects._made_by,
            "text": f"{self._effects._length:,} tokens, with the answer from position {start:,}",
            "answer": self._answer_in_words,
            "strongest heads": ", ".join(heads),
            "methods": "edges, heads, tokens, effects, confirm, view",
        }
