"""`make gpu`: its runner on toy tests, and then a rehearsal of the real thing on the CPU."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.conftest import EXTRAS
from tools.gpu.__main__ import KERNEL_TESTS, ROOT, source_digest
from tools.gpu.journal import Journal, Result
from tools.gpu.stages import Limits, Stage, run_stages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU's tests need Linux")

HEADER = """
import os, subprocess, sys, time, pytest
from pathlib import Path

@pytest.fixture(autouse=True)
def noting_starts(request):
    with open("started", "a") as file:
        print(request.node.name, file=file)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Write a test file for each keyword, and run them as one stage. Returns what is known then."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*, deadline=None, step_seconds=60, workers=1, **files):
        for name, source in files.items():
            Path(f"test_{name}.py").write_text(HEADER + source)
        stage = Stage("toys", tuple(f"test_{name}.py" for name in files))
        journal = Journal(Path("results"), Path("out"), "source", "machine")
        limits = Limits(
            time.monotonic() + 120 if deadline is None else deadline, step_seconds, workers
        )
        finished = run_stages([stage], journal, limits)
        return finished, {step.split("::")[-1]: one for step, one in journal.results.items()}

    return run


def started():
    return Path("started").read_text().split()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class WhenItSleeps(float):
    """A deadline that passes once the toy test has started its child, however slow the machine."""

    def __gt__(self, now):
        return not Path("child").exists() and now < float(self)


def test_a_run_stops_inside_a_long_step_and_the_next_goes_on_from_there(run):
    urgent = """
def test_quick(): pass
def test_long():
    if not Path("child").exists():
        assert "test_quick" in Path("out/results.jsonl").read_text()
        child = subprocess.Popen(["sleep", "600"])
        Path("pid").write_text(str(child.pid))
        Path("child").touch()
        child.wait()
"""
    files = {"urgent": urgent, "later": "def test_last(): pass"}
    finished, results = run(deadline=WhenItSleeps(time.monotonic() + 120), **files)
    assert (finished, list(results)) == (False, ["test_quick"])
    child = int(Path("pid").read_text())
    assert any(has_ended(child) or time.sleep(0.1) for _ in range(50))

    shutil.rmtree("out")
    for _ in range(2):
        finished, results = run(**files)
        assert finished
        assert started() == ["test_quick", "test_long", "test_long", "test_last"]
    assert "3 passed" in Path("out/report.txt").read_text()


def test_a_step_that_goes_wrong_costs_no_other(run):
    source = """
def test_fails(): assert 1 == 2
def test_crashes(): os.abort()
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip("not here")
def test_breaks_cuda():
    from unittest.mock import Mock
    sys.modules["torch"] = Mock(**{"cuda.synchronize.side_effect": RuntimeError("bad address")})
@pytest.mark.parametrize("number", range(8))
def test_passes(number): pass
"""
    finished, results = run(toys=source, broken="import nothing_such", workers=2, step_seconds=3)
    assert finished
    assert len(started()) == len(set(started())) == 13
    expected = {
        "test_fails": ("failed", "1 == 2"),
        "test_crashes": ("crashed", "Aborted"),
        "test_hangs": ("timed out", ""),
        "test_skips": ("skipped", "not here"),
        "test_breaks_cuda": ("failed", "bad address"),
        "test_broken.py": ("failed", "nothing_such"),
    } | {f"test_passes[{number}]": ("passed", "") for number in range(8)}
    for step, (outcome, text) in expected.items():
        assert results[step].outcome == outcome
        assert text in results[step].text


def test_a_stage_that_cannot_start_is_not_called_finished(run, capsys):
    Path("conftest.py").write_text("import nothing_such")
    assert run(toys="def test_passes(): pass") == (False, {})
    assert "nothing_such" in capsys.readouterr().out


def test_results_count_only_for_their_own_source_and_machine(tmp_path):
    Journal(tmp_path, None, "a", "H100").add(Result("first", "passed"))
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"source": "a", "mach')
    assert not Journal(tmp_path, None, "b", "H100").results
    assert not Journal(tmp_path, None, "a", "no GPU").results
    Journal(tmp_path, tmp_path, "a", "H100").add(Result("second", "failed"))
    assert list(Journal(tmp_path, None, "a", "H100").results) == ["first", "second"]


def test_the_digest_follows_the_source_and_not_its_caches(tmp_path):
    (tmp_path / "kit/__pycache__").mkdir(parents=True)
    digests = []
    for name, text in [("a.py", "1"), ("__pycache__/a.pyc", "1"), ("a.py", "2"), ("b.py", "")]:
        (tmp_path / "kit" / name).write_text(text)
        digests.append(source_digest(tmp_path))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_the_files_of_the_first_stage_exist():
    assert [path for path in KERNEL_TESTS if not (ROOT / path).exists()] == []


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
def test_a_rehearsal_with_only_the_packages_of_a_rented_gpu(tmp_path):
    pytest.importorskip("triton")
    missing = [*EXTRAS, "hypothesis", "xdist"]
    blocker = f"import sys; sys.modules.update(dict.fromkeys({missing}))"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    environment = os.environ | {
        "OUT": str(tmp_path / "out"),
        "PYTHONPATH": str(tmp_path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    flags = f"GPU_FLAGS=--rehearse --workers=1 --folder={tmp_path / 'kept'}"
    command = ["make", "gpu", f"PYTHON={sys.executable}", flags]
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr

    lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    steps = [record["step"] for record in records]
    tests, benchmarks = records[: steps.index("kernels")], records[steps.index("kernels") + 1 : -1]
    assert {record["outcome"] for record in tests} == {"passed", "skipped"}
    assert "hypothesis is not installed" in (tmp_path / "out/report.txt").read_text()
    assert len(benchmarks) >= 2
    for record in benchmarks:
        figures = record["figures"]
        assert record["outcome"] == "passed"
        assert figures.get("checks") or figures["times"]
        assert not any("triton" in row["contender"] for row in figures.get("times", []))
        assert not any("ms" in row for row in figures.get("checks", []))
