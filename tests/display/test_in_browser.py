import json
import re

import pytest

import kit
from kit.display.saved_notebook import STATE, VIEW
from tests.browser import ExplorerOnPage, running_in_lab, wait_for, wait_for_kernel, write_notebook
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

pytest.importorskip("triton")
pytestmark = pytest.mark.jupyter

TEXT = "注意 </script><b>$x$</b>\n\n   תדר 😀"
CELLS = [
    "import kit\nfrom tests.tiny import *\n"
    "model, ids = tiny_model(max_position_embeddings=100), token_ids(1, 1000)",
    "kit.trace(model, ids).view(tiny_tokenizer()).explore()",
    f"kit.trace(model, tiny_tokenizer()({TEXT!r})).view(tiny_tokenizer()).explore()",
    "kit.rope_lab(model, ids[:, :400])",
    "kit.estimate_memory().explore()",
    "with kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 99):\n"
    "    result = kit.attribute(model, ids)\nresult.view(tiny_tokenizer()).explore()",
    "kit.workbench.edit('rope')",
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_notebook(tmp_path_factory.mktemp("lab") / "widgets.ipynb", CELLS)


@pytest.fixture(scope="module")
def page(path):
    with running_in_lab(path) as page:
        page.locator(".kit-explorer").first.wait_for()
        wait_for_kernel(page)
        yield page


@pytest.fixture(scope="module")
def trace():
    return kit.trace(tiny_model(max_position_embeddings=100), token_ids(1, 1000))


def assert_shows_exact_weight(explorer, trace, layer, head):
    explorer.point(0.3, 0.6)
    query, key, weight = explorer.weight_shown()
    assert 0 < weight == pytest.approx(trace.weights(layer, head, query, key).item(), rel=1e-3)


def run_command(page, name, arguments=None):
    script = "async ([name, args]) => void await jupyterapp.commands.execute(name, args)"
    page.evaluate(script, [name, arguments or {}])


def test_the_explorer(page, trace):
    explorer = ExplorerOnPage(page)
    size = explorer.root.bounding_box()
    assert size["height"] < 580
    assert size["x"] + size["width"] < 1280

    explorer.root.locator('[data-layer="1"][data-head="3"]').click()
    page.keyboard.press("ArrowLeft")
    explorer.settle()
    explorer.point_at(602, 302)
    pattern = r"block of queries (.+) to (.+) and keys (.+) to (.+), max (.+)"
    *ends, largest = re.search(pattern, explorer.read("readout")).groups()
    top, bottom, left, right = map(int, ends)
    block = trace.weights(1, 2, slice(top, bottom + 1), slice(left, right + 1))
    assert block.shape == (4, 4)
    assert float(largest) == pytest.approx(block.max().item(), rel=0.06)

    explorer.zoom(0.25, 0.75, halvings=5)
    assert_shows_exact_weight(explorer, trace, 1, 2)
    assert explorer.root.locator(".kit-rows .kit-word").count() in (31, 32)
    (top, _), (left, _) = explorer.in_view()
    explorer.point(0.75, 0.5)
    page.mouse.down()
    page.mouse.move(*explorer.point(0.25, 0.5))
    page.mouse.up()
    explorer.settle()
    assert explorer.in_view()[0][0] == top
    assert explorer.in_view()[1][0] - left in (15, 16)

    page.mouse.click(*explorer.point(0.3, 0.6))
    explorer.settle()
    query, key, _ = explorer.weight_shown()
    strongest = explorer.root.locator(".kit-strongest > span").first
    assert int(strongest.get_attribute("data-key")) == trace.weights(1, 2, query).argmax()
    explorer.root.locator(".kit-text .kit-query").hover()
    assert explorer.weight_shown()[0] == query
    nearby = ", ".join(f'.kit-text [data-key="{key + by}"]' for by in range(4))
    explorer.root.locator(nearby).first.hover()
    _, key, weight = explorer.weight_shown()
    assert weight == pytest.approx(trace.weights(1, 2, query, key).item(), rel=1e-3)
    column = explorer.root.locator(".kit-key").bounding_box()
    page.mouse.move(column["x"] + column["width"] / 2, column["y"] + 50)
    assert explorer.weight_shown()[1] == key

    other = ExplorerOnPage(page, 1)
    assert other.read("text") == TEXT
    assert "layer 0, head 0" in other.read("map .kit-title")
    assert other.colour_at(0.9, 0.1) == [222] * 3
    run_command(page, "apputils:change-theme", {"theme": "JupyterLab Dark"})
    wait_for(lambda: other.colour_at(0.9, 0.1) == [58] * 3)
    page.locator("#jupyterlab-splash").wait_for(state="detached")


def test_keys_search_and_hidden_cells_in_a_view_of_effects(page):
    model = tiny_model(max_position_embeddings=100)
    ids = token_ids(1, 1000)
    with kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 99):
        result = kit.attribute(model, ids)
    layer, head, query, key = result.edges(1).iloc[:, :4].to_numpy()[0].tolist()
    explorer = ExplorerOnPage(page, 2)
    assert f"layer {layer}, head {head}" in explorer.read("map .kit-title")
    assert "edit_attention" in explorer.read("caption")
    assert "writes" in explorer.read("reader .kit-title")
    explorer.point_at(query, key)
    on_map = explorer.read("readout")
    effect = result.effects(layer, head, query, key).item()
    assert explorer.number_shown() == pytest.approx(effect, rel=1e-3)
    explorer.root.locator(".kit-strongest > span").first.hover()
    assert explorer.read("readout") == on_map

    explorer.root.get_by_label("score").select_option("query on key")
    explorer.settle()
    explorer.root.locator('[data-layer="0"][data-head="1"]').hover()
    effect = result.effects(0, 1, query, key).item()
    assert explorer.number_shown() == pytest.approx(effect, rel=0.01)
    explorer.root.get_by_label("shade by").select_option("column")
    explorer.settle()
    strongest = explorer.root.locator(".kit-strongest > span").first.get_attribute("data-key")
    assert int(strongest) == result.effects(layer, head, cols=key).abs().argmax()

    explorer.root.get_by_label("query", exact=True).fill("500")
    page.keyboard.press("Enter")
    wait_for(lambda: explorer.in_view()[0] == [484, 515], 30)
    text = tiny_tokenizer().decode(ids[0, :300])
    word = re.search("[a-z]{2}", text)[0]
    explorer.root.get_by_label("find text").fill(word)
    page.keyboard.press("Enter")
    wait_for(lambda: explorer.in_view()[1][1] < 330, 30)
    explorer.settle()
    explorer.point(0.5, 0.5)
    assert explorer.read("readout").endswith("hidden from this query")
    assert explorer.colour_at(0.5, 0.5) == [58] * 3


