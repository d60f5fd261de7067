"""Reading texts from what people have: strings, records, datasets, files and folders."""

import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import extension_to_compression, get_handle
from torch import Tensor

from kit.errors import KitError, warn_user

TEXT = (".txt", ".text", ".md", ".rst")
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson")
TABLES = (".json", ".csv", ".tsv", ".parquet", ".pq")
# Any other suffix is read as text. These could pass for it.
UNREADABLE = (".pdf", ".rtf", ".arrow", ".feather", ".pkl", ".pickle", ".xls", ".xlsx", ".doc", ".docx", ".epub")
FORMATS = "The kit reads UTF-8 text, JSONL, JSON, CSV, TSV and Parquet"
MOST_TEXTS = 1_000_000
MOST_CHARACTERS = 1_000_000_000


class NoSuchField(KitError):
    """A record or a table lacks the column that should hold the text."""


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
            if re.search(r"[./\\]\w", source) and os.path.exists(os.path.expanduser(source)):
                message = f"{source!r} is read as a text. To read the file or folder of that name, pass a pathlib.Path."
                warn_user(message)
            yield _checked(source, where)
        case os.PathLike():
            path = Path(os.path.expanduser(source))
            yield from _read_folder(path, field) if path.is_dir() else _read_file(path, field)
        case Mapping() | pd.DataFrame():
            value = _field_of(source, field, where)
            is_column = isinstance(value, list | pd.Series)
            for number, text in enumerate(value if is_column else [value], start=1):
                yield _checked(text, f"{field!r} in {where}" + f", row {number}" * is_column)
        case Iterable() if not isinstance(source, bytes | io.IOBase | Tensor):
            for index, item in enumerate(source):
                yield from _texts_in(item, field, f"{where}[{index}]")
        case _:
            raise KitError(f"{where} must be a str, a Path, a dataset or a list of these; got {type(source).__name__}.")


def _read_folder(folder: Path, field: str) -> Iterator[str]:
    """In order of their names, subfolders included. Hidden files, such as Jupyter's checkpoints, are no texts."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    files = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    others = [path for path in files if _suffix(path) not in TEXT + JSON_LINES + TABLES]
    for path in sorted(set(files) - set(others)):
        try:
            yield from list(_read_file(path, field))
        except KitError as error:
            if not isinstance(error, NoSuchField) or _suffix(path) not in TABLES:
                raise
            others.append(path)  # such as a config.json
    advice = (
        f"A folder gives its {', '.join(TEXT)} and JSONL files, and its tables that have a column {field!r}. For other "
        'files and for linked folders, pass a list such as folder.glob("*.py").'
    )
    if len(others) == len(files):
        raise KitError(f"There is no text file in {folder}. {advice}")
    if others:
        message = f"Left out {len(others):,} of the {len(files):,} files in {folder}, such as {others[0].name}."
        warn_user(f"{message} {advice}")


def _suffix(path: Path) -> str:
    """The suffix that names the format, which comes before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in extension_to_compression else path).suffix.lower()


def _read_file(path: Path, field: str) -> Iterator[str]:
    if (suffix := _suffix(path)) in UNREADABLE:
        raise KitError(f"{path} is a {suffix} file. {FORMATS}. Open it with another library, and pass its texts.")
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            if len(data := file.handle.read(MOST_CHARACTERS + 1)) > MOST_CHARACTERS:
                raise ValueError(f"it has more than {MOST_CHARACTERS:,} bytes. Pass a part of it")
        content = pd.read_parquet(io.BytesIO(data)) if suffix in (".parquet", ".pq") else data.decode("utf-8-sig")
        if suffix in (".csv", ".tsv"):
            separator = "," if suffix == ".csv" else "\t"
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):  # it would drop cells
                content = pd.read_csv(io.BytesIO(data), sep=separator, dtype=str, na_filter=False, index_col=False)
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise KitError(f"{path}, line {number} is not UTF-8 text. {FORMATS}, so save it as one of those.") from error
    except Exception as error:  # each decompressor and reader has classes of its own
        raise KitError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if isinstance(content, pd.DataFrame):
        yield from _texts_in(content, field, str(path))
    elif suffix in (*JSON_LINES, ".json"):
        yield from _read_json(content, field, path)
    else:
        yield re.sub("\r\n?", "\n", content)


def _read_json(content: str, field: str, path: Path) -> Iterator[str]:
    """Either suffix is used for both forms: one value in the whole file, or one on each line."""
    first = 1 + content.count("\n", 0, len(content) - len(content.lstrip()))
    try:
        values = {f"{path}, line {first}": json.loads(content)}
    except (ValueError, RecursionError):
        values = {}
        for number, line in enumerate(re.split("\r\n?|\n", content), start=1):
            try:
                if line := line.removeprefix("\ufeff").strip():  # files that were joined keep their byte-order marks
                    values[f"{path}, line {number}"] = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise KitError(
                    f"{path}, line {number} is not JSON ({getattr(error, 'msg', error)}). The file must hold one whole "
                    "object on each line, or one array of them."
                ) from error
    for where, value in values.items():
        yield from _texts_in(value, field, str(path) if isinstance(value, list) else where)


def _field_of(record: Any, field: str, where: str) -> Any:
    if field not in record:
        raise NoSuchField(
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
