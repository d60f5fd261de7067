"""What a user's kernel does to a real model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from kit import kernels
from kit.display.summaries import Summarized
from kit.errors import KitError
from kit.kernels.launch import noting_edits
from kit.model.changes import all_or_nothing, evaluating, post_hooks
from kit.model.lm_head import Head, chunks_of, divergence, token_losses
from kit.model.parts import attention_modules, cache_keyword, find_decoder
from kit.model.run_once import hidden_and_head, on_kit_attention, run_once
from kit.model.tokens import TokenIds, as_batch, real_tokens, unpadded
from kit.patches.patch import suspended
from kit.patches.use_kernels import use_kernels
from kit.workbench.source_lines import explain_run_error
from kit.workbench.timing import median_milliseconds

Batch = Mapping[str, Tensor]
NOISE_ALLOWED = 4  # how many times the rounding noise a layer may move
LEAST_ROUNDING = 1e-5
DECODE_STEPS = 2


@dataclass(frozen=True, repr=False)
class Trial(Summarized):
    """A run on the kernels, against a run without them.

    `table` has each layer's `error`: the RMS difference of its attention's output, over that
    output's RMS. Its `noise` is the same for a run that only rounds differently, and its `limit` is
    four times that, plus one rounding. These are of the whole text in one pass. If a layer is
    within its limit there, but not when the last tokens are decoded from a cache, they are of those
    steps, and its `phase` is "decode". `decoding` says how that went.

    `kl` is the mean KL(without || with) of the next-token distributions, in nats. `milliseconds`
    (without, with) is measured on a GPU only.
    """

    table: pd.DataFrame
    kl: float
    loss_before: float
    loss_after: float
    launches: Counter[str]
    milliseconds: tuple[float, float] | None
    edits: Sequence[str] = ()
    decoding: str = ""

    @property
    def first_diverging_layer(self) -> int | None:
        within_limit = self.table["error"] <= self.table["limit"]  # which a NaN is not
        return next(iter(self.table.index[~within_limit]), None)

    @property
    def loss_change(self) -> float:
        return self.loss_after - self.loss_before

    def _summary(self) -> tuple[str, dict[str, str]]:
        layer = self.first_diverging_layer
        if layer is None:
            verdict = "none: all are within rounding noise"
        else:
            error, noise = self.table.loc[layer, ["error", "noise"]]
            verdict = f"{layer}, off by {error:.2g} where rounding gives {noise:.2g}"
            if self.table.loc[layer, "phase"] == "decode":
                verdict += ", only in decoding"
        times = "needs a GPU"
        if self.milliseconds is not None:
            ms_before, ms_after = self.milliseconds
            times = f"{ms_before:.1f} ms to {ms_after:.1f} ms"

        losses = f"{self.loss_before:.4f} to {self.loss_after:.4f}"
        rows = {
            "first diverging layer": verdict,
            "logit KL": f"{self.kl:.2g} nats",
            "loss": f"{losses} nats ({self.loss_change:+.2g})",
            "decoding": self.decoding,
            "time": times,
        }
        if self.edits:
            rows["your edits"] = ", ".join(self.edits)
        rows["ran"] = ", ".join(f"{name} {count:,}" for name, count in self.launches.items())
        return "Trial on the model", rows


class _Run(NamedTuple):
    outputs: list[Tensor]  # of each layer's attention, at real tokens
    hidden: Tensor  # the final hidden states
    head: Head


class _Decoded(NamedTuple):
    outputs: list[Tensor]  # of each layer's attention, in the decode steps
    error: str = ""  # what stopped them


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

    It runs the whole text in one pass, and then decodes the last tokens from a cache. The
    keywords are those of `kit.use_kernels`.

    Args:
        model: A loaded model.
        input_ids: Token ids, or a tokenizer's output, with at least two tokens.
        attention: A function with the signature of `kernels.attention`. By default, that one.
        rope: A function with the signature of `kernels.rope`. By default, that one.
        layers: The layers that run on them. By default, all do.
        backend: "auto", "triton" or "torch", for the kit's own kernels.

    Returns:
        A `Trial`, with the `first_diverging_layer`, the `kl` of the logits and the `loss_change`.

    Example:
        >>> from functools import partial
        >>> windowed = partial(kit.kernels.attention, window=8)
        >>> kit.workbench.trial(model, ids, attention=windowed, layers=1).first_diverging_layer
        1
    """
    batch = as_batch(model, input_ids)
    real = real_tokens(batch)
    scored = real[:, :-1] & real[:, 1:]
    if not scored.any():
        raise KitError("A trial needs at least two tokens.")

    with (
        use_kernels(model, attention=attention, rope=rope, layers=layers, backend=backend) as patch,
        noting_edits() as edits,
    ):
        after = _run(model, batch)
        decoded_after = _decode(model, batch)
        launches = patch.launches.copy()
        time_after = _time(model, batch)
    with suspended(model, patch.name):
        before = _run(model, batch)
        decoded_before = _decode(model, batch)
        time_before = _time(model, batch)
    with use_kernels(model, attention=_rounded_otherwise, backend="torch"):
        noisy = _run(model, batch)
        decoded_noisy = _decode(model, batch)

    rounding = max(torch.finfo(find_decoder(model).dtype).eps, LEAST_ROUNDING)
    table = _by_layer(after.outputs, noisy.outputs, before.outputs, rounding, "prefill")
    if decoded_before.error or decoded_noisy.error:
        decoding = (
            f"not tried, since the model fails: {decoded_before.error or decoded_noisy.error}"
        )
    else:
        decoding = decoded_after.error or "compared on the last tokens"
        outputs = decoded_after.outputs, decoded_noisy.outputs, decoded_before.outputs
        table = _with_decoding(table, _by_layer(*outputs, rounding, "decode"))

    hidden_before = before.hidden[:, :-1][scored]
    hidden_after = after.hidden[:, :-1][scored]
    targets = batch["input_ids"][:, 1:][scored]
    return Trial(
        table=table.rename_axis("layer"),
        kl=_mean_kl(after.head, hidden_after, hidden_before),
        loss_before=token_losses(after.head, hidden_before, targets).mean().item(),
        loss_after=token_losses(after.head, hidden_after, targets).mean().item(),
        launches=launches,
        milliseconds=(time_before, time_after) if time_before and time_after else None,
        edits=sorted(edits),
        decoding=decoding,
    )


