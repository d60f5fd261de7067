"""Under an edit, a text has the results that it has alone, whatever lies before it in its row."""

from functools import partial

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, token_ids

LONGEST = 20
# An index past a text's end would overrun this.
TABLE = torch.linspace(-2, 2, LONGEST, device=DEVICE).sin()
EDIT = {
    "qkv_mod": lambda q, k, v, at: (q * (2 + TABLE[at.q_idx]), k, v * TABLE[at.kv_idx].mT),
    "score_mod": lambda score, b, h, q, k: score + TABLE[k] * TABLE[q],
    "mask_mod": lambda b, h, q, k: (k < 2) | (q - k < 4),
    "row_mod": lambda scores, at: scores + 2 * (at.kv_idx == 1),
    "output_mod": lambda out, at: out + TABLE[at.q_idx],
}


def edited(family="llama", **changes):
    model = tiny_model(family, max_position_embeddings=64, **changes)
    kit.edit_attention(model, **EDIT)
    return model


def left_padded(texts):
    width = max(map(len, texts))
    ids = torch.stack([torch.nn.functional.pad(text, (width - len(text), 0)) for text in texts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def packed(texts):
    positions = torch.cat([torch.arange(len(text), device=DEVICE) for text in texts])
    return {"input_ids": torch.cat(texts)[None], "position_ids": positions[None]}


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, LONGEST), min_size=2, max_size=3), st.sampled_from(["llama", "mistral"])
)
def test_padding_and_packing_change_no_logit(lengths, family):
    model = edited(family)
    texts = [token_ids(1, length, seed)[0] for seed, length in enumerate(lengths)]
    padded = logits(model, left_padded(texts))
    in_one_row = logits(model, packed(texts), use_cache=False)[0].split(lengths)
    for row, text in enumerate(texts):
        alone = logits(model, text[None])[0]
        assert_same_logits(padded[row, -len(text) :], alone)
        assert_same_logits(in_one_row[row], alone)


def test_texts_that_a_custom_mask_keeps_apart_count_from_their_own_starts():
    model = edited()
    ids = token_ids(1, 20)
    blocks = torch.block_diag(torch.ones(8, 8), torch.ones(12, 12)).tril().bool().to(DEVICE)
    assert_same_logits(
        logits(model, ids, attention_mask=blocks[None, None])[:, 8:], logits(model, ids[:, 8:])
    )


def test_a_chunk_is_no_text():
    model = tiny_model("llama4_text")
    seen = []
    kit.edit_attention(
        model, output_mod=lambda out, at: seen.append(at.q_idx.flatten().tolist()) or out
    )
    logits(model, packed([token_ids(1, 7)[0], token_ids(1, 8)[0]]), use_cache=False)
    assert seen == [[*range(7), *range(8)]] * 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mistral"])
