"""The models that benchmarks run on, and stand-ins for a machine with no network."""

import math
import sys
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

from kit.bench.results import Options
from kit.checkpoint import open_checkpoint
from kit.errors import KitError
from kit.evaluation.documents import sample_text
from kit.loading.load import load

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
PYTHIA_SIZES = {
    "num_hidden_layers": 6,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 50_304,
}


class Pythia(NamedTuple):
    """pythia-70m in fp32 on the CPU, with a text to run it on."""

    model: PreTrainedModel
    ids: torch.Tensor  # [1, T]
    tokenizer: PreTrainedTokenizerBase | None  # None with random weights


def is_available(name: str) -> bool:
    try:
        return bool(open_checkpoint(name).weight_files())
    except KitError as error:
        print(f"Using random weights. {error}", file=sys.stderr)
        return False


def needs_random_weights(name: str, options: Options) -> bool:
    """Whether they were asked for, or the published model cannot be had."""
    return options.random_weights or not is_available(name)


def pythia_on(length: int, random_weights: bool) -> Pythia:
    if random_weights:
        model = GPTNeoXForCausalLM(GPTNeoXConfig(**PYTHIA_SIZES)).eval()
        return Pythia(model, torch.randint(2000, (1, length)), None)
    logging.disable_progress_bar()
    model, tokenizer = load(PYTHIA, dtype="float32", device="cpu")
    ids = tokenizer(sample_text()[: 8 * length], return_tensors="pt")["input_ids"]
    copies = math.ceil(length / ids.shape[1])
    return Pythia(model, ids.repeat(1, copies)[:, :length], tokenizer)


def byte_tokenizer() -> PreTrainedTokenizerBase:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
