import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import kit
from kit.rope.from_config import rope_of
from tests.tiny import tiny_config

YARN_OPTIONS = {
    "beta_fast": st.floats(4, 64),
    "beta_slow": st.floats(0.5, 4),
    "truncate": st.booleans(),
    "attention_factor": st.floats(0.5, 2),
    "mscale": st.floats(0, 2),
    "mscale_all_dim": st.floats(0, 2),
}


@st.composite
def rope_parameters(draw):
    kind = draw(st.sampled_from(["linear", "dynamic", "yarn", "llama3", "longrope"]))
    share = draw(st.sampled_from([0.25, 0.5, 1.0]))
    parameters = {
        "rope_type": kind,
        "rope_theta": draw(st.floats(100, 1e6)),
        "factor": draw(st.floats(1, 32)),
        "partial_rotary_factor": share,
    }
    if kind == "yarn":
        parameters |= draw(st.fixed_dictionaries({}, optional=YARN_OPTIONS))
    elif kind == "llama3":
        parameters["low_freq_factor"] = draw(st.floats(0.5, 2))
        parameters["high_freq_factor"] = draw(st.floats(3, 9))
    elif kind == "longrope":
        pairs = int(8 * share)
        stretches = st.lists(st.floats(1, 8), min_size=pairs, max_size=pairs)
        parameters["short_factor"] = draw(stretches)
        parameters["long_factor"] = draw(stretches)
    return parameters


@settings(max_examples=150)
@given(rope_parameters(), st.sampled_from([16, 2048]), st.integers(1, 10_000))
def test_frequencies_are_those_of_transformers(parameters, trained, length):
    config = tiny_config("gpt_neox", rope_parameters=parameters, max_position_embeddings=trained)
    compute = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
    expected, attention_factor = compute(config, seq_len=length)
    rope = rope_of(config, pairing="halves")
    np.testing.assert_allclose(rope.frequencies(length), expected, rtol=2e-5)
    np.testing.assert_allclose(rope.attention_factor, attention_factor)


@given(st.integers(1, 128), st.integers(0, 200))
def test_any_width_survives_the_trip_through_a_share(pairs, rest):
    head_dim = 2 * pairs + rest
    parameters = kit.RopeSpec("default", 1e4, 1, 2 * pairs, "halves", 16).to_transformers(head_dim)
    assert int(head_dim * parameters.get("partial_rotary_factor", 1)) == 2 * pairs


def test_the_table_marks_pairs_that_never_finished_a_turn():
    table = kit.RopeSpec("linear", 1e4, 4, 16, "halves", 2048).table()
    assert table.index[~table["full_turn"]].tolist() == [6, 7]
    np.testing.assert_allclose(table["wavelength"][[0, 4]], [4 * 2 * np.pi, 400 * 2 * np.pi])
    np.testing.assert_allclose(table["stretch"], 4)
