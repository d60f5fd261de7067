"""`rope_lab`: connects the RoPE widget to a model."""

from typing import Any

import pandas as pd

from kit.config.scaling import describe_scaling
from kit.patches import scaling
from kit.patches.patch import suspended
from kit.probes.comparing import by_position, document_losses
from kit.probes.explaining import explain_rope, rope_of
from kit.probes.texts import as_documents
from kit.views.rope_lab import RopeLab


def rope_lab(source: Any, input_ids: Any = None) -> RopeLab:
    """A widget for trying scalings on a model, a spec, or anything that `read_spec` reads.

    Given a model and documents, as `compare_rope` takes them, a button measures the loss. The model is scaled
    only while it is being measured.
    """
    rope = rope_of(source)
    documents = None if input_ids is None else as_documents(source, input_ids)

    def explain(options: dict[str, Any]) -> Any:
        return explain_rope(rope, {describe_scaling(**options): options})

    def measure(options: dict[str, Any] | None) -> tuple[str, pd.DataFrame]:
        with suspended(source, scaling.NAME) if options is None else scaling.rope_patch(source, **options):
            losses = by_position(document_losses(source, documents or []))
        return "as loaded" if options is None else describe_scaling(**options), losses

    return RopeLab(rope.theta, rope.pairs, rope.trained_length, explain, documents and measure)
