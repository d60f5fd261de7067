import pytest
import torch

import kit
from kit.probes.passkey import _keys, build_prompt
from tests.tiny import SMOLLM, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("length", [400, 901])
@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_a_prompt_has_its_exact_length_and_depth(length, depth):
    tokenizer = tiny_tokenizer()
    prompt = build_prompt(tokenizer, length, depth, 12345)
    assert len(prompt.ids) == length
    assert tokenizer.decode([prompt.ids[index] for index in prompt.key_positions]) == "1234512345"
    assert tokenizer.decode(prompt.ids[-prompt.answer_length :]) == " 12345"
    before, after = tokenizer.decode(prompt.ids).split("Keep it in mind")
    rounds = before.count("The tide") + after.count("The tide")
    assert abs(before.count("The tide") - depth * rounds) <= 1


def test_the_control_is_unscaled_and_runs_repeat():
    model, tokenizer = tiny_model(max_position_embeddings=300), tiny_tokenizer()
    options = {"lengths": [300, 600], "depths": [0.2, 0.8], "trials": 2}
    plain = kit.passkey(model, tokenizer, **options).table
    patch = kit.scale_rope(model, "linear", factor=4)
    result = kit.passkey(model, tokenizer, **options)
    assert patch.active and (result.table["trials"] == 2).all()
    assert (result.table["loss"] == plain["loss"]).tolist() == plain["control"].tolist() == [True] * 2 + [False] * 4
    assert not kit.passkey(model, tokenizer, **options, seed=1).table.equals(result.table)
    assert [text.get_text() for text in result.plot().axes[0].texts] == ["0/2"] * 6


@pytest.mark.hub
def test_accuracy_is_that_of_greedy_generation_and_retrieval_heads_matter(real_model):
    model, tokenizer = real_model(SMOLLM)
    options = {"lengths": 150, "depths": 0.5, "trials": 2}
    found = 0
    for key in _keys(2, 0):
        prompt = build_prompt(tokenizer, 150, 0.5, key)
        ids = torch.tensor([prompt.ids[: -prompt.answer_length]], device=model.device)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=prompt.answer_length)
        found += out[0].tolist() == prompt.ids
    assert kit.passkey(model, tokenizer, **options).table["correct"].tolist() == [found, found] == [2, 2]

    heads = kit.retrieval_heads(model, tokenizer, length=150, trials=1)[["layer", "head"]].to_numpy()
    for chosen, expected in ((heads[:20], 0), (heads[-3:], 2)):
        with kit.ablate_heads(model, chosen):
            assert kit.passkey(model, tokenizer, **options).table["correct"][1] == expected


@pytest.mark.parametrize(
    ("options", "named"),
    [({"lengths": 20}, "at least"), ({"depths": [50]}, "depth"), ({"lengths": []}, "empty"), ({"trials": 0}, "trials")],
)
def test_bad_requests_are_named(options, named):
    with pytest.raises(kit.KitError, match=named):
        kit.passkey(tiny_model(max_position_embeddings=300), tiny_tokenizer(), **options)
