"""Checking an attribution's estimates, by really hiding one edge at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor, nn

from kit.display.progress import progress
from kit.errors import KitError
from kit.model.changes import all_or_nothing, evaluating
from kit.model.parts import hidden_dtype
from kit.model.run_once import run_once
from kit.model.tokens import real_tokens
from kit.patches.edit_attention import edit_attention
from kit.patches.patch import Patch, only
from kit.tracing.answer import Answer
from kit.tracing.effects import EDGE


@dataclass(frozen=True)
class Experiment:
    """All that is needed to measure an attribution's `metric` again."""

    batch: Mapping[str, Tensor]
    answer: Answer
    patches: Sequence[Patch]  # those that the model had at the time
    metric: float

    def measure(self, model: nn.Module) -> float:
        with evaluating(model):
            hidden, _ = run_once(model, self.batch)
            return self.answer.metric(model, hidden).item()


@all_or_nothing
def knockout_falls(model: nn.Module, experiment: Experiment, edges: pd.DataFrame) -> list[float]:
    """How far the metric falls when each of `edges` is hidden."""
    # The kernels change no result, and a user's own cannot run under a mask_mod.
    patches = [patch for patch in experiment.patches if patch._changes_results]
    first = int(real_tokens(experiment.batch)[0].byte().argmax())  # a mask_mod counts from here
    work = edges[EDGE].to_numpy().tolist()
    falls = []
    with only(model, patches):
        base = experiment.measure(model)
        rounding = max(8 * torch.finfo(hidden_dtype(model)).eps, 1e-3)
        if not math.isclose(base, experiment.metric, rel_tol=rounding, abs_tol=rounding):
            raise KitError(
                f"The model has changed: the metric was {experiment.metric:.4g}, and is "
                f"{base:.4g}. Attribute again."
            )
        for layer, head, query, key in progress(work, desc="knockouts", unit="edge"):
            hide = _hiding(head, query - first, key - first)
            with edit_attention(model, mask_mod=hide, layers=layer, name="a knockout by confirm"):
                falls.append(base - experiment.measure(model))
    return falls


def _hiding(head: int, query: int, key: int) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (h != head) | (q_idx != query) | (kv_idx != key)

    return mask_mod
