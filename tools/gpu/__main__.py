"""Run the GPU's tests and then its benchmarks, and go on where the last run stopped."""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.gpu.journal import Journal
from tools.gpu.stages import Limits, Stage, run_stages

ROOT = Path(__file__).parents[2]
SOURCES = ("kit/**/*", "tests/**/*", "tools/**/*", "pyproject.toml")
FAILED, UNFINISHED = 1, 3  # exit statuses

# In each stage, what matters most comes first.
KERNEL_TESTS = (
    "tests/kernels",
    "tests/patches/test_fused_edits.py",
    "tests/tracing/test_fused.py",
    "tests/patches/test_use_kernels.py",
    "tests/generation/test_compiled.py",
    "tests/workbench/test_checks.py",
    "tests/workbench/test_editor.py",
)
BENCHMARKS = Stage("benchmarks", ("tools/gpu/benchmarks.py",), alone=True)
STAGES = (Stage("kernels", KERNEL_TESTS), BENCHMARKS, Stage("suite", ("tests",)))
REHEARSAL = (Stage("kernels", ("tests/kernels/test_rotary.py",)), BENCHMARKS)

DESCRIBE_MACHINE = """
import torch
from importlib.metadata import version
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", end="")
for name in ("torch", "triton", "transformers"):
    print(",", name, version(name), end="")
"""


def main() -> int:
    started = time.monotonic()
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped
    os.chdir(ROOT)
    out = os.environ.pop("OUT", None)
    _prepare_environment(options.rehearse)

    machine = _describe_machine(options.seconds)
    if machine.startswith("no GPU") and not options.rehearse:
        sys.exit(
            f"PyTorch finds no GPU in {sys.executable}. Name another Python with PYTHON=, or try "
            "the steps on the CPU with: make gpu GPU_FLAGS=--rehearse"
        )
    journal = Journal(options.folder, Path(out) if out else None, source_digest(ROOT), machine)
    print(journal.heading, flush=True)

    plan = REHEARSAL if options.rehearse else STAGES
    stages = [stage for stage in plan if stage.name in options.stages]
    limits = Limits(started + options.seconds, options.step_seconds, options.workers)
    try:
        finished = run_stages(stages, journal, limits)
    except KeyboardInterrupt:
        finished = False

    print(f"\n{journal.summary()}\nThe details are in {out or options.folder}/report.txt.")
    print("Every step has run." if finished else "Some steps are left. Run this again to go on.")
    if journal.failures:
        return FAILED
    return 0 if finished else UNFINISHED


def _parse_arguments() -> argparse.Namespace:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--stages", nargs="+", choices=names, default=names, help="run only these")
    add("--seconds", type=_positive, default=550, help="when this run stops")
    add("--step-seconds", type=_positive, default=400, help="when one step counts as hung")
    add("--workers", type=_positive, default=min(os.cpu_count() or 1, 12), help="for the tests")
    add("--folder", type=Path, default=Path("gpu-results"), help="where the results are kept")
    add("--rehearse", action="store_true", help="run a few tests and tiny benchmarks on the CPU")
    return parser.parse_args()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0; got {text!r}")
    return int(text)


def _prepare_environment(rehearse: bool) -> None:
    """The workers inherit it, and so do the processes that tests start in other folders."""
    python_path = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(python_path)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _describe_machine(seconds: int) -> str:
    """This process never imports torch, so that no driver can keep it from stopping on time."""
    command = [sys.executable, "-c", DESCRIBE_MACHINE]
    try:
        return subprocess.check_output(command, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        sys.exit(f"PyTorch did not start within {seconds} seconds.")
    except subprocess.CalledProcessError:
        sys.exit(f"{sys.executable} needs torch, triton and transformers. Name another in PYTHON=.")


def source_digest(root: Path) -> str:
    """It needs no git, and covers changes that are not committed."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in root.glob(pattern)):
        name = path.relative_to(root)
        is_cache = any(part == "__pycache__" or part.startswith(".") for part in name.parts)
        if path.is_file() and not is_cache:
            digest.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


if __name__ == "__main__":
    sys.exit(main())
