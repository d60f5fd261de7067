"""`attribute`: the effect on an answer of every edge, head and token, from one backward pass in linear memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.attention.call import AttentionCall
from kit.attention.interface import attention_state
from kit.display.progress import progress
from kit.display.summaries import Summarized
from kit.errors import KitError, check_integer
from kit.generation.result import Generation
from kit.model.changes import all_or_nothing, evaluating, snapshot
from kit.model.layers import Layer, attention_layers
from kit.model.lm_head import check_plain_head, logits_head, token_losses
from kit.model.parts import check_differentiable, find_decoder, find_outer, hidden_dtype
from kit.model.precision import rounding_of_scores, warn_of_rounding
from kit.model.quantized import keep_nf4_layout
from kit.model.run_once import run_once
from kit.model.token_text import lone_token_text, tokenizer_of
from kit.model.tokens import TokenIds, real_tokens, texts_in
from kit.patches.edit_attention import edit_attention
from kit.patches.patch import Patch, active_patches, only
from kit.tracing.effects import EDGE, Effects
from kit.tracing.kept_call import kept
from kit.tracing.recording import causal_call, explains, observing
from kit.tracing.trace import EVERYTHING, as_traced_batch, new_trace
from kit.tracing.view import AttentionView

EDGES_KEPT = 100  # by the first scan, so that most later calls need none
MOST_EDGES = 1_000_000
TOKENS_NAMED = 12
Metric = Callable[
    [nn.Module, Tensor], Tensor
]  # of a model and its final hidden states [1, T, hidden]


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

    `input_ids` is one text whose last `answer` tokens are explained, by default one. For a `Generation`, the default is
    all that was generated. The metric is their summed log-probability or, with the token id of a `rival`, the answer's
    logit less the rival's. A positive effect helps the answer. Effects are estimates until `confirm` has measured
    them. The model's patches apply. It is left as it was, with no gradient.
    """
    check_differentiable(model)
    batch, generations = as_traced_batch(model, input_ids)
    batch, wanted = {name: x.clone() for name, x in batch.items()}, attention_layers(model, layers)
    if len(texts := texts_in(batch)) > 1 or len(batch["input_ids"]) > 1:
        raise KitError(
            f"attribute explains one text at a time; got {max(len(texts), len(batch['input_ids']))}."
        )
    if len(real := texts[0][1]) < 2:
        raise KitError(
            "attribute needs a text of at least two tokens: a prompt, and then the answer."
        )
    if answer is None:
        answer = len(generations[0].token_ids) if generations else 1
    places = real[-check_integer("answer, a number of tokens,", answer, high=len(real) - 1) :]
    if rival is not None:
        rival = check_integer(
            "rival, a token id,", rival, low=0, high=find_decoder(model).config.vocab_size - 1
        )
        if len(places) > 1 or rival == batch["input_ids"][0, places[0]]:
            raise KitError(
                "A rival is compared with an answer of one other token. Pass answer=1, and a different rival."
            )
    metric = partial(_metric, places, batch["input_ids"][0, places], rival)
    value, calls, gradients, heads = _differentiate(model, batch, wanted, metric)
    effects = Effects(**vars(new_trace(model, batch, generations, calls, {})), _gradients=gradients)
    explained = Answer(int(places[0]), tuple(batch["input_ids"][0, places].tolist()), rival)
    knockouts = Knockouts(model, batch, metric, active_patches(model))
    return Attribution(
        value, effects, heads, explained, explained.describe(tokenizer_of(model)), knockouts
    )


def _metric(
    places: Tensor, targets: Tensor, rival: int | None, model: nn.Module, hidden: Tensor
) -> Tensor:
    own_head, before = logits_head(model), hidden[0, places - 1]

    def head(
        rows: Tensor,
    ) -> Tensor:  # a quantized head would take one row for a decode step, and round it
        return own_head(torch.cat([rows, rows[:1]]))[:-1]

    if rival is None:
        return -token_losses(head, before, targets).sum()
    logits = head(before)[0].float()
    return logits[int(targets)] - logits[rival]


