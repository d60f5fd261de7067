"""Testing a function that has a kernel's signature against a float64 reference."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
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
from kit.devices import Device, choose_device, float64_device
from kit.display import Summarized, progress
from kit.errors import KitError
from kit.kernels.launch import (
    HAS_TRITON,
    SETTINGS,
    V_HEAD_SIZE,
    LacksOption,
    capability,
    launch_settings,
    triton_internals,
)
from kit.kernels.reference import allowed_error, errors
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import accepted, call_foreign, interpreting_on_cpu, name_of, parameters_of
from kit.views.plots import plot_errors, plot_margins
from kit.workbench.cases import ATTENTION_CASES, EXTENSIONS, ROPE_CASES, Case
from kit.workbench.compiler_report import DoesNotCompile, check_targets, compile_report
from kit.workbench.source_lines import explain_run_error, is_users, unreached_branches

MOST_SHRINKING_STEPS = 60
SMALL_TILES = Tiles(32, 32)  # so that short cases cross tile edges


@dataclass(frozen=True)
class Outcome:
    """One case's result. `errors` has the shape of the worst of the output and its gradients, and 1 is the limit."""

    case: Case
    problem: str = ""  # empty for a pass
    errors: Tensor | None = None
    worst: str = "output"
    lacks: str = ""  # the missing option that kept the case from running


