"""`rope_lab`: connects the RoPE widget to a model."""

from typing import Any

import pandas as pd

from kit.config.rope_scalings import describe_scaling
from kit.model.tokens import as_documents
from kit.patches.patch import suspended
from kit.patches.scale_rope import SCALE_ROPE, rope_patch
from kit.probes.compare_rope import by_position, document_losses
from kit.probes.explain_rope import explain_rope, rope_of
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
        with suspended(source, SCALE_ROPE) if options is None else rope_patch(source, **options):
            losses = by_position(document_losses(source, documents or []))
        return "as loaded" if options is None else describe_scaling(**options), losses

    return RopeLab(rope.theta, rope.pairs, rope.trained_length, explain, documents and measure)
