"""The features that only rarer families have, through the census's own checks."""

import pytest

from tools import census

ATTENTION_AND_ROPE = {"trace", "attribute", "use_kernels", "scale_rope"}
EXPECTED_REFUSALS = {
    "apertus": set(),  # its layers read the config's dtype while they are built
    "bloom": ATTENTION_AND_ROPE,  # no attention interface
    "diffllama": set(),  # attends twice with one set of weights
    "gemma4": {"scale_rope"},  # a config inside another, with values that differ by layer
    "granite_swa": set(),  # a rotary module for each theta, and learned sinks that gate the output
    "nanochat": set(),  # rotates the other way
    "recurrent_gemma": ATTENTION_AND_ROPE,  # padding reaches its recurrent state
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", EXPECTED_REFUSALS)
def test_each_tool_is_right_or_refuses(model_type):
    verdicts = {tool: outcome.verdict for tool, outcome in census.row_of(model_type).items()}
    refusals = dict.fromkeys(EXPECTED_REFUSALS[model_type], "refused")
    assert verdicts == dict.fromkeys(census.TOOLS, "right") | refusals
