"""Testing a function against a float64 reference, on a list of cases."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit import kernels
from kit.devices import Device, choose_device
from kit.display.progress import progress
from kit.display.summaries import Summarized
from kit.errors import KitError
from kit.kernels.launch import HAS_TRITON, SETTINGS, launch_settings, noting_edits, triton_internals
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import is_kernel, name_of
from kit.workbench.cases import ATTENTION_CASES, ROPE_CASES, Case, representatives
from kit.workbench.check_plots import plot_errors, plot_margins
from kit.workbench.compiler_report import DoesNotCompile, check_targets, compile_launches
from kit.workbench.given_case import GivenCase
from kit.workbench.outcome import AnyCase, Function, Outcome, outcome_of, results
from kit.workbench.source_lines import is_users, unreached_branches

MOST_SHRINKING_STEPS = 60
SMALL_TILES = Tiles(32, 32)  # so that short cases cross tile edges


@dataclass(frozen=True, repr=False)
class Check(Summarized):
    """`table` has a row for each case, with its `error` as a share of what is allowed.

    `smallest` is the first failure, shrunk for as long as it went on failing. `skipped` counts the cases left
    out, by the keyword that the function or the reference does not take. `unreached` names each branch that no case
    entered in the interpreter, and `compiled_for` is the GPU that the user's Triton code was compiled for.
    `edits` names the edited functions that ran in place of the kit's.
    """

    name: str
    table: pd.DataFrame
    smallest: Outcome | None
    skipped: Counter[str]
    launches: Counter[str]
    unreached: Sequence[str] = ()
    compiled_for: str | None = None
    edits: Sequence[str] = ()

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
        return plot_errors(
            self.smallest.errors.numpy(), self.smallest.worst, str(self.smallest.case), ax=ax
        )

    def _summary(self) -> tuple[str, dict[str, Any]]:
        failed, total = (self.table["problem"] != "").sum(), len(self.table)
        if self.smallest is None:
            title, rows = (
                f"passed all {total} cases",
                {"worst error": f"{self.table['error'].max():.0%} of the limit"},
            )
        else:
            title = f"failed {failed} of {total} cases"
            rows = {"smallest failure": str(self.smallest.case), "problem": self.smallest.problem}
            if self.smallest.errors is not None:
                hint = ", and workbench.diff of your edited function shows what you changed" * bool(
                    self.edits
                )
                rows["next"] = f"This result's plot() shows where it is wrong{hint}."
        if self.edits:
            rows["your edits"] = ", ".join(self.edits)
        if self.skipped:
            names = {
                option: f"{option}=" if option.isidentifier() else option for option in self.skipped
            }
            rows["not tested"] = ", ".join(
                f"{names[option]} ({count})" for option, count in self.skipped.items()
            )
        if self.unreached:
            rows["never reached"] = "\n".join(self.unreached)
        if self.compiled_for:
            rows["compiles for"] = self.compiled_for
        if self.launches:
            rows["ran"] = ", ".join(self.launches)
        return f"{self.name} {title}", rows


@torch.inference_mode(False)
def check(
    fn: Function,
    reference: Function,
    cases: Sequence[Sequence[object] | Case],
    *,
    gradients: bool = False,
    device: Device = "auto",
    target: str | None = "sm_90",
) -> Check:
    """Test any function that launches Triton kernels against `reference`, which computes the same in plain PyTorch.

    `cases` is a list of tuples of arguments, and both functions return one or more tensors. Against `reference` in
    float64, `fn` may be twice as wrong as `reference` is in the case's own dtype, plus one rounding. An exception, a
    changed input and an unwritten output are failures too. `gradients=True` also tests the gradients of the tensors
    that require one or, if none does, of all float tensors.

    On a CPU the kernels are interpreted, once for each config that they are autotuned over, and an address outside
    their tensors is a failure. The interpreter accepts code that the compiler rejects, so your kernels are then also
    compiled for the GPU `target`.
    """
    device, chosen = choose_device(device), _as_cases(cases)
    check_targets(target or [])
    if not (callable(fn) and callable(reference)) or is_kernel(fn):
        raise KitError(
            f"A check takes two functions that return their results; got {fn!r} and {reference!r}."
        )
    interpreted = HAS_TRITON and device.type == "cpu"
    # A GPU keeps the table's tiles, which are the ones that it will run.
    tiles = SETTINGS.get().tiles or (SMALL_TILES if interpreted else None)
    with (
        launch_settings(tiles=tiles),
        kernels.count_launches() as launches,
        noting_edits() as edits,
        triton_internals().covering() if interpreted else nullcontext() as coverage,
    ):
        run = partial(
            _with_each_config,
            partial(outcome_of, fn, reference, device=device, gradients=gradients),
            coverage,
        )
        outcomes = [run(case) for case in progress(chosen, desc="checking", unit="case")]
        first = next((outcome for outcome in outcomes if outcome.problem), None)
        smallest = first and _shrink(first, run)
    skipped = Counter(outcome.lacks for outcome in outcomes if outcome.lacks)
    outcomes = [outcome for outcome in outcomes if not outcome.lacks]
    if not outcomes:
        raise KitError(
            f"{name_of(fn)} could run none of the cases, because it lacks {', '.join(skipped)}."
        )

    unreached, compiled_for = [], None
    if coverage is not None and smallest is None:
        unreached = unreached_branches(coverage.functions, coverage.lines)
        has_own_code = any(
            is_users(function.__code__.co_filename) for function in coverage.functions
        )
        if target and has_own_code and not triton_internals().compiler_is_off():
            smallest, compiled_for = _compile(fn, [one.case for one in outcomes], gradients, target)
            outcomes = [
                smallest if smallest and one.case == smallest.case else one for one in outcomes
            ]
    rows = [
        (str(one.case), None if one.errors is None else one.errors.max().item(), one.problem)
        for one in outcomes
    ]
    table = pd.DataFrame(rows, columns=["case", "error", "problem"])
    return Check(
        name_of(fn), table, smallest, skipped, launches, unreached, compiled_for, sorted(edits)
    )


def check_attention(
    fn: Function,
    *,
    reference: Function = kernels.reference.attention,
    gradients: bool = False,
    device: Device = "auto",
    target: str | None = "sm_90",
) -> Check:
    """`check` a function with the signature of `kernels.attention`, on awkward shapes, strides, dtypes and masks.

    Cases that need a keyword which `fn` or `reference` lacks are skipped, and the first failure is shrunk.
    """
    return check(fn, reference, ATTENTION_CASES, gradients=gradients, device=device, target=target)


def check_rope(
    fn: Function,
    *,
    reference: Function = kernels.reference.rope,
    gradients: bool = False,
    device: Device = "auto",
    target: str | None = "sm_90",
) -> Check:
    """`check` a function with the signature of `kernels.rope`, in the same way as `check_attention`."""
    return check(fn, reference, ROPE_CASES, gradients=gradients, device=device, target=target)


def _as_cases(cases: Any) -> Sequence[AnyCase]:
    """The kit's own run from the plainest on, so that the first failure is a small one."""
    cases = list(cases) if isinstance(cases, Iterable) else []
    if cases and all(isinstance(case, Case) for case in cases):
        return sorted(cases, key=lambda case: (len(case.extensions), case.size))
    if not (cases and all(isinstance(case, tuple | list) for case in cases)):
        raise KitError(
            "cases must be a list of tuples of arguments, such as [(x, weight)], or [(x,)] for one argument."
        )
    return [GivenCase(number, args) for number, args in enumerate(cases)]


