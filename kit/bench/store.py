"""What keeping a store adds to a comparison."""

import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd
from torch import Tensor, nn

from kit.bench.models import PYTHIA, needs_random_weights, pythia_on
from kit.bench.results import Goal, Options, Results
from kit.evaluation.compare_methods import compare_methods

DOCUMENTS = 4
LENGTH = 1024
SHORT_LENGTH = 8
SHORT_PAIRS = 3
METHODS = [("yarn", 2)]
LIMIT = 1.03


def measure(options: Options) -> Results:
    length = max(options.lengths, default=LENGTH)
    random_weights = needs_random_weights(PYTHIA, options)
    pythia = pythia_on(DOCUMENTS * length, random_weights)
    model = pythia.model
    documents = pythia.ids.view(DOCUMENTS, -1)
    short = documents[:, :SHORT_LENGTH]
    _seconds(model, short, None)  # to warm up

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        plain = _seconds(model, documents, None)
        stored = _seconds(model, documents, store)
        recalled = _seconds(model, documents, store)
        # On a shared machine, two long runs differ by more than a store costs.
        added = statistics.median(
            _seconds(model, short, Path(folder, f"short {pair}")) - _seconds(model, short, None)
            for pair in range(SHORT_PAIRS)
        )

    seconds = {
        "no store": plain,
        "a new store": stored,
        "a full store": recalled,
        "the store's own work": added,
    }
    table = pd.DataFrame({"run": list(seconds), "seconds": list(seconds.values())})
    subject = "pythia-70m with random weights" if random_weights else "pythia-70m"
    method = (
        f"compare_methods with one method on {DOCUMENTS} documents of {length:,} tokens, on "
        f"{subject} in fp32 on the CPU. The store's own work is what a new store adds to the same "
        f"call on documents of {SHORT_LENGTH} tokens."
    )
    goals = [
        Goal("a new store / no store", stored / plain, LIMIT),
        Goal("(no store + the store's own work) / no store", 1 + added / plain, LIMIT),
    ]
    return Results(method, {"runs": table}, goals)


def _seconds(model: nn.Module, documents: Tensor, store: Path | None) -> float:
    start = time.perf_counter()
    if compare_methods(model, documents, METHODS, store=store).partial:
        raise KeyboardInterrupt
    return time.perf_counter() - start
