"""Testing a function against a float64 reference, on a list of cases."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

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
from kit.workbench.case_lists import ATTENTION_CASES, ROPE_CASES, worth_compiling
from kit.workbench.cases import Case, Function
from kit.workbench.check_plots import plot_errors, plot_margins
from kit.workbench.compiling import DoesNotCompile, check_targets, compile_launches
from kit.workbench.given_case import GivenCase
from kit.workbench.outcome import AnyCase, Outcome, outcome_of, results
from kit.workbench.source_lines import is_users, unreached_branches

if TYPE_CHECKING:
    from kit.kernels.triton_internals import Coverage

Runner = Callable[[AnyCase], Outcome]
MOST_SHRINKING_STEPS = 60
SMALL_TILES = Tiles(32, 32)  # so that short cases cross tile edges


@dataclass(frozen=True, repr=False)
class Check(Summarized):
    """The verdict on a function. It is true if the function passed.

    Attributes:
        name: The function's name.
        table: A row for each case, with its `error` as a share of what is allowed.
        smallest: The first failure, shrunk for as long as it went on failing.
        skipped: The cases left out, counted by what the function or the reference lacks.
        launches: The kit's kernels that ran.
        unreached: Each branch that no case entered in the interpreter.
        compiled_for: The GPU that the user's Triton code was compiled for.
        edits: The edited functions that ran in place of the kit's.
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
        """Draw where the smallest failure is wrong or, after a pass, the closest cases' errors."""
        failure = self.smallest
        if failure is None:
            return plot_margins(self.table.set_index("case")["error"], ax=ax)
        if failure.errors is None:
            raise KitError(f"There are no errors to draw: {failure.problem}")
        return plot_errors(failure.errors.numpy(), failure.worst, str(failure.case), ax=ax)

    def _summary(self) -> tuple[str, dict[str, str]]:
        verdict, rows = self._verdict()
        if self.edits:
            rows["your edits"] = ", ".join(self.edits)
        if self.skipped:
            rows["not tested"] = _listed(self.skipped)
        if self.unreached:
            rows["never reached"] = "\n".join(self.unreached)
        if self.compiled_for:
            rows["compiles for"] = self.compiled_for
        if self.launches:
            rows["ran"] = ", ".join(self.launches)
        return f"{self.name} {verdict}", rows

    def _verdict(self) -> tuple[str, dict[str, str]]:
        total = len(self.table)
        if self.smallest is None:
            worst = self.table["error"].max()
            return f"passed all {total} cases", {"worst error": f"{worst:.0%} of the limit"}

        rows = {"smallest failure": str(self.smallest.case), "problem": self.smallest.problem}
        if self.smallest.errors is not None:
            hint = "This result's plot() shows where it is wrong"
            if self.edits:
                hint += ", and workbench.diff of your edited function shows what you changed"
            rows["next"] = f"{hint}."
        failed = (self.table["problem"] != "").sum()
        return f"failed {failed} of {total} cases", rows


