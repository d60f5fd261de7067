"""Choosing how a checkpoint's weights are read: by transformers, tensor by tensor, or streamed."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kit.attention.interface import IMPLEMENTATION
from kit.config.empty_model import empty_model
from kit.config.own_keys import is_altered, with_alterations
from kit.devices import choose_device
from kit.display.progress import progress
from kit.errors import KitError
from kit.loading.convert import PREFIX_TABLE
from kit.loading.from_pretrained import load_tensors, load_whole
from kit.loading.request import Request
from kit.loading.selection import Selection
from kit.loading.stream import streamed
from kit.loading.tuned_prefix import connect_prefix, read_prefix
from kit.loading.weights import SavedWeights


def read_model(
    request: Request,
    selection: Selection | None,
    device: torch.device,
    notes: list[str],
    *,
    is_packed: bool,
) -> PreTrainedModel:
    """The checkpoint's model, or the `selection` of it, on `device`. This adds to `notes`."""
    checkpoint = request.checkpoint
    translation = request.opened.translation
    config = request.opened.config
    prefix = _separate_prefix(request)
    if prefix:
        config = with_alterations(config, prefix_length=len(prefix[PREFIX_TABLE]))
    generation_config = request.generation_config()

    attention = request.attn_implementation
    has_prefix = is_altered(config) and bool(vars(config).get("prefix_length"))
    if has_prefix:
        if attention not in (None, IMPLEMENTATION):
            notes.append(f"a tuned prefix runs on the kit's attention, and not on {attention}")
        attention = IMPLEMENTATION
    options = {"dtype": request.torch_dtype, "attn_implementation": attention, **request.placement}
    if device.type != "cpu":
        options["device_map"] = device

    is_native = translation.layout == "native" and not is_altered(config) and not is_packed
    # transformers would itself apply an adapter beside the weights, and without its RoPE scaling.
    if is_native and selection is None and not request.has_own_adapter:
        return load_whole(checkpoint, config, notes, generation_config=generation_config, **options)

    saved = SavedWeights(checkpoint, translation, empty_model(config, request.torch_dtype), prefix)
    if selection is not None and request.stream:
        model = streamed(saved, selection, choose_device(request.device), attention)
    else:
        tensors = progress(saved.tensors(selection), desc="reading", unit=" tensors")
        model = load_tensors(saved, selection, saved.copies(tensors, device), notes, **options)
    if selection is not None:
        selection.cut(model)
    if has_prefix:
        connect_prefix(model)
    model.generation_config = generation_config
    return model.eval()


def _separate_prefix(request: Request) -> dict[str, Tensor]:
    """The tensors of the checkpoint that `prefix=` names, if it names one."""
    if request.prefix is None:
        return {}
    if request.opened.config.model_type not in ("glm", "kit_glm"):
        raise KitError(
            "prefix= takes ChatGLM's P-tuning checkpoints, and this is a "
            f"{request.opened.family} model."
        )
    return read_prefix(request.prefix, request.token)