@dataclass(frozen=True, repr=False)
class Check(Summarized):
    """`table` has a row for each case, with its `error` as a share of what is allowed.

    `smallest` is the first failure, shrunk for as long as it went on failing. `skipped` counts the cases left
    out, by the keyword that the function or the reference does not take. `unreached` names each branch that no case
    entered in the interpreter, and `compiled_for` is the GPU that the user's Triton code was compiled for.
    """

    name: str
    table: pd.DataFrame
    smallest: Outcome | None
    skipped: Counter[str]
    launches: Counter[str]
    unreached: Sequence[str] = ()
    compiled_for: str | None = None

    @property
    def passed(self) -> bool:
        return self.smallest is None

    def __bool__(self) -> bool:
        return self.passed

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Where the smallest failing case is wrong. After a pass, how near the closest cases came to the limit."""
        if self.smallest is None:
            return plot_margins(self.table.set_index("case")["error"], ax=ax)
        if self.smallest.errors is None:
            raise KitError(f"There are no errors to draw: {self.smallest.problem}")
        return plot_errors(self.smallest.errors.numpy(), self.smallest.worst, str(self.smallest.case), ax=ax)

    def _summary(self) -> tuple[str, dict[str, Any]]:
        failed, total = (self.table["problem"] != "").sum(), len(self.table)
        if self.smallest is None:
            title, rows = f"passed all {total} cases", {"worst error": f"{self.table['error'].max():.0%} of the limit"}
        else:
            title = f"failed {failed} of {total} cases"
            rows = {"smallest failure": str(self.smallest.case), "problem": self.smallest.problem}
        if self.skipped:
            names = {option: f"{option}=" if option.isidentifier() else option for option in self.skipped}
            rows["not tested"] = ", ".join(f"{names[option]} ({count})" for option, count in self.skipped.items())
        if self.unreached:
            rows["never reached"] = "\n".join(self.unreached)
        if self.compiled_for:
            rows["compiles for"] = self.compiled_for
        if self.launches:
            rows["ran"] = ", ".join(self.launches)
        return f"{self.name} {title}", rows


def check_attention(
    fn: Callable[..., object],
    *,
    reference: Callable[..., object] = kernels.reference.attention,
    gradients: bool = False,
    device: Device = "auto",
    target: str | None = "sm_90",
) -> Check:
    """Test a function with the signature of `kernels.attention` on awkward shapes, strides, dtypes and masks.

    Against `reference` in float64, it may be twice as wrong as `reference` is in the case's own dtype, plus one
    rounding. An exception, a changed input and an unwritten output are failures too. The interpreter accepts code
    that the compiler rejects, so on a CPU any Triton code of yours is also compiled for `target`.
    """
    return _sweep(fn, reference, ATTENTION_CASES, Case.attention_inputs, 3 if gradients else 0, device, target)


def check_rope(
    fn: Callable[..., object],
    *,
    reference: Callable[..., object] = kernels.reference.rope,
    gradients: bool = False,
    device: Device = "auto",
    target: str | None = "sm_90",
) -> Check:
    """Test a function with the signature of `kernels.rope`, in the same way as `check_attention`."""
    return _sweep(fn, reference, ROPE_CASES, Case.rope_inputs, 1 if gradients else 0, device, target)


@torch.inference_mode(False)
def _sweep(
    fn: Callable[..., object], reference: Callable[..., object], cases: Sequence[Case], inputs_of: Callable[..., Any],
    differentiated: int, device: Device, target: str | None,
) -> Check:  # fmt: skip
    device = choose_device(device)
    check_targets(target or [])

    def run(case: Case) -> Outcome:
        if case.dtype == torch.bfloat16 and device.type == "cuda" and capability(device) < 80:
            return Outcome(case, lacks="bfloat16, which this GPU lacks")
        if lacking := _lacking(fn, reference, case, set(inputs_of(case, "cpu")[1])):
            return Outcome(case, lacks=lacking)
        return _run_case(fn, reference, case, partial(inputs_of, case), device, differentiated)

    interpreted = HAS_TRITON and device.type == "cpu"
    # A GPU keeps the table's tiles, which are the ones that it will run.
    tiles = SETTINGS.get().tiles or (SMALL_TILES if interpreted else None)
    with launch_settings(tiles=tiles), kernels.count_launches() as launches:
        with triton_internals().covering() if interpreted else nullcontext() as coverage:
            ordered = sorted(cases, key=lambda case: (len(case.extensions), case.size))
            outcomes = [run(case) for case in progress(ordered, desc="checking", unit="case")]
        first = next((outcome for outcome in outcomes if outcome.problem), None)
        smallest = first and _shrink(first, run)
    skipped = Counter(outcome.lacks for outcome in outcomes if outcome.lacks)
    outcomes = [outcome for outcome in outcomes if not outcome.lacks]
    if not outcomes:
        raise KitError(f"{name_of(fn)} could run none of the cases, because it lacks {', '.join(skipped)}.")

    unreached, compiled_for = [], None
    if coverage is not None and smallest is None:
        unreached = unreached_branches(coverage.functions, coverage.lines)
        has_own_code = any(is_users(function.__code__.co_filename) for function in coverage.functions)
        if target and has_own_code and not triton_internals().compiler_is_off():
            smallest, compiled_for = _compile(fn, outcomes, partial(inputs_of, device=device), differentiated, target)
            outcomes = [smallest if smallest and one.case == smallest.case else one for one in outcomes]
    rows = [(str(one.case), None if one.errors is None else one.errors.max().item(), one.problem) for one in outcomes]
    table = pd.DataFrame(rows, columns=["case", "error", "problem"])
    return Check(name_of(fn), table, smallest, skipped, launches, unreached, compiled_for)


def _lacking(fn: Callable[..., object], reference: Callable[..., object], case: Case, keywords: set[str]) -> str:
    """The first option of `case` that either function's signature rules out, or ""."""
    if missing := keywords - (accepted(fn, keywords) & accepted(reference, keywords)):
        return min(missing)
    # A signature cannot show whether V may have its own head size, so the other extensions stand for it.
    return V_HEAD_SIZE if case.v_dim and not (accepted(fn, EXTENSIONS) and accepted(reference, EXTENSIONS)) else ""


def _may_refuse(function: Callable[..., object], case: Case) -> bool:
    """A function that takes the extensions only through **options has not claimed to support them."""
    return bool(case.extensions) and parameters_of(function).keys().isdisjoint(EXTENSIONS)