def _listed(skipped: Counter[str]) -> str:
    entries = []
    for lack, count in skipped.items():
        label = f"{lack}=" if lack.isidentifier() else lack
        entries.append(f"{label} ({count})")
    return ", ".join(entries)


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
    """Test any function that launches Triton kernels against `reference`, which computes the same
    in plain PyTorch.

    Against `reference` in float64, `fn` may be twice as wrong as `reference` is in the case's own
    dtype, plus one rounding. An exception, a changed input and an unwritten output are failures
    too. On a CPU the kernels are interpreted, once for each config that they are autotuned over,
    and an address outside their tensors is a failure.

    Args:
        fn: The function to test. It returns one or more tensors.
        reference: A function that takes the same arguments, and returns the same results.
        cases: A list of tuples of arguments. Each tensor is copied with its strides.
        gradients: Whether to test gradients too: those of the tensors that require one or, if none
            does, of all float tensors.
        device: Where the cases run.
        target: The GPU to compile your kernels for after they pass on a CPU, since the interpreter
            accepts code that the compiler rejects. None skips that.

    Returns:
        A `Check`, which is true if every case passed.

    Example:
        >>> def my_norm(x):
        ...     return x / x.square().sum(dim=-1, keepdim=True).sqrt()
        >>> cases = [(torch.randn(3, 50),), (torch.randn(50, 3).T,)]
        >>> kit.workbench.check(my_norm, torch.nn.functional.normalize, cases).passed
        True
    """
    device = choose_device(device)
    chosen = _as_cases(cases)
    if target:
        check_targets(target)
    if not callable(fn) or not callable(reference) or is_kernel(fn):
        raise KitError(
            f"A check takes two functions that return their results; got {fn!r} and {reference!r}."
        )

    interpreted = HAS_TRITON and device.type == "cpu"
    tiles = SETTINGS.get().tiles
    if tiles is None and interpreted:  # a GPU keeps the table's, which are the ones that it runs
        tiles = SMALL_TILES
    with (
        launch_settings(tiles=tiles),
        kernels.count_launches() as launches,
        noting_edits() as edits,
        triton_internals().covering() if interpreted else nullcontext() as coverage,
    ):
        run: Runner = partial(outcome_of, fn, reference, device=device, gradients=gradients)
        if coverage is not None:
            run = partial(_with_each_config, run, coverage)
        outcomes = [run(case) for case in progress(chosen, desc="checking", unit="case")]
        failures = [outcome for outcome in outcomes if outcome.problem]
        smallest = _shrink(failures[0], run) if failures else None

    skipped = Counter(outcome.lacks for outcome in outcomes if outcome.lacks)
    ran = [outcome for outcome in outcomes if not outcome.lacks]
    if not ran:
        raise KitError(
            f"{name_of(fn)} could run none of the cases, because it lacks {', '.join(skipped)}."
        )

    unreached = []
    compiled_for = None
    if coverage is not None and smallest is None:
        unreached = unreached_branches(coverage.functions, coverage.lines)
        if target and _can_compile_own_code(coverage):
            smallest, compiled_for = _compile(fn, [one.case for one in ran], gradients, target)
            if smallest is not None:
                ran = [smallest if one.case == smallest.case else one for one in ran]

    rows = [(str(one.case), one.largest_error, one.problem) for one in ran]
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
    """`check` a function with the signature of `kernels.attention`, on awkward shapes, strides,
    dtypes and masks.

    Cases that need a keyword which `fn` or `reference` lacks are skipped, and the first failure is
    shrunk.

    Args:
        fn: The function to test. It takes q, k and v, and any keywords of `kernels.attention`.
        reference: What `fn` should compute, in plain PyTorch.
        gradients: Whether to test the gradients of q, k, v and the softmax's `sinks` too.
        device: Where the cases run.
        target: The GPU to compile your kernels for after they pass on a CPU, or None.

    Example:
        >>> def too_wide(q, k, v, window=None):
        ...     return kit.kernels.attention(q, k, v, window=window + 1 if window else None)
        >>> print(kit.workbench.check_attention(too_wide).smallest.case)
        batch 1, 1/1 heads of 16, 1 token, 2 keys, window 1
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
    """`check` a function with the signature of `kernels.rope`, in the same way as
    `check_attention`.

    Args:
        fn: The function to test. It takes x, cos and sin, and may take `pairing`.
        reference: What `fn` should compute, in plain PyTorch.
        gradients: Whether to test the gradient of x too.
        device: Where the cases run.
        target: The GPU to compile your kernels for after they pass on a CPU, or None.

    Example:
        >>> def backwards(x, cos, sin):
        ...     return kit.kernels.rope(x, cos, -sin)
        >>> kit.workbench.check_rope(backwards).passed
        False
    """
    return check(fn, reference, ROPE_CASES, gradients=gradients, device=device, target=target)


def _as_cases(cases: object) -> Sequence[AnyCase]:
    """The kit's own run from the plainest on, so that the first failure is a small one."""
    listed = list(cases) if isinstance(cases, Iterable) else []
    if listed and all(isinstance(case, Case) for case in listed):
        return sorted(listed, key=lambda case: (len(case.extensions), case.size))
    if listed and all(isinstance(case, tuple | list) for case in listed):
        return [GivenCase(number, args) for number, args in enumerate(listed)]
    raise KitError(
        "cases must be a list of tuples of arguments, such as [(x, weight)], or [(x,)] for one "
        "argument."
    )


def _with_each_config(run: Runner, coverage: "Coverage", case: AnyCase) -> Outcome:
    """The worst outcome over the configs of autotuned kernels, since a GPU could pick any."""
    outcomes: list[Outcome] = []
    configs = 1  # until a run shows how many there are
    while len(outcomes) < configs:
        coverage.choice = len(outcomes)
        coverage.tuned = {}
        outcome = run(case)
        if outcome.problem and coverage.tuned:
            config = " and ".join(coverage.tuned)
            return replace(outcome, problem=f"with {config}: {outcome.problem}")
        outcomes.append(outcome)
        configs = max(coverage.tuned.values(), default=1)
    return max(outcomes, key=lambda outcome: outcome.largest_error or 0)


def _can_compile_own_code(coverage: "Coverage") -> bool:
    files = [function.__code__.co_filename for function in coverage.functions]
    return any(map(is_users, files)) and not triton_internals().compiler_is_off()


def _compile(
    fn: Function, cases: Sequence[AnyCase], gradients: bool, target: str
) -> tuple[Outcome | None, str | None]:
    """The first failure, if any, and `target` if there is none and something was compiled."""
    the_kits = [case for case in cases if isinstance(case, Case)]
    if the_kits:
        cases = worth_compiling(the_kits)
    compiled_for = None
    for case in progress(cases, desc="compiling", unit="case"):
        call = partial(results, fn, case, case.inputs("cpu"), gradients)
        try:
            compile_launches(call, target, SMALL_TILES)
        except DoesNotCompile as error:
            return Outcome(case, str(error)), None
        except Exception:
            # `fn` serves this case without Triton, or it looks at results, and compiling has none.
            continue
        compiled_for = target
    return None, compiled_for


def _shrink(failure: Outcome, run: Runner) -> Outcome:
    """Take any simpler case that fails in the same way, until none does."""
    if not isinstance(failure.case, Case):
        return failure
    tried = {failure.case}
    waiting = list(failure.case.simpler())
    while waiting and len(tried) <= MOST_SHRINKING_STEPS:
        case = waiting.pop(0)
        if case in tried or case.keys <= 0:
            continue
        tried.add(case)
        outcome = run(case)
        same_kind = (outcome.errors is None) == (failure.errors is None)
        if outcome.problem and same_kind:
            failure = outcome
            waiting = list(case.simpler())
    return failure
