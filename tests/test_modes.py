"""Every tool under `no_grad` and `inference_mode`, and under a user's hooks."""

import pytest
import torch

import kit
from kit import workbench
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

TOKENIZER = tiny_tokenizer(pad_token="<pad>")
TOOLS = {
    "perplexity": kit.perplexity,
    "trace": lambda model, ids: kit.trace(model, ids, values=True).head_scores().to_numpy(),
    "generate": lambda model, _: kit.generate(model, TOKENIZER, "ab", max_new_tokens=3).token_ids,
    "compare_methods": lambda model, ids: (
        kit.compare_methods(model, ids, ["yarn"]).table["long_ppl"].tolist()
    ),
    "fit_rope": lambda model, ids: kit.fit_rope(model, ids, length=40, steps=2).history.to_numpy(),
    "attribute": lambda model, ids: kit.attribute(model, ids[0]).confirm(2).to_numpy(),
    "supports": lambda model, _: kit.supports(model)["works"].tolist(),
    "trial": lambda model, ids: workbench.trial(model, ids).kl,
    "check_rope": lambda *_: workbench.check_rope(kit.kernels.rope, gradients=True).passed,
}
CHANGES = {
    "scale_rope": lambda model: kit.scale_rope(model, "yarn", factor=2),
    "use_kernels": kit.use_kernels,
    "quantize": lambda model: kit.quantize(model, "int8"),
    "add_lora": kit.add_lora,
    "prepare_for_training": kit.prepare_for_training,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_gives_the_same_in_every_mode(tool, mode):
    expected = TOOLS[tool](tiny_model(), token_ids(2, 40))
    model = tiny_model()
    with mode():
        torch.testing.assert_close(TOOLS[tool](model, token_ids(2, 40)), expected, equal_nan=True)


@pytest.mark.parametrize("tool", sorted(TOOLS.keys() - {"supports", "check_rope"}))
def test_a_model_that_was_built_in_inference_mode_takes_every_tool_that_needs_no_gradient(tool):
    with torch.inference_mode():
        model = tiny_model()
    if tool in ("attribute", "fit_rope"):
        with pytest.raises(kit.KitError, match="inference_mode"):
            TOOLS[tool](model, token_ids(2, 40))
    else:
        torch.testing.assert_close(
            *(TOOLS[tool](one, token_ids(2, 40)) for one in (model, tiny_model())), equal_nan=True
        )


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_was_loaded_and_changed_in_inference_mode_can_train(folder, change):
    with torch.inference_mode():
        model = kit.load_model(folder)
        CHANGES[change](model)
    ids = token_ids(1, 9)
    tuned = model if change == "add_lora" else kit.add_lora(model)
    tuned(input_ids=ids, labels=ids).loss.backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("change", [*CHANGES.values(), kit.supports])
def test_hooks_and_edits_see_no_made_up_tokens(change):
    model = tiny_model()
    seen = []
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: seen.append(type(module)))
    kit.edit_attention(model, output_mod=lambda out, at: seen.append(at.layer) or out)
    change(model)
    assert seen == []


def test_a_hook_on_the_output_projection_sees_only_the_text_under_values():
    model = tiny_model()
    seen = []
    ids = token_ids(1, 12)
    expected = kit.trace(model, ids, values=True).weights(0, 1)
    model.model.layers[0].self_attn.o_proj.register_forward_hook(
        lambda _, __, out: seen.append(out.shape) or out + 9
    )
    assert kit.trace(model, ids, values=True).weights(0, 1).equal(expected)
    assert seen == [(1, 12, 64)]
