import pytest
import torch

import kit
from kit.generation.result import Generation
from tests.tiny import DEVICE, SMOLLM, logits, tiny_model, tiny_tokenizer


@pytest.fixture
def pair():
    return tiny_model(max_position_embeddings=256), tiny_tokenizer()


def stock_tokens(model, tokenizer, text, count):
    ids = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()


def test_each_row_of_a_batch_is_what_transformers_gives_alone(pair):
    prompts = ["a", "a much longer prompt", "mid"]
    outs = kit.generate(*pair, prompts, max_new_tokens=8)
    assert [out.token_ids for out in outs] == [stock_tokens(*pair, prompt, 8) for prompt in prompts]
    assert outs[1].text == pair[1].decode(outs[1].token_ids) == kit.generate(*pair, prompts[1], max_new_tokens=8).text
    assert outs[0].finish == "length" and outs[0].tokens_per_second > 0


def test_a_row_ends_at_its_own_end_token(pair):
    free = stock_tokens(*pair, "one", 8)
    pair[0].generation_config.eos_token_id = [free[2]]
    short, long = kit.generate(*pair, ["one", "another"], max_new_tokens=8)
    assert (short.token_ids, short.finish, len(long.token_ids)) == (free[:3], "eos", 8)


def test_a_seed_fixes_the_sample_and_spares_the_global_generator(pair):
    state = torch.get_rng_state()
    first, again, other = (
        kit.generate(*pair, "x", do_sample=True, temperature=1.5, seed=seed, max_new_tokens=12).token_ids
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_is_off_and_the_mode_comes_back():
    model, tokenizer = tiny_model(attention_dropout=0.9), tiny_tokenizer()
    expected = stock_tokens(model, tokenizer, "abc", 6)
    assert kit.generate(model.train(), tokenizer, "abc", max_new_tokens=6).token_ids == expected
    assert all(module.training for module in model.modules())


def test_messages_go_through_the_chat_template(pair):
    model, tokenizer = pair
    with pytest.raises(kit.KitError, match="no chat template"):
        kit.generate(*pair, "hi", chat=True)
    tokenizer.chat_template = (
        "{% for m in messages %}[{{m.role}}]{{m.content}}{% endfor %}{{'>' * add_generation_prompt}}"
    )
    messages, expected = [{"role": "user", "content": "hi"}], stock_tokens(model, tokenizer, "[user]hi>", 5)
    assert kit.generate(*pair, "hi", chat=True, max_new_tokens=5).token_ids == expected
    assert kit.generate(*pair, messages, max_new_tokens=5).token_ids == expected
    assert [out.token_ids for out in kit.generate(*pair, [messages] * 2, max_new_tokens=5)] == [expected] * 2


def test_it_warns_only_past_the_trained_length():
    pair = tiny_model(), tiny_tokenizer()
    kit.generate(*pair, "x" * 12, max_new_tokens=4)
    with pytest.warns(kit.KitWarning, match="past the 16"):
        kit.generate(*pair, "x" * 12, max_new_tokens=5)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (7, {}, "A prompt is a string"),
        ([{"content": "x"}], {}, "role"),
        ("x", {"max_new_tokens": 0}, "max_new_tokens"),
        ("x", {"stop": ""}, "stop"),
        ("x", {"temperature": 0.5}, "do_sample=True"),
        ("x", {"temperature": 0, "do_sample": True}, "temperature"),
        ("x", {"temprature": 1}, "no option 'temprature'"),
        ("x", {"num_beams": 2}, "num_beams"),
        (["x", "y"], {"stream": True}, "one prompt"),
    ],
)
def test_bad_requests_are_named(pair, prompt, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.generate(*pair, prompt, **options)


@pytest.mark.hub
def test_stop_strings_and_streaming(real_model, capsys):
    pair, prompt = real_model(SMOLLM), "1, 2, 3, 4,"
    assert kit.generate(*pair, prompt, max_new_tokens=12).text == " 5, 6, 7, 8,"
    # "4," is only in the prompt, and the other string spans three tokens.
    out = kit.generate(*pair, prompt, max_new_tokens=12, stop=["4,", ", 7"], stream=True)
    assert (out.text, out.finish, len(out.token_ids)) == (" 5, 6", "stop", 8)
    assert capsys.readouterr().out == " 5, 6\n"

    shown = []
    kit.generate(*pair, prompt, max_new_tokens=3, stream=shown.append)
    assert shown[:3] == [" ", " 5", " 5,"]


def test_text_stays_text_in_html():
    html = Generation("<script>$x$", [1], 1.0, "eos")._repr_html_()
    assert "<script>" not in html and "$x$" not in html


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}, {"do_sample": True, "temperature": 3.0}])
def test_choices_are_the_models_probabilities(pair, options):
    out = kit.generate(*pair, "abcabcab", max_new_tokens=6, seed=0, **options)
    ids = torch.tensor([pair[1]("abcabcab").input_ids + out.token_ids], device=DEVICE)
    expected, table = logits(pair[0], ids)[0, 7:-1].softmax(dim=-1), out.choices().table
    assert table["probability"].tolist() == pytest.approx(expected[range(6), out.token_ids].tolist(), rel=1e-3)
    expected[range(6), out.token_ids] = 0
    assert [share for _, share in table["runners_up"][5]] == pytest.approx(expected[5].topk(4)[0].tolist(), rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_choices_show_tokens_as_text():
    choices = Generation("", [1], 1.0, "eos", [("<script>$x$\n", 0.5, [('"><b>$\\y$你', 0.4)])]).choices()
    html = choices._repr_html_()
    assert "<script>" not in html and '"><b>$' not in html and "$x$" not in html and "40.0%" in html
    assert choices.plot()._repr_png_()
