"""`retrieval_heads`: the heads that fetch a passkey (Wu et al., 2024)."""

import itertools

import pandas as pd
from torch import nn
from transformers import PreTrainedTokenizerBase

from kit.display.progress import progress
from kit.errors import check_integer, check_number
from kit.evaluation.passkey import PromptBuilder, random_keys
from kit.model.changes import all_or_nothing
from kit.tracing.trace import trace


@all_or_nothing
def retrieval_heads(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    *,
    length: int = 512,
    depth: float = 0.5,
    trials: int = 3,
    seed: int = 0,
) -> pd.DataFrame:
    """Rank the heads by `key_weight`: their mean attention to a hidden passkey while the model writes the answer.

    Each of the `trials` is a prompt of `length` tokens with the key at `depth`, where 0 is the start and 1 the end.
    """
    length, depth = (
        check_integer("length", length, high=2**24),
        check_number("depth", depth, low=0, high=1),
    )
    builder, rows = PromptBuilder(tokenizer), []
    for numbers in progress(random_keys(trials, seed), desc="retrieval heads", unit="trial"):
        prompt = builder.build(length, depth, numbers)
        traced, answering = trace(model, prompt.ids), slice(-prompt.answer_length - 1, -1)
        for layer, head in itertools.product(traced.layers, range(traced.num_heads)):
            weights = traced.weights(layer, head, answering, prompt.key_positions)
            rows.append((layer, head, weights.sum(dim=1).mean().item()))
    table = (
        pd.DataFrame(rows, columns=["layer", "head", "key_weight"])
        .groupby(["layer", "head"])
        .mean()
    )
    return table.reset_index().sort_values("key_weight", ascending=False, ignore_index=True)
