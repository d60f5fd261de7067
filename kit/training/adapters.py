"""`add_lora` and `add_prompt`, through peft.

They are LoRA (Hu et al., 2021), QLoRA (Dettmers et al., 2023) and prompt tuning (Lester et al., 2021).
"""

from collections.abc import Iterable
from typing import Any

import peft
import torch
from peft import PeftModel
from torch import nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kit.errors import KitError, as_list, check_integer, check_number
from kit.model.changes import all_or_nothing, evaluating, pre_hooks
from kit.model.parts import find_decoder, input_device, layer_stack, moe_modules, norms_of
from kit.quantization.layers import PackedEmbedding, PackedLinear
from kit.training.base_weights import vocabulary_names
from kit.training.wrapping import SLICES, with_adapter, without_adapter


@all_or_nothing
@torch.inference_mode(False)
def add_lora(
    model: nn.Module,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Iterable[str] | None = None,
    train_embeddings: bool = False,
    train_norms: bool = False,
) -> PeftModel:
    """Add a LoRA adapter to `model` in place, and return the peft model around it. On a quantized model, this is QLoRA.

    `alpha` is twice the rank by default. `targets` are the ends of module names. By default they are all linear
    modules of the layers or, in an MoE, those of the attention. A vision tower is never a target.
    `train_embeddings` trains the embedding and the head in full, and `train_norms` the norms.
    """
    rank, dropout = (
        check_integer("rank", rank, high=4096),
        check_number("dropout", dropout, low=0, high=1),
    )
    alpha = 2 * rank if alpha is None else check_number("alpha", alpha, above=0)
    outer = without_adapter(model)
    in_text = {*find_decoder(outer).modules(), outer.get_output_embeddings()}
    modules = {name: module for name, module in outer.named_modules() if module in in_text}
    chosen = (
        _default_targets(outer)
        if targets is None
        else _named_targets(outer, modules, as_list(targets))
    )

    vocabulary = vocabulary_names(outer) if train_embeddings else []
    if any(isinstance(modules[name], PackedLinear | PackedEmbedding) for name in vocabulary):
        raise KitError(
            f"train_embeddings needs unquantized embeddings. Quantize with skip={_last_parts(vocabulary)}."
        )
    if both := sorted(set(vocabulary).intersection(chosen)):
        raise KitError(
            f"train_embeddings trains {both[0]} in full, so it cannot be among the targets too."
        )
    norms = set(norms_of(outer) if train_norms else ())
    whole = vocabulary + [name for name, module in modules.items() if module in norms]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=_shortened(outer, chosen),
        modules_to_save=_shortened(outer, whole) or None,
        fan_in_fan_out=all(isinstance(modules[name], Conv1D) for name in chosen),
        ensure_weight_tying=train_embeddings
        and len({modules[name].weight for name in vocabulary}) == 1,
    )
    try:
        return with_adapter(outer, config)
    except ValueError as error:
        raise KitError(
            f"peft cannot add this adapter to {type(outer).__name__}: {error}"
        ) from error


def _default_targets(outer: PreTrainedModel) -> list[str]:
    parts = list(layer_stack(outer))
    if moe_modules(
        outer
    ):  # the attention, or what a hybrid has in its place: they know their slot in the cache
        parts = [
            child for layer in parts for child in layer.children() if hasattr(child, "layer_idx")
        ]
        parts = [part for part in parts if not moe_modules(part)]
    inside = {module for part in parts for module in part.modules()}
    # A Mamba layer, known by its D, reads the weights of these two directly, and would pass over an adapter on them.
    inside -= {
        part._modules.get(name)
        for part in inside
        if hasattr(part, "D")
        for name in ("dt_proj", "out_proj")
    }
    return [
        name for name, module in outer.named_modules() if module in inside and _is_linear(module)
    ]


def _named_targets(
    outer: PreTrainedModel, modules: dict[str, nn.Module], targets: list[object]
) -> list[str]:
    names = [
        name
        for name, module in modules.items()
        if _is_linear(module) or isinstance(module, nn.Embedding)
    ]
    found = [
        [name for name in names if f".{name}".endswith(f".{target}")] for target in targets or [""]
    ]
    for target, matches in zip(targets or [""], found, strict=True):
        if not matches:
            known = ", ".join(_last_parts(_default_targets(outer)))
            raise KitError(f"targets: no linear layer is called {target!r}. Try {known}.")
    return sorted({name for matches in found for name in matches})


def _is_linear(module: nn.Module) -> bool:
    """Some routers are subclasses of Linear that return several tensors."""
    return (
        isinstance(module, nn.Linear | Conv1D)
        and not hasattr(module, "num_experts")
        and not hasattr(module, "top_k")
    )


def _shortened(outer: PreTrainedModel, names: list[str]) -> list[str]:
    """The last parts of `names`, as adapters usually list them, unless those would match other modules too."""
    short = _last_parts(names)
    matched = {name for name, _ in outer.named_modules() if name.rpartition(".")[2] in short}
    return short if matched == set(names) else names


def _last_parts(names: list[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


@all_or_nothing
@torch.inference_mode(False)
def add_prompt(model: nn.Module, *, length: int = 16, deep: bool = False) -> Any:
    """Freeze `model`, and return a peft model that puts `length` trainable vectors before each sequence.

    They start as the embeddings of random tokens. `deep` also trains a vector that each later layer adds to each of
    them, starting from zero.
    """
    length, config = check_integer("length", length, high=4096), find_decoder(model).config
    outer, depth = without_adapter(model), len(layer_stack(model))
    hidden = outer.get_input_embeddings().embedding_dim
    width = hidden * (depth if deep else 1)
    sizes = {
        "token_dim": width,
        "num_layers": depth,
        "num_attention_heads": getattr(config, "num_attention_heads", 1),
    }
    tuned = with_adapter(
        outer, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=length, **sizes)
    )
    with torch.no_grad():
        start = tuned.word_embeddings(
            torch.randint(config.vocab_size, (length,), device=input_device(model))
        )
        tuned.prompt_encoder["default"].embedding.weight.copy_(pad(start, (0, width - hidden)))
    if deep and depth > 1:
        _check_slices_arrive(tuned)
    return tuned


def _check_slices_arrive(tuned: PeftModel) -> None:
    """They travel as a keyword argument, which some decoders do not hand on to their layers."""
    arrived = []
    with (
        evaluating(tuned),
        pre_hooks(layer_stack(tuned), lambda _, __, given: arrived.append(SLICES in given)),
    ):
        tuned(
            input_ids=torch.zeros(1, 1, dtype=torch.long, device=input_device(tuned)),
            use_cache=False,
        )
    if not all(arrived):
        raise KitError(
            f"{type(find_decoder(tuned)).__name__} cannot take a deep prompt. Pass deep=False."
        )
