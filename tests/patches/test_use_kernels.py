import copy
import functools
import sys

import pytest
import torch

import kit
from kit import kernels
from kit.patches.use_kernels import check_against_reference
from tests.tiny import (
    DEVICE,
    FAMILIES,
    PYTHIA,
    SMOLLM,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    token_ids,
)


@pytest.mark.parametrize(
    ("family", "side"), [*((family, "left") for family in FAMILIES), ("mistral", "right")]
)
def test_logits_match_on_a_padded_batch_and_undo_is_exact(backend, family, side):
    model = tiny_model(family)
    batch = padded_batch(20, side=side)
    expected = logits(model, batch)
    with kit.use_kernels(model, backend=backend) as patch:
        assert_same_logits(logits(model, batch), expected, batch["attention_mask"])
    assert patch.backend == backend
    assert patch.launches == (
        {"rope": 2, "prefill": 2}
        if backend == "triton"
        else {"torch rope": 4, "torch attention": 2}
    )
    assert torch.equal(logits(model, batch), expected)


@pytest.mark.parametrize(
    ("family", "cache", "pads"),
    [
        ("llama", "dynamic", (0,)),
        ("llama", "static", (0,)),
        ("gpt_neox", "dynamic", (0, 4)),
        ("mistral", "dynamic", (0,)),
        ("mistral", "static", (0, 4)),
    ],
)
def test_transformers_own_generate(backend, family, cache, pads):
    model = tiny_model(family)
    batch = padded_batch(9, pads)
    options = {
        "max_new_tokens": 4,
        "cache_implementation": cache,
        "pad_token_id": 1,
        "disable_compile": True,
    }
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**batch, **options)
    with kit.use_kernels(model, backend=backend) as patch:
        got = model.generate(**batch, **options)
    assert torch.equal(got.sequences, expected.sequences)
    assert_same_logits(torch.stack(got.logits), torch.stack(expected.logits))
    assert backend == "torch" or patch.launches["decode"] >= 6


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_text_fed_in_pieces(backend, family):
    model = tiny_model(family)
    ids = token_ids(1, 24)
    expected = logits(model, ids)
    with kit.use_kernels(model, backend=backend), torch.no_grad():
        cache = model(ids[:, :10], use_cache=True).past_key_values
        assert_same_logits(logits(model, ids[:, 10:], past_key_values=cache), expected[:, 10:])


def test_packed_texts_do_not_see_each_other(backend):
    model = tiny_model()
    ids = token_ids(1, 12)
    expected = torch.cat([logits(model, ids[:, :7]), logits(model, ids[:, 7:])], dim=1)
    positions = torch.tensor([[*range(7), *range(5)]], device=DEVICE)
    with kit.use_kernels(model, backend=backend):
        assert_same_logits(logits(model, ids, position_ids=positions, use_cache=False), expected)


def test_later_and_padded_tokens_move_nothing(backend):
    model = tiny_model()
    batch = padded_batch()
    kit.use_kernels(model, backend=backend)
    before = logits(model, batch)
    batch["input_ids"][:, -1] = 1
    assert torch.equal(logits(model, batch)[:, :-1], before[:, :-1])
    batch["input_ids"][1, 2] = 1
    assert torch.equal(logits(model, batch)[1, 5:-1], before[1, 5:-1])


def test_no_eager_rotation_is_left(backend, monkeypatch):
    model = tiny_model()
    expected = logits(model)
    kit.use_kernels(model, backend=backend)
    monkeypatch.delattr(sys.modules[type(model).__module__], "rotate_half")
    assert_same_logits(logits(model), expected)
    with pytest.raises(NameError):
        logits(tiny_model())


@pytest.mark.parametrize(("family", "checkpointing"), [("gpt_neox", False), ("glm", True)])
def test_gradients(backend, family, checkpointing):
    model = tiny_model(family).train()
    batch = padded_batch()
    if checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()

    def gradients():
        real = batch["attention_mask"].bool()
        loss = model(**batch, use_cache=False).logits[real].square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    expected = gradients()
    with kit.use_kernels(model, backend=backend):
        torch.testing.assert_close(gradients(), expected, atol=1e-5, rtol=1e-4)


