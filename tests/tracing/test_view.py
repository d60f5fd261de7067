import io
from dataclasses import replace
from html import escape

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import kit
from kit.attention.call import AttentionCall, Part
from kit.display.figures import as_png
from kit.display.shaded_text import ShadedText, token_label
from kit.tracing.result import Trace
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MARKUP = ["<script>", "$x$", r"$\frac$"]
ODD_TOKENS = [*MARKUP, "\n", "你好", "\N{REPLACEMENT CHARACTER}", "\0", "_a", " &amp;", ""]


@pytest.fixture(scope="module")
def trace():
    return kit.trace(tiny_model(), token_ids(1, 300))


@pytest.fixture(scope="module")
def long_view():
    """8,192 tokens of flat attention, but for query 7,000, which attends to key 3,001."""
    q, k = torch.zeros(2, 1, 1, 8192, 2)
    q[0, 0, 7000, 0] = k[0, 0, 3001, 0] = 9
    ids = torch.arange(8192)[None]
    return Trace(ids, ids >= 0, ids, {0: AttentionCall((Part(q, k),), k, 1.0)}, 1, {}).view()


def test_one_strong_cell_stays_visible_when_zoomed_out(long_view):
    figure = long_view.plot_map(0, 0)
    png = as_png(figure)
    pixels = matplotlib.image.imread(io.BytesIO(png))
    x, y = figure.axes[0].transData.transform((3001, 7000)).round().astype(int)
    assert pixels[-y - 3 : -y + 3, x - 3 : x + 3, :3].sum(axis=-1).min() < 0.1
    assert len(png) + len(long_view.shade(0, 0, 8191)._repr_html_()) < 2e6


def test_shaded_text_stays_small_at_its_worst():
    assert len(ShadedText(["<word>"] * 131_072, np.arange(131_072) % 2 * 1e-5)._repr_html_()) < 2e6


def test_zoomed_values_are_exact_and_labelled(trace):
    view = trace.view(tiny_tokenizer())
    ax = Figure().add_subplot()
    assert view.plot_map(1, 2, slice(200, 220), slice(190, 215), log=False, ax=ax) is ax.figure
    exact = trace.weights(1, 2, slice(200, 220), slice(190, 215))
    assert np.array_equal(ax.images[0].get_array(), exact)
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert labels == [token_label(token) for token in view.tokens[190:215]]


@pytest.mark.parametrize("query", [2, -1])
def test_odd_tokens_stay_text(query):
    view = replace(kit.trace(tiny_model(), token_ids(1, len(ODD_TOKENS))).view(), tokens=ODD_TOKENS)
    for figure in (view.plot_map(0, 0, log=True), view.plot_query(0, 0, query)):
        assert as_png(figure)  # mathtext would raise here, and a missing glyph would warn
    html = view.shade(0, 0, query)._repr_html_()
    assert "<script>" not in html
    assert escape("<script>") in html
    assert "$x$" not in html


def test_a_change_is_after_minus_before():
    model = tiny_model()
    ids = token_ids(1, 30)
    before = kit.trace(model, ids)
    with kit.ablate_heads(model, [(0, 0)]):
        after = kit.trace(model, ids)
    view = after.view(before=before)
    drawn = view.plot_map(1, 1).axes[0].images[0].get_array()
    assert np.array_equal(drawn, after.weights(1, 1) - before.weights(1, 1))
    grid = view.plot_heads("previous").axes[0].images[0].get_array()
    assert not grid[0].any()
    assert grid[1].all()
    explorer = view.explore(1, 1)
    explorer.side.value = "before"
    assert np.array_equal(explorer.figure.axes[2].images[0].get_array(), before.weights(1, 1))


def test_a_character_takes_the_shade_of_its_strongest_token():
    html = ShadedText(["注", "", "", " a", "意", ""], np.array([0, 0, 1, 0, 0, 0.0]))._repr_html_()
    assert '0.80)">注</span> a<span style="outline:2px solid #009E73">意</span>' in html


def test_figures_mark_the_trained_length_and_name_the_keys_that_receive_most(trace):
    view = trace.view()
    for figure in (view.plot_map(0, 0), view.plot_query(0, 0, -1), view.plot_received()):
        ax = figure.axes[0]
        assert [text.get_text() for text in ax.texts] == ["trained length"]
        assert [15.5, 15.5] in [list(line.get_xdata()) for line in ax.lines]
    ax = view.plot_received(-1).axes[0]
    table = trace.received().loc[1]
    top_key = ax.get_legend().get_texts()[0].get_text()
    assert top_key.endswith(f" at {table.mean().idxmax()}: {table.mean().max():.3g}")
    assert np.allclose(ax.images[0].get_array(), table, atol=table.max(axis=None) / 1000)
