"""Tokens as labels and as shaded text, for attention and for a generation's choices. Whatever they hold stays text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display import as_plain_text
from kit.views.figures import colour, figure_and_axes, legend

SHADES = 10
CONTEXT = 24  # unshaded tokens kept on each side of a cut
MAX_RUNS = 8000  # about 1 MB of HTML


def token_label(token: str, longest: int = 14) -> str:
    """`token` for a figure: spaces made visible, and what the fonts cannot draw escaped.

    An empty token, which holds the rest of a character, shows as an ellipsis. To see other scripts, add a font that
    has them to matplotlib's `rcParams["font.family"]`.
    """
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        for family in rcParams["font.family"]
    ]
    label = "".join(
        char
        if char.isprintable() and any(font.get_char_index(ord(char)) for font in fonts)
        else char.encode("unicode_escape").decode()
        for char in token.replace(" ", "\N{MIDDLE DOT}") or "\N{HORIZONTAL ELLIPSIS}"
    )
    return label if len(label) <= longest else label[: longest - 1] + "\N{HORIZONTAL ELLIPSIS}"


def strongest(weights: np.ndarray, count: int = 5) -> list[int]:
    return [int(key) for key in np.argsort(-np.abs(weights), kind="stable")[:count] if abs(weights[key]) >= 0.005]


@dataclass(frozen=True, repr=False, eq=False)
class ShadedText:
    """A text up to a query, its last token, shaded by the square root of the query's weights."""

    tokens: Sequence[str]
    weights: np.ndarray

    def __repr__(self) -> str:
        keys = ", ".join(f"{key:,} {self.tokens[key]!r} {self.weights[key]:.2f}" for key in strongest(self.weights))
        return f"Query {len(self.tokens) - 1:,} {self.tokens[-1]!r}. Strongest keys: {keys or 'none above 0.005'}"

    def _repr_html_(self) -> str:
        # An empty token holds the rest of a character, which takes the shade of its strongest token.
        starts = [index for index, token in enumerate(self.tokens) if token or index == 0]
        high, low = np.maximum.reduceat(self.weights, starts), np.minimum.reduceat(self.weights, starts)
        weights = np.repeat(np.where(high >= -low, high, low), np.diff([*starts, len(self.tokens)]))
        shades = np.sign(weights) * np.floor(SHADES * np.sqrt(np.abs(weights) / max(np.abs(weights).max(), 1e-9)))
        last = starts[-1]
        runs = [
            _shade([token for token, _ in run], shade)
            for shade, run in itertools.groupby(zip(self.tokens[:last], shades, strict=False), key=lambda pair: pair[1])
        ]
        if len(runs) > MAX_RUNS:
            runs = ["<i>[earlier text left out]</i>", *runs[-MAX_RUNS:]]
        query = f'<span style="outline:2px solid #009E73">{_shade(self.tokens[last:], shades[-1])}</span>'
        # In a reversed column the box opens scrolled to its end, where the query is.
        box = "max-height:14em;overflow-y:auto;display:flex;flex-direction:column-reverse"
        style = "white-space:pre-wrap;unicode-bidi:plaintext;font-family:monospace;line-height:1.4"
        text = f'<div style="{style}">{"".join(runs)}{query}</div>'
        return as_plain_text(f'<b>{escape(repr(self))}</b><div style="{box}">{text}</div>')


def _shade(tokens: Sequence[str], shade: float) -> str:
    text = escape("".join(tokens))
    if shade:
        colour = "230,110,0" if shade > 0 else "0,114,178"
        # A line break has no width to shade.
        visible = text.replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n")
        return f'<span style="background:rgba({colour},{0.8 * abs(shade) / SHADES:.2f})">{visible}</span>'
    if len(tokens) <= 3 * CONTEXT:
        return text
    cut = f'<i style="opacity:0.6"> [{len(tokens) - 2 * CONTEXT:,} tokens] </i>'
    return _shade(tokens[:CONTEXT], 0) + cut + _shade(tokens[-CONTEXT:], 0)


@dataclass(frozen=True, repr=False, eq=False)
class Choices:
    """`table` has a row for each new `token`: its `probability`, and its `runners_up` as (token, probability).

    In a notebook it shows as the text, shaded where the model was unsure. Pointing at a token lists its runners-up.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(_describe(*row, separator="  ") for row in self.table.itertuples(index=False))

    def _repr_html_(self) -> str:
        spans = []
        for token, probability, others in self.table.itertuples(index=False):
            title = escape(_describe(token, probability, others, separator="\n")).replace("$", "&#36;")
            style = f"background:rgba(230,110,0,{0.7 * (1 - probability):.2f});border-right:1px solid #8884"
            text = escape(token).replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n")
            spans.append(f'<span title="{title}" style="{style}">{text}</span>')
        text = f'<div style="white-space:pre-wrap;font-family:monospace;line-height:1.6">{"".join(spans)}</div>'
        return as_plain_text(f"<b>Darker tokens were less likely. Point at one for its runners-up.</b>{text}")

    def plot(self, steps: slice = slice(24), *, ax: Axes | None = None) -> Figure:
        """A bar for each of `steps`: the token's probability, and then those of its runners-up."""
        table = self.table.iloc[steps]
        figure, ax = figure_and_axes(ax, 8.0, 1.2 + 0.24 * len(table))
        ax.barh(table.index, table["probability"], color=colour(0), label="generated")
        for step, (_, probability, others) in table.iterrows():
            widths = np.array([share for _, share in others])
            lefts, label = probability + widths.cumsum() - widths, "runners-up" * (step == table.index[0])
            ax.barh(np.full(len(widths), step), widths, left=lefts, color="0.85", edgecolor="white", label=label)
            for (token, width), left in zip(others, lefts, strict=True):
                if (room := int(width * 80)) >= 3:
                    text = token_label(token, room)
                    ax.text(left + width / 2, step, text, ha="center", va="center", size=8, parse_math=False)
        ax.set_yticks(table.index, map(token_label, table["token"]), parse_math=False)
        ax.set(xlim=(0, 1), xlabel="probability", ylabel="generated token", title="Each token and its runners-up")
        ax.margins(y=0.01)
        ax.invert_yaxis()
        legend(ax)
        return figure


def _describe(token: str, probability: float, others: list[tuple[str, float]], *, separator: str) -> str:
    return separator.join(f"{text!r} {share:.1%}" for text, share in [(token, probability), *others])
