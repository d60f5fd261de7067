"""Folding a `score_mod` and a `mask_mod` into the options that the Triton kernels take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.arguments import FAR, Modifier, Options
from kit.kernels.launch import SETTINGS
from kit.kernels.translation.lookups import Check
from kit.kernels.translation.operations import apply
from kit.kernels.translation.recorder import (
    SCORE,
    Recorded,
    Recorder,
    Untranslatable,
    indices_of,
)
from kit.kernels.translation.scan import HIDDEN, VISIBLE, scan
from kit.kernels.translation.slopes import with_cheap_slopes
from kit.kernels.translation.source import INDICES, Program, as_tile, in_order
from kit.kernels.translation.values import Value, computed, number
from kit.kernels.user_functions import is_kernel, name_of


class Fused(NamedTuple):
    options: Options
    tiles: dict[str, int]  # as in `Scan`, or empty without a mask


class BadIndex(KitError, IndexError):
    """An edit goes wrong for a visible key, as it would in PyTorch."""


@torch.compiler.disable
def fuse(
    q: Tensor,
    k: Tensor,
    options: Options,
    score_mod: Modifier | None,
    mask_mod: Modifier | None,
    derivative: bool,
) -> Fused:
    """`options` with a Triton `score_mod`, and with spans that leave out what the mask hides.

    Where spans and a prefix cannot say it all, the `score_mod` gives -inf for the other hidden
    keys. The `score_mod_grad` and `extra` in `options` belong to functions that are in Triton.
    """
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Untranslatable("a CUDA graph would not follow its numbers and tables")
    batch, heads, q_len, _ = q.shape
    indices = indices_of(batch, heads, q_len, k.shape[2])
    score = Recorded(SCORE, number(1.0, fixed=True))
    mask = Recorded(number(True))
    with torch.autocast(q.device.type, enabled=False):
        if score_mod is not None:
            score = _recorded(score_mod, [SCORE, *indices], options, derivative)
        if mask_mod is not None:
            with torch.no_grad():
                mask = _recorded(mask_mod, indices, options, derivative=False)

    edited = score.result
    tiles = {}
    if mask_mod is not None or score.checks:
        found = scan(q, k, options, _verdict(mask, score.checks))
        _raise_any_mistake(found.worst_verdict, (mask_mod, mask), (score_mod, score))
        if mask_mod is not None:
            if found.has_holes:
                seen = _seen(mask.result, indices, q, k, options, found.prefix)
                edited = apply("where", torch.float32, seen, edited, number(-math.inf, fixed=True))
            options = options._replace(spans=found.spans, window=None, prefix=found.prefix)
            tiles = found.tiles
    if edited is SCORE:
        return Fused(options, tiles)
    return Fused(_with_modifier(options, edited, score.slope, q), tiles)


def _recorded(
    function: Modifier, arguments: Sequence[Value], options: Options, derivative: bool
) -> Recorded:
    if not is_kernel(function):
        return Recorder().record(function, arguments, derivative)
    if len(arguments) == len(INDICES):
        return Recorded(_called(function, arguments, options, torch.bool))
    result = _called(function, arguments, options, torch.float32)
    if options.score_mod_grad is None:
        return Recorded(result)
    return Recorded(result, _called(options.score_mod_grad, arguments, options, torch.float32))


def _called(
    function: Modifier, arguments: Sequence[Value], options: Options, dtype: torch.dtype
) -> Value:
    """A call of a user's own Triton function."""
    places = ["{}"] * len(arguments) + ["extra"] * bool(options.extra)
    callee = Value("", dtype, given=function)
    return computed(f"{{}}({', '.join(places)})", dtype, callee, *arguments)


def _verdict(mask: Recorded, score_checks: Sequence[Check]) -> Value:
    """A score's mistakes count only where the mask leaves the key visible."""

    def unless_failing(verdict: Value, checks: Sequence[Check], first: int) -> Value:
        for place, check in reversed(list(enumerate(checks, first))):
            verdict = apply("where", torch.int32, check.fails, number(place), verdict)
        return verdict

    if_seen = unless_failing(number(VISIBLE), score_checks, VISIBLE + 1 + len(mask.checks))
    verdict = apply("where", torch.int32, mask.result, if_seen, number(HIDDEN))
    return unless_failing(verdict, mask.checks, VISIBLE + 1)


def _raise_any_mistake(worst_verdict: int, *recordings: tuple[Modifier | None, Recorded]) -> None:
    """A compile report runs no attention, and its heads and lengths are not the user's."""
    if worst_verdict <= VISIBLE or SETTINGS.get().target is not None:
        return
    mistakes = [
        f"{name_of(function)} {check.mistake}"
        for function, recorded in recordings
        for check in recorded.checks
        if function is not None
    ]
    raise BadIndex(f"For a key that a query sees, {mistakes[worst_verdict - VISIBLE - 1]}.")


def _seen(
    by_mask: Value, indices: Sequence[Value], q: Tensor, k: Tensor, options: Options, prefix: int
) -> Value:
    """Which of the visited keys are visible. With a prefix, some lie outside the call's spans."""
    is_limited = options.spans is not None or options.window is not None
    if not (is_limited and (prefix or options.prefix)):
        return by_mask

    def allowed(batch: Tensor, head: Tensor, position: Tensor, key: Tensor) -> Tensor:
        seen = key > position - (options.window or FAR)
        if options.spans is not None:
            query = position - (k.shape[2] - q.shape[2])
            span = options.spans.expand(*q.shape[:3], 2)[batch, head, query]
            seen = seen & (key >= span[0]) & (key < span[1])
        return seen | (key < options.prefix)

    by_call = Recorder().record(allowed, indices, derivative=False).result
    return apply("bitwise_and", torch.bool, by_mask, by_call)


def _with_modifier(options: Options, edited: Value, slope: Value | None, q: Tensor) -> Options:
    results = [as_tile(edited)] if slope is None else [as_tile(edited), slope]
    if q.dtype != torch.float32:
        results = with_cheap_slopes(*results)
    program = Program(results, options.extra)
    parameters = ("score", *INDICES)
    score_mod = program.function("edit", parameters, results[0])
    score_mod.fn.steps_per_score = sum(map(_is_for_each_score, in_order(results[0])))
    score_mod_grad = None if slope is None else program.function("slope", parameters, results[1])
    return options._replace(
        score_mod=score_mod, score_mod_grad=score_mod_grad, extra=program.extra(q.device)
    )


def _is_for_each_score(value: Value) -> bool:
    return bool(value.operands) and ("score" in value.reads or {"q_idx", "kv_idx"} <= value.reads)
