"""A model that is set up for training survives copying, DataParallel and Ctrl-C."""

import copy
import pickle
from functools import partial

import pytest
import torch

import kit
from kit.model.parts import find_outer
from tests.habits import interrupted, lines_run, replica_on
from tests.tiny import logits, tiny_model, token_ids
from tests.training.helpers import grown_tokenizer, pretend_training, trained_lora

IDS = token_ids(2, 8)
prepare = kit.prepare_for_training
int8, int4, nf4 = (partial(kit.quantize, scheme=scheme) for scheme in ("int8", "int4", "nf4"))

SETUPS = {
    "prepare, lora": [prepare, kit.add_lora],
    "lora, prepare, int8": [kit.add_lora, prepare, int8],
    "int4, deep prompt": [int4, partial(kit.add_prompt, length=2, deep=True)],
    "nf4, lora, value head": [nf4, prepare, kit.add_lora, kit.add_value_head],
    "fp32 norms": [torch.nn.Module.bfloat16, partial(prepare, fp32_norms=True, fp32_head=True)],
}


def after_steps(model, steps):
    """A step changes the model in place, or returns a wrapper around it."""
    for step in steps:
        result = step(model)
        if isinstance(result, torch.nn.Module):
            model = result
    return model


def set_up(name, seed):
    model = pretend_training(tiny_model(tie_word_embeddings=True), seed)
    return pretend_training(after_steps(model, SETUPS[name]), seed)


@torch.no_grad()
def loss(model):
    return model(input_ids=IDS, labels=IDS).loss.item()


@pytest.mark.parametrize("name", SETUPS)
def test_copies_are_independent_and_equal(name):
    model = set_up(name, seed=1)
    expected = loss(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert loss(pretend_training(model, seed=2)) != expected
    assert [loss(one) for one in copies] == [expected, expected]


@pytest.mark.parametrize("name", [name for name in SETUPS if "nf4" not in name])
def test_a_replica_runs_on_its_own_weights(name):
    model = set_up(name, seed=1)
    other = set_up(name, seed=2)
    for own, theirs in zip(model.buffers(), other.buffers(), strict=True):
        theirs.copy_(own)  # a replica here shares the original's buffers
    assert loss(replica_on(model, other)) == loss(other) != loss(model)


lora = partial(trained_lora, targets=["q_proj", "lm_head"], train_norms=True)
# The steps that build a model, and the change to interrupt.
CHANGES = {
    "quantize": ([], int8),
    "add_lora": ([lora], partial(kit.add_lora, targets="v_proj")),
    "merge_adapter": ([lora], kit.merge_adapter),
    "merge into int8": ([int8, lora], kit.merge_adapter),
    "resize_vocab": ([], partial(kit.resize_vocab, tokenizer=grown_tokenizer())),
}


def state(model):
    outer = find_outer(model)
    names = [(name, weight.requires_grad) for name, weight in outer.named_parameters()]
    return names, sorted(vars(outer)), outer.config.to_dict(), logits(outer, IDS).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHANGES)
def test_an_interrupt_leaves_the_model_as_it_was_or_fully_changed(name):
    steps, change = CHANGES[name]
    start = after_steps(tiny_model(tie_word_embeddings=True, num_hidden_layers=1), steps)
    before = state(start)
    model = copy.deepcopy(start)
    torch.manual_seed(0)
    count = lines_run(partial(change, model))
    after = state(model)
    assert before != after

    # The guard is one mechanism, so lines spread over the call and the last few stand for the rest.
    lines = sorted({*range(0, count, count // 10), *range(count - 8, count)})
    model = copy.deepcopy(start)
    for line in lines:
        torch.manual_seed(0)
        assert interrupted(partial(change, model), line)
        now = state(model)
        if now != before:
            assert now == after, line
            model = copy.deepcopy(start)
