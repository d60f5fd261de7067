"""Running benchmarks by name, and saving them with the machine that they ran on."""

import importlib
import json
import platform
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kit.bench import generate, kernels, loading, probes, rope, train
from kit.bench.results import Results, in_rounds
from kit.errors import KitError, check_choice, check_integer
from kit.kernels.launch import HAS_TRITON
from kit.writing import replacing_file

FORMAT_VERSION = 1
# Each takes (lengths, random_weights, rounds).
BENCHMARKS: dict[str, Callable[[Any, bool, int], Results]] = {
    "kernels": lambda lengths, _, rounds: kernels.measure(lengths, rounds),
    "attention": lambda lengths, random, rounds: in_rounds(
        partial(probes.measure_trace, lengths, random), rounds
    ),
    "edits": lambda lengths, random, rounds: in_rounds(
        partial(probes.measure_edits, lengths, random), rounds
    ),
    "attribute": lambda lengths, random, rounds: in_rounds(
        partial(probes.measure_attribution, lengths, random), rounds
    ),
    "layer": lambda lengths, random, _: probes.measure_one_layer(lengths, random),
    "rope": rope.measure,
    "convert": lambda _, __, rounds: in_rounds(loading.measure_convert, rounds),
    "generate": lambda _, random, rounds: generate.measure(random, rounds),
    "train": lambda lengths, random, rounds: in_rounds(
        partial(train.measure, lengths, random), rounds
    ),
    "stream": lambda _, __, rounds: in_rounds(loading.measure_stream, rounds),
}


def run_benchmarks(
    names: Sequence[str],
    path: Path,
    lengths: Sequence[int] | None,
    random_weights: bool,
    rounds: int,
) -> int:
    """Print each benchmark, and rewrite `path` after each, so that an interrupt loses only the current one."""
    names = [check_choice("NAME", name, BENCHMARKS) for name in names or BENCHMARKS]
    lengths = lengths and sorted(
        {check_integer("each length", length, low=64, high=2**20) for length in lengths}
    )
    rounds = check_integer("--rounds", rounds, high=1000)
    if path.is_dir() or not path.parent.is_dir():
        raise KitError(f"--json must name a file in a folder that exists; got {path}.")
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "machine": describe_machine(),
        "benchmarks": {},
    }
    print(", ".join(f"{key} {value}" for key, value in report["machine"].items()), flush=True)
    correct = True
    for name in names:
        results = BENCHMARKS[name](lengths, random_weights, rounds)
        print(f"\n# {name}\n{results}", flush=True)
        report["benchmarks"][name], correct = results.to_json(), correct and results.correct
        with replacing_file(path) as staged:
            staged.write_text(json.dumps(report, indent=1))
    print(f"\nWrote {path}")
    return 0 if correct else 1


def describe_machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ["torch", "transformers", *["triton"] * HAS_TRITON]
    return {
        "date": date.today().isoformat(),
        "cpu": named[1] if named else platform.processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        **{package: importlib.import_module(package).__version__ for package in packages},
    }
