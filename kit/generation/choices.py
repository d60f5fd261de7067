"""How sure a model was of each token that it generated, as shaded text and as a figure."""

from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display.figures import colour, figure_and_axes, legend
from kit.display.shaded_text import token_label
from kit.display.summaries import as_plain_text

LINE_BREAK = "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n"
CHARACTERS_ACROSS = 80  # that fit into a bar of probability 1


class Choice(NamedTuple):
    token: str
    probability: float
    runners_up: list[tuple[str, float]]


@dataclass(frozen=True, repr=False, eq=False)
class Choices:
    """`table` has a row for each new `token`, with its `probability` and its `runners_up`.

    A runner-up is a pair of a token and its probability. In a notebook the result shows as the
    text, shaded where the model was unsure. Pointing at a token lists its runners-up.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        choices = self.table.itertuples(index=False)
        return "\n".join("  ".join(_candidates(choice)) for choice in choices)

    def _repr_html_(self) -> str:
        spans = "".join(map(_shaded, self.table.itertuples(index=False)))
        style = "white-space:pre-wrap;font-family:monospace;line-height:1.6"
        return as_plain_text(
            "<b>Darker tokens were less likely. Point at one for its runners-up.</b>"
            f'<div style="{style}">{spans}</div>'
        )

    def plot(self, steps: slice = slice(24), *, ax: Axes | None = None) -> Figure:
        """A bar for each of `steps`: the token's probability, and then those of its runners-up."""
        table = self.table.iloc[steps]
        figure, ax = figure_and_axes(ax, 8.0, 1.2 + 0.24 * len(table))
        ax.barh(table.index, table["probability"], color=colour(0), label="generated")
        for step, choice in zip(table.index, table.itertuples(index=False), strict=True):
            _draw_runners_up(ax, step, choice, in_legend=step == table.index[0])
        ax.set_yticks(table.index, map(token_label, table["token"]), parse_math=False)
        ax.set_title("Each token and its runners-up")
        ax.set(xlim=(0, 1), xlabel="probability", ylabel="generated token")
        ax.margins(y=0.01)
        ax.invert_yaxis()
        legend(ax)
        return figure


def _draw_runners_up(ax: Axes, step: int, choice: Choice, *, in_legend: bool) -> None:
    lefts = []
    left = choice.probability
    for token, width in choice.runners_up:
        room = int(width * CHARACTERS_ACROSS)
        if room >= 3:
            text = token_label(token, room)
            middle = left + width / 2
            ax.text(middle, step, text, ha="center", va="center", size=8, parse_math=False)
        lefts.append(left)
        left += width
    widths = [width for _, width in choice.runners_up]
    label = "runners-up" if in_legend else ""
    ax.barh([step] * len(widths), widths, left=lefts, color="0.85", edgecolor="white", label=label)


def _shaded(choice: Choice) -> str:
    # `as_plain_text` wraps each dollar sign in a tag, which an attribute cannot hold.
    title = escape("\n".join(_candidates(choice))).replace("$", "&#36;")
    opacity = 0.7 * (1 - choice.probability)
    style = f"background:rgba(230,110,0,{opacity:.2f});border-right:1px solid #8884"
    text = escape(choice.token).replace("\n", LINE_BREAK)
    return f'<span title="{title}" style="{style}">{text}</span>'


def _candidates(choice: Choice) -> list[str]:
    """The chosen token and then its runners-up, each with its probability."""
    ranked = [(choice.token, choice.probability), *choice.runners_up]
    return [f"{token!r} {probability:.1%}" for token, probability in ranked]
