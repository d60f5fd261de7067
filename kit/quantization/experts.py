"""A mixture's experts as ordinary linear layers, so that they can be quantized like any other."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def is_fused_experts(module: nn.Module) -> bool:
    """transformers' usual layout: [experts, 2 * width, hidden] with the gate first, and [experts, hidden, width]."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or not hasattr(module, "act_fn") or len(shapes["down_proj"]) != 3:
        return False
    count, hidden, width = shapes["down_proj"]
    return shapes["gate_up_proj"] == (count, 2 * width, hidden)


class SeparateExperts(nn.Module):
    """Computes what `fused` does, on views of its weights."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.act_fn = fused.act_fn
        self.gate_up_proj = nn.ModuleList(map(as_linear, fused.gate_up_proj.detach()))
        self.down_proj = nn.ModuleList(map(as_linear, fused.down_proj.detach()))
        self._emptied = [copy.copy(fused)]  # in a list, so that it is no submodule
        self._emptied[0]._parameters = {}

    def fused(self) -> nn.Module:
        """transformers' module again, from experts that are plain linear layers."""
        for name in ("gate_up_proj", "down_proj"):
            setattr(self._emptied[0], name, nn.Parameter(torch.stack([one.weight for one in getattr(self, name)])))
        return self._emptied[0].train(self.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
            x = hidden_states[tokens] if len(hidden_states) > 1 else hidden_states[None]  # the shape of a decode step
            gate, up = self.gate_up_proj[expert](x).chunk(2, dim=-1)
            y = self.down_proj[expert](self.act_fn(gate) * up).view(len(tokens), -1)
            out.index_add_(0, tokens, (y * top_k_weights[tokens, slots, None]).to(out.dtype))
        return out


def as_linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
