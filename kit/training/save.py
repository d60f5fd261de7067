"""`save`: one call for a model, an adapter or a value head."""

from typing import Any

from kit.adapters.saved_format import find_adapter, write_adapter
from kit.errors import KitError
from kit.model.parts import find_outer
from kit.saving import saving, was_loaded_from, write_model
from kit.training.value_head import ValueModel


def save(model: Any, folder: Any, *, tokenizer: Any = None) -> None:
    """Save a model, the adapter of a peft model, or a value head with either. A failure leaves `folder` as it was.

    The files of an older save in `folder` are removed, and all other files stay. Quantization, a RoPE scaling and new
    tokens are saved. A patch that has no saved form is left out, with a warning that names it.
    """
    outer, tuned = find_outer(model), find_adapter(model)
    if tuned is not None and was_loaded_from(model, folder):
        raise KitError(f"{folder} holds the model that this adapter needs. Save the adapter in a folder of its own.")
    if isinstance(model := getattr(model, "_orig_mod", model), ValueModel):  # torch.compile wraps it
        model.write(folder, tokenizer, keep_model=was_loaded_from(model, folder))
        return
    if hasattr(model, "indices"):
        raise KitError("The result of load_blocks cannot be saved. To save the first layers, use kit.load(layers=n).")
    with saving(model, folder, tokenizer) as staging:
        if tuned is None:
            write_model(outer, staging)
        else:
            write_adapter(tuned, staging)