def test_the_page_keeps_its_wheel_and_its_shortcuts_and_a_rerun_leaves_nothing(page, path):
    explorer = ExplorerOnPage(page, 1)
    explorer.point(0.5, 0.5)
    top = explorer.root.bounding_box()["y"]
    page.mouse.wheel(0, 60)
    wait_for(lambda: explorer.root.bounding_box()["y"] < top - 30, 30)
    runs = "jupyterapp.shell.currentWidget.model.cells.get(2).executionCount"
    sizes = []
    for _ in range(2):
        count = page.evaluate(runs)
        page.mouse.click(*ExplorerOnPage(page, 1).point(0.5, 0.7))
        page.keyboard.press("Shift+Enter")
        page.wait_for_function(f"{runs} > {count}")
        wait_for(lambda: page.locator(".kit-explorer").count() == 3)
        saved_at = path.stat().st_mtime
        page.mouse.click(*ExplorerOnPage(page, 1).point(0.5, 0.7))
        page.keyboard.press("Control+s")
        # Asking for the title lets the page run.
        wait_for(lambda saved_at=saved_at: page.title() and path.stat().st_mtime > saved_at, 60)
        page.wait_for_function("!jupyterapp.shell.currentWidget.model.dirty")
        sizes.append(path.stat().st_size)
    assert sizes[-1] < 1.01 * sizes[0]
    code = """
        import gc
        explorers = [x for x in gc.get_objects() if type(x).__name__ == "Explorer"]
        assert sum(x.comm is not None for x in explorers) == 3
    """
    run_in_kernel = """async (code) => {
        const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
        return (await kernel.requestExecute({ code }).done).content.status;
    }"""
    assert page.evaluate(run_in_kernel, code) == "ok"


