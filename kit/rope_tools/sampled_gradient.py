"""The gradient of a long text's loss by its RoPE factors, from a sample of its tokens.

The tokens keep their true positions, as in PoSE (Zhu et al., 2024), so a short pass sees every
distance.
"""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.hooks import RemovableHandle

from kit.attention.call import AttentionCall, Stage
from kit.model.changes import evaluating
from kit.model.layers import attention_layers
from kit.model.lm_head import logits_head, token_losses
from kit.model.parts import final_states, input_device
from kit.model.rope import find_rope, inv_freq_name
from kit.patches.patch import Patch

SHORT_RUNS = 16
EXTRA_CHANNELS = 8  # one is used, and fused kernels want a multiple of 8

RopeTables = Tensor | tuple[Tensor, Tensor]  # complex rotations, or cos and sin


@dataclass(frozen=True)
class Sample:
    """Some tokens of a long text: its first few, short runs from all over it, and one long run.

    A key in a short run stands for all the keys that were skipped around it. So as a step of
    attention, this weights those keys up for the last run's queries. Without that, a fit learns
    that far keys are few, and gets worse.
    """

    positions: Tensor
    scattered: Tensor  # bool: in one of the short runs
    last_run: Tensor  # bool
    stage = Stage.SCORES

    @classmethod
    def draw(
        cls, length: int, tokens: int, trained_length: int, generator: torch.Generator
    ) -> Self:
        """`tokens` of a text of `length`. They end in the later half of its untrained positions."""
        earliest_end = max(tokens, (trained_length + length + 1) // 2)
        end = int(torch.randint(earliest_end, length + 1, (), generator=generator))
        opening = max(tokens // 64, 1)
        half = tokens // 2

        index = torch.arange(tokens)
        run = ((index - opening) * SHORT_RUNS // (half - opening)).clamp(0, SHORT_RUNS - 1)
        jitter = torch.rand(SHORT_RUNS, generator=generator)
        # For each token, the share of all skipped tokens that lie before it.
        share_skipped = (run + jitter[run]) / SHORT_RUNS
        share_skipped[:opening] = 0
        share_skipped[half:] = 1
        return cls(
            positions=index + (share_skipped * (end - tokens)).long(),
            scattered=(opening <= index) & (index < half),
            last_run=index >= half,
        )

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        """One more channel in q and k adds the log of the weight, and keeps the fused kernels."""
        skipped = int(self.positions[-1]) + 1 - len(self.positions)
        bias = math.log1p(skipped / int(self.scattered.sum())) / call.scale
        q = _with_channel(call.q, self.last_run)
        k = _with_channel(call.k, self.scattered * bias)
        return call.with_parts(q=q, k=k)


def _with_channel(x: Tensor, channel: Tensor) -> Tensor:
    """`x` [B, H, T, D], widened by `channel`, which is zero for a tuned prefix before the text."""
    prefix = x.shape[2] - len(channel)
    extra = pad(channel[:, None].to(x), (0, EXTRA_CHANNELS - 1, prefix, 0))
    return torch.cat([x, extra.expand(*x.shape[:2], -1, -1)], dim=-1)


def loss_and_gradient(
    model: nn.Module, text: Tensor, sample: Sample, unscaled: Tensor, logs: Tensor
) -> tuple[float, Tensor]:
    """The loss on the second half of the last run, and its gradient by `logs`.

    Those tokens have their near context. `logs` has the log of each pair's factor on the
    frequencies `unscaled`, and then that of the attention factor.
    """
    logs = logs.detach().requires_grad_()
    positions = sample.positions.to(text.device)[None]
    ids = text[positions]
    scored = ids.shape[1] // 4
    # Without a mask, transformers would take each jump in the positions for another text.
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    steps = [(layer.attention, sample) for layer in attention_layers(model)]

    with Patch("fit_rope", model, steps=steps), evaluating(model), torch.enable_grad():
        factors = logs.exp().to(input_device(model))
        frequencies = unscaled.to(factors) / factors[:-1]
        with _rotating_by(model, frequencies, factors[-1]), final_states(model) as states:
            model(**inputs, use_cache=False, logits_to_keep=1)
        before_scored = states[0][:, -scored - 1 : -1]
        loss = token_losses(logits_head(model), before_scored, ids[:, -scored:]).mean()
        (gradient,) = torch.autograd.grad(loss, logs)
    return loss.item(), gradient


def _rotating_by(
    model: nn.Module, frequencies: Tensor, attention_factor: Tensor
) -> RemovableHandle:
    """For a `with` block, in which cos and sin are differentiable functions of the two tensors."""
    module, layer_type = find_rope(model)
    prefix = f"{layer_type}_" if layer_type else ""
    twin = copy.deepcopy(module)
    setattr(twin, inv_freq_name(layer_type), frequencies)
    setattr(twin, f"{prefix}attention_scaling", attention_factor)
    # The family's own function knows the layout of its tables. Its decorators switch gradients off.
    forward = inspect.unwrap(type(twin).forward)

    def tables(
        _: nn.Module,
        args: tuple[Tensor | str, ...],
        given: dict[str, Tensor | str],
        own: RopeTables,
    ) -> RopeTables:
        asked = args[2] if len(args) > 2 else given.get("layer_type")
        if layer_type and asked != layer_type:
            return own
        return forward(twin, *args, **given)

    return module.register_forward_hook(tables, with_kwargs=True)
