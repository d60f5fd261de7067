"""`add_lora` and `add_prompt`, through peft.

The methods are LoRA (Hu et al., 2021), QLoRA (Dettmers et al., 2023) and prompt tuning (Lester et
al., 2021).
"""

from collections.abc import Iterable

import peft
import torch
from peft import PeftModel
from torch import nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kit.errors import KitError, as_list, check_integer, check_number
from kit.model.changes import all_or_nothing, evaluating, pre_hooks
from kit.model.parts import (
    check_differentiable,
    find_decoder,
    input_device,
    layer_stack,
    moe_modules,
    norms_of,
)
from kit.quantization.layers import PackedEmbedding, PackedLinear
from kit.training.base_weights import ends_with_any, vocabulary_names
from kit.training.prompt_hooks import SLICES
from kit.training.wrapping import with_adapter, without_adapter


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
    """Add a LoRA adapter to `model` in place, and return the peft model around it.

    On a quantized model, this is QLoRA. The model's own weights are frozen. An adapter that was
    added earlier is replaced, with a warning, and one that was loaded from a file is refused.

    Args:
        model: A causal language model.
        rank: The rank of each update, up to 4,096.
        alpha: An update is scaled by `alpha / rank`. By default it is twice the rank.
        dropout: The dropout on the adapter's inputs.
        targets: The ends of module names, such as "q_proj". By default they are all linear modules
            of the layers or, in an MoE, those of the attention. A vision tower is never a target.
        train_embeddings: Whether to train the embedding and the head in full.
        train_norms: Whether to train the norms in full.

    Example:
        >>> tuned = kit.add_lora(model, rank=4, targets=["q_proj", "v_proj"])
        >>> tuned.train()(input_ids=ids, labels=ids).loss.backward()
    """
    rank = check_integer("rank", rank, high=4096)
    dropout = check_number("dropout", dropout, low=0, high=1)
    alpha = 2 * rank if alpha is None else check_number("alpha", alpha, above=0)
    check_differentiable(model)
    outer = without_adapter(model)
    modules = _text_modules(outer)
    chosen = _default_targets(outer) if targets is None else _named_targets(outer, as_list(targets))

    trained_in_full = []
    is_tied = False
    if train_embeddings:
        vocabulary = vocabulary_names(outer)
        _check_vocabulary_can_train(outer, vocabulary, chosen)
        trained_in_full += vocabulary
        is_tied = len({modules[name].weight for name in vocabulary}) == 1
    if train_norms:
        norms = set(norms_of(outer))
        trained_in_full += [name for name, module in modules.items() if module in norms]

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]  # peft says int, and takes any number
        lora_dropout=dropout,
        target_modules=_shortened(outer, chosen),
        modules_to_save=_shortened(outer, trained_in_full) if trained_in_full else None,
        fan_in_fan_out=all(isinstance(modules[name], Conv1D) for name in chosen),
        ensure_weight_tying=is_tied,
    )
    try:
        return with_adapter(outer, config)
    except ValueError as error:
        message = f"peft cannot add this adapter to {type(outer).__name__}: {error}"
        raise KitError(message) from error


