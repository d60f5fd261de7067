"""`compare_answers`: any patches on the user's own questions."""

import functools
from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.errors import KitError, check_flag, check_integer, check_number, check_tokenizer
from kit.evaluation.about import describe, labelled
from kit.evaluation.answer_comparison import OWN_COLUMNS, AnswerComparison, answer_comparison
from kit.evaluation.loop import Item, Row, measure_all
from kit.evaluation.measure import are_first
from kit.evaluation.methods import Entries, compared_methods
from kit.evaluation.questions import Answer, Question, Questions, read_questions
from kit.evaluation.replies import Asker, Tokens
from kit.evaluation.sources import source_of
from kit.evaluation.store import Measurement
from kit.evaluation.text_files import Json
from kit.generation.arguments import TemplateOptions, checked_options
from kit.model.changes import all_or_nothing
from kit.model.parts import find_outer
from kit.writing import PathLike

Score = Callable[[str, Answer], float]


@all_or_nothing
def compare_answers(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    questions: Questions,
    methods: Entries = (),
    *,
    chat: bool = False,
    template: TemplateOptions | None = None,
    max_new_tokens: int | None = None,
    score: Score | None = None,
    store: PathLike | None = None,
    distributed: bool = False,
) -> AnswerComparison:
    """Compare methods with the unchanged model on your own questions.

    For each method and question, it finds the greedy reply, whether that is right, and the loss
    of the right answer in nats. Of several right answers, the likeliest counts. A prompt is read
    once for all three, and is never cut.

    Patches that are active apply to every row. The model is left as it was. With no store, an
    interrupt returns the questions that every method has finished, as a `partial` comparison.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        questions: A DataFrame, a list of dicts, a `datasets.Dataset`, or the path of a CSV, TSV,
            JSONL, JSON or Parquet file. Each row has a `prompt` and an `answer`, which is a
            string or a list of those that count as right. Other columns are kept.
        methods: As in `compare_methods`. A function with a parameter named `input_ids` is called
            once for each question, with the ids [T] of its prompt alone. While the model replies,
            an edit's indices run past those.
        chat: Send each prompt as a user's message, through the tokenizer's chat template.
        template: Options for the chat template, such as {"enable_thinking": False}.
        max_new_tokens: The most tokens in a reply. The default is 64, or 16 more than a longer
            answer has.
        score: `score(generated, answer)` returns how right a reply is, usually from 0 to 1. By
            default a reply is right if it holds an answer.
        store: A file that gets each finished measurement. A later call measures only what it
            lacks.
        distributed: Share the questions between the ranks of `torchrun`, which all make this call.

    Returns:
        A comparison, whose `answers` has a row for each method and question. Its `table` has one
        for each method, after the model as it is, which is labelled as in `compare_methods`.

    Example:
        >>> def window(model):
        ...     return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 4)
        >>> questions = [
        ...     {"prompt": "The code is 007. Again, the code is", "answer": "007"},
        ...     {"prompt": "Two and two make", "answer": ["4", "four"]},
        ... ]
        >>> result = kit.compare_answers(model, tokenizer, questions, [window], max_new_tokens=4)
        >>> list(result.table.index)
        ['unchanged', 'window']
        >>> result.versus("unchanged")
    """
    check_tokenizer(tokenizer)
    checked_options(model, False, {})  # refuses a model that cannot generate
    if max_new_tokens is not None:
        max_new_tokens = check_integer("max_new_tokens", max_new_tokens)
    if not (score is None or callable(score)):
        raise KitError(f"score must be a function (generated, answer); got {score!r:.200}.")
    asked = read_questions(questions)
    asker = Asker(model, tokenizer, check_flag("chat", chat), template, max_new_tokens)
    tokens = [asker.tokens_of(question) for question in asked]
    named = compared_methods(model, methods, max(one.reach for one in tokens))
    are_first([repr((one.prompt, one.answer)) for one in asked], "question")

    @functools.cache
    def grade(index: int, reply: str) -> float:
        return _grade(score, asked[index], reply)

    def measure(index: int) -> Measurement:
        measurement = asker.ask(asked[index], tokens[index])
        grade(index, measurement.text)  # so that a score that fails does so now, and not at the end
        return measurement

    settings = "answers", chat, tokenizer, find_outer(model).generation_config.to_dict()
    every_row = [("the model as it is", None), *named.items()]
    rows = [Row(label, method, measure, settings) for label, method in every_row]
    items = [
        Item(one.prompt, number, (one.answers, one.most_new)) for number, one in enumerate(tokens)
    ]
    measured = measure_all(model, rows, items, store=store, distributed=distributed)

    by_label = labelled(model, named, measured)
    replies = [
        (label, index, one.text, grade(index, one.text), float(one.numbers[0]))
        for label, row in by_label.items()
        for index, one in enumerate(row)
    ]
    finished = len(measured[0])
    return answer_comparison(
        pd.DataFrame(replies, columns=OWN_COLUMNS),
        list(map(_columns_of, asked[:finished], tokens)),
        about={
            **describe(model, named, by_label),
            "chat": chat,
            "template": {name: str(value) for name, value in (template or {}).items()},
            "max_new_tokens": max_new_tokens,
            "score": None if score is None else source_of(score),
        },
        partial=finished < len(asked),
    )


def _grade(score: Score | None, question: Question, reply: str) -> float:
    if score is None:
        return any(answer.strip() in reply for answer in question.answers)
    given = score(reply, question.answer)
    if isinstance(given, np.generic | Tensor):
        given = given.item()
    if isinstance(given, bool):
        return float(given)
    return check_number(f"The score of {question.where}", given)


def _columns_of(question: Question, tokens: Tokens) -> dict[str, object]:
    """What `answers` has of a question. `length` counts the prompt's tokens, unless it is given."""
    columns: dict[str, Json] = {"length": len(tokens.prompt)}
    for name, value in question.columns.items():
        if name.strip().casefold() == "length" and "length" not in question.columns:
            columns["length"] = value
        columns[f"user_{name}" if name in OWN_COLUMNS else name] = value
    return {"answer": question.answer, **columns, "prompt": question.prompt}
