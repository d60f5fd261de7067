"""The norm of what each key's value adds to a layer's output, after Kobayashi et al. (2020).

An attention layer's output is a sum over heads and keys of weight * (value @ that head's rows of the output
projection). A sink has a large weight, but a tiny vector to multiply it by.
"""

from typing import Any

import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.errors import KitError

# Large enough that a bias does not swallow the digits of a half-precision weight.
PROBE_SIZE = 16.0
ROWS_CHECKED = 64
# A quantized projection rounds its input, so it is linear only to a few percent.
LINEAR_WITHIN = 0.1


class ValueNorms:
    """Watches one attention module. Its output projection is the first child to run after the attention itself."""

    def __init__(self, attention: Any) -> None:
        self.attention = attention
        self._pending: tuple[AttentionCall, Tensor] | None = None
        self._norms: Tensor | None = None

    def after_attention(self, call: AttentionCall, out: Tensor) -> None:
        self._pending = call, out

    def after_child(self, child: Any, _: Any, projected: Any) -> None:
        """A forward hook for each child of the attention module."""
        if self._pending is None:
            return
        (call, out), self._pending = self._pending, None
        attended = out[:, :, -ROWS_CHECKED:].transpose(1, 2).flatten(2)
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
    bias, actual = outputs[-1], projected.reshape(len(attended), -1, outputs.shape[-1])[:, -ROWS_CHECKED:]
    matrix = (outputs[:-1] - bias) / PROBE_SIZE
    expected = attended.float() @ matrix
    rounding = torch.finfo(attended.dtype).eps * actual.float().norm()
    return matrix if (expected + bias - actual).norm() <= LINEAR_WITHIN * expected.norm() + rounding else None


def _norms(call: AttentionCall, matrices: Tensor) -> Tensor:
    """`matrices` is [H, Dv, hidden]. Their Gram matrices give the norms with no [T, hidden] for each head."""
    norms = []
    for head, gram in enumerate(matrices @ matrices.mT):
        v = call.v[:, call.kv_head(head), call.prefix :].float()
        norms.append(((v @ gram) * v).sum(dim=-1).clamp(min=0).sqrt() * (head not in call.ablated))
    return torch.stack(norms, dim=1)
