"""The Triton launchers, made known to autograd and to `torch.compile`.

Only `torch.compile` goes through the ops, whose wrapper takes longer than a short kernel. Any other
call goes straight to the launcher, inside an `autograd.Function` if it needs gradients. An op takes
only tensors and numbers, so edits and score modifiers reach it as handles.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Protocol

import torch
import triton
from torch import Tensor

from kit.errors import KitError
from kit.kernels.arguments import DECODE_QUERIES, Attended, Options, empty_output
from kit.kernels.backward import launch_backward
from kit.kernels.decode import launch_decode
from kit.kernels.launch import (
    HANDLES,
    NO_EDITS,
    SETTINGS,
    Edits,
    Settings,
    launch_settings,
    new_handle,
)
from kit.kernels.prefill import launch_prefill
from kit.kernels.rotary import launch_rope
from kit.kernels.user_functions import needs_gradient

# The fields of `Options` that an op takes as they are: those up to `return_lse`.
Plain = Tensor | str | float | None
# The last arguments of both attention ops: `extra`, three handles, and the plain fields.
Packed = tuple[list[Tensor], int, int, int, *tuple[Plain, ...]]
_PACKED_SCHEMA = (
    "Tensor[] extra, int score_mod, int score_mod_grad, int edits, "
    "Tensor? spans, Tensor? cos, Tensor? sin, Tensor? sinks, str pairing, bool causal, "
    "SymInt? window, SymInt prefix, float scale, float? softcap, bool return_lse"
)
Gradients = tuple[Tensor, Tensor, Tensor, Tensor]  # of q, k and v, and delta
_HANDLES_BY_SOURCE: dict[Callable[..., object], int] = {}


class _Context(Protocol):
    """Autograd's `ctx`, with what the ops keep on it."""

    saved_tensors: tuple[Tensor, ...]
    settings: Settings  # the backward pass runs later, and on a GPU in another thread
    rotation: tuple[str, bool, int]  # rope's pairing, direction and edits
    handles: tuple[int, int, int]
    scalars: list[Plain]

    def save_for_backward(self, *tensors: Plain) -> None: ...


def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, edits: Edits) -> Tensor:
    arguments = x, cos, sin, pairing, False, edits.handle
    if torch.compiler.is_compiling():
        return _rope_op(*arguments)
    return _Rope.apply(*arguments) if needs_gradient(x) else _rotate(*arguments)


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, edits: Edits
) -> tuple[Tensor, Tensor | None]:
    """The output, and its log-sum-exp if `options` ask for it."""
    training = needs_gradient(q, k, v, options.sinks)
    if torch.compiler.is_compiling():
        out, lse = _attention_op(q, k, v, training, *_pack(options, edits))
    elif training:
        out, lse = _Attention.apply(q, k, v, training, *_pack(options, edits))
    else:
        out, lse = _forward(q, k, v, options, edits, training)
    if not options.return_lse:
        return out, None
    return out, lse * math.log(2)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, edits: Edits, training: bool
) -> tuple[Tensor, Tensor | None]:
    if options.score_mod is not None:
        _check_modifiers(options)
    decodes = q.shape[2] <= DECODE_QUERIES and not training and edits.decodes
    launcher = launch_decode if decodes else launch_prefill
    with _running(edits):
        return launcher(q, k, v, options)


def _check_modifiers(options: Options) -> None:
    arguments = ["score", "batch", "head", "position", "key"]
    if options.extra:
        arguments.append("extra")
    for function in (options.score_mod, options.score_mod_grad):
        if function is None:
            continue
        try:
            inspect.signature(function.fn).bind(*arguments)
        except TypeError:
            tensors = "extra tensors" if options.extra else "no extra tensors"
            raise KitError(
                f"{function.__name__} takes {len(function.arg_names)} arguments. In a call with "
                f"{tensors}, it must take ({', '.join(arguments)})."
            ) from None


def _running(edits: Edits) -> AbstractContextManager[None]:
    if edits is NO_EDITS:
        return nullcontext()
    return launch_settings(edits=edits, tiles=edits.tiles or SETTINGS.get().tiles)


def _pack(options: Options, edits: Edits) -> Packed:
    handles = _handle_of(options.score_mod), _handle_of(options.score_mod_grad), edits.handle
    return list(options.extra), *handles, *options[:-3]


def _unpack(packed: Packed) -> tuple[Options, Edits]:
    extra, score_mod, score_mod_grad, edits, *plain = packed
    options = Options._make([*plain, HANDLES[score_mod], HANDLES[score_mod_grad], tuple(extra)])
    return options, HANDLES[edits]


def _handle_of(function: triton.JITFunction | None) -> int:
    source = None if function is None else function.fn
    # Where there is a GPU, the compiler cannot look into a Triton function, and breaks the graph
    # at this test.
    return _handle_of_source(source) if isinstance(source, FunctionType) else 0


@torch.compiler.assume_constant_result
def _handle_of_source(function: Callable[..., object]) -> int:
    """torch 2.11's compiler can pass a plain function out of its graph, but not a Triton one."""
    if function not in _HANDLES_BY_SOURCE:
        _HANDLES_BY_SOURCE[function] = new_handle(triton.jit(function))
    return _HANDLES_BY_SOURCE[function]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, inverse: bool, edits: int) -> Tensor:
    with _running(HANDLES[edits]):
        return launch_rope(x, cos, sin, pairing, inverse)


