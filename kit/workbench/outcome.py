"""Running one case, and holding its outputs and gradients to those of a float64 reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.devices import float64_device
from kit.errors import KitError
from kit.kernels.launch import capability
from kit.kernels.reference import allowed_error, errors
from kit.kernels.user_functions import run
from kit.workbench.cases import Case, Function, Inputs, seeded
from kit.workbench.given_case import GivenCase
from kit.workbench.source_lines import explain_run_error

AnyCase = Case | GivenCase
Named = dict[str, Tensor]  # outputs and gradients, by the name that a message gives them
Result = TypeVar("Result")
ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_permuted,
    torch.empty_strided,
    Tensor.new_empty,
)
UNLIKELY_INTEGER = 113
GRADIENT_SEED = 5


@dataclass(frozen=True)
class Outcome:
    """One case's result.

    `worst` names the output or the gradient that is furthest off. `errors` has the error of each
    of its elements, where 1 is the limit.
    """

    case: AnyCase
    problem: str = ""  # empty for a pass
    errors: Tensor | None = None
    worst: str = "output"
    lacks: str = ""  # what kept the case from running, such as a missing option

    @property
    def largest_error(self) -> float | None:
        return None if self.errors is None else self.errors.max().item()


def outcome_of(
    fn: Function, reference: Function, case: AnyCase, device: torch.device, gradients: bool
) -> Outcome:
    if case.dtype == torch.bfloat16 and device.type == "cuda" and capability(device) < 80:
        return Outcome(case, lacks="bfloat16, which this GPU lacks")
    lacking = case.lacking(fn, reference)
    if lacking:
        return Outcome(case, lacks=lacking)

    in_float64 = tree_map_only(Tensor, _widened, case.inputs(float64_device(device)))
    try:
        plain = results(reference, case, case.inputs(device), gradients)
        exact = results(reference, case, in_float64, gradients)
    except Exception as error:
        refused = case.option_refusable_by(reference)
        if refused:
            return Outcome(case, lacks=refused)
        reason = explain_run_error(error)
        raise KitError(f"The reference itself fails on {case}: {reason}") from error
    if any(x.isnan().any() for x in exact.values()):
        return Outcome(case, lacks="a reference that is free of NaN")

    inputs = case.inputs(device)
    try:
        with _EmptyIsNan():
            got = results(fn, case, inputs, gradients)
    except Exception as error:
        refused = case.option_refusable_by(fn)
        if refused:
            return Outcome(case, lacks=refused)
        return Outcome(case, f"raised {explain_run_error(error)}")
    if not _same_tensors(inputs.args, case.inputs(device).args):
        return Outcome(case, "changed its inputs")
    mismatch = _wrong_type_or_shape(case, got, plain)
    if mismatch:
        return Outcome(case, mismatch)
    return _compared(case, got, exact, plain)


def results(function: Function, case: AnyCase, inputs: Inputs, gradients: bool) -> Named:
    """The outputs and, if they are wanted, the gradients."""
    leaves = case.differentiated(inputs) if gradients else {}
    for leaf in leaves.values():
        leaf.requires_grad_()
    with torch.set_grad_enabled(gradients):
        found = case.outputs(function, inputs)
    if gradients:
        outs = [out for out in found.values() if out.requires_grad]
        found |= _gradients(outs, leaves, case.dtype)
    return {name: x.detach() for name, x in found.items()}


def _gradients(outs: list[Tensor], leaves: Named, dtype: torch.dtype) -> Named:
    """The incoming gradients are rounded to `dtype`, so that a float64 run gets the same ones."""
    generator = seeded(GRADIENT_SEED)
    d_outs = [torch.randn(out.shape, generator=generator).to(dtype).to(out) for out in outs]
    # Given tensors, `grad` is a call that `_EmptyIsNan` handles, and so it would be switched off
    # for the whole backward pass.
    out_edges = [get_gradient_edge(out) for out in outs]
    leaf_edges = [get_gradient_edge(leaf) for leaf in leaves.values()]
    grads = run(torch.autograd.grad, out_edges, leaf_edges, d_outs, allow_unused=True)
    return {
        f"gradient of {name}": torch.zeros_like(leaves[name]) if grad is None else grad
        for name, grad in zip(leaves, grads, strict=True)
    }


def _same_tensors(used: Sequence[object], fresh: Sequence[object]) -> bool:
    pairs = zip(tree_leaves(used), tree_leaves(fresh), strict=True)
    tensors = [(x, y) for x, y in pairs if isinstance(x, Tensor)]
    return all(x.allclose(y, rtol=0, atol=0, equal_nan=True) for x, y in tensors)


def _wrong_type_or_shape(case: AnyCase, got: Named, plain: Named) -> str:
    """The problem, or "". For the kit's own cases, `call_foreign` has checked the shapes."""
    if isinstance(case, Case):
        dtype = got["output"].dtype
        return "" if dtype == case.dtype else f"returned {dtype} for {case.dtype} inputs"
    if _described(got) != _described(plain):
        return f"returned {_described(got)}, where the reference returns {_described(plain)}"
    return ""


def _described(tensors: Named) -> str:
    return ", ".join(f"({x.dtype}, {list(x.shape)})" for x in tensors.values())


def _compared(case: AnyCase, got: Named, exact: Named, plain: Named) -> Outcome:
    shares = {}
    for name, x in got.items():
        if x.numel():
            shares[name] = errors(x, exact[name]).cpu() / _limit(exact[name], plain[name])
    if not shares:
        return Outcome(case, errors=torch.zeros(1, 1))

    # All that pass the limit tie, so that a wrong output is named before its gradients.
    worst = max(shares, key=lambda name: min(shares[name].max().item(), 1))
    share = shares[worst].max().item()
    if share == torch.inf:
        problem = f"the {worst} is NaN, infinite or never written"
    elif share > 1:
        problem = f"the {worst} is off by {share:,.1f} times the limit"
    else:
        problem = ""
    return Outcome(case, problem, _as_picture(case, shares[worst]), worst)


def _as_picture(case: AnyCase, shares: Tensor) -> Tensor:
    """Attention's tensors are drawn as [B, H, T, D], and any other as rows and columns."""
    shares = torch.atleast_2d(shares)
    if isinstance(case, Case):
        return shares[..., None, None].flatten(3)
    return shares.flatten(0, -2)


def _limit(exact: Tensor, plain: Tensor) -> float:
    """Integers must be equal. A reference that overflows in its own dtype excuses nothing."""
    if not plain.is_floating_point():
        return 0.5
    return allowed_error(exact, plain.where(plain.isfinite(), exact.to(plain)))


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


class _EmptyIsNan(TorchFunctionMode):
    """Fresh memory often holds the last result, which would hide an output that is not written."""

    def __torch_function__(
        self,
        function: Callable[..., Result],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Result:
        out = function(*args, **(kwargs or {}))
        if function in ALLOCATORS and isinstance(out, Tensor):
            out.data.fill_(torch.nan if out.is_floating_point() else UNLIKELY_INTEGER)
        return out
