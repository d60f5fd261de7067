"""The verdict that a GPU would give on a case, from several runs in the interpreter.

A GPU may pick any config of an autotuned kernel, runs them all to time them, and leaves masked
lanes undefined. Each of those takes a run of its own, so that a failure can name its cause.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import NamedTuple

from kit.kernels.launch import triton_internals
from kit.kernels.observer import Launch
from kit.workbench.compiling import DoesNotCompile, check_launchable, compile_one
from kit.workbench.outcome import Attempt, Outcome
from kit.workbench.source_lines import Line, is_foreign
from kit.workbench.watch import Findings, Watch

ASSUMED_TARGET = "sm_90"
WITHOUT_TF32 = ("sm_75", "gfx")  # there it is lacking, or not the default
NO_ALLOCATOR = "on a GPU, tl.make_tensor_descriptor needs a call of triton.set_allocator first"
UNDEFINED_LANES = (
    "the result depends on the masked lanes of a load with no other=, which are undefined and "
    "were taken as zeros"
)


class Run(NamedTuple):
    outcome: Outcome
    watch: Watch


class CpuJudge:
    """It serves one check, and gathers that check's `findings`."""

    def __init__(self, target: str | None) -> None:
        self.target = target or ASSUMED_TARGET
        self.can_compile = target is not None and not triton_internals().compiler_is_off()
        self.findings = Findings()
        # The compiler's verdict on each variant of a kernel, which is None if it can be launched.
        self.compiled: dict[tuple[FunctionType, str], DoesNotCompile | None] = {}

    @property
    def ran_own_code(self) -> bool:
        """Whether any Triton function has run that is not the kit's."""
        return any(is_foreign(one.__code__.co_filename) for one in self.findings.functions)

    def outcome(self, attempt: Attempt, *, compiling: bool) -> Outcome:
        """The worst over the configs of autotuned kernels. With `compiling`, each must fit too."""
        tf32 = not self.target.startswith(WITHOUT_TF32)
        plan = Watch(self.target, findings=self.findings, tf32=tf32)
        runs: list[Run] = []
        while not runs or len(runs) < _most_configs(runs[-1].watch):
            run = self._on_a_config_that_fits(attempt, replace(plan, choice=len(runs)), compiling)
            # Each run costs time, so only a config with loads of its own gets these.
            tried = {line for earlier in runs for line in earlier.watch.loads_without_other}
            if run.outcome.problem or run.watch.loads_without_other - tried:
                self._note_undefined_lanes(attempt, run)
            if run.outcome.problem:
                return _with_cause(attempt, run)
            runs.append(run)

        if len(runs) > 1:
            tuned = _run(attempt, replace(plan, tunes=True))
            if tuned.outcome.problem:
                return _blaming_the_tuner(tuned)
        return max((run.outcome for run in runs), key=lambda outcome: outcome.largest_error or 0)

    def _on_a_config_that_fits(self, attempt: Attempt, plan: Watch, compiling: bool) -> Run:
        """The autotuner passes over a config that cannot be launched, right or wrong."""
        while True:
            run = _run(attempt, plan)
            outcome, watch = run
            failed = bool(outcome.problem)
            tunings = {tuning.launch: tuning for tuning in watch.tunings[: watch.tuned]}
            launches = watch.launches if compiling and not failed else []
            if failed:
                launches = [launch for launch in watch.launches if launch in tunings]

            for launch in launches:
                error = self._refusal(launch)
                if error is None:
                    continue
                tuning = tunings.get(launch)
                if tuning and len(tuning.left) > 1 and error.rules_out_config:
                    tuning.left.remove(tuning.chosen)
                    break
                return run if failed else Run(Outcome(outcome.case, str(error)), watch)
            else:
                return run

    def _refusal(self, launch: Launch) -> DoesNotCompile | None:
        """Why the target cannot run `launch`. The kit's own kernels are known to compile."""
        internals = triton_internals()
        files = [function.fn.__code__.co_filename for function in internals.functions_of(launch)]
        if not self.can_compile or not any(map(is_foreign, files)):
            return None
        variant = internals.variant_of(launch, self.target)
        if variant not in self.compiled:
            try:
                compiled = compile_one(launch, self.target)
                check_launchable(launch, compiled, self.target)
            except DoesNotCompile as error:
                self.compiled[variant] = error
            else:
                self.compiled[variant] = None
                if internals.lacks_allocator(compiled):
                    self.findings.doubt(NO_ALLOCATOR)
        return self.compiled[variant]

    def _note_undefined_lanes(self, attempt: Attempt, run: Run) -> None:
        """Name each load with no `other` that changes the outcome if its masked lanes hold junk."""

        def matter(lines: set[Line]) -> bool:
            poisoned = _run(attempt, replace(run.watch, findings=Findings(), poisoned=lines))
            return poisoned.outcome.problem != run.outcome.problem

        loads = run.watch.loads_without_other
        if not loads or not matter(loads):
            return
        each_alone = {line for line in loads if matter({line})}
        for line in sorted(each_alone or loads):
            self.findings.doubt(UNDEFINED_LANES, line)


def _run(attempt: Attempt, plan: Watch) -> Run:
    watch = replace(plan, launches=[], tuned_keys={})
    with triton_internals().observing(watch):
        return Run(attempt(), watch)


def _most_configs(watch: Watch) -> int:
    return max((len(tuning.left) for tuning in watch.tunings[: watch.tuned]), default=1)


def _with_cause(attempt: Attempt, run: Run) -> Outcome:
    """The failure, with its config and with the line that is most likely to be behind it."""
    outcome, watch = run
    problem = outcome.problem
    if outcome.errors is not None:
        problem += _suspect(partial(_run, attempt), run)
    configs = [
        f"{tuning.labels[tuning.chosen]} in {tuning.launch.kernel.__name__}"
        for tuning in watch.tunings[: watch.tuned]
        if tuning.launch is not None
    ]
    config = " and ".join(dict.fromkeys(configs))
    if watch.choice > 0:  # an earlier config has passed, so this one is the cause
        problem = f"with {config}: {problem}"
    elif config:
        problem = f"{problem}\n  with {config}"
    return replace(outcome, problem=problem)


def _suspect(run_with: Callable[[Watch], Run], run: Run) -> str:
    outcome, watch = run
    if watch.tf32_dots and not run_with(replace(watch, tf32=False)).outcome.problem:
        return (
            ", because a GPU computes an fp32 tl.dot in TF32, which has 10 bits. It passes with "
            f'input_precision="ieee"\n  at {watch.tf32_dots[0]}'
        )
    readers = [watch.readers[one] for one in outcome.strided_gradients if one in watch.readers]
    if readers:
        return f"\n  read at {readers[0]}"
    writer = watch.writers.get(outcome.address)
    return f"\n  written at {writer}" if writer and is_foreign(writer.file) else ""


def _blaming_the_tuner(run: Run) -> Outcome:
    outcome, watch = run
    problem = (
        f"after autotuning, {outcome.problem}. To time its configs, the autotuner runs the kernel "
        "many times on the real arguments. Name those that it changes in reset_to_zero or "
        "restore_value."
    )
    return replace(outcome, problem=f"{problem}\n  at {watch.update}" if watch.update else problem)
