import pytest

from kit.views.explorer import HEADS, MAP
from tests.browser import running_in_lab, wait_for

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("triton")

CELLS = [
    "import kit\nfrom tests.tiny import *\nmodel, ids = tiny_model(max_position_embeddings=100), token_ids(1, 400)",
    "kit.trace(model, ids).view(tiny_tokenizer()).explore()",
    "kit.rope_lab(model, ids)",
    "kit.estimate_memory().explore()",
    "kit.workbench.edit('rope')",
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("lab") / "widgets.ipynb"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)), metadata=kernel), path)
    with running_in_lab(path) as page:
        page.get_by_role("button", name="measure").wait_for()
        yield page


def map_pixels(canvas):
    """A checksum of the inside of the map alone, so that a new title or outline does not count as a change."""
    return canvas.evaluate(
        """(c, [x, y, w, h]) => c.getContext("2d")
            .getImageData(c.width * x, c.height * (1.05 - y - h), c.width * w, c.height * (h - 0.1))
            .data.reduce((sum, value) => (sum * 31 + value) % 1e9, 0)""",
        MAP,
    )


def point_in(canvas, axes, across, down):
    box, (left, bottom, width, height) = canvas.bounding_box(), axes
    return box["x"] + box["width"] * (left + across * width), box["y"] + box["height"] * (
        1 - bottom - height * (1 - down)
    )


@pytest.mark.jupyter
def test_the_widgets_in_jupyterlab(page):
    canvas = page.locator(".jupyter-matplotlib-canvas-div canvas").first
    canvas.scroll_into_view_if_needed()
    wait_for(lambda: canvas.evaluate("c => c.width * c.height"))  # it has no size until the kernel sends one
    seen = {wait_for(lambda: map_pixels(canvas))}

    def picture_changes():
        wait_for(lambda: map_pixels(canvas) not in seen, 30)
        page.wait_for_timeout(1000)
        seen.add(map_pixels(canvas))

    page.wait_for_timeout(1000)
    seen.add(map_pixels(canvas))
    page.mouse.click(*point_in(canvas, HEADS, 0.9, 0.75))
    picture_changes()
    assert [page.get_by_label(name, exact=True).input_value() for name in ("layer", "head")] == ["1", "3"]
    page.get_by_label("head", exact=True).select_option("2")
    picture_changes()

    page.mouse.move(*point_in(canvas, MAP, 0.25, 0.5))
    page.mouse.down()
    page.mouse.move(*point_in(canvas, MAP, 0.5, 0.75), steps=3)
    page.mouse.up()
    picture_changes()
    page.get_by_role("button", name="zoom in").click()
    picture_changes()
    page.mouse.click(*point_in(canvas, MAP, 0.5, 0.5))
    page.get_by_text("Strongest keys").filter(has_text="Query 2").wait_for()

    analytic, measured = (page.locator("img.widget-image").nth(index) for index in (0, 1))
    before = analytic.screenshot()
    page.get_by_label("kind").select_option("linear")
    wait_for(lambda: analytic.screenshot() != before, 30)
    assert not measured.is_visible()
    page.get_by_role("button", name="measure").click()
    wait_for(lambda: measured.is_visible() and measured.evaluate("image => image.naturalWidth"), 30)

    bars = page.locator("img.widget-image").nth(2)
    before = bars.screenshot()
    page.get_by_label("weights").select_option("int4")
    wait_for(lambda: bars.screenshot() != before, 30)

    # `edit` has put a kernel's source into a new last cell, which runs as it is.
    page.locator(".jp-Cell .cm-content").filter(has_text="def rope_kernel").click()
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("\nworkbench.check_rope(my_rope)")
    page.keyboard.press("Control+Enter")
    page.get_by_text("edited rope passed all").wait_for(timeout=60_000)