def _save_rope(
    ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, str, bool, int], output: Tensor
) -> None:
    _, cos, sin, pairing, inverse, edits = inputs
    ctx.save_for_backward(cos, sin)
    ctx.rotation = pairing, inverse, edits
    ctx.settings = SETTINGS.get()


def _rope_gradient(
    rotate: Callable[..., Tensor], ctx: _Context, d_out: Tensor
) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    pairing, inverse, edits = ctx.rotation
    with launch_settings(**vars(ctx.settings)):
        d_x = rotate(d_out, cos, sin, pairing, not inverse, edits)
    return d_x, None, None, None, None, None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, *inputs: *tuple[Tensor, Tensor, Tensor, str, bool, int]) -> Tensor:
        out = _rotate(*inputs)
        _save_rope(ctx, inputs, out)
        return out

    @staticmethod
    def backward(ctx: _Context, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return _rope_gradient(_Rope.apply, ctx, d_out)


_rope_op = torch.library.custom_op("kit::rope", _rotate, mutates_args=())
_rope_op.register_fake(lambda x, *_: torch.empty_like(x))
_rope_op.register_autograd(partial(_rope_gradient, _rope_op), setup_context=_save_rope)


def _attend(q: Tensor, k: Tensor, v: Tensor, training: bool, *packed: *Packed) -> Attended:
    """The second result is the base-2 log-sum-exp. It is left unwritten if nothing needs it."""
    options, edits = _unpack(packed)
    out, lse = _forward(q, k, v, options, edits, training)
    if lse is None:
        lse = _empty_lse(q)
    return out, lse


def _empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32)


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    *packed: *Packed,
) -> Gradients:
    options, edits = _unpack(packed)
    # These are raised here because torch.compile traces the backward pass even if it never runs.
    if options.score_mod is not None and options.score_mod_grad is None:
        raise KitError(
            "Attention with a score_mod has no backward pass unless you also pass score_mod_grad."
        )
    if not edits.differentiable:
        raise KitError(
            "The forward kernel is edited, so the stock backward kernels may not give its "
            "gradient. Pass query_grad and key_grad kernels with it."
        )
    with _running(edits):
        if options.cos is None or options.sin is None:
            return launch_backward(q, k, v, out, lse, d_out, d_lse, options)
        rotation = options.cos, options.sin, options.pairing
        rotated = launch_rope(q, *rotation, inverse=False)
        d_q, d_k, d_v, delta = launch_backward(rotated, k, v, out, lse, d_out, d_lse, options)
        return launch_rope(d_q, *rotation, inverse=True), d_k, d_v, delta


def _save_attention(
    ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, bool, *Packed], output: Attended
) -> None:
    q, k, v, _, extra, score_mod, score_mod_grad, edits, *plain = inputs
    spans, cos, sin, sinks, *ctx.scalars = plain
    ctx.save_for_backward(q, k, v, *output, spans, cos, sin, sinks, *extra)
    ctx.handles = score_mod, score_mod_grad, edits
    ctx.settings = SETTINGS.get()


def _attention_gradient(
    backward: Callable[..., Gradients], ctx: _Context, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor | list[None] | None, ...]:
    q, k, v, out, lse, spans, cos, sin, sinks, *extra = ctx.saved_tensors
    plain: tuple[Plain, ...] = (spans, cos, sin, sinks, *ctx.scalars)
    score_mod, score_mod_grad, edits = ctx.handles
    packed: Packed = (extra, score_mod, score_mod_grad, edits, *plain)
    options, _ = _unpack(packed)
    if not options.return_lse:
        d_lse = None
    with launch_settings(**vars(ctx.settings)):
        d_q, d_k, d_v, delta = backward(q, k, v, out, lse, d_out, d_lse, *packed)

    # Autograd wants an entry for each argument of the op, and for each tensor in `extra`.
    d_sinks = None if sinks is None else _sinks_gradient(sinks, lse, delta)
    d_extra = [None] * len(extra)
    d_handles = [None] * len(ctx.handles)
    d_plain = [None, None, None, d_sinks] + [None] * len(ctx.scalars)
    return d_q, d_k, d_v, None, d_extra, *d_handles, *d_plain


def _sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A learned sink is a key whose value is zero, so its dS is -P * delta."""
    natural_lse = lse.nan_to_num(neginf=0) * math.log(2)
    weights = (sinks.float()[:, None] - natural_lse).exp()
    return -(weights * delta).sum(dim=(0, 2)).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, *inputs: *tuple[Tensor, Tensor, Tensor, bool, *Packed]) -> Attended:
        output = _attend(*inputs)
        _save_attention(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: _Context, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        # Under `create_graph`, the op raises for a second derivative. The launcher would give zero.
        backward = _attention_backward_op if torch.is_grad_enabled() else _backward
        gradients = _attention_gradient(backward, ctx, d_out, d_lse)
        return tuple(None if isinstance(one, list) else one for one in gradients)


_attention_op = torch.library.custom_op(
    "kit::attention",
    _attend,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, bool training, {_PACKED_SCHEMA}) -> (Tensor, Tensor)",
)
_attention_backward_op = torch.library.custom_op(
    "kit::attention_backward",
    _backward,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, "
    f"{_PACKED_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
_attention_op.register_fake(lambda q, k, v, *_: (empty_output(q, v), _empty_lse(q)))
_attention_backward_op.register_fake(
    lambda q, k, v, out, lse, *_: tuple(map(torch.empty_like, (q, k, v, lse)))
)
_attention_op.register_autograd(
    partial(_attention_gradient, _attention_backward_op), setup_context=_save_attention
)
