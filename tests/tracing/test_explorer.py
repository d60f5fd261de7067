import gc
import json
import math
import weakref
import zlib

import ipywidgets
import numpy as np
import pytest
import traitlets

import kit
from tests.tiny import tiny_model, tiny_tokenizer, token_ids


def unpack(packet):
    data = zlib.decompress(packet)
    end = 4 + int.from_bytes(data[:4], "little")
    return json.loads(data[4:end]), np.frombuffer(data[end:], "<f4")


@pytest.fixture(scope="module")
def trace():
    return kit.trace(tiny_model(), token_ids(1, 600))


def test_the_controls_set_the_tiles_and_the_figure(trace):
    explorer = trace.view(tiny_tokenizer()).explore()
    explorer.layer.value, explorer.head.value, explorer.query.value = 1, 3, 160
    explorer.rows.value, explorer.cols.value = (150, 180), (100, 130)
    exact = trace.weights(1, 3, slice(150, 181), slice(100, 131))
    assert np.array_equal(unpack(explorer.detail)[1], exact.flatten())
    assert np.array_equal(explorer.figure.axes[2].images[0].get_array(), exact)
    assert np.array_equal(unpack(explorer.row)[1], trace.weights(1, 3, 160, slice(161)))

    explorer.mode.value = "mean"
    header, values = unpack(explorer.overview)
    assert header["tall"] == header["wide"] == math.ceil(600 / 256)
    np.testing.assert_allclose(values, trace.pooled(1, 3, mode="mean").flatten(), rtol=2**-8)
    explorer.zoom(1000)
    assert explorer.rows.value == explorer.cols.value == (0, 599) and explorer.view["rows"] == [
        0,
        599,
    ]
    with pytest.raises(traitlets.TraitError):
        explorer.head.value = 4


def test_the_browser_sets_the_controls_and_only_new_tiles_are_sent(trace):
    explorer, sent = trace.view().explore(), []
    explorer.observe(lambda change: sent.append(change.name), ["overview", "detail", "row"])
    explorer.set_state(
        {"view": explorer.view | {"rows": [10, 20], "cols": [5, 9], "log_scale": True}}
    )
    assert (explorer.rows.value, explorer.cols.value, sent) == ((10, 20), (5, 9), ["detail"])
    explorer.set_state({"view": explorer.view | {"layer": 7}})
    assert "Invalid selection" in explorer.message


def test_one_token_can_be_explored():
    explorer = kit.trace(tiny_model(), [7]).view().explore(score="induction")
    explorer.log_scale.value = True
    explorer.zoom(0.25)
    assert (
        unpack(explorer.overview)[1].tolist() == [1]
        and explorer.figure.axes[2].images[0].get_array() == 1
    )


@pytest.mark.parametrize("make", [lambda model: kit.trace(model, [1, 2, 3]), lambda model: model])
def test_closing_a_widget_frees_its_trace_or_model(make):
    before, held = set(ipywidgets.widgets.widget._instances), make(tiny_model())
    widget = (
        held.view().explore() if hasattr(held, "view") else kit.rope_lab(held, token_ids(1, 40))
    )
    alive = weakref.ref(held)
    del held
    gc.collect()
    assert alive() is not None
    widget.close()
    widget.close()
    gc.collect()
    assert alive() is None and set(ipywidgets.widgets.widget._instances) <= before
    with pytest.raises(kit.KitError, match="closed"), widget.changing():
        pass
