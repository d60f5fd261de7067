"""`quantize`: check the request, record it in the config, and report how each weight is held."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypedDict

import pandas as pd
import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase

from kit.devices import DType, dtype_name
from kit.display.summaries import Summarized
from kit.errors import KitError, as_list, check_choice
from kit.model.changes import all_or_nothing, edit_config, unobserved
from kit.model.parts import find_decoder, find_outer, head_and_embedding, input_device
from kit.model.quantized import packed_settings, scheme_of
from kit.model.state import model_state, update_state
from kit.quantization.bnb import mark_as_bnb
from kit.quantization.calibration import Calibration, calibration_ids
from kit.quantization.experts import is_fused_experts
from kit.quantization.layers import GROUP_SIZES, Int4Linear, PackedEmbedding, can_pack
from kit.quantization.replace_layers import (
    SKIPPED,
    Notes,
    check_patterns,
    hand_to_bnb,
    pack_layers,
)

# By the name of a layer's class, since bitsandbytes may not be installed.
HELD_AS = {
    "Int8Linear": "int8",
    "Int4Linear": "int4",
    "Linear4bit": "nf4",
    "Linear8bitLt": "llm.int8",
}
SCHEMES = ("int8", "int4", "nf4", "llm.int8")
DEFAULT_GROUP_SIZE = 32
# Each option, and the one scheme that takes it.
OPTIONS = {
    "group_size": "int4",
    "calibration": "int4",
    "compute_dtype": "nf4",
    "double_quant": "nf4",
}


class Options(TypedDict, total=False):
    """The keywords of `quantize` that shape its result."""

    skip: str | Iterable[str]
    group_size: int | None
    calibration: Calibration | None
    compute_dtype: DType | None
    double_quant: bool | None


@dataclass(frozen=True, repr=False)
class Quantization(Summarized):
    """`table` has a row for each matrix: what it is `held_as`, and a `note` on anything special."""

    scheme: str
    bytes: int
    table: pd.DataFrame

    @property
    def groups(self) -> dict[str, str]:
        """The matrices that are treated alike, in words."""
        alike = self.table.groupby(["held_as", "note"], sort=False).groups
        rows = {}
        for (held, note), names in alike.items():
            label = f"{held}, {note}" if note else held
            several = f"{len(names)} matrices, such as {names[0]}"
            rows[label] = names[0] if len(names) == 1 else several
        return rows

    def _summary(self) -> tuple[str, dict[str, str]]:
        return f"Quantized to {self.scheme}: {self.bytes / 1e6:,.1f} MB", self.groups


@all_or_nothing
@torch.inference_mode(False)
def quantize(
    model: nn.Module,
    scheme: str,
    *,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    calibration: Calibration | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    compute_dtype: DType | None = None,
    double_quant: bool | None = None,
) -> Quantization:
    """Quantize the weights of `model` in place, with no undo.

    A failure or an interrupt leaves the model as it was. A second call changes nothing, and is
    refused if it names another scheme or other options.

    Args:
        model: A model with no offloaded weights.
        scheme: "int8" or "int4", which are the kit's and hold the embedding and the head in int8.
            Or "nf4" or "llm.int8", which are bitsandbytes'.
        skip: Patterns for the names of modules to leave alone, such as "layers.0" or "*_proj".
        group_size: For "int4", how many weights share a grid: 32 (the default), 64, 128 or 256.
        calibration: For "int4", a text, a list of texts or token ids. It turns on GPTQ (Frantar et
            al., 2022). A few thousand tokens do well, and the limit is 262,144.
        tokenizer: For calibration text. By default it is loaded from where the model was.
        compute_dtype: For "nf4", the dtype of the products. By default it is the model's.
        double_quant: For "nf4", whether its scales are quantized too. By default they are.

    Returns:
        A report with the `bytes` that the model now holds, and a `table` of its matrices.

    Example:
        >>> report = kit.quantize(model, "int4", group_size=64, skip="layers.0")
        >>> report.table["held_as"].value_counts()
    """
    outer = find_outer(model)
    check_choice("scheme", scheme, SCHEMES)
    patterns = as_list(skip)
    options = {
        "group_size": group_size,
        "calibration": calibration,
        "compute_dtype": None if compute_dtype is None else dtype_name(compute_dtype),
        "double_quant": double_quant,
    }
    _check_options_belong(scheme, options)
    ids = None if calibration is None else calibration_ids(model, calibration, tokenizer)
    request = _what_layers_do_not_show(patterns, ids)
    if scheme_of(model) is not None:
        _check_held_as_asked(model, scheme, options | request)
        return describe(model)

    if group_size is None:
        group_size = DEFAULT_GROUP_SIZE
    if group_size not in GROUP_SIZES:
        raise KitError(f"group_size must be one of {GROUP_SIZES}; got {group_size!r}.")
    if any(parameter.is_meta for parameter in outer.parameters()):
        raise KitError("Some of this model's weights are offloaded. Quantize it before offloading.")
    check_patterns(outer, patterns)

    if scheme in ("int8", "int4"):
        notes = pack_layers(outer, scheme, patterns, group_size, ids)
        settings = packed_settings(scheme)
        if ids is not None:
            settings["calibrated"] = True
    else:
        twice = double_quant is not False
        settings, notes = hand_to_bnb(outer, scheme, patterns, compute_dtype, twice)
    record(model, settings, notes)
    update_state(model, quantized_with=request)
    _check_it_runs(outer, scheme)
    return describe(model)


def _check_options_belong(scheme: str, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if value is not None and scheme != OPTIONS[name]:
            raise KitError(f'{name} is an option of "{OPTIONS[name]}", and not of "{scheme}".')


def _what_layers_do_not_show(skip: list[str], ids: Tensor | None) -> dict[str, list[str] | str]:
    """The part of a request that must be remembered, to tell whether a later one is the same."""
    request: dict[str, list[str] | str] = {}
    if skip:
        request["skip"] = sorted(set(map(str, skip)))
    if ids is not None:
        request["calibration"] = hashlib.sha256(ids.cpu().numpy().tobytes()).hexdigest()
    return request


def _check_held_as_asked(model: nn.Module, scheme: str, asked: Mapping[str, object]) -> None:
    current = scheme_of(model)
    if current != scheme:
        raise KitError(f"This model is already quantized to {current}. Load it again for {scheme}.")
    held = held_options(model)
    for name, value in asked.items():
        if value is not None and value != held.get(name):
            raise KitError(
                f"This model is already quantized to {current}, and not with this {name}. "
                "Load its floats again, and quantize those."
            )


def _check_it_runs(outer: PreTrainedModel, scheme: str) -> None:
    """A model's own code may read a layer's weight in place of calling the layer."""
    has_head = outer.get_output_embeddings() is not None
    runnable = outer if has_head else find_decoder(outer)
    ids = torch.zeros(1, 2, dtype=torch.long, device=input_device(outer))
    try:
        with unobserved(outer):
            runnable(input_ids=ids, use_cache=False)
    except torch.OutOfMemoryError:
        raise
    except (KitError, RuntimeError, AttributeError, ValueError, IndexError) as error:
        raise KitError(
            f"{type(outer).__name__} does not run with {scheme} layers ({error}), so it is "
            "unchanged. Use skip= to leave out the modules whose weights it reads directly."
        ) from error


def record(
    model: nn.Module, settings: dict[str, object] | BitsAndBytesConfig, notes: Notes
) -> None:
    """Make a quantized model say so, and save as it is held."""
    outer = find_outer(model)
    edit_config(model, {"quantization_config": settings}, outer=True)
    update_state(model, quantization_notes=notes)
    if isinstance(settings, dict):
        outer._weight_conversions = []  # or saving would apply the renames of the float checkpoint
    else:
        mark_as_bnb(outer, settings)


def record_loaded(model: PreTrainedModel, settings: dict[str, object]) -> None:
    """`record`, for a model whose packed layers came from a checkpoint."""
    record(model, settings, {})
    in_text = {*find_decoder(model).modules(), *head_and_embedding(model)}
    floats = []
    for name, module in model.named_modules():
        could_be_packed = type(module) is nn.Linear or can_pack(module) or is_fused_experts(module)
        if could_be_packed and module in in_text:
            floats.append(name)
    update_state(model, loaded_as_floats=tuple(floats))


def held_options(model: nn.Module) -> dict[str, object]:
    """The options of `quantize` that a quantized model is known to have."""
    options: dict[str, object] = dict(model_state(model).quantized_with)
    for module in model.modules():
        if isinstance(module, Int4Linear):
            return options | {"group_size": module.group_size}
    settings = find_outer(model).config.quantization_config
    if getattr(settings, "load_in_4bit", False):
        options["compute_dtype"] = dtype_name(settings.bnb_4bit_compute_dtype)
        options["double_quant"] = settings.bnb_4bit_use_double_quant
    return options


def skipped_modules(model: nn.Module) -> list[str]:
    """What stayed floats because of `skip`, or because an adapter held its own copy of it."""
    state = model_state(model)
    skipped = [name for name, note in state.quantization_notes.items() if note == SKIPPED]
    copied = [name for name in state.quantization_notes if name.endswith(".original_module")]
    return [*skipped, *copied, *state.loaded_as_floats]


def describe(model: nn.Module) -> Quantization:
    notes = model_state(model).quantization_notes
    rows = {}
    for name, module in find_outer(model).named_modules():
        matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        if isinstance(module, PackedEmbedding) and module.tied:
            rows[name] = ("int8", "shared with the head")
        elif matrices:
            held = HELD_AS.get(type(module).__name__, dtype_name(matrices[0].dtype))
            owner = name.removesuffix(".table")
            rows[owner] = (held, notes.get(owner, ""))
    table = pd.DataFrame.from_dict(rows, "index", columns=["held_as", "note"]).rename_axis("module")
    return Quantization(scheme_of(model) or "nothing", bytes_held(model), table)


def bytes_held(model: nn.Module) -> int:
    """The size of every tensor that the model keeps alive, with each storage counted once."""
    sizes = {}
    for module in model.modules():
        # bitsandbytes keeps tensors outside its buffers, as in weight.quant_state.state2.absmax.
        for tensor in _tensors_of(module, depth=4):
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def _tensors_of(owner: object, depth: int) -> Iterator[Tensor]:
    """The tensors among the attributes or items of `owner`, and among theirs to that `depth`."""
    members = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    for value in members.values():
        if isinstance(value, Tensor):
            yield value
        if depth > 0 and not isinstance(value, nn.Module):
            yield from _tensors_of(value, depth - 1)
