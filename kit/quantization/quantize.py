"""`quantize`: choose the layers, replace them, record it in the config, and report how each weight is held."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kit.devices import DType, dtype_name
from kit.display.progress import progress
from kit.display.summaries import Summarized
from kit.errors import KitError, as_list, check_choice
from kit.internals import placed_like
from kit.model.changes import all_or_nothing, edit_config, unobserved
from kit.model.parts import find_decoder, find_outer, head_and_embedding, input_device
from kit.model.quantized import packed_settings, scheme_of
from kit.model.state import model_state, update_state
from kit.quantization.bnb import bnb_config, mark_as_bnb, to_bnb
from kit.quantization.experts import SeparateExperts, is_fused_experts
from kit.quantization.layers import GROUP_SIZES, Int4Linear, PackedEmbedding, can_pack
from kit.quantization.rounding import calibrate, calibration_ids, to_int4, to_int8

HELD_AS = {
    "Int8Linear": "int8",
    "Int4Linear": "int4",
    "Linear4bit": "nf4",
    "Linear8bitLt": "llm.int8",
}
SCHEMES = ("int8", "int4", "nf4", "llm.int8")
SKIPPED = "skipped by pattern"
DEFAULT_GROUP_SIZE = 32
# Each option, and the one scheme that takes it.
OPTIONS = {
    "group_size": "int4",
    "calibration": "int4",
    "compute_dtype": "nf4",
    "double_quant": "nf4",
}


@dataclass(frozen=True, repr=False)
class Quantization(Summarized):
    """`table` has a row for each weight matrix: what it is `held_as`, and a `note` on any special treatment."""

    scheme: str
    bytes: int
    table: pd.DataFrame

    @property
    def groups(self) -> dict[str, str]:
        """The matrices that are treated alike, in words."""
        rows = {}
        for (held, note), names in self.table.groupby(
            ["held_as", "note"], sort=False
        ).groups.items():
            which = names[0] if len(names) == 1 else f"{len(names)} matrices, such as {names[0]}"
            rows[f"{held}, {note}".removesuffix(", ")] = which
        return rows

    def _summary(self) -> tuple[str, dict[str, Any]]:
        return f"Quantized to {self.scheme}: {self.bytes / 1e6:,.1f} MB", self.groups


def describe(model: nn.Module) -> Quantization:
    outer, rows = find_outer(model), {}
    notes = model_state(model).quantization_notes
    for name, module in outer.named_modules():
        matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        if isinstance(module, PackedEmbedding) and module.tied:
            rows[name] = ("int8", "shared with the head")
        elif matrices:
            held = HELD_AS.get(type(module).__name__, dtype_name(matrices[0].dtype))
            name = name.removesuffix(".table")
            rows[name] = (held, notes.get(name, ""))
    table = pd.DataFrame.from_dict(rows, "index", columns=["held_as", "note"]).rename_axis("module")
    return Quantization(scheme_of(model) or "nothing", bytes_held(model), table)


def bytes_held(model: nn.Module) -> int:
    """Of every tensor that the model keeps alive, each storage once. bitsandbytes keeps some outside its buffers."""

    def tensors_of(owner: object, depth: int) -> Iterator[Tensor]:
        for value in (
            owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        ).values():
            if isinstance(value, Tensor):
                yield value
            if depth and not isinstance(value, nn.Module):
                yield from tensors_of(value, depth - 1)

    storages = (
        tensor.untyped_storage() for module in model.modules() for tensor in tensors_of(module, 4)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@all_or_nothing
@torch.inference_mode(False)
def quantize(
    model: nn.Module,
    scheme: str,
    *,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    calibration: object = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    compute_dtype: Any = None,
    double_quant: bool | None = None,
) -> Quantization:
    """Quantize the weights of `model` in place, with no undo. A failure or an interrupt leaves it as it was.

    "int8" and "int4" are the kit's, and hold the embedding and the head in int8. "int4" takes a `group_size`, and
    `calibration`, text or token ids, for GPTQ. "nf4" and "llm.int8" are bitsandbytes'; "nf4" takes a
    `compute_dtype`, and `double_quant`, which is on by default. `skip` has patterns of module names to leave alone.
    A second call changes nothing, and is refused if it names another scheme or other options.
    """
    outer, scheme = find_outer(model), check_choice("scheme", scheme, SCHEMES)
    given = (group_size, calibration, compute_dtype, double_quant)
    for (name, owner), value in zip(OPTIONS.items(), given, strict=True):
        if value is not None and scheme != owner:
            raise KitError(f'{name} is an option of "{owner}", and not of "{scheme}".')
    skip = as_list(skip)
    ids = None if calibration is None else calibration_ids(model, calibration, tokenizer)
    request = {"skip": sorted(set(map(str, skip))) or None, "calibration": _digest(ids)}
    if (current := scheme_of(model)) == scheme:
        asked = {
            "group_size": group_size,
            "double_quant": double_quant,
            "compute_dtype": compute_dtype and dtype_name(compute_dtype),
        }
        _check_held_as_asked(model, request | asked)
        return describe(model)
    if current is not None:
        raise KitError(f"This model is already quantized to {current}. Load it again for {scheme}.")
    if (group_size := DEFAULT_GROUP_SIZE if group_size is None else group_size) not in GROUP_SIZES:
        raise KitError(f"group_size must be one of {GROUP_SIZES}; got {group_size!r}.")
    if any(parameter.is_meta for parameter in outer.parameters()):
        raise KitError("Some of this model's weights are offloaded. Quantize it before offloading.")

    notes: dict[str, str] = {}
    with torch.no_grad():
        if scheme in ("int8", "int4"):
            settings = _pack(outer, scheme, skip, group_size, ids, notes)
        else:
            settings = _hand_to_bnb(
                outer, scheme, skip, compute_dtype, double_quant is not False, notes
            )
    record(model, settings, notes)
    update_state(model, quantized_with=request)
    _check_it_runs(outer, scheme)
    return describe(model)


def held_options(model: nn.Module) -> dict[str, object]:
    """The options of `quantize` that a quantized model is known to have."""
    options = dict(model_state(model).quantized_with)
    for module in model.modules():
        if isinstance(module, Int4Linear):
            return options | {"group_size": module.group_size}
    settings = find_outer(model).config.quantization_config
    if getattr(settings, "load_in_4bit", False):
        options["compute_dtype"] = dtype_name(settings.bnb_4bit_compute_dtype)
        options["double_quant"] = settings.bnb_4bit_use_double_quant
    return options


def _check_held_as_asked(model: nn.Module, asked: Mapping[str, object]) -> None:
    held = held_options(model)
    for name, value in asked.items():
        if value is not None and value != held.get(name):
            raise KitError(
                f"This model is already quantized to {scheme_of(model)}, and not with this {name}. "
                "Load its floats again, and quantize those."
            )


def _digest(ids: Tensor | None) -> str | None:
    return None if ids is None else hashlib.sha256(ids.cpu().numpy().tobytes()).hexdigest()


def record(model: nn.Module, settings: object, notes: dict[str, str]) -> None:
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


def skipped_modules(model: nn.Module) -> list[str]:
    """What stayed floats because of `skip`, or because an adapter held its own copy of it."""
    state = model_state(model)
    skipped = [name for name, note in state.quantization_notes.items() if note == SKIPPED]
    copied = [name for name in state.quantization_notes if name.endswith(".original_module")]
    return [*skipped, *copied, *state.loaded_as_floats]


def _pack(
    outer: PreTrainedModel,
    scheme: str,
    skip: Any,
    group_size: int,
    ids: Tensor | None,
    notes: dict[str, str],
) -> dict[str, object]:
    patterns = _check_patterns(outer, skip)
    for name, module in list(outer.named_modules()):
        if (
            is_fused_experts(module)
            and not _matches(name, patterns)
            and not name.endswith(".base_layer")
        ):
            _replace(outer, name, SeparateExperts(module))
    linears = _choose_linears(outer, patterns, notes)
    _pack_vocabulary(outer, patterns, notes)

    with progress(total=len(linears), desc=scheme, unit="layer") as bar:

        def pack_one(name: str, hessian: Tensor | None = None) -> None:
            weight, bias = linears[name].weight, _detached(linears[name].bias)
            if scheme == "int4" and weight.shape[1] % group_size:
                notes[name] = "padded to whole groups"
            if ids is not None and hessian is None:
                notes[name] = "not reached by the calibration text"
            _replace(
                outer,
                name,
                to_int8(weight, bias)
                if scheme == "int8"
                else to_int4(weight, bias, group_size, hessian),
            )
            bar.update()

        if ids is not None:
            calibrate(outer, ids, linears, pack_one)
        for name in [
            name for name, linear in linears.items() if outer.get_submodule(name) is linear
        ]:
            pack_one(name)
    return packed_settings(scheme) | ({} if ids is None else {"calibrated": True})


def _pack_vocabulary(outer: PreTrainedModel, patterns: list[str], notes: dict[str, str]) -> None:
    """The head and the embedding, in int8. If they are tied, they share one tensor or both stay as they are."""
    names = {module: name for name, module in outer.named_modules()}
    head, embedding = head_and_embedding(outer)
    tied = head is not None and head.weight is embedding.weight
    free = {embedding: can_pack(embedding)} | (
        {} if head is None else {head: type(head) is nn.Linear}
    )
    free = {one: packs and not _matches(names[one], patterns) for one, packs in free.items()}
    if tied and not all(free.values()):
        notes |= {names[one]: "tied to a module that stays" for one in free if free[one]}
        return
    if free.get(head):
        # Centred on the checkpoint's rows, it is the same whether new tokens come before quantizing or after.
        table = to_int8(
            head.weight, _detached(head.bias), centred=True, rows=model_state(outer).loaded_vocab
        )
        _replace(outer, names[head], table)
    if free[embedding]:
        table = table if tied else to_int8(embedding.weight, None)
        _replace(outer, names[embedding], PackedEmbedding(table, embedding, tied=tied))


def _hand_to_bnb(
    outer: PreTrainedModel,
    scheme: str,
    skip: Any,
    compute_dtype: DType,
    double_quant: bool,
    notes: dict[str, str],
) -> Any:
    if outer.config.model_type.startswith("kit_"):
        raise KitError(
            f'"{scheme}" cannot save a model with a tuned prefix or changed layers. Use "int8" or "int4".'
        )
    dtype = check_choice(
        "compute_dtype",
        dtype_name(compute_dtype or outer.dtype),
        ("float32", "bfloat16", "float16"),
    )
    linears = _choose_linears(outer, _check_patterns(outer, skip), notes)
    kept = [
        name
        for name, module in outer.named_modules()
        if isinstance(module, nn.Linear) and name not in linears
    ]
    config = bnb_config(scheme, getattr(torch, dtype), double_quant, kept)
    for name in progress(linears, desc=scheme, unit="layer"):
        _replace(outer, name, to_bnb(linears[name], config))
    return config


def _choose_linears(
    outer: PreTrainedModel, patterns: list[str], notes: dict[str, str]
) -> dict[str, nn.Linear]:
    """The text decoder's linear layers. Every other matrix but the head and the embedding gets a note on why not."""
    linears, vocabulary, decoder = {}, head_and_embedding(outer), set(find_decoder(outer).modules())
    for name, module in outer.named_modules():
        if _matches(name, patterns):
            notes[name] = SKIPPED
        elif ".lora_" in name or _matches(name, ["modules_to_save", "original_module"]):
            notes[name] = "an adapter"
        elif module in vocabulary:
            continue
        elif module not in decoder:
            notes[name] = "outside the text decoder"
        elif type(module) is nn.Linear and module.out_features > 1:
            linears[name] = module
        elif is_fused_experts(module) and not name.endswith(".base_layer"):
            notes[name] = 'experts, which "int8" and "int4" take'
        else:
            notes[name] = "a router or other part"
    if not linears:
        raise KitError(
            f"No linear layer is left to quantize in {type(outer).__name__}. Only nn.Linear is supported."
        )
    if broken := next(
        (name for name, linear in linears.items() if not linear.weight.isfinite().all()), None
    ):
        raise KitError(f"{broken} has weights that are not finite.")
    return linears


