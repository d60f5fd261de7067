"""The rules that every patch keeps."""

import copy
import functools
import gc
import itertools
import pickle
import sys
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from tests.habits import interrupted, lines_run, replica_on
from tests.tiny import (
    DEVICE,
    assert_same_logits,
    logits,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)


def within(window, batch, head, q_idx, kv_idx):
    return q_idx - kv_idx < window


def windowed(size, q, k, v):
    return kit.kernels.attention(q, k, v, window=size, backend="torch")


# Two settings of each patch.
PATCHES = {
    "use_kernels": lambda model, n: kit.use_kernels(
        model, attention=functools.partial(windowed, n)
    ),
    "scale_rope": lambda model, n: kit.scale_rope(model, "yarn", factor=n),
    "ablate_heads": lambda model, n: kit.ablate_heads(model, [(0, n)]),
}
EVERY_PATCH = PATCHES | {
    "edit_attention": lambda model, n: kit.edit_attention(
        model, mask_mod=functools.partial(within, n)
    ),
    "remap_positions": lambda model, n: kit.remap_positions(model, "rerope", window=n),
}
each_patch = pytest.mark.parametrize("apply", EVERY_PATCH.values(), ids=EVERY_PATCH)


def outline_of(module):
    hooks = len(module._forward_pre_hooks), len(module._forward_hooks)
    return type(module), sorted(vars(module)), module.training, hooks


def structure_of(model):
    """Every module's attributes and hooks, and the config that it reads."""
    modules = [(name, *outline_of(module)) for name, module in model.named_modules()]
    readers = [module for module in model.modules() if not hasattr(module, "inv_freq")]
    configs = [module.config for module in readers if hasattr(module, "config")]
    return modules, [(config._attn_implementation, config.rope_parameters) for config in configs]


def state_of(model):
    return structure_of(model), model.config.to_dict(), logits(model).tolist()


@each_patch
def test_applying_again_replaces(apply):
    model = tiny_model()
    fresh = tiny_model()
    first = apply(model, 2)
    second = apply(model, 3)
    apply(fresh, 3)
    first.undo()
    assert kit.active_patches(model) == [second]
    assert state_of(model) == state_of(fresh)


@each_patch
def test_a_with_block_brings_back_the_patch_that_it_replaced(apply):
    model = tiny_model()
    outer = apply(model, 2)
    before = state_of(model)
    with pytest.raises(ZeroDivisionError), apply(model, 3):
        assert state_of(model) != before
        raise ZeroDivisionError
    assert kit.active_patches(model) == [outer]
    assert state_of(model) == before


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("order", list(itertools.permutations(PATCHES)), ids="-".join)
def test_undo_in_any_order_and_twice(order, attention):
    model = tiny_model(attention=attention)
    other = tiny_model(attention=attention)
    before = state_of(model)
    patches = {name: apply(model, 2) for name, apply in PATCHES.items()}
    for name in order:
        PATCHES[name](other, 2)
    assert torch.equal(logits(model), logits(other))
    for name in order:
        patches[name].undo()
        patches[name].undo()
    assert kit.active_patches(model) == []
    assert state_of(model) == before


