"""The norms by which `trace(values=True)` scales each weight."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall
from kit.errors import KitError
from kit.model.changes import entered, unobserved

# Large enough that a bias does not swallow the digits of a half-precision weight.
PROBE_SIZE = 16.0
PROJECTED_ROWS = 64
# A quantized projection rounds its input, so it is linear only to a few percent.
LINEAR_WITHIN = 0.1


class ValueNorms:
    """The norm of what each key's value adds to a layer's output, after Kobayashi et al. (2020).

    An attention layer's output is a sum over heads and keys of weight * (value @ that head's rows
    of the output projection). A text's first token often has a large weight, but a tiny vector to
    multiply it by.

    This watches one attention module, whose output projection is the first child to run after the
    attention itself.
    """

    def __init__(self, attention: nn.Module) -> None:
        self.attention = attention
        self._pending: tuple[AttentionCall, Tensor, Tensor] | None = None
        self._norms: Tensor | None = None

    def watch(self) -> ExitStack:
        """For a `with` block. The hooks come before a user's, which may change a child's output."""
        children = self.attention.children()
        hooks = [child.register_forward_hook(self._after_child, prepend=True) for child in children]
        return entered(*hooks)

    def after_attention(self, call: AttentionCall, out: Tensor, edited: Tensor) -> None:
        """`edited` is `out` after the steps on the output."""
        if call.output_mods:
            gains = _gains(out.float(), edited.float())
        else:
            gains = out.new_ones(out.shape[1])
        self._pending = call, edited, gains

    def _after_child(self, child: nn.Module, _: tuple[Tensor, ...], projected: Tensor) -> None:
        if self._pending is None:
            return
        call, out, gains = self._pending
        self._pending = None
        attended = out[:, :, -PROJECTED_ROWS:].transpose(1, 2).flatten(2)
        matrix = _as_matrix(child, attended, projected)
        if matrix is not None:
            by_head = matrix.unflatten(0, (out.shape[1], -1))
            self._norms = _norms(call, by_head) * gains[:, None]

    def result(self) -> Tensor:
        """[B, H, T] in fp32."""
        if self._norms is None:
            raise KitError(
                "values=True needs attention that goes straight into a linear output projection. "
                f"{type(self.attention).__name__} has a gate, a norm or something else between "
                "them, so what a key adds depends on more than its value. Trace this model without "
                "values=True."
            )
        return self._norms


def _gains(out: Tensor, edited: Tensor) -> Tensor:
    """[H]: the size of what each head's output was multiplied by, apart from any added vector."""
    before = _by_head(_centred(out))
    after = _by_head(_centred(edited))
    gains = (before * after).sum(dim=1) / before.square().sum(dim=1).clamp(min=1e-30)
    unexplained = (after - gains[:, None] * before).norm(dim=1)
    if (unexplained > 0.01 * _by_head(edited).norm(dim=1)).any():
        raise KitError(
            "values=True follows an output_mod only if it scales or shifts whole heads. "
            "Leave values out."
        )
    return gains.abs()


def _centred(out: Tensor) -> Tensor:
    """`out` [B, H, T, Dv] less its mean over tokens. Nothing would be left of a lone token."""
    return out - out.mean(dim=2, keepdim=True) if out.shape[2] > 1 else out


def _by_head(out: Tensor) -> Tensor:
    return out.transpose(0, 1).flatten(1)


def _as_matrix(child: nn.Module, attended: Tensor, projected: Tensor) -> Tensor | None:
    """The [H * Dv, hidden] matrix by which `child` turned `attended` into `projected`, if any.

    Calling the module finds it whatever holds the weights: a Conv1D, a quantized layer or LoRA.
    """
    width = attended.shape[-1]
    # The last probe is zero, and gives the bias.
    probes = PROBE_SIZE * torch.eye(width + 1, width, dtype=attended.dtype, device=attended.device)
    try:
        with unobserved(child):
            outputs = child(probes[None])[0].float()
    except (RuntimeError, TypeError):  # it takes something other than the heads' joined outputs
        return None
    bias = outputs[-1]
    matrix = (outputs[:-1] - bias) / PROBE_SIZE
    expected = attended.float() @ matrix
    actual = projected.reshape(len(attended), -1, len(bias))[:, -PROJECTED_ROWS:]
    rounding = torch.finfo(attended.dtype).eps * actual.float().norm()
    error = (expected + bias - actual).norm()
    return matrix if error <= LINEAR_WITHIN * expected.norm() + rounding else None


def _norms(call: AttentionCall, matrices: Tensor) -> Tensor:
    """`matrices` is [H, Dv, hidden]. Their Gram matrices spare a [T, hidden] for each head."""
    norms = []
    for head, gram in enumerate(matrices @ matrices.mT):
        v = call.v[:, call.kv_head(head), call.prefix :].float()
        squares = ((v @ gram) * v).sum(dim=-1)
        norms.append(squares.clamp(min=0).sqrt())
    return torch.stack(norms, dim=1)
