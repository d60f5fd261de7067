"""Growing a model's vocabulary."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kit.errors import KitError, check_tokenizer
from kit.model.parts import find_outer
from kit.patches.patch import edit_config
from kit.quantization.layers import Int8Linear, PackedEmbedding
from kit.quantization.rounding import int8_levels

MULTIPLE = 64


def resize_vocab(model: Any, tokenizer: Any, *, seed: int = 0) -> int:
    """Give `model` a row for every token of `tokenizer`, in place, and return its number of rows.

    It grows to a multiple of 64, and never shrinks. A new row is the mean of the old ones plus noise, and the old
    tokens' logits stay as they were. An adapter that is saved later takes the new rows and the tokenizer along.
    """
    check_tokenizer(tokenizer)
    outer, needed = find_outer(model), max(len(tokenizer), max(tokenizer.get_vocab().values()) + 1)
    if needed > outer.config.vocab_size:
        count, generator = needed + -needed % MULTIPLE - outer.config.vocab_size, torch.Generator().manual_seed(seed)
        rows = {}
        for name, table in _tables(outer).items():
            weight = _floats(table).cpu()
            # Small beside the rows' own spread, or a new token's logit could drown the old ones.
            noise = (
                torch.randn(count, weight.shape[1], generator=generator) * weight.std(dim=0) / weight.shape[1] ** 0.5
            )
            rows[f"{name}.weight"] = weight.mean(dim=0) + noise
            if getattr(table, "bias", None) is not None:
                rows[f"{name}.bias"] = table.bias.detach().mean().repeat(count)
        append_rows(model, rows)
    outer._kit_tokenizer = tokenizer
    return outer.config.vocab_size


def append_rows(model: Any, rows: Mapping[str, Tensor]) -> None:
    """`rows` are named as `added_rows` names them."""
    outer = find_outer(model)
    old_size, tables = outer.config.vocab_size, _tables(outer)
    if {f"{name}.weight" for name in tables} != {name for name in rows if name.endswith(".weight")}:
        raise KitError("The new tokens' rows are for a model whose head is tied differently.")
    grown = {name: _grown(table, rows[f"{name}.weight"], rows.get(f"{name}.bias")) for name, table in tables.items()}
    size, embedding = old_size + len(next(iter(rows.values()))), outer.get_input_embeddings()
    for name, table in tables.items():
        for part, tensor in grown[name].items():
            setattr(table, part, tensor)
        table.out_features = table.num_embeddings = size
        if isinstance(table, Int8Linear):
            table.refresh()
    if "embedding" not in tables and not isinstance(embedding, PackedEmbedding):
        embedding.weight = tables["head"].weight
    embedding.num_embeddings = outer.vocab_size = outer.base_model.vocab_size = size
    edit_config(model, {"vocab_size": size})
    vars(outer).setdefault("_kit_loaded_vocab", old_size)


def added_rows(model: Any) -> dict[str, Tensor]:
    """What `resize_vocab` has added since the model was loaded, in fp32."""
    outer, rows = find_outer(model), {}
    if start := vars(outer).get("_kit_loaded_vocab"):
        for name, table in _tables(outer, under_adapters=True).items():
            rows[f"{name}.weight"] = _floats(table)[start:].clone()
            if getattr(table, "bias", None) is not None:
                rows[f"{name}.bias"] = table.bias.detach()[start:].clone()
    return rows


def _tables(outer: Any, *, under_adapters: bool = False) -> dict[str, Any]:
    """The head and the embedding, or the head alone if they share a weight."""
    tables = {"head": outer.get_output_embeddings(), "embedding": outer.get_input_embeddings()}
    for name, table in list(tables.items()):
        if under_adapters:
            table = getattr(table, "original_module", None) or getattr(table, "base_layer", table)
        tables[name] = table = table.table if isinstance(table, PackedEmbedding) else table
        if table is None:
            del tables[name]
        elif not (isinstance(table, nn.Embedding) or type(table) in (nn.Linear, Int8Linear)) or table.weight.is_meta:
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
