"""The Triton launchers as torch custom ops, for autograd and `torch.compile`.

A plain call without gradients goes straight to the launcher: a decode step is short enough to feel the
dispatcher.
"""

from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import KernelInterface

from kit.errors import KitError
from kit.kernels.arguments import mask_arguments, table_arguments
from kit.kernels.backward import launch_backward
from kit.kernels.decode import launch_decode, suits_decode
from kit.kernels.launch import SETTINGS, launch_settings
from kit.kernels.prefill import launch_prefill
from kit.kernels.rotary import launch_rope
from kit.kernels.user_functions import needs_gradient, without_backward


def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: str) -> Tensor:
    run = _rope_op if needs_gradient(x) or torch.compiler.is_compiling() else launch_rope
    return run(x, cos, sin, pairing, False)


def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, cos: Tensor | None, sin: Tensor | None,
    pairing: str, causal: bool, window: int | None, prefix: int, scale: float, score_mod: Any,
) -> Tensor:  # fmt: skip
    arguments = (q, k, v, spans, cos, sin, pairing, causal, window, prefix, scale)
    training = needs_gradient(q, k, v)
    if score_mod is not None:
        if not isinstance(score_mod, KernelInterface):
            raise KitError(f"score_mod must be a @triton.jit function; got {score_mod!r}.")
        out, _ = _forward(*arguments, False, score_mod)
        return without_backward(out, (q, k, v), "Attention with a score_mod has no backward pass.")
    if training or torch.compiler.is_compiling():
        return _attention_op(*arguments, training)[0]
    return _forward(*arguments, False, None)[0]


_rope_op = torch.library.custom_op("kit::rope", launch_rope, mutates_args=())
_rope_op.register_fake(lambda x, *_: torch.empty_like(x))


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.pairing, ctx.inverse = inputs
    ctx.save_for_backward(cos, sin)
    ctx.settings = SETTINGS.get()  # the backward pass runs later, and on a GPU in another thread


def _rope_gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    with launch_settings(**vars(ctx.settings)):
        return _rope_op(d_out, *ctx.saved_tensors, ctx.pairing, not ctx.inverse), None, None, None, None


_rope_op.register_autograd(_rope_gradient, setup_context=_save_rope)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, cos: Tensor | None, sin: Tensor | None,
    pairing: str, causal: bool, window: int | None, prefix: int, scale: float, training: bool, score_mod: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    tables, mask = table_arguments(cos, sin, pairing), mask_arguments(q, k, spans, causal, window, prefix)
    edited = SETTINGS.get().kernels
    # Or generation would leave an edited prefill kernel after its first step.
    if suits_decode(q, k) and not training and ("decode" in edited or "prefill" not in edited):
        return launch_decode(q, k, v, scale, tables, mask, score_mod), None
    return launch_prefill(q, k, v, scale, tables, mask, score_mod)


@torch.library.custom_op("kit::attention", mutates_args=())
def _attention_op(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, cos: Tensor | None, sin: Tensor | None,
    pairing: str, causal: bool, window: int | None, prefix: int, scale: float, training: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = _forward(q, k, v, spans, cos, sin, pairing, causal, window, prefix, scale, training, None)
    return out, lse if training and lse is not None else q.new_empty(0, dtype=torch.float32)


@_attention_op.register_fake
def _attention_shapes(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    training = arguments[-1]
    return torch.empty_like(q), q.new_empty(q.shape[:3] if training else (0,), dtype=torch.float32)


@torch.library.custom_op("kit::attention_backward", mutates_args=())
def _attention_backward_op(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, spans: Tensor | None,
    causal: bool, window: int | None, prefix: int, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return launch_backward(q, k, v, out, lse, d_out, scale, mask_arguments(q, k, spans, causal, window, prefix))


_attention_backward_op.register_fake(lambda q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))))


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.pairing, *ctx.options, _ = inputs[6:]
    ctx.settings = SETTINGS.get()


def _attention_gradient(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, spans, cos, sin, out, lse = ctx.saved_tensors
    edited = ctx.settings.kernels.keys()
    if "prefill" in edited and not {"query_grad", "key_grad"} <= edited:
        raise KitError(
            "The prefill kernel is edited, so the stock backward kernels may not give its gradient. "
            "Pass query_grad and key_grad kernels with it."
        )
    with launch_settings(**vars(ctx.settings)):
        if cos is not None:
            q = _rope_op(q, cos, sin, ctx.pairing, False)
        d_q, d_k, d_v = _attention_backward_op(q, k, v, out, lse, d_out, spans, *ctx.options)
        if cos is not None:
            d_q = _rope_op(d_q, cos, sin, ctx.pairing, True)
    return d_q, d_k, d_v, *[None] * 9


_attention_op.register_autograd(_attention_gradient, setup_context=_save_attention)
