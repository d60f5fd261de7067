"""Every loadable family, through everything."""

import pytest
import torch

import kit
from tests.foreign import write_chatglm, write_neox_13b
from tests.tiny import (
    FAMILIES,
    FURTHER_FAMILIES,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
)

LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
# Each name starts with the family's.
NATIVE = {family: {} for family in FAMILIES | FURTHER_FAMILIES} | {
    "gpt_neox, sequential and linear": {"use_parallel_residual": False} | LINEAR,
    "gpt_neox, dynamic": DYNAMIC,
}
FOREIGN = {
    "chatglm2": (write_chatglm, {}),
    "chatglm2, prefix": (write_chatglm, {"pre_seq_len": 3}),
    "chatglm3": (write_chatglm, {"_name_or_path": "chatglm3", "add_bias_linear": True}),
    "glm-4": (write_chatglm, {"_name_or_path": "glm-4-9b"}),
    "gpt_neox_13b": (write_neox_13b, {}),
}
# Between them, these give the kernels grouped heads, a window, a partial rotation in halves and in
# adjacent pairs, and a tuned prefix.
ON_TRITON = ["gpt_neox", "qwen2", "chatglm2, prefix"]
CASES = [(name, "torch") for name in NATIVE | FOREIGN] + [(name, "triton") for name in ON_TRITON]


def family_of(name):
    return name.partition(",")[0]


def write_checkpoint(name, folder, ids):
    """Returns the logits that the checkpoint must give for `ids` [1, T]."""
    if name in NATIVE:
        model = tiny_model(family_of(name), **NATIVE[name])
        model.save_pretrained(folder)
        expected = logits(model, ids)[0]
    else:
        write, changes = FOREIGN[name]
        forward = write(folder, **changes)
        expected, _ = forward(ids[0])
    tiny_tokenizer().save_pretrained(folder)
    return expected.cpu()


def observe(model, tokenizer, inputs):
    """Logits, one head's attention weights, and generated tokens."""
    replies = kit.generate(model, tokenizer, ["ab", "a longer one"], max_new_tokens=3)
    weights = kit.trace(model, inputs).weights(1, 3, batch=1)
    return logits(model, inputs), weights, [reply.token_ids for reply in replies]


@pytest.mark.filterwarnings("ignore:This replaces the checkpoint's own")
@pytest.mark.parametrize(("name", "backend"), CASES, indirect=["backend"])
def test_load_kernels_scaling_trace_and_generate(tmp_path, name, backend):
    inputs = padded_batch(20)
    ids = inputs["input_ids"][:1]
    expected = write_checkpoint(name, tmp_path, ids)
    model, tokenizer = kit.load(tmp_path, dtype="float32")
    spec = kit.read_spec(tmp_path)
    assert (spec.family, spec.num_parameters) == (family_of(name), model.num_parameters())
    assert_same_logits(logits(model, ids)[0].cpu(), expected)

    kit.scale_rope(model, "yarn", factor=4)
    scaled_logits, scaled_weights, scaled_tokens = observe(model, tokenizer, inputs)
    assert (scaled_logits[0].cpu() - expected).abs().max() > 0.01

    patch = kit.use_kernels(model, backend=backend)
    fused_logits, fused_weights, fused_tokens = observe(model, tokenizer, inputs)
    assert patch.launches["decode" if backend == "triton" else "torch attention"]
    assert_same_logits(fused_logits, scaled_logits, inputs["attention_mask"])
    torch.testing.assert_close(fused_weights, scaled_weights, atol=1e-5, rtol=0)
    assert fused_tokens == scaled_tokens
