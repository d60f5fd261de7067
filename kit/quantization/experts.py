"""An MoE's experts as ordinary linear layers, so that they can be quantized like any other."""

import copy
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

MATRICES = ("gate_up_proj", "down_proj")


def is_fused_experts(module: nn.Module) -> bool:
    """Whether `module` is transformers' usual pair of tensors, [experts, ...], with or without biases."""
    ranks = {name: parameter.ndim for name, parameter in module.named_parameters()}
    plain = dict.fromkeys(MATRICES, 3)
    if ranks not in (plain, plain | {f"{name}_bias": 2 for name in MATRICES}):
        return False
    return hasattr(module, "_apply_gate") or (
        hasattr(module, "act_fn") and _takes_every_token(module)
    )


class SeparateExperts(nn.Module):
    """Computes what `fused` does, on views of its weights."""

    gate_up_proj: nn.ModuleList
    down_proj: nn.ModuleList

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.is_transposed = getattr(
            fused, "is_transposed", _takes_every_token(fused)
        )  # [experts, in, out]
        for name in MATRICES:
            weights, biases = (
                getattr(fused, name).detach(),
                getattr(fused, f"{name}_bias", itertools.repeat(None)),
            )
            setattr(
                self,
                name,
                nn.ModuleList(
                    map(as_linear, weights.mT if self.is_transposed else weights, biases)
                ),
            )
        self._emptied = [copy.copy(fused)]  # in a list, so that it is no submodule
        self._emptied[0]._parameters = {}

    def fused(self) -> nn.Module:
        """transformers' module again, from experts that are plain linear layers."""
        fused = copy.copy(self._emptied[0])
        fused._parameters = {}
        for name in MATRICES:
            linears = getattr(self, name)
            weights = [one.weight.T if self.is_transposed else one.weight for one in linears]
            setattr(fused, name, nn.Parameter(torch.stack(weights)))
            if linears[0].bias is not None:
                setattr(
                    fused, f"{name}_bias", nn.Parameter(torch.stack([one.bias for one in linears]))
                )
        return fused.train(self.training)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        out = torch.zeros_like(hidden_states)
        if top_k_index is None or top_k_weights is None:
            # Llama 4 passes [experts * tokens, hidden], already weighted: zero where a token goes elsewhere.
            for expert, routed in enumerate(
                hidden_states.any(dim=-1).view(len(self.down_proj), -1)
            ):
                if len(rows := routed.nonzero()[:, 0] + expert * len(routed)):
                    out[rows] = self._expert(expert, hidden_states[rows], len(routed) == 1).to(
                        out.dtype
                    )
            return out
        for expert in top_k_index.unique().tolist():
            tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
            y = self._expert(expert, hidden_states[tokens], len(hidden_states) == 1)
            out.index_add_(0, tokens, (y * top_k_weights[tokens, slots, None]).to(out.dtype))
        return out

    def _expert(self, index: int, x: Tensor, is_step: bool) -> Tensor:
        gate_up = self.gate_up_proj[index](
            x[None] if is_step else x
        )  # a decode step has the shape [1, 1, hidden]
        if hasattr(fused := self._emptied[0], "_apply_gate"):
            gated = fused._apply_gate(gate_up)
        else:
            gate, up = gate_up.chunk(2, dim=-1)
            gated = fused.act_fn(gate) * up
        return self.down_proj[index](gated).view(len(x), -1)


def as_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    linear.register_parameter(
        "bias", None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad)
    )
    return linear


def _takes_every_token(experts: nn.Module) -> bool:
    """Whether its forward takes the hidden states alone, with no routing."""
    return len(inspect.signature(experts.forward).parameters) == 1
