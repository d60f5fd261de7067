"""The kit reads a model as it is now, after layers were dropped, swapped or altered."""

import copy

import pytest
import torch

import kit
from tests.tiny import (
    assert_same_logits,
    logits,
    tiny_model,
    tiny_multimodal,
    tiny_tokenizer,
    token_ids,
)

IDS = token_ids(1, 12)
PATCHES = {
    "remap_positions": lambda model: kit.remap_positions(model, "rerope", window=4),
    "edit_attention": lambda model: kit.edit_attention(
        model, mask_mod=lambda b, h, i, j: i - j < 3
    ),
    "ablate_heads": lambda model: kit.ablate_heads(model, [(1, 0)]),
    "use_kernels": lambda model: kit.use_kernels(model, backend="torch"),
}
PROBES = {
    "perplexity": lambda model: kit.perplexity(model, IDS),
    "trace": lambda model: kit.trace(model, IDS),
    "supports": kit.supports,
    "compare_methods": lambda model: kit.compare_methods(
        model, token_ids(1, 24), ["yarn", "rerope"]
    ),
    "fit_rope": lambda model: kit.fit_rope(model, token_ids(2, 32), length=32, steps=1),
    "explain_rope": lambda model: kit.explain_rope(model, "yarn"),
    "generate": lambda model: kit.generate(model, tiny_tokenizer(), "ab", max_new_tokens=2),
    "trial": lambda model: kit.workbench.trial(model, IDS, backend="torch"),
}


def assert_traces_as_eager(model):
    expected = model(IDS, output_attentions=True, use_cache=False).attentions
    traced = kit.trace(model, IDS)
    assert len(traced.layers) == len(expected)
    for layer, weights in zip(traced.layers, expected, strict=True):
        torch.testing.assert_close(traced.weights(layer, 1), weights[0, 1].cpu())


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("build", [tiny_model, tiny_multimodal])
def test_a_probe_leaves_every_config_object_in_its_place(probe, build):
    model = build()
    configs = {module: module.config for module in model.modules() if "config" in vars(module)}
    PROBES[probe](model)
    assert all(module.config is config for module, config in configs.items())


def test_a_failed_look_is_not_remembered():
    model = tiny_model(attention="eager")
    model.model.layers[1].mlp.to(torch.bfloat16)
    with pytest.raises(kit.KitError, match="does not run"):
        kit.trace(model, IDS)
    assert_traces_as_eager(model.float())


@pytest.mark.parametrize(
    "meanwhile", [PROBES["perplexity"], lambda model: kit.use_kernels(model).undo()]
)
def test_a_layer_can_be_taken_out_and_put_back(meanwhile):
    model = tiny_model(attention="eager")
    every = model.model.layers
    model.model.layers = model.model.layers[:1]
    meanwhile(model)
    model.model.layers = every
    assert_traces_as_eager(model)


def test_a_copied_or_altered_layer_is_seen_as_it_is():
    model = tiny_model("smollm3", attention="eager")
    assert list(kit.trace(model, IDS).pair_usage().index) == [0]
    model.model.layers[0] = copy.deepcopy(model.model.layers[0])
    model.model.layers[1].self_attn.use_rope = True
    assert_traces_as_eager(model)
    assert list(kit.trace(model, IDS).pair_usage().index) == [0, 1]


def test_a_layer_that_the_model_never_runs_is_named():
    model = tiny_model()
    model.model.layers.append(copy.deepcopy(model.model.layers[1]))
    with pytest.raises(kit.KitError, match="never runs its layer 2"):
        kit.trace(model, IDS)


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("copied", [False, True])
def test_a_layer_put_in_under_a_patch_is_refused_until_the_patch_is_applied_again(patch, copied):
    model = tiny_model()
    plain = logits(model)
    old = model.model.layers[1]
    PATCHES[patch](model)
    patched = logits(model)
    twin = copy.deepcopy(old) if copied else type(old)(model.config, 1).to(model.device)
    twin.load_state_dict(old.state_dict())
    model.model.layers[1] = twin.eval()
    with pytest.raises(kit.KitError, match=f"Layer 1 was put in after {patch}"):
        logits(model)
    with_it_again = PATCHES[patch](model)
    assert torch.equal(logits(model), patched)
    with_it_again.undo()
    assert torch.equal(logits(model), plain)


def test_a_scaling_of_the_shared_rotary_module_reaches_a_new_layer():
    model = tiny_model()
    kit.scale_rope(model, "linear", factor=2)
    expected = logits(model)
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    assert_same_logits(logits(model), expected)


@pytest.mark.parametrize("order", [(1, 2), (0, 2), (0, 0, 1), (2, 1, 0)])
def test_generation_is_right_after_layers_are_dropped_repeated_or_reordered(order):
    model = tiny_model(num_hidden_layers=3)
    tokenizer = tiny_tokenizer()
    model.model.layers = torch.nn.ModuleList(
        copy.deepcopy(model.model.layers[index]) for index in order
    )
    outs = [
        kit.generate(model, tokenizer, "abc", max_new_tokens=8, use_cache=cached)
        for cached in (True, False)
    ]
    assert outs[0].token_ids == outs[1].token_ids


def test_a_model_with_fewer_layers_than_its_config_is_not_saved(tmp_path):
    model = tiny_model()
    del model.model.layers[0]
    with pytest.raises(kit.KitError, match="has 1 layers, and its config says 2"):
        kit.save(model, tmp_path)
    model.config.num_hidden_layers = 1
    kit.save(model, tmp_path)
    assert_same_logits(logits(kit.load_model(tmp_path)), logits(model, use_cache=False))
