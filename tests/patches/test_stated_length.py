import copy
import itertools
import json
import pickle

import pytest
import torch

import kit
from tests.tiny import TRAINED, logits, tiny_model, tiny_multimodal, tiny_tokenizer, token_ids


def halved(q_pos, k_pos, at):
    return q_pos / 2, k_pos / 2


def remap(kind="rerope", **options):
    return lambda model: kit.remap_positions(model, kind, **options)


def scale(kind="dynamic", **options):
    return lambda model: kit.scale_rope(model, kind, **options)


# Each patch, with the length that the harness should then read.
PATCHES = {
    "rerope": (remap(), 4 * TRAINED),
    "leaky to a length": (remap("leaky", length=100), 100),
    "self_extend": (remap("self_extend"), 4 * TRAINED),
    "sinks to less than it had": (remap("sinks", length=5), TRAINED),
    "function": (remap(halved), 4 * TRAINED),
    "function to a length": (remap(halved, length=50), 50),
    "dynamic": (scale(factor=2), 4 * TRAINED),
    "dynamic by more": (scale(factor=8), 8 * TRAINED),
    "dynamic to a length": (scale(length=40), 40),
    "yarn": (scale("yarn", factor=6), 6 * TRAINED),
}
MODELS = {
    "llama": tiny_model,
    "multimodal": tiny_multimodal,
    "a stray key": lambda: tiny_model(n_positions=TRAINED),
}


def stated(model):
    config = model.config.get_text_config()
    return getattr(config, "n_positions", config.max_position_embeddings)


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_states_its_length_until_it_is_undone(name, build):
    apply, length = PATCHES[name]
    model = MODELS[build]()
    before = copy.deepcopy(model.config)
    patch = apply(model)
    kit.perplexity(model, token_ids(1, 8))
    assert stated(model) == length
    assert kit.read_spec(model).rope.trained_length == TRAINED
    patch.undo()
    assert model.config == before


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_stacked_patches_state_the_longest_in_any_order_of_undoing(order):
    model = tiny_model()
    patches = [kit.use_kernels(model), scale(length=40)(model), remap(length=50)(model)]
    lengths = [TRAINED, 40, 50]
    for index in order:
        assert stated(model) == max(lengths)
        patches[index].undo()
        lengths[index] = TRAINED
    assert model.config == tiny_model().config


def test_a_patch_that_changes_nothing_else_in_the_config_is_followed():
    model = tiny_model()
    kit.use_kernels(model)
    kit.remap_positions(model, "rerope", length=50)
    with kit.remap_positions(model, "rerope", length=70):
        assert stated(model) == 70
    assert stated(model) == 50
    assert stated(copy.deepcopy(model)) == stated(pickle.loads(pickle.dumps(model))) == 50


@pytest.mark.parametrize("build", MODELS)
def test_no_save_and_no_spec_has_the_stated_length(build, tmp_path):
    def configs(folder):
        model.save_pretrained(folder / "plain")
        kit.save(model, folder / "kit")
        files = [json.loads(path.read_text()) for path in sorted(folder.glob("*/config.json"))]
        return [*files, model.config.to_dict(), repr(kit.read_spec(model))]

    model = MODELS[build]()
    expected = configs(tmp_path / "before")
    kit.remap_positions(model, halved, length=12_345)
    with pytest.warns(kit.KitWarning, match="not saved"):
        assert configs(tmp_path / "after") == expected


@pytest.mark.parametrize(
    ("apply", "length"),
    [
        (remap(), 64),
        (remap("leaky", length=160), 160),
        (scale(factor=2), 64),
        (scale(factor=8), 128),
    ],
)
def test_a_loaded_model_states_a_length_again(apply, length, tmp_path):
    model = tiny_model()
    apply(model)
    kit.save(model, tmp_path)
    assert "n_positions" not in (tmp_path / "config.json").read_text()
    loaded = kit.load_model(tmp_path)
    assert stated(loaded) == length
    with kit.remap_positions(loaded, "rerope", length=1000):
        assert stated(loaded) == 1000
    assert stated(loaded) == length
    assert "n_positions" not in loaded.config.to_dict()


def test_a_model_with_learned_positions_keeps_its_limit():
    model = tiny_model("gpt2")
    for apply in (remap(), remap(halved), scale(factor=2)):
        with pytest.raises(kit.KitError, match="rotary"):
            apply(model)
    with kit.use_kernels(model):
        assert model.config.n_positions == model.config.to_dict()["n_positions"] == TRAINED


def in_the_harness(model, tokenizer, prompt, answer):
    """The harness's log-probability of `answer`, and its greedy reply, on two local tasks."""
    lm_eval = pytest.importorskip("lm_eval")
    from datasets import Dataset
    from lm_eval.models.huggingface import HFLM

    questions = Dataset.from_list([{"prompt": prompt, "answer": answer}])
    common = {
        "custom_dataset": lambda **_: {"test": questions},
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "target_delimiter": "",
    }
    replying = {"until": ["never"], "max_gen_toks": 4, "do_sample": False}
    tasks = [
        {"task": "score", "output_type": "loglikelihood", **common},
        {"task": "reply", "output_type": "generate_until", "generation_kwargs": replying, **common},
    ]
    report = lm_eval.simple_evaluate(
        HFLM(model, tokenizer=tokenizer),
        tasks=tasks,
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    (score,), (reply,) = (
        report["samples"][name][0]["filtered_resps"] for name in ("score", "reply")
    )
    return score[0], reply


@pytest.mark.parametrize("name", ["rerope", "function", "dynamic"])
def test_the_harness_reads_a_long_prompt_whole(name):
    def log_probability(ids):
        scores = logits(model, torch.tensor([ids[:-1]], device=model.device))
        return scores[0, -1].log_softmax(dim=-1)[ids[-1]].item()

    model, tokenizer = tiny_model(), tiny_tokenizer(pad_token="<pad>")
    prompt, answer = "The code is 7, and much else follows. The code:", "7"
    ids = tokenizer(prompt + answer).input_ids
    apply, _ = PATCHES[name]
    with apply(model):
        score, reply = in_the_harness(model, tokenizer, prompt, answer)
        assert score == pytest.approx(log_probability(ids), abs=1e-5)
        assert score != pytest.approx(log_probability(ids[-TRAINED - 1 :]), abs=1e-2)
        start = torch.tensor([ids[:-1]], device=model.device)
        tokens = model.generate(start, max_new_tokens=4, eos_token_id=tokenizer.eos_token_id)
        assert reply == tokenizer.decode(tokens[0, len(ids) - 1 :], skip_special_tokens=True)
    score, _ = in_the_harness(model, tokenizer, prompt, answer)
    assert score == pytest.approx(log_probability(ids[-TRAINED - 1 :]), abs=1e-5)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_the_harness_takes_a_packed_model_and_leaves_it_as_it_was(scheme, tied):
    model = tiny_model(intermediate_size=128, tie_word_embeddings=tied)
    tokenizer = tiny_tokenizer(pad_token="<pad>")
    kit.quantize(model, scheme)
    ids = torch.tensor([tokenizer("The code:7").input_ids], device=model.device)
    before = logits(model, ids[:, :-1])
    score, _ = in_the_harness(model, tokenizer, "The code:", "7")
    assert score == pytest.approx(before[0, -1].log_softmax(dim=-1)[ids[0, -1]].item(), abs=1e-5)
    assert logits(model, ids[:, :-1]).equal(before)
