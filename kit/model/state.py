"""`ModelState`: what the kit remembers about a model.

It lies on the decoder, so a copy of the model has its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedTokenizerBase

from kit.attention.interface import STATE
from kit.model.changes import ABSENT, assign
from kit.model.load_report import LoadReport
from kit.model.parts import find_decoder

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class ModelState:
    load_report: LoadReport | None = None
    # Saved with the model, since it has tokens that the base lacks.
    tokenizer: PreTrainedTokenizerBase | None = None
    # On the first rank of a split model: the config values for all layers.
    whole_config: Mapping[str, object] | None = None
    # The config values that training has switched.
    inference_settings: Mapping[str, object] | None = None
    checkpoint_has_patches: bool = False  # whether its config names a remapping or an ablation

    # `skip`, and a digest of `calibration`, if `quantize` ran on this very model
    quantized_with: Mapping[str, object] = field(default_factory=dict)
    loaded_as_floats: tuple[str, ...] = ()  # the matrices that a packed checkpoint had not packed
    quantization_notes: Mapping[str, str] = field(default_factory=dict)

    peft_model: "PeftModel | None" = None  # the wrapper that the kit last put around the model
    adapter_is_loaded: bool = False  # whether the adapter inside it came from a file
    prompt_hooks: tuple[RemovableHandle, ...] = ()
    prompt_slices: tuple[Tensor, ...] = ()  # a deep prompt's, on their way from peft to the decoder
    # The base's weights that no longer match its checkpoint.
    changed_weights: frozenset[str] = frozenset()
    untied: bool = False  # whether training has separated the head from the embedding
    loaded_vocab: int | None = None  # the vocabulary's size before `resize_vocab`


def model_state(model: nn.Module) -> ModelState:
    return getattr(find_decoder(model), STATE, ModelState())


def update_state(model: nn.Module, **changes: Any) -> None:
    """A model about which there is nothing to remember keeps no state at all."""
    state = replace(model_state(model), **changes)
    assign(find_decoder(model), STATE, ABSENT if state == ModelState() else state)
