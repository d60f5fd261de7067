"""Plain causal prefill under backend="auto", beside each SDPA backend."""

from dataclasses import replace
from functools import partial

import pandas as pd

from kit.bench import one_layer
from kit.bench.contenders import (
    CUDNN,
    EFFICIENT,
    FLASH,
    FLEX,
    TORCH,
    TRITON,
    attention_contenders,
    kit_attention,
)
from kit.bench.kernel_work import attention_work, failed
from kit.bench.results import Goal, Options, Results, Row
from kit.workbench.timing import seconds_of

AUTO = "kit auto"
SDPA = (FLASH, EFFICIENT, CUDNN)
LENGTHS = (1024, 3000, 4096, 16_384, 32_768)  # "auto" treats one that is not round differently
METHOD = (
    "Times include Python's. On a GPU, the table of first calls has the wall time of two calls at "
    "a length that the process has not met before, for which cuDNN builds a plan."
)


def measure(options: Options) -> Results:
    available = attention_contenders(one_layer.has_gpu())
    makers = {name: available[name] for name in (*SDPA, FLEX, TORCH) if name in available}
    makers[TRITON] = partial(kit_attention, "triton")
    makers[AUTO] = partial(kit_attention, "auto")
    contest = one_layer.Contest("prefill", partial(attention_work, backward=False), makers)
    results = one_layer.hold([contest], options, method=METHOD, goals=goals, lengths=LENGTHS)
    if "times" not in results.tables:
        return results

    rows = []
    for timed in options.lengths or LENGTHS:
        tokens = timed + 8
        for name in (FLASH, CUDNN, TRITON):
            rows.append({"tokens": tokens, "contender": name, **_first_calls(name, tokens)})
    return replace(results, tables={**results.tables, "first calls": pd.DataFrame(rows)})


def goals(ms: pd.DataFrame) -> list[Goal]:
    best = ms[list(SDPA)].min(axis="columns")
    from_1k = ms.index.get_level_values("tokens") >= 1024
    return one_layer.ratio_goals("the best SDPA backend", (ms[AUTO] / best)[from_1k], 1.05)


def _first_calls(contender: str, tokens: int) -> Row:
    try:
        q, k, v = one_layer.random_layer(tokens)
        call = attention_contenders(on_gpu=True)[contender](q, k, v)
        seconds_of(lambda: None, q.device)  # this waits until the inputs are made
        first, second = (1000 * seconds_of(call, q.device) for _ in range(2))
    except Exception as failure:
        return {"note": failed(failure)["note"]}
    return {"first ms": first, "second ms": second}
