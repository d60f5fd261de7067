"""The figure of a sparse attention mask."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kit.views.canvas import colour, figure_and_axes, legend


def plot_shifted_mask(mask: np.ndarray, *, ax: Axes | None = None) -> Figure:
    """`mask` is bool [2, queries, keys], for the lower and the upper half of the heads."""
    figure, ax = figure_and_axes(ax, 6.4, 4.0)
    shades = {"skipped": "0.88", "lower half of the heads": colour(5), "upper half": colour(4), "all heads": colour(2)}
    kinds = np.ma.masked_array(mask[0] + 2 * mask[1], ~np.tri(mask.shape[1], dtype=bool))
    ax.imshow(kinds, cmap=ListedColormap(list(shades.values())), vmin=-0.5, vmax=3.5, interpolation="nearest")
    ax.set(xlabel="key position", ylabel="query position", title="Who sees which key")
    handles = [Patch(color=shade, label=label) for label, shade in shades.items()]
    legend(ax, handles=handles[::-1], loc="upper right")
    return figure
