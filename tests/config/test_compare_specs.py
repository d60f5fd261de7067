from dataclasses import replace

import pytest

import kit
from kit.display.figures import as_png


@pytest.fixture(scope="module")
def specs():
    return {name: kit.read_spec(name) for name in ("llama-2-70b", "llama-2-7b", "mistral-7b")}


def test_will_it_fit(specs):
    table = kit.estimate_memory(
        {"big": specs["llama-2-70b"], "small": "llama-2-7b"}, length=4096
    ).table
    assert table.round(1).loc["big"].tolist() == [138.0, 1.3, 139.3, False]
    assert table.round(1).loc["small"].tolist() == [13.5, 2.1, 15.6, True]
    assert kit.estimate_memory(specs["llama-2-70b"], dtype="int4", length=4096).table["fits"].all()


def test_the_longest_text_that_fits_and_lengths_past_a_models_limit(specs):
    estimate = kit.estimate_memory(specs, length=5000)
    room = 80 * 10**9 - specs["llama-2-7b"].weight_bytes("bfloat16")
    bytes_per_token = 2 * 32 * 4096 * 2
    assert estimate.lengths["longest"].tolist() == [0, room // bytes_per_token, 2**31]
    cache_bars = estimate.plot().axes[0].containers[1]
    assert [bool(bar.get_hatch()) for bar in cache_bars] == [True, True, False]


def test_the_widget_follows_its_controls(specs):
    estimate = kit.estimate_memory({"$big$": specs["llama-2-70b"]}, length=4096)
    panel = estimate.explore()
    panel.controls["batch"].value = 8
    panel.controls["length"].value = 12_345
    assert bytes(panel.picture.value) == as_png(replace(estimate, batch=8, length=12_345).plot())
