"""Testing a function against a float64 reference, on a list of cases."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit import kernels
from kit.devices import Device, choose_device
from kit.display.progress import progress
from kit.display.summaries import Summarized
from kit.errors import KitError
from kit.kernels.launch import HAS_TRITON, SETTINGS, launch_settings, noting_edits
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import is_kernel, name_of
from kit.workbench.case_lists import ATTENTION_CASES, ROPE_CASES, worth_compiling
from kit.workbench.cases import Case, Function
from kit.workbench.check_plots import plot_errors, plot_margins
from kit.workbench.compiling import check_targets
from kit.workbench.given_case import GivenCase
from kit.workbench.on_cpu import CpuJudge
from kit.workbench.outcome import Outcome, attempt_at
from kit.workbench.results import AnyCase
from kit.workbench.source_lines import unreached_branches
from kit.workbench.translated import as_attention, reference_for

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
        unchecked: What a CPU could not check in these kernels, each with its line.
    """

    name: str
    table: pd.DataFrame
    smallest: Outcome | None
    skipped: Counter[str]
    launches: Counter[str]
    unreached: Sequence[str] = ()
    compiled_for: str | None = None
    edits: Sequence[str] = ()
    unchecked: Sequence[str] = ()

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
        if self.unchecked:
            rows["not checked"] = "\n".join(self.unchecked)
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
            cases = "its one case" if total == 1 else f"all {total} cases"
            return f"passed {cases}", {"worst error": f"{worst:.0%} of the limit"}

        if self.smallest.undecided:
            return "could not be checked without a GPU", {"reason": self.smallest.problem}

        rows = {"smallest failure": str(self.smallest.case), "problem": self.smallest.problem}
        if self.smallest.errors is not None:
            hint = "This result's plot() shows where it is wrong"
            if self.edits:
                hint += ", and workbench.diff of your edited function shows what you changed"
            rows["next"] = f"{hint}."
        failed = (self.table["problem"] != "").sum()
        cases = "its one case" if total == 1 else f"{failed} of {total} cases"
        return f"failed {cases}", rows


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
    too. On a CPU the kernels are interpreted as `target` would run them, in each config that they
    are autotuned over. A race, a false hint, an address outside their tensors and a launch that
    does not fit are then failures, and the result lists what is `unchecked`.

    Args:
        fn: The function to test. It returns one or more tensors.
        reference: A function that takes the same arguments, and returns the same results.
        cases: A list of tuples of arguments. Each tensor is copied with its strides.
        gradients: Whether to test gradients too: those of the tensors that require one or, if none
            does, of all float tensors. The incoming gradient is tried with two layouts.
        device: Where the cases run.
        target: The GPU that a CPU stands in for. Your kernels are also compiled for it, and must
            fit it. None skips that.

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

    judge = CpuJudge(target) if HAS_TRITON and device.type == "cpu" else None

    def run(case: AnyCase, compiling: bool = False) -> Outcome:
        attempt = attempt_at(fn, reference, case, device, gradients)
        if judge is None:
            return attempt()
        return judge.outcome(attempt, compiling=compiling or isinstance(case, GivenCase))

    tiles = SETTINGS.get().tiles
    if tiles is None and judge:  # a GPU keeps the table's, which are the ones that it runs
        tiles = SMALL_TILES
    with (
        launch_settings(tiles=tiles),
        kernels.count_launches() as launches,
        noting_edits() as edits,
    ):
        outcomes = {case: run(case) for case in progress(chosen, desc="checking", unit="case")}
        if judge and judge.can_compile and judge.ran_own_code:
            has_own_tiles = all(name.startswith("torch") for name in launches)
            few = _few_to_compile(outcomes.values(), with_widest=has_own_tiles)
            for case in progress(few, desc="compiling", unit="case"):
                outcomes[case] = run(case, compiling=True)
        ran = [outcome for outcome in outcomes.values() if not outcome.lacks]
        failures = sorted((one for one in ran if one.problem), key=lambda one: one.undecided)
        smallest = _shrink(failures[0], run) if failures else None

    skipped = Counter(outcome.lacks for outcome in outcomes.values() if outcome.lacks)
    if not ran:
        raise KitError(
            f"{name_of(fn)} could run none of the cases, because it lacks {', '.join(skipped)}."
        )
    rows = [(str(one.case), one.largest_error, one.problem) for one in ran]
    table = pd.DataFrame(rows, columns=["case", "error", "problem"])
    result = Check(name_of(fn), table, smallest, skipped, launches, edits=sorted(edits))
    return _with_findings(result, judge) if judge else result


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
        fn: The function to test. It takes q, k and v, and any keywords of `kernels.attention`. For
            a PyTorch `score_mod` or `mask_mod`, its translation to Triton is held to the function.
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
    fn, reference = as_attention(fn), reference_for(fn, reference)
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


def _few_to_compile(outcomes: Iterable[Outcome], with_widest: bool) -> list[Case]:
    """The kit's own cases are too many to compile, so a few run again once all have passed."""
    ran = [outcome for outcome in outcomes if not outcome.lacks]
    if any(outcome.problem for outcome in ran):
        return []
    the_kits = [outcome.case for outcome in ran if isinstance(outcome.case, Case)]
    return worth_compiling(the_kits, with_widest)


def _with_findings(result: Check, judge: CpuJudge) -> Check:
    findings = judge.findings
    unchecked = list(findings.doubts)
    if not result.passed:
        return replace(result, unchecked=unchecked)
    if judge.ran_own_code and not judge.compiled:
        unchecked.append("whether the kernels compile for a GPU, and fit it")
    return replace(
        result,
        unreached=unreached_branches(findings.functions, findings.lines),
        compiled_for=judge.target if judge.compiled else None,
        unchecked=unchecked,
    )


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