def _check_patterns(outer: PreTrainedModel, skip: str | Iterable[str]) -> list[str]:
    patterns = as_list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(
            _matches(name, [pattern]) for name, _ in outer.named_modules()
        ):
            raise KitError(
                f'skip: {pattern!r} matches no module. A pattern looks like "down_proj" or "layers.0".'
            )
    return patterns


def _matches(name: str, patterns: list[str]) -> bool:
    """A pattern is a glob for any run of whole parts of a name, so "layers.1" is not "layers.10"."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _detached(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach().clone()


def _replace(outer: nn.Module, name: str, new: Any) -> None:
    old: Any = outer.get_submodule(name)
    if getattr(new, "bias", None) is not None:
        new.bias.requires_grad_(old.bias.requires_grad)
    outer.set_submodule(name, placed_like(old, new).train(old.training))


def _check_it_runs(outer: PreTrainedModel, scheme: str) -> None:
    """A model's own code may read a layer's weight in place of calling the layer."""
    runs = outer if outer.get_output_embeddings() is not None else find_decoder(outer)
    try:
        with unobserved(outer):
            runs(
                input_ids=torch.zeros(1, 2, dtype=torch.long, device=input_device(outer)),
                use_cache=False,
            )
    except (KitError, RuntimeError, AttributeError, ValueError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise KitError(
            f"{type(outer).__name__} does not run with {scheme} layers ({error}), so it is unchanged. "
            "Use skip= to leave out the modules whose weights it reads directly."
        ) from error
