"""The forward and backward pass of an attribution."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.errors import KitError
from kit.model.changes import evaluating, snapshot
from kit.model.layers import Layer
from kit.model.lm_head import check_plain_head, logits_head
from kit.model.parts import find_outer
from kit.model.quantized import keep_nf4_layout
from kit.model.run_once import run_once
from kit.tracing.answer import Answer
from kit.tracing.description import Description
from kit.tracing.kept_call import kept
from kit.tracing.recording import (
    causal_call,
    explains,
    has_own_attention,
    observing,
    warn_of_coarse_scores,
)


@dataclass(frozen=True)
class Gradients:
    metric: float
    calls: dict[int, AttentionCall]  # with their values
    at_outputs: dict[int, Tensor]  # the metric's gradient at each layer's heads, [H, T, Dv]
    heads: pd.DataFrame  # the effect of each


class _Output(NamedTuple):
    """What one attention call gave [1, H, T, Dv], before and after the steps on the output."""

    layer: int
    plain: Tensor
    edited: Tensor


def differentiate(described: Description, batch: Mapping[str, Tensor], answer: Answer) -> Gradients:
    """Call this inside an `all_or_nothing` function, which restores the model after an error."""
    model = described.model
    keep_nf4_layout(model)
    restore = snapshot(model)
    # Or each layer would save its input, for gradients that nobody wants.
    model.requires_grad_(False)
    metric, calls, outputs = _forward(described, batch, answer)
    at_plain, at_edited = _backward(metric, outputs)
    restore()

    heads = _head_effects(outputs, at_edited)
    warn_of_coarse_scores(calls)
    pieces = defaultdict(list)
    for output, gradient in zip(outputs, at_plain, strict=True):
        pieces[output.layer].append(gradient[0])
    at_outputs = {layer: torch.cat(of_layer, dim=2) for layer, of_layer in pieces.items()}
    return Gradients(metric.item(), calls, at_outputs, heads)


def _forward(
    described: Description, batch: Mapping[str, Tensor], answer: Answer
) -> tuple[Tensor, dict[int, AttentionCall], list[_Output]]:
    calls: dict[int, AttentionCall] = {}
    outputs = []

    def observe(layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        call = causal_call(layer, call, batch)
        out = _tracked(run())
        if has_own_attention(layer) and not explains(call, out):
            raise KitError(
                "attribute cannot follow what your attention function does to the scores. "
                "Use edit_attention."
            )
        # Differential attention calls twice, with the same weights on two halves of the values.
        v = torch.cat([calls[layer.index].v, call.v], dim=3) if layer.index in calls else call.v
        calls[layer.index] = kept(replace(call, v=v), with_values=True)
        edited = _tracked(call.edit_output(out))
        outputs.append(_Output(layer.index, out, edited))
        return edited

    model = described.model
    observers = observing(described.layers, observe)
    hidden, own_logits = run_once(model, batch, observers, gradients=True)
    with evaluating(model):
        check_plain_head(find_outer(model), logits_head(model), hidden, own_logits)
        with torch.enable_grad():
            return answer.metric(model, hidden), calls, outputs


def _tracked(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_().clone()


def _backward(
    metric: Tensor, outputs: list[_Output]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The gradients at each plain output, and those at each edited one."""
    plain = [output.plain for output in outputs]
    edited = [output.edited for output in outputs]
    try:
        gradients = torch.autograd.grad(metric, plain + edited, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise KitError(
            f"attribute needs a backward pass, which this model does not allow: {error!s:.200}"
        ) from error
    return gradients[: len(plain)], gradients[len(plain) :]


def _head_effects(outputs: list[_Output], at_edited: tuple[Tensor, ...]) -> pd.DataFrame:
    """To first order, how far the metric falls when a head's output is set to zero."""
    by_layer: dict[int, Tensor] = {}
    for output, gradient in zip(outputs, at_edited, strict=True):
        effects = (gradient.float() * output.edited.detach()).sum(dim=(0, 2, 3))
        by_layer[output.layer] = effects + by_layer.get(output.layer, 0)
    rows = []
    for layer, effects in by_layer.items():
        rows += [(layer, head, effect) for head, effect in enumerate(effects.tolist())]
    table = pd.DataFrame(rows, columns=["layer", "head", "effect"])
    if not np.isfinite(table["effect"]).all():
        raise KitError(
            'The gradient of the answer is not finite. Load the model with dtype="float32".'
        )
    return table
