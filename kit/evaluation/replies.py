"""A question's greedy reply and the loss of its answer, from one reading of the prompt."""

import copy
import itertools
import math
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer
from transformers.utils import ModelOutput

from kit.errors import KitError, KitWarning
from kit.evaluation.questions import Question
from kit.evaluation.store import Measurement
from kit.generation.arguments import TemplateOptions, encode
from kit.generation.cache import own_cache_slots
from kit.generation.generate import NEED_ANOTHER_CACHE, NEW_TOKENS, generate
from kit.model.changes import evaluating, temporarily
from kit.model.lm_head import token_losses
from kit.model.parts import cache_keyword, find_decoder, find_outer, input_device
from kit.model.rope import exact_rope_attributes, rope_kinds
from kit.model.run_once import hidden_and_head
from kit.model.token_text import lone_token_text
from kit.model.tokens import as_documents, position_limit
from kit.rope.from_config import lengths_of

SPARE_TOKENS = 16  # that a reply may spend before a long answer
PAST_THE_TRAINED_LENGTH = ".* was trained or scaled for"


@dataclass(frozen=True)
class Tokens:
    prompt: Tensor  # [T], on the model's device
    answers: list[list[int]]  # each way to write a right answer
    most_new: int

    @property
    def reach(self) -> int:
        """The longest that the text can get."""
        return len(self.prompt) + max(self.most_new, *map(len, self.answers))


@dataclass(frozen=True)
class Asker:
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    chat: bool
    template: TemplateOptions | None
    max_new_tokens: int | None

    def tokens_of(self, question: Question) -> Tokens:
        """Refuses, by its row, a question that the model cannot read whole."""
        try:
            prompt = encode(self.tokenizer, question.prompt, self.chat, self.template)
            answers = self._spellings(question.answers, prompt[-1])
            ids, *_ = as_documents(self.model, [prompt, *answers])
        except KitError as error:
            raise KitError(f"Cannot ask {question.where}: {error}") from error
        longest = max(map(len, answers))
        most_new = self.max_new_tokens or max(NEW_TOKENS, longest + SPARE_TOKENS)
        limit = position_limit(self.model)
        if limit is None:
            return Tokens(ids, answers, most_new)

        room = limit + 1 - len(prompt)  # the last new token is never read
        fitting = [answer for answer in answers if len(answer) <= room]
        if not fitting:
            raise KitError(
                f"The prompt in {question.where} has {len(prompt):,} tokens and its answer "
                f"{min(map(len, answers)):,}, but this model has learned positions for only "
                f"{limit:,}. A prompt is never cut, so shorten it or leave the row out."
            )
        return Tokens(ids, fitting, min(most_new, room))

    def ask(self, question: Question, tokens: Tokens) -> Measurement:
        """The reply as `text`, and the loss of the likeliest right answer as the one number."""
        after = _AfterPrompt(self.model)
        hook = find_outer(self.model).register_forward_hook(after.note_pass)
        with hook, warnings.catch_warnings():
            # To read past that length is what a comparison is for.
            warnings.filterwarnings("ignore", PAST_THE_TRAINED_LENGTH, KitWarning)
            reply = generate(
                self.model,
                self.tokenizer,
                question.prompt,
                max_new_tokens=tokens.most_new,
                chat=self.chat,
                template=self.template,
                logits_processor=[after.note_scores],
                **dict.fromkeys(NEED_ANOTHER_CACHE),
            )
        loss = after.least_loss(tokens.prompt, tokens.answers)
        return Measurement(torch.tensor([loss], dtype=torch.float32), reply.text)

    def _spellings(self, answers: Sequence[str], last_token: int) -> list[list[int]]:
        """Each answer as it was typed and, where a space would come first, after one."""
        texts = list(answers)
        if not lone_token_text(self.tokenizer, last_token)[-1:].isspace():
            texts += [f" {answer}" for answer in answers if not answer[0].isspace()]
        return [self._encode(text) for text in dict.fromkeys(texts)]

    def _encode(self, text: str) -> list[int]:
        """Tokens as in mid-text, since SentencePiece would put a space before a text's start."""
        encoded = self.tokenizer(["\n", f"\n{text}", text], add_special_tokens=False)
        anchor, anchored, alone = encoded["input_ids"]
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone


class _AfterPrompt:
    """Catches the logits and the cache as `generate` has them after the prompt."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._passes: list[ModelOutput] = []  # the latest, until the first token is chosen
        self._losses: Tensor | None = None  # [vocabulary]: of each first token
        self._cache: Cache | None = None

    def note_pass(self, module: nn.Module, args: tuple[Tensor, ...], output: ModelOutput) -> None:
        """A forward hook for the model."""
        if self._losses is None:
            self._passes = [output]

    def note_scores(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that changes nothing. Its `scores` may have had a penalty."""
        if self._passes:
            output = self._passes.pop()
            self._losses = _next_losses(output)
            self._cache = _branch(output.get(cache_keyword(find_outer(self._model))))
        return scores

    def least_loss(self, prompt: Tensor, answers: Sequence[list[int]]) -> float:
        """In nats, summed over the answer's tokens."""
        first = self._losses
        assert first is not None
        least = math.inf
        attributes = [*exact_rope_attributes(self._model), *own_cache_slots(self._model)]
        with evaluating(self._model), temporarily(attributes):
            for answer in sorted(answers, key=lambda answer: float(first[answer[0]])):
                loss = self._loss(prompt, answer, float(first[answer[0]]), give_up_at=least)
                least = min(least, loss)  # which passes over NaN
        return least

    def _loss(self, prompt: Tensor, answer: list[int], first: float, give_up_at: float) -> float:
        """Token by token, as a reply is made, so that no patch sees what it is to predict."""
        outer = find_outer(self._model)
        cached = min(len(answer), self._tokens_from_cache(len(prompt)))
        cache = _branch(self._cache)
        loss = first
        for token, following in itertools.pairwise(answer[:cached]):
            if loss >= give_up_at:
                break
            ids = torch.tensor([[token]], device=input_device(self._model))
            output = outer(input_ids=ids, use_cache=True, **{cache_keyword(outer): cache})
            loss += float(_next_losses(output)[following])
        if cached == len(answer) or loss >= give_up_at:
            return loss

        text = torch.cat([prompt, prompt.new_tensor(answer)])
        hidden, head = hidden_and_head(self._model, {"input_ids": text[None, :-1]})
        rest = len(answer) - cached
        return loss + float(token_losses(head, hidden[0, -rest:], text[-rest:]).sum())

    def _tokens_from_cache(self, width: int) -> int:
        """How many tokens the cache serves after `width` of them. The rest take a new pass."""
        adapter = getattr(self._model, "active_peft_config", None)
        if self._cache is None or (adapter is not None and adapter.is_prompt_learning):
            return 1
        trained, _ = lengths_of(find_decoder(self._model).config)
        if "longrope" in rope_kinds(self._model) and trained is not None and width <= trained:
            return trained + 1 - width  # every key is outdated once the text passes that length
        return sys.maxsize


def _next_losses(output: ModelOutput) -> Tensor:
    return -output.logits[0, -1].float().log_softmax(dim=-1)


def _branch(cache: Cache | None) -> Cache | None:
    """A cache that goes on from where `cache` is now, for use after `cache` is done with.

    A layer that grows never overwrites the keys that it has, so those are shared and not copied.
    """
    growing = [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, DynamicLayer)]
    shared = [x for one in growing for x in (one.keys, one.values, *getattr(one, "buffers", ()))]
    return copy.deepcopy(cache, {id(x): x for x in shared})
