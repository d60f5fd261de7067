"""`remap_positions`: choose where queries and keys stand when RoPE rotates them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from kit.attention.call import Step
from kit.config.own_keys import REMAPPING_KEY
from kit.errors import KitError, check_flag, check_integer
from kit.kernels.user_functions import name_of
from kit.model.changes import all_or_nothing
from kit.model.layers import Layer, attention_layers
from kit.model.parts import find_decoder, layer_stack
from kit.model.rope import model_rope
from kit.patches.config_record import Record
from kit.patches.passes import Pass, Passes
from kit.patches.patch import REMAP_POSITIONS, SCALE_ROPE, Patch, active_patches, undo_named
from kit.patches.remap_steps import Damping, OnlySinks, OwnRemap, Remap
from kit.rope.position_mod import LARGEST, SIGNATURE, PositionMod, check_signature, layer_windows
from kit.rope.remapping import USUAL_REACH, Remapping, given_options, new_remapping


class RemapPatch(Patch):
    """`remapping` has the options of a built-in kind, and is None for a user's function."""

    remapping: Remapping | None
    _reach: float  # the longest text that it is meant for
    _passes: Passes

    @property
    def _record(self) -> Record:
        return {} if self.remapping is None else {REMAPPING_KEY: self.remapping.options}

    def _before_pass(
        self, mask: Tensor | None, positions: Tensor | None, *, checkpointed: bool
    ) -> None:
        self._passes.start(Pass(position_ids=positions, fingerprints=[] if checkpointed else None))

    def _before_backward(self) -> Callable[[], None]:
        return partial(self._passes.go_back_to, self._passes.latest)


@all_or_nothing
def remap_positions(
    model: nn.Module,
    kind: str | PositionMod | None = None,
    window: int | Sequence[int] | None = None,
    reads_ahead: bool = False,
    *,
    position_mod: PositionMod | None = None,
    factor: float | None = None,
    group: int | None = None,
    sinks: int | None = None,
    damping: float = 0.0,
    length: int | None = None,
    alone: bool = False,
) -> RemapPatch:
    """Choose where queries and keys stand when RoPE rotates them, by a built-in kind or a function.

    A key is far if it is `window` or more tokens back. Nearer keys keep their true distance. The
    kinds map far distances into the trained range, so that a model reads further with no training.

    `position_mod(q_pos, k_pos, at)` returns new (q_pos, k_pos). It gets float64 tensors
    [B or 1, 1, Tq, 1] and [B or 1, 1, Tk, 1], which count from each text's first real token.
    `at.layer` is an int, `at.head` and `at.kv_head` are [1, H, 1, 1], and `at.pair` is
    [1, 1, 1, pairs], with the fastest pair first. Each result may be anything that broadcasts to
    [B, H, T, pairs]. Gradients reach the tensors that the function uses.

    Args:
        model: The model to patch. It must have a rotary embedding.
        kind: A `position_mod`, or the name of a built-in one. "rerope" puts all far keys at
            distance `window`. "leaky" divides the distance beyond the window by `factor`.
            "self_extend" gives each `group` of far tokens one position. "sinks" hides all far keys
            but the text's first few.
        window: By default half of the trained length, or for "sinks" all that the first tokens
            leave of it. For a function it is 0 by default, and may be a list with a number for
            each layer.
        reads_ahead: Allow a function through which later tokens move earlier ones. Without this,
            the pass refuses it.
        position_mod: A function, in place of `kind`.
        factor: For "leaky". By default it is large enough for texts of `length` tokens.
        group: For "self_extend". By default it is large enough for texts of `length` tokens.
        sinks: For "sinks": how many of the text's first tokens stay in view, 4 by default.
        damping: At 1, far scores are lowered so that far keys together weigh no more than in
            training.
        length: The longest text to allow for, by default four times the trained length. The model
            states it to lm-evaluation-harness.
        alone: Undo any `scale_rope`. Otherwise the two stack.

    Returns:
        The active patch. For a kind, its `remapping` has the options that were given or chosen.

    Example:
        >>> with kit.remap_positions(model, "self_extend", window=16, group=4):
        ...     kit.perplexity(model, ids)
        >>> def slower_in_later_heads(q_pos, k_pos, at):
        ...     factor = 1 + at.head / 4
        ...     return q_pos / factor, k_pos / factor
        >>> with kit.remap_positions(model, slower_in_later_heads):
        ...     kit.perplexity(model, ids)
    """
    rule = kind if position_mod is None else position_mod
    if rule is None or (kind is not None and position_mod is not None):
        raise KitError(f'Pass either a kind, such as "rerope", or a function {SIGNATURE}.')
    reads_ahead = check_flag("reads_ahead", reads_ahead)
    if alone:
        undo_named(model, SCALE_ROPE)
    options = {"factor": factor, "group": group, "sinks": sinks, "damping": damping}
    if not callable(rule):
        return remap_patch(model, rule, window=window, length=length, **options)._apply()
    given_options("A position_mod", options, known=())
    return _own_patch(model, rule, 0 if window is None else window, reads_ahead, length)._apply()


