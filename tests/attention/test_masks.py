import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils

from kit.attention import interface as masks
from kit.kernels.reference import visible


@settings(max_examples=300)
@given(data=st.data())
def test_spans_say_what_transformers_own_mask_says(monkeypatch, data):
    monkeypatch.setattr(masks, "ROWS_AT_ONCE", 3)
    q_length, past, empty_slots = (data.draw(st.integers(low, 7)) for low in (1, 0, 0))
    kv_offset = data.draw(st.integers(0, past))
    length = past + q_length
    edges = st.tuples(st.integers(0, length), st.integers(0, length))
    padded = edges.map(lambda edge: [edge[0] <= i < edge[1] for i in range(length)])
    with_holes = st.lists(st.booleans(), min_size=length, max_size=length)
    rows = data.draw(st.none() | st.tuples(padded, padded | with_holes))
    functions = [
        masking_utils.causal_mask_function,
        masking_utils.sliding_window_causal_mask_function(3),
        masking_utils.bidirectional_mask_function,
    ]
    arguments = {
        "batch_size": 2,
        "q_length": q_length,
        "kv_length": length - kv_offset + empty_slots,
        "q_offset": data.draw(st.sampled_from([past, torch.tensor(past)])),
        "kv_offset": kv_offset,
        "mask_function": data.draw(st.sampled_from(functions)),
        "attention_mask": None if rows is None else torch.tensor(rows),
    }
    expected = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)
    read = masks.read_mask(masks.span_mask(**arguments), q_length, arguments["kv_length"])
    mask = read.dense
    if mask is None:
        keys = torch.arange(arguments["kv_length"])
        mask = visible(keys[-q_length:], keys, spans=read.spans)
        assert (read.q_start, read.k_start) == (past, kv_offset)
    assert torch.equal(mask.expand_as(expected), expected)


def test_padding_costs_two_integers_a_query():
    mask = masks.span_mask(1, 100_000, 100_000, attention_mask=torch.arange(100_000)[None] >= 9)
    spans = masks.read_mask(mask, 100_000, 100_000).spans
    assert spans.shape == (1, 1, 100_000, 2)
    assert spans[0, 0, 500].tolist() == [9, 501]
