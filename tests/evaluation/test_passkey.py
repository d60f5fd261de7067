import re

import pytest
import torch

import kit
from kit.evaluation.passkey import PromptBuilder, random_keys
from tests.evaluation.special_tokens import framing_tokenizer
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


@pytest.mark.parametrize("chat", [False, True])
def test_special_tokens_stand_only_where_they_belong(chat):
    tokenizer = framing_tokenizer()
    for haystack in (
        "Some <s>struck</s> words.",
        kit.documents(["One text.", "Another."], tokenizer),
        None,
    ):
        ids = (
            PromptBuilder(tokenizer, chat=chat, haystack=haystack, tokens=500)
            .build(500, 0.5, [12345])
            .ids
        )
        text, specials = (
            tokenizer.decode(ids),
            [token for token in ids if token in tokenizer.all_special_ids],
        )
        assert len(ids) == 500 and tokenizer.decode(specials) == (
            "<s><pad></s><pad>" if chat else "<s>"
        )
        assert text.startswith("<s><pad>A pass key" if chat else "<s>A pass key")
        assert text.endswith(f"pass key?{'</s><pad>Reply:' * chat} The pass key is 12345")


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_several_keys_in_the_users_own_haystack(tmp_path, depth):
    (path := tmp_path / "notes.txt").write_text(
        " ".join(f"Sentence {letter} is here." for letter in "abcdefgh" * 20)
    )
    tokenizer, keys = tiny_tokenizer(), [11111, 22222, 33333]
    prompt = PromptBuilder(tokenizer, haystack=path, tokens=2000).build(2000, depth, keys)
    *hidden, asked = re.findall(
        r"The (\w+) pass key is (\d+)", text := tokenizer.decode(prompt.ids)
    )
    assert (
        len(prompt.ids) == 2000
        and len(dict(hidden)) == 3
        and sorted(int(key) for _, key in hidden) == keys
    )
    assert asked in hidden and asked[1] == "11111" and "tide" not in text
    assert tokenizer.decode([prompt.ids[index] for index in prompt.key_positions]) == "1111111111"
    assert abs(prompt.key_positions[0] / 2000 - depth) < 0.12
    assert all(before in ".\n" for before in re.findall(r"(?s)(.) The \w+ pass key is \d+\.", text))


def test_the_new_options_reach_the_prompt():
    model, tokenizer, seen = tiny_model(max_position_embeddings=500), framing_tokenizer(), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: seen.append(args[0].flatten())
    )
    kit.passkey(
        model, tokenizer, lengths=500, depths=0.5, trials=1, chat=True, haystack="Hay.", keys=2
    )
    text = tokenizer.decode(max(seen, key=len))
    assert "Reply:" in text and "Hay. Hay." in text and text.count("Keep it in mind") == 2


def test_the_control_is_unscaled_and_runs_repeat():
    model, tokenizer = tiny_model(max_position_embeddings=300), tiny_tokenizer()
    options = {"lengths": [300, 600], "depths": [0.2, 0.8], "trials": 2}
    plain = kit.passkey(model, tokenizer, **options).table
    patch = kit.scale_rope(model, "linear", factor=4)
    result = kit.passkey(model, tokenizer, **options)
    assert patch.active and (result.table["trials"] == 2).all()
    assert (
        (result.table["loss"] == plain["loss"]).tolist()
        == plain["control"].tolist()
        == [True] * 2 + [False] * 4
    )
    assert not kit.passkey(model, tokenizer, **options, seed=1).table.equals(result.table)
    assert [text.get_text() for text in result.plot().axes[0].texts] == ["0/2"] * 6


@pytest.mark.hub
def test_accuracy_is_that_of_greedy_generation_and_retrieval_heads_matter(real_model):
    model, tokenizer = real_model(SMOLLM)
    options = {"lengths": 150, "depths": 0.5, "trials": 2}
    found = 0
    for keys in random_keys(2, 0):
        prompt = PromptBuilder(tokenizer).build(150, 0.5, keys)
        ids = torch.tensor([prompt.ids[: -prompt.answer_length]], device=model.device)
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=prompt.answer_length
        )
        found += out[0].tolist() == prompt.ids
    assert (
        kit.passkey(model, tokenizer, **options).table["correct"].tolist()
        == [found, found]
        == [2, 2]
    )

    heads = kit.retrieval_heads(model, tokenizer, length=150, trials=1)[
        ["layer", "head"]
    ].to_numpy()
    for chosen, expected in ((heads[:20], 0), (heads[-3:], 2)):
        with kit.ablate_heads(model, chosen):
            assert kit.passkey(model, tokenizer, **options).table["correct"][1] == expected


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
