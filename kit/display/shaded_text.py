"""Tokens as labels and as shaded text. Whatever they hold stays text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from matplotlib import font_manager, rcParams

from kit.display.summaries import as_plain_text

SHADES = 10
CONTEXT = 12  # unshaded tokens kept on each side of a cut
MAX_RUNS = 8000  # about 1 MB of HTML
LEAST_NAMED = 0.005  # a smaller weight would print as 0.00
ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
TEXT_STYLE = "white-space:pre-wrap;unicode-bidi:plaintext;font-family:monospace;line-height:1.4"
# In a reversed column the box opens scrolled to its end, where the query is.
BOX_STYLE = "max-height:36em;overflow-y:auto;display:flex;flex-direction:column-reverse"


def token_label(token: str, longest: int = 14) -> str:
    """`token` for a figure: spaces made visible, and what the fonts cannot draw escaped.

    An empty token, which holds the rest of a character, shows as an ellipsis. To see other scripts,
    add a font that has them to matplotlib's `rcParams["font.family"]`.
    """
    if not token:
        return ELLIPSIS
    label = "".join(map(_drawable, token.replace(" ", "\N{MIDDLE DOT}")))
    return label if len(label) <= longest else label[: longest - 1] + ELLIPSIS


def _drawable(char: str) -> str:
    """`char` if one of matplotlib's fonts can draw it, or else its escape."""
    if char.isprintable():
        for family in rcParams["font.family"]:
            path = font_manager.findfont(font_manager.FontProperties(family=[family]))
            if font_manager.get_font(path).get_char_index(ord(char)):
                return char
    return char.encode("unicode_escape").decode()


def strongest(weights: np.ndarray, count: int = 5) -> list[int]:
    """The keys of the largest weights of either sign, the largest first."""
    sizes = np.abs(weights)
    keys = np.argsort(-sizes, kind="stable")[:count]
    return [int(key) for key in keys if sizes[key] >= LEAST_NAMED]


def extremes(values: np.ndarray, starts: Sequence[int]) -> np.ndarray:
    """The value of largest magnitude in each run of the last axis. The runs begin at `starts`."""
    high = np.maximum.reduceat(values, starts, axis=-1)
    low = np.minimum.reduceat(values, starts, axis=-1)
    return np.where(high >= -low, high, low)


@dataclass(frozen=True, repr=False, eq=False)
class ShadedText:
    """A text up to a query, its last token, shaded by the square root of the query's weights."""

    tokens: Sequence[str]
    weights: np.ndarray

    def __repr__(self) -> str:
        keys = strongest(self.weights)
        named = [f"{key:,} {self.tokens[key]!r} {self.weights[key]:.2f}" for key in keys]
        listing = ", ".join(named) if named else f"none above {LEAST_NAMED}"
        return f"Query {len(self.tokens) - 1:,} {self.tokens[-1]!r}. Strongest keys: {listing}"

    def _repr_html_(self) -> str:
        # An empty token holds the rest of a character, so no character starts there.
        starts = [index for index, token in enumerate(self.tokens) if token or index == 0]
        shades = self._shades(starts)
        query_start = starts[-1]
        runs = []
        for shade, indices in itertools.groupby(range(query_start), key=shades.__getitem__):
            runs.append(_shaded_run([self.tokens[index] for index in indices], shade))
        if len(runs) > MAX_RUNS:
            runs = ["<i>[earlier text left out]</i>", *runs[-MAX_RUNS:]]
        query = _shaded_run(self.tokens[query_start:], shades[-1])
        runs.append(f'<span style="outline:2px solid #009E73">{query}</span>')
        text = f'<div style="{TEXT_STYLE}">{"".join(runs)}</div>'
        return as_plain_text(f'<b>{escape(repr(self))}</b><div style="{BOX_STYLE}">{text}</div>')

    def _shades(self, starts: list[int]) -> np.ndarray:
        """From -SHADES to SHADES for each token. A character takes that of its strongest token."""
        lengths = np.diff([*starts, len(self.tokens)])
        weights = np.repeat(extremes(self.weights, starts), lengths)
        sizes = np.abs(weights)
        shares = sizes / max(sizes.max(), 1e-9)
        return np.sign(weights) * np.floor(SHADES * np.sqrt(shares))


def _shaded_run(tokens: Sequence[str], shade: float) -> str:
    text = escape("".join(tokens))
    if shade:
        colour = "230,110,0" if shade > 0 else "0,114,178"
        opacity = 0.8 * abs(shade) / SHADES
        # A line break has no width to shade.
        visible = text.replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n")
        return f'<span style="background:rgba({colour},{opacity:.2f})">{visible}</span>'
    if len(tokens) <= 3 * CONTEXT:
        return text
    cut = f'<i style="opacity:0.6"> [{len(tokens) - 2 * CONTEXT:,} tokens] </i>'
    return _shaded_run(tokens[:CONTEXT], 0) + cut + _shaded_run(tokens[-CONTEXT:], 0)