@pytest.mark.parametrize("arrange", [left_padded, packed])
def test_losses_and_traces_are_those_of_the_text_alone(family, arrange):
    model = edited(family)
    texts = [token_ids(1, 18)[0], token_ids(1, 13, seed=1)[0]]
    batch = arrange(texts)
    torch.testing.assert_close(
        kit.loss_by_position(model, batch)[-1, -12:],
        kit.loss_by_position(model, texts[1])[0],
        atol=1e-4,
        rtol=0,
    )
    # OPT attends across packed texts, so a trace refuses them.
    if (family, arrange) != ("opt", packed):
        weights = kit.trace(model, batch).weights(1, 2, batch=-1)[-13:, -13:]
        torch.testing.assert_close(
            weights, kit.trace(model, texts[1]).weights(1, 2), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_confirm_hides_the_columns_of_a_padded_text(family):
    model = edited(family)
    text = token_ids(1, 12)[0]
    padded = {name: x[1:] for name, x in left_padded([token_ids(1, 17)[0], text]).items()}
    alone = kit.attribute(model, text).confirm(3)
    behind_padding = kit.attribute(model, padded).confirm(3)
    assert (behind_padding[["query", "key"]] - 5).equals(alone[["query", "key"]])
    assert behind_padding["measured"].tolist() == pytest.approx(
        alone["measured"].tolist(), abs=1e-4
    )
    assert alone["measured"].abs().min() > 1e-3


@pytest.mark.parametrize("config", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
@pytest.mark.parametrize("edit_first", [False, True])
def test_tuned_tokens_shift_no_index_and_are_not_edited(config, edit_first):
    base = tiny_model(max_position_embeddings=64)
    ids = token_ids(1, 18)
    seen = []

    def spy(q, k, v, at):
        seen.append(
            (at.q_idx.flatten().tolist(), at.kv_idx.flatten().tolist(), q.shape[2], k.shape[2])
        )
        return q, k, v

    edit = partial(kit.edit_attention, qkv_mod=spy, mask_mod=lambda b, h, q, k: k < 0)
    patch = edit(base) if edit_first else None
    tuned = peft.get_peft_model(base, config(task_type="CAUSAL_LM", num_virtual_tokens=5)).eval()
    if not edit_first:
        patch = edit(tuned)
    only_tuned = logits(tuned, ids)[:, -1]
    with tuned.disable_adapter():
        logits(tuned, ids)
    assert seen == [([*range(18)], [*range(18)], 18, 18)] * 4
    patch.undo()
    hidden_text = torch.zeros_like(ids)
    assert_same_logits(only_tuned, logits(tuned, ids, attention_mask=hidden_text)[:, -1])


@pytest.mark.parametrize("config", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_padding_behind_tuned_tokens_shifts_no_index(config):
    tuned = peft.get_peft_model(
        tiny_model(), config(task_type="CAUSAL_LM", num_virtual_tokens=5)
    ).eval()
    seen = []
    kit.edit_attention(
        tuned, row_mod=lambda s, at: seen.append(at.q_idx[:, 0, -1, 0].tolist()) or s, layers=0
    )
    tuned.generate(
        **left_padded([token_ids(1, 7)[0], token_ids(1, 3)[0]]), max_new_tokens=3, pad_token_id=0
    )
    assert seen == [[6, 2], [7, 3], [8, 4]]


@pytest.mark.parametrize("arrange", [left_padded, packed])
def test_options_bound_to_an_own_function_count_from_each_text(arrange, backend):
    model = tiny_model()
    texts = [token_ids(1, 14)[0], token_ids(1, 11, seed=1)[0]]
    with kit.edit_attention(model, mask_mod=EDIT["mask_mod"]):
        expected = logits(model, texts[1][None])[0]
    kit.use_kernels(
        model, backend=backend, attention=partial(kit.kernels.attention, prefix=2, window=4)
    )
    assert_same_logits(logits(model, arrange(texts), use_cache=False)[-1, -11:], expected)
    if arrange is left_padded:
        options = {
            "max_new_tokens": 3,
            "pad_token_id": 0,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        together, alone = (
            model.generate(**left_padded(some), **options).logits[-1] for some in (texts, texts[1:])
        )
        assert_same_logits(together[1], alone[0])


def test_kv_head_is_that_of_the_keys_or_of_each_query_head():
    model = tiny_model()
    seen = {}
    kit.edit_attention(
        model,
        qkv_mod=lambda q, k, v, at: seen.update(qkv=at.kv_head) or (q, k, v),
        row_mod=lambda scores, at: seen.update(row=at.kv_head) or scores,
        output_mod=lambda out, at: seen.update(output=at.kv_head) or out,
    )
    logits(model)
    assert seen["qkv"].tolist() == [[[[0]], [[1]]]]
    assert seen["row"].tolist() == seen["output"].tolist() == [[[[0]], [[0]], [[1]], [[1]]]]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("layers", [slice(None), slice(1, None)])
@pytest.mark.parametrize(
    "patch",
    [partial(kit.edit_attention, **EDIT), partial(kit.remap_positions, kind="rerope", window=2)],
)
def test_a_cache_that_keys_were_evicted_from_is_refused(family, layers, patch):
    model = tiny_model(family)
    ids = token_ids(1, 9)
    cache = model(ids[:, :8]).past_key_values
    for layer in cache.layers[layers]:
        layer.keys = layer.keys[:, :, 4:]
        layer.values = layer.values[:, :, 4:]
    with patch(model), pytest.raises(kit.KitError, match="evicted"):
        model(ids[:, 8:], past_key_values=cache, position_ids=ids.new_tensor([[8]]))
