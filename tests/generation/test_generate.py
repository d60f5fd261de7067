import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kit
from kit.generation.choices import Choice
from kit.generation.result import Generation
from kit.model.parts import attention_modules
from tests.tiny import (
    CURRENT_FAMILIES,
    DEVICE,
    SMOLLM,
    logits,
    tiny_model,
    tiny_multimodal,
    tiny_tokenizer,
)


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
    alone = kit.generate(*pair, prompts[1], max_new_tokens=8)
    assert outs[1].text == pair[1].decode(outs[1].token_ids) == alone.text
    assert outs[0].finish == "length" and outs[0].tokens_per_second > 0


def test_token_ids_in_any_form_are_one_prompt(pair):
    encoding = pair[1]("some text", return_tensors="pt")
    ids = encoding.input_ids
    expected = stock_tokens(*pair, "some text", 5)
    text = kit.generate(*pair, "some text", max_new_tokens=5).text
    flat = [ids[0], ids[0].tolist(), list(ids[0]), list(ids[0].numpy()), pair[1]("some text")]
    for prompt in [ids, ids.int(), ids.numpy(), encoding, *flat]:
        out = kit.generate(*pair, prompt, max_new_tokens=5)
        assert (out.token_ids, out.text, out.prompt_ids) == (expected, text, ids[0].tolist())


def test_several_rows_of_token_ids_are_a_batch_without_their_padding(pair):
    def tokens(prompts):
        return [out.token_ids for out in kit.generate(*pair, prompts, max_new_tokens=5)]

    tokenizer = pair[1]
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    texts = ["a longer prompt", "short", "other"]
    expected = [stock_tokens(*pair, text, 5) for text in texts]
    rows = tokenizer(texts).input_ids
    assert tokens(rows) == tokens(tokenizer(texts)) == expected
    assert tokens([tokenizer(text) for text in texts]) == expected
    assert tokens([texts[0], rows[1], torch.tensor([rows[2]])]) == expected
    assert tokens(torch.tensor(rows[1:])) == expected[1:]
    assert tokens(rows[:1]) == tokens(tokenizer(texts[:1])) == expected[:1]
    for side in ("left", "right"):
        padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        assert tokens(padded) == expected


def test_a_row_ends_at_its_own_end_token(pair):
    free = stock_tokens(*pair, "one", 8)
    pair[0].generation_config.eos_token_id = [free[2]]
    short, long = kit.generate(*pair, ["one", "another"], max_new_tokens=8)
    assert (short.token_ids, short.finish, len(long.token_ids)) == (free[:3], "eos", 8)


