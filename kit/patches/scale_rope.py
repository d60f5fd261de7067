"""`scale_rope`: a new rotary module, and a config that saves it."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kit.config.fields import Fields
from kit.config.rope import RopeSpec
from kit.config.rope_keys import read_rope
from kit.config.rope_scalings import scaled_rope
from kit.errors import KitError, KitWarning
from kit.model.parts import find_decoder, head_size
from kit.model.rotary import find_pairing, live_rope, rotary_class
from kit.patches.patch import Patch, active_patches, edited_config, suspended

SCALE_ROPE = "scale_rope"
TRAINED_LENGTH = "original_max_position_embeddings"


class RopePatch(Patch):
    """`rope` is the rotary embedding that the patch gives the model."""

    rope: RopeSpec


def scale_rope(
    model: Any, kind: str, *, factor: float | None = None, length: int | None = None, **params: Any
) -> RopePatch:
    """Scale the rotary embedding of `model` from its unscaled frequencies, to `factor` times its trained length.

    `kind` is "linear", "ntk", "dynamic", "yarn", "llama3" or "longrope"; "default", with `rope_theta=`; or
    "stretch", with `stretch=`, a number for each pair or a dict for some. `length` may stand in for `factor`.
    `params` are named as in transformers. The config follows, so `save_pretrained` saves the scaling.
    """
    patch = rope_patch(model, kind, factor=factor, length=length, **params)
    if (own := checkpoint_rope(model)).kind != "default":
        warnings.warn(f"This replaces the checkpoint's own {own.label} scaling.", KitWarning, stacklevel=2)
    return patch._apply()


def rope_patch(model: Any, kind: str, *, length: int | None = None, **params: Any) -> RopePatch:
    """The patch of `scale_rope`, checked but not applied until a `with` block enters it."""
    with suspended(model, SCALE_ROPE):
        own, config = live_rope(model), find_decoder(model).config
    rope = scaled_rope(own, kind, length=length, **params)
    length = round(rope.trained_length * rope.factor) if length is None else int(length)
    changes = _config_changes(config, rope, length)
    details = {"scaling": f"{kind} x{rope.factor:g}", "theta": f"{rope.theta:,.10g}"}
    details["length"] = f"{rope.trained_length:,} to {length:,}"
    return _as_patch(model, rope, changes, details)


def active_changes(model: Any) -> dict[str, Any] | None:
    """The config values that the active scaling has set, which `saved_rope_patch` takes."""
    return next((dict(patch._config) for patch in active_patches(model) if patch.name == SCALE_ROPE), None)


def saved_rope_patch(model: Any, changes: Mapping[str, Any]) -> RopePatch:
    """The patch again, not yet applied, from the config values that it had set."""
    if unknown := changes.keys() - {"rope_parameters", "max_position_embeddings", TRAINED_LENGTH}:
        raise KitError(f"{unknown.pop()!r} is no part of a RoPE scaling.")
    config = edited_config(find_decoder(model).config, changes)
    rope = read_rope(Fields(config.to_dict(), "the saved scaling"), head_size(config), pairing=find_pairing(model))
    return _as_patch(model, rope, changes, {"scaling": rope.label})


def _as_patch(model: Any, rope: RopeSpec, changes: Mapping[str, Any], details: Mapping[str, str]) -> RopePatch:
    decoder = find_decoder(model)
    rotary = _ScaledRotary(rotary_class(model), edited_config(decoder.config, changes))
    patch = RopePatch(SCALE_ROPE, model, attributes=[(decoder, "rotary_emb", rotary)], config=changes, details=details)
    patch.rope = rope
    return patch


def checkpoint_rope(model: Any) -> RopeSpec:
    """The rotary embedding of `model` without `scale_rope`."""
    with suspended(model, SCALE_ROPE):
        return live_rope(model)


class _ScaledRotary(nn.Module):
    """The family's own rotary module, shielded from two of its faults.

    As a submodule, its frequencies would be rounded by `model.to(torch.bfloat16)`, which ruins far positions.
    And under dynamic scaling it remembers the longest text so far, so that one result depends on the last.
    """

    def __init__(self, native_class: type, config: Any) -> None:
        super().__init__()
        self.native_class, self._config = native_class, config
        self._hidden = [native_class(config)]

    @property
    def inv_freq(self) -> Tensor:
        return self._hidden[0].inv_freq

    @property
    def attention_scaling(self) -> float:
        return self._hidden[0].attention_scaling

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        native = self._hidden[0]
        if native.rope_type == "dynamic":
            native = self.native_class(self._config)
        if native.inv_freq.device != x.device:
            with torch.inference_mode(False):  # the moved buffers outlive this call
                native.to(x.device)
        return native(x, position_ids)


def _config_changes(config: Any, rope: RopeSpec, length: int) -> dict[str, Any]:
    """The config values for `rope`, or for an equivalent where this family's config cannot hold its kind."""
    candidates = [rope] if rope.kind == "dynamic" else [rope, rope.as_longrope()]
    for candidate in candidates:
        parameters = candidate.to_transformers(head_size(config))
        if "partial_rotary_factor" in config.rope_parameters:
            parameters["partial_rotary_factor"] = config.rope_parameters["partial_rotary_factor"]
        # transformers starts dynamic scaling at max_position_embeddings.
        claimed = rope.trained_length if rope.kind == "dynamic" else length
        changes = {"rope_parameters": parameters, "max_position_embeddings": claimed}
        if hasattr(config, TRAINED_LENGTH) or (TRAINED_LENGTH not in parameters and claimed != rope.trained_length):
            changes[TRAINED_LENGTH] = rope.trained_length
        if _reads_back(edited_config(config, changes), candidate.kind):
            return changes
    raise KitError(
        f"{type(config).__name__} cannot hold {rope.kind} scaling, so it could not be saved. Try ntk or yarn."
    )


def _reads_back(config: Any, kind: str) -> bool:
    # A length is a whole number, so with a factor such as 1.3 transformers would warn that the two disagree.
    (logger := logging.getLogger("transformers.modeling_rope_utils")).addFilter(silence := lambda _: False)
    try:
        return type(config).from_dict(config.to_dict()).rope_parameters["rope_type"] == kind
    except Exception:  # transformers' validators raise several classes
        return False
    finally:
        logger.removeFilter(silence)
