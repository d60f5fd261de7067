"""Sharing a stage's steps among worker processes, and stopping those on time.

On a GPU, a test spends most of its time compiling on one core. So each worker collects the whole
stage, and asks before each step whether it is still free. A worker that crashes, hangs or breaks
its CUDA context costs one step, and is replaced.
"""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from tools.gpu.journal import PASSED, SKIPPED, STAGE_ENDED, Journal, Result
from tools.gpu.worker import work

LOG_TAIL = 6000  # characters


class Stage(NamedTuple):
    name: str
    paths: tuple[str, ...]  # for pytest, in the order in which they run
    alone: bool = False  # whether its steps need the machine to themselves


class Limits(NamedTuple):
    deadline: float  # on `time.monotonic`. A step that it cuts short starts again in the next run.
    step_seconds: float  # a step that takes longer has failed, or it could hold up every run
    workers: int


class Worker:
    """The runner's end of a process that runs `work`."""

    def __init__(self, stage: Stage) -> None:
        self.step: str | None = None
        self.since = time.monotonic()
        self.has_begun = False
        descriptor, self._log = tempfile.mkstemp(suffix=".log")
        os.close(descriptor)

        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, stage.paths, stage.alone, self._log
        self._process = context.Process(target=work, args=arguments)
        self._process.start()
        theirs.close()

    def begin(self, step: str) -> None:
        self.step = step
        self.since = time.monotonic()
        self.has_begun = True

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since

    def stop(self) -> str:
        """Kill it and whatever it started, and return the end of its output."""
        self._process.kill()
        with suppress(ProcessLookupError):  # it had not yet made its group
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join(timeout=2)
        self.pipe.close()
        log = Path(self._log)
        output = log.read_text(encoding="utf-8", errors="replace")
        log.unlink()
        return output[-LOG_TAIL:]


class StageRun:
    def __init__(self, stage: Stage, journal: Journal, limits: Limits) -> None:
        self.stage = stage
        self.journal = journal
        self.limits = limits
        self.taken = set(journal.results)
        self.workers: list[Worker] = []
        self.reached_end = False

    def run(self) -> bool:
        """Whether every step has a result."""
        try:
            for _ in range(1 if self.stage.alone else self.limits.workers):
                self.workers.append(Worker(self.stage))
            while self.workers and time.monotonic() < self.limits.deadline:
                ready = wait([worker.pipe for worker in self.workers], timeout=0.25)
                for worker in list(self.workers):
                    if worker.pipe in ready:
                        self._listen_to(worker)
                    elif worker.step is not None and worker.seconds > self.limits.step_seconds:
                        self._replace(worker, "timed out")
            return self.reached_end and not self.workers
        finally:
            for worker in self.workers:
                worker.stop()

    def _listen_to(self, worker: Worker) -> None:
        """A worker sends a step that it would like to run, a result, or None at the end."""
        try:
            message = worker.pipe.recv()
            if isinstance(message, str):
                self._answer(worker, message)
        except (EOFError, ConnectionError):
            self._replace(worker, "crashed")
            return
        if isinstance(message, Result):
            worker.step = None
            self._record(message)
        elif message is None:
            self.reached_end = True
            self.workers.remove(worker)
            worker.stop()

    def _answer(self, worker: Worker, step: str) -> None:
        is_free = step not in self.taken
        if is_free:
            self.taken.add(step)
            worker.begin(step)
        worker.pipe.send(is_free)

    def _replace(self, worker: Worker, outcome: str) -> None:
        self.workers.remove(worker)
        output = worker.stop()
        if worker.step is not None:
            self._record(Result(worker.step, outcome, worker.seconds, output))
        if worker.has_begun:
            self.workers.append(Worker(self.stage))
        else:  # another would fare no better
            print(f"A worker of the stage {self.stage.name} did not start:\n{output}", flush=True)

    def _record(self, result: Result) -> None:
        self.journal.add(result)
        if self.stage.alone or result.outcome not in (PASSED, SKIPPED):
            print(f"{result.outcome} in {result.seconds:.0f} s: {result.step}", flush=True)


def run_stages(stages: Sequence[Stage], journal: Journal, limits: Limits) -> bool:
    """Run the steps that `journal` lacks until the deadline, and say whether none is left."""
    for stage in stages:
        if stage.name not in journal.results and time.monotonic() < limits.deadline:
            print(f"Running the stage {stage.name}.", flush=True)
            if StageRun(stage, journal, limits).run():
                journal.add(Result(stage.name, STAGE_ENDED))
    return all(stage.name in journal.results for stage in stages)