def _run(model: nn.Module, batch: Batch) -> _Run:
    real = real_tokens(batch).cpu()
    outputs = []

    def keep(module: nn.Module, args: tuple[Tensor, ...], result: tuple[Tensor, ...]) -> None:
        outputs.append(result[0].cpu()[real].float())

    with post_hooks(attention_modules(model).values(), keep):
        hidden, head = hidden_and_head(model, batch)
    return _Run(outputs, hidden, head)


def _decode(model: nn.Module, batch: Batch) -> _Decoded:
    """Decode the last few tokens one at a time. Texts are cut to one length, to need no padding."""
    rows = [row for row in unpadded(batch) if row["input_ids"].shape[1] > 1]
    length = min(row["input_ids"].shape[1] for row in rows)
    ids = torch.cat([row["input_ids"][:, :length] for row in rows])
    prompt_length = max(length - DECODE_STEPS, 1)
    modules = attention_modules(model).values()
    steps: dict[nn.Module, list[Tensor]] = {module: [] for module in modules}

    def keep(module: nn.Module, args: tuple[Tensor, ...], result: tuple[Tensor, ...]) -> None:
        steps[module].append(result[0].cpu().float())

    decoder = find_decoder(model)
    keyword = cache_keyword(decoder)
    error = ""
    try:
        with evaluating(model), torch.no_grad(), on_kit_attention(model):
            cache = decoder(input_ids=ids[:, :prompt_length], use_cache=True)[keyword]
            with post_hooks(modules, keep):
                for token in ids[:, prompt_length:].split(1, dim=1):
                    cache = decoder(input_ids=token, use_cache=True, **{keyword: cache})[keyword]
    except Exception as raised:
        error = explain_run_error(raised)
    # A layer that raised, and those after it, have no output.
    unfinished = torch.tensor([[[torch.nan]]])
    most = max(map(len, steps.values()))
    finished = [its if its and len(its) == most else [unfinished] for its in steps.values()]
    return _Decoded([torch.cat(its, dim=1) for its in finished], error)


def _time(model: nn.Module, batch: Batch) -> float | None:
    device = batch["input_ids"].device
    if device.type != "cuda":
        return None
    return median_milliseconds(lambda: run_once(model, batch), device)


def _rounded_otherwise(q: Tensor, k: Tensor, v: Tensor, *, scale: float, **options: Any) -> Tensor:
    """The same attention. With scores as large as pythia-70m's, this moves a layer by 1e-3."""
    return kernels.attention(q * 0.9, k, v, scale=scale / 0.9, **options)


def _by_layer(
    outputs: list[Tensor], noisy: list[Tensor], baseline: list[Tensor], rounding: float, phase: str
) -> pd.DataFrame:
    table = pd.DataFrame({"error": _moved(outputs, baseline), "noise": _moved(noisy, baseline)})
    return table.assign(limit=NOISE_ALLOWED * table["noise"] + rounding, phase=phase)


def _with_decoding(prefill: pd.DataFrame, decode: pd.DataFrame) -> pd.DataFrame:
    """The rows of `prefill`, or those of `decode` for the layers that diverge only there."""
    # A few tokens measure the noise poorly, so they get at least the limit of the whole text.
    decode = decode.assign(limit=decode["limit"].clip(lower=prefill["limit"]))
    is_right_in_prefill = prefill["error"] <= prefill["limit"]
    is_right_in_decode = decode["error"] <= decode["limit"]  # which a NaN is not
    return prefill.mask(is_right_in_prefill & ~is_right_in_decode, decode, axis="index")


def _moved(outputs: list[Tensor], baseline: list[Tensor]) -> list[float]:
    """For each layer, the RMS difference of its attention's output over the baseline's RMS.

    Decoding may have stopped early, and is then compared as far as it came.
    """
    pairs = [(new, old[:, : new.shape[1]]) for new, old in zip(outputs, baseline, strict=True)]
    return [((new - old).norm() / old.norm().clamp(min=1e-30)).item() for new, old in pairs]


def _mean_kl(head: Head, hidden: Tensor, baseline: Tensor) -> float:
    """KL(baseline || hidden) of the next-token distributions, from states [N, hidden]."""
    by_token = []
    for chunk in chunks_of(baseline, head):
        logits = head(hidden[chunk]).cpu().double()
        exact = head(baseline[chunk]).cpu().double()
        by_token.append(divergence(logits, exact))
    return torch.cat(by_token).mean().item()
