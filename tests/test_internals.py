"""Each assumption that the kit makes about the inside of transformers, torch and accelerate."""

import copy
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from torch import nn
from transformers.models.llama import modeling_llama

import kit
from kit import internals
from tests.tiny import logits, tiny_config, tiny_model, tiny_multimodal, token_ids


def test_saved_infinities_become_finite_inside_and_outside_a_checkpoint():
    def scaled(factor):
        with internals.saving_finite_tensors():
            scores = torch.tensor([-torch.inf, 1.0, 2.0]) * factor
        return scores.logsumexp(0)

    factor = torch.tensor(1.0, requires_grad=True)
    expected = 1 + torch.tensor(1.0).sigmoid()
    checkpointed = torch.utils.checkpoint.checkpoint(scaled, factor, use_reentrant=False)
    for value in (scaled(factor), checkpointed):
        assert torch.autograd.grad(value, factor)[0] == pytest.approx(expected)


def test_a_model_can_find_the_peft_model_that_calls_it():
    seen = []

    def count_tuned_tokens(*_):
        seen.append(internals.tuned_tokens(internals.calling_peft_model()))

    base = tiny_model()
    base.register_forward_pre_hook(count_tuned_tokens)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    tuned = peft.get_peft_model(base, config)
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
    assert config._attn_implementation == "eager"
    assert config.vision_config._attn_implementation == "sdpa"


def test_data_parallel_copies_a_module_through_one_method_and_marks_the_copy():
    module = nn.Linear(1, 1)
    replica = getattr(module, internals.REPLICATE)()
    assert internals.is_replica(replica)
    assert not internals.is_replica(module)


def test_the_tables_of_a_module_hold_its_children_weights_buffers_and_hooks():
    module = nn.BatchNorm1d(1)
    module.child = nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    tables = internals.module_tables(vars(module))
    held = {id(value) for table in tables for value in table.values()}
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
    model = tiny_model()
    layer = model.model.layers[0]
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


def partition(weight, number):
    """Do to a weight what ZeRO-3 does: it gets an id, and this rank keeps none of its numbers."""
    weight.ds_id = number
    weight.data = weight.new_empty(0)


def test_one_partitioned_weight_marks_exactly_the_modules_around_it():
    model = tiny_model()
    partition(model.model.layers[1].mlp.up_proj.weight, 0)
    marked = [name for name, module in model.named_modules() if internals.is_partitioned(module)]
    layer = "model.layers.1"
    assert marked == ["", "model", "model.layers", layer, f"{layer}.mlp", f"{layer}.mlp.up_proj"]


def test_a_partitioned_model_is_patched_without_being_run():
    def patch(model):
        kit.scale_rope(model, "yarn", factor=4)
        kit.ablate_heads(model, [(1, 3)])
        return model

    model = tiny_model()
    gathered = {weight: weight.data for weight in model.parameters()}
    for number, weight in enumerate(gathered):
        partition(weight, number)
    with pytest.raises(RuntimeError):
        logits(model)

    patch(model)
    for weight, data in gathered.items():
        weight.data = data
    assert torch.equal(logits(model), logits(patch(tiny_model())))
    assert not torch.equal(logits(model), logits(tiny_model()))


@pytest.mark.parametrize(("family", "expected"), [("llama", ["LlamaAttention"] * 2), ("bloom", [])])
def test_the_modules_on_the_attention_interface_are_found(family, expected):
    found = filter(internals.uses_attention_interface, tiny_model(family).modules())
    assert [type(module).__name__ for module in found] == expected


def test_an_attention_modules_own_functions_are_found():
    attention = tiny_model().model.layers[0].self_attn
    expected = {"apply_rotary_pos_emb": modeling_llama.apply_rotary_pos_emb}
    assert internals.rope_functions(attention) == expected
    assert internals.eager_attention(attention) is modeling_llama.eager_attention_forward
    assert internals.modeling_module(transformers.LlamaConfig) is modeling_llama


def test_a_copy_of_a_forward_calls_other_globals_and_leaves_the_class_alone():
    model = tiny_model()
    expected = logits(model)
    attention = model.model.layers[0].self_attn
    rotate = Mock(wraps=modeling_llama.apply_rotary_pos_emb)
    forward = internals.forward_with_globals(type(attention), apply_rotary_pos_emb=rotate)
    attention.forward = forward.__get__(attention)
    assert torch.equal(logits(model), expected)
    assert rotate.call_count == 1


