"""Tokens as labels and as shaded text, for attention and for a generation's choices. Whatever they hold stays text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from matplotlib import font_manager, rcParams

from kit.display.summaries import as_plain_text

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
    return [
        int(key)
        for key in np.argsort(-np.abs(weights), kind="stable")[:count]
        if abs(weights[key]) >= 0.005
    ]


@dataclass(frozen=True, repr=False, eq=False)
class ShadedText:
    """A text up to a query, its last token, shaded by the square root of the query's weights."""

    tokens: Sequence[str]
    weights: np.ndarray

    def __repr__(self) -> str:
        keys = ", ".join(
            f"{key:,} {self.tokens[key]!r} {self.weights[key]:.2f}"
            for key in strongest(self.weights)
        )
        return f"Query {len(self.tokens) - 1:,} {self.tokens[-1]!r}. Strongest keys: {keys or 'none above 0.005'}"

    def _repr_html_(self) -> str:
        # An empty token holds the rest of a character, which takes the shade of its strongest token.
        starts = [index for index, token in enumerate(self.tokens) if token or index == 0]
        high, low = (
            np.maximum.reduceat(self.weights, starts),
            np.minimum.reduceat(self.weights, starts),
        )
        weights = np.repeat(np.where(high >= -low, high, low), np.diff([*starts, len(self.tokens)]))
        shades = np.sign(weights) * np.floor(
            SHADES * np.sqrt(np.abs(weights) / max(np.abs(weights).max(), 1e-9))
        )
        last = starts[-1]
        runs = [
            _shade([token for token, _ in run], shade)
            for shade, run in itertools.groupby(
                zip(self.tokens[:last], shades, strict=False), key=lambda pair: pair[1]
            )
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
