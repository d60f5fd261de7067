"""Texts for the probes: the user's own as token ids, and a long sample that needs no download."""

import importlib
import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kit.display import progress
from kit.errors import KitError, KitWarning, check_choice, check_integer
from kit.model.tokens import opening_tokens, whole_pieces

JSON_LINES = (".jsonl", ".ndjson", ".json")
READ_IN_A_FOLDER = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zst")
MOST_TEXTS = 1_000_000
MOST_CHARACTERS = 1_000_000_000
CHARACTERS_PER_TOKEN = 100  # far above any tokenizer's mean, so text past that cannot reach the tokens that are kept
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

    `source` is a str (always the text itself), a `Path` to a text file, a JSONL file or a folder, a `datasets`
    object, or a list of these. `field` names the text in JSONL and in a dataset.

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
        ids = tokenizer(text[:characters], verbose=False)["input_ids"] if text.strip() else []
        if len(ids) < (length or 1):
            too_short.append(len(ids))
        elif length is not None and split:
            found += whole_pieces(torch.tensor(ids), length, len(opening))
        else:
            found.append(torch.tensor(ids[:length]))

    fault = "empty" if length is None else f"shorter than {length:,} tokens"
    if not found:
        longest = "" if length is None else f" The longest has {max(too_short):,} tokens."
        hint = " A str is always read as text: for a file, pass a pathlib.Path." if isinstance(source, str) else ""
        raise KitError(f"{len(texts):,} of {len(texts):,} texts are {fault}, so none is left.{longest}{hint}")
    if too_short:
        warnings.warn(
            f"Left out {len(too_short):,} of {len(texts):,} texts that are {fault}.", KitWarning, stacklevel=2
        )
    return found


def read_texts(source: object, field: str = "text") -> list[str]:
    """The texts in `source`, as `documents` takes it, with no byte-order mark and with LF line ends."""
    if not isinstance(field, str):
        raise KitError(f"field must be the name of the column that holds the text; got {field!r}.")
    texts, characters = [], 0
    for text in _texts_in(source, field, "source"):
        texts.append(text.removeprefix("\ufeff").replace("\r\n", "\n"))
        characters += len(text)
        if len(texts) > MOST_TEXTS or characters > MOST_CHARACTERS:
            raise KitError(
                f"The source has more than {MOST_TEXTS:,} texts or {MOST_CHARACTERS:,} characters. Pass a part of "
                "it, such as dataset.take(100)."
            )
    if not texts:
        raise KitError(f"There is no text in {source if isinstance(source, os.PathLike) else 'the source'}.")
    return texts


def _texts_in(source: object, field: str, where: str) -> Iterator[str]:
    """`where` names `source` in a message."""
    match source:
        case str():
            yield _checked(source, where)
        case os.PathLike():
            path = Path(os.path.expanduser(source))
            for file in _files_in(path) if path.is_dir() else [path]:
                yield from _read_file(file, field)
        case Mapping() | pd.DataFrame():
            value = _field_of(source, field, where)
            is_column = isinstance(value, list | pd.Series)
            yield from (_checked(text, f"{field!r} in {where}") for text in (value if is_column else [value]))
        case Iterable() if not isinstance(source, bytes | io.IOBase | Tensor):
            for index, item in enumerate(source):
                yield from _texts_in(item, field, f"{where}[{index}]")
        case _:
            raise KitError(f"{where} must be a str, a Path, a dataset or a list of these; got {type(source).__name__}.")


def _files_in(folder: Path) -> list[Path]:
    """In order of their names, subfolders included. Hidden files, such as Jupyter's checkpoints, are no texts."""
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_dir())
    files = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    texts = [path for path in files if path.suffix.lower() in READ_IN_A_FOLDER]
    advice = (
        f'A folder gives its {", ".join(READ_IN_A_FOLDER)} files. For others, pass a list such as folder.glob("*.py").'
    )
    if not texts:
        raise KitError(f"There is no text file in {folder}. {advice}")
    if others := sorted(set(files) - set(texts)):
        message = f"Left out {len(others):,} of the {len(files):,} files in {folder}, such as {others[0].name}."
        warnings.warn(f"{message} {advice}", KitWarning, stacklevel=5)
    return texts


def _read_file(path: Path, field: str) -> Iterator[str]:
    if path.suffix.lower() in TABLES:
        raise KitError(f"{path} is neither text nor JSONL. Open it with datasets or pandas, and pass the result.")
    try:
        if path.stat().st_size > MOST_CHARACTERS:
            raise KitError(f"{path} has more than {MOST_CHARACTERS:,} bytes. Pass a part of it.")
        content = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise KitError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise KitError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.") from error
    if path.suffix.lower() not in JSON_LINES:
        yield content
        return
    for number, line in enumerate(content.split("\n"), start=1):  # splitlines would also split inside a JSON string
        if line := line.removeprefix("\ufeff").strip():  # files that were joined keep their byte-order marks
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise KitError(f"{where} is not JSON ({reason}). Each line must hold one whole object.") from error
            if not isinstance(record, dict):
                raise KitError(f'{where} must be an object such as {{"{field}": "..."}}; got {line:.40}.')
            yield _checked(_field_of(record, field, where), f"{field!r} in {where}")


def _field_of(record: Any, field: str, where: str) -> Any:
    if field not in record:
        raise KitError(
            f"{where} has no {field!r}. It has {', '.join(map(repr, record)) or 'nothing':.200}. Name the text's "
            'column with field=. If these are the splits of a dataset, pass one of them, such as dataset["train"].'
        )
    return record[field]


def _checked(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise KitError(f"{where} must be a string; got {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KitError(f"{where} has half of a surrogate pair at character {error.start:,}. Remove it.") from error
    return text


def sample_text(*topics: str) -> str:
    """Return a long text that needs no download: the language reference that comes with Python.

    With no `topics`, all of them, without the paragraphs that they repeat: some 90,000 tokens.
    """
    available = importlib.import_module("pydoc_data.topics").topics
    if topics:
        return "".join(available[check_choice("topic", topic, available)] for topic in topics)
    names = dict.fromkeys([*(name for name in LEADING_TOPICS if name in available), *sorted(available)])
    paragraphs = re.split(r"\n{2,}", "\n\n".join(available[name] for name in names))
    return "\n\n".join(dict.fromkeys(paragraph.strip("\n") for paragraph in paragraphs))
