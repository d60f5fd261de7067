"""Recording the attention calls of one forward pass, and the norms of their values."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall
from kit.attention.interface import STATE, attention_state
from kit.errors import KitError, KitWarning
from kit.model.changes import Attribute, entered, post_hooks
from kit.model.layers import Layer
from kit.model.parts import layer_stack
from kit.probes.loss import run_once
from kit.probes.precision import rounding_of_scores, warn_of_rounding

ROWS_CHECKED = 16
# Large enough that a bias does not swallow the digits of a half-precision weight.
PROBE_SIZE = 16.0
PROJECTED_ROWS = 64
# A quantized projection rounds its input, so it is linear only to a few percent.
LINEAR_WITHIN = 0.1


class _Recorded(Exception):
    """Ends a forward pass whose later layers nobody asked for."""


def _stop(*_: object) -> None:
    raise _Recorded


def record(
    model: nn.Module, batch: Mapping[str, Tensor], wanted: list[Layer], *, values: bool, stops_early: bool
) -> tuple[dict[int, AttentionCall], dict[int, Tensor]]:
    """The call that each of `wanted` ran, and with `values` their `ValueNorms`."""
    calls, differing = {}, []
    watchers = {layer.index: ValueNorms(layer.attention) for layer in wanted if values}

    def observe(layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        if layer.heads.sparse:  # its own mask, which holds the keys that it chose, is causal too
            call = replace(call, causal=True, dense_mask=None if call.dense_mask is None else call.dense_mask == 0)
        if not call.causal:
            raise KitError("trace needs causal attention. Padding may be on the left or the right, but not inside.")
        if call.q.shape[2] != batch["input_ids"].shape[1]:
            raise KitError("trace does not support a model that adds tokens of its own, such as a tuned prompt.")
        gated = layer.heads.gated  # the weights of such a family's eager attention ignore its sinks
        calls[layer.index] = _to_keep(replace(call, sinks=None) if gated else call)
        own_function = attention_state(layer.attention).kernels.own_attention
        if layer is wanted[-1] and stops_early and own_function is None and not values:
            raise _Recorded
        out = run()
        if own_function is not None and not _explains(call, out):
            differing.append(layer.index)
        if values and not gated:
            watchers[layer.index].after_attention(call, call.edit_output(out))
        return out

    def observed(layer: Layer) -> Attribute:
        return layer.attention, STATE, replace(attention_state(layer.attention), observer=partial(observe, layer))

    last = {wanted[-1].module} - {layer_stack(model)[-1]}
    watching = (post_hooks(watcher.attention.children(), watcher.after_child) for watcher in watchers.values())
    with suppress(_Recorded), post_hooks(last, _stop), entered(*watching):
        run_once(model, batch, list(map(observed, wanted)))
    warn_of_rounding({index: rounding_of_scores(call) for index, call in calls.items()}, calls[wanted[0].index].q.dtype)
    if differing:
        message = (
            f"In layers {differing}, your attention function gives another output than the traced weights would. The "
            "trace does not show what it does to the scores. kit.edit_attention makes edits that a trace follows."
        )
        warnings.warn(message, KitWarning, stacklevel=4)
    return calls, {index: watcher.result() for index, watcher in watchers.items()}


def _to_keep(call: AttentionCall) -> AttentionCall:
    """Views would keep whole projections alive, and the sinks are a parameter that training changes."""
    parts = tuple(replace(part, q=part.q.contiguous(), k=part.k.contiguous()) for part in call.parts)
    sinks = None if call.sinks is None else call.sinks.detach().clone()
    return replace(call, parts=parts, v=call.v[..., :0].clone(), sinks=sinks, q_start=0, k_start=0, output_mods=())


def _explains(call: AttentionCall, out: Tensor) -> bool:
    """Whether the call's weights give `out`, to within rounding, in a few rows of every head."""
    batch, heads, length, _ = out.shape
    queries = torch.linspace(length - 1, 0, ROWS_CHECKED).round().long().unique().to(out.device)
    rounding = max(4 * torch.finfo(out.dtype).eps, 1e-3)
    for row in range(batch):
        for head in range(heads):
            scores, v = call.scores(row, head, queries), call.v[row, call.kv_head(head)].float()
            weights = scores.softmax(dim=-1)[:, -len(v) :]
            # Large scores lose digits even in fp32. A query that sees no key may give anything.
            lost = 8 * torch.finfo(torch.float32).eps * scores.amax(dim=1).abs()
            allowed = (rounding + lost) * (weights @ v.abs()).amax(dim=1)
            error = (out[row, head, queries] - weights @ v).abs().amax(dim=1)
            if not (error <= allowed)[weights.any(dim=1)].all():
                return False
    return True


