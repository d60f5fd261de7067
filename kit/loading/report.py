"""What a load did."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from kit.devices import dtype_name
from kit.display import Summarized, in_notebook
from kit.errors import KitError
from kit.model.parts import find_outer
from kit.model.state import model_state
from kit.quantization.report import scheme_of


@dataclass(frozen=True, repr=False)
class LoadReport(Summarized):
    source: str
    licence: str | None
    repairs: tuple[str, ...]
    notes: tuple[str, ...]
    dtype: str = ""
    device: str = ""
    attention: str = ""
    quantization: str | None = None

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rows = {
            "dtype": self.dtype + (f", with {self.quantization} weights" if self.quantization else ""),
            "device": self.device,
            "attention": self.attention,
            "licence": self.licence or "none named in a model card",
            "repairs": "\n".join(self.repairs) or "none",
        }
        return f"Loaded {self.source}", rows | ({"notes": "\n".join(self.notes)} if self.notes else {})


def load_report(model: Any) -> LoadReport:
    """Show what `load` repaired in `model`, its licence, and the dtype, device and attention that it now uses."""
    if (report := model_state(model).load_report) is None:
        raise KitError(f"This {type(model).__name__} has no report, because kit.load did not load it.")
    dtype, attention = dtype_name(find_outer(model).dtype), find_outer(model).config._attn_implementation
    return replace(report, dtype=dtype, device=_places(model), attention=attention, quantization=scheme_of(model))


def _places(model: Any) -> str:
    places = {str(weight.device) for weight in model.parameters()}
    return ", ".join(sorted(places - {"meta"}) + ["read as needed"] * ("meta" in places))


def announce(report: LoadReport) -> None:
    """A notebook shows the report. A script hears of repairs and notes through logging."""
    if in_notebook():
        from IPython.display import display

        display(report)
    else:
        for line in (*report.repairs, *report.notes):
            logging.getLogger("kit").warning("%s: %s", report.source, line)
