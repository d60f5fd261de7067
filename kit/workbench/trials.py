"""What a user's kernel does to a real model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from kit import kernels
from kit.display.summaries import Summarized
from kit.errors import KitError
from kit.kernels.launch import noting_edits
from kit.model.changes import all_or_nothing, post_hooks
from kit.model.lm_head import chunks_of, divergence, token_losses
from kit.model.parts import attention_modules, find_decoder
from kit.model.run_once import hidden_and_head, run_once
from kit.model.tokens import TokenIds, as_batch, real_tokens
from kit.patches.patch import suspended
from kit.patches.use_kernels import use_kernels
from kit.workbench.timing import median_milliseconds


@dataclass(frozen=True, repr=False)
class Trial(Summarized):
    """A run on the kernels, against a run without them.

    `table` has each layer's `error`: the RMS difference of its attention's output, over that output's RMS. Its
    `noise` is the same for a run that only rounds differently, and its `limit` is four times that, plus one
    rounding. `kl` is the mean KL(without || with) of the next-token distributions, in nats. `milliseconds`
    (without, with) is measured on a GPU only.
    """

    table: pd.DataFrame
    kl: float
    loss_before: float
    loss_after: float
    launches: Counter[str]
    milliseconds: tuple[float, float] | None
    edits: Sequence[str] = ()

    @property
    def first_diverging_layer(self) -> int | None:
        return next(iter(self.table.index[~(self.table["error"] <= self.table["limit"])]), None)

    @property
    def loss_change(self) -> float:
        return self.loss_after - self.loss_before

    def _summary(self) -> tuple[str, dict[str, object]]:
        verdict = "none: all are within rounding noise"
        if (layer := self.first_diverging_layer) is not None:
            verdict = "{}, off by {error:.2g} where rounding gives {noise:.2g}".format(
                layer, **self.table.loc[layer]
            )
        times = (
            "{:.1f} ms to {:.1f} ms".format(*self.milliseconds)
            if self.milliseconds
            else "needs a GPU"
        )
        return "Trial on the model", {
            "first diverging layer": verdict,
            "logit KL": f"{self.kl:.2g} nats",
            "loss": f"{self.loss_before:.4f} to {self.loss_after:.4f} nats ({self.loss_change:+.2g})",
            "time": times,
            **({"your edits": ", ".join(self.edits)} if self.edits else {}),
            "ran": ", ".join(f"{name} {count:,}" for name, count in self.launches.items()),
        }


@all_or_nothing
def trial(
    model: nn.Module,
    input_ids: TokenIds,
    *,
    attention: Callable[..., Tensor] | None = None,
    rope: Callable[..., Tensor] | None = None,
    layers: int | Iterable[int] | None = None,
    backend: str = "auto",
) -> Trial:
    """Measure what your kernel does to a model, against a run on SDPA. The model is left as it was.

    The arguments are those of `kit.use_kernels`.
    """
    batch = as_batch(model, input_ids)
    real = real_tokens(batch)
    if not (scored := real[:, :-1] & real[:, 1:]).any():
        raise KitError("A trial needs at least two tokens.")

    with (
        use_kernels(model, attention=attention, rope=rope, layers=layers, backend=backend) as patch,
        noting_edits() as edits,
    ):
        outputs_after, after, head = _run(model, batch)
        launches, time_after = patch.launches.copy(), _time(model, batch)
    with suspended(model, patch.name):
        outputs_before, before, _ = _run(model, batch)
        time_before = _time(model, batch)
    with use_kernels(model, attention=_rounded_otherwise, backend="torch"):
        noise = _differences(_run(model, batch)[0], outputs_before)
    table = pd.DataFrame(
        {"error": _differences(outputs_after, outputs_before), "noise": noise}
    ).rename_axis("layer")
    table["limit"] = 4 * table["noise"] + max(torch.finfo(find_decoder(model).dtype).eps, 1e-5)

    before, after = (hidden[:, :-1][scored] for hidden in (before, after))
    kl = torch.cat(
        [
            divergence(*(head(x[c]).cpu().double() for x in (after, before)))
            for c in chunks_of(before, head)
        ]
    )
    targets = batch["input_ids"][:, 1:][scored][None]
    loss_before, loss_after = (
        token_losses(head, hidden[None], targets).mean().item() for hidden in (before, after)
    )
    times = (time_before, time_after) if time_before and time_after else None
    return Trial(table, kl.mean().item(), loss_before, loss_after, launches, times, sorted(edits))


def _rounded_otherwise(q: Tensor, k: Tensor, v: Tensor, *, scale: float, **options: Any) -> Tensor:
    """The same attention. Where scores are huge, as in pythia-70m, this alone moves a layer by 1e-3."""
    return kernels.attention(q * 0.9, k, v, scale=scale / 0.9, **options)


def _differences(outputs: list[Tensor], baseline: list[Tensor]) -> list[float]:
    return [
        ((new - old).norm() / old.norm().clamp(min=1e-30)).item()
        for new, old in zip(outputs, baseline, strict=True)
    ]


def _run(
    model: nn.Module, batch: Mapping[str, Tensor]
) -> tuple[list[Tensor], Tensor, Callable[[Tensor], Tensor]]:
    """Each attention's output at real tokens, the final hidden states, and the head."""
    outputs, real = [], real_tokens(batch).cpu()
    with post_hooks(
        attention_modules(model).values(),
        lambda _, __, out: outputs.append(out[0].cpu()[real].float()),
    ):
        return outputs, *hidden_and_head(model, batch)


def _time(model: nn.Module, batch: Mapping[str, Tensor]) -> float | None:
    device = batch["input_ids"].device
    return (
        median_milliseconds(lambda: run_once(model, batch), device)
        if device.type == "cuda"
        else None
    )
