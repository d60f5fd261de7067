"""Recording the attention calls of one forward pass, and the norms of their values."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall
from kit.attention.interface import STATE, attention_state
from kit.errors import KitError
from kit.model.changes import Attribute, entered, post_hooks
from kit.model.layers import Layer
from kit.model.parts import layer_stack
from kit.model.precision import rounding_of_scores, warn_of_rounding
from kit.model.run_once import run_once
from kit.model.tokens import restarts
from kit.tracing.kept_call import kept
from kit.tracing.value_norms import ValueNorms

ROWS_CHECKED = 16


class _Recorded(Exception):
    """Ends a forward pass whose later layers nobody asked for."""


def _stop(*_: object) -> None:
    raise _Recorded


def causal_call(layer: Layer, call: AttentionCall, batch: Mapping[str, Tensor]) -> AttentionCall:
    """`call`, checked to be causal attention among the tokens of `batch`."""
    if layer.heads.sparse:  # its own mask, which holds the keys that it chose, is causal too
        call = replace(
            call, causal=True, dense_mask=None if call.dense_mask is None else call.dense_mask == 0
        )
    if not call.causal:
        raise KitError(
            "This needs causal attention. Padding may be on the left or the right, but not inside."
        )
    if call.q.shape[2] != batch["input_ids"].shape[1]:
        raise KitError(
            "This does not support a model that adds tokens of its own, such as a tuned prompt."
        )
    return call


def observing(layers: list[Layer], observe: Callable[..., Tensor]) -> list[Attribute]:
    """The attributes that make `observe(layer, call, run)` the observer of each of `layers`."""
    return [
        (
            layer.attention,
            STATE,
            replace(attention_state(layer.attention), observer=partial(observe, layer)),
        )
        for layer in layers
    ]


def record(
    model: nn.Module,
    batch: Mapping[str, Tensor],
    wanted: list[Layer],
    *,
    values: bool,
    stops_early: bool,
) -> tuple[dict[int, AttentionCall], dict[int, Tensor]]:
    """The call that each of `wanted` ran, and with `values` their `ValueNorms`."""
    calls = {}
    watchers = {layer.index: ValueNorms(layer.attention) for layer in wanted if values}
    if packed := bool(
        restarts(batch).any()
    ):  # transformers keeps packed texts apart only where it is given no mask
        batch = {name: value for name, value in batch.items() if name != "attention_mask"}

    def observe(layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        call, has_own = (
            causal_call(layer, call, batch),
            attention_state(layer.attention).kernels.own_attention,
        )
        if packed and call.parts[0].spans is None:
            raise KitError(
                f"{type(layer.decoder).__name__} attends across packed texts. Pass them as a list."
            )
        # The weights of a gated family's eager attention ignore its sinks.
        shown = replace(call, sinks=None) if layer.heads.gated else call
        if (
            layer is wanted[-1]
            and stops_early
            and not (has_own or values or call.row_mods or call.output_mods)
        ):
            calls[layer.index] = kept(shown)
            raise _Recorded
        out = run()
        calls[layer.index] = kept(shown)
        if has_own and not explains(call, out):
            raise KitError(
                f"In layer {layer.index}, your attention function gives another output than the traced "
                "weights would, so a trace cannot show what it does. Trace other layers with layers=, "
                "or make the change with kit.edit_attention, which a trace follows."
            )
        edited = call.edit_output(out)
        if values and not layer.heads.gated:
            watchers[layer.index].after_attention(call, out, edited)
        return edited

    last = {wanted[-1].module} - {layer_stack(model)[-1]}
    watching = (watcher.watch() for watcher in watchers.values())
    with suppress(_Recorded), post_hooks(last, _stop), entered(*watching):
        run_once(model, batch, observing(wanted, observe))
    warn_of_rounding(
        {index: rounding_of_scores(call) for index, call in calls.items()},
        calls[wanted[0].index].q.dtype,
    )
    return calls, {index: watcher.result() for index, watcher in watchers.items()}


def explains(call: AttentionCall, out: Tensor) -> bool:
    """Whether the call's weights give `out`, to within rounding, in a few rows of every head."""
    batch, heads, length, _ = out.shape
    queries = torch.linspace(length - 1, 0, ROWS_CHECKED).round().long().unique().to(out.device)
    rounding = max(4 * torch.finfo(out.dtype).eps, 1e-3)
    for row in range(batch):
        for head in range(heads):
            scores, v = (
                call.scores(row, slice(head, head + 1), queries)[0],
                call.v[row, call.kv_head(head)].float(),
            )
            weights = scores.softmax(dim=-1)[:, -len(v) :]
            # Large scores lose digits even in fp32. A query that sees no key may give anything.
            lost = 8 * torch.finfo(torch.float32).eps * scores.amax(dim=1).abs()
            allowed = (rounding + lost) * (weights @ v.abs()).amax(dim=1)
            error = (out[row, head, queries] - weights @ v).abs().amax(dim=1)
            if not (error <= allowed)[weights.any(dim=1)].all():
                return False
    return True
