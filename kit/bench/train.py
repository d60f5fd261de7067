"""Peak memory of a LoRA step, and the time that shifted attention saves."""

import time
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch

from kit import kernels
from kit.bench.costs import in_fresh_processes, peak_gb
from kit.bench.models import PYTHIA, needs_random_weights, pythia_on
from kit.bench.results import Goal, Options, Results
from kit.devices import choose_device
from kit.patches.shift_attention import shift_attention, shifted_spans
from kit.training.adapters import add_lora
from kit.training.prepare import prepare_for_training
from kit.workbench.timing import median_milliseconds

STEPS = ("stock loss", "prepared", "prepared and shifted")
HEADS = 8
HEAD_SIZE = 64


class StepCost(NamedTuple):
    step: str
    seconds: float
    peak_gb: float


def measure(options: Options) -> Results:
    length = options.goal_length
    random_weights = needs_random_weights(PYTHIA, options)
    calls = [partial(_lora_step, name, length, random_weights) for name in STEPS]
    steps = in_fresh_processes(calls)
    stock, prepared, _ = steps

    device = choose_device("auto")
    full_ms = _time_attention(length, device, shifted=False)
    shifted_ms = _time_attention(length, device, shifted=True)
    attention = pd.DataFrame({"attention": ["full", "shifted"], "ms": [full_ms, shifted_ms]})

    goals = [
        Goal(f"peak memory of a LoRA step in GB, {length:,} tokens", prepared.peak_gb, 3),
        Goal("the same / that with the stock loss", prepared.peak_gb / stock.peak_gb, 1),
        Goal("shifted / full attention, forward and backward", shifted_ms / full_ms, 0.5),
    ]
    subject = "pythia-70m with random weights" if random_weights else "pythia-70m"
    method = (
        f"One step of {subject} in fp32 on the CPU, each in a fresh process. "
        f"Attention is {HEADS} heads of {HEAD_SIZE} on {device}, on the backend that auto takes."
    )
    return Results(method, {"steps": pd.DataFrame(steps), "attention": attention}, goals)


def _lora_step(name: str, length: int, random_weights: bool) -> StepCost:
    model, ids, _ = pythia_on(length, random_weights)
    if "prepared" in name:
        prepare_for_training(model)
    if "shifted" in name:
        shift_attention(model)
    tuned = add_lora(model).train()

    start = time.perf_counter()
    tuned(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    torch.optim.AdamW(weight for weight in tuned.parameters() if weight.requires_grad).step()
    return StepCost(name, time.perf_counter() - start, peak_gb())


def _time_attention(length: int, device: torch.device, *, shifted: bool) -> float:
    """The milliseconds of a forward and a backward pass."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    shape = (1, HEADS, length, HEAD_SIZE)
    q, k, v = (torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in "qkv")

    def run() -> None:
        spans = None
        if shifted:
            spans = shifted_spans(None, torch.arange(length, device=device), HEADS, 0.25)
        out = kernels.attention(q, k, v, spans=spans)
        torch.autograd.grad(out, (q, k, v), v.detach())

    return median_milliseconds(run, device)
