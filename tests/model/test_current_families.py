"""Every tool on a tiny model for each feature of today's families, against eager transformers."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

import kit
from kit.model.layers import attention_layers
from kit.model.rope import model_rope
from tests.tiny import (
    CURRENT_FAMILIES,
    DEVICE,
    TRAINED,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_multimodal,
    token_ids,
)

BATCH = padded_batch(14)
REAL = BATCH["attention_mask"].bool()
EVERY_FAMILY = [*CURRENT_FAMILIES, "multimodal"]
each_family = pytest.mark.parametrize("family", EVERY_FAMILY)


def eager(family, **changes):
    if family == "multimodal":
        return tiny_multimodal(attention="eager", **changes)
    return tiny_model(family, attention="eager", **changes)


@each_family
def test_losses_and_traces(family):
    model = eager(family)
    with torch.no_grad():
        expected = model(**BATCH, output_attentions=True)
    losses = cross_entropy(expected.logits[:, :-1].mT, BATCH["input_ids"][:, 1:], reduction="none")
    got = kit.loss_by_position(model, BATCH)
    torch.testing.assert_close(got[REAL[:, :-1]], losses[REAL[:, :-1]], atol=2e-4, rtol=0)
    torch.testing.assert_close(
        got[1, 5:], kit.loss_by_position(model, BATCH["input_ids"][1, 5:])[0], atol=2e-4, rtol=0
    )

    traced = kit.trace(model, BATCH)
    assert traced.layers == ([1] if family == "qwen3_next" else [0, 1])
    for layer, weights in zip(
        traced.layers, filter(torch.is_tensor, expected.attentions), strict=True
    ):
        for head in range(4):
            ours = traced.weights(layer, head, batch=1)
            torch.testing.assert_close(ours[5:], weights[1, head, 5:].cpu(), atol=2e-5, rtol=0)


# On a CPU, the slow interpreter takes only the families that ask something new of the kernels.
INTERPRETED = ("gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "phi", "glm4")
KERNEL_CASES = [
    *((family, "torch") for family in EVERY_FAMILY),
    *((family, "triton") for family in (INTERPRETED if DEVICE == "cpu" else EVERY_FAMILY)),
]


@pytest.mark.parametrize(("family", "backend"), KERNEL_CASES, indirect=["backend"])
def test_the_kernels_in_a_pass_and_with_a_cache(family, backend):
    model = eager(family)

    def decoded():
        options = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 1}
        return torch.stack(model.generate(**BATCH, max_new_tokens=2, **options).logits)

    expected = logits(model, BATCH)
    steps = decoded()
    with kit.use_kernels(model, backend=backend) as patch:
        assert_same_logits(logits(model, BATCH), expected, REAL)
        assert_same_logits(decoded(), steps)
    assert not any("fallback" in name for name in patch.launches)
    if backend == "triton":
        assert patch.launches["decode"]
        assert not patch.launches["torch attention"]
    keeps_own_rotation = family in ("deepseek_v3", "llama4_text")
    assert any("rope" in name for name in patch.launches) != keeps_own_rotation


@each_family
def test_a_scaled_model_equals_one_built_from_the_scaled_config(family):
    model = eager(family)
    ids = token_ids(1, 40)
    before = logits(model, ids)
    yarn = {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7}
    parameters = copy.deepcopy(model.config.get_text_config().rope_parameters)
    parameters.get("full_attention", parameters).update(
        yarn, rope_type="yarn", original_max_position_embeddings=TRAINED
    )
    built = eager(family, rope_parameters=parameters, max_position_embeddings=4 * TRAINED)
    with kit.scale_rope(model, "yarn", **yarn):
        assert_same_logits(logits(model, ids), logits(built, ids))
        assert model.config.get_text_config().rope_parameters == parameters
        assert (logits(model, ids) - before).abs().max() > 1e-3 * before.abs().max()
    assert torch.equal(logits(model, ids), before)


def test_scale_rope_takes_a_layer_type():
    model = eager("gemma3_text")
    parameters = copy.deepcopy(model.config.rope_parameters)
    parameters["sliding_attention"].update(rope_type="linear", factor=3.0)
    kit.scale_rope(model, "linear", factor=3, layers="sliding_attention")
    assert_same_logits(logits(model), logits(eager("gemma3_text", rope_parameters=parameters)))
    assert [model_rope(model, kind).label for kind in model.config.layer_types] == [
        "linear x3",
        "unscaled",
    ]


@pytest.mark.parametrize(
    ("family", "changes", "layer_type", "named"),
    [
        ("gemma3_text", {}, "global", "layers must be one of"),
        ("gemma2", {}, "full_attention", "share one rotary embedding"),
        ("cohere2", {}, "full_attention", "Pass layers='sliding_attention'"),
        ("smollm3", {"no_rope_layers": [0, 0]}, None, "no rotary embedding in any layer"),
    ],
)
def test_a_scaling_that_would_miss_its_layers_is_refused(family, changes, layer_type, named):
    with pytest.raises(kit.KitError, match=named):
        kit.scale_rope(eager(family, **changes), "linear", factor=2, layers=layer_type)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", [(None, None)] * 2),
        ("glm4", [(("adjacent", 0, 4), None)] * 2),
        ("cohere2", [(("adjacent", 0, 8), 6), (None, None)]),
        ("llama4_text", [(("adjacent", 0, 8), 5), (None, None)]),
        ("deepseek_v3", [(("halves", 16, 4), None)] * 2),
        ("qwen3_next", [(("halves", 0, 2), None)]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_layers_rotation_and_window_are_found(family, expected, dtype):
    def rotation(layer):
        if layer.rope is None:
            return None
        return layer.heads.layout.pairing, layer.heads.layout.offset, len(layer.frequencies())

    layers = attention_layers(eager(family).to(dtype))
    assert [(rotation(layer), layer.window) for layer in layers] == expected


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_rotation_is_found_whatever_the_weights(family):
    model = tiny_model(family)
    model.model.layers[1].self_attn.q_proj.weight.data.zero_()
    assert [layer.heads.layout.pairing for layer in attention_layers(model)] == ["halves"] * 2


def test_learning_about_a_model_passes_no_users_hook_and_happens_once():
    model = tiny_model()
    seen = []
    passes = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: passes.append(module)
    ):
        kit.trace(model, token_ids(1, 7))
        kit.trace(model, token_ids(1, 8))
    assert seen == [7, 8]
    assert passes.count(model.model) == 3


def test_the_pair_scores_of_latent_attention_add_up_and_follow_the_rotation():
    traced = kit.trace(eager("deepseek_v3"), [[7] * 6])  # in layer 0, only the positions differ
    near, far = (traced.pair_scores(0, 1, 5, key).table for key in (5, 1))
    weights = traced.weights(0, 1, 5)
    assert (near["score"] - far["score"]).sum() == pytest.approx(
        (weights[5] / weights[1]).log().item(), abs=1e-4
    )
    assert far["content"].tolist() == pytest.approx(near["score"].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_checkpoints_own_scaling_depends_on_no_other_text(kind):
    factors = {
        "short_factor": [1.0] * 8,
        "long_factor": [3.0] * 8,
        "original_max_position_embeddings": TRAINED,
    }
    model = tiny_model(
        rope_parameters={"rope_type": kind, "factor": 2.0} | (factors if kind == "longrope" else {})
    )
    batch = padded_batch(40, pads=(0, 16, 30))
    alone = [
        kit.loss_by_position(model, batch["input_ids"][row, pads:])[0]
        for row, pads in enumerate((0, 16, 30))
    ]
    logits(model, token_ids(1, 90))
    for row, expected in zip(kit.loss_by_position(model, batch), alone, strict=True):
        torch.testing.assert_close(row[-len(expected) :], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cast_first", [True, False])
def test_under_any_patch_angles_come_from_unrounded_frequencies(cast_first):
    model = tiny_model()
    positions = torch.tensor([[256, 257, 2049, 8191]], device=DEVICE)
    exact, _ = model.model.rotary_emb(torch.zeros(1, device=DEVICE), positions)
    kit.use_kernels(model.bfloat16() if cast_first else model)
    assert torch.equal(
        model.bfloat16().model.rotary_emb(torch.zeros(1, device=DEVICE), positions)[0], exact
    )


def test_a_loss_skips_left_padding_on_learned_positions():
    model = tiny_model("gpt2")
    alone = kit.loss_by_position(model, BATCH["input_ids"][1, 5:])
    torch.testing.assert_close(kit.loss_by_position(model, BATCH)[1:, 5:], alone)


@pytest.mark.parametrize(
    ("family", "refused"),
    [("gpt_oss", set()), ("gpt2", {"scale_rope", "remap_positions", "fit_rope", "quantize"})],
)
def test_supports_names_what_does_not_work_and_changes_nothing(family, refused):
    model = eager(family)
    before = logits(model)
    modules = list(model.modules())
    state = torch.get_rng_state()
    table = kit.supports(model)
    assert set(table.index[~table["works"]]) == refused
    assert (table["reason"] == "").equals(table["works"])
    assert torch.equal(logits(model), before)
    assert list(model.modules()) == modules
    assert all(weight.requires_grad for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    assert kit.active_patches(model) == []
    assert "forward" not in vars(model)
