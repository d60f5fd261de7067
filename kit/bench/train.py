"""Peak memory of a LoRA step, and the time that shifted attention saves."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from transformers.utils import logging

from kit import kernels
from kit.bench.models import PYTHIA, goal_length, is_available, pythia_on
from kit.bench.results import Goal, Results, in_fresh_processes, peak_gb
from kit.devices import choose_device
from kit.patches.shift_attention import shift_attention, shifted_spans
from kit.training.adapters import add_lora
from kit.training.prepare import prepare_for_training
from kit.workbench.timing import median_milliseconds

STEPS = ("stock loss", "prepared", "prepared and shifted")
HEADS, HEAD_SIZE = 8, 64


def measure(lengths: Sequence[int] | None, random_weights: bool) -> Results:
    length = goal_length(lengths)
    random_weights = random_weights or not is_available(PYTHIA)
    steps = pd.DataFrame(
        in_fresh_processes([partial(_lora_step, name, length, random_weights) for name in STEPS])
    )
    attention = _time_attention(length, device := choose_device("auto"))
    goals = [
        Goal(f"peak memory of a LoRA step in GB, {length:,} tokens", steps["peak_gb"][1], 3),
        Goal("the same / that with the stock loss", steps["peak_gb"][1] / steps["peak_gb"][0], 1),
        Goal(
            "shifted / full attention, forward and backward",
            attention["ms"][1] / attention["ms"][0],
            0.5,
        ),
    ]
    method = (
        f"One step of pythia-70m{' with random weights' * random_weights} in fp32 on the CPU, each in a fresh process. "
        f"Attention is {HEADS} heads of {HEAD_SIZE} on {device}, on the backend that auto takes."
    )
    return Results(method, {"steps": steps, "attention": attention}, goals)


def _lora_step(name: str, length: int, random_weights: bool) -> dict[str, Any]:
    logging.disable_progress_bar()
    model, ids, _ = pythia_on(length, random_weights)
    if "prepared" in name:
        prepare_for_training(model)
    if "shifted" in name:
        shift_attention(model)
    model, start = add_lora(model).train(), time.perf_counter()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad).step()
    return {"step": name, "seconds": time.perf_counter() - start, "peak_gb": peak_gb()}


def _time_attention(length: int, device: torch.device) -> pd.DataFrame:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    q, k, v = (
        torch.randn(1, HEADS, length, HEAD_SIZE, device=device, dtype=dtype, requires_grad=True)
        for _ in "qkv"
    )

    def run(shifted: bool) -> None:
        spans = (
            shifted_spans(None, torch.arange(length, device=device), HEADS, 0.25)
            if shifted
            else None
        )
        torch.autograd.grad(kernels.attention(q, k, v, spans=spans), (q, k, v), v.detach())

    times = [median_milliseconds(partial(run, shifted), device) for shifted in (False, True)]
    return pd.DataFrame({"attention": ["full", "shifted"], "ms": times})
