"""The pictures that stand for widgets in a saved notebook."""

import io
import itertools
from collections.abc import Sequence

from PIL import Image

from kit.display.figures import as_png, new_figure

PICTURE_WIDTH = 811  # Styles know these pictures by this width, since an output can have no class.


def text_picture(text: str) -> bytes:
    figure = new_figure(PICTURE_WIDTH / 90, 0.2 + 0.145 * len(text.splitlines()))
    figure.text(0.01, 0.5, text, family="monospace", fontsize=8, va="center", parse_math=False)
    return as_png(figure)


def stacked(pictures: Sequence[bytes]) -> bytes:
    """PNGs as one, from top to bottom."""
    images = [Image.open(io.BytesIO(picture)) for picture in pictures]
    whole = Image.new(
        "RGB",
        (max(image.width for image in images), sum(image.height for image in images)),
        "white",
    )
    for image, top in zip(
        images, itertools.accumulate((image.height for image in images), initial=0), strict=False
    ):
        whole.paste(image, (0, top))
    whole.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
