"""The report of a load: adding to it, reading it, and showing it."""

import logging
import sys
from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from kit.devices import dtype_name
from kit.display.progress import in_notebook
from kit.errors import KitError
from kit.model.load_report import LoadReport
from kit.model.parts import find_outer
from kit.model.quantized import scheme_of
from kit.model.state import model_state, update_state


def load_report(model: nn.Module) -> LoadReport:
    """Show what `load` repaired in `model`, its licence, and the dtype, device and attention that
    it now uses.

    Args:
        model: A model that one of the kit's loaders returned. Any other is an error.

    Example:
        >>> report = kit.load_report(model)
        >>> for line in report.repairs + report.notes:
        ...     print(line)
    """
    report = model_state(model).load_report
    if report is None:
        raise KitError(
            f"This {type(model).__name__} has no report, because kit.load did not load it."
        )
    outer = find_outer(model)
    return replace(
        report,
        dtype=dtype_name(outer.dtype),
        device=_devices_of(model),
        attention=outer.config._attn_implementation,
        quantization=scheme_of(model),
    )


def _devices_of(model: nn.Module) -> str:
    devices = {str(weight.device) for weight in model.parameters()}
    places = sorted(devices - {"meta"})
    if "meta" in devices:
        places.append("read as needed")
    return ", ".join(places)


def add_to_report(
    model: nn.Module, *, repairs: Iterable[str] = (), notes: Iterable[str] = ()
) -> None:
    report = load_report(model)
    report = replace(report, repairs=(*report.repairs, *repairs), notes=(*report.notes, *notes))
    update_state(model, load_report=report)


def announce(model: nn.Module) -> None:
    """A notebook shows the model's report. A script hears of repairs and notes through logging."""
    report = load_report(model)
    if in_notebook():
        sys.modules["IPython"].display.display(report)
        return
    for line in (*report.repairs, *report.notes):
        logging.getLogger("kit").warning("%s: %s", report.source, line)