class ValueNorms:
    """The norm of what each key's value adds to a layer's output, after Kobayashi et al. (2020).

    An attention layer's output is a sum over heads and keys of weight * (value @ that head's rows of the output
    projection). A sink has a large weight, but a tiny vector to multiply it by.

    This watches one attention module, whose output projection is the first child to run after the attention itself.
    """

    def __init__(self, attention: nn.Module) -> None:
        self.attention = attention
        self._pending: tuple[AttentionCall, Tensor] | None = None
        self._norms: Tensor | None = None

    def after_attention(self, call: AttentionCall, out: Tensor) -> None:
        self._pending = call, out

    def after_child(self, child: object, _: object, projected: object) -> None:
        """A forward hook for each child of the attention module."""
        if self._pending is None:
            return
        (call, out), self._pending = self._pending, None
        attended = out[:, :, -PROJECTED_ROWS:].transpose(1, 2).flatten(2)
        if (matrix := _as_matrix(child, attended, projected)) is not None:
            self._norms = _norms(call, matrix.unflatten(0, (out.shape[1], -1)))

    def result(self) -> Tensor:
        """[B, H, T] in fp32."""
        if self._norms is None:
            raise KitError(
                f"values=True needs attention that goes straight into a linear output projection. "
                f"{type(self.attention).__name__} has a gate, a norm or something else between them, so what a key "
                "adds depends on more than its value. Trace this model without values=True."
            )
        return self._norms


def _as_matrix(child: Any, attended: Tensor, projected: Any) -> Tensor | None:
    """The [H * Dv, hidden] matrix by which `child` turned `attended` into `projected`, if there is one.

    Calling the module finds it whatever holds the weights: a Conv1D, a quantized layer or a LoRA wrapper.
    """
    width = attended.shape[-1]
    probes = PROBE_SIZE * torch.eye(width + 1, width, dtype=attended.dtype, device=attended.device)
    try:
        outputs = child(probes[None])[0].float()
    except (RuntimeError, TypeError):  # it takes something other than the heads' joined outputs
        return None
    bias, actual = outputs[-1], projected.reshape(len(attended), -1, outputs.shape[-1])[:, -PROJECTED_ROWS:]
    matrix = (outputs[:-1] - bias) / PROBE_SIZE
    expected = attended.float() @ matrix
    rounding = torch.finfo(attended.dtype).eps * actual.float().norm()
    return matrix if (expected + bias - actual).norm() <= LINEAR_WITHIN * expected.norm() + rounding else None


def _norms(call: AttentionCall, matrices: Tensor) -> Tensor:
    """`matrices` is [H, Dv, hidden]. Their Gram matrices give the norms with no [T, hidden] for each head."""
    norms = []
    # What the steps on the output multiply each head by, which is 0 for an ablated head.
    gains = call.edit_output(matrices.new_ones(1, len(matrices), 1, call.v.shape[3])).mean(dim=3)[0]
    for head, gram in enumerate(matrices @ matrices.mT):
        v = call.v[:, call.kv_head(head), call.prefix :].float()
        norms.append(((v @ gram) * v).sum(dim=-1).clamp(min=0).sqrt() * gains[head].abs())
    return torch.stack(norms, dim=1)