def test_the_keys_that_a_familys_code_reads_are_found():
    keys = internals.keys_in_source(transformers.Qwen2Config)
    assert {"head_dim", "attention_bias"} <= keys
    assert "use_qk_norm" not in keys


def test_the_leaves_of_a_graph_are_the_tensors_that_were_read():
    read = torch.ones(1, requires_grad=True)
    unread = torch.ones(1, requires_grad=True)
    (leaf,) = internals.graph_leaves(2 * read + read + unread.detach())
    assert leaf is read


def test_saved_names_are_renamed_as_from_pretrained_does():
    rename = internals.renamer(tiny_model("mixtral"))
    expert = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
    assert rename(expert) == ("model.layers.0.mlp.experts.down_proj", True)
    assert rename("model.norm.weight") == ("model.norm.weight", False)


def test_the_weights_that_stay_in_fp32_are_those_that_from_pretrained_keeps_so(tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    kept = {name: weight.dtype == torch.float32 for name, weight in model.named_parameters()}
    assert any(kept.values())
    assert kept == {name: internals.stays_in_fp32(model, name) for name in kept}


def test_an_editing_subclass_edits_before_loading_and_keeps_the_renames(tmp_path):
    def drop_a_layer(model):
        model.model.layers.pop(1)

    whole = tiny_model("mixtral")
    whole.save_pretrained(tmp_path)
    subclass = internals.editing_subclass(type(whole), drop_a_layer)
    config = tiny_config("mixtral")
    model, outcome = subclass.from_pretrained(tmp_path, config=config, output_loading_info=True)
    drop_a_layer(whole)
    assert not outcome["missing_keys"]
    assert torch.equal(logits(model.to(whole.device)), logits(whole))


def test_a_skipped_layer_is_neither_loaded_nor_missing(tmp_path):
    def skip_a_layer(model):
        internals.skip_loading(model.model.layers[0])

    whole = tiny_model()
    whole.save_pretrained(tmp_path)
    subclass = internals.editing_subclass(type(whole), skip_a_layer)
    model, outcome = subclass.from_pretrained(tmp_path, output_loading_info=True)
    assert not outcome["missing_keys"]
    assert not list(model.model.layers[0].parameters())


def test_transformers_is_quiet_only_inside_the_block():
    def settings():
        return transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()

    before = settings()
    with internals.quietly():
        assert settings() == (transformers.logging.ERROR, False)
    assert settings() == before


def test_a_replacement_gets_its_inputs_on_the_old_modules_device():
    old = add_hook_to_module(nn.Linear(2, 2), AlignDevicesHook("meta"))
    assert internals.placed_like(old, nn.Identity())(torch.ones(2)).is_meta


def test_the_kits_hooks_are_told_from_a_users():
    module = nn.Identity()
    module.register_forward_hook(lambda *_: None)
    module.register_forward_hook(internals.has_hooks)
    (table,) = internals.own_hooks(module).values()
    assert list(table.values()) == [internals.has_hooks]


def test_a_users_hook_is_found_on_a_module_and_among_those_of_all_modules():
    module = nn.Linear(1, 1)
    module.register_forward_hook(internals.has_hooks)
    assert not internals.has_users_hooks(module)
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda *_: None):
            assert internals.has_users_hooks(module)


def test_a_call_of_a_module_can_go_straight_to_a_function():
    module = nn.Linear(1, 1)
    setattr(module, internals.DIRECT_CALL, abs)
    assert module(-3) == 3


def test_skipping_autograd_tracks_no_view_and_makes_tensors_that_can_train_later():
    x = torch.ones(2)
    with internals.skipping_autograd():
        view, doubled = x[:1], x * 2
    assert view._base is None and x[:1]._base is x
    weight = torch.ones(2, requires_grad=True)
    (doubled.add_(1) * weight).sum().backward()
    assert weight.grad.tolist() == [3, 3]


def test_a_config_can_have_a_setting_that_it_does_not_give_out():
    config = tiny_config(attn_implementation="sdpa", own=1)
    expected = config.to_dict(), config.to_json_string()
    for key in ("own", "new"):
        edited = copy.deepcopy(config)
        for value in (2, 3):
            edited.update(internals.unsaved_setting(edited, key, value))
        assert getattr(edited, key) == 3
        assert (edited.to_dict(), edited.to_json_string()) == expected


def test_a_hook_can_tell_that_it_runs_in_a_backward_pass():
    seen = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(internals.in_backward_pass()))
    x.backward()
    assert seen == [True]
    assert not internals.in_backward_pass()