def _results(
    function: Callable[..., object], case: Case, tensors: list[Tensor], options: dict[str, Any], count: int
) -> dict[str, Tensor]:
    """The outputs by name, and the gradients of the first `count` tensors and of any sinks."""
    leaves = dict(zip("qkv" if count > 1 else "x", tensors[:count], strict=False))
    if leaves and case.sinks:
        leaves["the sinks"] = options["sinks"]
    for leaf in leaves.values():
        leaf.requires_grad_()
    with torch.set_grad_enabled(bool(leaves)):
        outs = call_foreign(function, tensors, options)
    outs = outs if case.return_lse else [outs]
    results = {name: out.detach() for name, out in zip(("output", "log-sum-exp"), outs, strict=False)}
    if leaves:
        generator = torch.Generator().manual_seed(5)
        d_outs = [torch.randn(out.shape, generator=generator).to(case.dtype).to(out) for out in outs]
        with interpreting_on_cpu(outs[0]):
            gradients = torch.autograd.grad(outs, list(leaves.values()), d_outs, materialize_grads=True)
        results |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def _run_case(
    fn: Callable[..., object],
    reference: Callable[..., object],
    case: Case,
    inputs: Callable[[torch.device], tuple[Any, Any]],
    device: torch.device,
    differentiated: int,
) -> Outcome:
    untouched, options = inputs(float64_device(device))
    if case.sinks:
        options["sinks"] = options["sinks"].double()
    try:
        plain = _results(reference, case, *inputs(device), differentiated)
        exact = _results(reference, case, [x.double() for x in untouched], options, differentiated)
    except Exception as error:
        if _may_refuse(reference, case):
            return Outcome(case, lacks=case.extensions[0])
        raise KitError(f"The reference itself fails on {case}: {explain_run_error(error)}") from error

    tensors, options = inputs(device)
    try:
        with _EmptyIsNan():
            got = _results(fn, case, tensors, options, differentiated)
    except Exception as error:
        if isinstance(error, LacksOption) and error.option in case.extensions:
            return Outcome(case, lacks=error.option)
        if _may_refuse(fn, case):
            return Outcome(case, lacks=case.extensions[0])
        return Outcome(case, f"raised {explain_run_error(error)}")
    if not all(map(torch.equal, tensors, inputs(device)[0])):
        return Outcome(case, "changed its inputs")
    if got["output"].dtype != case.dtype:
        return Outcome(case, f"returned {got['output'].dtype} for {case.dtype} inputs")

    shares = {name: errors(got[name], exact[name]).cpu() / allowed_error(exact[name], plain[name]) for name in got}
    worst = max(shares, key=lambda name: min(shares[name].max().item(), 1))  # a wrong output before its gradients
    share = shares[worst].max().item()
    how = "NaN, infinite or never written" if share == torch.inf else f"off by {share:,.1f} times the limit"
    by_head = shares[worst].reshape(*torch.atleast_2d(shares[worst]).shape, 1, 1).flatten(3)  # as [B, H, T, D]
    return Outcome(case, f"the {worst} is {how}" if share > 1 else "", by_head, worst)


def _compile(
    fn: Callable[..., object], passed: list[Outcome], inputs_of: Callable[[Case], Any], differentiated: int, target: str
) -> tuple[Outcome | None, str | None]:
    """Compile the bf16 cases and those with the most options. Returns the first failure, or `target` on success."""
    cases = [outcome.case for outcome in passed]
    chosen = [case for case in cases if case.dtype == torch.bfloat16]
    for decodes in (False, True):
        alike = [case for case in cases if (case.queries == 1) == decodes]
        chosen.append(max(alike, key=lambda case: (len(case.extensions), len(case.unusual()))))
    compiled_for = None
    for case in progress(chosen, desc="compiling", unit="case"):
        try:
            compile_report(_results, fn, case, *inputs_of(case), differentiated, targets=target, tiles=SMALL_TILES)
        except DoesNotCompile as error:
            return Outcome(case, str(error)), None
        except Exception:  # it serves this case without Triton, or it looks at results, which compiling does not give
            continue
        compiled_for = target
    return None, compiled_for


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

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        if (
            function in (torch.empty, torch.empty_like, torch.empty_permuted, Tensor.new_empty)
            and out.is_floating_point()
        ):
            out.data.fill_(torch.nan)
        return out
