"""Growing a model's vocabulary.

New rows are named "head.weight", "head.bias" and "embedding.weight". A tied model has only the
head's.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kit.errors import KitError, check_tokenizer
from kit.model.changes import all_or_nothing, edit_config
from kit.model.parts import find_decoder, find_outer
from kit.model.state import model_state, update_state
from kit.quantization.layers import Int8Linear, PackedEmbedding
from kit.quantization.rounding import int8_levels

MULTIPLE = 64
Table = nn.Embedding | nn.Linear


@all_or_nothing
@torch.inference_mode(False)
def resize_vocab(model: nn.Module, tokenizer: PreTrainedTokenizerBase, *, seed: int = 0) -> int:
    """Grow the embedding and the head in place, to cover every token of `tokenizer`.

    They grow to a multiple of 64, and never shrink. A new row is the mean of the old ones plus
    noise, and the old tokens' logits stay as they were. An adapter that is saved later takes the
    new rows and the tokenizer along.

    Args:
        model: A model with no adapter on its embedding or head.
        tokenizer: Its tokenizer, with the new tokens added.
        seed: The seed of the noise.

    Returns:
        The size of the vocabulary.

    Example:
        >>> tokenizer.add_tokens(["<question>", "<answer>", "<summary>"])
        >>> kit.resize_vocab(model, tokenizer) >= len(tokenizer)
        True
    """
    check_tokenizer(tokenizer)
    highest_id = max(tokenizer.get_vocab().values())
    needed = max(len(tokenizer), highest_id + 1)
    size = find_decoder(model).config.vocab_size
    if needed > size:
        new_size = math.ceil(needed / MULTIPLE) * MULTIPLE
        append_rows(model, new_rows(model, new_size - size, seed))
    update_state(model, tokenizer=tokenizer)
    return find_decoder(model).config.vocab_size


def new_rows(model: nn.Module, count: int, seed: int | None) -> dict[str, Tensor]:
    """`count` rows for each table: the mean of its rows, plus noise unless `seed` is None."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    rows = {}
    for name, table in _tables(find_outer(model)).items():
        old = _floats(table).cpu()
        new = old.mean(dim=0).repeat(count, 1)
        if generator is not None:
            # Small beside the rows' own spread, or a new token's logit could drown the old ones.
            width = old.shape[1]
            new += torch.randn(count, width, generator=generator) * old.std(dim=0) / width**0.5
        rows[f"{name}.weight"] = new
        bias = getattr(table, "bias", None)
        if bias is not None:
            rows[f"{name}.bias"] = bias.detach().mean().repeat(count)
    return rows


def added_rows(model: nn.Module) -> dict[str, Tensor]:
    """What `resize_vocab` has added since the model was loaded, with the weights in fp32."""
    start = model_state(model).loaded_vocab
    if start is None:
        return {}
    rows = {}
    for name, table in _tables(find_outer(model), under_adapters=True).items():
        rows[f"{name}.weight"] = _floats(table)[start:].clone()
        bias = getattr(table, "bias", None)
        if bias is not None:
            rows[f"{name}.bias"] = bias.detach()[start:].clone()
    return rows


def append_rows(model: nn.Module, rows: Mapping[str, Tensor]) -> None:
    outer = find_outer(model)
    decoder = find_decoder(model)
    tables = _tables(outer)
    weights = {name: tensor for name, tensor in rows.items() if name.endswith(".weight")}
    if weights.keys() != {f"{name}.weight" for name in tables}:
        raise KitError("The new tokens' rows are for a model whose head is tied differently.")
    old_size = decoder.config.vocab_size
    size = old_size + max(map(len, weights.values()))

    for name, table in tables.items():
        _grow(table, rows[f"{name}.weight"], rows.get(f"{name}.bias"))
    embedding = outer.get_input_embeddings()
    if "embedding" not in tables and not isinstance(embedding, PackedEmbedding):
        embedding.weight = tables["head"].weight  # they were tied
    embedding.num_embeddings = size
    outer.vocab_size = size
    decoder.vocab_size = size
    edit_config(model, {"vocab_size": size})
    if model_state(model).loaded_vocab is None:
        update_state(model, loaded_vocab=old_size)


def _grow(table: Table, weight: Tensor, bias: Tensor | None) -> None:
    added = {"weight": weight.to(table.weight.device)}
    if bias is not None:
        added["bias"] = bias
    if isinstance(table, Int8Linear):
        added["weight"], added["scales"] = int8_levels(added["weight"], table.offset)
    for part, rows in added.items():
        old = getattr(table, part)
        grown = torch.cat([old.detach(), rows.to(old)])
        if isinstance(old, nn.Parameter):
            grown = nn.Parameter(grown, old.requires_grad)
        setattr(table, part, grown)
    if isinstance(table, nn.Linear):
        table.out_features = len(table.weight)
    if isinstance(table, Int8Linear):
        table.refresh()


def _tables(outer: PreTrainedModel, *, under_adapters: bool = False) -> dict[str, Table]:
    """The head and the embedding, or the head alone if they share a weight."""
    modules = {"head": outer.get_output_embeddings(), "embedding": outer.get_input_embeddings()}
    tables = {}
    for name, module in modules.items():
        if module is None:
            continue
        if under_adapters:
            module = getattr(module, "original_module", getattr(module, "base_layer", module))
        if isinstance(module, PackedEmbedding):
            module = module.table
        can_grow = isinstance(module, nn.Embedding) or type(module) in (nn.Linear, Int8Linear)
        if not can_grow or module.weight.is_meta:
            raise KitError(
                f"The {name} is a {type(module).__name__} on {module.weight.device}, which cannot "
                "grow. Call resize_vocab before adding an adapter to it, offloading it, or "
                "quantizing it with another package."
            )
        tables[name] = module
    if "head" in tables and tables["head"].weight is tables["embedding"].weight:
        del tables["embedding"]
    return tables


def _floats(table: Table) -> Tensor:
    return table.dequantize() if isinstance(table, Int8Linear) else table.weight.detach().float()
