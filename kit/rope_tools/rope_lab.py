"""`rope_lab`: connects the RoPE widget to a model."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor, nn

from kit.evaluation.compare_methods import first_copies, measure, measure_recent_text
from kit.evaluation.comparison import Losses, by_position, far_tokens, summary
from kit.evaluation.comparison_plots import RECENT
from kit.evaluation.methods import as_loaded, named_methods, patches_for
from kit.model.changes import all_or_nothing, entered
from kit.model.tokens import TokenIds, as_documents, opening_of
from kit.patches.patch import Patch
from kit.rope.remapping import REMAPPINGS
from kit.rope_tools.explain_rope import explain_rope, rope_in
from kit.rope_tools.widget import RopeLab

LOADED = "as loaded"


def rope_lab(source: Any, input_ids: TokenIds | None = None) -> RopeLab:
    """Open a widget for trying scalings and remappings on a model, a spec, or anything that `read_spec` reads.

    Given a model and documents, a button measures the current setting as `compare_methods` does. The model is patched
    only while it is measured. `.runs` is a table of every run so far, with the line of code that applies it.
    """
    rope = rope_in(source)
    runs = (
        None
        if input_ids is None
        else _Runs(source, as_documents(source, input_ids), rope.trained_length)
    )

    def explain(options: dict[str, object]) -> Figure:
        if options["kind"] not in REMAPPINGS:
            return explain_rope(rope, [options]).plot()
        length = None if runs is None else max(2, *map(len, runs.documents))
        return explain_rope(rope, [options], length=length).plot_distances()

    return RopeLab(rope.theta, rope.pairs, rope.trained_length, explain, runs)


class _Runs:
    """The settings that have been measured on one model. Each result is kept as soon as it is there."""

    def __init__(self, model: nn.Module, documents: list[Tensor], trained_length: int) -> None:
        self.model, self.documents, self.trained_length = model, documents, trained_length
        self._far = far_tokens(documents, trained_length)
        self._counted = first_copies(documents)
        self.clear()

    def clear(self) -> None:
        self._measured: dict[str, Losses] = {}
        self._code: dict[str, str] = {}

    @property
    def table(self) -> pd.DataFrame:
        if not self._measured:
            return pd.DataFrame()
        table = summary(self._measured, self.trained_length, self._far, self._counted).rename_axis(
            "run"
        )
        return table.assign(code=[self._code.get(label, "") for label in self._measured])

    @property
    def curves(self) -> dict[str, pd.DataFrame]:
        return {label: by_position(losses.whole) for label, losses in self._measured.items()}

    def add(self, options: dict[str, Any]) -> Iterator[str]:
        """Measure any missing baseline and then `options`, yielding each label before its run."""
        (label,), code = named_methods([options], self.trained_length), _as_code(**options)
        if self._code.get(label, code) != code:  # a label leaves out the factors of single pairs
            label = f"{label} (run {len(self._code) + 1})"
        patches = patches_for(self.model, options)
        for name in [*(name for name in (LOADED, RECENT) if name not in self._measured), label]:
            yield name
            self._code[label] = code
            self._measured[name] = all_or_nothing(self._run)(
                self.model, name, patches if name == label else []
            )

    def _run(self, model: nn.Module, name: str, patches: list[Patch]) -> Losses:
        with as_loaded(model), entered(*patches):
            if name != RECENT:
                return measure(model, self.documents, self.trained_length)
            openings = [opening_of(model, ids) for ids in self.documents]
            return measure_recent_text(
                model, self.documents, openings, self.trained_length, self._measured[LOADED]
            )


def _as_code(kind: str, **options: object) -> str:
    function = "remap_positions" if kind in REMAPPINGS else "scale_rope"
    keywords = "".join(f", {name}={value!r}" for name, value in options.items())
    return f'kit.{function}(model, "{kind}"{keywords}, alone=True)'
