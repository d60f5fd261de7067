import pytest
import torch

import kit
from kit.generation import cache
from kit.model.parts import cache_keyword
from tests.tiny import assert_same_logits, logits, tiny_model, tiny_tokenizer

PROMPTS = ["A prompt that is longer than the cache.", "Short", "Somewhat longer one."]


def decode(model, new_tokens=20):
    """The logits [B, steps, vocabulary], the tokens that were read, and the largest cache."""
    steps, read, slots = [], [], []

    def note(_, args, given, out):
        steps.append(out.logits[:, -1])
        read.append(given["input_ids"])
        slots.append(max(layer.keys.shape[2] for layer in given[cache_keyword(model)].layers))

    with model.register_forward_hook(note, with_kwargs=True):
        kit.generate(model, tiny_tokenizer(), PROMPTS, max_new_tokens=new_tokens, eos_token_id=None)
    return torch.stack(steps, dim=1), torch.cat(read, dim=1), max(slots)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "smollm3", "deepseek_v3"])
def test_the_cache_is_bounded_and_gives_the_logits_of_a_whole_pass(family, monkeypatch):
    monkeypatch.setattr(cache, "DROPPED_AT_ONCE", 3)
    model = tiny_model(family)
    kit.remap_positions(model, "sinks", window=4, sinks=2)
    steps, read, slots = decode(model)
    assert slots < 2 + 4 + 3
    for row, prompt in enumerate(PROMPTS):
        padding = len(PROMPTS[0]) - len(prompt)
        assert_same_logits(steps[row], logits(model, read[row, None, padding:])[0, -20:])


def test_an_edit_still_gets_true_indices(monkeypatch):
    monkeypatch.setattr(cache, "DROPPED_AT_ONCE", 3)
    model = tiny_model()
    kit.remap_positions(model, "sinks", window=4, sinks=2)
    kit.edit_attention(model, score_mod=lambda score, b, h, q, k: score + 3 * (k == 1))
    steps, read, _ = decode(model, 6)
    assert_same_logits(steps[0], logits(model, read[:1])[0, -6:])


def test_generation_warns_only_past_a_remappings_reach():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    kit.remap_positions(model, "leaky", window=8, factor=3)
    kit.generate(model, tokenizer, "x" * 28, max_new_tokens=2)
    with pytest.warns(kit.KitWarning, match="past the 30"):
        kit.generate(model, tokenizer, "x" * 29, max_new_tokens=2)
