"""The models that benchmarks run on, and stand-ins for a machine with no network."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from kit.checkpoint import open_checkpoint
from kit.errors import KitError
from kit.evaluation.documents import sample_text
from kit.loading.load import load

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
GOAL_LENGTH = 8192
PYTHIA_SIZES = {
    "num_hidden_layers": 6,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 50_304,
}


def goal_length(lengths: Sequence[int] | None) -> int:
    """Of the lengths that were asked for, the nearest to that at which the goals are set."""
    return min(lengths or [GOAL_LENGTH], key=lambda length: abs(length - GOAL_LENGTH))


def is_available(name: str) -> bool:
    try:
        return bool(open_checkpoint(name).weight_files())
    except KitError as error:
        print(f"Using random weights. {error}", file=sys.stderr)
        return False


def pythia_on(length: int, random_weights: bool) -> tuple[Any, torch.Tensor, Any]:
    """The model in fp32 on the CPU, token ids [1, length], and any tokenizer."""
    if random_weights:
        return (
            GPTNeoXForCausalLM(GPTNeoXConfig(**PYTHIA_SIZES)).eval(),
            torch.randint(2000, (1, length)),
            None,
        )
    model, tokenizer = load(PYTHIA, dtype="float32", device="cpu")
    text = tokenizer(sample_text()[: 8 * length], return_tensors="pt")["input_ids"]
    return model, text.repeat(1, -(-length // text.shape[1]))[:, :length], tokenizer


def byte_tokenizer() -> PreTrainedTokenizerBase:
    tokenizer = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
