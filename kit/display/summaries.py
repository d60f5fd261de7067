"""How results show themselves: as a small table, in text and in HTML."""

from collections.abc import Mapping
from html import escape
from typing import Any


class Summarized:
    """Gives a class its two representations from one method, `_summary`."""

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        """A title, and rows of label and value."""
        raise NotImplementedError

    def __repr__(self) -> str:
        title, rows = self._summary()
        width = max(map(len, rows), default=0)
        lines = (
            f"  {label:<{width}}  {value}".replace("\n", "\n" + " " * (width + 4))
            for label, value in rows.items()
        )
        return "\n".join([title, *lines])

    def _repr_html_(self) -> str:
        title, rows = self._summary()
        cell = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
        body = "".join(
            f"<tr><th {cell}>{escape(label)}</th><td {cell}>{escape(str(value))}</td></tr>"
            for label, value in rows.items()
        )
        return as_plain_text(
            f'<b>{escape(title)}</b><table style="margin-left:0;table-layout:auto">{body}</table>'
        )


class Tabulated:
    """Shows a result as its `table`, under an optional `_caption`."""

    table: Any

    def _caption(self) -> str:
        return ""

    def _tables(self) -> list[Any]:
        return [self.table]

    def __repr__(self) -> str:
        return f"{self._caption()}\n{self.table.to_string(float_format=_short)}".lstrip("\n")

    def _repr_html_(self) -> str:
        table = "".join(
            x.to_html(float_format=_short, max_rows=60, border=0, na_rep="") for x in self._tables()
        )
        return as_plain_text(f"<p>{escape(self._caption())}</p>{table}")


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"


def as_plain_text(html: str) -> str:
    """Keep Jupyter from typesetting the dollar signs in `html` as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html.replace("$", "<span>$</span>")}</div>'
