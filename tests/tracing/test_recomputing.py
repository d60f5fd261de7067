"""An attribution that runs its layers again gives the same effects from a smaller graph."""

import pandas as pd
import pytest
import torch

import kit
from kit.tracing import recomputing
from tests.tiny import CURRENT_FAMILIES, tiny_model, token_ids

IDS = token_ids(1, 12)
DEEP = {"num_hidden_layers": 4}
SHARED_KV = DEEP | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 260,
    "hidden_size_per_layer_input": 8,
}
FAMILIES = {"gemma4_text": SHARED_KV} | {name: {} for name in ("gpt_neox", *CURRENT_FAMILIES)}
PATCHES = {
    "remapping": lambda model: kit.remap_positions(model, "rerope", window=4),
    "ablation": lambda model: kit.ablate_heads(model, [(0, 1)]),
    "score_mod": lambda model: kit.edit_attention(model, score_mod=lambda s, *_: s.tanh()),
    "mask_mod": lambda model: kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 5),
    "kernels": lambda model: kit.use_kernels(model, backend="torch"),
    "training": kit.prepare_for_training,
    "int4": lambda model: kit.quantize(model, "int4"),
}


@pytest.fixture
def runs_again(monkeypatch):
    """A list that gains an entry for each layer that is set to run again."""
    calls = []
    checkpoint = recomputing.checkpoint

    def noting_checkpoint(*args, **kwargs):
        calls.append(None)
        return checkpoint(*args, **kwargs)

    monkeypatch.setattr(recomputing, "checkpoint", noting_checkpoint)
    return calls


def assert_same_effects(model, runs_again, monkeypatch):
    plain = kit.attribute(model, IDS, answer=3)
    assert not runs_again
    monkeypatch.setattr(recomputing, "LARGEST_GRAPH", 0)
    again = kit.attribute(model, IDS, answer=3)
    assert runs_again
    for table in ("heads", "tokens", "edges"):
        pd.testing.assert_frame_equal(getattr(again, table)(), getattr(plain, table)(), atol=1e-5)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen3_next"])
def test_each_family_gives_the_same_effects(family, runs_again, monkeypatch):
    assert_same_effects(tiny_model(family, **FAMILIES[family]), runs_again, monkeypatch)


@pytest.mark.parametrize("patch", PATCHES)
def test_each_patch_gives_the_same_effects(patch, runs_again, monkeypatch):
    model = tiny_model()
    PATCHES[patch](model)
    assert_same_effects(model, runs_again, monkeypatch)


def test_hooks_and_edits_of_tensors_see_the_text_once(runs_again):
    model = tiny_model(**DEEP)
    seen = []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append("hook"))
    kit.edit_attention(model, output_mod=lambda out, at: seen.append("edit") or out, layers=1)
    seen.clear()
    kit.attribute(model, token_ids(1, 400))
    assert seen == ["hook", "edit"]
    assert len(runs_again) == 1


def test_a_position_mod_is_not_called_again_in_the_backward_pass():
    model = tiny_model(**DEEP)
    seen = []
    kit.remap_positions(model, lambda q, k, at: seen.append(at.layer) or (q / 2, k / 2))
    kit.attribute(model, token_ids(1, 400))
    assert seen == list(range(DEEP["num_hidden_layers"]))


def test_a_long_text_keeps_the_graph_of_one_layer():
    def saved_bytes(layers):
        sizes = []

        def pack(x):
            if 512 in x.shape:
                sizes.append(x.nbytes)
            return x

        model = tiny_model(num_hidden_layers=layers)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            kit.attribute(model, token_ids(1, 512))
        return sum(sizes)

    input_of_a_layer = 512 * 64 * 4
    assert saved_bytes(6) - saved_bytes(2) <= 4 * input_of_a_layer
