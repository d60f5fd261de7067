"""Each assumption that the kit makes about the inside of transformers, torch and accelerate."""

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from torch import nn
from transformers.models.llama import modeling_llama

from kit import internals
from tests.tiny import logits, tiny_config, tiny_model, tiny_multimodal, token_ids


def test_saved_infinities_become_finite_inside_and_outside_a_checkpoint():
    def scaled(factor):
        with internals.saving_finite_tensors():
            scores = torch.tensor([-torch.inf, 1.0, 2.0]) * factor
        return scores.logsumexp(0)

    factor = torch.tensor(1.0, requires_grad=True)
    for value in (
        scaled(factor),
        torch.utils.checkpoint.checkpoint(scaled, factor, use_reentrant=False),
    ):
        assert torch.autograd.grad(value, factor)[0] == pytest.approx(
            1 + torch.tensor(1.0).sigmoid()
        )


def test_a_model_can_find_the_peft_model_that_calls_it():
    base, seen = tiny_model(), []
    base.register_forward_pre_hook(
        lambda *_: seen.append(internals.tuned_tokens(internals.calling_peft_model()))
    )
    tuned = peft.get_peft_model(
        base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    )
    ids = token_ids(1, 3)
    tuned(ids)
    tuned.generate(input_ids=ids, max_new_tokens=1)
    base(ids)
    with tuned.disable_adapter():
        tuned.generate(input_ids=ids, max_new_tokens=1)
    assert seen == [5, 5, 0, 0]


def test_the_attention_key_switches_one_config_and_not_those_inside_it():
    config = tiny_multimodal(attention="sdpa").config
    setattr(config, internals.ATTENTION_KEY, "eager")
    assert (config._attn_implementation, config.vision_config._attn_implementation) == (
        "eager",
        "sdpa",
    )


def test_data_parallel_copies_a_module_through_one_method_and_marks_the_copy():
    module = nn.Linear(1, 1)
    assert internals.is_replica(
        getattr(module, internals.REPLICATE)()
    ) and not internals.is_replica(module)


def test_the_tables_of_a_module_hold_its_children_weights_buffers_and_hooks():
    module = nn.BatchNorm1d(1)
    module.child = nn.Identity()
    module.register_forward_hook(print), module.register_forward_pre_hook(repr)
    held = {
        id(value) for table in internals.module_tables(vars(module)) for value in table.values()
    }
    assert held >= set(map(id, (module.child, module.weight, module.running_mean, print, repr)))


def test_a_modules_own_attributes_leave_out_those_of_its_class():
    module = nn.BatchNorm1d(1)
    module.child = nn.Identity()
    for name in ("eps", "child", "running_mean"):
        assert internals.own_attribute(module, name, None) is getattr(module, name)
    assert internals.own_attribute(module, "forward", None) is None


def test_accelerate_calls_the_forward_in_its_slot():
    module = nn.Identity()
    assert internals.forward_slot(module) == "forward"
    add_hook_to_module(module, ModelHook())
    setattr(module, internals.forward_slot(module), lambda x: x + 1)
    assert module(1) == 2 and module._hf_hook is not None


def test_only_a_users_hooks_count():
    layer = (model := tiny_model()).model.layers[0]
    logits(model, output_hidden_states=True)
    assert not internals.has_hooks(layer)
    layer.register_forward_pre_hook(print)
    assert internals.has_hooks(layer)
    vars(layer).update(internals.no_hooks())
    assert not internals.has_hooks(layer)
    with layer.register_forward_hook(print):
        assert internals.has_hooks(layer)


def test_a_bare_copy_shares_weights_but_not_hooks_or_its_list_of_children():
    module = nn.Sequential(nn.Identity())
    module.register_forward_hook(lambda *_: 5)
    twin = internals.bare_copy(module)
    assert (module(1), twin(1)) == (5, 1) and twin[0] is module[0]
    twin[0] = nn.ReLU()
    assert isinstance(module[0], nn.Identity)


def test_zero_3_marks_the_weights_that_it_has_partitioned():
    module = nn.Linear(1, 1)
    assert not internals.is_partitioned(module)
    module.weight.ds_id = 0
    assert internals.is_partitioned(module)


