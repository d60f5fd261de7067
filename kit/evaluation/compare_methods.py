"""`compare_methods`: any patches on any documents, against a model that sees only recent text."""

import hashlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.errors import KitError, check_integer
from kit.evaluation.about import describe, labelled
from kit.evaluation.comparison import Comparison, DocumentFacts, comparison_of
from kit.evaluation.loop import Item, Row, measure_all
from kit.evaluation.measure import (
    RECENT,
    Losses,
    far_tokens,
    first_copies,
    later_windows,
    measure,
    stack_losses,
)
from kit.evaluation.methods import Entries, Method, compared_methods, may_follow_length
from kit.evaluation.store import Measurement
from kit.model.changes import all_or_nothing
from kit.model.parts import find_decoder
from kit.model.rope import rope_kinds
from kit.model.tokens import TokenIds, as_documents, opening_of
from kit.patches.scale_rope import checkpoint_rope
from kit.rope.from_config import lengths_of
from kit.writing import PathLike


@all_or_nothing
def compare_methods(
    model: nn.Module,
    documents: TokenIds,
    methods: Entries,
    *,
    recent: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    store: PathLike | None = None,
    distributed: bool = False,
) -> Comparison:
    """Compare methods with the unchanged model, and with reading only the last `recent` tokens.

    Patches that are active apply to every row. The model is left as it was. With no store, an
    interrupt returns the documents that every method has finished, as a `partial` comparison.

    Args:
        model: A causal language model.
        documents: One or more texts: the result of `kit.documents`, a tensor, or a tokenizer's
            output.
        methods: A list, or a dict that labels its entries. An entry is a kind of scaling or
            remapping, a dict of keywords for `scale_rope` or `remap_positions`, a fit, a
            `position_mod`, or a function that takes the model and returns a patch. A kind with no
            factor reaches the longest document. A function with a parameter named `input_ids` is
            called once for each document, with its ids [T].
        recent: How many tokens the baseline sees. The default is the trained length.
        tokenizer: Needed only if texts open with special tokens other than the config's BOS, as
            GLM's do.
        store: A file that gets each finished measurement. A later call measures only what it
            lacks.
        distributed: Share the documents between the ranks of `torchrun`, which all make this call.

    Returns:
        A comparison, whose `table` has a row for the model as it is, one for each method, and one
        for the baseline. The first is called "as patched" if a patch was active. Otherwise it is
        "unchanged", or, if a method scales or remaps, "unscaled" or the checkpoint's own scaling.

    Example:
        >>> def window(model):
        ...     return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 16)
        >>> texts = kit.documents(kit.sample_text("types"), tokenizer, length=64, split=True)
        >>> result = kit.compare_methods(model, texts[:3], [window], recent=32)
        >>> list(result.table.index)
        ['unchanged', 'window', 'recent text only']
        >>> result.versus("unchanged")
    """
    texts = as_documents(model, documents)
    if recent is None:
        recent = _trained_length(model)
    if min(map(len, texts)) < 2:
        raise KitError("One of the documents is a single token, which has no loss. Leave it out.")
    openings = [opening_of(model, ids, tokenizer) for ids in texts]
    recent = check_integer("recent", recent, low=2 * max(map(len, openings)) + 2)
    named = compared_methods(model, methods, max(map(len, texts)), taken=[RECENT])
    counted = first_copies(texts)

    rows = [
        Row(label, method, partial(_measure, model, texts, recent, method), ("losses", recent))
        for label, method in [("the model as it is", None), *named.items()]
    ]
    baseline = partial(_measure_baseline, model, texts, openings, recent)
    rows.append(Row(RECENT, None, baseline, ("windows", recent)))
    items = [Item(ids, number, openings[number]) for number, ids in enumerate(texts)]
    *measured, windows = measure_all(model, rows, items, store=store, distributed=distributed)

    finished = texts[: len(windows)]
    by_label = labelled(model, named, measured)
    losses = {label: _as_losses(row, finished) for label, row in by_label.items()}
    losses[RECENT] = _baseline_losses(next(iter(losses.values())), windows, finished, recent)
    return comparison_of(
        losses,
        recent,
        far=far_tokens(finished, recent),
        counted=counted[: len(finished)],
        about=describe(model, named, by_label),
        documents=[_document_facts(ids) for ids in finished],
        partial=len(finished) < len(texts),
    )


def _trained_length(model: nn.Module) -> int:
    if rope_kinds(model):
        return checkpoint_rope(model).trained_length
    trained, _ = lengths_of(find_decoder(model).config)
    if trained is None:
        raise KitError("This model's config names no trained length. Pass recent=.")
    return trained


def _measure(
    model: nn.Module, texts: Sequence[Tensor], recent: int, method: Method | None, index: int
) -> Measurement:
    """The losses of the whole text, and then those of its start if that had to run alone."""
    losses = measure(model, [texts[index]], recent, may_follow_length=may_follow_length(method))
    if losses.short is losses.whole:
        return Measurement(losses.whole[0])
    return Measurement(torch.cat([losses.whole[0], losses.short[0]]))


def _as_losses(row: Sequence[Measurement], texts: Sequence[Tensor]) -> Losses:
    wholes = []
    starts = []
    for measurement, ids in zip(row, texts, strict=True):
        whole, start = measurement.numbers.tensor_split([len(ids) - 1])
        wholes.append(whole)
        starts.append(start if len(start) else whole)
    return Losses(stack_losses(wholes), stack_losses(starts))


def _measure_baseline(
    model: nn.Module, texts: Sequence[Tensor], openings: Sequence[Tensor], recent: int, index: int
) -> Measurement:
    """The losses after the first window, of which a short text has none."""
    later = later_windows(model, texts[index], openings[index], recent)
    return Measurement(torch.cat([torch.empty(0), *later]))


def _baseline_losses(
    unchanged: Losses, windows: Sequence[Measurement], texts: Sequence[Tensor], recent: int
) -> Losses:
    """The first window is taken from the losses of the `unchanged` model."""
    rows = [
        torch.cat([start[: min(recent, len(ids)) - 1], later.numbers])
        for start, later, ids in zip(unchanged.short, windows, texts, strict=True)
    ]
    return Losses(stack_losses(rows), unchanged.short)


def _document_facts(ids: Tensor) -> DocumentFacts:
    checksum = hashlib.sha256(ids.cpu().numpy().tobytes())
    return {"tokens": len(ids), "sha256": checksum.hexdigest()}
