"""`retrieval_heads`: the heads that fetch a passkey (Wu et al., 2024)."""

import pandas as pd
from torch import nn
from transformers import PreTrainedTokenizerBase

from kit.display.progress import progress
from kit.errors import check_integer, check_number
from kit.evaluation.passkey_prompts import PromptBuilder, random_keys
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
    """Rank the heads by their attention to a hidden passkey while the model writes the answer.

    Args:
        model: A transformers decoder, with any patches.
        tokenizer: The model's tokenizer.
        length: The number of tokens in each prompt.
        depth: Where the key is hidden, from 0 for the start to 1 for the end.
        trials: The number of prompts, each with a key of its own.
        seed: The seed from which the keys are drawn.

    Returns:
        A table of `layer`, `head` and `key_weight`, the strongest head first. `key_weight` is the
        weight on the key's tokens, as a mean over the trials and the queries that write the answer.

    Example:
        >>> heads = kit.retrieval_heads(model, tokenizer, length=240, trials=1)
        >>> heads.head(3)
    """
    length = check_integer("length", length, high=2**24)
    depth = check_number("depth", depth, low=0, high=1)
    builder = PromptBuilder(tokenizer)
    rows = []
    for numbers in progress(random_keys(trials, seed), desc="retrieval heads", unit="trial"):
        prompt = builder.build(length, depth, numbers)
        traced = trace(model, prompt.ids)
        answering = slice(-prompt.answer_length - 1, -1)
        for layer, head in traced._every_head:
            weights = traced.weights(layer, head, answering, prompt.key_positions)
            rows.append((layer, head, weights.sum(dim=1).mean().item()))
    table = pd.DataFrame(rows, columns=["layer", "head", "key_weight"])
    means = table.groupby(["layer", "head"], as_index=False).mean()
    return means.sort_values("key_weight", ascending=False, ignore_index=True)
