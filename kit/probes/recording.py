"""Recording the attention calls of one forward pass."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.errors import KitError, KitWarning
from kit.model.layers import Layer, attention_layers, blocks_of
from kit.model.positions import token_positions, with_positions
from kit.probes.forward_pass import run_once
from kit.probes.pair_scores import Rotation
from kit.probes.value_norms import ValueNorms

ROWS_CHECKED = 16


class _Recorded(Exception):
    """Ends a forward pass whose later layers nobody asked for."""


def _stop(*_: Any) -> None:
    raise _Recorded


def record(
    model: Any, batch: Mapping[str, Tensor], layers: int | Iterable[int] | None, values: bool = False
) -> tuple[dict[int, AttentionCall], dict[int, Rotation], dict[int, Tensor]]:
    """The call that each of `layers` ran, how those layers rotated, and with `values` their `ValueNorms`."""
    wanted, calls, differing = attention_layers(model, layers), {}, []
    watchers = {layer.index: ValueNorms(layer.attention) for layer in wanted if values}

    def observe(layer: Layer, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        if getattr(layer.heads, "sparse", False):  # its own mask, which holds the keys that it chose, is causal too
            call = replace(call, causal=True, dense_mask=None if call.dense_mask is None else call.dense_mask == 0)
        if not call.causal:
            raise KitError("trace needs causal attention. Padding may be on the left or the right, but not inside.")
        if call.q.shape[2] != batch["input_ids"].shape[1]:
            raise KitError("trace does not support a model that adds tokens of its own, such as a tuned prompt.")
        gated = getattr(layer.heads, "gated", False)  # the weights of such a family's eager attention ignore its sinks
        calls[layer.index] = _to_keep(replace(call, sinks=None) if gated else call)
        own_function = getattr(getattr(layer.attention, "_kit_kernels", None), "own_attention", None)
        if layers is not None and layer is wanted[-1] and own_function is None and not values:
            raise _Recorded
        out = run()
        if own_function is not None and not _explains(call, out):
            differing.append(layer.index)
        if values and not gated:
            watchers[layer.index].after_attention(call, out)
        return out

    with suppress(_Recorded), ExitStack() as stack:
        if wanted[-1].block is not blocks_of(model)[-1]:
            stack.enter_context(wanted[-1].block.register_forward_hook(_stop))
        for watcher in watchers.values():
            for child in watcher.attention.children():
                stack.enter_context(child.register_forward_hook(watcher.after_child))
        run_once(model, batch, [(layer.attention, "_kit_observer", partial(observe, layer)) for layer in wanted])
    if differing:
        message = (
            f"In layers {differing}, your attention function gives another output than the traced weights would. The "
            "trace does not show what it does to the scores. kit.edit_attention makes edits that a trace follows."
        )
        warnings.warn(message, KitWarning, stacklevel=4)
    positions = token_positions(with_positions(model, batch)).cpu().expand(len(batch["input_ids"]), -1)
    rotations = {layer.index: rotation for layer in wanted if (rotation := _rotation(layer, positions))}
    return calls, rotations, {index: watcher.result() for index, watcher in watchers.items()}


def _to_keep(call: AttentionCall) -> AttentionCall:
    """Views would keep whole projections alive, and the sinks are a parameter that training changes."""
    parts = tuple(replace(part, q=part.q.contiguous(), k=part.k.contiguous()) for part in call.parts)
    sinks = None if call.sinks is None else call.sinks.detach().clone()
    return replace(call, parts=parts, v=call.v[..., :0].clone(), sinks=sinks, q_start=0, k_start=0)


def _explains(call: AttentionCall, out: Tensor) -> bool:
    """Whether the call's weights give `out`, to within rounding, in a few rows of every head."""
    batch, heads, length, _ = out.shape
    queries = torch.linspace(length - 1, 0, ROWS_CHECKED).round().long().unique().to(out.device)
    rounding = max(4 * torch.finfo(out.dtype).eps, 1e-3)
    for row in range(batch):
        for head in set(range(heads)) - set(call.ablated):
            scores, v = call.scores(row, head, queries), call.v[row, call.kv_head(head)].float()
            weights = scores.softmax(dim=-1)[:, -len(v) :]
            # Large scores lose digits even in fp32. A query that sees no key may give anything.
            lost = 8 * torch.finfo(torch.float32).eps * scores.amax(dim=1).abs()
            allowed = (rounding + lost) * (weights @ v.abs()).amax(dim=1)
            error = (out[row, head, queries] - weights @ v).abs().amax(dim=1)
            if not (error <= allowed)[weights.any(dim=1)].all():
                return False
    return True


def _rotation(layer: Layer, positions: Tensor) -> Rotation | None:
    if layer.heads is None or layer.heads.layout is None or (rotary := layer.rotary) is None:
        return None
    frequencies = [rotary.frequencies(int(row.max()) + 1).cpu() for row in positions]
    return Rotation(positions.clone(), torch.stack(frequencies), layer.heads.layout)
