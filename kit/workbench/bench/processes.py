"""Peak memory never falls, so each measurement of it needs a process of its own."""

import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from kit.views.display import progress


def in_fresh_processes(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [pool.submit(call).result() for call in progress(calls)]


def peak_gb() -> float:
    """This process's largest resident memory so far, mapped files included."""
    # On Linux, getrusage would report the parent's peak if that is higher.
    if (status := Path("/proc/self/status")).exists():
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e9
    import psutil  # comes with accelerate

    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
