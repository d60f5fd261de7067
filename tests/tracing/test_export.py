from dataclasses import replace

import pytest
import torch

import kit
from tests.browser import ExplorerOnPage, offline_page, wait_for
from tests.tiny import tiny_model, tiny_tokenizer, token_ids


@pytest.fixture(scope="module")
def page():
    with offline_page("file:") as page:
        yield page


def opened(page, path):
    page.goto(path.as_uri())
    return ExplorerOnPage(page)


def test_a_long_text_keeps_a_pooled_map_and_the_largest_weights(page, tmp_path):
    trace = kit.trace(tiny_model(), token_ids(1, 2048))
    path = tmp_path / "new" / "long.html"
    assert trace.view(tiny_tokenizer()).to_html(path, heads=[(-1, 2), (0, 1)]) == path
    assert path.stat().st_size < 2e6
    explorer = opened(page, path)
    assert "2 of 8 heads" in explorer.read("status")
    assert "16 largest weights" in explorer.read("status")
    size = "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    assert page.evaluate(size) == [1280, 720]
    explorer.point_at(1500, 500)
    assert "pooled block" in explorer.read("readout")

    key = int(trace.weights(1, 2, 1500).argmax())
    explorer.zoom((key + 0.5) / 2048, 1500.5 / 2048, halvings=3)
    explorer.root.get_by_label("query").fill("1500")
    page.keyboard.press("Enter")
    explorer.settle()
    explorer.root.locator(".kit-strongest > span").first.hover()
    weight = trace.weights(1, 2, 1500, key).item()
    assert explorer.weight_shown() == (1500, key, pytest.approx(weight, rel=1e-4))
    column = explorer.root.locator(".kit-lines .kit-key").bounding_box()
    row = explorer.root.locator(".kit-lines .kit-query").bounding_box()
    page.mouse.move(column["x"] + column["width"] / 2, row["y"] + row["height"] / 2)
    assert explorer.weight_shown()[:2] == (1500, key)

    explorer.root.locator('[data-layer="0"][data-head="0"]').click()
    explorer.settle()
    assert "This head was not saved" in explorer.read("plot")


def test_a_short_change_is_exact_in_every_head_and_markup_stays_text(page, tmp_path):
    markup = ["</script>", "<img src=x onerror=alert(1)>", "<!--", "$x$"]
    tokens = [*markup, "\n", "  ", "注", "", "", " תדר", "&amp;", "\0"]
    model = tiny_model()
    ids = token_ids(1, len(tokens))
    before = kit.trace(model, ids)
    with kit.scale_rope(model, "linear", factor=4):
        after = kit.trace(model, ids)
    view = replace(after.view(before=before), tokens=tokens)
    explorer = opened(page, view.to_html(tmp_path / "change.html"))
    assert explorer.read("text") == "".join(tokens)
    assert not page.locator("img").count()
    assert "8 of 8 heads" in explorer.read("status")

    explorer.root.locator('[data-layer="0"][data-head="0"]').click()
    for key in ("ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    explorer.settle()
    change = after.weights(1, 1) - before.weights(1, 1)
    for extreme, channel in ((change.argmax(), 0), (change.argmin(), 2)):
        query, key = map(int, torch.unravel_index(extreme, change.shape))
        explorer.point_at(query, key)
        weight = change[query, key].item()
        assert explorer.weight_shown() == (query, key, pytest.approx(weight, rel=1e-4))
        colour = explorer.colour_at((key + 0.5) / len(tokens), (query + 0.5) / len(tokens))
        assert colour[channel] == max(colour)  # red for a rise, and blue for a fall

    explorer.root.get_by_label("score").select_option("previous")
    explorer.root.locator('[data-layer="1"][data-head="2"]').hover()
    score = (after.head_scores() - before.head_scores())["previous"][6]
    assert float(explorer.read("readout").split()[-1]) == pytest.approx(score, rel=0.01)
    page.emulate_media(color_scheme="dark")
    wait_for(lambda: max(explorer.colour_at(0.9, 0.1)) < 30)


def test_an_explorer_follows_a_theme_that_changed_while_it_was_out_of_the_page(page, tmp_path):
    page.emulate_media(color_scheme="light")
    view = kit.trace(tiny_model(), token_ids(1, 20)).view()
    explorer = opened(page, view.to_html(tmp_path / "moved.html"))
    assert explorer.colour_at(0.9, 0.1) == [222] * 3
    root = explorer.root.element_handle()
    parent = explorer.root.evaluate_handle("root => root.parentNode")
    root.evaluate("root => { root.remove(); root.ariaBusy = true; }")
    page.emulate_media(color_scheme="dark")
    wait_for(lambda: root.get_attribute("aria-busy") == "false", 30)
    parent.evaluate("(parent, root) => parent.append(root)", root)
    wait_for(lambda: explorer.colour_at(0.9, 0.1) == [58] * 3, 30)


@pytest.mark.parametrize(
    ("heads", "named"),
    [
        ([], "pairs"),
        ("all", "pairs"),
        ([1, 2, 3], "pairs"),
        ([(0, 0)], "not layer 0"),
        ((1, 4), "head"),
    ],
)
def test_bad_heads_leave_the_old_file(tmp_path, heads, named):
    path = tmp_path / "old.html"
    path.write_text("old")
    with pytest.raises(kit.KitError, match=named):
        kit.trace(tiny_model(), [1, 2], layers=1).view().to_html(path, heads)
    assert path.read_text() == "old"
