"""A worker process: pytest, which runs only the steps that the runner grants it."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from unittest.mock import MagicMock

import pytest

from tools.gpu.journal import PASSED, SKIPPED, Result

FLAGS = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not hub and not jupyter"]
LONGEST_FAILURE = 6000  # characters
Report = pytest.TestReport | pytest.CollectReport


def work(runner: Connection, paths: Sequence[str], alone: bool, log: str) -> None:
    os.setpgid(0, 0)  # so that the runner can kill what a test has started, too
    with open(log, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if not alone:  # there is a worker for each core
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
            os.environ[name] = "1"
    if importlib.util.find_spec("hypothesis") is None:
        _skip_property_tests()
    pytest.main([*FLAGS, *paths], plugins=[GrantedSteps(runner, paths)])


class GrantedSteps:
    def __init__(self, runner: Connection, paths: Sequence[str]) -> None:
        self.runner = runner
        self.paths = paths
        self.reports: list[Report] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and self._is_granted(report.nodeid):
            self.runner.send(_result_of(report.nodeid, [report]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for item in sorted(session.items, key=self._rank):
            if not self._is_granted(item.nodeid):
                continue
            self.reports = []
            # The next test is not known yet, so only the session's fixtures can stay.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=session)
            result = _result_of(item.nodeid, self.reports)
            error = _cuda_error()
            if error is not None:
                self.runner.send(result._replace(outcome="failed", text=f"{result.text}\n{error}"))
                os._exit(1)  # no later call to CUDA could succeed in this process
            self.runner.send(result)
        self.runner.send(None)
        return True

    def _is_granted(self, step: str) -> bool:
        self.runner.send(step)
        return self.runner.recv()

    def _rank(self, item: pytest.Item) -> int:
        holds_it = [item.path.is_relative_to(os.path.abspath(path)) for path in self.paths]
        return holds_it.index(True)


def _result_of(step: str, reports: Sequence[Report]) -> Result:
    """One result for a test's set-up, call and teardown. A benchmark records two properties."""
    seconds = sum(getattr(report, "duration", 0.0) for report in reports)
    recorded = dict(getattr(reports[-1], "user_properties", ()))
    result = Result(step, PASSED, seconds, recorded.get("text", ""), recorded.get("figures"))
    for report in reports:
        if report.failed:
            text = f"{result.text}\n{report.longreprtext[-LONGEST_FAILURE:]}".strip()
            return result._replace(outcome="failed", text=text)
        if report.skipped:
            is_expected_failure = not isinstance(report.longrepr, tuple)
            reason = "it is expected to fail" if is_expected_failure else report.longrepr[2]
            result = result._replace(outcome=SKIPPED, text=reason.removeprefix("Skipped: "))
    return result


def _cuda_error() -> RuntimeError | None:
    """A kernel's bad address is reported only at some later call."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return error
    return None


def _skip_property_tests() -> None:
    """Stand in for hypothesis, so that the other tests in the files that import it still run."""
    reason = "hypothesis is not installed"

    def skipped(test: Callable[..., None]) -> Callable[..., None]:
        @pytest.mark.skip(reason=reason)
        @functools.wraps(test)
        def skip(*_: object, **__: object) -> None:  # some tests call a property themselves
            pytest.skip(reason)

        return skip

    hypothesis = importlib.util.module_from_spec(ModuleSpec("hypothesis", loader=None))
    for name in ("given", "settings", "example", "seed", "assume", "strategies", "HealthCheck"):
        setattr(hypothesis, name, MagicMock(return_value=skipped))
    sys.modules["hypothesis"] = hypothesis
