"""A checkpoint's tensors: which of them a model needs, and under which names and dtypes."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kit.checkpoint import Checkpoint, tensors_in
from kit.config.foreign import Translation
from kit.devices import release_gaps
from kit.errors import KitError
from kit.internals import renamer, stays_in_fp32
from kit.loading.convert import (
    PREFIX_ENCODER,
    Tensors,
    chatglm_name,
    from_chatglm,
    is_chatglm,
    prefix_tensors,
    saved_name,
)
from kit.loading.selection import Selection
from kit.model.quantized import is_packed
from kit.quantization.saved_format import is_packed_part

# Buffers that old code saved, and that today's classes compute.
DISCARDED = re.compile(r"\.(inv_freq|(attn|attention)\.(masked_)?bias|causal_mask)$")
# By their names in a safetensors file.
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class SavedWeights:
    """The tensors that a checkpoint has for `model`, which is the whole model, empty.

    `prefix` holds the tensors of a tuned prefix that was saved on its own. Wherever a method takes
    a selection, None stands for the whole model.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        translation: Translation,
        model: PreTrainedModel,
        prefix: Mapping[str, Tensor],
    ) -> None:
        self.checkpoint = checkpoint
        self.translation = translation
        self.model = model
        self.expected = model.state_dict()
        self._prefix = prefix
        self._is_packed = is_packed(getattr(model.config, "quantization_config", None))

        parameters = model.named_parameters(remove_duplicate=False)
        self._floats = {name for name, weight in parameters if weight.is_floating_point()}
        ignored_by_class = model._keys_to_ignore_on_load_unexpected or ()
        self._ignored = [DISCARDED, *map(re.compile, ignored_by_class)]
        # The kit saves packed layers under the names that they have in memory.
        self._rename = _unchanged if self._is_packed else cache(renamer(model))

    def native_name(self, name: str) -> str:
        """The model's name for a saved tensor, or for the first of those that it is split into."""
        native, _ = self._rename(self._translated(name))
        return native

    def wanted_by(self, selection: Selection | None) -> Callable[[str], bool]:
        """A test of whether a saved name is needed."""

        def is_wanted(name: str) -> bool:
            native = self.native_name(name)
            is_ignored = any(pattern.search(name) for pattern in self._ignored)
            if is_ignored and native not in self.expected:
                return False
            if selection is None:
                return True
            if any(pattern.search(name) for pattern in selection.ignore):
                return False
            if name.startswith(PREFIX_ENCODER):
                return bool(selection.layers)
            return selection.holds(native)

        return is_wanted

    def tensors(self, selection: Selection | None) -> Iterator[tuple[str, Tensor]]:
        """Those of `selection`, mapped from their files, under names that transformers knows."""
        has_packed_layers = self._is_packed or bool(self.translation.quantization)
        for name, tensor in self._converted(selection):
            # A tuned prefix comes with all layers at once.
            if selection is not None and not selection.holds(self.native_name(name)):
                continue
            if tensor.is_floating_point() or not has_packed_layers:
                self.check_floats({name: tensor})
            yield self._translated(name), tensor

    def copies(self, tensors: Tensors, device: torch.device) -> dict[str, Tensor]:
        """`tensors` in their final dtype, so that `from_pretrained` need not copy them again."""
        weights = {}
        for name, tensor in tensors:
            native, is_converted = self._rename(name)
            keeps_dtype = is_packed_part(name, tensor) or stays_in_fp32(self.model, native)
            dtype = None if keeps_dtype else self.expected.get(native, self.model).dtype
            if not is_converted:  # fusing copies it anyway
                tensor = tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            weights[name] = tensor
            release_gaps(tensor.nbytes)
        return weights

    def check_floats(self, weights: Mapping[str, Tensor]) -> None:
        """`from_pretrained` would cast quantized weights to floats, without their scales.

        A buffer may have any type.
        """
        for name, tensor in weights.items():
            if tensor.dtype not in FLOATS.values() and self.native_name(name) in self._floats:
                raise KitError(
                    f"{self.checkpoint.name!r}: {saved_name(self.translation, name)} is "
                    f"{tensor.dtype}, and not a float of 16 bits or more. It is quantized, but no "
                    "quantization_config says how. Restore that key in config.json, or load the "
                    "unquantized checkpoint."
                )

    def _converted(self, selection: Selection | None) -> Iterator[tuple[str, Tensor]]:
        """The wanted tensors in the native layout, and then those of a separate prefix."""
        is_wanted = self.wanted_by(selection)
        paths = self.checkpoint.weight_files(is_wanted)
        tensors = itertools.chain.from_iterable(tensors_in(path, is_wanted) for path in paths)
        if is_chatglm(self.translation):
            yield from from_chatglm(self.model.config, self.translation, tensors, self._prefix)
        else:
            yield from tensors
        if self._prefix:
            yield from prefix_tensors(self.model.config, self._prefix)

    def _translated(self, name: str) -> str:
        """A saved name after the kit's own renames. Those of transformers are still to come."""
        if is_chatglm(self.translation):
            return chatglm_name(name)
        if self.translation.layout == "gpt_neox_13b":
            name = re.sub(r"norm\.scale$", "norm.weight", name)
        is_head = name.startswith(("embed_out.", "lm_head."))
        if is_head and self._rename(name)[0] not in self.expected:
            # GPT-NeoX's name for its head varies with the version of transformers.
            head = "embed_out" if "embed_out.weight" in self.expected else "lm_head"
            return re.sub(r"^\w+", head, name)
        return name


def _unchanged(name: str) -> tuple[str, bool]:
    return name, False
