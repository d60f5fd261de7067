"""A value head, for reward models. Its file and tensor names are those that trl used."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from kit.checkpoint import open_checkpoint, tensors_in
from kit.errors import KitError, check_number
from kit.model.parts import final_states, find_decoder, find_outer, input_device
from kit.training.save import HEAD_FILES, save_pretrained
from kit.writing import PathLike


@dataclass
class ValueOutput(ModelOutput):
    """`values` is fp32 [B, T]. `loss` and `logits` are the inner model's."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    values: Tensor | None = None


class ValueModel(peft.PeftModel):
    """`pretrained_model`, with a value for each token.

    Any other attribute, such as `generate`, is that model's. This counts as a peft model because
    `Trainer` calls `save_pretrained` on nothing else. It inherits no behaviour.
    """

    _keys_to_ignore_on_save = None  # `Trainer` reads it when it resumes

    def __init__(self, model: PreTrainedModel, dropout: float) -> None:
        nn.Module.__init__(self)
        self.pretrained_model = model
        self.training = model.training
        width = find_decoder(model).config.hidden_size
        summary = nn.Linear(width, 1, device=input_device(model), dtype=torch.float32)
        self.v_head = nn.ModuleDict({"dropout": nn.Dropout(dropout), "summary": summary})
        self.v_head.train(model.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name.startswith("_") or name == "pretrained_model":
                raise
            return getattr(self.pretrained_model, name)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: object,
    ) -> ValueOutput:
        """Without `labels`, logits are for the last token only. `logits_to_keep=0` gives all."""
        options.setdefault("logits_to_keep", 1 if labels is None else 0)
        options.setdefault("use_cache", False)
        with final_states(self) as states:
            inner = self.pretrained_model(
                input_ids=input_ids, attention_mask=attention_mask, labels=labels, **options
            )
        text = states[0][:, -input_ids.shape[1] :]  # a tuned prompt comes first
        text = text.to(self.v_head.get_parameter("summary.weight"))
        values = self.v_head["summary"](self.v_head["dropout"](text))
        return ValueOutput(inner.loss, inner.logits, values[..., 0].float())

    def get_base_model(self) -> PreTrainedModel:
        return find_outer(self)

    def save_pretrained(self, folder: PathLike, **options: object) -> None:  # type: ignore[override]
        """Save the head, and any adapter.

        A plain model is saved too, unless it is frozen and as it was loaded.
        """
        save_pretrained(self, folder, **options)

    def load_adapter(
        self, model_id: PathLike, *args: object, **options: object
    ) -> _IncompatibleKeys:
        """`Trainer` resumes through this, so it also loads a head that lies beside the adapter."""
        outcome = self.pretrained_model.load_adapter(model_id, *args, **options)
        path = open_checkpoint(model_id).find_any(HEAD_FILES)
        if path is not None:
            _load_head(self, path)
        return outcome

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """It also takes the inner model's weights under their own names, as they are saved."""
        renamed = {}
        for name, tensor in state_dict.items():
            has_prefix = name.startswith(("v_head.", "pretrained_model."))
            renamed[name if has_prefix else f"pretrained_model.{name}"] = tensor
        return super().load_state_dict(renamed, strict, assign)


def _disinherit() -> None:
    """Send whatever `ValueModel` would inherit from peft to the model inside it."""
    inherited = vars(peft.PeftModel).keys() - vars(ValueModel).keys() - set(dir(nn.Module))
    for name in inherited:
        if not name.startswith("__"):
            setattr(ValueModel, name, property(attrgetter(f"pretrained_model.{name}")))


_disinherit()


@torch.inference_mode(False)
def add_value_head(
    model: PreTrainedModel, source: PathLike | None = None, *, dropout: float = 0.1
) -> ValueModel:
    """Wrap `model` so that it also gives a value for each token, as a reward model does.

    The wrapper's output has `values`, fp32 [B, T], beside the model's `loss` and `logits`.

    Args:
        model: A plain or a peft model. If it has a value head already, that is left out.
        source: A folder or a Hub id that holds a saved head. By default the head is new.
        dropout: The dropout on the head's input.

    Example:
        >>> valued = kit.add_value_head(model)
        >>> valued(ids).values.shape == ids.shape
        True
    """
    inner = model.pretrained_model if isinstance(model, ValueModel) else model
    valued = ValueModel(inner, check_number("dropout", dropout, low=0, high=1))
    if source is not None:
        path = open_checkpoint(source).find_any(HEAD_FILES)
        if path is None:
            raise KitError(f"{str(source)!r} has no {HEAD_FILES[0]}.")
        _load_head(valued, path)
    return valued


def _load_head(valued: ValueModel, path: Path) -> None:
    try:
        weights = {name.removeprefix("v_head."): tensor for name, tensor in tensors_in(path)}
        valued.v_head.load_state_dict(weights)
    except RuntimeError as error:
        raise KitError(f"{path} does not fit this model: {error}") from error