def remap_patch(
    model: nn.Module, kind: str, *, length: int | None = None, **options: object
) -> RemapPatch:
    """The patch of a built-in kind, checked but not applied until a `with` block enters it."""
    remapping = new_remapping(_trained_length(model), kind, length=length, **options)
    window = remapping.window
    passes = Passes(compiled=Pass())
    steps: list[tuple[nn.Module, Step]] = []
    # "sinks" also hides keys, which matters to a layer that rotates nothing.
    layers = attention_layers(model) if kind == "sinks" else _rotating_layers(model)
    for layer in _reaching_past(layers, [window] * len(layer_stack(model))):
        steps.append((layer.attention, Remap(remapping, window, layer, passes)))
        if kind == "sinks":
            steps.append((layer.attention, OnlySinks(remapping.sinks, layer.window is not None)))
        if remapping.damping:
            trained_far_keys = remapping.trained_length - window
            steps.append((layer.attention, Damping(remapping.damping, trained_far_keys)))

    reach = "any length" if math.isinf(remapping.reach) else f"{remapping.reach:,} tokens"
    details = {**remapping.options, "reach": reach}
    patch = RemapPatch(REMAP_POSITIONS, model, steps=steps, details=details)
    patch.remapping = remapping
    patch._reach = remapping.reach
    patch._length = USUAL_REACH * remapping.trained_length if length is None else int(length)
    patch._passes = passes
    return patch


def _own_patch(
    model: nn.Module,
    function: PositionMod,
    window: int | Sequence[int],
    reads_ahead: bool,
    length: int | None,
) -> RemapPatch:
    check_signature(function)
    windows = layer_windows(window, len(layer_stack(model)))
    if length is None:
        length = USUAL_REACH * _trained_length(model)
    length = check_integer("length", length, high=LARGEST)
    passes = Passes(compiled=Pass())
    steps = []
    for layer in _reaching_past(_rotating_layers(model), windows):
        step = OwnRemap(function, windows[layer.index], layer, passes, reads_ahead)
        steps.append((layer.attention, step))

    shown_window = windows[0] if len(set(windows)) == 1 else windows
    details = {"position_mod": name_of(function), "window": shown_window}
    if reads_ahead:
        details["reads ahead"] = "allowed"
    patch = RemapPatch(REMAP_POSITIONS, model, steps=steps, unsaved=True, details=details)
    patch.remapping = None
    patch._reach = patch._length = length
    patch._passes = passes
    return patch


def active_remapping(model: nn.Module) -> Remapping | None:
    """The built-in kind that `model` has now, if any."""
    patch = _active(model)
    return None if patch is None else patch.remapping


def remapped_reach(model: nn.Module) -> float:
    """The longest text that the active remapping is meant for, or 0 if there is none."""
    patch = _active(model)
    return 0 if patch is None else patch._reach


def _active(model: nn.Module) -> RemapPatch | None:
    return next((patch for patch in active_patches(model) if isinstance(patch, RemapPatch)), None)


def _rotating_layers(model: nn.Module) -> list[Layer]:
    rotating = [layer for layer in attention_layers(model) if layer.rope is not None]
    if not rotating:
        name = type(find_decoder(model)).__name__
        raise KitError(f"{name} has no rotary embedding, so it has no positions to remap.")
    return rotating


def _trained_length(model: nn.Module) -> int:
    return model_rope(model, _rotating_layers(model)[0].heads.layer_type).trained_length


def _reaching_past(layers: list[Layer], windows: list[int]) -> list[Layer]:
    """Those of `layers` that have far keys. `windows` has a number for each layer of the model."""
    name = type(layers[0].decoder).__name__
    reaching = [layer for layer in layers if (layer.window or math.inf) > windows[layer.index]]
    if not reaching:
        raise KitError(
            f"No layer of {name} with a rotary embedding sees further than {max(windows):,} "
            "tokens, because of the model's own sliding window. So there is nothing to remap, "
            "unless you choose a smaller window."
        )
    if any(layer.rope is not None and layer.heads.layout is None for layer in reaching):
        raise KitError(
            f"{name} changes its queries after it rotates them, so their positions cannot be "
            "remapped."
        )
    return reaching