def test_the_other_widgets(page):
    page.set_viewport_size({"width": 1400, "height": 4000})
    analytic, measured = (page.locator("img.widget-image").nth(index) for index in (0, 1))
    before = analytic.screenshot()
    page.get_by_label("kind").select_option("linear")
    wait_for(lambda: analytic.screenshot() != before, 30)
    assert not measured.is_visible()
    page.get_by_role("button", name="measure").click()
    wait_for(lambda: measured.is_visible() and measured.evaluate("image => image.naturalWidth"), 30)

    bars = page.locator("img.widget-image:visible").nth(2)
    before = bars.screenshot()
    page.get_by_label("weights").select_option("int4")
    wait_for(lambda: bars.screenshot() != before, 30)

    # `edit` has put a kernel's source into a new last cell, which runs as it is.
    page.locator(".jp-Cell .cm-content").filter(has_text="def rope_kernel").click()
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("\nworkbench.check_rope(my_rope)")
    page.keyboard.press("Control+Enter")
    page.get_by_text("edited rope passed all").wait_for(timeout=60_000)


def test_the_saved_notebook_shows_the_same_view(page, path, trace):
    def assert_shown(page):
        explorer = ExplorerOnPage(page)
        assert explorer.in_view() == region
        assert_shows_exact_weight(explorer, trace, 1, 2)
        assert ExplorerOnPage(page, 1).read("text") == TEXT
        assert page.locator(".kit-explorer:visible").count() == 3
        assert not page.get_by_text("model not found").count()
        # The query is the text's last token, so the text has scrolled to it.
        wait_for(lambda: explorer.root.locator(".kit-text").evaluate("text => text.scrollTop"), 30)

    explorer = ExplorerOnPage(page)
    explorer.root.get_by_label("layer").select_option("1")
    explorer.root.get_by_label("head").select_option("2")
    explorer.root.get_by_role("button", name="reset").click()
    wait_for(lambda: explorer.in_view() == [[0, 999], [0, 999]])
    explorer.zoom(0.25, 0.75, halvings=4)
    region = explorer.in_view()
    run_command(page, "docmanager:save")
    saved = json.loads(path.read_text())
    widget = saved["cells"][1]["outputs"][0]["data"][VIEW]["model_id"]
    assert widget in saved["metadata"]["widgets"][STATE]["state"]

    exported = page.context.browser.new_page()
    # An export asks the internet for MathJax and widgets.
    exported.route("**/*", lambda route: route.abort())
    exported.set_content(pytest.importorskip("nbconvert").HTMLExporter().from_filename(path)[0])
    assert_shown(exported)
    exported.close()

    # With no kernel, only the two panels wait for one, each above its picture.
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    no_kernel = {"shouldStart": False, "canStart": False}
    run_command(page, "docmanager:open", {"path": path.name, "kernelPreference": no_kernel})
    page.locator(".kit-explorer").nth(2).wait_for(state="attached")
    assert_shown(page)
    assert page.locator(".lm-Panel:visible:text-is('Loading widget...')").count() == 2

    # With a new kernel, JupyterLab restores the widgets. The next save drops their state, and they
    # must still show.
    for save_again in (False, True):
        if save_again:
            run_command(page, "docmanager:save")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.reload()
        wait_for_kernel(page)
        explorers = 3 if save_again else 6  # the copies, and before that save the live ones too
        page.locator(".kit-explorer").nth(explorers - 1).wait_for(state="attached")
        page.locator("img:visible").last.wait_for()
        assert_shown(page)
        pictures_of_panels = page.locator('img[width="811"]:visible').count()
        assert pictures_of_panels == (2 if save_again else 0)
        assert "kit.scale_rope(model" in path.read_text()
    assert VIEW not in path.read_text()
