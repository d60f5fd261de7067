"""Calling a function on a case, for its outputs and its gradients."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from kit.kernels.user_functions import run
from kit.workbench.cases import Case, Function, Inputs, seeded
from kit.workbench.given_case import GivenCase

AnyCase = Case | GivenCase
Named = dict[str, Tensor]  # outputs and gradients, by the name that a message gives them
GRADIENT_SEED = 5


def results(
    function: Function,
    case: AnyCase,
    inputs: Inputs,
    gradients: bool,
    lay_out: Callable[[Tensor], Tensor] = Tensor.contiguous,
) -> Named:
    """The outputs and, if they are wanted, the gradients. `lay_out` gets each incoming one."""
    leaves = case.differentiated(inputs) if gradients else {}
    for leaf in leaves.values():
        leaf.requires_grad_()
    with torch.set_grad_enabled(gradients):
        found = case.outputs(function, inputs)
    kept = {name: x.detach() for name, x in found.items()}
    if gradients:
        outs = [out for out in found.values() if out.requires_grad]
        d_outs = [lay_out(d_out) for d_out in _incoming(outs, case.dtype)]
        kept |= _gradients(outs, d_outs, leaves)
    return kept


def _incoming(outs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """They are rounded to `dtype`, so that a float64 run gets the same ones."""
    generator = seeded(GRADIENT_SEED)
    return [torch.randn(out.shape, generator=generator).to(dtype).to(out) for out in outs]


def _gradients(outs: list[Tensor], d_outs: list[Tensor], leaves: Named) -> Named:
    # Given tensors, `grad` is a call that a `TorchFunctionMode` handles, and so the mode would be
    # switched off for the whole backward pass.
    out_edges = [get_gradient_edge(out) for out in outs]
    leaf_edges = [get_gradient_edge(leaf) for leaf in leaves.values()]
    grads = run(torch.autograd.grad, out_edges, leaf_edges, d_outs, allow_unused=True)
    return {
        f"gradient of {name}": torch.zeros_like(leaves[name]) if grad is None else grad.detach()
        for name, grad in zip(leaves, grads, strict=True)
    }
