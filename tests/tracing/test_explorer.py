import base64
import copy
import gc
import json
import math
import weakref
import zlib
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
import traitlets

import kit
from kit.display.saved_notebook import STATE, VIEW
from kit.lab_extension import keep_widgets_visible
from kit.tracing.explorer.stand_in import WIDGET_ID
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

RELEASED_NOTEBOOK = Path(__file__).parents[1] / "data" / "e1cd3f9" / "explorer.ipynb"


def unpack(packet):
    data = zlib.decompress(packet)
    end = 4 + int.from_bytes(data[:4], "little")
    return json.loads(data[4:end]), np.frombuffer(data[end:], "<f4")


@pytest.fixture(scope="module")
def trace():
    return kit.trace(tiny_model(), token_ids(1, 600))


def test_the_controls_set_the_tiles_and_the_figure(trace):
    explorer = trace.view(tiny_tokenizer()).explore()
    explorer.layer.value = 1
    explorer.head.value = 3
    explorer.query.value = 160
    explorer.rows.value = (150, 180)
    explorer.cols.value = (100, 130)
    exact = trace.weights(1, 3, slice(150, 181), slice(100, 131))
    assert np.array_equal(unpack(explorer.detail)[1], exact.flatten())
    assert np.array_equal(explorer.figure.axes[2].images[0].get_array(), exact)
    assert np.array_equal(unpack(explorer.row)[1], trace.weights(1, 3, 160, slice(161)))

    explorer.mode.value = "mean"
    header, values = unpack(explorer.overview)
    assert header["tall"] == header["wide"] == math.ceil(600 / 256)
    np.testing.assert_allclose(values, trace.pooled(1, 3, mode="mean").flatten(), rtol=2**-8)
    explorer.zoom(1000)
    assert explorer.rows.value == explorer.cols.value == (0, 599)
    assert explorer.view["rows"] == [0, 599]
    with pytest.raises(traitlets.TraitError):
        explorer.head.value = 4


def test_the_browser_sets_the_controls_and_only_new_tiles_are_sent(trace):
    explorer = trace.view().explore()
    sent = []
    explorer.observe(lambda change: sent.append(change.name), ["overview", "detail", "row"])
    zoomed = {"rows": [10, 20], "cols": [5, 9], "log_scale": True}
    explorer.set_state({"view": explorer.view | zoomed})
    assert (explorer.rows.value, explorer.cols.value, sent) == ((10, 20), (5, 9), ["detail"])
    explorer.set_state({"view": explorer.view | {"layer": 7}})
    assert "Invalid selection" in explorer.message


def test_one_token_can_be_explored():
    explorer = kit.trace(tiny_model(), [7]).view().explore(score="induction")
    explorer.log_scale.value = True
    explorer.zoom(0.25)
    assert unpack(explorer.overview)[1].tolist() == [1]
    assert explorer.figure.axes[2].images[0].get_array() == 1


def test_closing_a_widget_frees_its_trace_or_model():
    before = set(ipywidgets.widgets.widget._instances)
    trace = kit.trace(tiny_model(), [1, 2, 3])
    model = tiny_model()
    widgets = [trace.view().explore(), kit.rope_lab(model, token_ids(1, 40))]
    held = [weakref.ref(trace), weakref.ref(model)]
    del trace, model
    gc.collect()
    assert all(reference() is not None for reference in held)
    for widget in widgets:
        widget.close()
        widget.close()
        with pytest.raises(kit.KitError, match="closed"), widget.changing():
            pass
    gc.collect()
    assert [reference() for reference in held] == [None, None]
    assert set(ipywidgets.widgets.widget._instances) <= before


def test_a_live_explorer_has_the_id_that_saved_notebooks_hold(trace):
    state = trace.view().explore().get_state()
    assert state["_anywidget_id"] == WIDGET_ID == "kit.views.explorer.Explorer"


def test_an_explorer_that_the_release_saved_is_known_and_drawn_again():
    notebook = json.loads(RELEASED_NOTEBOOK.read_text())
    (cell,) = notebook["cells"]
    widget, *copies = cell["outputs"]
    models = notebook["metadata"]["widgets"][STATE]["state"]
    state = models[widget["data"][VIEW]["model_id"]]["state"]
    assert state["_anywidget_id"] == WIDGET_ID
    assert (state["view"]["layer"], state["view"]["head"]) == (1, 2)

    # Once the widget's state is gone, the copies that it was saved with stay.
    stateless = copy.deepcopy(notebook)
    del stateless["metadata"]["widgets"]
    keep_widgets_visible(stateless)
    assert stateless["cells"][0]["outputs"] == copies

    # While the state is there, new copies are drawn from it.
    cell["outputs"] = [widget]
    keep_widgets_visible(notebook)
    _, picture, script = cell["outputs"]
    assert base64.b64decode(picture["data"]["image/png"]).startswith(b"\x89PNG")
    assert json.dumps(state["view"]) in script["data"]["application/javascript"]
