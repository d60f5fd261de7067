"""The time and peak memory of a task, each measured in a fresh process."""

import math
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch

from kit.bench.models import Pythia, pythia_on
from kit.display.progress import progress

Result = TypeVar("Result")


class Task(NamedTuple):
    """Something to do with pythia-70m and a text of so many `tokens`."""

    name: str
    run: Callable[[Pythia], None]
    tokens: int


class Cost(NamedTuple):
    task: str
    tokens: int
    seconds: float
    peak_gb: float
    added_gb: float  # the peak, less that of loading and warming up


def in_fresh_processes(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Peak memory never falls, so each measurement of it needs a process of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return [pool.submit(call).result() for call in progress(calls)]


def peak_gb() -> float:
    """This process's largest resident memory so far, mapped files included."""
    # On Linux, getrusage would report the parent's peak if that is higher.
    status = Path("/proc/self/status")
    if status.exists():
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", status.read_text())
        return int(kilobytes) * 1024 / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def forward_pass(pythia: Pythia) -> None:
    """The strongest baseline: SDPA, no cache, and logits for the last token alone."""
    pythia.model(pythia.ids, use_cache=False, logits_to_keep=1)


def baseline(tokens: int) -> Task:
    return Task("forward pass", forward_pass, tokens)


def describe_method(random_weights: bool) -> str:
    if random_weights:
        subject = "pythia-70m's sizes with random weights"
    else:
        subject = "pythia-70m on sample_text()"
    return f"{subject}, fp32, on the CPU. added_gb is the peak less that of loading and warming up."


def costs_of(tasks: Sequence[Task], random_weights: bool) -> list[Cost]:
    calls = [
        partial(_on_warm_model, partial(_cost_of, task), task.tokens, random_weights)
        for task in tasks
    ]
    return in_fresh_processes(calls)


def on_fresh_model(run: Callable[[Pythia], Result], tokens: int, random_weights: bool) -> Result:
    """For a task that takes its own measurements."""
    (result,) = in_fresh_processes([partial(_on_warm_model, run, tokens, random_weights)])
    return result


def memory_power(shorter: Cost, longer: Cost) -> float | None:
    """The power of the length with which added memory grows, if both runs added some."""
    if shorter.added_gb <= 0 or longer.added_gb <= 0:
        return None
    return math.log(longer.added_gb / shorter.added_gb, longer.tokens / shorter.tokens)


@torch.no_grad()
def _on_warm_model(run: Callable[[Pythia], Result], tokens: int, random_weights: bool) -> Result:
    torch.manual_seed(0)
    pythia = pythia_on(tokens, random_weights)
    forward_pass(pythia._replace(ids=pythia.ids[:, :32]))
    return run(pythia)


def _cost_of(task: Task, pythia: Pythia) -> Cost:
    loaded = peak_gb()
    start = time.perf_counter()
    task.run(pythia)
    seconds = time.perf_counter() - start
    peak = peak_gb()
    return Cost(task.name, task.tokens, seconds, peak, peak - loaded)
