"""What keeping a store adds to a comparison."""

import tempfile
import time
from pathlib import Path

import pandas as pd

from kit.bench.models import PYTHIA, Pythia, needs_random_weights, pythia_on
from kit.bench.results import Goal, Options, Results, Row
from kit.evaluation.compare_methods import compare_methods

DOCUMENTS = 4
LENGTH = 1024
METHODS = [("yarn", 2)]


def measure(options: Options) -> Results:
    length = max(options.lengths, default=LENGTH)
    random_weights = needs_random_weights(PYTHIA, options)
    pythia = pythia_on(DOCUMENTS * length, random_weights)
    compare_methods(pythia.model, pythia.ids[:, :32], METHODS)  # to warm up
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        runs = {"no store": None, "a new store": store, "a full store": store}
        table = pd.DataFrame(_time(name, pythia, path) for name, path in runs.items())

    plain, stored, _ = table["seconds"]
    subject = "pythia-70m with random weights" if random_weights else "pythia-70m"
    method = (
        f"compare_methods with one method on {DOCUMENTS} documents of {length:,} tokens, on "
        f"{subject} in fp32 on the CPU. cpu_seconds leaves out any wait for the disk."
    )
    return Results(method, {"runs": table}, [Goal("a new store / no store", stored / plain, 1.03)])


def _time(name: str, pythia: Pythia, store: Path | None) -> Row:
    documents = pythia.ids.view(DOCUMENTS, -1)
    start = time.perf_counter()
    cpu_start = time.process_time()
    if compare_methods(pythia.model, documents, METHODS, store=store).partial:
        raise KeyboardInterrupt
    return {
        "run": name,
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
    }
