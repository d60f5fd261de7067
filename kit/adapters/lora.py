"""LoRA (Hu et al., 2021) and QLoRA (Dettmers et al., 2023), through peft."""

from collections.abc import Iterable
from typing import Any

import peft
from torch import nn

from kit.adapters.saved_format import remove_adapter, saving_whole, without_adapter
from kit.errors import KitError, as_list, check_integer, check_number
from kit.model.parts import attention_layers, blocks_of, find_outer, mixtures_of, norms_of
from kit.quantization.dequantize import dequantize
from kit.quantization.layers import PackedEmbedding, PackedLinear
from kit.quantization.report import scheme_of


def add_lora(
    model: Any,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Iterable[str] | None = None,
    train_embeddings: bool = False,
    train_norms: bool = False,
) -> Any:
    """A peft model around `model`, which it changes in place. On a quantized model, that is QLoRA.

    `alpha` is twice the rank by default. `targets` are the ends of module names: by default every linear layer of the
    blocks, or in a mixture of experts, of the attention. `train_embeddings` trains the embedding and the head whole.
    """
    rank, dropout = check_integer("rank", rank, high=4096), check_number("dropout", dropout, low=0, high=1)
    alpha = 2 * rank if alpha is None else check_number("alpha", alpha, above=0)
    outer = find_outer(model)
    names = {module: name.removesuffix(".base_layer") for name, module in outer.named_modules()}
    linears = [name for module, name in names.items() if isinstance(module, nn.Linear | nn.Embedding)]
    targets = default_targets(outer) if targets is None else as_list(targets)
    for target in targets or [""]:
        if not any(f".{name}".endswith(f".{target}") for name in linears):
            raise KitError(f"targets: no linear layer is called {target!r}. Try {', '.join(default_targets(outer))}.")

    vocabulary = [outer.get_input_embeddings(), outer.get_output_embeddings()] if train_embeddings else []
    if any(isinstance(module, PackedLinear | PackedEmbedding) for module in vocabulary):
        skip = [names[module].rpartition(".")[2] for module in vocabulary]
        raise KitError(f"train_embeddings needs them as floats. Quantize with skip={skip}.")
    norms = norms_of(outer) if train_norms else []
    whole = {
        names[module].partition(".original_module")[0].partition(".modules_to_save")[0] for module in vocabulary + norms
    }
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=targets,
        modules_to_save=sorted({name.rpartition(".")[2] for name in whole}) or None,
        ensure_weight_tying=train_embeddings and outer.config.tie_word_embeddings,
    )
    return saving_whole(peft.get_peft_model(without_adapter(model), config))


def default_targets(model: Any) -> list[str]:
    parts = attention_layers(model) if mixtures_of(model) else blocks_of(model)
    names = (name for part in parts for name, module in part.named_modules() if isinstance(module, nn.Linear))
    return sorted({name.removesuffix(".base_layer").rpartition(".")[2] for name in names if ".lora_" not in name})


def merge_adapter(model: Any) -> Any:
    """The transformers model with the adapter added into its weights. `model` is used up.

    A quantized model comes back as floats, since rounding it again would erase a small update.
    """
    if not isinstance(model, peft.PeftModel) or model.active_peft_config.is_prompt_learning:
        raise KitError("merge_adapter takes a model with a LoRA adapter. A tuned prompt has no weights to go into.")
    if scheme := scheme_of(model):
        if scheme not in ("int8", "int4", "nf4", "fp4", "llm.int8"):
            raise KitError(f"A {scheme} model cannot be turned into floats. Load the adapter on the float model.")
        config = model.active_peft_config
        state = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        dequantize(base := remove_adapter(model))
        peft.set_peft_model_state_dict(model := peft.get_peft_model(base, config), state)
    return model.merge_and_unload().requires_grad_()