def first_and_last_runs(function):
    """Among the steps that `lines_run` counts, the first and the last run of each line."""
    lines = []

    def on_line(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("kit."):
            return None
        if event == "line":
            lines.append((frame.f_code, frame.f_lineno))
        return on_line

    previous = sys.gettrace()
    sys.settrace(on_line)
    try:
        function()
    finally:
        sys.settrace(previous)
    last = {line: step for step, line in enumerate(lines)}
    first = {line: lines.index(line) for line in last}
    return sorted({*first.values(), *last.values()})


# One of these sets kernels and a forward, one modules and a config, and one steps.
@pytest.mark.parametrize("apply", PATCHES.values(), ids=PATCHES)
@pytest.mark.parametrize("action", ["replace", "undo", "leave a with block"])
def test_an_interrupt_at_every_line_leaves_one_whole_patch_or_none(apply, action):
    model = tiny_model(num_hidden_layers=1)
    outer = apply(model, 2)
    inner = apply(model, 3)
    states = {}
    for patch in (outer, inner):
        patch._apply()
        states[(patch,)] = structure_of(model)
    inner.undo()
    states[()] = structure_of(model)

    def prepare():
        outer.undo()
        inner.undo()
        outer._apply()
        if action == "leave a with block":
            return inner.__enter__().__exit__
        return inner._apply if action == "replace" else outer.undo

    lines = first_and_last_runs(prepare())
    for line in lines:
        fired = interrupted(prepare(), line)
        assert structure_of(model) == states[tuple(kit.active_patches(model))], f"line {line}"
        # A patch's own rotary module may keep an attribute, and then the call is a little shorter.
        assert fired or line >= lines_run(prepare())
    assert len(lines) > 100


CALLS = EVERY_PATCH | {
    "trace": lambda model, _: kit.trace(model, token_ids(1, 4)),
    "perplexity": lambda model, _: kit.perplexity(model, token_ids(1, 4)),
    "compare_methods": lambda model, _: kit.compare_methods(model, token_ids(1, 17), ["rerope"]),
    "generate": lambda model, _: kit.generate(
        model, tiny_tokenizer(), "a", max_new_tokens=2, seed=0
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_anywhere_in_a_public_call_leaves_the_model_as_it_was_or_fully_patched(name):
    def build():
        model = tiny_model(num_hidden_layers=1).train()
        kit.scale_rope(model, "linear", factor=2)
        return model

    CALLS[name](build(), 3)  # the first call also runs the lines of its imports
    model = build()
    before = state_of(model)
    count = lines_run(lambda: CALLS[name](model, 3))
    after = state_of(model)
    for line in range(0, count, count // 10):
        model = build()
        assert interrupted(functools.partial(CALLS[name], model, 3), line)
        assert state_of(model) in (before, after), f"line {line}"
        assert torch.is_grad_enabled(), f"line {line}"


@each_patch
def test_replaced_patches_are_freed_and_the_model_still_pickles(apply):
    model = tiny_model(num_hidden_layers=1)
    patches = [weakref.ref(apply(model, 2)) for _ in range(3)]
    gc.collect()
    assert [patch() is None for patch in patches] == [True, False, False]
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


@each_patch
def test_a_replica_runs_on_its_own_weights(apply):
    model = tiny_model()
    other = tiny_model(initializer_range=0.3)
    apply(model, 2)
    apply(other, 2)
    assert torch.equal(logits(replica_on(model, other)), logits(other))


def test_patches_with_names_of_their_own_stack():
    model = tiny_model()
    both = tiny_model()
    first = kit.ablate_heads(model, [(0, 1)], name="first")
    kit.ablate_heads(model, [(0, 2), (1, 0)], name="second")
    kit.ablate_heads(both, [(0, 1), (0, 2), (1, 0)])
    assert torch.equal(logits(model), logits(both))
    first.undo()
    kit.ablate_heads(both, [(0, 2), (1, 0)])
    assert torch.equal(logits(model), logits(both))
    kit.scale_rope(model, "linear", factor=2)
    with pytest.raises(
        kit.KitError, match="Another kind of patch on this model is called 'scale_rope'"
    ):
        kit.ablate_heads(model, [(0, 1)], name="scale_rope")


@each_patch
def test_models_that_share_a_config_are_untouched(apply):
    config = tiny_config()

    def build():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).to(DEVICE).eval()

    a = build()
    b = build()
    before = state_of(b)
    apply(a, 2)
    assert state_of(b) == state_of(build()) == before != state_of(a)


@each_patch
def test_a_deep_copy_has_its_own_patch(apply):
    model = tiny_model()
    plain = logits(tiny_model())
    apply(model, 2)
    twin = copy.deepcopy(model)
    patched = logits(model)
    kit.active_patches(model)[0].undo()
    assert torch.equal(logits(twin), patched)
    kit.active_patches(twin)[0].undo()
    assert torch.equal(logits(twin), plain)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "qwen3"])
def test_ablation_equals_zeroing_the_heads_output_weights(family):
    model = tiny_model(family)
    edited = tiny_model(family)
    kit.ablate_heads(model, [(0, 1), (-1, 3), (1, 0)])
    outputs = [
        m for name, m in edited.named_modules() if name.endswith(("o_proj", "attention.dense"))
    ]
    for layer, head in [(0, 1), (1, 3), (1, 0)]:
        outputs[layer].weight.data.view(64, 4, -1)[:, head] = 0
    assert_same_logits(logits(model), logits(edited))


@pytest.mark.parametrize(
    ("heads", "named"), [([(2, 0)], "layer"), ([(0, 4)], "head"), ((0, 1), "pairs")]
)
def test_bad_heads_are_named(heads, named):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=named):
        kit.ablate_heads(model, heads)
    assert kit.active_patches(model) == []
