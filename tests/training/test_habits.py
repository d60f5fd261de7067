"""A model that is set up for training survives copying, DataParallel and Ctrl-C."""

import copy
import pickle
import warnings

import pytest
import torch

import kit
from tests.habits import interrupted, lines_run, replica_on
from tests.tiny import logits, tiny_model, tiny_tokenizer, token_ids
from tests.training.helpers import pretend_training

IDS = token_ids(2, 8)


def in_place(change, *args, **options):
    return lambda model: (change(model, *args, **options), model)[1]


prepare = in_place(kit.prepare_for_training)
SETUPS = {
    "prepare, lora": [prepare, kit.add_lora],
    "lora, prepare, int8": [kit.add_lora, prepare, in_place(kit.quantize, "int8")],
    "int4, deep prompt": [
        in_place(kit.quantize, "int4"),
        lambda model: kit.add_prompt(model, length=2, deep=True),
    ],
    "nf4, lora, value head": [
        in_place(kit.quantize, "nf4"),
        prepare,
        kit.add_lora,
        kit.add_value_head,
    ],
    "fp32 norms": [
        torch.nn.Module.bfloat16,
        in_place(kit.prepare_for_training, fp32_norms=True, fp32_head=True),
    ],
}


def set_up(name, seed):
    model = pretend_training(tiny_model(tie_word_embeddings=True), seed)
    for step in SETUPS[name]:
        model = step(model)
    return pretend_training(model, seed)


@torch.no_grad()
def loss(model):
    return model(input_ids=IDS, labels=IDS).loss.item()


@pytest.mark.parametrize("name", SETUPS)
def test_copies_are_independent_and_equal(name):
    model = set_up(name, seed=1)
    expected, copies = loss(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert loss(pretend_training(model, seed=2)) != expected
    assert [loss(one) for one in copies] == [expected, expected]


@pytest.mark.parametrize("name", [name for name in SETUPS if "nf4" not in name])
def test_a_replica_runs_on_its_own_weights(name):
    model, other = set_up(name, seed=1), set_up(name, seed=2)
    for own, theirs in zip(model.buffers(), other.buffers(), strict=True):
        theirs.copy_(own)  # a replica here shares the original's buffers
    assert loss(replica_on(model, other)) == loss(other) != loss(model)


def grown_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    return tokenizer


def with_lora(model):
    return pretend_training(kit.add_lora(model, targets=["q_proj", "lm_head"], train_norms=True))


CHANGES = {
    "quantize": (lambda model: model, lambda model: kit.quantize(model, "int8")),
    "add_lora": (with_lora, lambda model: kit.add_lora(model, targets="v_proj")),
    "merge_adapter": (with_lora, kit.merge_adapter),
    "merge into int8": (
        lambda model: with_lora(in_place(kit.quantize, "int8")(model)),
        kit.merge_adapter,
    ),
    "resize_vocab": (lambda model: model, lambda model: kit.resize_vocab(model, grown_tokenizer())),
}


def state(model):
    outer = next(
        module
        for module in model.modules()
        if hasattr(module, "lm_head") and "config" in vars(module)
    )
    names = [(name, weight.requires_grad) for name, weight in outer.named_parameters()]
    return names, sorted(vars(outer)), outer.config.to_dict(), logits(outer, IDS).tolist()


@pytest.mark.parametrize("name", CHANGES)
def test_an_interrupt_leaves_the_model_as_it_was_or_fully_changed(name, every=None):
    build, change = CHANGES[name]
    warnings.simplefilter("ignore")
    start = build(tiny_model(tie_word_embeddings=True, num_hidden_layers=1))
    torch.manual_seed(0)
    model = copy.deepcopy(start)
    count = lines_run(lambda: change(model))
    before, after = state(start), state(model)
    assert before != after
    model = copy.deepcopy(start)
    # The guard is one mechanism, so lines spread over the call and all of the last few stand for the rest.
    for line in sorted({*range(0, count, every or count // 20), *range(count - 8, count)}):
        torch.manual_seed(0)
        assert interrupted(lambda: change(model), line)  # noqa: B023
        if (now := state(model)) != before:
            assert now == after, line
            model = copy.deepcopy(start)
