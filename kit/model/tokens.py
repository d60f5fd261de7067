"""A model's token inputs: checked ids, padding, positions and their limits, and the tokens that open a text."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from kit.errors import KitError, check_tokenizer
from kit.model.parts import find_decoder, input_device
from kit.model.rope import rope_kinds

# Token ids [T] or [B, T], a tokenizer's output, or a list of these.
TokenIds = Tensor | Mapping[str, Any] | Sequence[Any]

MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids")
# A tokenizer can add these to its output. They describe the text, and no model reads them.
DESCRIPTIONS = ("offset_mapping", "special_tokens_mask", "length", "overflow_to_sample_mapping")


def as_batch(model: nn.Module, inputs: object) -> dict[str, Tensor]:
    """Checked keyword arguments for `model`, each [B, T].

    `inputs` is token ids [T] or [B, T], a tokenizer's output, or a list of these. Sequences of different lengths
    are padded on the right.
    """
    batch, *others = _batches(model, inputs)
    if others:
        batch = _padded([row for one in (batch, *others) for row in _rows(one)])
    if not real_tokens(batch).any():
        raise KitError("attention_mask hides every token, so there is no text to read.")
    return batch


def as_sequences(model: nn.Module, inputs: object) -> list[dict[str, Tensor]]:
    """Each sequence of `inputs` as a batch of its own, without padding."""
    rows = [row for batch in _batches(model, inputs) for row in unpadded(batch)]
    if empty := [index for index, row in enumerate(rows) if row["input_ids"].numel() == 0]:
        raise KitError(
            f"Sequence {empty[0]} is all padding, so there is no text to read. Leave it out."
        )
    return rows


def as_documents(model: nn.Module, inputs: object) -> list[Tensor]:
    """Each sequence's token ids [T] without padding, for a probe that chooses the positions itself."""
    rows = as_sequences(model, inputs)
    for row in rows:
        if "position_ids" in row and not torch.equal(
            row["position_ids"], skipping_padding(real_tokens(row))
        ):
            raise KitError(
                "This function reads each text from position 0, so it cannot use these position_ids."
            )
    return [row["input_ids"][0] for row in rows]