def _text_modules(outer: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules of the text decoder, and the head."""
    in_text = {*find_decoder(outer).modules(), outer.get_output_embeddings()}
    return {name: module for name, module in outer.named_modules() if module in in_text}


def _default_targets(outer: PreTrainedModel) -> list[str]:
    parts = _attention_parts(outer) if moe_modules(outer) else list(layer_stack(outer))
    inside = {module for part in parts for module in part.modules()}
    # A Mamba layer, known by its D, reads the weights of these two directly, and so would pass over
    # an adapter on them.
    for mamba in [module for module in inside if hasattr(module, "D")]:
        inside -= {mamba._modules.get("dt_proj"), mamba._modules.get("out_proj")}
    modules = outer.named_modules()
    return [name for name, module in modules if module in inside and _is_linear(module)]


def _attention_parts(outer: PreTrainedModel) -> list[nn.Module]:
    """Each layer's attention, or what a hybrid has in its place. They know their cache slot."""
    children = [child for layer in layer_stack(outer) for child in layer.children()]
    return [child for child in children if hasattr(child, "layer_idx") and not moe_modules(child)]


def _named_targets(outer: PreTrainedModel, targets: list[str]) -> list[str]:
    candidates = [
        name
        for name, module in _text_modules(outer).items()
        if _is_linear(module) or isinstance(module, nn.Embedding)
    ]
    advice = f"Try {', '.join(_last_parts(_default_targets(outer)))}."
    if not targets:
        raise KitError(f"targets names no linear layer. {advice}")
    for target in targets:
        if not any(ends_with_any(name, [target]) for name in candidates):
            raise KitError(f"targets: no linear layer is called {target!r}. {advice}")
    return sorted(name for name in candidates if ends_with_any(name, targets))


def _is_linear(module: nn.Module) -> bool:
    # Some routers are subclasses of Linear that return several tensors.
    is_router = hasattr(module, "num_experts") or hasattr(module, "top_k")
    return isinstance(module, nn.Linear | Conv1D) and not is_router


def _check_vocabulary_can_train(
    outer: PreTrainedModel, vocabulary: list[str], targets: list[str]
) -> None:
    for name in vocabulary:
        if isinstance(outer.get_submodule(name), PackedLinear | PackedEmbedding):
            raise KitError(
                "train_embeddings needs unquantized embeddings. "
                f"Quantize with skip={_last_parts(vocabulary)}."
            )
        if name in targets:
            raise KitError(
                f"train_embeddings trains {name} in full, so it cannot be among the targets too."
            )


def _shortened(outer: PreTrainedModel, names: list[str]) -> list[str]:
    """The last parts of `names`, as adapters usually list them, unless those match others too."""
    short = _last_parts(names)
    matched = {name for name, _ in outer.named_modules() if name.rpartition(".")[2] in short}
    return short if matched == set(names) else names


def _last_parts(names: list[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


@all_or_nothing
@torch.inference_mode(False)
def add_prompt(model: nn.Module, *, length: int = 16, deep: bool = False) -> PeftModel:
    """Freeze `model`, and return a peft model that puts trainable vectors before each sequence.

    The vectors start as the embeddings of random tokens. The logits include their positions. An
    adapter that was added earlier is replaced, as in `add_lora`.

    Args:
        model: A causal language model.
        length: How many vectors, up to 4,096.
        deep: Whether each later layer also adds a trained vector to each of them. Those start at
            zero.

    Example:
        >>> tuned = kit.add_prompt(model, length=4, deep=True)
        >>> tuned.train()(input_ids=ids, labels=ids).loss.backward()
    """
    length = check_integer("length", length, high=4096)
    check_differentiable(model)
    outer = without_adapter(model)
    config = find_decoder(outer).config
    depth = len(layer_stack(outer))
    embedding = outer.get_input_embeddings()
    slices = depth if deep else 1
    prompt_config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=length,
        token_dim=slices * embedding.embedding_dim,
        num_layers=depth,
        num_attention_heads=getattr(config, "num_attention_heads", 1),
    )
    tuned = with_adapter(outer, prompt_config)
    with torch.no_grad():
        tokens = torch.randint(config.vocab_size, (length,), device=input_device(outer))
        start = pad(embedding(tokens), (0, (slices - 1) * embedding.embedding_dim))
        tuned.get_parameter("prompt_encoder.default.embedding.weight").copy_(start)
    if slices > 1:
        _check_slices_arrive(tuned)
    return tuned


def _check_slices_arrive(tuned: PeftModel) -> None:
    """They travel as a keyword argument, which some decoders do not hand on to their layers."""
    arrived = []
    token = torch.zeros(1, 1, dtype=torch.long, device=input_device(tuned))
    with (
        evaluating(tuned),
        pre_hooks(layer_stack(tuned), lambda _, __, given: arrived.append(SLICES in given)),
    ):
        tuned(input_ids=token, use_cache=False)
    if not all(arrived):
        name = type(find_decoder(tuned)).__name__
        raise KitError(f"{name} cannot take a deep prompt. Pass deep=False.")