@pytest.mark.parametrize(("family", "expected"), [("llama", ["LlamaAttention"] * 2), ("bloom", [])])
def test_the_modules_on_the_attention_interface_are_found(family, expected):
    found = filter(internals.uses_attention_interface, tiny_model(family).modules())
    assert [type(module).__name__ for module in found] == expected


def test_an_attention_modules_own_functions_are_found():
    attention = tiny_model().model.layers[0].self_attn
    assert internals.rope_functions(attention) == {
        "apply_rotary_pos_emb": modeling_llama.apply_rotary_pos_emb
    }
    assert internals.eager_attention(attention) is modeling_llama.eager_attention_forward
    assert internals.modeling_module(transformers.LlamaConfig) is modeling_llama


def test_a_copy_of_a_forward_calls_other_globals_and_leaves_the_class_alone():
    model, calls = tiny_model(), []
    attention, expected = model.model.layers[0].self_attn, logits(model)

    def rotate(*args):
        calls.append(args)
        return modeling_llama.apply_rotary_pos_emb(*args)

    attention.forward = internals.forward_with_globals(
        type(attention), apply_rotary_pos_emb=rotate
    ).__get__(attention)
    assert torch.equal(logits(model), expected) and len(calls) == 1


def test_the_keys_that_a_familys_code_reads_are_found():
    keys = internals.keys_in_source(transformers.Qwen2Config)
    assert {"head_dim", "attention_bias"} <= keys and "use_qk_norm" not in keys


def test_the_leaves_of_a_graph_are_the_tensors_that_were_read():
    read, unread = (torch.ones(1, requires_grad=True) for _ in range(2))
    assert [id(leaf) for leaf in internals.graph_leaves(2 * read + read + unread.detach())] == [
        id(read)
    ]


def test_saved_names_are_renamed_as_from_pretrained_does():
    rename = internals.renamer(tiny_model("mixtral"))
    assert rename("model.layers.0.block_sparse_moe.experts.3.w2.weight") == (
        "model.layers.0.mlp.experts.down_proj",
        True,
    )
    assert rename("model.norm.weight") == ("model.norm.weight", False)


def test_the_weights_that_stay_in_fp32_are_those_that_from_pretrained_keeps_so(tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    kept = {name: weight.dtype == torch.float32 for name, weight in model.named_parameters()}
    assert any(kept.values()) and kept == {
        name: internals.stays_in_fp32(model, name) for name in kept
    }


def test_an_editing_subclass_edits_before_loading_and_keeps_the_renames(tmp_path):
    (whole := tiny_model("mixtral")).save_pretrained(tmp_path)
    subclass = internals.editing_subclass(type(whole), lambda model: model.model.layers.pop(1))
    model, outcome = subclass.from_pretrained(
        tmp_path, config=tiny_config("mixtral"), output_loading_info=True
    )
    whole.model.layers.pop(1)
    assert not outcome["missing_keys"]
    assert torch.equal(
        logits(model.to(whole.device), token_ids(1, 5)), logits(whole, token_ids(1, 5))
    )


def test_a_skipped_layer_is_neither_loaded_nor_missing(tmp_path):
    (whole := tiny_model()).save_pretrained(tmp_path)
    subclass = internals.editing_subclass(
        type(whole), lambda model: internals.skip_loading(model.model.layers[0])
    )
    model, outcome = subclass.from_pretrained(tmp_path, output_loading_info=True)
    assert not outcome["missing_keys"] and not list(model.model.layers[0].parameters())


def test_transformers_is_quiet_only_inside_the_block():
    def settings():
        return transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()

    before = settings()
    with internals.quietly():
        assert settings() == (transformers.logging.ERROR, False)
    assert settings() == before


def test_placed_like():
    old = add_hook_to_module(nn.Linear(2, 2), AlignDevicesHook("meta"))
    assert internals.placed_like(old, nn.Identity())(torch.ones(2)).is_meta


def test_own_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda *_: None)
    module.register_forward_hook(internals.has_hooks)
    assert [list(table.values()) for table in internals.own_hooks(module).values()] == [
        [internals.has_hooks]
    ]


def test_in_backward_pass():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(internals.in_backward_pass()))
    x.backward()
    assert seen == [True] and not internals.in_backward_pass()
