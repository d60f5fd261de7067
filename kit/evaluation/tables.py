"""From a file to a table, and from the name of a field to its column."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import pandas as pd

from kit.errors import KitError
from kit.evaluation.data_file import MOST_BYTES, PARQUET, DataFile

TITLE_ADVICE = "If there is a title above the header, delete it."
QUOTES_ADVICE = (
    "Save the table from a spreadsheet as CSV. Or, if all its quotation marks are part of the "
    "texts, read it with pandas.read_csv(path, sep={!r}, quoting=csv.QUOTE_NONE, dtype=str), "
    "and pass the result."
)


class NoSuchField(KitError):
    """A record or a table lacks a column that was asked for."""


@dataclass(frozen=True)
class _Row:
    number: int  # of its first line in the file
    lines: list[str]
    cells: list[str]


def read_table(file: DataFile) -> pd.DataFrame:
    """The table in a CSV, TSV or Parquet file.

    Each cell of a CSV or TSV is the string that was typed, so "007" and "NA" stay as they are.
    Empty rows are left out, and the cells that a short row lacks are None. The index has the line
    on which each row starts.
    """
    if file.suffix in PARQUET:
        try:
            return pd.read_parquet(io.BytesIO(file.data))
        except Exception as error:  # pyarrow has classes of its own
            raise KitError(f"Cannot read {file.path}: {error}.") from error
    rows = [row for row in _rows(file) if "".join(row.cells).strip()]
    if not rows:
        raise KitError(f"{file.path} is empty.")
    header, *body = rows
    for row in body:
        _check_width(file, header, row)
        if file.suffix == ".tsv":
            _check_tsv_quotes(file, header, row)
    width = len(header.cells)
    padding = [None] * width
    cells = [[*row.cells, *padding][:width] for row in body]
    lines = pd.Index([row.number for row in body], name="line")
    return pd.DataFrame(cells, index=lines, columns=header.cells, dtype=object)


def find_column(columns: Iterable[str], field: str, where: str) -> str:
    """The column named `field`, or else the one that differs only in capitals or outer spaces."""
    columns = list(columns)
    wanted = field.strip().casefold()
    found = [name for name in columns if name == field]
    if not found:
        found = [name for name in columns if str(name).strip().casefold() == wanted]
    if len(found) > 1:
        raise KitError(f"{where} has {len(found)} columns named {field!r}. Rename all but one.")
    if not found:
        names = ", ".join(map(repr, columns)) or "nothing"
        raise NoSuchField(f"{where} has no {field!r}. It has {names:.200}.")
    return found[0]


def _rows(file: DataFile) -> Iterator[_Row]:
    """pandas' fast reader has no strict mode, and drops a stray quotation mark without a word."""
    lines = io.StringIO(file.text(), newline="").readlines()
    dialect = _dialect(file, lines)
    separator = dialect.delimiter
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=dialect.skipinitialspace, strict=True
    )
    start = 0
    with ExitStack() as stack:
        usual_limit = csv.field_size_limit(MOST_BYTES)  # a cell may hold a whole book
        stack.callback(csv.field_size_limit, usual_limit)
        try:
            for cells in reader:
                yield _Row(start + 1, lines[start : reader.line_num], cells)
                start = reader.line_num
        except csv.Error as error:
            raise KitError(
                f"{file.path}, line {start + 1} has a cell that opens with a quotation mark, and "
                f"does not end with the closing one. {QUOTES_ADVICE.format(separator)}"
            ) from error


def _dialect(file: DataFile, lines: list[str]) -> type[csv.Dialect]:
    """Only the header is looked at, since prose is full of commas and semicolons."""
    if file.suffix == ".tsv":
        return csv.excel_tab
    header = next(filter(str.strip, lines), "")
    try:
        return csv.Sniffer().sniff(header[:1000], delimiters=",;\t|")
    except csv.Error:  # the header has one column
        return csv.excel


def _check_width(file: DataFile, header: _Row, row: _Row) -> None:
    """A spreadsheet pads a title with empty cells, so those after a lone name are no columns."""
    named = [index for index, name in enumerate(header.cells) if name.strip()]
    width = named[0] + 1 if len(named) == 1 else len(header.cells)
    if "".join(row.cells[width:]).strip():
        raise KitError(
            f"Cannot read {file.path}: line {row.number} has {len(row.cells)} cells, and the "
            f"header in line {header.number} has {width}. {TITLE_ADVICE} A cell that holds the "
            "separator, such as a comma, needs quotation marks around it."
        )


def _check_tsv_quotes(file: DataFile, header: _Row, row: _Row) -> None:
    """Some writers of TSV quote cells, and others never do. Refuse a row that either may mean."""
    if header.lines[0].startswith('"'):
        return
    unquoted = [line.rstrip("\r\n").split("\t") for line in row.lines if line.strip()]
    widths = {len(cells) for cells in unquoted}
    joins_whole_rows = len(unquoted) > 1 and widths == {len(header.cells)} and widths != {1}
    has_needless_quotes = any(f'"{cell}"' in unquoted[0] for cell in row.cells if cell)
    if joins_whole_rows or has_needless_quotes:
        advice = QUOTES_ADVICE.format("\t")
        raise KitError(
            f"{file.path}, line {row.number} has quotation marks that may either enclose a cell "
            f"or be part of the text. {advice}"
        )
