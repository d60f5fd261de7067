import pytest
import torch
from torch import nn

import kit
from kit.internals import DIRECT_CALL
from kit.quantization.layers import PackedLinear
from tests.habits import interrupted, lines_run
from tests.tiny import DEVICE, tiny_model, tiny_tokenizer, token_ids

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these steps are a CPU's")

TOKENIZER = tiny_tokenizer(pad_token="<pad>")
IDS = token_ids(2, 9)
STEPS = 5
CHANGES = {
    "none": lambda model: None,
    "yarn": lambda model: kit.scale_rope(model, "yarn", factor=2),
    "dynamic": lambda model: kit.scale_rope(model, "dynamic", factor=2),
    "rerope": lambda model: kit.remap_positions(model, "rerope", window=4),
    "kernels": kit.use_kernels,
    # Without a patch, the cast would round the frequencies that transformers uses.
    "bf16": lambda model: (kit.use_kernels(model), model.bfloat16()),
}


def packed_model(scheme="int8", **options):
    model = tiny_model(**options)
    kit.quantize(model, scheme)
    return model


def generated(model, **options):
    outs = kit.generate(model, TOKENIZER, IDS, max_new_tokens=STEPS, eos_token_id=None, **options)
    return [(out.token_ids, out.choices().table["probability"].tolist()) for out in outs]


def from_transformers(model, **options):
    out = model.generate(
        input_ids=IDS,
        attention_mask=torch.ones_like(IDS),
        max_new_tokens=STEPS,
        eos_token_id=None,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    tokens = out.sequences[:, -STEPS:]
    probabilities = torch.stack([scores.softmax(dim=-1) for scores in out.scores], dim=1)
    chosen = probabilities.gather(-1, tokens[..., None])[..., 0]
    return list(zip(tokens.tolist(), chosen.tolist(), strict=True))


@pytest.fixture
def ordinary_calls(monkeypatch):
    """The packed layers, each time that one is called in PyTorch's usual way."""
    calls = []

    def call(layer, *args):
        calls.append(layer)
        return nn.Module._call_impl(layer, *args)

    monkeypatch.setattr(PackedLinear, "_call_impl", call, raising=False)
    return calls


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("change", CHANGES)
def test_quick_steps_give_what_transformers_does_bit_for_bit(scheme, change, ordinary_calls):
    model = packed_model(scheme)
    CHANGES[change](model)
    expected = from_transformers(model)
    ordinary_calls.clear()
    assert generated(model) == expected
    assert ordinary_calls.count(model.model.layers[0].mlp.up_proj) == 1  # for the prompt


def test_an_adapter_and_hooks_that_transformers_adds_take_part():
    tuned = kit.add_lora(packed_model()).eval()
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight)
    assert generated(tuned) == from_transformers(tuned) != generated(packed_model())

    model = tiny_model(output_hidden_states=True)
    assert generated(model) == from_transformers(model)


def test_an_moe_that_was_set_up_for_training_generates():
    model = tiny_model("mixtral", output_router_logits=True)
    assert generated(model) == from_transformers(tiny_model("mixtral"))


def steered(hidden):
    """A change that needs a gradient."""
    with torch.enable_grad():
        leaf = hidden.detach().requires_grad_()
        return hidden + torch.autograd.grad(leaf.sin().sum(), leaf)[0]


class Steering(nn.Module):
    def forward(self, hidden):
        return steered(hidden)


@pytest.mark.parametrize(
    "way", ["hook", "decoder's hook", "global hook", "edit", "module", "forward"]
)
def test_a_users_code_runs_in_every_step_and_can_take_gradients(way, request):
    def on_norm(module, _, out):
        return steered(out) if module is norm else None

    def on_decoder(_, __, out):
        out.last_hidden_state = steered(out.last_hidden_state)

    model = packed_model()
    plain = generated(model)
    norm = model.model.norm
    match way:
        case "hook":
            norm.register_forward_hook(on_norm)
        case "decoder's hook":
            model.model.register_forward_hook(on_decoder)
        case "global hook":
            request.addfinalizer(nn.modules.module.register_module_forward_hook(on_norm).remove)
        case "edit":
            kit.edit_attention(model, output_mod=lambda out, at: steered(out))
        case "module":
            model.model.norm = Steering()
        case "forward":
            norm.forward = steered
    assert generated(model) == from_transformers(model) != plain


@pytest.mark.parametrize("way", ["logits_processor", "stopping_criteria", "stream"])
def test_a_function_between_steps_can_add_a_hook_and_replace_a_weight(way):
    def tokens(change):
        def call_back(*args, **_):
            calls.append(None)
            if len(calls) == 2:
                change(model)
            return args[-1] if way == "logits_processor" else False

        model, calls = packed_model(), []
        options = {way: call_back if way == "stream" else [call_back]}
        out = kit.generate(model, TOKENIZER, IDS[0], max_new_tokens=STEPS, **options)
        return out.token_ids

    def hook(model):
        model.lm_head.register_forward_hook(lambda _, __, out: torch.zeros_like(out))

    def replace(model):
        model.lm_head.bias = nn.Parameter(-1e4 * torch.arange(model.lm_head.out_features))

    usual = tokens(lambda _: None)
    assert tokens(hook) == tokens(replace) == [*usual[:2], 0, 0, 0] != usual


def test_an_interrupt_at_any_line_leaves_no_trace():
    def run():
        kit.generate(model, TOKENIZER, [5, 6], max_new_tokens=2, eos_token_id=None)

    model = packed_model(num_hidden_layers=1)
    expected = from_transformers(model)
    run()
    names = [set(vars(module)) for module in model.modules()]
    lines = lines_run(run)
    for line in range(lines - 1, 0, -lines // 120):
        interrupted(run, line)
        assert [set(vars(module)) for module in model.modules()] == names
        assert not any(DIRECT_CALL in vars(m) or m._forward_hooks for m in model.modules())
        assert (torch.ones(1, requires_grad=True) * 2).requires_grad
    assert generated(model) == expected
