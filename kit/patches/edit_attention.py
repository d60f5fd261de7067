"""`edit_attention`: change any step of attention with plain PyTorch functions."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from kit.attention.call import Stage
from kit.errors import KitError, check_flag, warn_user
from kit.internals import calling_peft_model, tuned_tokens
from kit.kernels.user_functions import name_of
from kit.model.layers import Layer, attention_layers
from kit.model.parts import input_device
from kit.patches.edit_steps import Edit
from kit.patches.passes import Pass, Passes, numbering
from kit.patches.patch import Patch, active_patches
from kit.patches.scalar_mods import ScalarMod, scalar_mod, takes_layer
from kit.patches.tensor_mods import TensorFunction, TensorMod

Function = TypeVar("Function", bound=TensorFunction)


class EditPatch(Patch):
    _tiles: Counter[str]
    _passes: Passes

    @property
    def tiles_skipped(self) -> float | None:
        """The share of causal attention's tiles that masks have skipped. None before any pass."""
        return 1 - self._tiles["seen"] / self._tiles["all"] if self._tiles else None

    @property
    def _layers(self) -> set[int]:
        return {step.layer for _, step in self._steps if isinstance(step, Edit)}

    @property
    def _edits_weights(self) -> bool:
        return any(step.stage == Stage.SCORES for _, step in self._steps)

    @property
    def _why_on_bands(self) -> str | None:
        """What keeps this edit from the Triton kernels, if anything does."""
        mods = {id(step.mod): step.mod for _, step in self._steps if isinstance(step, Edit)}
        if any(mod.role == "row_mod" for mod in mods.values()):
            return "a row_mod needs whole rows"
        reasons = (mod.why_untranslatable for mod in mods.values() if isinstance(mod, ScalarMod))
        return next(filter(None, reasons), None)

    def _before_pass(
        self, mask: Tensor | None, positions: Tensor | None, *, checkpointed: bool
    ) -> None:
        tuned = tuned_tokens(calling_peft_model())
        current = Pass(
            tuned=tuned,
            mask=mask if tuned else None,
            position_ids=positions,
            fingerprints=[] if checkpointed else None,
        )
        self._passes.start(current)

    def _before_backward(self) -> Callable[[], None]:
        return partial(self._passes.go_back_to, self._passes.latest)

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        title, details = super()._summary()
        rows = dict(details)
        reason = self._why_on_bands
        if reason is not None:
            rows["only in PyTorch"] = reason
        if self.tiles_skipped is not None:
            rows["tiles skipped"] = f"{self.tiles_skipped:.0%}"
        return title, rows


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
    reads_ahead: bool = False,
) -> EditPatch:
    """Change any step of attention with your own PyTorch functions, in all layers or in `layers`.

    They apply in this order: `qkv_mod`, `score_mod`, `mask_mod`, `row_mod`, `output_mod`. No
    function can reveal a key that the model hides. Under `use_kernels(backend="triton")`, a
    `score_mod` and a `mask_mod` are translated into the kernels.

    `at.layer` is the layer's number, which a `score_mod` or `mask_mod` gets if it has a parameter
    named `layer`. `at.batch`, `at.head`, `at.kv_head`, `at.q_idx` and `at.kv_idx` are index
    tensors. Tokens count from their own text's first real token, and go on counting while the
    model decodes.

    Args:
        model: The model to patch.
        score_mod: `score_mod(score, batch, head, q_idx, kv_idx)` returns a new scaled score, for
            each score by itself.
        mask_mod: `mask_mod(batch, head, q_idx, kv_idx)` returns False to hide a key. Tiles of
            hidden keys are skipped.
        qkv_mod: `qkv_mod(q, k, v, at)` returns new (q, k, v). It gets them after RoPE, with every
            key so far.
        row_mod: `row_mod(scores, at)` returns new rows [B, H, rows, keys], which have -inf where a
            key is hidden.
        output_mod: `output_mod(out, at)` returns a new output [B, H, Tq, Dv], ahead of the output
            projection.
        layers: The index of a layer, or several. By default, all that have attention.
        name: A second call replaces the first, unless it has another name.
        reads_ahead: Allow a function through which later tokens change earlier outputs. Without
            this, the pass refuses it.

    Returns:
        The active patch. Undo it, or use it in a `with` block.

    Example:
        >>> def first_four_and_window(batch, head, q_idx, kv_idx):
        ...     return (kv_idx < 4) | (q_idx - kv_idx < 16)
        >>> with kit.edit_attention(model, mask_mod=first_four_and_window):
        ...     kit.perplexity(model, ids)
    """
    on_scalars = _given(score_mod=score_mod, mask_mod=mask_mod)
    on_tensors: dict[str, TensorFunction] = _given(
        qkv_mod=qkv_mod, row_mod=row_mod, output_mod=output_mod
    )
    if not (on_scalars or on_tensors):
        raise KitError(
            "edit_attention needs a score_mod, a mask_mod, a qkv_mod, a row_mod or an output_mod."
        )
    reads_ahead = check_flag("reads_ahead", reads_ahead)
    chosen = attention_layers(model, layers)

    mods: list[tuple[Layer, ScalarMod | TensorMod]] = []
    for role, function in on_scalars.items():
        mods += _scalar_mods(role, function, chosen, input_device(model))
    for role, tensor_function in on_tensors.items():
        tensor_mod = TensorMod(role, tensor_function, reads_ahead)
        mods += [(layer, tensor_mod) for layer in chosen]
    passes = Passes(compiled=Pass(tuned_tokens(model)))
    tiles = Counter[str]()
    steps = [(layer.attention, Edit(mod, layer.index, passes, tiles)) for layer, mod in mods]

    details = {role: name_of(function) for role, function in (on_scalars | on_tensors).items()}
    details["layers"] = "all" if layers is None else str([layer.index for layer in chosen])
    if reads_ahead:
        details["reads ahead"] = "allowed"
    patch = EditPatch(name, model, steps=steps, unsaved=True, details=details)
    patch._tiles = tiles
    patch._passes = passes
    _warn_of_lost_layers(patch, patch._to_replace())
    return patch._apply()


def numbering_texts(model: nn.Module, rows: Tensor | list[int]) -> AbstractContextManager[None]:
    """For a `with` block, in which the edits that are active now get `rows[i]` as row i's batch."""
    edits = [patch._passes for patch in active_patches(model) if isinstance(patch, EditPatch)]
    return numbering(edits, torch.as_tensor(rows))


def _given(**functions: Function | None) -> dict[str, Function]:
    return {role: function for role, function in functions.items() if function is not None}


def _scalar_mods(
    role: str, function: Callable[..., Tensor], layers: list[Layer], device: torch.device
) -> list[tuple[Layer, ScalarMod]]:
    """A function that is not told the layer's number needs only one trial."""
    if takes_layer(function):
        return [(layer, scalar_mod(role, function, layer.index, device)) for layer in layers]
    mod = scalar_mod(role, function, layers[0].index, device)
    return [(layer, mod) for layer in layers]


def _warn_of_lost_layers(patch: EditPatch, earlier: Patch | None) -> None:
    lost = sorted(earlier._layers - patch._layers) if isinstance(earlier, EditPatch) else []
    if lost:
        warn_user(
            f"This replaces the edit called {patch.name!r}, so layers {lost} lose it. To keep "
            "both, pass another name=."
        )
