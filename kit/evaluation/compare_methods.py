"""`compare_methods`: any patches on any documents, against a model that sees only recent text."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

import kit
from kit.display.progress import progress
from kit.errors import KitError, check_integer
from kit.evaluation.comparison import About, Comparison, DocumentFacts
from kit.evaluation.measure import (
    RECENT,
    Losses,
    far_tokens,
    first_copies,
    measure,
    measure_recent_text,
    stack_losses,
)
from kit.evaluation.methods import (
    Entries,
    Method,
    named_methods,
    patches_for,
    scales_or_remaps,
    takes_document,
)
from kit.evaluation.perplexities import summary
from kit.evaluation.provenance import PatchFacts, model_facts, patch_facts
from kit.model.changes import all_or_nothing, entered
from kit.model.parts import find_decoder
from kit.model.rope import rope_kinds
from kit.model.tokens import TokenIds, as_documents, opening_of
from kit.patches.edit_attention import numbering_texts
from kit.patches.patch import active_patches, pinning
from kit.patches.scale_rope import checkpoint_rope
from kit.rope.from_config import lengths_of


@dataclass(frozen=True)
class _Row:
    """One method's losses, and what its patches turned out to be."""

    losses: Losses
    patches: list[PatchFacts]
    scales_or_remaps: bool


@all_or_nothing
def compare_methods(
    model: nn.Module,
    documents: TokenIds,
    methods: Entries,
    *,
    recent: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Comparison:
    """Compare methods with the unchanged model, and with reading only the last `recent` tokens.

    Patches that are active apply to every row. The model is left as it was.

    Args:
        model: A causal language model.
        documents: One or more texts: the result of `kit.documents`, a tensor, or a tokenizer's
            output.
        methods: A list, or a dict that labels its entries. An entry is a kind of scaling or
            remapping, a dict of keywords for `scale_rope` or `remap_positions`, a fit, or a
            function that takes the model and returns a patch. A kind with no factor reaches the
            longest document. A function with a parameter named `input_ids` is called once for
            each document, with its ids [T].
        recent: How many tokens the baseline sees. The default is the trained length.
        tokenizer: Needed only if texts open with special tokens other than the config's BOS, as
            GLM's do.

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
    named = named_methods(methods, max(map(len, texts)))
    _check_labels(model, named)
    counted = first_copies(texts)

    with pinning(model):
        first, others = _measure_rows(model, texts, recent, named)
    beside_rope_methods = any(row.scales_or_remaps for row in others.values())
    rows = {_first_label(model, beside_rope_methods): first} | others

    measured = {label: row.losses for label, row in rows.items()}
    measured[RECENT] = measure_recent_text(model, texts, openings, recent, first.losses)
    far = far_tokens(texts, recent) & counted[:, None]
    return Comparison(
        table=summary(measured, recent, far, counted),
        losses={label: losses.whole for label, losses in measured.items()},
        trained_length=recent,
        far=far,
        about=_about(model, rows, texts),
        _counted=counted,
    )


def _trained_length(model: nn.Module) -> int:
    if rope_kinds(model):
        return checkpoint_rope(model).trained_length
    trained, _ = lengths_of(find_decoder(model).config)
    if trained is None:
        raise KitError("This model's config names no trained length. Pass recent=.")
    return trained


def _first_label(model: nn.Module, beside_rope_methods: bool) -> str:
    """The label of the model as it is. Beside a scaling or a remapping, that names its RoPE."""
    if any(patch._changes_results for patch in active_patches(model)):
        return "as patched"
    if not (beside_rope_methods and rope_kinds(model)):
        return "unchanged"
    own = checkpoint_rope(model)
    return "unscaled" if own.kind == "default" else f"own: {own.label}"


def _check_labels(model: nn.Module, methods: Mapping[str, Method]) -> None:
    """Either first label is kept free, since what a function does is not known until it has run."""
    for label in (_first_label(model, False), _first_label(model, True), RECENT):
        if label in methods:
            raise KitError(
                f"A comparison keeps the label {label!r} for a row of its own. "
                "Give your method another label."
            )


def _measure_rows(
    model: nn.Module, documents: Sequence[Tensor], recent: int, methods: Mapping[str, Method]
) -> tuple[_Row, dict[str, _Row]]:
    """The row of the model as it is, and that of each method."""
    # These are made first, so that a bad method is refused before anything is measured.
    patches = {
        label: patches_for(model, method)
        for label, method in methods.items()
        if not takes_document(method)
    }

    def measure_row(label: str) -> _Row:
        method = methods[label]
        if takes_document(method):
            return _measure_each_document(model, documents, recent, method)
        with entered(*patches[label]):
            losses = measure(model, documents, recent, may_follow_length=callable(method))
        return _Row(losses, patch_facts(patches[label]), scales_or_remaps(patches[label]))

    others = {}
    with progress(total=1 + len(methods), unit="method") as bar:
        first = _Row(measure(model, documents, recent), patches=[], scales_or_remaps=False)
        bar.update()
        for label in methods:
            others[label] = measure_row(label)
            bar.update()
    return first, others


def _measure_each_document(
    model: nn.Module, documents: Sequence[Tensor], recent: int, method: Method
) -> _Row:
    """Measure a method that makes new patches for each document. The row records the last."""
    results = []
    changes_rope = False
    for number, ids in enumerate(documents):
        # The method's own edits come later than this numbering, so their `batch` is 0.
        with numbering_texts(model, [number]):
            patches = patches_for(model, method, input_ids=ids.clone())
            with entered(*patches):
                results.append(measure(model, [ids], recent))
        changes_rope |= scales_or_remaps(patches)
    whole = stack_losses([result.whole[0] for result in results])
    short = stack_losses([result.short[0] for result in results])
    return _Row(Losses(whole, short), patch_facts(patches), changes_rope)


def _about(model: nn.Module, rows: Mapping[str, _Row], documents: Sequence[Tensor]) -> About:
    return {
        "model": {**model_facts(model), "patches": patch_facts(active_patches(model))},
        "methods": {label: row.patches for label, row in rows.items()},
        "versions": {
            "kit": kit.__version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
        },
        "documents": [_document_facts(ids) for ids in documents],
    }


def _document_facts(ids: Tensor) -> DocumentFacts:
    checksum = hashlib.sha256(ids.cpu().numpy().tobytes())
    return {"tokens": len(ids), "sha256": checksum.hexdigest()}
