"""Reading questions from what people have: a DataFrame, records, a dataset or a file."""

import ast
import io
import itertools
import json
import math
import numbers
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from kit.errors import KitError
from kit.evaluation.data_file import JSON_LINES, PARQUET, TABLES, read_file
from kit.evaluation.tables import NoSuchField, find_column, read_table
from kit.evaluation.text_files import (
    SPLITS_ADVICE,
    Json,
    Record,
    TypedFloat,
    checked_text,
    json_values,
)
from kit.generation.arguments import Conversation, is_conversation
from kit.writing import PathLike

MOST_QUESTIONS = 1_000_000
COLUMNS_ADVICE = "If they are columns, as dataset[:10] gives, pass pandas.DataFrame(columns)."

Questions: TypeAlias = pd.DataFrame | Iterable[Record] | PathLike
Answer = str | list[str]


@dataclass(frozen=True)
class Question:
    where: str  # names its row in a message
    prompt: str | Conversation
    answer: Answer
    columns: dict[str, Json]  # the user's other ones

    @property
    def answers(self) -> list[str]:
        return [self.answer] if isinstance(self.answer, str) else self.answer


def read_questions(source: Questions) -> list[Question]:
    records = itertools.islice(_records(source), MOST_QUESTIONS + 1)
    questions = [_as_question(where, record) for where, record in records]
    if not questions:
        raise KitError('There are no questions. Pass rows that have a "prompt" and an "answer".')
    if len(questions) > MOST_QUESTIONS:
        raise KitError(f"There are more than {MOST_QUESTIONS:,} questions. Pass a part of them.")
    return questions


def _records(source: object) -> Iterator[tuple[str, object]]:
    """Each row, still unchecked, after the words that name it."""
    match source:
        case str() | os.PathLike():
            yield from _records_in_file(Path(source).expanduser())
        case pd.DataFrame():
            for label, record in _rows_of(source, "questions"):
                yield f"row {label} of questions", record
        case Iterable() if not isinstance(source, Mapping | bytes | io.IOBase):
            for index, item in enumerate(source):
                yield f"row {index} of questions (counting from 0)", item
        case _:
            advice = f" {SPLITS_ADVICE} {COLUMNS_ADVICE}" if isinstance(source, Mapping) else ""
            raise KitError(
                "questions must be a DataFrame, a list of dicts, a dataset or the path of a file; "
                f"got a {type(source).__name__}.{advice}"
            )


def _rows_of(table: pd.DataFrame, where: str) -> Iterator[tuple[object, dict[str, object]]]:
    """Each row after its label. A spreadsheet may add columns that have no name."""
    table = table.loc[:, [bool(str(name).strip()) for name in table.columns]]
    for name in table.columns[table.columns.duplicated()]:
        raise KitError(f"{where} has several columns named {name!r}. Rename all but one.")
    return zip(table.index, table.to_dict("records"), strict=True)


def _records_in_file(path: Path) -> Iterator[tuple[str, object]]:
    file = read_file(path)
    if file.suffix in PARQUET:
        for row, (_, record) in enumerate(_rows_of(read_table(file), str(path)), start=1):
            yield f"{path}, row {row}", record
    elif file.suffix in TABLES:
        rows = _rows_of(_with_numbers(read_table(file)), str(path))
        for row, (line, record) in enumerate(rows, start=1):
            where = f"{path}, row {row} (line {line})"
            _refuse_a_printed_list(where, _field(record, "answer", where))
            yield where, record
    elif file.suffix in (*JSON_LINES, ".json"):
        yield from _records_in_json(json_values(file.text(), path), path)
    else:
        raise KitError(f"{path} must be a CSV, TSV, JSONL, JSON or Parquet file, named as one.")


def _records_in_json(values: Mapping[int, Json], path: Path) -> Iterator[tuple[str, object]]:
    for row, (line, value) in enumerate(values.items(), start=1):
        if isinstance(value, list):
            yield from ((f"{path}, row {n}", item) for n, item in enumerate(value, start=1))
        else:
            yield f"{path}, row {row} (line {line})", value


def _with_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """A CSV's cells with LF line ends, and as numbers in any column that loses nothing by it."""
    table = table.replace("\r\n", "\n", regex=True).astype(object)
    for index, (name, cells) in enumerate(table.items()):
        is_text = str(name).strip().casefold() in ("prompt", "answer")
        values = [_as_number(cell) if isinstance(cell, str) else None for cell in cells]
        if not is_text and not any(isinstance(value, str) for value in values):
            table.isetitem(index, pd.Series(values, index=table.index, dtype=object))
    return table


def _as_number(cell: str) -> str | float | None:
    """The number that prints as `cell`, so "007" stays a string. None for an empty cell."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(kind(cell)) == cell.strip() and math.isfinite(float(cell)):
                return kind(cell)
    return cell if cell.strip() else None


def _refuse_a_printed_list(where: str, answer: object) -> None:
    """pandas writes a list of answers as Python prints it, which may as well be one answer."""
    if not isinstance(answer, str) or not re.match(r"""\s*\[\s*['"]""", answer):
        return
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        ast.literal_eval(answer.strip())
        raise KitError(
            f"The answer in {where} may be one text or a list of several: {answer:.60}. A CSV "
            "file cannot tell, so save the questions as JSONL."
        )


def _as_question(where: str, record: object) -> Question:
    if not isinstance(record, Mapping):
        raise KitError(
            f'{where} must be a dict with a "prompt" and an "answer"; got {record!r:.60}.'
        )
    prompt = _checked_prompt(where, _field(record, "prompt", where))
    answer = _checked_answer(where, _field(record, "answer", where))
    used = [find_column(record, name, where) for name in ("prompt", "answer")]
    columns = {str(name): _as_json(value) for name, value in record.items() if name not in used}
    return Question(where, prompt, answer, columns)


def _field(record: Record, name: str, where: str) -> object:
    try:
        return record[find_column(record, name, where)]
    except NoSuchField as error:
        raise KitError(f'{error} Each question needs a "prompt" and an "answer".') from None


def _checked_prompt(where: str, prompt: object) -> str | Conversation:
    messages = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if is_conversation(messages):
        return [dict(message) for message in messages]
    if _is_empty(prompt):
        raise KitError(f"The prompt in {where} is empty. Fill it in, or leave the row out.")
    return checked_text(prompt, f"The prompt in {where}")


def _checked_answer(where: str, answer: object) -> Answer:
    if isinstance(answer, set | frozenset):
        answer = sorted(answer, key=str)
    if isinstance(answer, list | tuple | np.ndarray):
        return [_answer_text(where, one) for one in list(answer) or [None]]
    return _answer_text(where, answer)


def _answer_text(where: str, answer: object) -> str:
    """A float such as 7.0 is refused, since it may have been typed as 7, or as 007."""
    if _is_empty(answer):
        raise KitError(f"{where} has an empty answer. Fill it in, or leave the row out.")
    if isinstance(answer, TypedFloat):
        return answer.text
    is_whole = isinstance(answer, numbers.Integral) and not isinstance(answer, bool)
    if is_whole or (isinstance(answer, float) and not answer.is_integer()):
        return str(answer)
    return checked_text(answer, f"The answer in {where}")


def _is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def _as_json(value: object) -> Json:
    """`value` as a saved result will hold it, so that loading gives back the same."""
    if pd.isna(value) is True:
        return None
    text = json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return json.loads(text, parse_constant=str)
