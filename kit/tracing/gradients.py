"""The forward and backward pass of an attribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.errors import KitError
from kit.internals import in_backward_pass
from kit.model.changes import evaluating, snapshot, temporarily
from kit.model.layers import Layer
from kit.model.lm_head import check_plain_head, logits_head
from kit.model.parts import find_outer
from kit.model.quantized import keep_nf4_layout
from kit.model.rope import exact_rope_attributes
from kit.model.run_once import on_kit_attention, run_once
from kit.tracing.answer import Answer
from kit.tracing.description import Description
from kit.tracing.fused_call import FusedCall
from kit.tracing.kept_call import kept
from kit.tracing.recomputing import recomputing
from kit.tracing.recording import (
    attended,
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


class _Probe(NamedTuple):
    """Two leaves of the graph at one attention call. They change nothing, and hold no output.

    To first order, the gradient at a head's factor is how far the metric falls without that head.
    """

    layer: int
    zeros: Tensor  # added to the output [1, H, T, Dv], before the steps on it
    factors: Tensor  # [H, 1, 1]: ones, by which the output is multiplied after those steps


@dataclass
class _Recorder:
    batch: Mapping[str, Tensor]
    calls: dict[int, AttentionCall] = field(default_factory=dict)
    probes: list[_Probe] = field(default_factory=list)

    def observe(self, layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        call = causal_call(layer, call, self.batch)
        out, lse = attended(layer, call, run)
        zeros = out.new_zeros(()).expand_as(out).requires_grad_()
        factors = torch.ones(out.shape[1], 1, 1, device=out.device, requires_grad=True)
        if not in_backward_pass():  # or else the layer is running again
            self._keep(layer, call, out, lse)
            self.probes.append(_Probe(layer.index, zeros, factors))
        edited = call.edit_output(out + zeros)
        return (edited * factors).to(edited.dtype)

    @torch.no_grad()
    def _keep(self, layer: Layer, call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
        if has_own_attention(layer) and not explains(call, out):
            raise KitError(
                "attribute cannot follow what your attention function does to the scores. "
                "Use edit_attention."
            )
        # Differential attention calls twice, with the same weights on two halves of the values.
        if layer.index in self.calls:
            call = replace(call, v=torch.cat([self.calls[layer.index].v, call.v], dim=3))
        self.calls[layer.index] = kept(call, lse=lse, with_values=True)


def differentiate(described: Description, batch: Mapping[str, Tensor], answer: Answer) -> Gradients:
    """Call this inside an `all_or_nothing` function, which restores the model after an error."""
    model = described.model
    keep_nf4_layout(model)
    restore = snapshot(model)
    # Or each layer would save its input, for gradients that nobody wants.
    model.requires_grad_(False)
    recorder = _Recorder(batch)
    observers = observing(described.layers, recorder.observe)
    attributes = [*observers, *recomputing(described, batch["input_ids"].shape[1])]
    hidden, own_logits = run_once(model, batch, attributes, gradients=True)
    with evaluating(model):
        check_plain_head(find_outer(model), logits_head(model), hidden, own_logits)
        with torch.enable_grad():
            metric = answer.metric(model, hidden)
        # A layer that runs again must find the model as `run_once` had it.
        with temporarily([*exact_rope_attributes(model), *observers]), on_kit_attention(model):
            at_zeros, at_factors = _backward(metric, recorder.probes)
    restore()
    for call in recorder.calls.values():
        if isinstance(call, FusedCall):  # a layer that ran again has called its edits again
            call.unchanged_parts()

    heads = _head_effects(recorder.probes, at_factors)
    warn_of_coarse_scores(recorder.calls)
    at_outputs: dict[int, Tensor] = {}
    for probe, (gradient,) in zip(recorder.probes, at_zeros, strict=True):
        if probe.layer in at_outputs:
            gradient = torch.cat([at_outputs[probe.layer], gradient], dim=2)
        at_outputs[probe.layer] = gradient
    return Gradients(metric.item(), recorder.calls, at_outputs, heads)


def _backward(
    metric: Tensor, probes: list[_Probe]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The gradients at each probe's zeros, and those at each one's factors."""
    zeros = [probe.zeros for probe in probes]
    factors = [probe.factors for probe in probes]
    try:
        gradients = torch.autograd.grad(metric, zeros + factors, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise KitError(
            f"attribute needs a backward pass, which this model does not allow: {error!s:.200}"
        ) from error
    return gradients[: len(zeros)], gradients[len(zeros) :]


def _head_effects(probes: list[_Probe], at_factors: tuple[Tensor, ...]) -> pd.DataFrame:
    by_layer: dict[int, Tensor] = {}
    for probe, gradient in zip(probes, at_factors, strict=True):
        by_layer[probe.layer] = gradient.flatten() + by_layer.get(probe.layer, 0)
    rows = []
    for layer, effects in by_layer.items():
        rows += [(layer, head, effect) for head, effect in enumerate(effects.tolist())]
    table = pd.DataFrame(rows, columns=["layer", "head", "effect"])
    if not np.isfinite(table["effect"]).all():
        raise KitError(
            'The gradient of the answer is not finite. Load the model with dtype="float32".'
        )
    return table
