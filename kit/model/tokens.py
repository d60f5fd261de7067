"""A model's token inputs: checked ids, padding, positions, and the tokens that open a text."""

import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from kit.errors import KitError, check_tokenizer
from kit.model.parts import find_decoder, input_device
from kit.model.rope import rope_kinds

Ids = Tensor | np.ndarray | Sequence[int]
# Token ids [T] or [B, T], a tokenizer's output, or a list of these.
TokenIds = Ids | Mapping[str, object] | Sequence[Ids | Mapping[str, object]]

MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids")
# A tokenizer can add these to its output. They describe the text, and no model reads them.
DESCRIPTIONS = ("offset_mapping", "special_tokens_mask", "length", "overflow_to_sample_mapping")


def as_batch(model: nn.Module, inputs: object) -> dict[str, Tensor]:
    """Checked keyword arguments for `model`, each [B, T].

    `inputs` is token ids [T] or [B, T], a tokenizer's output, or a list of these. Sequences of
    different lengths are padded on the right.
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
    for index, row in enumerate(rows):
        if row["input_ids"].numel() == 0:
            raise KitError(
                f"Sequence {index} is all padding, so there is no text to read. Leave it out."
            )
    return rows


def as_documents(model: nn.Module, inputs: object) -> list[Tensor]:
    """Each sequence's token ids [T] without padding, for a probe that chooses the positions."""
    rows = as_sequences(model, inputs)
    for row in rows:
        if not torch.equal(token_positions(row), skipping_padding(real_tokens(row))):
            raise KitError(
                "This function reads each text from position 0, so it cannot use these "
                "position_ids."
            )
    return [row["input_ids"][0] for row in rows]


