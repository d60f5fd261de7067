"""The Triton launchers as torch custom ops, for autograd and `torch.compile`.

A plain call without gradients goes straight to the launcher: a decode step is short enough to feel the
dispatcher. An op takes only tensors and numbers, so edits and score modifiers reach it as handles.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
import triton
from torch import Tensor

from kit.errors import KitError
from kit.kernels.arguments import DECODE_QUERIES, Options, empty_output
from kit.kernels.backward import launch_backward
from kit.kernels.decode import launch_decode
from kit.kernels.launch import HANDLES, NO_EDITS, SETTINGS, Edits, launch_settings, new_handle
from kit.kernels.prefill import launch_prefill
from kit.kernels.rotary import launch_rope
from kit.kernels.user_functions import needs_gradient

_FUNCTIONS: dict[Callable[..., object], int] = {}


def _handle_of(function: Any) -> int:
    """The handle of a `@triton.jit` function, or of None."""
    source = None if function is None else function.fn
    # Where there is a GPU, the compiler cannot look into a Triton function, and breaks the graph at this test.
    return _handle_of_source(source) if isinstance(source, FunctionType) else 0


@torch.compiler.assume_constant_result
def _handle_of_source(function: Callable[..., object]) -> int:
    """torch 2.11's compiler can pass a plain function to code outside its graph, but not a Triton function."""
    if function not in _FUNCTIONS:
        _FUNCTIONS[function] = new_handle(triton.jit(function))
    return _FUNCTIONS[function]


def _running(edits: Edits) -> AbstractContextManager[None]:
    tiles = edits.tiles or SETTINGS.get().tiles
    return nullcontext() if edits is NO_EDITS else launch_settings(edits=edits, tiles=tiles)


def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, edits: Edits) -> Tensor:
    if needs_gradient(x) or torch.compiler.is_compiling():
        return _rope_op(x, cos, sin, pairing, False, edits.handle)
    with _running(edits):
        return launch_rope(x, cos, sin, pairing, False)


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, edits: Edits
) -> tuple[Tensor, Tensor | None]:
    """The output, and its log-sum-exp if `options` ask for it."""
    training = needs_gradient(q, k, v, options.sinks)
    if training or torch.compiler.is_compiling():
        *plain, score_mod, score_mod_grad, extra = options
        handles = _handle_of(score_mod), _handle_of(score_mod_grad), edits.handle
        out, lse = _attention_op(q, k, v, list(extra), *plain, *handles, training)
    else:
        out, lse = _forward(q, k, v, options, edits, training)
    return out, lse * math.log(2) if options.return_lse else None


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, edits: Edits, training: bool
) -> tuple[Tensor, Any]:
    if options.score_mod is not None:
        _check_modifiers(options)
    decodes = q.shape[2] <= DECODE_QUERIES and not training and edits.decodes
    with _running(edits):
        return (launch_decode if decodes else launch_prefill)(q, k, v, options)


@torch.library.custom_op("kit::rope", mutates_args=())
def _rope_op(
    x: Tensor, cos: Tensor, sin: Tensor, pairing: str, inverse: bool, edits: int
) -> Tensor:
    with _running(HANDLES[edits]):
        return launch_rope(x, cos, sin, pairing, inverse)


