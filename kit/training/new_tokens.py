"""Growing a model's vocabulary."""

from collections.abc import Mapping
from typing import Any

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


@all_or_nothing
@torch.inference_mode(False)
def resize_vocab(model: nn.Module, tokenizer: PreTrainedTokenizerBase, *, seed: int = 0) -> int:
    """Grow the embedding and the head in place to cover every token of `tokenizer`, and return the new size.

    It grows to a multiple of 64, and never shrinks. A new row is the mean of the old ones plus noise, and the old
    tokens' logits stay as they were. An adapter that is saved later takes the new rows and the tokenizer along.
    """
    check_tokenizer(tokenizer)
    needed = max(len(tokenizer), max(tokenizer.get_vocab().values()) + 1)
    if needed > (size := find_decoder(model).config.vocab_size):
        append_rows(model, new_rows(model, needed + -needed % MULTIPLE - size, seed))
    update_state(model, tokenizer=tokenizer)
    return find_decoder(model).config.vocab_size


def new_rows(model: nn.Module, count: int, seed: int | None) -> dict[str, Tensor]:
    """`count` rows for each table: the mean of its rows, plus noise unless `seed` is None."""
    rows, generator = {}, torch.Generator().manual_seed(seed or 0)
    for name, table in _tables(find_outer(model)).items():
        weight = _floats(table).cpu()
        # The noise is small beside the rows' own spread, or a new token's logit could drown the old ones.
        noise = (
            torch.randn(count, weight.shape[1], generator=generator)
            * weight.std(dim=0)
            / weight.shape[1] ** 0.5
        )
        rows[f"{name}.weight"] = weight.mean(dim=0) + noise * (seed is not None)
        if getattr(table, "bias", None) is not None:
            rows[f"{name}.bias"] = table.bias.detach().mean().repeat(count)
    return rows


def append_rows(model: nn.Module, rows: Mapping[str, Tensor]) -> None:
    """`rows` are named as `added_rows` names them."""
    outer = find_outer(model)
    old_size, tables = find_decoder(model).config.vocab_size, _tables(outer)
    if {f"{name}.weight" for name in tables} != {name for name in rows if name.endswith(".weight")}:
        raise KitError("The new tokens' rows are for a model whose head is tied differently.")
    grown = {
        name: _grown(table, rows[f"{name}.weight"], rows.get(f"{name}.bias"))
        for name, table in tables.items()
    }
    size, embedding = old_size + len(next(iter(rows.values()))), outer.get_input_embeddings()
    for name, table in tables.items():
        for part, tensor in grown[name].items():
            setattr(table, part, tensor)
        table.out_features = table.num_embeddings = size
        if isinstance(table, Int8Linear):
            table.refresh()
    if "embedding" not in tables and not isinstance(embedding, PackedEmbedding):
        embedding.weight = tables["head"].weight
    embedding.num_embeddings = outer.vocab_size = find_decoder(model).vocab_size = size
    edit_config(model, {"vocab_size": size})
    update_state(model, loaded_vocab=model_state(model).loaded_vocab or old_size)


def added_rows(model: nn.Module) -> dict[str, Tensor]:
    """What `resize_vocab` has added since the model was loaded, in fp32."""
    outer, rows = find_outer(model), {}
    if start := model_state(model).loaded_vocab:
        for name, table in _tables(outer, under_adapters=True).items():
            rows[f"{name}.weight"] = _floats(table)[start:].clone()
            if getattr(table, "bias", None) is not None:
                rows[f"{name}.bias"] = table.bias.detach()[start:].clone()
    return rows


def _tables(outer: PreTrainedModel, *, under_adapters: bool = False) -> dict[str, Any]:
    """The head and the embedding, or the head alone if they share a weight."""
    tables = {"head": outer.get_output_embeddings(), "embedding": outer.get_input_embeddings()}
    for name, table in list(tables.items()):
        if under_adapters:
            table = getattr(table, "original_module", None) or getattr(table, "base_layer", table)
        tables[name] = table = table.table if isinstance(table, PackedEmbedding) else table
        if table is None:
            del tables[name]
        elif (
            not (isinstance(table, nn.Embedding) or type(table) in (nn.Linear, Int8Linear))
            or table.weight.is_meta
        ):
            raise KitError(
                f"The {name} is a {type(table).__name__} on {table.weight.device}, which cannot grow. Call "
                "resize_vocab before adding an adapter to it, offloading it, or quantizing it with another package."
            )
    tied = "head" in tables and tables["head"].weight is tables["embedding"].weight
    return {"head": tables["head"]} if tied else tables


def _floats(table: Any) -> Tensor:
    return table.dequantize() if isinstance(table, Int8Linear) else table.weight.detach().float()


def _grown(table: Any, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    added = {"weight": weight.to(table.weight.device)} | ({} if bias is None else {"bias": bias})
    if isinstance(table, Int8Linear):
        added["weight"], added["scales"] = int8_levels(added["weight"], table.offset)
    grown = {}
    for part, rows in added.items():
        old = getattr(table, part)
        new = torch.cat([old.detach(), rows.to(old)])
        grown[part] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    return grown
