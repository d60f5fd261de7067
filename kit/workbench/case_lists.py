"""The cases of `check_attention` and `check_rope`."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kit.workbench.cases import Case, RopeCase

LAYOUTS = ("token major", "channel major", "sliced")
HALF_TYPES = (torch.float16, torch.bfloat16)


def _prefill_and_decode(*prefills: Case) -> list[Case]:
    """Each case, followed by a decode step with the same options on a longer cache."""
    cases = []
    for case in prefills:
        cases += [case, replace(case, queries=1, cached=case.queries + 40)]
    return cases


_LENGTHS = [
    *(Case(queries) for queries in (1, 2, 17, 64, 65, 259)),
    Case(1, cached=520),
    Case(3, cached=9),
    Case(16, cached=70),
    Case(20, cached=47),
    Case(35, cached=200),
    Case(21, cached=-9),
]
_HEADS = _prefill_and_decode(
    Case(19, batch=2, kv_heads=2, group=3),
    *(Case(17, head_dim=size) for size in (8, 80, 256)),
    *(Case(70, head_dim=64, dtype=dtype) for dtype in HALF_TYPES),
    *(Case(19, batch=2, kv_heads=2, layout=layout) for layout in LAYOUTS),
    # In fp32, rounding a log-sum-exp this large puts any fused backward pass over the limit,
    # SDPA's too.
    Case(70, gain=8, dtype=torch.float16),
    Case(37, scale=0.6),
)
_MASKS = [
    Case(37, causal=False),
    Case(3, cached=70, causal=False),
    Case(40, cached=-25, causal=False),
    *_prefill_and_decode(Case(37, window=5)),
    Case(110, cached=30, window=75),
    *_prefill_and_decode(Case(100, window=9, prefix=4)),
    *_prefill_and_decode(Case(70, batch=2, spans="left padding")),
    Case(1, cached=140, batch=2, spans="static cache"),
    *_prefill_and_decode(Case(37, group=2, spans="scattered")),
    *_prefill_and_decode(Case(37, spans="scattered", prefix=3)),
]
_ROTATIONS = _prefill_and_decode(
    Case(19, rotated=1),
    Case(19, batch=2, head_dim=32, rotated=0.25, tables="strided"),
    Case(19, batch=2, head_dim=32, rotated=0.5, pairing="adjacent", tables="per row"),
)
_EVERY_MASK = Case(group=2, window=33, prefix=2, spans="left padding")
_AS_IN_A_MODEL = replace(
    _EVERY_MASK,
    queries=40,
    cached=30,
    batch=2,
    head_dim=80,
    dtype=torch.float16,
    layout="token major",
    rotated=0.4,
)
_EXTENSIONS = _prefill_and_decode(
    Case(70, softcap=1.5),
    Case(37, softcap=50, gain=8, dtype=torch.float16),
    Case(37, group=2, sinks=True),
    Case(37, batch=2, spans="left padding", return_lse=True),
    *(Case(19, head_dim=24, v_dim=size) for size in (8, 40)),
    replace(
        _EVERY_MASK, queries=37, rotated=0.5, softcap=2.0, sinks=True, return_lse=True, v_dim=24
    ),
)
# A function that lacks one keyword loses only that keyword's cases, so most cases set just one.
ATTENTION_CASES = [*_LENGTHS, *_HEADS, *_MASKS, *_ROTATIONS, _AS_IN_A_MODEL, *_EXTENSIONS]

_IN_HALVES = [
    *(RopeCase(queries, group=2) for queries in (1, 2, 17, 64, 259)),
    *(RopeCase(17, head_dim=size) for size in (8, 80, 256)),
    RopeCase(131, group=3, head_dim=128),
    RopeCase(19, head_dim=64, rotated=0.25),
    RopeCase(19, head_dim=80, rotated=0.3),
    RopeCase(19, head_dim=128, rotated=0.5),
    *(RopeCase(19, batch=3, group=2, tables=kind) for kind in ("shared", "per row", "strided")),
    *(RopeCase(19, batch=2, group=3, layout=layout) for layout in LAYOUTS),
    *(RopeCase(37, head_dim=64, dtype=dtype) for dtype in HALF_TYPES),
]
ROPE_CASES = [*_IN_HALVES, *(replace(case, pairing="adjacent") for case in _IN_HALVES)]


def worth_compiling(cases: Sequence[Case], with_widest: bool) -> list[Case]:
    """Those in bf16, and the prefill and the decode step that have the most options.

    `with_widest` adds those with the widest heads, which need the most shared memory.
    """
    width = max((case.head_dim for case in cases), default=0)
    widest = [case for case in cases if with_widest and case.head_dim == width]
    in_bfloat16 = [case for case in cases if case.dtype == torch.bfloat16]
    richest = {}
    for case in sorted(cases, key=lambda case: (len(case.extensions), len(case.unusual()))):
        richest["decode" if case.queries == 1 else "prefill"] = case
    return list(dict.fromkeys([*in_bfloat16, *richest.values(), *widest]))