def _with_each_config(run: Callable[[AnyCase], Outcome], coverage: Any, case: AnyCase) -> Outcome:
    """A GPU could pick any config of an autotuned kernel, so the interpreter tries them all. Returns the worst."""
    if coverage is None:
        return run(case)
    outcomes: list[Outcome] = []
    while not outcomes or len(outcomes) < max(coverage.tuned.values(), default=0):
        coverage.choice, coverage.tuned = len(outcomes), {}
        outcomes.append(outcome := run(case))
        if outcome.problem and coverage.tuned:
            return replace(
                outcome, problem=f"with {' and '.join(coverage.tuned)}: {outcome.problem}"
            )
    return max(outcomes, key=lambda one: 0 if one.errors is None else one.errors.max().item())


def _compile(
    fn: Function, cases: list[Any], gradients: bool, target: str
) -> tuple[Outcome | None, str | None]:
    """Returns the first failure, or `target` on success."""
    compiled_for = None
    for case in progress(
        representatives(cases) if isinstance(cases[0], Case) else cases,
        desc="compiling",
        unit="case",
    ):
        args, options = case.inputs("cpu")
        try:
            compile_launches(
                partial(results, fn, case, args, options, gradients), target, SMALL_TILES
            )
        except DoesNotCompile as error:
            return Outcome(case, str(error)), None
        except Exception:  # it serves this case without Triton, or it looks at results, which compiling does not give
            continue
        compiled_for = target
    return None, compiled_for


def _shrink(failure: Outcome, run: Callable[[AnyCase], Outcome]) -> Outcome:
    """Take any simpler case that fails in the same way, until none does."""
    tried, waiting = (
        {failure.case},
        list(failure.case.simpler()) if isinstance(failure.case, Case) else [],
    )
    while waiting and len(tried) <= MOST_SHRINKING_STEPS:
        if (case := waiting.pop(0)) not in tried and case.queries + case.cached > 0:
            tried.add(case)
            outcome = run(case)
            if outcome.problem and (outcome.errors is None) == (failure.errors is None):
                failure, waiting = outcome, list(case.simpler())
    return failure
