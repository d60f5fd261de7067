"""From a float weight [out, in] to a packed layer."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.quantization.layers import Int4Linear, Int8Linear, pack_groups

CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8)  # the shares of a group's range that its grid may cover
DAMPING = 0.01
LAZY_COLUMNS = 128  # GPTQ rounds this many columns before it updates all that follow
TINY = 1e-30  # keeps a row of zeros from being divided by zero


def to_int8(
    weight: Tensor, bias: Tensor | None, *, centred: bool = False, rows: int | None = None
) -> Int8Linear:
    """Symmetric, with a scale for each row.

    `centred` keeps the mean of the first `rows` rows apart in fp32. A head needs that: its logits
    can share an offset near 1,000, at which bf16 rounds to the nearest 4.
    """
    offset = weight[:rows].mean(dim=0, dtype=torch.float32) if centred else None
    levels, scales = int8_levels(weight, offset)
    return Int8Linear(levels, scales, bias, offset)


def int8_levels(weight: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """An `Int8Linear`'s weight and scales."""
    weight = weight.to(torch.float32, copy=True) if offset is None else weight - offset
    scales = _rounded_to_bf16((weight.abs().amax(dim=1) / 127).clamp(min=TINY))
    levels = weight.div_(scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
    return levels[:, None].contiguous(), scales


def to_int4(
    weight: Tensor, bias: Tensor | None, group_size: int, hessian: Tensor | None = None
) -> Int4Linear:
    """16 even levels for each group of columns.

    `hessian` [in, in], the sum of x x^T over the layer's inputs, turns on GPTQ.
    """
    rows, width = weight.shape
    padding = (0, -width % group_size)
    padded = pad(weight.float()[None], padding, mode="replicate")
    grouped = padded.reshape(rows, -1, group_size)
    importance = grouped.new_ones(width) if hessian is None else hessian.diagonal()
    step, centre = _choose_grids(grouped, pad(importance, padding).view(-1, group_size))
    if hessian is None:
        levels = _nearest(grouped, step, centre).flatten(1)
    else:
        steps = step.expand_as(grouped).flatten(1)[:, :width]
        centres = centre.expand_as(grouped).flatten(1)[:, :width]
        levels = _compensated(weight.float(), hessian, steps, centres)
    groups = torch.cat([step, centre], dim=-1)
    scales = grouped.new_ones(rows)
    return Int4Linear(pack_groups(levels, group_size), groups, scales, width, bias)


def _rounded_to_bf16(values: Tensor) -> Tensor:
    """A decode step has its scales in bf16, so the levels are chosen for those."""
    return values.bfloat16().float()


def _nearest(values: Tensor, step: Tensor, centre: Tensor) -> Tensor:
    return (values - centre).div_(step).round_().clamp_(-8, 7)


def _choose_grids(grouped: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's step and centre. Clipping the extremes often buys a finer grid for the rest."""
    low, high = grouped.aminmax(dim=-1, keepdim=True)
    candidates = []
    for clip in CLIPS:
        step = _rounded_to_bf16(((high - low) * clip / 15).clamp(min=TINY))
        centre = _rounded_to_bf16((high + low) / 2 + step / 2)
        rounded = _nearest(grouped, step, centre).mul_(step).add_(centre)
        error = rounded.sub_(grouped).square_().mul_(importance)
        candidates.append((error.sum(dim=-1, keepdim=True), step, centre))
    errors, steps, centres = (torch.cat(parts, dim=-1) for parts in zip(*candidates, strict=True))
    best = errors.argmin(dim=-1, keepdim=True)
    return steps.gather(-1, best), centres.gather(-1, best)


def _compensated(weight: Tensor, hessian: Tensor, step: Tensor, centre: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): round a column, and move the later ones to undo its error.

    Columns with the largest inputs go first. The grids are fixed beforehand, so the order leaves no
    trace in the file. `step` and `centre` are [out, in].
    """
    order = hessian.diagonal().argsort(descending=True)
    spread = _spread(hessian[order][:, order]).to(weight.device)
    columns, step, centre = (x.T[order].contiguous() for x in (weight, step, centre))
    levels = torch.empty_like(columns)
    for start in range(0, len(columns), LAZY_COLUMNS):
        stop = min(start + LAZY_COLUMNS, len(columns))
        for i in range(start, stop):
            level = _nearest(columns[i], step[i], centre[i])
            levels[i] = level
            # In place: from here on, `columns[i]` holds the error.
            error = columns[i].sub_(torch.addcmul(centre[i], level, step[i]))
            columns[i + 1 : stop].addr_(spread[i, i + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return levels[order.argsort()].T


def _spread(hessian: Tensor) -> Tensor:
    """Row i says how far each later column moves for the error of column i."""
    hessian = hessian.cpu().double()  # not every device has float64
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean() + TINY)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    factor = torch.linalg.cholesky(inverse, upper=True)
    return (factor / factor.diagonal()[:, None]).float()
