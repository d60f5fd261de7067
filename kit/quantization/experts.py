"""An MoE's experts as ordinary linear layers, so that they can be quantized like any other."""

import copy
import inspect

import torch
from torch import Tensor, nn

MATRICES = ("gate_up_proj", "down_proj")


def is_fused_experts(module: nn.Module) -> bool:
    """Whether `module` is transformers' usual pair of tensors [experts, ...], with any biases."""
    ranks = {name: parameter.ndim for name, parameter in module.named_parameters()}
    matrices = dict.fromkeys(MATRICES, 3)
    biases = {f"{name}_bias": 2 for name in MATRICES}
    if ranks not in (matrices, matrices | biases):
        return False
    if hasattr(module, "_apply_gate"):
        return True
    return hasattr(module, "act_fn") and _takes_every_token(module)


class SeparateExperts(nn.Module):
    """Computes what `fused` does, on views of its weights."""

    gate_up_proj: nn.ModuleList
    down_proj: nn.ModuleList

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        # Transposed weights are [experts, in, out].
        self.is_transposed = getattr(fused, "is_transposed", _takes_every_token(fused))
        for name in MATRICES:
            weights = getattr(fused, name).detach()
            if self.is_transposed:
                weights = weights.mT
            biases = getattr(fused, f"{name}_bias", [None] * len(weights))
            setattr(self, name, nn.ModuleList(map(as_linear, weights, biases)))
        emptied = copy.copy(fused)
        emptied._parameters = {}
        self._emptied = [emptied]  # in a list, so that it is no submodule

    def fused(self) -> nn.Module:
        """transformers' module again, from experts that are plain linear layers."""
        fused = copy.copy(self._emptied[0])
        fused._parameters = {}
        for name in MATRICES:
            linears = getattr(self, name)
            weights = [one.weight.T if self.is_transposed else one.weight for one in linears]
            setattr(fused, name, nn.Parameter(torch.stack(weights)))
            if linears[0].bias is not None:
                biases = [one.bias for one in linears]
                setattr(fused, f"{name}_bias", nn.Parameter(torch.stack(biases)))
        return fused.train(self.training)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        if top_k_index is None or top_k_weights is None:
            return self._on_every_token(hidden_states)
        out = torch.zeros_like(hidden_states)
        is_step = len(hidden_states) == 1
        for expert in top_k_index.unique().tolist():
            tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
            y = self._expert(expert, hidden_states[tokens], is_step)
            weighted = y * top_k_weights[tokens, slots, None]
            out.index_add_(0, tokens, weighted.to(out.dtype))
        return out

    def _on_every_token(self, x: Tensor) -> Tensor:
        """Llama 4 passes [experts * tokens, hidden], weighted: 0 where a token goes elsewhere."""
        out = torch.zeros_like(x)
        is_routed = x.any(dim=-1).view(len(self.down_proj), -1)
        count = is_routed.shape[1]
        for expert, tokens in enumerate(is_routed):
            rows = expert * count + tokens.nonzero()[:, 0]
            if len(rows):
                out[rows] = self._expert(expert, x[rows], is_step=count == 1).to(out.dtype)
        return out

    def _expert(self, index: int, x: Tensor, is_step: bool) -> Tensor:
        # A packed layer knows a decode step by its shape, [1, 1, hidden].
        gate_up = self.gate_up_proj[index](x[None] if is_step else x)
        return self.down_proj[index](self._gate(gate_up)).view(len(x), -1)

    def _gate(self, gate_up: Tensor) -> Tensor:
        fused = self._emptied[0]
        own_gate = getattr(fused, "_apply_gate", None)
        if own_gate is not None:
            return own_gate(gate_up)
        gate, up = gate_up.chunk(2, dim=-1)
        return fused.get_submodule("act_fn")(gate) * up


def as_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A layer that holds these tensors themselves, with no copy."""
    rows, width = weight.shape
    linear = nn.Linear(width, rows, bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), bias.requires_grad)
    return linear


def _takes_every_token(experts: nn.Module) -> bool:
    """Whether its forward takes the hidden states alone, with no routing."""
    return len(inspect.signature(experts.forward).parameters) == 1
