"""Holding a function with a kernel's signature to a float64 reference."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kit import kernels
from kit.devices import choose_device
from kit.display import Summarized, progress
from kit.errors import KitError
from kit.kernels.launch import SETTINGS, launch_settings
from kit.kernels.tile_sizes import Tiles
from kit.kernels.tolerance import allowed_error
from kit.kernels.user_functions import accepted, call_foreign, interpreting_on_cpu, name_of
from kit.views.kernel_errors import plot_errors
from kit.workbench.cases import ATTENTION_CASES, ROPE_CASES, Case

MOST_SHRINKING_STEPS = 60


@dataclass(frozen=True)
class Outcome:
    """One case's result. `errors` has the shape of the worst of the output and its gradients, and 1 is the limit."""

    case: Case
    problem: str = ""  # empty for a pass
    errors: Tensor | None = None
    worst: str = "output"


@dataclass(frozen=True, repr=False)
class Check(Summarized):
    """`table` has a row for each case, with its `error` as a share of what is allowed.

    `smallest` is the first failure, shrunk for as long as it went on failing. `skipped` counts the cases left
    out, by the keyword that the function or the reference does not take.
    """

    name: str
    table: pd.DataFrame
    smallest: Outcome | None
    skipped: Counter[str]
    launches: Counter[str]

    @property
    def passed(self) -> bool:
        return self.smallest is None

    def __bool__(self) -> bool:
        return self.passed

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Where the smallest failing case is wrong."""
        if self.smallest is None or self.smallest.errors is None:
            raise KitError(f"There are no errors to draw: {self.smallest.problem if self.smallest else 'all passed'}.")
        return plot_errors(self.smallest.errors.numpy(), self.smallest.worst, str(self.smallest.case), ax=ax)

    def _summary(self) -> tuple[str, dict[str, Any]]:
        failed, total = (self.table["problem"] != "").sum(), len(self.table)
        if self.smallest is None:
            title, rows = f"passed all {total} cases", {"worst error": f"{self.table['error'].max():.0%} of the limit"}
        else:
            title = f"failed {failed} of {total} cases"
            rows = {"smallest failure": str(self.smallest.case), "problem": self.smallest.problem}
        if self.skipped:
            rows["not tested"] = ", ".join(f"{keyword}= ({count})" for keyword, count in self.skipped.items())
        if self.launches:
            rows["ran"] = ", ".join(self.launches)
        return f"{self.name} {title}", rows


def check_attention(
    fn: Callable[..., Tensor],
    *,
    reference: Callable[..., Tensor] = kernels.reference.attention,
    gradients: bool = False,
    device: Any = "auto",
) -> Check:
    """Sweep `fn`, which has the signature of `kernels.attention`, over awkward shapes, strides, dtypes and masks.

    Against `reference` in float64, it may be twice as wrong as `reference` is in the case's own dtype, plus one
    rounding. An exception, a changed input and an unwritten output are failures too.
    """
    return _sweep(fn, reference, ATTENTION_CASES, Case.attention_inputs, 3 if gradients else 0, device)


def check_rope(
    fn: Callable[..., Tensor],
    *,
    reference: Callable[..., Tensor] = kernels.reference.rope,
    gradients: bool = False,
    device: Any = "auto",
) -> Check:
    """`check_attention` for a function with the signature of `kernels.rope`."""
    return _sweep(fn, reference, ROPE_CASES, Case.rope_inputs, 1 if gradients else 0, device)


def _sweep(
    fn: Any, reference: Any, cases: Sequence[Case], inputs_of: Callable[..., Any], differentiated: int, device: Any
) -> Check:
    device = choose_device(device)
    runnable, skipped = [], Counter[str]()
    for case in sorted(cases, key=lambda case: case.size):
        keywords = inputs_of(case, "cpu")[1].keys()
        if missing := keywords - (accepted(fn, keywords) & accepted(reference, keywords)):
            skipped[min(missing)] += 1
        else:
            runnable.append(case)

    def run(case: Case) -> Outcome:
        return _run_case(fn, reference, case, partial(inputs_of, case, device), differentiated)

    # Small tiles let short cases cross tile edges. A GPU keeps the table's, which are the ones that it will run.
    tiles = SETTINGS.get().tiles or (Tiles(32, 32) if device.type == "cpu" else None)
    with launch_settings(tiles=tiles), kernels.count_launches() as launches:
        outcomes = [run(case) for case in progress(runnable, desc="checking", unit="case")]
        first = next((outcome for outcome in outcomes if outcome.problem), None)
        smallest = first and _shrink(first, run)
    rows = [(str(one.case), None if one.errors is None else one.errors.max().item(), one.problem) for one in outcomes]
    return Check(name_of(fn), pd.DataFrame(rows, columns=["case", "error", "problem"]), smallest, skipped, launches)


def _run_case(fn: Any, reference: Any, case: Case, inputs: Callable[[], Any], differentiated: int) -> Outcome:
    def results(function: Any, tensors: list[Tensor], options: dict[str, Any]) -> list[Tensor]:
        """The output, and the gradients of the first `differentiated` tensors."""
        leaves = [x.requires_grad_() for x in tensors[:differentiated]]
        with torch.set_grad_enabled(bool(leaves)):
            out = call_foreign(function, tensors, options)
        if not leaves:
            return [out]
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(5)).to(case.dtype).to(out)
        with interpreting_on_cpu(out):
            return [out.detach(), *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)]

    untouched, options = inputs()
    try:
        plain, exact = results(reference, *inputs()), results(reference, [x.double() for x in untouched], options)
    except Exception as error:
        raise KitError(f"The reference itself fails on {case}: {type(error).__name__}: {error}") from error

    tensors, options = inputs()
    try:
        with _EmptyIsNan():
            got = results(fn, tensors, options)
    except Exception as error:
        return Outcome(case, f"raised {type(error).__name__}: {error}")
    if not all(map(torch.equal, tensors, untouched)):
        return Outcome(case, "changed its inputs")
    if got[0].dtype != case.dtype:
        return Outcome(case, f"returned {got[0].dtype} for {case.dtype} inputs")

    names = ["output", *(f"gradient of {name}" for name in ("qkv" if differentiated > 1 else "x"))]
    errors = {
        name: ((one.double() - truth).abs() / allowed_error(truth, usual)).nan_to_num(torch.inf, torch.inf).cpu()
        for name, one, usual, truth in zip(names, got, plain, exact, strict=False)
    }
    worst = max(errors, key=lambda name: min(errors[name].max().item(), 1))  # a wrong output before its gradients
    share = errors[worst].max().item()
    how = "NaN, infinite or never written" if share == torch.inf else f"off by {share:,.1f} times the limit"
    return Outcome(case, f"the {worst} is {how}" if share > 1 else "", errors[worst], worst)


def _shrink(failure: Outcome, run: Callable[[Case], Outcome]) -> Outcome:
    """Take any simpler case that fails in the same way, until none does."""
    tried, waiting = {failure.case}, list(failure.case.simpler())
    while waiting and len(tried) <= MOST_SHRINKING_STEPS:
        if (case := waiting.pop(0)) not in tried and case.queries + case.cached > 0:
            tried.add(case)
            outcome = run(case)
            if outcome.problem and (outcome.errors is None) == (failure.errors is None):
                failure, waiting = outcome, list(case.simpler())
    return failure


class _EmptyIsNan(TorchFunctionMode):
    """Fresh memory often holds the last result, which would hide an output that is never written."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        if function in (torch.empty, torch.empty_like, Tensor.new_empty) and out.is_floating_point():
            out.data.fill_(torch.nan)
        return out
