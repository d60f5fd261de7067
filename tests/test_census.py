"""The features that only rarer families have, through the census's own checks."""

import pytest

from tools import census

EXPECTED_REFUSALS = {
    "apertus": set(),  # its layers read the config's dtype while they are built
    "bloom": {"trace", "attribute", "use_kernels", "scale_rope"},  # no attention interface
    "diffllama": set(),  # attends twice with one set of weights
    "gemma4": {"scale_rope"},  # a config inside another, with values that differ by layer
    "granite_swa": set(),  # a rotary module for each theta, and sinks that gate the output
    "nanochat": set(),  # rotates the other way
    "recurrent_gemma": {
        "trace",
        "attribute",
        "use_kernels",
        "scale_rope",
    },  # padding reaches its recurrent state
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", EXPECTED_REFUSALS)
def test_each_tool_is_right_or_refuses(model_type):
    _, row = census.row_of(model_type)
    assert {
        tool: verdict for tool, (verdict, _) in row.items() if verdict != "right"
    } == dict.fromkeys(EXPECTED_REFUSALS[model_type], "refused")
