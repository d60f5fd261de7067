"""Recording the attention calls of one forward pass, and the norms of their values."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall
from kit.attention.interface import STATE, attention_state
from kit.attention.run import run_with_lse
from kit.errors import KitError
from kit.model.changes import Attribute, entered, post_hooks
from kit.model.layers import Layer
from kit.model.precision import rounding_of_scores, warn_of_rounding
from kit.model.run_once import run_once
from kit.model.tokens import restarts
from kit.tracing.description import Description
from kit.tracing.kept_call import kept
from kit.tracing.value_norms import ValueNorms

ROWS_CHECKED = 16
# It is given a layer, its call, and a function that runs the call. It returns the edited output.
Observer = Callable[[Layer, AttentionCall, Callable[[], Tensor]], Tensor]


class _Recorded(Exception):
    """Ends a forward pass whose later layers nobody asked for."""


def record(
    described: Description, batch: Mapping[str, Tensor], *, values: bool, stops_early: bool
) -> tuple[dict[int, AttentionCall], dict[int, Tensor]]:
    """The call that each chosen layer ran, and with `values` the result of its `ValueNorms`."""
    layers = described.layers
    last = layers[-1]
    calls = {}
    watchers = {layer.index: ValueNorms(layer.attention) for layer in layers} if values else {}
    packed = bool(restarts(batch).any())
    if packed:  # transformers keeps packed texts apart only where it is given no mask
        batch = {name: value for name, value in batch.items() if name != "attention_mask"}

    def observe(layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        call = causal_call(layer, call, batch)
        if packed and call.parts[0].spans is None:
            name = type(described.decoder).__name__
            raise KitError(f"{name} attends across packed texts. Pass them as a list.")
        # The weights of a gated family's eager attention ignore its learned sinks.
        shown = replace(call, sinks=None) if layer.heads.gated else call
        must_run = values or has_own_attention(layer) or call.row_mods or call.output_mods
        if stops_early and layer is last and not (must_run or _is_on_triton(layer)):
            calls[layer.index] = kept(shown)
            raise _Recorded
        out, lse = attended(layer, call, run)
        calls[layer.index] = kept(shown, lse=lse)
        _check_explained(layer, call, out)
        edited = call.edit_output(out)
        if values and not layer.heads.gated:
            watchers[layer.index].after_attention(call, out, edited)
        return edited

    stop_after = [last.module] if last.index < described.depth - 1 else []
    watching = (watcher.watch() for watcher in watchers.values())
    with suppress(_Recorded), post_hooks(stop_after, _stop), entered(*watching):
        run_once(described.model, batch, observing(layers, observe))
    warn_of_coarse_scores(calls)
    return calls, {index: watcher.result() for index, watcher in watchers.items()}


def attended(
    layer: Layer, call: AttentionCall, run: Callable[[], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The output of `run`, with the log-sum-exp if the layer's statistics are to be fused."""
    if not _is_on_triton(layer) or call.kernel_obstacle is not None:
        return run(), None
    return run_with_lse(call, attention_state(layer.attention).kernels)


def _is_on_triton(layer: Layer) -> bool:
    return attention_state(layer.attention).kernels.translates


def _stop(module: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> None:
    raise _Recorded


def observing(layers: list[Layer], observe: Observer) -> list[Attribute]:
    """The attributes that make `observe` the observer of each of `layers`."""
    attributes: list[Attribute] = []
    for layer in layers:
        state = replace(attention_state(layer.attention), observer=partial(observe, layer))
        attributes.append((layer.attention, STATE, state))
    return attributes


def causal_call(layer: Layer, call: AttentionCall, batch: Mapping[str, Tensor]) -> AttentionCall:
    """`call`, checked to be causal attention among the tokens of `batch`."""
    if layer.heads.sparse:  # its own mask, which holds the keys that it chose, is causal too
        seen = None if call.dense_mask is None else call.dense_mask == 0
        call = replace(call, causal=True, dense_mask=seen)
    if not call.causal:
        raise KitError(
            "This needs causal attention. Padding may be on the left or the right, but not inside."
        )
    if call.q.shape[2] != batch["input_ids"].shape[1]:
        raise KitError(
            "This does not support a model that adds tokens of its own, such as a tuned prompt."
        )
    return call


def warn_of_coarse_scores(calls: Mapping[int, AttentionCall]) -> None:
    rounding = {index: rounding_of_scores(call) for index, call in calls.items()}
    warn_of_rounding(rounding, calls[min(calls)].q.dtype)


def has_own_attention(layer: Layer) -> bool:
    """Whether a user's function attends in `layer`."""
    return attention_state(layer.attention).kernels.own_attention is not None


def _check_explained(layer: Layer, call: AttentionCall, out: Tensor) -> None:
    if has_own_attention(layer) and not explains(call, out):
        raise KitError(
            f"In layer {layer.index}, your attention function gives another output than the traced "
            "weights would, so a trace cannot show what it does. Trace other layers with layers=, "
            "or make the change with kit.edit_attention, which a trace follows."
        )


def explains(call: AttentionCall, out: Tensor) -> bool:
    """Whether the call's weights give `out`, to within rounding, in a few rows of every head."""
    batch, heads, length, _ = out.shape
    queries = torch.linspace(length - 1, 0, ROWS_CHECKED).round().long().unique().to(out.device)
    rounding = max(4 * torch.finfo(out.dtype).eps, 1e-3)
    for row in range(batch):
        for head in range(heads):
            scores = call.scores(row, slice(head, head + 1), queries)[0]
            v = call.v[row, call.kv_head(head)].float()
            weights = scores.softmax(dim=-1)[:, -len(v) :]
            # Large scores lose digits even in fp32.
            lost = 8 * torch.finfo(torch.float32).eps * scores.amax(dim=1).abs()
            allowed = (rounding + lost) * (weights @ v.abs()).amax(dim=1)
            error = (out[row, head, queries] - weights @ v).abs().amax(dim=1)
            sees_a_key = weights.any(dim=1)  # any other query may give anything
            if not (error <= allowed)[sees_a_key].all():
                return False
    return True
