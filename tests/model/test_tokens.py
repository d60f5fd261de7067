import numpy as np
import pytest
import torch

import kit
from kit.model.tokens import as_batch, as_documents
from tests.tiny import padded_batch, tiny_model, token_ids

IDS = token_ids(2, 6)
ONES = torch.ones_like(IDS)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def test_ways_to_pass_sequences_of_different_lengths(model):
    rows = [[5, 6, 7], [8, 9]]
    left = {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    for inputs in (
        rows,
        list(map(np.array, rows)),
        {"input_ids": rows},
        [{"input_ids": row} for row in rows],
        left,
    ):
        assert [ids.tolist() for ids in as_documents(model, inputs)] == rows
        batch = as_batch(model, inputs)
        real = batch["attention_mask"].bool()
        assert batch["input_ids"][real].tolist() == [5, 6, 7, 8, 9]
    assert [ids.tolist() for ids in as_documents(model, list(np.array(rows[0])))] == rows[:1]


def test_keys_that_change_nothing_are_accepted(model):
    batch = padded_batch()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    more = batch | {
        "labels": labels,
        "token_type_ids": labels * 0,
        "special_tokens_mask": labels * 0,
    }
    assert kit.perplexity(model, more) == kit.perplexity(model, batch)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"labels": IDS.index_fill(1, IDS.new_tensor([0, 1]), -100)}, "labels"),
        ({"token_type_ids": ONES}, "token_type_ids"),
        ({"pixel_values": ONES}, "pixel_values"),
        ({"attention_mask": ONES * 0}, "every token|all padding"),
        ({"attention_mask": ONES * 2}, "1 for a real token"),
        ({"position_ids": ONES / 2}, "position_ids must be integers"),
    ],
)
@pytest.mark.parametrize("probe", [kit.perplexity, kit.trace, kit.find_outliers, kit.rope_lab])
def test_no_key_is_dropped_in_silence(model, probe, more, named):
    with pytest.raises(kit.KitError, match=named):
        probe(model, {"input_ids": IDS} | more)


def test_positions_are_followed_or_refused(model):
    given = {"input_ids": IDS, "position_ids": ONES.cumsum(dim=1) * 3}
    assert not kit.find_outliers(model, given).table.equals(kit.find_outliers(model, IDS).table)
    with pytest.raises(kit.KitError, match="position_ids"):
        kit.compare_methods(model, given, [])
