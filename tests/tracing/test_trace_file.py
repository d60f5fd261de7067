from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kit
from tests.tiny import padded_batch, tiny_model, token_ids

FIRST_VERSION = Path(__file__).parents[1] / "data" / "trace-1"
FAMILIES = ["mistral", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_next", "llama4_text"]
MODELS = {family: partial(tiny_model, family) for family in FAMILIES} | {
    "half precision": lambda: tiny_model("gpt_neox").bfloat16(),
    "no rope": lambda: tiny_model("gpt2", max_position_embeddings=64),
}


def assert_same(loaded, trace):
    assert loaded.layers == trace.layers
    assert torch.equal(loaded.input_ids, trace.input_ids)
    for batch in range(len(trace.input_ids)):
        expected = trace.weights(-1, 3, batch=batch)
        torch.testing.assert_close(loaded.weights(-1, 3, batch=batch), expected)
        assert loaded.view(batch=batch).marks == trace.view(batch=batch).marks
    scores = trace.head_scores().to_numpy()
    assert loaded.head_scores().to_numpy() == pytest.approx(scores, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_trace_gives_the_same_results(tmp_path, name):
    values = name not in ("qwen3_next", "half precision")
    trace = kit.trace(MODELS[name](), padded_batch(30), values=values)
    trace.save(tmp_path / "a.safetensors")
    loaded = kit.load_trace(str(tmp_path / "a.safetensors"))
    loaded.save(tmp_path / "a.safetensors")
    assert_same(loaded, trace)
    if name != "no rope":
        where = (trace.layers[0], 2, 20, 18)
        pairs = trace.pair_scores(*where).table.to_numpy()
        assert loaded.pair_scores(*where).table.to_numpy() == pytest.approx(pairs, abs=1e-5)


def test_a_remapped_trace_keeps_both_parts(tmp_path):
    model = tiny_model()
    kit.remap_positions(model, "rerope", window=6, damping=1)
    trace = kit.trace(model, padded_batch(30))
    trace.save(tmp_path / "a.safetensors")
    assert_same(kit.load_trace(tmp_path / "a.safetensors"), trace)


def test_a_file_of_version_1_still_opens():
    """These two files are never regenerated."""
    trace = kit.load_trace(FIRST_VERSION / "trace.safetensors")
    expected = load_file(FIRST_VERSION / "weights.safetensors")
    torch.testing.assert_close(trace.weights(1, 2, batch=1), expected["weights"])
    pairs = torch.tensor(trace.pair_scores(1, 2, 9, 7).table.to_numpy())
    torch.testing.assert_close(pairs, expected["pairs"], atol=1e-5, rtol=0)


def test_an_edits_function_is_not_dropped_silently(tmp_path):
    model = tiny_model()
    path = tmp_path / "a.safetensors"
    kit.edit_attention(model, score_mod=lambda score, *_: 2 * score, layers=0)
    unedited = kit.trace(model, token_ids(1, 9), layers=1)
    unedited.save(path)
    with pytest.raises(kit.KitError, match=r"layers \[0\] depend on a function"):
        kit.trace(model, token_ids(1, 9)).save(path)
    assert_same(kit.load_trace(path), unedited)


def with_version(path, version):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"version": version}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500] + b"\xff" * 500), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"0.25", b"0.35")), "checksum"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.unlink(), "no file"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "did not write it"),
        (lambda path: with_version(path, "3"), "version 3"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, named):
    path = tmp_path / "a.safetensors"
    kit.trace(tiny_model(), token_ids(1, 9)).save(path)
    damage(path)
    with pytest.raises(kit.KitError, match=named) as error:
        kit.load_trace(path)
    assert path.name in str(error.value)
