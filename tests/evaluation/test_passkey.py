import re

import pytest
import torch

import kit
from kit.evaluation.passkey_prompts import PromptBuilder, random_keys
from tests.evaluation.special_tokens import framing_tokenizer, record_inputs
from tests.tiny import SMOLLM, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("length", [400, 901])
@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_a_prompt_has_its_exact_length_and_depth(length, depth):
    tokenizer = tiny_tokenizer()
    prompt = PromptBuilder(tokenizer).build(length, depth, [12345])
    assert len(prompt.ids) == length
    assert tokenizer.decode([prompt.ids[index] for index in prompt.key_positions]) == "1234512345"
    assert tokenizer.decode(prompt.ids[-prompt.answer_length :]) == " 12345"
    before, after = tokenizer.decode(prompt.ids).split("Keep it in mind")
    rounds = before.count("The tide") + after.count("The tide")
    assert abs(before.count("The tide") - depth * rounds) <= 1


@pytest.mark.parametrize(
    ("chat", "specials", "start", "end"),
    [
        (False, "<s>", "<s>A pass key", "pass key? The"),
        (True, "<s><pad></s><pad>", "<s><pad>A pass key", "pass key?</s><pad>Reply: The"),
    ],
)
def test_special_tokens_stand_only_where_they_belong(chat, specials, start, end):
    tokenizer = framing_tokenizer()
    documents = kit.documents(["One text.", "Another."], tokenizer)
    for haystack in ("Some <s>struck</s> words.", documents, None):
        builder = PromptBuilder(tokenizer, chat=chat, haystack=haystack, tokens=500)
        ids = builder.build(500, 0.5, [12345]).ids
        assert len(ids) == 500
        found = [token for token in ids if token in tokenizer.all_special_ids]
        assert tokenizer.decode(found) == specials
        text = tokenizer.decode(ids)
        assert text.startswith(start) and text.endswith(f"{end} pass key is 12345")


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_several_keys_in_the_users_own_haystack(tmp_path, depth):
    path = tmp_path / "notes.txt"
    path.write_text(" ".join(f"Sentence {letter} is here." for letter in "abcdefgh" * 20))
    tokenizer = tiny_tokenizer()
    keys = [11111, 22222, 33333]
    prompt = PromptBuilder(tokenizer, haystack=path, tokens=2000).build(2000, depth, keys)
    text = tokenizer.decode(prompt.ids)
    *hidden, asked = re.findall(r"The (\w+) pass key is (\d+)", text)
    assert len(prompt.ids) == 2000
    assert len(dict(hidden)) == 3 and sorted(int(key) for _, key in hidden) == keys
    assert asked in hidden and asked[1] == "11111" and "tide" not in text
    assert tokenizer.decode([prompt.ids[index] for index in prompt.key_positions]) == "1111111111"
    assert abs(prompt.key_positions[0] / 2000 - depth) < 0.12
    assert all(before in ".\n" for before in re.findall(r"(?s)(.) The \w+ pass key is \d+\.", text))


def test_the_options_reach_the_prompt():
    model = tiny_model(max_position_embeddings=500)
    tokenizer = framing_tokenizer()
    seen = record_inputs(model)
    options = {"chat": True, "haystack": "Hay.", "keys": 2}
    kit.passkey(model, tokenizer, lengths=500, depths=0.5, trials=1, **options)
    text = tokenizer.decode(max(seen, key=len))
    assert "Reply:" in text and "Hay. Hay." in text and text.count("Keep it in mind") == 2


def test_the_control_is_unscaled_and_runs_repeat():
    model, tokenizer = tiny_model(max_position_embeddings=300), tiny_tokenizer()
    options = {"lengths": [300, 600], "depths": [0.2, 0.8], "trials": 2}
    plain = kit.passkey(model, tokenizer, **options).table
    patch = kit.scale_rope(model, "linear", factor=4)
    result = kit.passkey(model, tokenizer, **options)
    assert patch.active and (result.table["trials"] == 2).all()
    assert plain["control"].tolist() == [True] * 2 + [False] * 4
    assert (result.table["loss"] == plain["loss"]).tolist() == plain["control"].tolist()
    assert not kit.passkey(model, tokenizer, **options, seed=1).table.equals(result.table)
    assert [text.get_text() for text in result.plot().axes[0].texts] == ["0/2"] * 6


@pytest.mark.hub
def test_accuracy_is_that_of_greedy_generation_and_retrieval_heads_matter(real_model):
    model, tokenizer = real_model(SMOLLM)

    def keys_found():
        table = kit.passkey(model, tokenizer, lengths=150, depths=0.5, trials=1).table
        return table["correct"].tolist()

    (keys,) = random_keys(1, 0)
    prompt = PromptBuilder(tokenizer).build(150, 0.5, keys)
    ids = torch.tensor([prompt.ids[: -prompt.answer_length]], device=model.device)
    mask = torch.ones_like(ids)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=prompt.answer_length)
    assert out[0].tolist() == prompt.ids
    assert keys_found() == [1, 1]

    ranked = kit.retrieval_heads(model, tokenizer, length=150, trials=1)
    heads = ranked[["layer", "head"]].to_numpy()
    with kit.ablate_heads(model, heads[:20]):
        assert keys_found() == [1, 0]
    with kit.ablate_heads(model, heads[-3:]):
        assert keys_found() == [1, 1]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lengths": 20}, "at least"),
        ({"depths": [50]}, "depth"),
        ({"lengths": []}, "empty"),
        ({"trials": 0}, "trials"),
        ({"chat": True}, "no chat template"),
        ({"haystack": " "}, "haystack is empty"),
        ({"keys": 0}, "keys"),
    ],
)
def test_bad_requests_are_named(options, named):
    with pytest.raises(kit.KitError, match=named):
        kit.passkey(tiny_model(max_position_embeddings=300), tiny_tokenizer(), **options)