def _differentiate(
    model: nn.Module, batch: Mapping[str, Tensor], wanted: list[Layer], metric: Metric
) -> tuple[float, dict[int, AttentionCall], dict[int, Tensor], pd.DataFrame]:
    """The metric, each layer's call with its values, the gradient at each layer's output, and each head's effect."""
    calls: dict[int, AttentionCall] = {}
    outputs: list[tuple[int, Tensor, Tensor]] = []  # before and after the steps on the output

    def observe(layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        call, out = causal_call(layer, call, batch), _tracked(run())
        if attention_state(layer.attention).kernels.own_attention is not None and not explains(
            call, out
        ):
            raise KitError(
                "attribute cannot follow what your attention function does to the scores. Use edit_attention."
            )
        # Differential attention calls twice, with the same weights on two halves of the values.
        v = torch.cat([calls[layer.index].v, call.v], dim=3) if layer.index in calls else call.v
        calls[layer.index] = kept(replace(call, v=v), with_values=True)
        outputs.append((layer.index, out, edited := _tracked(call.edit_output(out))))
        return edited

    keep_nf4_layout(model)
    restore = snapshot(model)
    model.requires_grad_(
        False
    )  # or each layer would save its input, for gradients that nobody wants
    hidden, own_logits = run_once(model, batch, observing(wanted, observe), gradients=True)
    with evaluating(model):
        check_plain_head(find_outer(model), logits_head(model), hidden, own_logits)
        with torch.enable_grad():
            value = metric(model, hidden)
    try:
        found = torch.autograd.grad(
            value, [x for _, *pair in outputs for x in pair], materialize_grads=True
        )
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise KitError(
            f"attribute needs a backward pass, which this model does not allow: {error!s:.200}"
        ) from error
    restore()
    gradients, heads = defaultdict(list), defaultdict[int, Any](int)
    for (index, _, edited), at_out, at_edited in zip(outputs, found[::2], found[1::2], strict=True):
        gradients[index].append(at_out[0])
        heads[index] += (at_edited.float() * edited.detach()).sum(dim=(0, 2, 3))
    rows = [
        (index, head, effect)
        for index, effects in heads.items()
        for head, effect in enumerate(effects.tolist())
    ]
    if not all(math.isfinite(effect) for *_, effect in rows):
        raise KitError(
            'The gradient of the answer is not finite. Load the model with dtype="float32".'
        )
    warn_of_rounding(
        {index: rounding_of_scores(call) for index, call in calls.items()},
        calls[wanted[0].index].q.dtype,
    )
    joined = {index: torch.cat(parts, dim=2) for index, parts in gradients.items()}
    return value.item(), calls, joined, pd.DataFrame(rows, columns=["layer", "head", "effect"])


def _tracked(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_().clone()


@dataclass(frozen=True)
class Answer:
    """The tokens that are explained, and the column of `input_ids` at which they start."""

    start: int
    ids: tuple[int, ...]
    rival: int | None

    def describe(self, tokenizer: PreTrainedTokenizerBase | None) -> str:
        answer = _name_tokens(self.ids, tokenizer)
        return (
            answer
            if self.rival is None
            else f"{answer} against {_name_tokens([self.rival], tokenizer)}"
        )


def _name_tokens(ids: Sequence[int], tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Such as "' green' (token 4759)"."""
    shown, more = ids[:TOKENS_NAMED], " ..." * (len(ids) > TOKENS_NAMED)
    numbers = f"{'token' if len(ids) == 1 else 'tokens'} {' '.join(map(str, shown))}{more}"
    if tokenizer is None:
        return numbers
    text = "".join(lone_token_text(tokenizer, token) for token in shown)
    return f"{text!r}{more} ({numbers})"


@dataclass(frozen=True)
class Knockouts:
    """Measures the metric again with single edges hidden, under the patches that the model had at first."""

    model: nn.Module
    batch: Mapping[str, Tensor]
    metric: Metric
    patches: Sequence[Patch]

    def falls(self, model: nn.Module, edges: pd.DataFrame, expected: float) -> list[float]:
        # Triton's kernels cannot run under a mask_mod.
        patches = [patch for patch in self.patches if patch._changes_results]
        first = int(real_tokens(self.batch)[0].byte().argmax())  # a mask_mod counts from here
        with only(model, patches):
            base, rounding = self._measure(), max(8 * torch.finfo(hidden_dtype(model)).eps, 1e-3)
            if not math.isclose(base, expected, rel_tol=rounding, abs_tol=rounding):
                raise KitError(
                    f"The model has changed: the metric was {expected:.4g}, and is {base:.4g}. Attribute again."
                )
            falls = []
            for layer, head, query, key in progress(
                edges[EDGE[:4]].to_numpy().tolist(), desc="knockouts", unit="edge"
            ):
                mask_mod = partial(_all_but, head, query - first, key - first)
                with edit_attention(
                    model, mask_mod=mask_mod, layers=layer, name="a knockout by confirm"
                ):
                    falls.append(base - self._measure())
        return falls

    def _measure(self) -> float:
        with evaluating(self.model):
            return self.metric(self.model, run_once(self.model, self.batch)[0]).item()


def _all_but(
    hidden_head: int, query: int, key: int, _: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor
) -> Tensor:
    return ((head != hidden_head) | (q_idx != query)) | (kv_idx != key)


@dataclass(frozen=True, repr=False, eq=False)
class Attribution(Summarized):
    """Estimates of how far `metric`, in nats, would fall without each edge, head or token."""

    metric: float
    _effects: Effects
    _heads: pd.DataFrame
    _answer: Answer
    _answer_in_words: str
    _knockouts: Knockouts
    _scans: dict[int, tuple[pd.DataFrame, Tensor]] = field(default_factory=dict)

    def effects(
        self,
        layer: int,
        head: int,
        rows: object = EVERYTHING,
        cols: object = EVERYTHING,
        *,
        max_bytes: int = 2**31,
    ) -> Tensor:
        """The effect of hiding each key in `cols` from each query in `rows`, shaped as by `trace.weights`.

        An edge that holds all of its query's weight gets 0.
        """
        return self._effects.weights(layer, head, rows, cols, max_bytes=max_bytes)

    def edges(self, n: int = 20) -> pd.DataFrame:
        """The `n` edges with the largest effects of either sign, the largest first."""
        return self._scan(n := check_integer("n", n, high=MOST_EDGES))[0].head(n).copy()

    def heads(self) -> pd.DataFrame:
        """A row for each head, with the effect of setting its output to zero."""
        return self._heads.copy()

    def tokens(self) -> pd.DataFrame:
        """A row for each position, with the effect of lowering its scores by 1 in every head, to first order."""
        return pd.DataFrame({"effect": self._scan(1)[1].tolist()}).reset_index(names="position")

    def confirm(self, n: int = 10) -> pd.DataFrame:
        """`edges(n)`, with the fall that is `measured` when each is really hidden. That takes a pass for each."""
        edges, knockouts = self.edges(n), self._knockouts
        return edges.assign(
            measured=all_or_nothing(knockouts.falls)(knockouts.model, edges, self.metric)
        )

    def view(self, tokenizer: PreTrainedTokenizerBase | None = None) -> AttentionView:
        """Make a trace's figures and its explorer, with effects in place of weights. It opens on the strongest edge."""
        view, strongest = self._effects.view(tokenizer), self.edges(1)[EDGE[:4]].to_numpy().tolist()
        marks = {name: at for name, at in view.marks.items() if at != self._answer.start}
        marks["answer"] = self._answer.start
        answer = self._answer_in_words if tokenizer is None else self._answer.describe(tokenizer)
        caption = (
            f"Estimated effects on {answer}, a metric of {self.metric:.3g} nats. {view.caption}"
        )
        labels = {"effect": "effect of the head (nats)"}
        view = replace(view, scores=self.heads, labels=labels, quantity="effect", signed=True)
        return replace(view, marks=marks, caption=caption, opening=next(iter(strongest), None))

    def _scan(self, count: int) -> tuple[pd.DataFrame, Tensor]:
        if count > max(self._scans, default=0):
            self._scans[max(count, EDGES_KEPT)] = self._effects.scan(max(count, EDGES_KEPT))
        return self._scans[max(self._scans)]

    def _summary(self) -> tuple[str, dict[str, object]]:
        strongest = self._heads.loc[self._heads["effect"].abs().nlargest(3).index].itertuples(
            index=False
        )
        return f"Attribution of a metric of {self.metric:.3g} nats", {
            "model": self._effects._made_by,
            "text": f"{self._effects._length:,} tokens, with the answer from position {self._answer.start:,}",
            "answer": self._answer_in_words,
            "strongest heads": ", ".join(
                f"{layer}.{head} ({effect:+.2g})" for layer, head, effect in strongest
            ),
            "methods": "edges, heads, tokens, effects, confirm, view",
        }
