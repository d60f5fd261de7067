"""`edit_attention`: change any step of attention in plain PyTorch. Two of its functions are FlexAttention's."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from kit.attention.call import AttentionCall, Stage
from kit.attention.kernel_choice import NO_HOLES
from kit.errors import KitError, warn_user
from kit.kernels.sdpa import is_capturing
from kit.kernels.user_functions import name_of
from kit.model.layers import attention_layers
from kit.model.parts import input_device
from kit.patches.modifiers import Modifier, checked_modifier
from kit.patches.patch import Patch, active_patches


@dataclass(frozen=True)
class Edit:
    """One of a user's functions in one layer. `is_first` marks the first layer that has it."""

    modifier: Modifier
    layer: int
    is_first: bool
    tiles: Counter[str]
    stays_eager = True  # compiled code would read past the end of a table, and skip a function's side effects

    @property
    def stage(self) -> Stage:
        return {"qkv_mod": Stage.QKV, "output_mod": Stage.OUTPUT}.get(self.modifier.role, Stage.SCORES)

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        call, role = replace(call, layer=self.layer), self.modifier.role
        if role != "output_mod" and call.q.shape[2] < call.k.shape[2] - call.prefix:
            self._check_cache(call)
        if role == "qkv_mod":
            return self._edit_qkv(call)
        counters = (*call.tile_counters, self.tiles) if role == "mask_mod" else call.tile_counters
        functions: dict[str, Any] = {f"{role}s": (*getattr(call, f"{role}s"), self.modifier)}
        return replace(call, tile_counters=counters, **functions)

    def _check_cache(self, call: AttentionCall) -> None:
        """The indices of cached keys must be known."""
        if call.dense_mask is not None:
            raise KitError(f"edit_attention does not support a KV cache together with a mask with holes. {NO_HOLES}.")
        may_wait = self.is_first and not is_capturing(call.q)
        if may_wait and call.position_ids is not None and call.position_ids.max() >= call.q_start + call.q.shape[2]:
            raise KitError(
                "position_ids run ahead of the KV cache, as they do after keys are evicted from it, so edit_attention "
                "cannot know the indices of its keys. Keep the whole cache, and hide keys with a mask_mod."
            )

    def _edit_qkv(self, call: AttentionCall) -> AttentionCall:
        if call.q.shape[2] < call.k.shape[2] and not is_capturing(call.q):
            filled = int(call.q_start - call.k_start) + call.q.shape[2]  # a static cache ends in empty slots
            call = replace(call.with_parts(k=call.k[:, :, :filled]), v=call.v[:, :, :filled])
        q, k, v = self.modifier(call.q, call.k, call.v, call.at(call.band()))
        return replace(call.with_parts(q=q, k=k), v=v)


class EditPatch(Patch):
    _tiles: Counter[str]

    @property
    def tiles_skipped(self) -> float | None:
        """The share of causal attention's tiles that masks have skipped so far, or None before the first such pass."""
        return 1 - self._tiles["seen"] / self._tiles["all"] if self._tiles else None

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        title, details = super()._summary()
        return title, details if self.tiles_skipped is None else {
            **details,
            "tiles skipped": f"{self.tiles_skipped:.0%}",
        }


def edit_attention(
    model: nn.Module,
    *,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    qkv_mod: Callable[..., tuple[Tensor, Tensor, Tensor]] | None = None,
    row_mod: Callable[..., Tensor] | None = None,
    output_mod: Callable[..., Tensor] | None = None,
    layers: int | Iterable[int] | None = None,
    name: str = "edit_attention",
) -> EditPatch:
    """Change any step of attention with your own PyTorch functions, in all layers or in `layers`.

    They apply in this order:
    - `qkv_mod(q, k, v, at)` returns new (q, k, v). It gets them after RoPE, with every key so far.
    - `score_mod(score, batch, head, q_idx, kv_idx)` returns a new scaled score, for each score by itself.
    - `mask_mod(batch, head, q_idx, kv_idx)` returns False to hide a key. Tiles of hidden keys are skipped.
    - `row_mod(scores, at)` returns new rows [B, H, rows, keys], which have -inf where a key is hidden.
    - `output_mod(out, at)` returns a new output [B, H, Tq, Dv], ahead of the output projection.

    `at.layer` is the layer's number, which a `score_mod` or `mask_mod` gets if it has a parameter named `layer`.
    `at.batch`, `at.head`, `at.q_idx` and `at.kv_idx` are index tensors that broadcast against each other. They count
    as `input_ids` does, padding included, and go on counting while the model decodes. No function can reveal a key.
    A second call replaces the first, unless it has another `name`.
    """
    roles = {
        "qkv_mod": qkv_mod,
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "row_mod": row_mod,
        "output_mod": output_mod,
    }
    if not (given := {role: function for role, function in roles.items() if function is not None}):
        raise KitError("edit_attention needs a score_mod, a mask_mod, a qkv_mod, a row_mod or an output_mod.")
    chosen, tiles = attention_layers(model, layers), Counter[str]()
    modifiers = [checked_modifier(role, one, chosen[0].index, input_device(model)) for role, one in given.items()]
    steps = [
        (layer.attention, Edit(one, layer.index, layer is chosen[0], tiles)) for layer in chosen for one in modifiers
    ]
    indices = [layer.index for layer in chosen]
    details = {role: name_of(function) for role, function in given.items()}
    patch = EditPatch(
        name, model, steps=steps, unsaved=True, details=details | {"layers": "all" if layers is None else str(indices)}
    )
    patch._tiles = tiles
    earlier = (step for one in active_patches(model) if one.name == name for _, step in one._steps)
    if lost := sorted({step.layer for step in earlier if isinstance(step, Edit)} - set(indices)):
        message = f"This replaces the edit called {name!r}, so layers {lost} lose it. To keep both, pass another name=."
        warn_user(message)
    return patch._apply()