def test_a_seed_fixes_the_sample_and_spares_the_global_generator(pair):
    def sample(seed):
        options = {"do_sample": True, "temperature": 1.5, "seed": seed}
        return kit.generate(*pair, "x", max_new_tokens=12, **options).token_ids

    state = torch.get_rng_state()
    assert sample(1) == sample(1) != sample(2)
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
        "{% for m in messages %}[{{m.role}}]{{m.content}}{% endfor %}"
        "{{'>' * add_generation_prompt}}"
    )
    messages = [{"role": "user", "content": "hi"}]
    expected = stock_tokens(model, tokenizer, "[user]hi>", 5)
    assert kit.generate(*pair, "hi", chat=True, max_new_tokens=5).token_ids == expected
    assert kit.generate(*pair, messages, max_new_tokens=5).token_ids == expected
    first, second = kit.generate(*pair, [messages, messages], max_new_tokens=5)
    assert first.token_ids == second.token_ids == expected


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
        ([1, 2], {"chat": True}, "used as they are"),
        ([1, -2], {}, "outside this model's"),
        ([1, 10**6], {}, "outside this model's"),
        ([1.0, 2.0], {}, "integers"),
        ([1, "x"], {}, "must be token ids"),
        (torch.zeros(1, 0, dtype=torch.long), {}, "empty"),
        ("x", {"max_new_tokens": 0}, "max_new_tokens"),
        ("x", {"stop": ""}, "stop"),
        ("x", {"temperature": 0.5}, "do_sample=True"),
        ("x", {"temperature": 0, "do_sample": True}, "temperature"),
        ("x", {"temprature": 1}, "no option 'temprature'"),
        ("x", {"num_beams": 2}, "num_beams"),
        ("x", {"top_k": -1, "do_sample": True}, "top_k"),
        ("x", {"eos_token_id": "</s>"}, "stop="),
        ("x", {"logits_processor": [3]}, "list of functions"),
        ("x", {"bad_words_ids": [[999]]}, "999"),
        ("x", {"cache_implementation": "fast"}, "cache_implementation"),
        ("xyz", {"max_length": 3}, "includes the prompt"),
        (["x", "y"], {"stream": True}, "one prompt"),
    ],
)
def test_bad_requests_are_named(pair, prompt, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.generate(*pair, prompt, **options)


@pytest.mark.hub
def test_stop_strings_and_streaming(real_model, capsys):
    pair = real_model(SMOLLM)
    prompt = "1, 2, 3, 4,"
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


@pytest.mark.parametrize(
    "options", [{}, {"prompt_lookup_num_tokens": 3}, {"do_sample": True, "temperature": 3.0}]
)
def test_choices_are_the_models_probabilities(pair, options):
    out = kit.generate(*pair, "abcabcab", max_new_tokens=6, seed=0, **options)
    ids = torch.tensor([pair[1]("abcabcab").input_ids + out.token_ids], device=DEVICE)
    expected = logits(pair[0], ids)[0, 7:-1].softmax(dim=-1)
    table = out.choices().table
    chosen = expected[range(6), out.token_ids]
    assert table["probability"].tolist() == pytest.approx(chosen.tolist(), rel=1e-3)
    expected[range(6), out.token_ids] = 0
    runners_up = [share for _, share in table["runners_up"][5]]
    assert runners_up == pytest.approx(expected[5].topk(4).values.tolist(), rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_choices_show_tokens_as_text():
    choice = Choice("<script>$x$\n", 0.5, [('"><b>$\\y$你', 0.4)])
    choices = Generation("", [1], 1.0, "eos", [choice]).choices()
    html = choices._repr_html_()
    assert "<script>" not in html and '"><b>$' not in html and "$x$" not in html and "40.0%" in html
    figure = choices.plot()
    bars = [(bar.get_x(), bar.get_width()) for bar in figure.axes[0].patches]
    assert bars == [(0, 0.5), pytest.approx((0.5, 0.4))]
    # Drawing it would fail on parsed mathematics or a missing glyph.
    assert figure._repr_png_().startswith(b"\x89PNG")


def scripted(pair, text, **options):
    """What `generate` makes of a model that would write `text`."""
    script = pair[1](text).input_ids

    def force(so_far, scores):
        forced = torch.full_like(scores, -1e9)
        forced[:, script[so_far.shape[1] - 1]] = 0
        return forced

    out = kit.generate(*pair, "x", max_new_tokens=len(script), logits_processor=[force], **options)
    return out.text, out.finish


def test_every_spelling_of_an_ending_ends_the_text(pair):
    (dot,) = pair[1](".").input_ids
    ids = torch.tensor([dot])
    for eos in (dot, [dot], (dot, 250), ids[0], ids, ids.numpy()):
        assert scripted(pair, "ab.cd", eos_token_id=eos) == ("ab", "eos")
    assert scripted(pair, "ab.cd", stop="b.") == ("a", "stop")
    assert scripted(pair, "ab.cd", stop_strings="b.") == ("a", "stop")
    assert scripted(pair, "ab.cd", stop_strings=["z", "b."], stop="y") == ("a", "stop")
    criteria = [lambda so_far, _: so_far[:, -1] == dot]
    assert scripted(pair, "ab.cd", stopping_criteria=criteria) == ("ab.", "stop")
    assert scripted(pair, "ab.cd", max_length=3) == ("ab", "length")
    assert scripted(pair, "ab.cd", max_time=1e-9) == ("a", "time")
    pair[0].generation_config.stop_strings = "."
    assert scripted(pair, "ab.cd") == ("ab", "stop")
    assert scripted(pair, "ab.cd", stop_strings=None) == ("ab.cd", "length")


def test_the_tokenizers_end_token_and_special_stop_strings_count(pair):
    pair[1].add_special_tokens({"additional_special_tokens": ["<pad>", "<end>"]})
    pair[0].generation_config.eos_token_id = 259
    assert scripted(pair, "ab</s>cd") == ("ab", "eos")
    assert scripted(pair, "ab</s>cd", eos_token_id=None) == ("abcd", "length")
    assert scripted(pair, "a<pad>b<end>cd", stop="<end>") == ("ab", "stop")


def test_whole_numbers_serve_for_floats_and_added_tokens_need_rows(pair):
    def sample(number):
        options = {"temperature": number, "repetition_penalty": number}
        return kit.generate(*pair, "x", do_sample=True, seed=0, max_new_tokens=4, **options)

    whole = sample(2)
    assert whole.token_ids == sample(2.0).token_ids and whole.prompt_ids == pair[1]("x").input_ids
    pair[1].add_tokens([f"<{index}>" for index in range(5)])
    with pytest.raises(kit.KitError, match="resize_vocab"):
        kit.generate(*pair, "<4>")


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_longrope_is_right_for_each_row_that_crosses_the_trained_length(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    prompts = ["hello there", "hi you", "a" * 16, "b" * 19]
    kit.scale_rope(model, "longrope", factor=4, long_factor=list(range(1, 9)))
    outs = kit.generate(model, tokenizer, prompts, max_new_tokens=14, eos_token_id=None)
    for prompt, out in zip(prompts, outs, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids.to(DEVICE)
        for _ in range(14):
            token = logits(model, ids, use_cache=False)[:, -1:].argmax(dim=-1)
            ids = torch.cat([ids, token], dim=1)
        assert out.token_ids == ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", [*CURRENT_FAMILIES, "multimodal"])
def test_a_long_padded_batch_builds_no_square_mask_and_each_row_is_as_alone(family, monkeypatch):
    monkeypatch.setattr("kit.generation.generate.SMALL_MASK", 4)
    options = {"attention": "eager", "max_position_embeddings": 64}
    model = tiny_multimodal(**options) if family == "multimodal" else tiny_model(family, **options)
    tokenizer = tiny_tokenizer()
    prompts = ["a longer prompt", "short one"]
    expected = [stock_tokens(model, tokenizer, prompt, 6) for prompt in prompts]
    masks = []

    def note_mask(_, args, given):
        masks.append(given["attention_mask"])

    attention_modules(model)[1].register_forward_pre_hook(note_mask, with_kwargs=True)
    outs = kit.generate(model, tokenizer, prompts, max_new_tokens=6, eos_token_id=None)
    assert [out.token_ids for out in outs] == expected
    assert masks[0].shape[-1] < len(prompts[0])


def test_learned_positions_set_a_hard_limit():
    pair = tiny_model("gpt2"), tiny_tokenizer()
    with pytest.warns(kit.KitWarning, match="can add only 5"):
        assert len(kit.generate(*pair, "x" * 12, eos_token_id=None).token_ids) == 5
    with pytest.raises(kit.KitError, match="cannot read 17"):
        kit.generate(*pair, "x" * 17)


def test_threads_keep_their_own_seeds_and_leave_no_patch(pair):
    model, tokenizer = pair
    models = [model, model, tiny_model()]
    begun = threading.Barrier(3)

    def sample(index, together=False):
        if together:
            begun.wait()
        options = {"max_new_tokens": 12, "do_sample": True, "seed": index}
        return kit.generate(models[index], tokenizer, "abc", **options).token_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sample, range(3), [True] * 3)) == [sample(index) for index in range(3)]
    assert kit.active_patches(pair[0]) == []