def unpadded(batch: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The real tokens of each row of `batch`, as batches [1, T] with no mask."""
    rows = []
    for row in _rows(batch):
        real = real_tokens(row)
        row.pop("attention_mask", None)
        rows.append({key: value[real][None] for key, value in row.items()})
    return rows


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that `tokenizer` puts before every text, such as BOS."""
    check_tokenizer(tokenizer)
    first = tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    return list(itertools.takewhile(lambda token: token not in first, tokenizer("a")["input_ids"]))


def opening_of(
    model: nn.Module, ids: Tensor, tokenizer: PreTrainedTokenizerBase | None = None
) -> Tensor:
    """The special tokens that open `ids` [T], with which a window cut from it must start too."""
    opening = [] if tokenizer is None else opening_tokens(tokenizer)
    if opening and ids[: len(opening)].tolist() == opening:
        return ids[: len(opening)]
    sources = (tokenizer, find_decoder(model).config, getattr(model, "generation_config", None))
    bos_ids = [getattr(source, "bos_token_id", None) for source in sources]
    return ids[:1] if int(ids[0]) in bos_ids else ids[:0]


def whole_pieces(ids: Tensor, length: int, opening: int) -> list[Tensor]:
    """`ids` [T] in pieces of exactly `length` tokens. Each starts with its first `opening` ones."""
    room = length - opening
    rests = ids[opening:].split(room)
    return [torch.cat([ids[:opening], rest]) for rest in rests if len(rest) == room]


def real_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Bool [B, T]: False at padding."""
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def restarts(batch: Mapping[str, Tensor]) -> Tensor:
    """Bool [B, T]: True where `position_ids` start another text in a row, as in packed texts.

    Without a mask that is any jump, as in transformers. With one, all jumps must go back to 0.
    """
    real = real_tokens(batch)
    positions = token_positions(batch)
    jumps = pad(real[:, :-1] & real[:, 1:] & (positions.diff() != 1), (1, 0))
    if "attention_mask" not in batch:
        return jumps
    is_packed = (~jumps | (positions == 0)).all() and (real & (positions > 0)).any()
    return jumps & is_packed


def texts_in(batch: Mapping[str, Tensor]) -> list[tuple[int, Tensor]]:
    """Each text's row, and the indices there of its real tokens, on the CPU."""
    text_numbers = restarts(batch).cumsum(dim=1).cpu()
    texts = []
    for row, real in enumerate(real_tokens(batch).cpu()):
        if real.any():
            _, sizes = text_numbers[row, real].unique(return_counts=True)
            indices = real.nonzero()[:, 0]
            texts += [(row, text) for text in indices.split(sizes.tolist())]
    return texts


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of `text`, opened once by BOS or the like, which a chat prompt already spells out."""
    ids = tokenizer(text, verbose=False)["input_ids"]
    opening = opening_tokens(tokenizer)
    opens_twice = ids[: 2 * len(opening)] == opening + opening
    return ids[len(opening) :] if opens_twice else ids


def positions_from_mask(
    mask: Tensor, args: Sequence[object], given: Mapping[str, object]
) -> Tensor:
    """Positions that skip padding, for a decoder's call with `args` and the keywords `given`."""
    candidates = (*args[:1], given.get("input_ids"), given.get("inputs_embeds"))
    tokens = next((x for x in candidates if isinstance(x, Tensor)), mask)
    return skipping_padding(mask)[:, -tokens.shape[1] :]


def skipping_padding(real: Tensor) -> Tensor:
    """Positions [B, T] that count only the real tokens."""
    return (real.long().cumsum(dim=1) - 1).clamp(min=0)


def _batches(model: nn.Module, inputs: object) -> list[dict[str, Tensor]]:
    if isinstance(inputs, Mapping):
        return [_checked(model, row) for row in _split_columns(inputs)]
    return [_checked(model, item) for item in (inputs if _holds_several(inputs) else [inputs])]


def _split_columns(encoding: Mapping[str, Sequence[object]]) -> list[Mapping[str, object]]:
    """A tokenizer's lists may be ragged, so each of their rows becomes an input of its own."""
    rows = encoding.get("input_ids", ())
    columns = {key: value for key, value in encoding.items() if value is not None}
    if not _holds_several(rows):
        return [encoding]
    if not all(isinstance(value, Sized) and len(value) == len(rows) for value in columns.values()):
        return [encoding]
    return [{key: value[index] for key, value in columns.items()} for index in range(len(rows))]


def _holds_several(inputs: object) -> TypeGuard[Sequence[object]]:
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else None
    return isinstance(first, list | tuple | Mapping) or getattr(first, "ndim", 0) > 0


def _checked(model: nn.Module, inputs: object) -> dict[str, Tensor]:
    batch = _as_tensors(inputs)
    _check_shapes_and_types(batch)
    device = input_device(model)
    batch = {key: value.to(device, torch.long) for key, value in batch.items()}
    ids = batch["input_ids"]
    vocabulary = find_decoder(model).config.vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise KitError(
            f"input_ids has ids outside this model's 0 to {vocabulary - 1:,}. Is the tokenizer its "
            "own?"
        )
    labels = batch.pop("labels", ids)
    if (labels != ids)[real_tokens(batch)].any():
        raise KitError(
            "A probe scores every real token, so it cannot use labels that differ from input_ids. "
            "Leave labels out. To score only some tokens, select them from the result of "
            "kit.loss_by_position."
        )
    token_types = batch.pop("token_type_ids", None)
    if token_types is not None and token_types.any():
        raise KitError("A probe does not support token_type_ids other than 0. Leave them out.")
    return batch


def _as_tensors(inputs: object) -> dict[str, Tensor]:
    """`input_ids`, and whatever else a model would read, with at least two axes each."""
    given = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    keys = [key for key, value in given.items() if value is not None and key not in DESCRIPTIONS]
    unknown = set(keys) - {*MODEL_INPUTS, "labels", "token_type_ids"}
    if unknown:
        raise KitError(
            f"The input has {min(unknown)!r}, which a probe does not support. Pass "
            f"{', '.join(MODEL_INPUTS)}."
        )
    not_ids = (
        "input_ids must be token ids, as from kit.documents(text, tokenizer) or tokenizer(text); "
        f"this {type(inputs).__name__} is something else."
    )
    if "input_ids" not in keys:
        raise KitError(not_ids)
    try:
        return {key: torch.atleast_2d(torch.as_tensor(given[key])) for key in keys}
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise KitError(not_ids) from error


def _check_shapes_and_types(batch: Mapping[str, Tensor]) -> None:
    ids = batch["input_ids"]
    if ids.numel() == 0:
        raise KitError("input_ids is empty.")
    if ids.ndim != 2 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise KitError(
            f"input_ids must be integers [batch, tokens]; got {ids.dtype} {list(ids.shape)}."
        )
    for key, value in batch.items():
        serves_all_rows = key == "position_ids" and value.shape == ids[:1].shape
        if value.shape != ids.shape and not serves_all_rows:
            raise KitError(f"{key} is {list(value.shape)}, but input_ids is {list(ids.shape)}.")
        if key == "attention_mask" and ((value != 0) & (value != 1)).any():
            raise KitError(
                "attention_mask must hold 1 for a real token and 0 for padding, and nothing else."
            )
        if key == "position_ids" and value.is_floating_point():
            raise KitError(f"position_ids must be integers; got {value.dtype}.")


def _rows(batch: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    columns = [value.expand_as(batch["input_ids"]).split(1) for value in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def _padded(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Batches of one row each, as one batch that is padded on the right."""
    given = {key for row in rows for key in row}
    if len({row["input_ids"].shape for row in rows}) > 1:
        given.add("attention_mask")
    rows = [_with_every_input(row) for row in rows]
    keys = [key for key in MODEL_INPUTS if key in given]
    return {key: pad_sequence([row[key][0] for row in rows], batch_first=True) for key in keys}


def _with_every_input(row: Mapping[str, Tensor]) -> dict[str, Tensor]:
    real = real_tokens(row)
    return {"attention_mask": real.long(), "position_ids": skipping_padding(real), **row}


def position_limit(model: nn.Module) -> int | None:
    """How many positions a model with a learned table of them can take. None for any other."""
    decoder = find_decoder(model)
    names = [name for name, module in decoder.named_children() if isinstance(module, nn.Embedding)]
    if hasattr(decoder, "embeddings"):
        names += [name for name, _ in decoder.embeddings.named_children()]
    learned = any("position" in name or name == "wpe" for name in names)
    return getattr(decoder.config, "max_position_embeddings", None) if learned else None


def check_length(model: nn.Module, length: int) -> None:
    limit = position_limit(model)
    if limit and length > limit:
        raise KitError(
            f"{type(find_decoder(model)).__name__} has learned positions for {limit:,} tokens, and "
            f"cannot read {length:,}. Use a shorter text, or a model with a rotary embedding."
        )


def check_columns_do_not_matter(model: nn.Module, batch: Mapping[str, Tensor]) -> None:
    """Refuse a text behind padding or another text, if its columns would change its attention.

    Llama 4 scales the queries of its NoPE layers by their column, whatever `position_ids` say.
    That starts at column `floor_scale - 1`.
    """
    decoder = find_decoder(model)
    if not getattr(decoder.config, "attn_temperature_tuning", False):
        return
    for _, columns in texts_in(batch):
        is_moved = columns[-1] >= len(columns)
        if is_moved and columns[-1] + 1 >= decoder.config.floor_scale:
            raise KitError(
                f"{type(decoder).__name__} scales its queries by their column, so left padding or "
                "packing would change this text's attention. Pass the texts one at a time."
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
