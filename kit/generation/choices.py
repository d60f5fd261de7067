"""How sure a model was of each token that it generated, as shaded text and as a figure."""

from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display.figures import colour, figure_and_axes, legend
from kit.display.shaded_text import token_label
from kit.display.summaries import as_plain_text


@dataclass(frozen=True, repr=False, eq=False)
class Choices:
    """`table` has a row for each new `token`: its `probability`, and its `runners_up` as (token, probability).

    In a notebook it shows as the text, shaded where the model was unsure. Pointing at a token lists its runners-up.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(
            _describe(*row, separator="  ") for row in self.table.itertuples(index=False)
        )

    def _repr_html_(self) -> str:
        spans = []
        for token, probability, others in self.table.itertuples(index=False):
            title = escape(_describe(token, probability, others, separator="\n")).replace(
                "$", "&#36;"
            )
            style = f"background:rgba(230,110,0,{0.7 * (1 - probability):.2f});border-right:1px solid #8884"
            text = escape(token).replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n")
            spans.append(f'<span title="{title}" style="{style}">{text}</span>')
        text = f'<div style="white-space:pre-wrap;font-family:monospace;line-height:1.6">{"".join(spans)}</div>'
        return as_plain_text(
            f"<b>Darker tokens were less likely. Point at one for its runners-up.</b>{text}"
        )

    def plot(self, steps: slice = slice(24), *, ax: Axes | None = None) -> Figure:
        """A bar for each of `steps`: the token's probability, and then those of its runners-up."""
        table = self.table.iloc[steps]
        figure, ax = figure_and_axes(ax, 8.0, 1.2 + 0.24 * len(table))
        ax.barh(table.index, table["probability"], color=colour(0), label="generated")
        for step, (_, probability, others) in table.iterrows():
            widths = np.array([share for _, share in others])
            lefts, label = (
                probability + widths.cumsum() - widths,
                "runners-up" * (step == table.index[0]),
            )
            ax.barh(
                np.full(len(widths), step),
                widths,
                left=lefts,
                color="0.85",
                edgecolor="white",
                label=label,
            )
            for (token, width), left in zip(others, lefts, strict=True):
                if (room := int(width * 80)) >= 3:
                    text = token_label(token, room)
                    ax.text(
                        left + width / 2,
                        step,
                        text,
                        ha="center",
                        va="center",
                        size=8,
                        parse_math=False,
                    )
        ax.set_yticks(table.index, map(token_label, table["token"]), parse_math=False)
        ax.set(
            xlim=(0, 1),
            xlabel="probability",
            ylabel="generated token",
            title="Each token and its runners-up",
        )
        ax.margins(y=0.01)
        ax.invert_yaxis()
        legend(ax)
        return figure


def _describe(
    token: str, probability: float, others: list[tuple[str, float]], *, separator: str
) -> str:
    return separator.join(
        f"{text!r} {share:.1%}" for text, share in [(token, probability), *others]
    )
