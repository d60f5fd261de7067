"""The one loader: find the wanted tensors, hand them to transformers' `from_pretrained`, and check that all arrived."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kit.checkpoint import Checkpoint, names_in, tensors_in
from kit.config.empty_model import empty_model, model_class_for, placeholder
from kit.config.foreign import Translation
from kit.config.own_keys import alter_layers
from kit.devices import release_gaps
from kit.errors import KitError
from kit.internals import (
    ATTENTION_KEY,
    BUILDING,
    editing_subclass,
    quietly,
    renamer,
    skip_loading,
    stays_in_fp32,
)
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
from kit.model.changes import ABSENT, edited_config
from kit.model.parts import layer_stack, module_name
from kit.model.quantized import is_packed
from kit.quantization.saved_format import is_packed_part, restore_packed, take_packed

# Buffers that old code saved, and that today's classes compute.
DISCARDED = re.compile(r"\.(inv_freq|(attn|attention)\.(masked_)?bias|causal_mask)$")
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class SavedWeights:
    """`model` is the whole model, empty. `prefix` holds the tensors of a tuned prefix that was saved on its own."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        translation: Translation,
        model: PreTrainedModel,
        prefix: Mapping[str, Tensor],
    ) -> None:
        self.checkpoint, self.translation, self.model, self.prefix = (
            checkpoint,
            translation,
            model,
            prefix,
        )
        self.packed = is_packed(getattr(model.config, "quantization_config", None))
        self.expected = model.state_dict()
        parameters = model.named_parameters(remove_duplicate=False)
        self._floats = {name for name, weight in parameters if weight.is_floating_point()}
        self._ignored = [
            DISCARDED,
            *map(re.compile, model._keys_to_ignore_on_load_unexpected or ()),
        ]
        # The kit saves packed layers under the names that they have in memory.
        self._rename = (lambda name: (name, False)) if self.packed else cache(renamer(model))

    def native_name(self, name: str) -> str:
        """The name that a saved tensor, or the first of those that it is split into, has in the model."""
        return self._rename(self._translated(name))[0]

    def wanted_by(self, selection: Selection | None) -> Callable[[str], bool]:
        """A test of whether a saved name is needed. None stands for the whole model."""

        def wanted(name: str) -> bool:
            native = self.native_name(name)
            if native not in self.expected and any(
                pattern.search(name) for pattern in self._ignored
            ):
                return False
            if selection is None:
                return True
            if any(pattern.search(name) for pattern in selection.ignore):
                return False
            return (
                bool(selection.layers)
                if name.startswith(PREFIX_ENCODER)
                else selection.holds(native)
            )

        return wanted

    def tensors(self, selection: Selection | None) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `selection`, mapped from their files, under names that `from_pretrained` knows."""
        wanted, config = self.wanted_by(selection), self.model.config
        has_packed_layers = self.packed or self.translation.quantization
        paths = self.checkpoint.weight_files(wanted)
        tensors: Tensors = itertools.chain.from_iterable(tensors_in(path, wanted) for path in paths)
        if is_chatglm(self.translation):
            tensors = from_chatglm(config, self.translation, tensors, self.prefix)
        for name, tensor in itertools.chain(
            tensors, prefix_tensors(config, self.prefix) if self.prefix else ()
        ):
            if selection is None or selection.holds(
                self.native_name(name)
            ):  # a tuned prefix has all layers at once
                if tensor.is_floating_point() or not has_packed_layers:
                    self.check_floats({name: tensor})
                yield self._translated(name), tensor

    def check(self, selection: Selection) -> None:
        """Fetch the files of `selection`, and refuse now what `tensors` would refuse later."""
        for _ in self.tensors(selection):
            pass

    def copies(self, tensors: Tensors, device: torch.device) -> dict[str, Tensor]:
        """`tensors` in their final dtype, so that `from_pretrained` need not hold a second copy of them."""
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

    def _translated(self, name: str) -> str:
        if is_chatglm(self.translation):
            return chatglm_name(name)
        if self.translation.layout == "gpt_neox_13b":
            name = re.sub(r"norm\.scale$", "norm.weight", name)
        if (
            name.startswith(("embed_out.", "lm_head."))
            and self._rename(name)[0] not in self.expected
        ):
            # GPT-NeoX's name for its head varies by version.
            return re.sub(
                r"^\w+", "embed_out" if "embed_out.weight" in self.expected else "lm_head", name
            )
        return name


def load_whole(
    checkpoint: Checkpoint, config: PreTrainedConfig, notes: list[str], **options: object
) -> PreTrainedModel:
    """A model whose files transformers can read as they are."""
    paths = checkpoint.weight_files()
    is_quantized = bool(getattr(config, "quantization_config", None))
    source: str | None = checkpoint.name
    if is_quantized or all(path.suffix == ".safetensors" for path in paths):
        # This also names a damaged file, which transformers would not.
        headers = [_other_than_floats(path) for path in paths if path.suffix == ".safetensors"]
        suspects = {} if is_quantized else dict(itertools.chain(*headers))
        options |= checkpoint.hub_options
    else:  # transformers would open each .bin file a second time
        weights = dict(itertools.chain.from_iterable(map(tensors_in, paths)))
        suspects = {name: x for name, x in weights.items() if x.dtype not in FLOATS.values()}
        source = None
        options["state_dict"] = weights
    if suspects:
        SavedWeights(checkpoint, Translation(), empty_model(config), {}).check_floats(suspects)
    model, outcome = _from_pretrained(checkpoint, config, source, None, **options)
    _check_outcome(checkpoint, Translation(), model, outcome, notes)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    return model


def _other_than_floats(path: Path) -> Tensors:
    """The integer and FP8 tensors of a safetensors file. A file that is cut short is an error."""
    names = names_in(path)
    with safe_open(path, "pt") as file:
        others = {name for name in names if file.get_slice(name).get_dtype() not in FLOATS}
    return tensors_in(path, others.__contains__)


def load_tensors(
    saved: SavedWeights,
    selection: Selection | None,
    weights: dict[str, Tensor],
    notes: list[str],
    **options: object,
) -> PreTrainedModel:
    """A model from `weights`, which come from `saved.copies`. Whatever `selection` leaves out has no real weights."""
    packed = take_packed(saved.model, weights)
    saved.check_floats(weights)
    # A family's own code may set up or tie any weight outside its layers, so these must exist while it loads.
    for name, tensor in saved.expected.items():
        if selection is not None and not (
            selection.holds(name) or name.startswith(f"{selection.stack}.")
        ):
            weights[name] = placeholder(tensor)

    def edit(model: PreTrainedModel) -> None:
        alter_layers(model)
        for index, layer in enumerate(layer_stack(model)):
            if selection is not None and index not in selection.layers:
                skip_loading(layer)

    config = edited_config(saved.model.config, {"quantization_config": ABSENT, ATTENTION_KEY: None})
    with quietly():
        model, outcome = _from_pretrained(
            saved.checkpoint, config, None, edit, state_dict=weights, **options
        )
    _check_outcome(saved.checkpoint, saved.translation, saved.model, outcome, notes)
    restore_packed(model, packed, saved.model)
    model.name_or_path = model.config.name_or_path = saved.checkpoint.name
    return model


def _from_pretrained(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    source: str | None,
    edit: Callable[[PreTrainedModel], None] | None,
    **options: object,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    model_class, config = model_class_for(config)
    try:
        with BUILDING:
            model, outcome = (
                editing_subclass(model_class, edit) if edit else model_class
            ).from_pretrained(
                source,
                config=config,
                trust_remote_code=False,
                use_kernels=False,  # on a GPU, transformers would run code from the Hub
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused by name
                **options,
            )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KitError(f"Could not load the model in {checkpoint.name!r}: {error}") from error
    model.__class__ = model_class
    return model, outcome


def _check_outcome(
    checkpoint: Checkpoint,
    translation: Translation,
    model: PreTrainedModel,
    outcome: dict[str, Any],
    notes: list[str],
) -> None:
    """A tensor that is missing, misshapen or has no place in its layer is an error, under its saved name."""
    unexpected = [name for name in outcome["unexpected_keys"] if not DISCARDED.search(name)]
    if missing := {saved_name(translation, name) for name in outcome["missing_keys"]}:
        hint = (
            ' For RMSNorm, pass family="gpt_neox_13b".'
            if any(n.endswith("norm.scale") for n in unexpected)
            else ""
        )
        raise KitError(
            f"{checkpoint.name!r} lacks weights that its config needs: {_some(missing)}.{hint}"
        )
    if mismatched := outcome["mismatched_keys"]:
        shapes = [
            f"{saved_name(translation, name)} is {list(has)}, not {list(need)}"
            for name, has, need in mismatched
        ]
        raise KitError(
            f"The weights in {checkpoint.name!r} do not fit its config: {_some(shapes)}."
        )
    if not unexpected:
        return
    stack = module_name(model, layer_stack(model))
    starts = {stack, stack.removeprefix(f"{model.base_model_prefix}.")}
    in_layers = tuple(
        f"{start}.{index}." for start in starts for index in range(len(layer_stack(model)))
    )
    if stray := [name for name in unexpected if name.startswith(in_layers)]:
        raise KitError(
            f"{checkpoint.name!r} has weights that a {model.config.model_type} layer with this config would ignore: "
            f"{_some(stray)}. Check the family, and the config's bias settings."
        )
    notes.append(f"tensors left out: {_some(unexpected)}")


def _some(names: Iterable[str], most: int = 4) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
