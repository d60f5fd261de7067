"""Every pair of changes to a model, in both orders."""

import functools
import itertools

import pytest
import torch

import kit
from tests.tiny import VOCAB, assert_same_logits, padded_batch, tiny_model, tiny_tokenizer

BATCH = padded_batch(side="right")
REAL = BATCH["attention_mask"].bool()
TOKENIZER = tiny_tokenizer()


def in_place(function, *args, **options):
    def change(model):
        function(model, *args, **options)
        return model

    return change


def lora(model):
    tuned = kit.add_lora(model)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:  # B starts at zero, which would hide an adapter that is not applied
            generator = torch.Generator().manual_seed(len(name))
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
    return tuned


def prompt(model):
    tuned = kit.add_prompt(model, length=3, deep=True)
    weight = tuned.prompt_encoder["default"].embedding.weight
    weight.data.copy_(0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    return tuned


def new_tokens(model):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(9)])
    kit.resize_vocab(model, tokenizer)
    return model


CHANGES = {
    "kernels": in_place(kit.use_kernels),
    "scaling": in_place(kit.scale_rope, "yarn", factor=4),
    "ablation": in_place(kit.ablate_heads, [(0, 1)]),
    "shifting": in_place(kit.shift_attention, group_ratio=0.5),
    "int8": in_place(kit.quantize, "int8", skip=["lm_head"]),
    "int4": in_place(kit.quantize, "int4", skip=["lm_head"]),
    "nf4": in_place(kit.quantize, "nf4"),
    "preparing": in_place(kit.prepare_for_training),
    "lora": lora,
    "prompt": prompt,
    "new tokens": new_tokens,
}
SAME_MATHS = {"kernels", "preparing", "new tokens"}
SCHEMES = {"int8", "int4", "nf4"}
ADAPTERS = {"lora", "prompt"}


def changed(*names):
    model = tiny_model(max_position_embeddings=32, num_hidden_layers=1)
    for name in names:
        model = CHANGES[name](model)
    return model


@torch.no_grad()
def outcome(model):
    """In train mode, which shifted attention needs."""
    return model.train()(**BATCH, use_cache=False).logits[:, -REAL.shape[1] :, :VOCAB][REAL]


@functools.cache
def outcome_alone(name):
    return outcome(changed(name))


@pytest.mark.parametrize("pair", list(itertools.combinations(CHANGES, 2)), ids=" and ".join)
def test_both_orders_agree_and_both_changes_count(pair):
    if set(pair) <= SCHEMES:
        for order in (pair, pair[::-1]):
            with pytest.raises(kit.KitError, match=f"already quantized to {order[0]}"):
                changed(*order)
        return
    if set(pair) <= ADAPTERS:
        for order in (pair, pair[::-1]):
            with pytest.warns(kit.KitWarning, match="replaces the adapter"):
                assert_same_logits(outcome(changed(*order)), outcome_alone(order[1]))
        return

    models = [changed(*order) for order in (pair, pair[::-1])]
    one, other = map(outcome, models)
    assert_same_logits(one, other)
    for added, rest in (pair, pair[::-1]):
        if added in SAME_MATHS:
            assert_same_logits(one, outcome_alone(rest))
        else:
            assert not torch.allclose(one, outcome_alone(rest), atol=1e-3)
    norms = []
    for model in models:
        model(**BATCH, labels=BATCH["input_ids"], use_cache=False).loss.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
    assert 0 < norms[0] == pytest.approx(norms[1], rel=1e-3)
    first, second = (
        kit.generate(model, TOKENIZER, "ab", max_new_tokens=2).token_ids for model in models
    )
    assert len(first) == 2
    assert first == second


def test_left_padding_behind_a_prompt_is_refused_with_the_way_out():
    with pytest.raises(kit.KitError, match="on the right to train behind a tuned prompt"):
        changed("shifting", "prompt").train()(**padded_batch(side="left"))
