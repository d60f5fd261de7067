"""Choosing the layers to quantize, and putting quantized ones in their place.

Each matrix that stays as it is, or is treated specially, gets a note that says why.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from kit.devices import DType, dtype_name
from kit.display.progress import progress
from kit.errors import KitError, check_choice
from kit.internals import placed_like
from kit.model.parts import find_decoder, head_and_embedding
from kit.model.state import model_state
from kit.quantization.bnb import bnb_config, to_bnb
from kit.quantization.calibration import calibrate
from kit.quantization.experts import SeparateExperts, is_fused_experts
from kit.quantization.layers import PackedEmbedding, can_pack
from kit.quantization.rounding import to_int4, to_int8

SKIPPED = "skipped by pattern"
COMPUTE_DTYPES = ("float32", "bfloat16", "float16")
Notes = dict[str, str]  # by module name


def check_patterns(outer: PreTrainedModel, patterns: Iterable[object]) -> None:
    names = [name for name, _ in outer.named_modules()]
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(_matches(name, [pattern]) for name in names):
            raise KitError(
                f"skip: {pattern!r} matches no module. "
                'A pattern looks like "down_proj" or "layers.0".'
            )


@torch.no_grad()
def pack_layers(
    outer: PreTrainedModel, scheme: str, skip: list[str], group_size: int, ids: Tensor | None
) -> Notes:
    """Put in the kit's "int8" or "int4" layers. `ids` are those to calibrate on."""
    for name, module in list(outer.named_modules()):
        if _is_unadapted_experts(name, module) and not _matches(name, skip):
            _replace(outer, name, SeparateExperts(module))
    linears, notes = _choose_linears(outer, skip)
    notes |= _pack_vocabulary(outer, skip)

    def pack_one(name: str, hessian: Tensor | None = None) -> None:
        weight = linears[name].weight
        bias = _copy_of(linears[name].bias)
        if scheme == "int8":
            _replace(outer, name, to_int8(weight, bias))
        else:
            _replace(outer, name, to_int4(weight, bias, group_size, hessian))
            if ids is not None and hessian is None:
                notes[name] = "not reached by the calibration text"
            elif weight.shape[1] % group_size:
                notes[name] = "padded to whole groups"
        bar.update()

    with progress(total=len(linears), desc=scheme, unit="layer") as bar:
        if ids is not None:
            calibrate(outer, ids, linears, pack_one)
        for name, linear in linears.items():
            if outer.get_submodule(name) is linear:  # calibration has not replaced it
                pack_one(name)
    return notes


def _pack_vocabulary(outer: PreTrainedModel, skip: list[str]) -> Notes:
    """The head and the embedding, in int8. If tied, they share one tensor or both stay floats."""
    names = {module: name for name, module in outer.named_modules()}
    head, embedding = head_and_embedding(outer)
    packs_head = type(head) is nn.Linear and not _matches(names[head], skip)
    packs_embedding = can_pack(embedding) and not _matches(names[embedding], skip)
    tied = head is not None and head.weight is embedding.weight
    if tied and packs_head != packs_embedding:
        held_back = head if packs_head else embedding
        return {names[held_back]: "tied to a module that stays"}
    if packs_head:
        # Centred on the checkpoint's rows, it is the same whether new tokens come before or after.
        rows = model_state(outer).loaded_vocab
        packed_head = to_int8(head.weight, _copy_of(head.bias), centred=True, rows=rows)
        _replace(outer, names[head], packed_head)
    if packs_embedding:
        table = packed_head if tied else to_int8(embedding.weight, None)
        _replace(outer, names[embedding], PackedEmbedding(table, embedding, tied=tied))
    return {}


@torch.no_grad()
def hand_to_bnb(
    outer: PreTrainedModel,
    scheme: str,
    skip: list[str],
    compute_dtype: DType | None,
    double_quant: bool,
) -> tuple[BitsAndBytesConfig, Notes]:
    """Put in bitsandbytes' "nf4" or "llm.int8" layers."""
    if outer.config.model_type.startswith("kit_"):
        raise KitError(
            f'"{scheme}" cannot save a model with a tuned prefix or changed layers. '
            'Use "int8" or "int4".'
        )
    dtype = dtype_name(outer.dtype if compute_dtype is None else compute_dtype)
    check_choice("compute_dtype", dtype, COMPUTE_DTYPES)
    linears, notes = _choose_linears(outer, skip)
    all_linears = [name for name, module in outer.named_modules() if isinstance(module, nn.Linear)]
    kept = [name for name in all_linears if name not in linears]
    config = bnb_config(scheme, getattr(torch, dtype), double_quant, kept)
    for name in progress(linears, desc=scheme, unit="layer"):
        _replace(outer, name, to_bnb(linears[name], config))
    return config, notes


def _choose_linears(outer: PreTrainedModel, skip: list[str]) -> tuple[dict[str, nn.Linear], Notes]:
    """The text decoder's linear layers, and a note on every other module but the vocabulary's."""
    vocabulary = head_and_embedding(outer)
    in_decoder = set(find_decoder(outer).modules())
    linears = {}
    notes = {}
    for name, module in outer.named_modules():
        if _matches(name, skip):
            notes[name] = SKIPPED
        elif ".lora_" in name or _matches(name, ["modules_to_save", "original_module"]):
            notes[name] = "an adapter"
        elif module in vocabulary:
            continue
        elif module not in in_decoder:
            notes[name] = "outside the text decoder"
        elif type(module) is nn.Linear and module.out_features > 1:
            linears[name] = module
        elif _is_unadapted_experts(name, module):
            notes[name] = 'experts, which "int8" and "int4" take'
        else:
            notes[name] = "a router or other part"
    if not linears:
        raise KitError(
            f"No linear layer is left to quantize in {type(outer).__name__}. "
            "Only nn.Linear is supported."
        )
    for name, linear in linears.items():
        if not linear.weight.isfinite().all():
            raise KitError(f"{name} has weights that are not finite.")
    return linears, notes


def _is_unadapted_experts(name: str, module: nn.Module) -> bool:
    """An adapter on fused experts reads their tensors, so those must stay as they are."""
    return is_fused_experts(module) and not name.endswith(".base_layer")


def _matches(name: str, patterns: list[str]) -> bool:
    """A pattern is a glob for a run of whole parts of a name, so "layers.1" is not "layers.10"."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _copy_of(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach().clone()


def _replace(outer: PreTrainedModel, name: str, new: nn.Module) -> None:
    old = outer.get_submodule(name)
    bias = getattr(new, "bias", None)
    if bias is not None:
        bias.requires_grad_(old.bias.requires_grad)
    outer.set_submodule(name, placed_like(old, new).train(old.training))
