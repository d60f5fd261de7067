"""The passes that a patched model refuses, because a patch would miss them or get them wrong."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from kit.attention.interface import IMPLEMENTATION, NO_WEIGHTS
from kit.errors import KitError


def check_no_new_layers(
    name: str, made_for: Collection[nn.Module], modules: Mapping[int, nn.Module]
) -> None:
    """`modules` has each layer's attention now, and `made_for` those that patch `name` found."""
    for index, module in modules.items():
        if module not in made_for:
            raise KitError(
                f"Layer {index} was put in after {name}. Apply that patch again, or undo it."
            )


def check_on_kit_attention(
    names: Sequence[str], decoder: PreTrainedModel, kwargs: Mapping[str, object]
) -> None:
    """`names` are the patches that need the kit's attention, and `kwargs` the decoder's."""
    current = decoder.config._attn_implementation
    if current != IMPLEMENTATION:
        raise KitError(
            f"The attention implementation was switched to {current!r} under "
            f"{' and '.join(names)}. Undo the patch first."
        )
    if kwargs.get("output_attentions"):  # some families do not pass it on to their attention
        raise KitError(NO_WEIGHTS)


def check_cache_is_whole(
    name: str, cache: Cache, mask: Tensor | None, positions: Tensor | None
) -> None:
    """Refuse a cache that keys were evicted from, since the indices of the others are lost."""
    layers = [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, DynamicLayer)]
    lengths = {layer.get_seq_length() for layer in layers} - {0}
    if not lengths:
        return
    if len(lengths) > 1 or (positions is not None and _run_ahead(positions, mask, min(lengths))):
        raise KitError(
            "The KV cache holds fewer tokens than the text so far, as it does after keys are "
            f"evicted from it, so {name} cannot know where its keys stand. Keep the whole cache, "
            "and hide keys with a mask_mod."
        )


def _run_ahead(positions: Tensor, mask: Tensor | None, cached: int) -> bool:
    """Whether `positions` go further than `cached` tokens and the new ones can account for."""
    last_slot = cached + positions.shape[1] - 1
    padding = 0 if mask is None else (mask == 0).sum(dim=1)
    last = positions[:, -1]
    # Positions either count the padding or skip it.
    return bool(((last > last_slot - padding) & (last != last_slot)).any())


def is_checkpointed(decoder: nn.Module) -> bool:
    """Whether a backward pass will run the layers again."""
    if not decoder.training:
        return False
    return any(getattr(module, "gradient_checkpointing", False) for module in decoder.modules())
