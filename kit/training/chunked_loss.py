"""The language-model loss, with the head applied to a few hundred tokens at a time, forward and backward."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from kit.errors import KitError
from kit.model.lm_head import logits_head, token_losses
from kit.model.parts import final_states, find_decoder, input_device

IGNORED = -100


@dataclass(frozen=True)
class ChunkedForward:
    """Wraps `inner`, a causal model's unbound `forward`. Given `labels`, it returns the same loss and no logits.

    With `eval_logits`, eval mode takes the model's own path, which does return them.
    """

    inner: Callable[..., Any]
    autocast: torch.dtype | None
    eval_logits: bool

    def __call__(self, outer: Any, *args: Any, **given: Any) -> Any:
        if args:
            given |= dict(zip(list(inspect.signature(self.inner).parameters)[1:], args, strict=False))
        with nullcontext() if self.autocast is None else torch.autocast(input_device(outer).type, self.autocast):
            if given.get("labels") is not None and (outer.training or not self.eval_logits):
                return self._with_loss(outer, given)
            if getattr(find_decoder(outer).config, "output_router_logits", False) and not outer.training:
                return self._without_router_logits(outer, given)
            return self.inner(outer, **given)

    def _with_loss(self, outer: Any, given: dict[str, Any]) -> Any:
        labels, as_tuple = given.pop("labels"), given.pop("return_dict", None) is False
        with final_states(outer) as hidden:
            output = self.inner(outer, **given | {"logits_to_keep": 1, "return_dict": True})
        targets = pad(labels, (-1, 1), value=IGNORED) if given.get("shift_labels") is None else given["shift_labels"]
        if targets.shape != hidden[0].shape[:2]:
            raise KitError(f"labels are {list(targets.shape)}, but the inputs are {list(hidden[0].shape[:2])}.")
        counted = (targets != IGNORED).to(hidden[0].device)
        rows, targets = hidden[0][counted], targets.to(counted.device)[counted]
        total = token_losses(logits_head(outer), rows, targets).sum()
        count = given.get("num_items_in_batch")
        loss = total / torch.as_tensor(counted.sum() if count is None else count).to(total.device)
        if output.get("aux_loss") is not None:
            loss = loss + outer.router_aux_loss_coef * torch.as_tensor(output["aux_loss"]).to(loss.device)
        output = type(output)(**{name: value for name, value in output.items() if name != "logits"}, loss=loss)
        return output.to_tuple() if as_tuple else output

    def _without_router_logits(self, outer: Any, given: dict[str, Any]) -> Any:
        """An MoE in eval mode. `Trainer` would take router logits for predictions, and a cache breaks their loss."""
        if given.get("labels") is None or "output_router_logits" in given or given.get("return_dict") is False:
            return self.inner(outer, **{"output_router_logits": False} | given)
        output = self.inner(outer, **given)
        return type(output)(loss=output.loss, logits=output.logits)
