"""What each of two ranks runs for test_ranks.py. It writes what it saw into the given folder."""

import json
import os
import sys
from pathlib import Path

import kit
from tests.evaluation.special_tokens import record_inputs
from tests.tiny import tiny_model, tiny_tokenizer, token_ids

DOCUMENTS = [token_ids(1, length, seed=length)[0] for length in (10, 13, 11, 12, 14)]
QUESTIONS = [{"prompt": "x" * length, "answer": "y"} for length in (6, 9, 7)]


def window(model, input_ids, size=4):
    if os.environ.get("FAULT") == f"raise at {len(input_ids)}":
        raise ValueError("out of luck")
    if os.environ.get("FAULT") == f"die at {len(input_ids)}":
        os._exit(3)
    return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < size)


def documents(model, texts=DOCUMENTS, method=window, **options):
    return kit.compare_methods(model, texts, {"window": method}, **options).table


def questions(model, **options):
    tokenizer = tiny_tokenizer()
    return kit.compare_answers(
        model, tokenizer, QUESTIONS, [window], max_new_tokens=2, **options
    ).answers


def outcome(call, fault="", **options):
    """The table or the error of `call`, and the lengths of the texts that this rank read."""
    os.environ["FAULT"] = fault
    model = tiny_model()
    seen = record_inputs(model)
    try:
        result = call(model, distributed=True, **options).to_json(double_precision=4)
    except (kit.KitError, ValueError) as error:
        result = f"{type(error).__name__}: {error}"
    return result, [len(ids) for ids in seen if len(ids) > 3]


def main(folder, rank):
    def own_window(model, input_ids):
        return window(model, input_ids, size=4 + rank)

    def names_its_rank(model, input_ids):
        return window(model, input_ids, size=4 + 0 * rank)

    outcomes = {
        "documents": outcome(documents),
        "questions": outcome(questions, store=folder / f"own store {rank}"),
        "questions again": outcome(questions, store=folder / f"own store {rank}"),
        "other texts": outcome(documents, texts=DOCUMENTS[rank:]),
        "other method": outcome(documents, method=own_window),
        "same method": outcome(documents, method=names_its_rank),
        "failure": outcome(documents, "raise at 13", store=folder / "store"),
        "resumed": outcome(documents, store=folder / "store"),
    }
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    error, _ = outcome(documents, "die at 13", store=folder / "last store")
    (folder / f"{rank}.txt").write_text(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
