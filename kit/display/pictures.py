"""The pictures that stand for widgets in a saved notebook."""

import io
from collections.abc import Sequence

from PIL import Image

from kit.display.figures import DPI, as_png, new_figure

PICTURE_WIDTH = 811  # Styles know these pictures by this width, since an output can have no class.


def text_picture(text: str) -> bytes:
    height = 0.2 + 0.145 * len(text.splitlines())
    figure = new_figure(PICTURE_WIDTH / DPI, height)
    figure.text(0.01, 0.5, text, family="monospace", fontsize=8, va="center", parse_math=False)
    return as_png(figure)


def stacked(pictures: Sequence[bytes]) -> bytes:
    """PNGs as one, from top to bottom."""
    images = [Image.open(io.BytesIO(picture)) for picture in pictures]
    width = max(image.width for image in images)
    height = sum(image.height for image in images)
    whole = Image.new("RGB", (width, height), "white")
    top = 0
    for image in images:
        whole.paste(image, (0, top))
        top += image.height
    buffer = io.BytesIO()
    whole.save(buffer, "png")
    return buffer.getvalue()
