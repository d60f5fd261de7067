"""Reading texts from what people have: strings, records, datasets, files and folders."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from torch import Tensor

from kit.errors import KitError, warn_user
from kit.evaluation.data_file import (
    JSON_LINES,
    READABLE,
    TABLES,
    TEXT,
    format_of,
    is_hidden,
    read_file,
)
from kit.evaluation.tables import TITLE_ADVICE, NoSuchField, find_column, read_table

MOST_TEXTS = 1_000_000
MOST_CHARACTERS = 1_000_000_000
BYTE_ORDER_MARK = "\ufeff"
SPLITS_ADVICE = 'If these are the splits of a dataset, pass one of them, such as dataset["train"].'

Json = dict[str, "Json"] | list["Json"] | str | float | bool | None
Record = Mapping[str, object]  # its text is checked, and its other fields may be anything
TextSource: TypeAlias = str | os.PathLike[str] | Record | pd.DataFrame | Iterable["TextSource"]


def read_texts(source: TextSource, field: str = "text") -> list[str]:
    """The texts in `source`, with no byte-order mark and with LF line ends."""
    if not isinstance(field, str):
        raise KitError(f"field must be the name of the column that holds the text; got {field!r}.")
    texts = []
    characters = 0
    for text in _texts_in(source, field, "source"):
        texts.append(text.removeprefix(BYTE_ORDER_MARK).replace("\r\n", "\n"))
        characters += len(text)
        if len(texts) > MOST_TEXTS or characters > MOST_CHARACTERS:
            raise KitError(
                f"The source has more than {MOST_TEXTS:,} texts or {MOST_CHARACTERS:,} "
                "characters. Pass a part of it, such as dataset.take(100)."
            )
    if not texts:
        where = source if isinstance(source, os.PathLike) else "the source"
        raise KitError(f"There is no text in {where}.")
    return texts


def _texts_in(source: object, field: str, where: str) -> Iterator[str]:
    """`where` names `source` in a message."""
    match source:
        case str():
            _refuse_a_file_name(source, where)
            yield checked_text(source, where)
        case os.PathLike():
            path = Path(os.path.expanduser(source))
            read = _read_folder if path.is_dir() else _read_file
            yield from read(path, field)
        case Mapping() | pd.DataFrame():
            yield from _column_of(source, field, where)
        case Iterable() if not isinstance(source, bytes | io.IOBase | Tensor):
            for index, item in enumerate(source):
                yield from _texts_in(item, field, f"{where}[{index}]")
        case _:
            raise KitError(
                f"{where} must be a str, a Path, a dataset or a list of these; "
                f"got {type(source).__name__}."
            )


def _refuse_a_file_name(text: str, where: str) -> None:
    """Among several texts, a plain word is one of them, whatever the current folder holds."""
    may_be_a_path = where == "source" or re.search(r"[./\\]\w|\w[/\\]", text)
    if may_be_a_path and os.path.exists(os.path.expanduser(text)):
        raise KitError(
            f"{where} is the name of a file or folder, and a str is always the text itself. To "
            f"read it, pass pathlib.Path({text!r}). If the name is your text, pass it as a record, "
            f'such as {{"text": {text!r}}}.'
        )


def _read_folder(folder: Path, field: str) -> Iterator[str]:
    files = _files_in(folder)
    readable = [path for path in files if format_of(path) in READABLE]
    left_out = [path for path in files if format_of(path) not in READABLE]
    for path in readable:
        try:
            texts = list(_read_file(path, field))
        except NoSuchField:
            if format_of(path) in JSON_LINES:
                raise
            left_out.append(path)  # such as a config.json
        else:
            yield from texts

    advice = (
        f"A folder gives its {', '.join(TEXT)} and JSONL files, and its tables that have a column "
        f"{field!r}. For other files and for linked folders, pass a list such as "
        'folder.glob("*.py").'
    )
    if len(left_out) == len(files):
        raise KitError(f"There is no text file in {folder}. {advice}")
    if left_out:
        warn_user(
            f"Left out {len(left_out):,} of the {len(files):,} files in {folder}, such as "
            f"{left_out[0].name}. {advice}"
        )


def _files_in(folder: Path) -> list[Path]:
    """Files and links by name, subfolders included. Hidden ones, such as Jupyter's, are not."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir()]
    return [path for path in paths if not is_hidden(path.relative_to(folder))]


def _read_file(path: Path, field: str) -> Iterator[str]:
    file = read_file(path)
    if file.suffix in TABLES:
        yield from _column_of(read_table(file), field, str(path))
    elif file.suffix in (*JSON_LINES, ".json"):
        yield from _read_json(file.text(), field, path)
    else:
        yield re.sub("\r\n?", "\n", file.text())


def _read_json(content: str, field: str, path: Path) -> Iterator[str]:
    for line, value in json_values(content, path).items():
        where = str(path) if isinstance(value, list) else f"{path}, line {line}"
        yield from _texts_in_json(value, field, where)


class TypedFloat(float):
    """A number of a JSON file, whose `text` is as it was typed, such as "1.50"."""

    def __init__(self, text: str) -> None:
        self.text = text


def json_values(content: str, path: Path) -> dict[int, Json]:
    """By line. Either suffix is used for one value in the whole file, and for one on each line."""
    indent = len(content) - len(content.lstrip())
    first_line = 1 + content.count("\n", 0, indent)
    try:
        return {first_line: json.loads(content, parse_float=TypedFloat)}
    except (ValueError, RecursionError):
        return _json_lines(content, path)


def _json_lines(content: str, path: Path) -> dict[int, Json]:
    """The value on each line that is not blank, by the line's number."""
    values = {}
    for number, line in enumerate(re.split("\r\n?|\n", content), start=1):
        # Files that were joined keep their byte-order marks.
        line = line.removeprefix(BYTE_ORDER_MARK).strip()
        if not line:
            continue
        try:
            values[number] = json.loads(line, parse_float=TypedFloat)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise KitError(
                f"{path}, line {number} is not JSON ({reason}). The file must hold one whole "
                "object on each line, or one array of them."
            ) from error
    return values


def _texts_in_json(value: Json, field: str, where: str) -> Iterator[str]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts_in_json(item, field, f"{where}[{index}]")
    elif isinstance(value, dict):
        yield from _column_of(value, field, where)
    else:
        yield checked_text(value, where)


def _column_of(record: Record | pd.DataFrame, field: str, where: str) -> Iterator[str]:
    """The text of one record, or the texts of a table."""
    try:
        value = record[find_column(record, field, where)]
    except NoSuchField as error:
        advice = TITLE_ADVICE if isinstance(record, pd.DataFrame) else SPLITS_ADVICE
        raise NoSuchField(f"{error} Name the text's column with field=. {advice}") from None
    if isinstance(value, list | pd.Series):
        for number, text in enumerate(value, start=1):
            yield checked_text(text, f"{field!r} in {where}, row {number}")
    else:
        yield checked_text(value, f"{field!r} in {where}")


def checked_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise KitError(f"{where} must be a string; got {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KitError(
            f"{where} has half of a surrogate pair at character {error.start:,}. Remove it."
        ) from error
    return text
