import math

import numpy as np
import pytest
import torch

import kit
from tests.tiny import tiny_config, tiny_model

LLAMA_70B = tiny_config(
    hidden_size=8192, num_attention_heads=64, num_hidden_layers=80, max_position_embeddings=4096
)


def test_which_pairs_never_finished_a_turn():
    explained = kit.explain_rope(LLAMA_70B, ["linear", "ntk", ("yarn", 8)])
    table = explained.table
    wavelengths = [math.tau * 1e4 ** (pair / 64) for pair in range(64)]
    assert table["full_turn"].tolist() == [wavelength <= 4096 for wavelength in wavelengths]
    assert repr(explained).startswith("18 of 64 pairs complete no full rotation in 4,096 tokens.")
    ends = table.iloc[[0, -1]][["stretch, linear", "stretch, ntk", "stretch, yarn x8"]]
    np.testing.assert_allclose(ends, [[4, 1, 1], [4, 4, 8]])
    assert len(explained.plot().axes) == 3


def test_decay_is_the_score_of_a_rotated_vector_on_itself():
    explained = kit.explain_rope(LLAMA_70B, [("yarn", 4)], length=500)
    speeds = torch.tensor(explained.pairs["yarn x4"]["frequency"].to_numpy())
    gain = 1 + 0.1 * math.log(4)
    angles = torch.arange(500)[None, :, None] * speeds
    ones = torch.ones(1, 1, 500, 128).double()
    rotated = kit.kernels.reference.rope(ones, gain * angles.cos(), gain * angles.sin())
    scores = rotated[0, 0] @ rotated[0, 0, 0] / 128
    start = 1
    for middle, value in explained.decay["yarn x4"].items():
        stop = round(2 * middle) - start + 1
        assert value == pytest.approx(scores[start:stop].mean().item())
        start = stop
    assert start == 500


def test_the_distance_that_each_remapping_uses():
    methods = {
        "sinks": {"window": 4, "sinks": 2},
        "self_extend": {"window": 4, "group": 2},
        "rerope": {"window": 4},
        "leaky": {"window": 4, "factor": 2},
    }
    explained = kit.explain_rope(LLAMA_70B, methods, length=10)
    expected = {
        "sinks": [0, 1, 2, 3, np.nan, np.nan, np.nan, np.nan, 4, 5],
        "self_extend": [0, 1, 2, 3, 4, 4, 5, 5, 6, 6],
        "rerope": [0, 1, 2, 3, 4, 4, 4, 4, 4, 4],
        "leaky": [0, 1, 2, 3, 4, 4.5, 5, 5.5, 6, 6.5],
    }
    np.testing.assert_array_equal(explained.distances.T, list(expected.values()))
    assert len(explained.plot().axes) == 4


def by_layer_head_and_pair(q_pos, k_pos, at):
    factor = (1 + at.layer) * (1 + at.kv_head) * torch.where(at.pair < 6, 1, 5)
    return q_pos / factor, k_pos / factor


@pytest.mark.parametrize("make", [tiny_config, tiny_model])
def test_the_distance_that_a_function_gives_each_head_and_pair(make):
    entries = [by_layer_head_and_pair, (by_layer_head_and_pair, 9), "rerope"]
    explained = kit.explain_rope(make(), entries, length=61)
    plain, windowed = explained.longest.values()
    factors = np.outer([1, 1, 2, 2, 2, 2, 4, 4], [1] * 6 + [5] * 2)
    np.testing.assert_allclose(plain, 60 / factors)
    np.testing.assert_allclose(windowed, np.maximum(60 / factors, 8))
    assert plain.index[5] == (1, 1)
    assert explained.distances["by_layer_head_and_pair, window 9"].tolist() == list(range(61))
    assert len(explained.plot().axes) == 8  # each heat map has a colour bar


def test_a_function_of_the_texts_length_is_explained_on_the_whole_text():
    def squeezed(q_pos, k_pos, at):
        return q_pos * 16 / k_pos.shape[2], k_pos * 16 / k_pos.shape[2]

    used = kit.explain_rope(tiny_config(), [squeezed], length=32_768).distances["squeezed"]
    np.testing.assert_allclose(used, used.index / 2048)
    with pytest.raises(kit.KitError, match="length= of at most"):
        kit.explain_rope(tiny_config(), [squeezed], length=2**30)
    with pytest.raises(kit.KitError, match="not finite"):
        kit.explain_rope(tiny_config(), [lambda q, k, at: (q.log(), k.log())])


def test_a_function_is_explained_within_each_layers_own_window():
    halved = {"position_mod": lambda q, k, at: (q / 2, k / 2), "window": [0, 40]}
    explained = kit.explain_rope(tiny_config("gemma2"), halved, length=61)
    assert explained.longest["function 1"][0].tolist() == [2.5] * 4 + [39] * 4
    assert kit.explain_rope(kit.read_spec(tiny_config()).rope, [lambda q, k, at: (0, 0)]).plot()
    with pytest.raises(kit.KitError, match=r"position_mod\(q_pos, k_pos, at\)"):
        kit.explain_rope(tiny_config(), [lambda q, k: (q, k)])


@pytest.mark.parametrize("length", [4097, 10_000, 2**20])
def test_a_remapping_with_no_options_stays_in_the_trained_range(length):
    kinds = ["rerope", "leaky", "self_extend", "sinks"]
    used = kit.explain_rope(LLAMA_70B, kinds, length=length).distances.max()
    assert (used < 4096).all() and (used >= 2048).all()


@pytest.mark.parametrize("make", [tiny_config, tiny_model])
def test_a_rotary_embedding_for_each_layer_type_or_none(make):
    source = make("gemma3_text")
    rotary = tiny_model("gemma3_text").model.rotary_emb
    unscaled = {
        None: rotary.full_attention_inv_freq,
        "sliding_attention": rotary.sliding_attention_inv_freq,
    }
    for layers, frequencies in unscaled.items():
        scaling = {"kind": "linear", "factor": 2, "layers": layers}
        pairs = kit.explain_rope(source, [scaling], layers=layers).pairs["linear x2"]
        np.testing.assert_allclose(pairs["frequency"], frequencies.cpu() / 2, rtol=1e-5)
    with pytest.raises(kit.KitError, match="'full_attention', 'sliding_attention'"):
        kit.explain_rope(source, layers="local")
    with pytest.raises(kit.KitError, match="Pass layers='sliding_attention'"):
        kit.explain_rope(source, [{"kind": "linear", "layers": "sliding_attention"}])
    with pytest.raises(kit.KitError, match="no rotary embedding"):
        kit.explain_rope(make("gpt2"))
