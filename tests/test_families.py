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

NATIVE = {family: (family, {}) for family in FAMILIES | FURTHER_FAMILIES} | {
    "gpt_neox, sequential and linear": (
        "gpt_neox",
        {"use_parallel_residual": False, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "gpt_neox, dynamic": ("gpt_neox", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
}
FOREIGN = {
    "chatglm2": (write_chatglm, {}),
    "chatglm2, prefix": (write_chatglm, {"pre_seq_len": 3}),
    "chatglm3": (write_chatglm, {"_name_or_path": "chatglm3", "add_bias_linear": True}),
    "glm-4": (write_chatglm, {"_name_or_path": "glm-4-9b"}),
    "gpt_neox_13b": (write_neox_13b, {}),
}


@pytest.mark.filterwarnings("ignore:This replaces the checkpoint's own")
@pytest.mark.parametrize("name", NATIVE | FOREIGN)
def test_load_kernels_scaling_trace_and_generate(tmp_path, backend, name):
    inputs = padded_batch(20)
    ids, mask = inputs["input_ids"][:1], inputs["attention_mask"]
    if name in NATIVE:
        (saved := tiny_model(NATIVE[name][0], **NATIVE[name][1])).save_pretrained(tmp_path)
        expected = logits(saved, ids)[0]
    else:
        expected = FOREIGN[name][0](tmp_path, **FOREIGN[name][1])(ids[0])[0]
    tiny_tokenizer().save_pretrained(tmp_path)
    model, tokenizer = kit.load(tmp_path, dtype="float32")
    spec = kit.read_spec(tmp_path)
    assert (spec.family, spec.num_parameters) == (name.split(",")[0], model.num_parameters())
    assert_same_logits(logits(model, ids)[0].cpu(), expected.cpu())

    def observe():
        texts = kit.generate(model, tokenizer, ["ab", "a longer one"], max_new_tokens=3)
        return (
            logits(model, inputs),
            kit.trace(model, inputs).weights(1, 3, batch=1),
            [one.token_ids for one in texts],
        )

    kit.scale_rope(model, "yarn", factor=4)
    plain, patch, fused = observe(), kit.use_kernels(model, backend=backend), observe()
    assert patch.launches["decode" if backend == "triton" else "torch attention"]
    assert (plain[0][0].cpu() - expected.cpu()).abs().max() > 0.01
    assert_same_logits(fused[0], plain[0], mask)
    torch.testing.assert_close(fused[1], plain[1], atol=1e-5, rtol=0)
    assert fused[2] == plain[2]
