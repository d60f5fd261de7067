"""Running benchmarks by name, and saving them with the machine that they ran on."""

import importlib
import json
import platform
import re
import traceback
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from pathlib import Path

import torch
import transformers

from kit.bench import (
    attention,
    fused_edits,
    generate,
    head_scores,
    kernels,
    loading,
    prefill,
    rope,
    store,
    train,
)
from kit.bench.results import Options, Results, in_rounds
from kit.errors import KitError, check_choice, check_integer
from kit.kernels.launch import HAS_TRITON
from kit.writing import replacing_file

Benchmark = Callable[[Options], Results]
FORMAT_VERSION = 1


def _repeated(measure: Benchmark) -> Benchmark:
    """For a benchmark that measures one round. The others say themselves what is repeated."""
    return lambda options: in_rounds(partial(measure, options), options.rounds)


BENCHMARKS: dict[str, Benchmark] = {
    "kernels": kernels.measure,
    "alibi": fused_edits.measure_alibi,
    "soft_cap": fused_edits.measure_soft_cap,
    "window": fused_edits.measure_window,
    "head_scores": head_scores.measure,
    "prefill": prefill.measure,
    "attention": _repeated(attention.measure_trace),
    "edits": _repeated(attention.measure_edits),
    "attribute": _repeated(attention.measure_attribution),
    "layer": attention.measure_one_layer,
    "rope": rope.measure,
    "positions": _repeated(rope.measure_functions),
    "store": _repeated(store.measure),
    "convert": _repeated(loading.measure_convert),
    "generate": generate.measure,
    "train": _repeated(train.measure),
    "stream": _repeated(loading.measure_stream),
}


def run_benchmarks(
    names: Sequence[str], path: Path, *, lengths: Sequence[int], random_weights: bool, rounds: int
) -> int:
    """Print each benchmark, or all if none is named, and return the exit status.

    `path` is written again after each, so that an interrupt loses only the current one.
    """
    names = [check_choice("NAME", name, BENCHMARKS) for name in names or BENCHMARKS]
    for length in lengths:
        check_integer("each length", length, low=64, high=2**20)
    check_integer("--rounds", rounds, high=1000)
    if path.is_dir() or not path.parent.is_dir():
        raise KitError(f"--json must name a file in a folder that exists; got {path}.")
    options = Options(sorted(set(lengths)), random_weights, rounds)

    machine = _describe_machine()
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    finished = {}
    correct = True
    for name in names:
        results = _run_one(name, options)
        print(f"\n# {name}\n{results}", flush=True)
        correct &= results.correct
        finished[name] = results.to_json()
        report = {"version": FORMAT_VERSION, "machine": machine, "benchmarks": finished}
        with replacing_file(path) as staged:
            staged.write_text(json.dumps(report, indent=1))
    print(f"\nWrote {path}")
    return 0 if correct else 1


def _run_one(name: str, options: Options) -> Results:
    """A benchmark that fails, as for lack of memory, must not cost the later ones."""
    try:
        return BENCHMARKS[name](options)
    except Exception:
        return Results(f"It failed.\n{traceback.format_exc()}", {}, [], correct=False)


def _describe_machine() -> dict[str, str | int]:
    machine: dict[str, str | int] = {
        "date": date.today().isoformat(),
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    if HAS_TRITON:
        machine["triton"] = importlib.import_module("triton").__version__
    return machine


def _cpu_name() -> str:
    """On Linux, `platform.processor()` gives only the architecture."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.processor()
