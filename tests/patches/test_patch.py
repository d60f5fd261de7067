"""The rules that every patch keeps."""

import copy
import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from kit.patches import patch as patch_module
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_config, tiny_model

# Two settings of each patch.
PATCHES = {
    "use_kernels": lambda model, n: kit.use_kernels(
        model, attention=lambda q, k, v: kit.kernels.attention(q, k, v, window=n, backend="torch")
    ),
    "scale_rope": lambda model, n: kit.scale_rope(model, "yarn", factor=n),
    "ablate_heads": lambda model, n: kit.ablate_heads(model, [(0, n)]),
}
each_patch = pytest.mark.parametrize("apply", PATCHES.values(), ids=PATCHES)


def state_of(model):
    modules = [(name, type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for name, m in model.named_modules()]
    return modules, model.config.to_dict(), model.config._attn_implementation, logits(model).tolist()


@each_patch
def test_applying_again_replaces(apply):
    model, fresh = tiny_model(), tiny_model()
    first, second = apply(model, 2), apply(model, 3)
    apply(fresh, 3)
    first.undo()
    assert kit.active_patches(model) == [second]
    assert state_of(model) == state_of(fresh)


@each_patch
def test_a_with_block_brings_back_the_patch_that_it_replaced(apply):
    model = tiny_model()
    outer, before = apply(model, 2), state_of(model)
    with pytest.raises(ZeroDivisionError), apply(model, 3):
        assert state_of(model) != before
        raise ZeroDivisionError
    assert kit.active_patches(model) == [outer] and state_of(model) == before


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("order", list(itertools.permutations(PATCHES)), ids="-".join)
def test_undo_in_any_order_and_twice(order, attention):
    model, other = tiny_model(attention=attention), tiny_model(attention=attention)
    before = state_of(model)
    patches = {name: apply(model, 2) for name, apply in PATCHES.items()}
    for name in order:
        PATCHES[name](other, 2)
    assert torch.equal(logits(model), logits(other))
    for name in order:
        patches[name].undo()
        patches[name].undo()
    assert kit.active_patches(model) == [] and state_of(model) == before


@each_patch
def test_an_interrupt_at_any_step_leaves_the_model_as_it_was(apply, monkeypatch):
    model = tiny_model()
    earlier, before, assign = apply(model, 2), state_of(model), patch_module._assign
    for step in itertools.count():
        calls = itertools.count()

        def interrupting(*args, step=step, calls=calls):
            if next(calls) == step:
                raise KeyboardInterrupt
            assign(*args)

        monkeypatch.setattr(patch_module, "_assign", interrupting)
        try:
            apply(model, 3)
            break
        except KeyboardInterrupt:
            assert kit.active_patches(model) == [earlier] and state_of(model) == before, f"step {step}"
    assert step > 2


@each_patch
def test_models_that_share_a_config_are_untouched(apply):
    config = tiny_config()

    def build():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).to(DEVICE).eval()

    a, b = build(), build()
    before = state_of(b)
    apply(a, 2)
    assert state_of(b) == state_of(build()) == before != state_of(a)


@each_patch
def test_a_deep_copy_has_its_own_patch(apply):
    model, plain = tiny_model(), logits(tiny_model())
    apply(model, 2)
    twin, patched = copy.deepcopy(model), logits(model)
    kit.active_patches(model)[0].undo()
    assert torch.equal(logits(twin), patched)
    kit.active_patches(twin)[0].undo()
    assert torch.equal(logits(twin), plain)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "qwen3"])
def test_ablation_equals_zeroing_the_heads_output_weights(family):
    model, edited = tiny_model(family), tiny_model(family)
    kit.ablate_heads(model, [(0, 1), (-1, 3), (1, 0)])
    outputs = [m for name, m in edited.named_modules() if name.endswith(("o_proj", "attention.dense"))]
    for layer, head in [(0, 1), (1, 3), (1, 0)]:
        outputs[layer].weight.data.view(64, 4, -1)[:, head] = 0
    assert_same_logits(logits(model), logits(edited))


@pytest.mark.parametrize(
    ("heads", "named"), [([], "empty"), ([(2, 0)], "layer"), ([(0, 4)], "head"), ((0, 1), "pairs")]
)
def test_bad_heads_are_named(heads, named):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=named):
        kit.ablate_heads(model, heads)
    assert kit.active_patches(model) == []
