"""`load_results`: a saved comparison of either kind, with no model."""

import json
import os
from pathlib import Path

from kit.errors import KitError
from kit.evaluation import answer_comparison, comparison
from kit.evaluation.answer_comparison import AnswerComparison, saved_answers
from kit.evaluation.comparison import Comparison, saved_comparison
from kit.evaluation.data_file import read_file
from kit.evaluation.store import is_store
from kit.writing import PathLike

NEWEST = {
    comparison.FORMAT: comparison.VERSION,
    answer_comparison.FORMAT: answer_comparison.VERSION,
}


def load_results(path: PathLike) -> Comparison | AnswerComparison:
    """Open what the `save` of a comparison wrote. That needs no model.

    The result has the table, `versus` and the plots of the one that was saved. A file of version 1
    has no losses of single tokens, so its `losses` is empty, and its plot has a point for each
    `ppl a-b` column.

    Args:
        path: A JSON file of up to a billion bytes, from `compare_methods` or `compare_answers`.

    Example:
        >>> kit.compare_methods(model, ids, [("yarn", 2)], recent=32).save("yarn.json")
        >>> result = kit.load_results("yarn.json")
        >>> list(result.table.index)
        ['unscaled', 'yarn x2', 'recent text only']
        >>> figure = result.plot()
    """
    if not isinstance(path, str | os.PathLike):
        raise KitError(f"path must be the path of a saved comparison; got {path!r:.200}.")
    if is_store(path):
        raise KitError(
            f"{path} is a store, which holds single measurements. Make the same call with store= "
            "to get its comparison, and write that with its save method."
        )
    file = read_file(Path(path).expanduser())
    try:
        content = json.loads(file.data)
    except (ValueError, RecursionError) as error:
        raise KitError(f"{path} is not a saved comparison, or was cut short: {error}.") from error

    kind = str(content.get("format")) if isinstance(content, dict) else ""
    if kind not in NEWEST:
        raise KitError(f"{path} was not saved by compare_methods or compare_answers.")
    if content.get("version") not in range(1, NEWEST[kind] + 1):
        raise KitError(
            f"{path} has version {content.get('version')!r} of its format, and this kit reads up "
            f"to version {NEWEST[kind]}. Upgrade the kit."
        )
    try:
        return saved_comparison(content) if kind == comparison.FORMAT else saved_answers(content)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise KitError(f"{path} is damaged, or was edited: {error!r}.") from error
