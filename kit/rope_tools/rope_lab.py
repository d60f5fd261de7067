"""`rope_lab`: connects the RoPE widget to a model."""

from torch import nn

from kit.errors import KitError
from kit.model.tokens import TokenIds, as_documents
from kit.rope_tools.explain_rope import RopeSource, rope_in
from kit.rope_tools.runs import Runs
from kit.rope_tools.widget import RopeLab


def rope_lab(source: RopeSource, input_ids: TokenIds | None = None) -> RopeLab:
    """Open a widget for trying scalings and remappings, and for measuring them on documents.

    The model is patched only while it is measured. `.runs` is a table of every run so far, with
    the line of code that applies it.

    Args:
        source: A model, a spec, or anything that `read_spec` reads.
        input_ids: Documents, as from `kit.documents`. With these and a model, a button measures
            the current setting as `compare_methods` does.

    Example:
        >>> length = model.config.max_position_embeddings + 64
        >>> lab = kit.rope_lab(model, kit.documents(kit.sample_text(), tokenizer, length=length))
        >>> lab.options  # the current setting, as keywords of kit.scale_rope
        {'kind': 'yarn', 'factor': 4.0}
    """
    rope = rope_in(source)
    if input_ids is None:
        return RopeLab(rope, runs=None)
    if not isinstance(source, nn.Module):
        raise KitError("Documents need a loaded model to measure. Pass one, or leave them out.")
    return RopeLab(rope, Runs(source, as_documents(source, input_ids), rope.trained_length))
