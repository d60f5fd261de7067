"""`compare_methods`: any patches on any documents, against a model that sees only recent text."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

import kit
from kit.display.progress import progress
from kit.errors import KitError, check_integer, warn_user
from kit.evaluation.comparison import Losses, RopeComparison, far_tokens, summary
from kit.evaluation.comparison_plots import RECENT
from kit.evaluation.loss import loss_by_position
from kit.evaluation.methods import Method, named_methods, patches_for, takes_document
from kit.evaluation.provenance import model_facts, patch_facts
from kit.model.changes import all_or_nothing, entered
from kit.model.lm_head import token_losses
from kit.model.parts import find_decoder
from kit.model.rope import BY_LENGTH, rope_kinds
from kit.model.run_once import hidden_and_head
from kit.model.tokens import TokenIds, as_documents, opening_of
from kit.patches.edit_attention import numbering_texts
from kit.patches.patch import active_patches, pinning
from kit.patches.scale_rope import checkpoint_rope
from kit.rope.from_config import lengths_of


@all_or_nothing
def compare_methods(
    model: nn.Module,
    documents: TokenIds,
    methods: object,
    *,
    recent: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> RopeComparison:
    """Compare methods with the unchanged model, and with reading only the last `recent` tokens.

    `documents` is one or more texts: the result of `kit.documents`, a tensor, or a tokenizer's output. `methods` is a
    list, or a dict that labels its entries. An entry is a function that takes the model and returns a patch, or
    anything that `compare_methods` takes. A function with a parameter named `input_ids` is called once for each
    document, with its ids [T]. `recent` is by default the trained length. Patches that are active apply to every row.
    `tokenizer` is needed only if texts open with special tokens other than the config's BOS, as GLM's do.
    The model is left as it was.
    """
    texts, own = (
        as_documents(model, documents),
        checkpoint_rope(model) if rope_kinds(model) else None,
    )
    if (
        recent is None
        and (recent := own.trained_length if own else lengths_of(find_decoder(model).config)[0])
        is None
    ):
        raise KitError("This model's config names no trained length. Pass recent=.")
    if min(map(len, texts)) < 2:
        raise KitError("One of the documents is a single token, which has no loss. Leave it out.")
    openings, named = (
        [opening_of(model, ids, tokenizer) for ids in texts],
        named_methods(methods, max(map(len, texts))),
    )
    recent = check_integer("recent", recent, low=2 * max(map(len, openings)) + 2)
    first = (
        "unchanged" if own is None else "unscaled" if own.kind == "default" else f"own: {own.label}"
    )
    if any(patch._changes_results for patch in active_patches(model)):
        first = "as patched"
    if taken := named.keys() & {first, RECENT}:
        raise KitError(
            f"Every comparison has a row called {taken.pop()!r}. Give your method another label."
        )
    counted = first_copies(texts)

    with pinning(model):
        measured, options = _measure_methods(model, texts, recent, first, named)
    measured[RECENT] = measure_recent_text(model, texts, openings, recent, measured[first])
    far = far_tokens(texts, recent) & counted[:, None]
    about = {
        "model": model_facts(model) | {"patches": patch_facts(active_patches(model))},
        "methods": options,
        "versions": {
            "kit": kit.__version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
        },
        "documents": [
            {"tokens": len(ids), "sha256": hashlib.sha256(ids.cpu().numpy().tobytes()).hexdigest()}
            for ids in texts
        ],
    }
    losses = {label: one.whole for label, one in measured.items()}
    return RopeComparison(
        summary(measured, recent, far, counted), losses, recent, far, about, counted
    )


def first_copies(documents: Sequence[Tensor]) -> Tensor:
    """Bool [documents]: False for a copy of an earlier document, which is no further evidence."""
    first_of: dict[tuple[int, ...], int] = {}
    firsts = [
        first_of.setdefault(tuple(ids.tolist()), number) for number, ids in enumerate(documents)
    ]
    counted = torch.tensor(firsts) == torch.arange(len(documents))
    if not counted.all():
        copy = int(counted.byte().argmin())
        warn_user(
            f"Document {copy} is a copy of document {firsts[copy]}. Each text is counted once."
        )
    return counted


def _measure_methods(
    model: nn.Module,
    documents: Sequence[Tensor],
    recent: int,
    first: str,
    methods: Mapping[str, Method],
) -> tuple[dict[str, Losses], dict[str, list[dict[str, object]]]]:
    """The losses and the options of the model as it is, under the label `first`, and of each method."""
    patches = {
        label: patches_for(model, one) for label, one in methods.items() if not takes_document(one)
    }
    patches[first] = []
    measured, options = {}, {}
    for label in progress([first, *methods], unit="method"):
        if label in patches:
            with entered(*patches[label]):
                measured[label] = measure(
                    model, documents, recent, may_follow_length=callable(methods.get(label))
                )
            options[label] = patch_facts(patches[label])
        else:
            measured[label], options[label] = _measure_each(
                model, documents, recent, methods[label]
            )
    return measured, options


def measure(
    model: nn.Module, documents: Sequence[Tensor], recent: int, *, may_follow_length: bool = False
) -> Losses:
    """One document at a time, since dynamic scaling and longrope depend on the length of the text."""

    def losses(length: int | None) -> Tensor:
        rows = []
        for number, ids in enumerate(documents):
            with numbering_texts(model, [number]):
                rows.append(loss_by_position(model, ids[:length])[0])
        return _stack(rows)

    whole = losses(None)
    if whole.shape[1] >= recent and (
        may_follow_length or rope_kinds(model).intersection(BY_LENGTH)
    ):
        return Losses(whole, losses(recent))
    return Losses(whole, whole)


def _measure_each(
    model: nn.Module, documents: Sequence[Tensor], recent: int, method: Method
) -> tuple[Losses, list[dict[str, object]]]:
    """Measure a method that makes new patches for each document. The options are those of the last."""
    results = []
    for number, ids in enumerate(documents):
        with numbering_texts(model, [number]):  # the method's own edits come later, so they get 0
            patches = patches_for(model, method, input_ids=ids.clone())
            with entered(*patches):
                results.append(measure(model, [ids], recent))
    whole = _stack([one.whole[0] for one in results])
    short = _stack([one.short[0] for one in results])
    return Losses(whole, short), patch_facts(patches)


@torch.no_grad()
def measure_recent_text(
    model: nn.Module,
    documents: Sequence[Tensor],
    openings: Sequence[Tensor],
    window: int,
    loaded: Losses,
) -> Losses:
    """Score each document in overlapping windows, each token after at least three quarters of a window.

    Every window starts with its document's special tokens, `openings`. `loaded` already has the first window.
    """
    rows = []
    for number, (ids, opening, known) in enumerate(
        zip(documents, openings, loaded.short, strict=True)
    ):
        losses, step = [known[: min(window, len(ids)) - 1]], max(window // 4, 1)
        for start in progress(range(window, len(ids), step), desc=RECENT, unit="window"):
            stop = min(start + step, len(ids))
            recent = torch.cat([opening, ids[stop - window + len(opening) : stop]])
            with numbering_texts(model, [number]):
                hidden, head = hidden_and_head(model, {"input_ids": recent[None]})
            losses.append(
                token_losses(head, hidden[0, start - stop - 1 : -1], ids[start:stop]).cpu()
            )
        rows.append(torch.cat(losses))
    return Losses(_stack(rows), loaded.short)


def _stack(rows: Sequence[Tensor]) -> Tensor:
    """NaN marks the end of a document, so a loss that is NaN becomes infinite. It must not drop out of a mean."""
    rows = [row.cpu().nan_to_num(torch.inf, torch.inf) for row in rows]
    return pad_sequence(rows, batch_first=True, padding_value=torch.nan)
