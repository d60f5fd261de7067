"""The gradient of a long text's loss with respect to its RoPE factors, estimated from a sample of its tokens.

The tokens keep their true positions, as in PoSE (Zhu et al., 2024), so a short pass sees every distance.
"""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kit.attention.call import AttentionCall, Stage
from kit.model.changes import all_or_nothing
from kit.model.layers import attention_layers
from kit.model.lm_head import logits_head, token_losses
from kit.model.parts import evaluating, final_states, input_device
from kit.model.rotary import Rotary
from kit.patches.patch import Patch

SHORT_RUNS = 16


@dataclass(frozen=True)
class Sample:
    """Some tokens of a long text: its first few, short runs from all over it, and one long run that ends the sample.

    A key in a short run stands for all the keys that were skipped around it. So as a step of attention, this weights
    those keys up for the last run's queries. Without that, a fit learns that far keys are few, and gets worse.
    """

    positions: Tensor
    scattered: Tensor  # bool: in one of the short runs
    last_run: Tensor  # bool
    stage = Stage.SCORES

    @staticmethod
    def draw(length: int, tokens: int, trained_length: int, generator: torch.Generator) -> "Sample":
        end = int(torch.randint(max(tokens, (trained_length + length + 1) // 2), length + 1, (), generator=generator))
        index, opening, half = torch.arange(tokens), max(tokens // 64, 1), tokens // 2
        run = ((index - opening) * SHORT_RUNS // (half - opening)).clamp(0, SHORT_RUNS - 1)
        share_skipped = (run + torch.rand(SHORT_RUNS, generator=generator)[run]) / SHORT_RUNS
        share_skipped[:opening], share_skipped[half:] = 0, 1
        return Sample(
            index + (share_skipped * (end - tokens)).long(), (opening <= index) & (index < half), index >= half
        )

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        """One more channel in q and k adds the log of the weight to those scores, and keeps the fused kernels."""
        skipped = int(self.positions[-1]) + 1 - len(self.positions)
        bias = math.log1p(skipped / int(self.scattered.sum())) / call.scale

        def widened(x: Tensor, channel: Tensor) -> Tensor:
            column = pad(channel[:, None].to(x), (0, 7, x.shape[2] - len(channel), 0))  # kernels want multiples of 8
            return torch.cat([x, column.expand(*x.shape[:2], -1, -1)], dim=-1)

        return call.with_parts(q=widened(call.q, self.last_run), k=widened(call.k, self.scattered * bias))


@all_or_nothing
def loss_and_gradient(model: Any, text: Tensor, sample: Sample, unscaled: Tensor, logs: Tensor) -> tuple[float, Tensor]:
    """The loss on the second half of the last run, whose tokens have their near context, and its gradient.

    `logs` has the log of each pair's factor on the frequencies `unscaled`, and then that of the attention factor.
    """
    positions, logs = sample.positions.to(text.device)[None], logs.detach().requires_grad_()
    ids, scored = text[positions], positions.shape[1] // 4
    # Without a mask, transformers would take each jump in the positions for the start of another text.
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    steps = [(layer.attention, sample) for layer in attention_layers(model)]
    with Patch("fit_rope", model, steps=steps), evaluating(model), torch.enable_grad():
        factors = logs.exp().to(input_device(model))
        with _rotating_by(model, unscaled.to(factors) / factors[:-1], factors[-1]), final_states(model) as states:
            model(**inputs, use_cache=False, logits_to_keep=1)
        loss = token_losses(logits_head(model), states[0][:, -scored - 1 : -1], ids[:, -scored:]).mean()
        return loss.item(), torch.autograd.grad(loss, logs)[0]


def _rotating_by(model: Any, frequencies: Tensor, attention_factor: Tensor) -> Any:
    """A hook, for a `with` block, that makes the model's cos and sin differentiable functions of the two tensors."""
    rotary = Rotary.of(model)
    prefix, twin = f"{rotary.layer_type}_" if rotary.layer_type else "", copy.deepcopy(rotary.module)
    setattr(twin, f"{prefix}inv_freq", frequencies)
    setattr(twin, f"{prefix}attention_scaling", attention_factor)

    def tables(_: nn.Module, args: Any, given: dict[str, Any], own: Any) -> Any:
        if rotary.layer_type and rotary.layer_type != (args[2] if len(args) > 2 else given["layer_type"]):
            return own
        # The family's own function knows the layout of its tables. Its decorators switch gradients off.
        return inspect.unwrap(type(twin).forward)(twin, *args, **given)

    return rotary.module.register_forward_hook(tables, with_kwargs=True)