def test_lora_trains_on_the_kernels(backend):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        r=2, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(tiny_model(), lora)
    ids = token_ids(1, 20)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(model(ids, labels=ids).loss, trained)
    patch = kit.use_kernels(model, backend=backend)
    torch.testing.assert_close(
        torch.autograd.grad(model(ids, labels=ids).loss, trained), expected, atol=1e-5, rtol=1e-4
    )
    assert backend == "torch" or patch.launches["key_grad"] == 2
    assert kit.active_patches(model.get_base_model()) == [patch]


def test_autocast(backend):
    model = tiny_model("qwen3")
    expected = logits(model)
    with torch.autocast(DEVICE, torch.bfloat16):
        stock_error = (logits(model) - expected).abs().max()
        with kit.use_kernels(model, backend=backend):
            assert (logits(model) - expected).abs().max() <= 2 * stock_error


def test_a_mask_with_holes_falls_back_on_the_record_or_raises():
    model = tiny_model()
    batch = padded_batch()
    batch["attention_mask"][0, 3] = 0
    expected = logits(model, batch)
    with kit.use_kernels(model) as patch:
        assert_same_logits(logits(model, batch), expected, batch["attention_mask"])
    assert "torch fallback for a mask with holes" in repr(patch)
    pytest.importorskip("triton")
    with kit.use_kernels(model, backend="triton"), pytest.raises(kit.KitError, match="holes"):
        logits(model, batch)


def test_attention_dropout_is_not_dropped():
    model = tiny_model(attention_dropout=0.5).train()
    with kit.use_kernels(model) as patch:
        assert not torch.equal(logits(model), logits(model))
    assert patch.launches["torch fallback for attention dropout"] == 4


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("bloom", "BloomModel has no attention"),
        ("bert", "not causal"),
        ("doge", "builds a mask of its own"),
    ],
)
def test_a_model_that_cannot_take_the_kernels_is_refused_unchanged(family, named):
    model = tiny_model(family, num_key_value_heads=4, attention="eager")
    expected = logits(model)
    with pytest.raises(kit.KitError, match=named):
        kit.use_kernels(model)
    assert kit.active_patches(model) == []
    assert model.config._attn_implementation == "eager"
    assert torch.equal(logits(model), expected)


def test_switching_attention_under_the_patch_is_caught():
    model = tiny_model()
    with kit.use_kernels(model):
        with pytest.raises(kit.KitError, match=r"kit\.trace"):
            logits(model, output_attentions=True)
        model.set_attn_implementation("eager")
        with pytest.raises(kit.KitError, match="switched to 'eager' under use_kernels"):
            logits(model)
    assert model.config._attn_implementation == "eager"


def test_a_deep_copy_is_patched_on_its_own():
    model = tiny_model()
    expected = logits(model)
    patch = kit.use_kernels(model, backend="torch")
    twin = copy.deepcopy(model)
    assert_same_logits(logits(twin), expected)
    assert not patch.launches
    kit.active_patches(twin)[0].undo()
    assert torch.equal(logits(twin), expected)
    assert patch.active
    assert_same_logits(logits(model), expected)


def test_a_model_offloaded_by_accelerate():
    model = tiny_model()
    expected = logits(model)
    pytest.importorskip("accelerate").cpu_offload(model, torch.device(DEVICE))
    with kit.use_kernels(model, backend="torch") as patch:
        assert_same_logits(logits(model), expected)
    assert patch.launches["torch rope"] == 4
    assert torch.equal(logits(model), expected)


def test_a_patched_model_compiles_into_one_graph(backend):
    torch.compiler.reset()
    model = tiny_model()
    batch = padded_batch()
    expected = logits(model, batch)
    kit.use_kernels(model, backend=backend)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_logits(logits(compiled, batch), expected, batch["attention_mask"])


def test_the_self_check_refuses_a_wrong_kernel(monkeypatch):
    pytest.importorskip("triton")
    like = torch.empty(0, 0, 0, 16, device=DEVICE)
    check_against_reference(like, 4, "adjacent")
    monkeypatch.setattr(kernels, "attention", functools.partial(kernels.attention, window=299))
    with pytest.raises(kit.KitError, match="prefill kernel is off by"):
        check_against_reference(like, 4, "adjacent")


def plain_attention(q, k, v):
    return kernels.reference.attention(q, k, v)


