"""Texts for the probes: the user's own as token ids, and a long sample that needs no download."""

import importlib
import re

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kit.display.progress import progress
from kit.errors import KitError, check_choice, check_integer, warn_user
from kit.evaluation.text_files import read_texts
from kit.model.tokens import encode_text, opening_tokens, whole_pieces

CHARACTERS_PER_TOKEN = (
    100  # far above any tokenizer's mean, so text past that cannot reach the tokens that are kept
)
# The longest topics, most of them prose. The rest follow in alphabetical order.
LEADING_TOPICS = ("specialnames", "types", "compound")


def documents(
    source: object,
    tokenizer: PreTrainedTokenizerBase,
    *,
    length: int | None = None,
    field: str = "text",
    split: bool = False,
) -> list[Tensor]:
    """Read and tokenize your own texts. The result has a tensor of ids [T] for each, and every probe takes it.

    `source` is a str (always the text itself), a `Path` to a file or a folder, a `datasets` object, or a list of these.
    A file is text, JSONL, a JSON array, CSV, TSV or Parquet, and may be compressed. `field` names the text's column.

    With `length`, each text is cut to its first `length` tokens, and a warning counts the texts that were too
    short. `split=True` also keeps each further whole piece of that length, opened by the tokenizer's special tokens.
    """
    opening = opening_tokens(tokenizer)
    if length is not None:
        length = check_integer("length", length, low=len(opening) + 1, high=2**24)
    elif split:
        raise KitError("split=True needs length=, the number of tokens in each piece.")
    texts = read_texts(source, field)
    characters = None if length is None or split else CHARACTERS_PER_TOKEN * (length + 100)

    found, too_short = [], []
    for text in progress(texts, desc="tokenizing", unit="text"):
        ids = encode_text(tokenizer, text[:characters]) if text.strip() else []
        if len(ids) < (length or 1):
            too_short.append(len(ids))
        elif length is not None and split:
            found += whole_pieces(torch.tensor(ids), length, len(opening))
        else:
            found.append(torch.tensor(ids[:length]))

    fault = "empty" if length is None else f"shorter than {length:,} tokens"
    if not found:
        longest = "" if length is None else f" The longest has {max(too_short):,} tokens."
        hint = (
            " A str is always read as text: for a file, pass a pathlib.Path."
            if isinstance(source, str)
            else ""
        )
        raise KitError(
            f"{len(texts):,} of {len(texts):,} texts are {fault}, so none is left.{longest}{hint}"
        )
    if too_short:
        warn_user(f"Left out {len(too_short):,} of {len(texts):,} texts that are {fault}.")
    return found


def sample_text(*topics: str) -> str:
    """Return a long text that needs no download: the language reference that comes with Python.

    With no `topics`, all of them, without the paragraphs that they repeat: some 90,000 tokens.
    """
    available = importlib.import_module("pydoc_data.topics").topics
    if topics:
        return "".join(available[check_choice("topic", topic, available)] for topic in topics)
    names = dict.fromkeys(
        [*(name for name in LEADING_TOPICS if name in available), *sorted(available)]
    )
    paragraphs = re.split(r"\n{2,}", "\n\n".join(available[name] for name in names))
    return "\n\n".join(dict.fromkeys(paragraph.strip("\n") for paragraph in paragraphs))
