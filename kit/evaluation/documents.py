"""Texts to measure on: the user's own as token ids, and a long sample that needs no download."""

import importlib
import re

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kit.display.progress import progress
from kit.errors import KitError, check_choice, check_integer, warn_user
from kit.evaluation.text_files import TextSource, read_texts
from kit.model.tokens import encode_text, opening_tokens, whole_pieces

# Far above any tokenizer's mean, so text past that cannot reach the tokens that are kept.
CHARACTERS_PER_TOKEN = 100
# The longest topics, most of them prose. The rest follow in alphabetical order.
LEADING_TOPICS = ("specialnames", "types", "compound")


def documents(
    source: TextSource,
    tokenizer: PreTrainedTokenizerBase,
    *,
    length: int | None = None,
    field: str = "text",
    split: bool = False,
) -> list[Tensor]:
    """Read and tokenize your own texts. The result has a tensor of ids [T] for each, and every
    probe takes it.

    A warning counts the texts that are left out, because they are empty or shorter than `length`.

    Args:
        source: A str (always the text itself), a `Path` to a file or a folder, a `datasets`
            object, a DataFrame, or a list of these. A file is text, JSONL, a JSON array, CSV, TSV
            or Parquet, and may be compressed.
        tokenizer: The model's tokenizer.
        length: Cut each text to this many tokens.
        field: The column of a table that holds the text.
        split: Also keep each further whole piece of `length` tokens, opened by the tokenizer's
            special tokens.

    Example:
        >>> from pathlib import Path
        >>> path = Path("notes.txt")
        >>> path.write_text(kit.sample_text("types"), encoding="utf-8")
        >>> pieces = kit.documents(path, tokenizer, length=128, split=True)
        >>> pieces[0].shape
        torch.Size([128])
    """
    opening = len(opening_tokens(tokenizer))
    if length is not None:
        length = check_integer("length", length, low=opening + 1, high=2**24)
    elif split:
        raise KitError("split=True needs length=, the number of tokens in each piece.")
    texts = read_texts(source, field)
    if length is not None and not split:
        texts = [_start_of(text, length) for text in texts]

    found = []
    too_short = []
    for text in progress(texts, desc="tokenizing", unit="text"):
        ids = encode_text(tokenizer, text) if text.strip() else []
        if len(ids) < (length or 1):
            too_short.append(len(ids))
        elif length is not None and split:
            found += whole_pieces(torch.tensor(ids), length, opening)
        else:
            found.append(torch.tensor(ids[:length]))

    fault = "empty" if length is None else f"shorter than {length:,} tokens"
    if not found:
        message = f"{len(texts):,} of {len(texts):,} texts are {fault}, so none is left."
        if length is not None:
            message += f" The longest has {max(too_short):,} tokens."
        if isinstance(source, str):
            message += " A str is always read as text: for a file, pass a pathlib.Path."
        raise KitError(message)
    if too_short:
        warn_user(f"Left out {len(too_short):,} of {len(texts):,} texts that are {fault}.")
    return found


def _start_of(text: str, tokens: int) -> str:
    """Enough of `text` for its first `tokens`, so that the rest of a book is not tokenized."""
    return text[: CHARACTERS_PER_TOKEN * (tokens + 100)]


def sample_text(*topics: str) -> str:
    """Return a long text that needs no download: the language reference that comes with Python.

    Args:
        *topics: Parts of the reference, such as "types". With none, the text has all of them,
            without the paragraphs that they repeat: some 90,000 tokens.

    Example:
        >>> kit.sample_text()[:200]
        >>> kit.sample_text("types", "compound")[:200]
    """
    available = importlib.import_module("pydoc_data.topics").topics
    if topics:
        return "".join(available[check_choice("topic", topic, available)] for topic in topics)

    leading = [name for name in LEADING_TOPICS if name in available]
    others = sorted(name for name in available if name not in leading)
    everything = "\n\n".join(available[name] for name in leading + others)
    paragraphs = [paragraph.strip("\n") for paragraph in re.split(r"\n{2,}", everything)]
    distinct = dict.fromkeys(paragraphs)
    return "\n\n".join(distinct)
