"""`edit_attention`: change scores or hide keys in plain PyTorch, as in FlexAttention (Dong et al., 2024)."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall, Stage
from kit.attention.kernel_choice import NO_HOLES
from kit.errors import KitError
from kit.kernels.user_functions import name_of
from kit.model.layers import attention_layers
from kit.model.parts import input_device
from kit.patches.patch import Patch

Modifier = Callable[..., Tensor]
SIGNATURES = {"score_mod": "(score, batch, head, q_idx, kv_idx)", "mask_mod": "(batch, head, q_idx, kv_idx)"}


@dataclass(frozen=True)
class Edit:
    score_mods: tuple[Modifier, ...]
    mask_mods: tuple[Modifier, ...]
    stage = Stage.SCORES

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        if call.dense_mask is not None and call.q.shape[2] < call.k.shape[2] - call.prefix:
            raise KitError(f"edit_attention does not support a KV cache together with a mask with holes. {NO_HOLES}.")
        return replace(call, score_mods=call.score_mods + self.score_mods, mask_mods=call.mask_mods + self.mask_mods)


def edit_attention(
    model: nn.Module,
    *,
    score_mod: Modifier | None = None,
    mask_mod: Modifier | None = None,
    layers: int | Iterable[int] | None = None,
    name: str = "edit_attention",
) -> Patch:
    """Change attention scores or hide keys with your own PyTorch functions, in all layers or in `layers`.

    `score_mod(score, batch, head, q_idx, kv_idx)` returns a new scaled score, and `mask_mod(batch, head, q_idx,
    kv_idx)` returns False to hide a key. They get tensors that broadcast against each other. The indices are those of
    `input_ids`, padding included, and count on while the model decodes. A mask can only hide more keys.
    A second call replaces the first, unless it has another `name`.
    """
    given = {role: one for role, one in (("score_mod", score_mod), ("mask_mod", mask_mod)) if one is not None}
    if not given:
        raise KitError("edit_attention needs a score_mod, a mask_mod or both.")
    chosen = attention_layers(model, layers)
    for role, function in given.items():
        _check_modifier(role, function, input_device(model))
    edit = Edit(() if score_mod is None else (score_mod,), () if mask_mod is None else (mask_mod,))
    details = {role: name_of(function) for role, function in given.items()}
    details["layers"] = "all" if layers is None else str([layer.index for layer in chosen])
    steps = [(layer.attention, edit) for layer in chosen]
    return Patch(name, model, steps=steps, unsaved=True, details=details)._apply()


@torch.no_grad()
def _check_modifier(role: str, function: Modifier, device: torch.device) -> None:
    """Try `function` on two queries and two keys, both at once and one pair at a time, which must agree."""
    first, both = torch.zeros(1, 1, 1, 1, dtype=torch.long, device=device), torch.arange(2, device=device)
    q_idx, kv_idx = both.view(1, 1, 2, 1), both.view(1, 1, 1, 2)

    def call(q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        score = [0.5 + q_idx * 2.0 + kv_idx] if role == "score_mod" else []
        result = function(*score, first, first, q_idx, kv_idx)
        if not isinstance(result, Tensor) or (result.dtype == torch.bool) != (role == "mask_mod"):
            raise TypeError(f"it returned {getattr(result, 'dtype', type(result).__name__)}")
        return result.expand(1, 1, q_idx.numel(), kv_idx.numel()).flatten().float()

    try:
        with torch.random.fork_rng([]):  # a modifier may add noise, in which case the two ways cannot be compared
            together, again = call(q_idx, kv_idx), call(q_idx, kv_idx)
            singly = torch.cat([call(first + q, first + k) for q, k in itertools.product(range(2), repeat=2)])
    except Exception as error:
        raise KitError(
            f"{role} must be a PyTorch function {SIGNATURES[role]} that takes tensors and returns a tensor of "
            f"{'floats' if role == 'score_mod' else 'booleans'}, but {name_of(function)} failed: {error}. "
            "Use &, | and torch.where in place of and, or and if."
        ) from error
    if together.equal(again) and not torch.allclose(together, singly, atol=1e-5, equal_nan=True):
        raise KitError(f"{role} must treat each score by itself, but {name_of(function)} mixes queries or keys.")
