"""How results show themselves: as a small table, in text and in HTML."""

from collections.abc import Mapping
from html import escape

import pandas as pd

CELL_STYLE = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'


class Summarized:
    """Gives a class its two representations from one method, `_summary`."""

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        """A title, and rows of a label and a value, which shows as its `str`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        title, rows = self._summary()
        width = max(map(len, rows), default=0)
        indent = " " * (width + 4)
        lines = [title]
        for label, value in rows.items():
            line = f"  {label:<{width}}  {value}"
            lines.append(line.replace("\n", "\n" + indent))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        title, rows = self._summary()
        body = "".join(_html_row(label, str(value)) for label, value in rows.items())
        table = f'<table style="margin-left:0;table-layout:auto">{body}</table>'
        return as_plain_text(f"<b>{escape(title)}</b>{table}")


class Tabulated:
    """Shows a result as its `table`, under an optional `_caption`."""

    table: pd.DataFrame

    def _caption(self) -> str:
        return ""

    def _tables(self) -> list[pd.DataFrame]:
        return [self.table]

    def __repr__(self) -> str:
        table = self.table.to_string(float_format=_short)
        return f"{self._caption()}\n{table}".lstrip("\n")

    def _repr_html_(self) -> str:
        tables = "".join(map(_html_table, self._tables()))
        return as_plain_text(f"<p>{escape(self._caption())}</p>{tables}")


def as_plain_text(html: str) -> str:
    """Keep Jupyter from typesetting the dollar signs in `html` as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html.replace("$", "<span>$</span>")}</div>'


def _html_row(label: str, value: str) -> str:
    return f"<tr><th {CELL_STYLE}>{escape(label)}</th><td {CELL_STYLE}>{escape(value)}</td></tr>"


def _html_table(table: pd.DataFrame) -> str:
    return table.to_html(float_format=_short, max_rows=60, border=0, na_rep="")


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
