"""A value head, for reward models. Its file and tensor names are those that trl used."""

from dataclasses import dataclass
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import ModelOutput

from kit.adapters.saved_format import save_adapter
from kit.checkpoint import open_checkpoint, tensors_in
from kit.errors import KitError, check_number
from kit.model.parts import final_states, find_decoder, input_device
from kit.writing import replacing_files

FILES = ("value_head.safetensors", "value_head.bin")


@dataclass
class ValueOutput(ModelOutput):
    """`values` is fp32 [B, T]. `loss` and `logits` are the inner model's."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    values: Tensor | None = None


class ValueModel(nn.Module):
    """`pretrained_model` with a number for each token. What this lacks, such as `generate`, is that model's."""

    def __init__(self, model: Any, dropout: float) -> None:
        super().__init__()
        self.pretrained_model, self.training = model, model.training
        summary = nn.Linear(find_decoder(model).config.hidden_size, 1, device=input_device(model), dtype=torch.float32)
        self.v_head = nn.ModuleDict({"dropout": nn.Dropout(dropout), "summary": summary}).train(model.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "pretrained_model":
                raise
            return getattr(self.pretrained_model, name)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **options: Any
    ) -> ValueOutput:
        """Without `labels`, logits are for the last token only. `logits_to_keep=0` gives them all."""
        options = {"logits_to_keep": int(labels is None), "use_cache": False} | options
        with final_states(self) as hidden:
            inner = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **options)
        summary: Any = self.v_head["summary"]
        text = hidden[0][:, -input_ids.shape[1] :].to(summary.weight)  # a tuned prompt comes first
        return ValueOutput(inner.loss, inner.logits, summary(self.v_head["dropout"](text))[..., 0].float())

    def save_pretrained(self, folder: Any) -> None:
        """The head, and any adapter. A plain model is saved too, unless it is frozen."""
        inner = self.pretrained_model
        with replacing_files(folder) as staging:
            if isinstance(inner, peft.PeftModel):
                save_adapter(inner, staging)
            elif any(weight.requires_grad for weight in inner.parameters()):
                inner.save_pretrained(staging)
            save_file(self.v_head.state_dict(prefix="v_head."), staging / FILES[0], metadata={"format": "pt"})


def add_value_head(model: Any, source: Any = None, *, dropout: float = 0.1) -> ValueModel:
    """Wrap a plain or a peft model. The head is new, or the one saved in `source`, a folder or a Hub id."""
    inner = model.pretrained_model if isinstance(model, ValueModel) else model
    valued = ValueModel(inner, check_number("dropout", dropout, low=0, high=1))
    if source is not None:
        if (path := open_checkpoint(source).find_any(FILES)) is None:
            raise KitError(f"{str(source)!r} has no {FILES[0]}.")
        try:
            valued.v_head.load_state_dict({name.removeprefix("v_head."): x for name, x in tensors_in(path)})
        except RuntimeError as error:
            raise KitError(f"{path} does not fit this model: {error}") from error
    return valued
