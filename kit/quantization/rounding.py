"""From a float weight [out, in] to a packed layer: by plain rounding, or guided by sample text."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from kit.errors import KitError
from kit.model.changes import evaluating, pre_hooks
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.tokens import as_documents, encode_text
from kit.quantization.layers import Int4Linear, Int8Linear, pack_groups

CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8)
DAMPING = 0.01
LAZY_COLUMNS = 128
WINDOW = 512
MOST_TOKENS = 2**18


def to_int8(
    weight: Tensor, bias: Tensor | None, *, centred: bool = False, rows: int | None = None
) -> Int8Linear:
    """Symmetric, with a scale for each row.

    `centred` keeps the mean of the first `rows` rows apart in fp32. A head needs that: its logits can share an offset
    near 1,000, at which bf16 rounds to the nearest 4.
    """
    offset = weight[:rows].mean(dim=0, dtype=torch.float32) if centred else None
    return Int8Linear(*int8_levels(weight, offset), bias, offset)


def int8_levels(weight: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """An `Int8Linear`'s weight and scales."""
    weight = weight.to(torch.float32, copy=True) if offset is None else weight - offset
    scales = (
        (weight.abs().amax(dim=1) / 127).clamp(min=1e-30).bfloat16().float()
    )  # as a decode step has them
    levels = weight.div_(scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
    return levels[:, None].contiguous(), scales


def to_int4(
    weight: Tensor, bias: Tensor | None, group_size: int, hessian: Tensor | None = None
) -> Int4Linear:
    """16 even levels for each group of columns. `hessian` [in, in], the sum of x x^T over inputs, turns on GPTQ."""
    rows, width = weight.shape
    padding = -width % group_size
    grouped = pad(weight.float()[None], (0, padding), mode="replicate").reshape(
        rows, -1, group_size
    )
    importance = grouped.new_ones(width) if hessian is None else hessian.diagonal()
    step, centre = _choose_grids(grouped, pad(importance, (0, padding)).view(-1, group_size))
    if hessian is None:
        levels = _nearest(grouped, step, centre).flatten(1)
    else:
        by_column = (part.expand_as(grouped).flatten(1)[:, :width] for part in (step, centre))
        levels = _compensated(weight.float(), hessian, *by_column)
    groups = torch.cat([step, centre], dim=-1)
    return Int4Linear(pack_groups(levels, group_size), groups, grouped.new_ones(rows), width, bias)


def _nearest(values: Tensor, step: Tensor, centre: Tensor) -> Tensor:
    return (values - centre).div_(step).round_().clamp_(-8, 7)


def _choose_grids(grouped: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's step and centre, as bf16 holds them. Clipping the extremes often buys a finer grid for the rest."""
    low, high = grouped.aminmax(dim=-1, keepdim=True)
    candidates = []
    for clip in CLIPS:
        step = ((high - low) * clip / 15).clamp(min=1e-30).bfloat16().float()
        centre = ((high + low) / 2 + step / 2).bfloat16().float()
        error = (
            _nearest(grouped, step, centre)
            .mul_(step)
            .add_(centre)
            .sub_(grouped)
            .square_()
            .mul_(importance)
        )
        candidates.append((error.sum(dim=-1, keepdim=True), step, centre))
    errors, steps, centres = (torch.cat(parts, dim=-1) for parts in zip(*candidates, strict=True))
    best = errors.argmin(dim=-1, keepdim=True)
    return steps.gather(-1, best), centres.gather(-1, best)


def _compensated(weight: Tensor, hessian: Tensor, step: Tensor, centre: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): round a column, and move the unrounded ones so as to undo its error on the inputs.

    Columns with the largest inputs go first. The grids are fixed beforehand, so the order leaves no trace in the file.
    """
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order].cpu().double()  # not every device has float64
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean() + 1e-30)
    spread = torch.linalg.cholesky(
        torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True
    )
    # Row i says how far each later column moves for the error of column i.
    spread = (spread / spread.diagonal()[:, None]).float().to(weight.device)

    columns, step, centre = (x.T[order].contiguous() for x in (weight, step, centre))
    levels = torch.empty_like(columns)
    for start in range(0, len(columns), LAZY_COLUMNS):
        stop = min(start + LAZY_COLUMNS, len(columns))
        for i in range(start, stop):
            levels[i] = level = _nearest(columns[i], step[i], centre[i])
            error = columns[i].sub_(torch.addcmul(centre[i], level, step[i]))
            columns[i + 1 : stop].addr_(spread[i, i + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return levels[order.argsort()].T


def calibration_ids(
    model: nn.Module, calibration: Any, tokenizer: PreTrainedTokenizerBase | None
) -> Tensor:
    """A text, texts, documents or token ids, cut into windows [n, at most WINDOW]."""
    texts = [calibration] if isinstance(calibration, str) else calibration
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        tokenizer = tokenizer or _own_tokenizer(model)
        calibration = [token for text in texts for token in encode_text(tokenizer, text)]
    try:
        ids, config = torch.cat(as_documents(model, calibration)), find_decoder(model).config
    except KitError as error:
        raise KitError(
            f"calibration must be a text, a list of texts, or token ids. {error}"
        ) from error
    if not 2 <= len(ids) <= MOST_TOKENS:
        raise KitError(
            f"calibration has {len(ids):,} tokens. Give 2 to {MOST_TOKENS:,}. About 8,000 work well."
        )
    window = min(WINDOW, len(ids), getattr(config, "max_position_embeddings", None) or WINDOW)
    return ids[: len(ids) // window * window].view(-1, window)


def calibrate(
    model: nn.Module,
    ids: Tensor,
    linears: Mapping[str, nn.Module],
    replace: Callable[[str, Tensor | None], None],
) -> None:
    """Call `replace(name, hessian)` for each of `linears` in a layer, before the layer passes its output on.

    So each layer sees the errors of those before it. An expert that no token reaches has no Hessian.
    """

    names, hessians = {linear: name for name, linear in linears.items()}, dict[nn.Module, Tensor]()

    def accumulate(linear: nn.Module, args: tuple[Tensor], _: object) -> None:
        x = args[0].flatten(0, -2).float()
        hessians[linear] = x.T @ x + hessians.get(linear, 0)
        if not hessians[linear].isfinite().all():
            raise KitError(
                f"Calibration gives {names[linear]} inputs that are not finite. Try the model in float32."
            )

    def on_entry(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        inside = [module for module in layer.modules() if module in names]
        with pre_hooks(inside, accumulate):
            layer.forward(*args, **kwargs)
        for linear in inside:
            replace(names[linear], hessians.pop(linear, None))

    with evaluating(model), pre_hooks(layer_stack(model), on_entry):
        find_decoder(model)(input_ids=ids, use_cache=False)


def _own_tokenizer(model: nn.Module) -> PreTrainedTokenizerBase:
    problem = "Calibration text needs the model's tokenizer. Pass tokenizer=, or give token ids."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            find_outer(model).name_or_path, trust_remote_code=False
        )
    except Exception as error:
        raise KitError(problem) from error
    if len(tokenizer) < 256:  # what transformers makes of a folder with no vocabulary
        raise KitError(problem)
    return tokenizer