def _save_rope(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    _, cos, sin, ctx.pairing, ctx.inverse, ctx.edits = inputs
    ctx.save_for_backward(cos, sin)
    ctx.settings = SETTINGS.get()  # the backward pass runs later, and on a GPU in another thread


def _rope_gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    with launch_settings(**vars(ctx.settings)):
        return _rope_op(d_out, *ctx.saved_tensors, ctx.pairing, not ctx.inverse, ctx.edits), *[
            None
        ] * 5


_rope_op.register_fake(lambda x, *_: torch.empty_like(x))
_rope_op.register_autograd(_rope_gradient, setup_context=_save_rope)


# Both attention ops end in the same arguments: `extra`, then the other fields of `Options` in order, then the edits.
_OPTIONS_SCHEMA = (
    "Tensor[] extra, Tensor? spans, Tensor? cos, Tensor? sin, Tensor? sinks, str pairing, bool causal, SymInt? window, "
    "SymInt prefix, float scale, float? softcap, bool return_lse, int score_mod, int score_mod_grad, int edits"
)


def _unpack(extra: list[Tensor], *arguments: Any) -> tuple[Options, Edits]:
    *plain, score_mod, score_mod_grad, edits = arguments
    options = Options._make([*plain, HANDLES[score_mod], HANDLES[score_mod_grad], tuple(extra)])
    return options, HANDLES[edits]


@torch.library.custom_op(
    "kit::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_OPTIONS_SCHEMA}, bool training) -> (Tensor, Tensor)",
)
def _attention_op(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The second result is the base-2 log-sum-exp. It is left unwritten if nothing needs it."""
    out, lse = _forward(q, k, v, *_unpack(*arguments[:-1]), training=arguments[-1])
    return out, q.new_empty(q.shape[:3], dtype=torch.float32) if lse is None else lse


@torch.library.custom_op(
    "kit::attention_backward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_OPTIONS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def _attention_backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    *arguments: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options, edits = _unpack(*arguments)
    # These are raised here because torch.compile traces the backward pass even if it never runs.
    if options.score_mod is not None and options.score_mod_grad is None:
        raise KitError(
            "Attention with a score_mod has no backward pass unless you also pass score_mod_grad."
        )
    if not edits.differentiable:
        raise KitError(
            "The forward kernel is edited, so the stock backward kernels may not give its gradient. "
            "Pass query_grad and key_grad kernels with it."
        )
    with _running(edits):
        if options.cos is None or options.sin is None:
            return launch_backward(q, k, v, out, lse, d_out, d_lse, options)
        rotation = options.cos, options.sin, options.pairing
        d_q, d_k, d_v, delta = launch_backward(
            launch_rope(q, *rotation, False), k, v, out, lse, d_out, d_lse, options
        )
        return launch_rope(d_q, *rotation, True), d_k, d_v, delta


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, extra, spans, cos, sin, sinks, *ctx.numbers, _ = inputs
    ctx.save_for_backward(q, k, v, *output, spans, cos, sin, sinks, *extra)
    ctx.settings = SETTINGS.get()


def _attention_gradient(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[object, ...]:
    q, k, v, out, lse, spans, cos, sin, sinks, *extra = ctx.saved_tensors
    arguments = (extra, spans, cos, sin, sinks, *ctx.numbers)
    with launch_settings(**vars(ctx.settings)):
        return_lse = _unpack(*arguments)[0].return_lse
        d_q, d_k, d_v, delta = _attention_backward_op(
            q, k, v, out, lse, d_out, d_lse if return_lse else None, *arguments
        )
    d_sinks = None
    if sinks is not None:  # a sink is a key whose value is zero, so its dS is -P * delta
        weights = (sinks.float()[:, None] - lse.nan_to_num(neginf=0) * math.log(2)).exp()
        d_sinks = -(weights * delta).sum(dim=(0, 2)).to(sinks.dtype)
    return (
        d_q,
        d_k,
        d_v,
        [None] * len(extra),
        None,
        None,
        None,
        d_sinks,
        *[None] * (len(ctx.numbers) + 1),
    )


_attention_op.register_fake(
    lambda q, k, v, *_: (empty_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32))
)
_attention_backward_op.register_fake(
    lambda q, k, v, out, lse, *_: tuple(map(torch.empty_like, (q, k, v, lse)))
)
_attention_op.register_autograd(_attention_gradient, setup_context=_save_attention)


def _check_modifiers(options: Options) -> None:
    arguments = ["score", "batch", "head", "position", "key"] + ["extra"] * bool(options.extra)
    for function in (options.score_mod, options.score_mod_grad):
        if function is None:
            continue
        try:
            inspect.signature(function.fn).bind(*arguments)
        except TypeError:
            raise KitError(
                f"{function.__name__} takes {len(function.arg_names)} arguments. In a call with "
                f"{'' if options.extra else 'no '}extra tensors, it must take ({', '.join(arguments)})."
            ) from None