def unpadded(batch: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The real tokens of each row of `batch`, as batches [1, T] with no mask."""
    return [
        {
            key: value[real_tokens(row)][None]
            for key, value in row.items()
            if key != "attention_mask"
        }
        for row in _rows(batch)
    ]


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that `tokenizer` puts before every text, such as BOS."""
    check_tokenizer(tokenizer)
    first = tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    return list(itertools.takewhile(lambda token: token not in first, tokenizer("a")["input_ids"]))


def opening_of(
    model: nn.Module, ids: Tensor, tokenizer: PreTrainedTokenizerBase | None = None
) -> Tensor:
    """The special tokens at the start of `ids` [T], which a window cut from that text must start with too."""
    start = ids[:8].tolist()
    if (
        tokenizer is not None
        and (opening := opening_tokens(tokenizer))
        and start[: len(opening)] == opening
    ):
        return ids[: len(opening)]
    sources = (tokenizer, find_decoder(model).config, getattr(model, "generation_config", None))
    return ids[: int(start[0] in [getattr(source, "bos_token_id", None) for source in sources])]


def whole_pieces(ids: Tensor, length: int, opening: int) -> list[Tensor]:
    """`ids` [T] cut into pieces of exactly `length` tokens. Each starts with the first `opening` tokens of `ids`."""
    return [
        torch.cat([ids[:opening], rest])
        for rest in ids[opening:].split(length - opening)
        if opening + len(rest) == length
    ]


def real_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Bool [B, T]: False at padding."""
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def restarts(batch: Mapping[str, Tensor]) -> Tensor:
    """Bool [B, T]: True where `position_ids` start another text in a row, as they do in packed texts.

    Without a mask that is any jump, as in transformers. With one, all jumps must go back to 0.
    """
    real, positions = real_tokens(batch), token_positions(batch)
    jumps = pad(real[:, :-1] & real[:, 1:] & (positions.diff() != 1), (1, 0))
    is_packed = (~jumps | (positions == 0)).all() and (real & (positions > 0)).any()
    return jumps & (is_packed or "attention_mask" not in batch)


def texts_in(batch: Mapping[str, Tensor]) -> list[tuple[int, Tensor]]:
    """Each text's row, and the indices there of its real tokens, on the CPU."""
    real, numbers = real_tokens(batch).cpu(), restarts(batch).cumsum(dim=1).cpu()
    counts = (
        row[kept].unique(return_counts=True)[1].tolist()
        for row, kept in zip(numbers, real, strict=True)
    )
    return [
        (row, text)
        for row, sizes in enumerate(counts)
        if sizes
        for text in real[row].nonzero()[:, 0].split(sizes)
    ]


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of `text`, opened once by BOS or the like. A rendered chat prompt already spells that out."""
    ids, opening = tokenizer(text, verbose=False)["input_ids"], opening_tokens(tokenizer)
    return ids[len(opening) :] if ids[: 2 * len(opening)] == 2 * opening else ids


def positions_from_mask(mask: Tensor, args: tuple[Any, ...], given: dict[str, Any]) -> Tensor:
    """Positions that skip padding, for the tokens of a decoder's call with `args` and the keywords `given`."""
    tokens = next(
        (
            x
            for x in (*args[:1], given.get("input_ids"), given.get("inputs_embeds"))
            if x is not None
        ),
        mask,
    )
    return skipping_padding(mask)[:, -tokens.shape[1] :]


def skipping_padding(real: Tensor) -> Tensor:
    """Positions [B, T] that count only the real tokens."""
    return (real.long().cumsum(dim=1) - 1).clamp(min=0)


def _batches(model: nn.Module, inputs: Any) -> list[dict[str, Tensor]]:
    if isinstance(inputs, Mapping) and _holds_several(
        rows := inputs.get("input_ids", ())
    ):  # its rows may be ragged
        columns = {key: value for key, value in inputs.items() if value is not None}
        if all(hasattr(value, "__len__") and len(value) == len(rows) for value in columns.values()):
            inputs = [
                {key: value[index] for key, value in columns.items()} for index in range(len(rows))
            ]
    return [_checked(model, item) for item in (inputs if _holds_several(inputs) else [inputs])]


def _holds_several(inputs: object) -> bool:
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else None
    return isinstance(first, list | tuple | Mapping) or getattr(first, "ndim", 0) > 0


def _checked(model: nn.Module, inputs: object) -> dict[str, Tensor]:
    given = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    given = {
        key: value for key, value in given.items() if value is not None and key not in DESCRIPTIONS
    }
    if unknown := sorted(given.keys() - {*MODEL_INPUTS, "labels", "token_type_ids"}):
        raise KitError(
            f"The input has {unknown[0]!r}, which a probe does not support. Pass {', '.join(MODEL_INPUTS)}."
        )
    try:
        batch = {key: torch.atleast_2d(torch.as_tensor(value)) for key, value in given.items()}
        ids = batch["input_ids"]
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise KitError(
            "input_ids must be token ids, as from kit.documents(text, tokenizer) or tokenizer(text); "
            f"this {type(inputs).__name__} is something else."
        ) from error
    if ids.numel() == 0:
        raise KitError("input_ids is empty.")
    if ids.ndim != 2 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise KitError(
            f"input_ids must be integers [batch, tokens]; got {ids.dtype} {list(ids.shape)}."
        )
    for key, value in batch.items():
        if value.shape != ids.shape and (key, value.shape) != ("position_ids", ids[:1].shape):
            raise KitError(f"{key} is {list(value.shape)}, but input_ids is {list(ids.shape)}.")
        if key == "attention_mask" and ((value != 0) & (value != 1)).any():
            raise KitError(
                "attention_mask must hold 1 for a real token and 0 for padding, and nothing else."
            )
        if key == "position_ids" and value.is_floating_point():
            raise KitError(f"position_ids must be integers; got {value.dtype}.")
    batch = {key: value.to(input_device(model), torch.long) for key, value in batch.items()}
    ids, vocabulary = batch["input_ids"], find_decoder(model).config.vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise KitError(
            f"input_ids has ids outside this model's 0 to {vocabulary - 1:,}. Is the tokenizer its own?"
        )
    if (batch.pop("labels", ids) != ids)[real_tokens(batch)].any():
        raise KitError(
            "A probe scores every real token, so it cannot use labels that differ from input_ids. Leave labels "
            "out. To score only some tokens, select them from the result of kit.loss_by_position."
        )
    if "token_type_ids" in batch and batch.pop("token_type_ids").any():
        raise KitError("A probe does not support token_type_ids other than 0. Leave them out.")
    return batch


def _rows(batch: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    columns = [value.expand_as(batch["input_ids"]).split(1) for value in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def _padded(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Batches of one row each, as one batch that is padded on the right."""
    given = {key for row in rows for key in row}
    if len({row["input_ids"].shape for row in rows}) > 1:
        given.add("attention_mask")
    rows = [
        {"attention_mask": real_tokens(r).long(), "position_ids": skipping_padding(real_tokens(r))}
        | r
        for r in rows
    ]
    return {
        key: pad_sequence([row[key][0] for row in rows], batch_first=True)
        for key in MODEL_INPUTS
        if key in given
    }


def position_limit(model: nn.Module) -> int | None:
    """How many positions a model with a learned table of them can take, or None if it has no such table."""
    decoder = find_decoder(model)
    tables = (name for name, module in decoder.named_children() if isinstance(module, nn.Embedding))
    nested = (name for name, module in getattr(decoder, "embeddings", nn.Module()).named_children())
    learned = any("position" in name or name == "wpe" for name in (*tables, *nested))
    return getattr(decoder.config, "max_position_embeddings", None) if learned else None


def check_length(model: nn.Module, length: int) -> None:
    if length > (position_limit(model) or length):
        raise KitError(
            f"{type(find_decoder(model)).__name__} has learned positions for {position_limit(model):,} tokens, and "
            f"cannot read {length:,}. Use a shorter text, or a model with a rotary embedding."
        )


def token_positions(batch: Mapping[str, Tensor]) -> Tensor:
    """The positions [B or 1, T] that the model gives the tokens of `batch`."""
    ids = batch["input_ids"]
    return batch.get("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])


def with_positions(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`batch`, checked against the model's limit, with positions that skip its padding."""
    batch = dict(batch)
    real = real_tokens(batch)
    follows_padding = (real[:, 1:] & ~real[:, :-1]).any()
    # Right padding matters only to a scaling that goes by the highest position.
    if "position_ids" not in batch and not real.all() and (follows_padding or rope_kinds(model)):
        batch["position_ids"] = skipping_padding(real)
    check_length(model, int(token_positions(batch).max()) + 1)
    return batch
