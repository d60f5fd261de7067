"""Edits written in PyTorch: in the Triton kernels, on bands of scores, and in FlexAttention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypedDict

import pandas as pd
import torch
from torch import Tensor

from kit import kernels
from kit.attention.call import At, AttentionCall, Part
from kit.attention.kernel_choice import KernelChoice
from kit.attention.run import run
from kit.attention.texts import with_text_indices
from kit.bench import one_layer
from kit.bench.contenders import FLEX, TRITON, Call, Maker, Mod, flex
from kit.bench.kernel_work import attention_work
from kit.bench.one_layer import BANDS, PLAIN, Contest, plain_attention, ratio_goals
from kit.bench.results import Goal, Options, Results

# Gemma 2's cap of 50 changes random scores so little that a kernel could ignore it and pass.
CAP = 10.0
SINKS = 4  # a text's first tokens
WINDOW = 1024
TINY_WINDOW = 16
WINDOW_GOAL_LENGTH = 32_768
METHOD = (
    f"{TRITON} translates the function at each call, and remembers its scan of a mask. {BANDS} is "
    "what edit_attention runs without the kernels. FlexAttention is compiled in the default mode, "
    "and its block mask is already built."
)


class Mods(TypedDict):
    score_mod: Mod | None
    mask_mod: Mod | None


def measure_alibi(options: Options) -> Results:
    """After Press et al. (2022)."""
    step = 8 / one_layer.layer_heads().heads

    def alibi(score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        slope = torch.exp2(-step * (head + 1))
        return score + slope * (kv_idx - q_idx)

    return _measure(options, "ALiBi as a score_mod", score_goals, score_mod=alibi)


def measure_soft_cap(options: Options) -> Results:
    def capped(score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return CAP * torch.tanh(score / CAP)

    return _measure(options, f"A soft cap of {CAP:g} as a score_mod", score_goals, score_mod=capped)


def measure_window(options: Options) -> Results:
    """After Xiao et al. (2023)."""
    window = WINDOW if one_layer.has_gpu() else TINY_WINDOW

    def is_kept(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx < SINKS) | (q_idx - kv_idx < window)

    title = f"The first {SINKS} tokens and a window of {window:,}, as a mask_mod"
    return _measure(options, title, window_goals, mask_mod=is_kept)


def score_goals(ms: pd.DataFrame) -> list[Goal]:
    return _goals(ms, most_of_plain=1.3)


def window_goals(ms: pd.DataFrame) -> list[Goal]:
    has_goals = ms.index.isin([("forward", WINDOW_GOAL_LENGTH)])
    return _goals(ms[has_goals], most_of_plain=0.15)


def _goals(ms: pd.DataFrame, most_of_plain: float) -> list[Goal]:
    against_flex = ratio_goals(FLEX, ms[TRITON] / ms[FLEX], 1)
    return against_flex + ratio_goals("the plain kernel", ms[TRITON] / ms[PLAIN], most_of_plain)


def _measure(
    options: Options,
    title: str,
    goals: Callable[[pd.DataFrame], list[Goal]],
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Results:
    mods = Mods(score_mod=score_mod, mask_mod=mask_mod)
    contenders: dict[str, Maker] = {BANDS: partial(_on_bands, **mods)}
    if one_layer.has_gpu():
        contenders[FLEX] = partial(flex, **mods)
    # A kernel's bad address would make every later call fail, so the fused one goes last.
    contenders[TRITON] = partial(_fused, **mods)

    contests = []
    for step in ("forward", "backward"):
        work = partial(attention_work, backward=step == "backward", **mods)
        contests += [plain_attention(step), Contest(step, work, contenders)]
    return one_layer.hold(contests, options, method=f"{title}. {METHOD}", goals=goals)


def _fused(q: Tensor, k: Tensor, v: Tensor, score_mod: Mod | None, mask_mod: Mod | None) -> Call:
    attend = partial(kernels.attention, score_mod=score_mod, mask_mod=mask_mod, backend="triton")
    return partial(attend, q, k, v)


def _on_bands(q: Tensor, k: Tensor, v: Tensor, score_mod: Mod | None, mask_mod: Mod | None) -> Call:
    """A model's own path, which is faster under a mask than `kernels.attention` is in PyTorch."""

    def indices(at: At) -> tuple[Tensor, ...]:
        return at.batch, at.head, at.q_idx, at.kv_idx

    call = AttentionCall((Part(q, k),), v, scale=q.shape[3] ** -0.5)
    call = with_text_indices(call, tuned=0, origins=0)
    if score_mod is not None:
        call = replace(call, score_mods=(lambda scores, at: score_mod(scores, *indices(at)),))
    if mask_mod is not None:
        call = replace(call, mask_mods=(lambda at: mask_mod(*indices(at)),))
    attend = partial(run, call, KernelChoice("torch"))
    # Where gradients are on, bands also take checksums for the backward pass.
    return attend if q.requires_grad else torch.no_grad()(attend)