def test_an_own_function_gets_only_the_keywords_that_it_takes():
    model = tiny_model()
    expected = logits(model)
    with kit.use_kernels(model, attention=plain_attention, layers=[1]) as patch:
        assert_same_logits(logits(model), expected)
        assert patch.launches["own plain_attention"] == 1
        with pytest.raises(kit.KitError, match="plain_attention needs a spans="):
            logits(model, padded_batch())


def test_an_own_function_keeps_its_bound_options(backend):
    model = tiny_model("mistral", sliding_window=None)
    windowed = tiny_model("mistral")
    kit.use_kernels(
        model, attention=functools.partial(kernels.attention, window=6), backend=backend
    )
    assert_same_logits(logits(model), logits(windowed))


@pytest.mark.parametrize(("family", "cache"), [("llama", "static"), ("mistral", "dynamic")])
def test_a_triton_score_mod_gets_indices_into_the_whole_sequence_with_every_cache(family, cache):
    pytest.importorskip("triton")
    from tests.patches.modifiers import by_index

    model = tiny_model(family)
    edited = tiny_model(family)
    batch = padded_batch(5, (0, 2))
    kit.use_kernels(model, attention=functools.partial(kernels.attention, score_mod=by_index))
    kit.edit_attention(edited, score_mod=lambda score, _, __, q, k: score + 3.0 * (k % 3 == q % 2))
    options = {
        "max_new_tokens": 5,
        "pad_token_id": 1,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    got = model.generate(**batch, **options, cache_implementation=cache, disable_compile=True)
    assert_same_logits(
        torch.stack(got.logits),
        torch.stack(edited.generate(**batch, **options, use_cache=False).logits),
    )


def test_a_bound_score_mod_with_no_spans_is_refused_once_a_cache_has_dropped_keys():
    def attend(q, k, v, window=None, score_mod=None):
        return kernels.attention(q, k, v, window=window, score_mod=score_mod)

    def by_index(score, batch, head, q_idx, kv_idx):
        return score + 3.0 * (kv_idx % 3 == 0)

    model = tiny_model("mistral", sliding_window=4)
    kit.use_kernels(model, attention=functools.partial(attend, score_mod=by_index))
    with pytest.raises(kit.KitError, match="needs a spans="):
        model.generate(token_ids(1, 3), max_new_tokens=5, min_new_tokens=5, pad_token_id=1)


def test_a_bound_scale_wins_over_the_models():
    model = tiny_model("granite", logits_scaling=1.0, attention_multiplier=0.1)
    kit.use_kernels(model, attention=functools.partial(kernels.attention, scale=0.4))
    assert_same_logits(logits(model), logits(tiny_model("granite", logits_scaling=1.0)))


def test_an_own_rotation_reaches_queries_and_keys():
    model = tiny_model()
    expected = logits(model, position_ids=torch.zeros(1, 12, dtype=torch.long, device=DEVICE))
    with kit.use_kernels(model, rope=lambda x, cos, sin: x):
        assert_same_logits(logits(model), expected)
    glm = tiny_model("glm")
    kit.use_kernels(glm, rope=lambda x, cos, sin: x)
    with pytest.raises(kit.KitError, match="pairing="):
        logits(glm)


def test_an_own_function_with_no_gradient_cannot_train_in_silence():
    model = tiny_model()
    kit.use_kernels(model, attention=lambda q, k, v: plain_attention(q, k, v).detach())
    with pytest.raises(kit.KitError, match="no backward pass"):
        model(token_ids(1, 5)).logits.sum().backward()


@pytest.mark.parametrize(
    "options", [{"layers": [2]}, {"layers": []}, {"backend": "fast"}, {"attention": "flash"}]
)
def test_bad_options_leave_the_earlier_patch(options):
    model = tiny_model()
    patch = kit.use_kernels(model)
    with pytest.raises(kit.KitError):
        kit.use_kernels(model, **options)
    assert kit.active_patches(model) == [patch]


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, PYTHIA])
def test_real_models_on_a_left_padded_batch(real_model, backend, name):
    model, tokenizer = real_model(name)
    texts = ["Rotary embeddings turn each pair of channels by an angle.", "A short one"]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
    batch = dict(batch)
    expected = logits(model, batch)
    # The interpreter is slow, so it takes the first layer and the last, whose scores are largest.
    layers = [0, -1] if (backend, DEVICE) == ("triton", "cpu") else None
    with kit.use_kernels(model, backend=backend, layers=layers):
        assert_same_logits(logits(model, batch), expected, batch["attention_mask"])
