import gc
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

import kit
from kit.generation import cache, compiled, compiler
from tests.generation.scores import PROMPTS, ours_and_theirs, recorder
from tests.tiny import DEVICE, tiny_model, tiny_tokenizer, token_ids

on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU compiles the whole step")


def assert_compiles_right(model, prompts, tolerance=1e-4):
    ours, theirs = ours_and_theirs(model, prompts, compile=True)
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.fixture(autouse=True)
def int8_loops_on_any_cpu(monkeypatch):
    """They do not round to bf16, so these tests can hold the steps to a plain pass."""
    monkeypatch.setattr("kit.quantization.layers.COMPILES_BYTE_LOOPS", True)


@pytest.mark.parametrize(
    ("family", "scheme", "by_layer"),
    [("mistral", None, False), ("mistral", None, True), ("gpt_neox", "int4", True)],
)
def test_a_compiled_step_is_right_and_serves_every_prompt(monkeypatch, family, scheme, by_layer):
    monkeypatch.setattr(compiled, "BY_LAYER", ("cpu",) if by_layer else ())
    model = tiny_model(family, max_position_embeddings=2048, num_hidden_layers=3 if by_layer else 1)
    if scheme:
        kit.quantize(model, scheme)
        kit.scale_rope(model, "yarn", factor=2)
        kit.use_kernels(model)
    note = Mock(return_value=nullcontext())
    monkeypatch.setattr(compiler, "passing_note", note)
    notes_so_far = []
    for prompts in (PROMPTS, ["other", "words"], ["x" * 125, "y" * 3], ["long " * 220, "z"]):
        # A packed step rounds to bf16, where the last bit of a float can tip a value over.
        assert_compiles_right(model, prompts, 2**-7 if scheme else 1e-4)
        notes_so_far.append(note.call_count)
    # The user waits for the compiler on the first prompt only.
    assert notes_so_far[0] == notes_so_far[-1] > 0


@on_a_cpu
def test_replayed_int8_steps_equal_a_plain_pass_and_follow_later_changes(monkeypatch):
    monkeypatch.setitem(cache.SLOTS_AT_ONCE, "cpu", 8)
    model, tokenizer = tiny_model(max_position_embeddings=256), tiny_tokenizer()
    kit.quantize(model, "int8")
    model(token_ids(1, 2), output_hidden_states=True)  # which leaves hooks in every layer

    def assert_as_a_plain_pass(tolerance=1e-5):
        scores = []
        options = {"compile": True, "logits_processor": [recorder(scores)]}
        out = kit.generate(model, tokenizer, "abc", max_new_tokens=12, **options)
        with torch.no_grad():
            expected = model(torch.tensor([out.prompt_ids + out.token_ids])).logits[0, 3:-1]
        assert (torch.cat(scores[1:]) - expected).abs().max() <= tolerance * expected.abs().max()

    assert_as_a_plain_pass()
    model.model.layers[1].mlp.down_proj.scales.mul_(2)
    assert_as_a_plain_pass()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * 3)
    # A layer with a hook is not compiled, so each of its products rounds to bf16.
    assert_as_a_plain_pass(2**-5)

    weight = weakref.ref(model.lm_head.weight)
    model = None
    gc.collect()
    assert weight() is None


@on_a_cpu
@pytest.mark.filterwarnings("ignore::kit.KitWarning")
def test_a_remapping_and_a_dynamic_scaling_are_followed_past_the_trained_length():
    model = tiny_model(num_hidden_layers=1)
    kit.remap_positions(model, "self_extend", window=4, group=3)
    kit.scale_rope(model, "dynamic", factor=2)
    assert_compiles_right(model, PROMPTS[1:])


def test_what_cannot_be_compiled_is_named():
    model, tokenizer = tiny_model("mixtral"), tiny_tokenizer()
    kit.quantize(model, "int8")
    with pytest.raises(kit.KitError, match="own cache"):
        kit.generate(model, tokenizer, "x", max_new_tokens=2, compile=True, use_cache=False)
    with pytest.raises(kit.KitError, match="quantized experts"):
        kit.generate(model, tokenizer, "x", max_new_tokens=2, compile=True)
    assert len(kit.generate(model, tokenizer, "x", max_new_tokens=2).token_ids) == 2


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(torch.OutOfMemoryError, torch.OutOfMemoryError), (RuntimeError, kit.KitError)],
)
def test_a_failure_to_compile_is_explained_unless_memory_ran_out(raised, seen):
    call = Mock(side_effect=[RuntimeError("fail_on_recompile"), raised("the cause")])
    with pytest.raises(seen, match="the cause"):
        compiler.call_or_compile(call, print)


def test_calls_share_the_memory_of_their_caches_where_the_whole_step_is_one_graph(monkeypatch):
    addresses = set()

    def step(outer, keyword, ids, positions, mask, buffers, slot):
        addresses.add(buffers[0][0].data_ptr())
        return compiled._step(outer, keyword, ids, positions, mask, buffers, slot)

    monkeypatch.setattr(compiled, "BY_LAYER", ())
    monkeypatch.setattr(compiled, "_compiled_step", lambda _: step)
    model = tiny_model(max_position_embeddings=2048)
    held = []  # so that the allocator does not give the same address by chance
    for prompts in (["long " * 60, "z"], ["x" * 125, "y" * 3], ["other", "words"]):
        assert_compiles_right(model, prompts)
        held.append(torch.empty(2**16))
    assert len(addresses) == 1
