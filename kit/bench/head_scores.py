"""The scores of every head of one layer: by the statistics kernel, and in PyTorch."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from kit import kernels
from kit.attention.call import AttentionCall, Part
from kit.bench import one_layer
from kit.bench.contenders import TORCH, TRITON, Call, Maker
from kit.bench.kernel_work import Prepared, Work
from kit.bench.one_layer import BANDS, PLAIN, Contest, plain_attention, ratio_goals
from kit.bench.results import Goal, Options, Results
from kit.tracing.head_scores import SCORES, HeadScores, score_heads
from kit.tracing.kept_call import kept

STEP = "head_scores"
VOCABULARY = 128_256
REFERENCE_ROWS = 1024  # at a time
METHOD = (
    "Each contender scores a layer that is already traced, on tokens drawn by Zipf's law. "
    f"{TORCH} is the shortcut that PyTorch has for plain attention, and {BANDS} is what padding "
    "or an edit needs. The last head is checked. FlexAttention gives no such scores."
)


def measure(options: Options) -> Results:
    contenders: dict[str, Maker] = {BANDS: _on_bands, TORCH: _on_pytorch, TRITON: _fused}
    plain = plain_attention("forward")._replace(step=STEP)
    contests = [plain, Contest(STEP, _work, contenders)]
    return one_layer.hold(contests, options, method=METHOD, goals=goals)


def goals(ms: pd.DataFrame) -> list[Goal]:
    return ratio_goals("plain attention", ms[TRITON] / ms[PLAIN], 2)


def _fused(call: AttentionCall, ids: Tensor) -> Call:
    _, lse = kernels.attention(call.q, call.k, call.v, backend="triton", return_lse=True)
    return _scoring(kept(call, lse=lse), ids)


def _on_pytorch(call: AttentionCall, ids: Tensor) -> Call:
    return _scoring(kept(call), ids)


def _on_bands(call: AttentionCall, ids: Tensor) -> Call:
    """A window that hides nothing is enough to rule out the shortcut."""
    return _scoring(kept(call.with_parts(window=len(ids))), ids)


def _scoring(call: AttentionCall, ids: Tensor) -> Call:
    return partial(score_heads, {0: call}, ids[None], [(0, torch.arange(len(ids)))], {})


def _work(q: Tensor, k: Tensor, v: Tensor) -> Work:
    call = AttentionCall((Part(q, k),), v, scale=q.shape[3] ** -0.5)
    # Common tokens have many copies, which the last two scores must find.
    uniform = torch.rand(q.shape[2], generator=torch.Generator().manual_seed(0))
    ids = (VOCABULARY**uniform).long()

    def prepare(maker: Maker) -> Prepared:
        score = maker(call, ids)
        scores = score()
        assert isinstance(scores, HeadScores)
        return [torch.tensor(scores.by_head[name].iloc[-1]) for name in SCORES], score

    def expected(dtype: torch.dtype) -> Sequence[Tensor]:
        return _reference(q[0, -1].to(dtype), k[0, -1].to(dtype), ids.to(q.device))

    exact, plain = expected(torch.float64), expected(q.dtype)
    return Work(prepare, exact, plain, q.device, flops=None, least_bytes=q.nbytes + k.nbytes)


def _reference(q: Tensor, k: Tensor, ids: Tensor) -> Sequence[Tensor]:
    """`SCORES` for one head [T, D], from explicit weights in the dtype of `q`."""
    keys = torch.arange(len(ids), device=ids.device)
    sums = q.new_zeros(len(SCORES), dtype=torch.float64)
    for queries in keys.split(REFERENCE_ROWS):
        distance = queries[:, None] - keys
        scores = q[queries] @ k.T * q.shape[1] ** -0.5
        weights = scores.masked_fill(distance < 0, -torch.inf).softmax(dim=1).double()
        copies = (ids[queries, None] == ids) & (distance > 0)
        counted = (distance, keys == 0, distance == 1, copies, copies.roll(1, dims=1))
        entropy = torch.special.entr(weights).sum()
        sums += torch.stack([entropy, *((weights * each).sum() for each in counted)])

    total = len(ids)
    with_copies = total - len(ids.unique())
    queries_scored = sums.new_tensor([total, total, total, total - 1, with_copies, with_copies])
    return (sums / queries_scored).to(q.dtype).unbind()
