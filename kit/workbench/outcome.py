"""Running one case, and holding its outputs and gradients to those of a float64 reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.devices import float64_device
from kit.errors import KitError
from kit.kernels.launch import LacksOption, capability
from kit.kernels.reference import allowed_error, errors
from kit.kernels.user_functions import run
from kit.workbench.cases import Case
from kit.workbench.given_case import GivenCase
from kit.workbench.source_lines import explain_run_error

AnyCase = Case | GivenCase
Function = Callable[..., object]
ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_permuted,
    torch.empty_strided,
    Tensor.new_empty,
)


@dataclass(frozen=True)
class Outcome:
    """One case's result. `errors` has the shape of the worst of the output and its gradients, and 1 is the limit."""

    case: AnyCase
    problem: str = ""  # empty for a pass
    errors: Tensor | None = None
    worst: str = "output"
    lacks: str = ""  # what kept the case from running, such as a missing option


def outcome_of(
    fn: Function, reference: Function, case: AnyCase, device: torch.device, gradients: bool
) -> Outcome:
    if case.dtype == torch.bfloat16 and device.type == "cuda" and capability(device) < 80:
        return Outcome(case, lacks="bfloat16, which this GPU lacks")
    if lacking := case.lacking(fn, reference):
        return Outcome(case, lacks=lacking)
    args, options = tree_map_only(Tensor, _widened, case.inputs(float64_device(device)))
    try:
        plain = results(reference, case, *case.inputs(device), gradients)
        exact = results(reference, case, args, options, gradients)
    except Exception as error:
        if refused := case.option_refusable_by(reference):
            return Outcome(case, lacks=refused)
        raise KitError(
            f"The reference itself fails on {case}: {explain_run_error(error)}"
        ) from error
    if any(x.isnan().any() for x in exact.values()):
        return Outcome(case, lacks="a reference that is free of NaN")

    args, options = case.inputs(device)
    try:
        with _EmptyIsNan():
            got = results(fn, case, args, options, gradients)
    except Exception as error:
        if isinstance(error, LacksOption) and error.option in case.extensions:
            return Outcome(case, lacks=error.option)
        if refused := case.option_refusable_by(fn):
            return Outcome(case, lacks=refused)
        return Outcome(case, f"raised {explain_run_error(error)}")
    pairs = zip(tree_leaves(args), tree_leaves(case.inputs(device)[0]), strict=True)
    if not all(x.allclose(y, 0, 0, equal_nan=True) for x, y in pairs if isinstance(x, Tensor)):
        return Outcome(case, "changed its inputs")
    return _compared(case, got, exact, plain)


def results(
    function: Function, case: AnyCase, args: list[Any], options: dict[str, Any], gradients: bool
) -> dict[str, Tensor]:
    """The outputs and, if they are wanted, the gradients, by name."""
    leaves = case.differentiated(args, options) if gradients else {}
    for leaf in leaves.values():
        leaf.requires_grad_()
    with torch.set_grad_enabled(gradients):
        found = case.outputs(function, args, options)
    if gradients:
        outs, generator = (
            [out for out in found.values() if out.requires_grad],
            torch.Generator().manual_seed(5),
        )
        d_outs = [
            torch.randn(out.shape, generator=generator).to(case.dtype).to(out) for out in outs
        ]
        # Given tensors, `grad` would be a call that `_EmptyIsNan` handles, and so is switched off for.
        ends = [[get_gradient_edge(x) for x in tensors] for tensors in (outs, leaves.values())]
        grads = run(torch.autograd.grad, *ends, d_outs, allow_unused=True)
        for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
            found[f"gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    return {name: x.detach() for name, x in found.items()}


def _compared(
    case: AnyCase, got: dict[str, Tensor], exact: dict[str, Tensor], plain: dict[str, Tensor]
) -> Outcome:
    if isinstance(case, Case) and got["output"].dtype != case.dtype:
        return Outcome(case, f"returned {got['output'].dtype} for {case.dtype} inputs")
    kinds = [[(x.dtype, list(x.shape)) for x in one.values()] for one in (got, plain)]
    if isinstance(case, GivenCase) and kinds[0] != kinds[1]:
        return Outcome(
            case,
            "returned {}, where the reference returns {}".format(
                *(str(one)[1:-1] for one in kinds)
            ),
        )

    shares = {
        name: errors(x, exact[name]).cpu() / _limit(exact[name], plain[name])
        for name, x in got.items()
        if x.numel()
    }
    if not shares:
        return Outcome(case, errors=torch.zeros(1, 1))
    worst = max(
        shares, key=lambda name: min(shares[name].max().item(), 1)
    )  # a wrong output before its gradients
    share, table = shares[worst].max().item(), torch.atleast_2d(shares[worst])
    how = (
        "NaN, infinite or never written"
        if share == torch.inf
        else f"off by {share:,.1f} times the limit"
    )
    # Attention's tensors are drawn as [B, H, T, D], and any other as rows and columns.
    table = (
        table.reshape(*table.shape, 1, 1).flatten(3)
        if isinstance(case, Case)
        else table.flatten(0, -2)
    )
    return Outcome(case, f"the {worst} is {how}" if share > 1 else "", table, worst)


def _limit(exact: Tensor, plain: Tensor) -> float:
    """Integers must be equal. Where the reference overflows in its own dtype, that excuses nothing."""
    if not plain.is_floating_point():
        return 0.5
    return allowed_error(exact, plain.where(plain.isfinite(), exact.to(plain)))


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


class _EmptyIsNan(TorchFunctionMode):
    """Fresh memory often holds the last result, which would hide an output that is never written."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = function(*args, **kwargs or {})
        if function in ALLOCATORS:
            out.data.fill_(
                torch.nan if out.is_floating_point() else 113
            )  # any unlikely integer will do
        return out
