"""The measurements behind the RoPE widget."""

from collections.abc import Iterator, Sequence

import pandas as pd
from torch import Tensor, nn

from kit.evaluation.comparison_plots import by_position
from kit.evaluation.measure import (
    RECENT,
    Losses,
    far_tokens,
    first_copies,
    measure,
    measure_recent_text,
)
from kit.evaluation.methods import RopeOptions, as_loaded, named_methods, patches_for
from kit.evaluation.perplexities import summary
from kit.model.changes import all_or_nothing, entered
from kit.model.tokens import opening_of
from kit.patches.patch import Patch
from kit.rope.remapping import REMAPPINGS

LOADED = "as loaded"


class Runs:
    """The settings that have been measured on one model. Each is kept as soon as it is there."""

    def __init__(self, model: nn.Module, documents: list[Tensor], trained_length: int) -> None:
        self.model = model
        self.documents = documents
        self.trained_length = trained_length
        self._far = far_tokens(documents, trained_length)
        self._counted = first_copies(documents)
        self._measured: dict[str, Losses] = {}
        self._code: dict[str, str] = {}

    @property
    def table(self) -> pd.DataFrame:
        if not self._measured:
            return pd.DataFrame()
        table = summary(self._measured, self.trained_length, self._far, self._counted)
        table["code"] = [self._code.get(label, "") for label in self._measured]
        return table.rename_axis("run")

    @property
    def curves(self) -> dict[str, pd.DataFrame]:
        return {label: by_position(losses.whole) for label, losses in self._measured.items()}

    def add(self, options: RopeOptions) -> Iterator[str]:
        """Measure any missing baseline and then `options`, yielding each label before its run."""
        code = _as_code(options)
        (label,) = named_methods([options], self.trained_length)
        if self._code.get(label, code) != code:  # a label leaves out the factors of single pairs
            label = f"{label} (run {len(self._code) + 1})"
        patches = patches_for(self.model, options)

        if LOADED not in self._measured:
            yield LOADED
            self._measured[LOADED] = _measure(self.model, self.documents, self.trained_length)
        if RECENT not in self._measured:
            yield RECENT
            self._measured[RECENT] = _measure_baseline(
                self.model, self.documents, self.trained_length, self._measured[LOADED]
            )
        yield label
        self._code[label] = code
        self._measured[label] = _measure(self.model, self.documents, self.trained_length, patches)

    def clear(self) -> None:
        self._measured.clear()
        self._code.clear()


@all_or_nothing
def _measure(
    model: nn.Module, documents: list[Tensor], recent: int, patches: Sequence[Patch] = ()
) -> Losses:
    with as_loaded(model), entered(*patches):
        return measure(model, documents, recent)


@all_or_nothing
def _measure_baseline(
    model: nn.Module, documents: list[Tensor], recent: int, loaded: Losses
) -> Losses:
    openings = [opening_of(model, ids) for ids in documents]
    with as_loaded(model):
        return measure_recent_text(model, documents, openings, recent, loaded)


def _as_code(options: RopeOptions) -> str:
    kind = options["kind"]
    function = "remap_positions" if kind in REMAPPINGS else "scale_rope"
    keywords = [f"{name}={value!r}" for name, value in options.items() if name != "kind"]
    arguments = ", ".join(["model", f'"{kind}"', *keywords, "alone=True"])
    return f"kit.{function}({arguments})"
