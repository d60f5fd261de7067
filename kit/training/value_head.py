"""A value head, for reward models. Its file and tensor names are those that trl used."""

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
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
    """`pretrained_model`, with a value for each token. Any other attribute, such as `generate`, is that model's.

    It counts as a peft model because `Trainer` calls `save_pretrained` on nothing else. It inherits no behaviour.
    """

    _keys_to_ignore_on_save = None  # `Trainer` reads it when it resumes

    def __init__(self, model: PreTrainedModel, dropout: float) -> None:
        nn.Module.__init__(self)
        self.pretrained_model, self.training = model, model.training
        summary = nn.Linear(
            find_decoder(model).config.hidden_size,
            1,
            device=input_device(model),
            dtype=torch.float32,
        )
        self.v_head = nn.ModuleDict({"dropout": nn.Dropout(dropout), "summary": summary}).train(
            model.training
        )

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
        """Without `labels`, logits are for the last token only. `logits_to_keep=0` gives them all."""
        options = {"logits_to_keep": int(labels is None), "use_cache": False} | options
        with final_states(self) as hidden:
            inner = self.pretrained_model(
                input_ids=input_ids, attention_mask=attention_mask, labels=labels, **options
            )
        summary: Any = self.v_head["summary"]
        text = hidden[0][:, -input_ids.shape[1] :].to(summary.weight)  # a tuned prompt comes first
        return ValueOutput(
            inner.loss, inner.logits, summary(self.v_head["dropout"](text))[..., 0].float()
        )

    def get_base_model(self) -> PreTrainedModel:
        return find_outer(self)

    def save_pretrained(self, folder: Any, **options: object) -> None:  # type: ignore[override]
        """Save the head, and any adapter. A plain model is saved too, unless it is frozen and as it was loaded."""
        save_pretrained(self, folder, **options)

    def load_adapter(self, model_id: object, *args: object, **options: object) -> Any:
        """`Trainer` resumes through this, so it also loads a head that was saved with the adapter."""
        outcome = self.pretrained_model.load_adapter(model_id, *args, **options)
        if path := open_checkpoint(model_id).find_any(HEAD_FILES):
            _load_head(self, path)
        return outcome

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """It also takes the inner model's weights under their own names, as `save_pretrained` writes them."""
        own = ("v_head.", "pretrained_model.")
        named = {
            name if name.startswith(own) else own[1] + name: tensor
            for name, tensor in state_dict.items()
        }
        return super().load_state_dict(named, strict, assign)


for _name in vars(peft.PeftModel).keys() - vars(ValueModel).keys() - set(dir(nn.Module)):
    if not _name.startswith("__"):
        setattr(ValueModel, _name, property(attrgetter(f"pretrained_model.{_name}")))


@torch.inference_mode(False)
def add_value_head(
    model: PreTrainedModel, source: PathLike | None = None, *, dropout: float = 0.1
) -> ValueModel:
    """Wrap a plain or a peft model so that it also gives a value for each token, as a reward model does.

    The head is new, unless `source` names a folder or a Hub id that holds a saved one.
    """
    inner = model.pretrained_model if isinstance(model, ValueModel) else model
    valued = ValueModel(inner, check_number("dropout", dropout, low=0, high=1))
    if source is not None:
        if (path := open_checkpoint(source).find_any(HEAD_FILES)) is None:
            raise KitError(f"{str(source)!r} has no {HEAD_FILES[0]}.")
        _load_head(valued, path)
    return valued


def _load_head(valued: ValueModel, path: Path) -> None:
    try:
        valued.v_head.load_state_dict(
            {name.removeprefix("v_head."): x for name, x in tensors_in(path)}
        )
    except RuntimeError as error:
        raise KitError(f"{path} does not fit this model: {error}") from error
