"""`trace`: run a model once, and keep its rotated queries and keys."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall
from kit.attention.interface import attention_state
from kit.model.changes import all_or_nothing
from kit.model.layers import Layer
from kit.model.rope import RopeLayout
from kit.model.tokens import real_tokens, token_positions, with_positions
from kit.tracing.description import Description, describe
from kit.tracing.inputs import Inputs, Traceable, checked_inputs
from kit.tracing.recording import record
from kit.tracing.result import Trace
from kit.tracing.trace_file import read_fields
from kit.writing import PathLike


@all_or_nothing
def trace(
    model: nn.Module,
    input_ids: Traceable,
    *,
    layers: int | Iterable[int] | None = None,
    values: bool = False,
) -> Trace:
    """Run `model` once, with its patches, and keep what is needed to look at its attention.

    The trace keeps the attention calls that ran, so its weights follow every patch. A user's own
    attention function is refused if it gives another output than those weights would. The model
    is left as it was.

    Args:
        model: A transformers decoder, with any patches.
        input_ids: Token ids [T] or [B, T], a tokenizer's output, a result of `generate`, or a list
            of one of these. A generation is traced together with its prompt.
        layers: The layers to keep, by default all that have attention. The pass stops after the
            last of them.
        values: Whether to multiply each weight by the norm of what its key adds to the layer's
            output.

    Returns:
        A trace, which computes weights on demand, in memory linear in length.

    Example:
        >>> trace = kit.trace(model, ids)
        >>> trace.weights(layer=1, head=0).shape
        torch.Size([64, 64])
        >>> trace.head_scores().nlargest(3, "previous")
        >>> trace.view(tokenizer).shade(layer=1, head=0, query=-1)
    """
    described = describe(model, layers)
    inputs = checked_inputs(described, input_ids)
    calls, norms = record(described, inputs.batch, values=values, stops_early=layers is not None)
    return new_trace(described, inputs, calls, norms)


def load_trace(path: PathLike) -> Trace:
    """Read a file that `trace.save` wrote, onto the CPU. It needs no model.

    A file that is damaged, or that holds something else, is refused.

    Args:
        path: The file that was given to `trace.save`.

    Example:
        >>> kit.trace(model, ids).save("trace.safetensors")
        >>> kit.load_trace("trace.safetensors").head_scores()
    """
    saved = read_fields(path)
    input_ids = saved.pop("input_ids")
    return Trace(input_ids, **{f"_{name}": value for name, value in saved.items()})


def new_trace(
    described: Description,
    inputs: Inputs,
    calls: Mapping[int, AttentionCall],
    norms: Mapping[int, Tensor],
) -> Trace:
    ids = inputs.batch["input_ids"].to("cpu", copy=True)
    positions = token_positions(with_positions(described.model, inputs.batch))
    positions = positions.to("cpu", copy=True).expand_as(ids)
    return Trace(
        input_ids=ids,
        _real=real_tokens(inputs.batch).cpu(),
        _positions=positions,
        _layers=calls,
        _depth=described.depth,
        _ropes=_plain_ropes(described.layers, positions),
        _norms=norms,
        _marks=inputs.marks(described.trained_length),
        _made_by=described.caption,
    )


def _plain_ropes(layers: list[Layer], positions: Tensor) -> dict[int, tuple[RopeLayout, Tensor]]:
    """The layout and the frequencies [B, pairs] of each layer whose rotation is a plain one."""
    ropes = {}
    for layer in layers:
        own_rope = attention_state(layer.attention).kernels.own_rope
        if layer.heads.layout is not None and own_rope is None:
            # Under dynamic scaling, each text has frequencies of its own.
            frequencies = [layer.frequencies(int(row.max()) + 1).cpu() for row in positions]
            ropes[layer.index] = layer.heads.layout, torch.stack(frequencies)
    return ropes
