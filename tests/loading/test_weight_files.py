import json
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

import kit
from tests.tiny import assert_same_logits, logits, tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
LOADS = {
    "whole": kit.load_model,
    "layers": lambda folder: kit.load_model(folder, layers=2),
    "stream": lambda folder: logits(kit.load_model(folder, stream=True)),
    "blocks": lambda folder: kit.load_blocks(folder, range(2), parts=["embedding", "head"]),
}


def write(folder, model, changes, layout):
    """Save `model`, with `changes` to its tensors."""
    model.config.save_pretrained(folder)
    tensors = model.state_dict() | changes
    if layout == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    elif layout == "safetensors":
        save_file(tensors, folder / "model.safetensors")
    else:
        shards = {name: f"{int('layers.1' in name)}.safetensors" for name in tensors}
        for shard in set(shards.values()):
            held = {name: x for name, x in tensors.items() if shards[name] == shard}
            save_file(held, folder / shard)
        index = {"metadata": {}, "weight_map": shards}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("layout", ["bin", "safetensors", "shards"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(UP, torch.float8_e4m3fn), (UP, torch.uint8), ("lm_head.weight", torch.int8)],
)
def test_quantized_weights_with_no_config_are_refused(tmp_path, name, dtype, layout):
    model = tiny_model()
    write(tmp_path, model, {name: model.state_dict()[name].to(dtype)}, layout)
    for load in LOADS.values():
        with pytest.raises(kit.KitError, match=f"{name} is {dtype}.*quantization_config"):
            load(tmp_path)


@pytest.mark.parametrize("options", [{}, {"layers": 2}])
@pytest.mark.parametrize("layout", ["bin", "safetensors"])
def test_integer_buffers_are_taken(tmp_path, layout, options):
    model = tiny_model("deepseek_v3")
    buffers = {
        "model.layers.1.mlp.gate.e_score_correction_bias": torch.zeros(4, dtype=torch.int32),
        "model.layers.0.self_attn.causal_mask": torch.ones(4, 4, dtype=torch.uint8),
    }
    write(tmp_path, model, buffers, layout)
    assert_same_logits(logits(kit.load_model(tmp_path, dtype="float32", **options)), logits(model))


@pytest.mark.parametrize("options", [{}, {"layers": 2}])
def test_a_bin_file_is_opened_once_and_an_extra_state_is_ignored(tmp_path, options):
    model = tiny_model()
    write(tmp_path, model, {"model.layers.0.mlp._extra_state": None}, "bin")
    with patch("torch.load", wraps=torch.load) as opened:
        loaded = kit.load_model(tmp_path, dtype="float32", **options)
    assert opened.call_count == 1
    assert loaded.name_or_path == str(tmp_path)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("load", LOADS)
def test_kernels_from_the_hub_stay_off(tmp_path, load):
    write(tmp_path, tiny_model(), {}, "safetensors")
    with patch.object(PreTrainedModel, "set_use_kernels") as switch:
        LOADS[load](tmp_path)
    assert {call.args[0] for call in switch.call_args_list} == {False}
