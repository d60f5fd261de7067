"""Running one case, and holding its outputs and gradients to those of a float64 reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from traceback import walk_tb
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kit.errors import KitError
from kit.kernels.launch import capability
from kit.kernels.observer import NotInterpreted
from kit.workbench.cases import Case, Function
from kit.workbench.expected import Expected, expected_of
from kit.workbench.results import AnyCase, Named, results
from kit.workbench.source_lines import explain_run_error, line_of_error
from kit.workbench.translated import TableTooSmall

Result = TypeVar("Result")
ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_permuted,
    torch.empty_strided,
    Tensor.new_empty,
    Tensor.new_empty_strided,
)
UNLIKELY_INTEGER = 113
STRIDED = (
    "when the incoming gradient is not contiguous. A sum or a transpose gives such a one, so use "
    "its strides or call .contiguous() on it"
)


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
    undecided: bool = False  # whether the problem is the interpreter's, and the kernel may be right
    # Where `worst` and any strided incoming gradients were in memory, to find their lines.
    address: int = 0
    strided_gradients: Sequence[int] = ()

    @property
    def largest_error(self) -> float | None:
        return None if self.errors is None else self.errors.max().item()


Attempt = Callable[[], Outcome]  # one run of a case, held against its reference


def attempt_at(
    fn: Function, reference: Function, case: AnyCase, device: torch.device, gradients: bool
) -> Attempt:
    """The reference runs once, now. `fn` runs at each call of the result."""
    if case.dtype == torch.bfloat16 and device.type == "cuda" and capability(device) < 80:
        return partial(Outcome, case, lacks="bfloat16, which this GPU lacks")
    lacking = case.lacking(fn, reference)
    if lacking:
        return partial(Outcome, case, lacks=lacking)

    try:
        expected = expected_of(reference, case, device, gradients)
    except TableTooSmall:
        return partial(Outcome, case, lacks="tables that cover the case")
    except Exception as error:
        refused = case.option_refusable_by(reference)
        if refused:
            return partial(Outcome, case, lacks=refused)
        reason = explain_run_error(error)
        raise KitError(f"The reference itself fails on {case}: {reason}") from error
    if any(x.isnan().any() for x in expected.exact.values()):
        return partial(Outcome, case, lacks="a reference that is free of NaN")

    attempt = partial(_outcome, fn, case, expected, device, gradients)
    tests_strides = not isinstance(case, Case) or case.layout != "contiguous"
    return (
        partial(_also_with_strided_gradients, attempt) if gradients and tests_strides else attempt
    )


def _outcome(
    fn: Function,
    case: AnyCase,
    expected: Expected,
    device: torch.device,
    gradients: bool,
    lay_out: Callable[[Tensor], Tensor] = Tensor.contiguous,
) -> Outcome:
    inputs = case.inputs(device)
    try:
        with _EmptyIsNan():
            got = results(fn, case, inputs, gradients, lay_out)
    except Exception as error:
        needs_gpu = _what_needs_a_gpu(error) if device.type == "cpu" else ""
        if needs_gpu:
            problem = f"a CPU cannot run {needs_gpu}\n  at {line_of_error(error)}"
            return Outcome(case, problem, undecided=True)
        refused = case.option_refusable_by(fn)
        if refused:
            return Outcome(case, lacks=refused)
        return Outcome(case, explain_run_error(error))
    if not _same_tensors(inputs.args, case.inputs(device).args):
        return Outcome(case, "changed its inputs")
    mismatch = _wrong_type_or_shape(case, got, expected.plain)
    if mismatch:
        return Outcome(case, mismatch)
    return _compared(case, got, expected)


def _what_needs_a_gpu(error: Exception) -> str:
    if isinstance(error, NotInterpreted):
        return str(error)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return "a launcher that uses torch.cuda" if "torch.cuda" in modules else ""


def _also_with_strided_gradients(attempt: Callable[..., Outcome]) -> Outcome:
    outcome = attempt()
    if outcome.problem or outcome.lacks:
        return outcome
    given: list[Tensor] = []

    def lay_out(gradient: Tensor) -> Tensor:
        """With its dimensions in reverse order, and a gap after each element."""
        reverse = list(reversed(range(gradient.ndim)))
        with_gaps = gradient.new_full((*reversed(gradient.shape), 2), torch.nan)
        given.append(with_gaps[..., 0].permute(reverse).copy_(gradient))
        return given[-1]

    strided = attempt(lay_out)
    if not strided.problem:
        return outcome
    cause, *where = strided.problem.split("\n")
    problem = "\n".join([f"{cause.rstrip('.')}, {STRIDED}", *where])
    return replace(strided, problem=problem, strided_gradients=list(map(_address, given)))


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _same_tensors(used: Sequence[object], fresh: Sequence[object]) -> bool:
    pairs = zip(tree_leaves(used), tree_leaves(fresh), strict=True)
    tensors = [(x, y) for x, y in pairs if isinstance(x, Tensor)]
    return all(torch.equal(_bytes_of(x), _bytes_of(y)) for x, y in tensors)


def _bytes_of(x: Tensor) -> Tensor:
    """Unlike values, they can be compared in every dtype, and where there is NaN."""
    return x.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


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


def _compared(case: AnyCase, got: Named, expected: Expected) -> Outcome:
    shares = {name: expected.shares(name, x) for name, x in got.items() if x.numel()}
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
    picture = _as_picture(case, shares[worst])
    return Outcome(case, problem, picture, worst, address=_address(got[worst]))


def _as_picture(case: AnyCase, shares: Tensor) -> Tensor:
    """Attention's tensors are drawn as [B, H, T, D], and any other as rows and columns."""
    shares = torch.atleast_2d(shares)
    if isinstance(case, Case):
        return shares[..., None, None].flatten(3)
    return shares.flatten(0, -2)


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
