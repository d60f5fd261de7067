"""What the benchmarks of one Llama 3 8B layer share: inputs, a table of contenders, and ratios.

With no GPU the same contenders run on a tiny layer, where they are checked and not timed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kit.bench.contenders import Maker, kit_attention
from kit.bench.kernel_work import Work, attention_work, check_and_time, failed
from kit.bench.kernels import GPU_HEADS, Heads, token_major
from kit.bench.results import Goal, Options, Results, Row, in_rounds
from kit.display.progress import progress
from kit.kernels.launch import HAS_TRITON

LENGTHS = (4096, 16_384, 32_768)
TINY_HEADS = Heads(4, 2, "float32", "cpu")
TINY_LENGTH = 150  # more than one of the interpreter's tiles
PLAIN = "kit triton, plain"
BANDS = "kit bands"
COLUMNS = ["step", "tokens", "contender", "ms", "error", "note"]


class Contest(NamedTuple):
    """Some contenders at one step. `work` takes q, k and v."""

    step: str
    work: Callable[[Tensor, Tensor, Tensor], Work]
    contenders: Mapping[str, Maker]


def has_gpu() -> bool:
    return torch.cuda.is_available()


def layer_heads() -> Heads:
    return GPU_HEADS if has_gpu() else TINY_HEADS


def plain_attention(step: str) -> Contest:
    """The baseline: the kit's kernel with no edit, "forward" or "backward"."""
    work = partial(attention_work, backward=step == "backward")
    return Contest(step, work, {PLAIN: partial(kit_attention, "triton")})


def hold(
    contests: Sequence[Contest],
    options: Options,
    *,
    method: str,
    goals: Callable[[pd.DataFrame], list[Goal]],
    lengths: Sequence[int] = LENGTHS,
) -> Results:
    """Run `contests` at each length.

    `goals` gets the milliseconds, with a row for each (step, tokens) and a column for each
    contender. One that failed has NaN there, which misses its goals.
    """
    if not HAS_TRITON:
        return Results("This needs Triton, which is not installed.", {}, [])
    heads = layer_heads()
    method += (
        f" Batch 1, {heads.heads}/{heads.kv_heads} heads of 128, {heads.dtype}, causal. error is a "
        "share of the tolerance."
    )
    if not has_gpu():
        checks = _table(contests, [TINY_LENGTH]).drop(columns="ms")
        method += " There is no GPU, so results are checked at a tiny size, and nothing is timed."
        return Results(method, {"checks": checks}, [], correct=_kit_is_right(checks))

    def one_round() -> Results:
        times = _table(contests, options.lengths or lengths)
        ms = times.pivot(index=["step", "tokens"], columns="contender", values="ms")
        return Results(method, {"times": times}, goals(ms), correct=_kit_is_right(times))

    return in_rounds(one_round, options.rounds)


def ratio_goals(name: str, ratios: pd.Series, limit: float) -> list[Goal]:
    """A goal for each (step, tokens) of `ratios`."""
    return [
        Goal(f"{step} time / {name}, {tokens:,} tokens", ratio, limit)
        for (step, tokens), ratio in ratios.items()
    ]


def random_layer(tokens: int) -> Sequence[Tensor]:
    return [token_major(x) for x in layer_heads().random(tokens, decode=False)]


def _table(contests: Sequence[Contest], lengths: Sequence[int]) -> pd.DataFrame:
    rows: list[Row] = []
    for tokens, contest in progress([(tokens, one) for tokens in lengths for one in contests]):
        for contender, timing in _timings(contest, tokens):
            rows.append({"step": contest.step, "tokens": tokens, "contender": contender, **timing})
    return pd.DataFrame(rows, columns=COLUMNS).astype({"ms": float, "error": float})


def _timings(contest: Contest, tokens: int) -> Iterator[tuple[str, Row]]:
    try:
        work = replace(contest.work(*random_layer(tokens)), timed=has_gpu())
    except Exception as failure:  # such as a reference that does not fit in memory
        yield from dict.fromkeys(contest.contenders, failed(failure)).items()
        return
    for name, maker in contest.contenders.items():
        yield name, check_and_time(work, maker, graphed=False)


def _kit_is_right(table: pd.DataFrame) -> bool:
    ours = table[table["contender"].str.startswith("kit")]
    return bool((ours["error"] <= 1).all())
