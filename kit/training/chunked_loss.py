"""The language-model loss, with the head applied to a few hundred tokens at a time, forward and backward."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.functional import pad

from kit.errors import KitError
from kit.model.lm_head import token_losses
from kit.model.parts import final_states

IGNORED = -100


class ChunkedForward:
    """A causal model's `forward`. Given `labels`, it gives the same loss and no logits."""

    def __init__(self, outer: Any, inner: Any, autocast: torch.dtype | None) -> None:
        self.outer, self.inner, self.autocast = outer, inner, autocast

    @property
    def __signature__(self) -> inspect.Signature:  # `Trainer` and `generate` read it
        return inspect.signature(type(self.outer).forward.__get__(self.outer))

    def __call__(self, *args: Any, **given: Any) -> Any:
        given |= dict(zip(self.__signature__.parameters, args, strict=False)) if args else {}
        with ExitStack() as stack:
            if self.autocast is not None:
                stack.enter_context(torch.autocast(self.outer.device.type, self.autocast))
            if given.get("labels") is not None:
                return self._with_loss(given)
            if getattr(self.outer.config, "output_router_logits", False) and not self.outer.training:
                given.setdefault("output_router_logits", False)  # their loss is not defined over a cache
            return self.inner(**given)

    def _with_loss(self, given: dict[str, Any]) -> Any:
        outer = self.outer
        labels, as_tuple = given.pop("labels"), given.pop("return_dict", None) is False
        with final_states(outer) as hidden:
            output = self.inner(**given | {"logits_to_keep": 1, "return_dict": True})
        targets = pad(labels, (-1, 1), value=IGNORED) if given.get("shift_labels") is None else given["shift_labels"]
        if targets.shape != hidden[0].shape[:2]:
            raise KitError(f"labels are {list(targets.shape)}, but the inputs are {list(hidden[0].shape[:2])}.")
        counted = (targets != IGNORED).to(hidden[0].device)
        rows, targets = hidden[0][counted], targets.to(counted.device)[counted]
        total = token_losses(outer.get_output_embeddings(), rows, targets).sum()
        count = given.get("num_items_in_batch")
        loss = total / torch.as_tensor(counted.sum() if count is None else count).to(total.device)
        if output.get("aux_loss") is not None:
            loss = loss + outer.router_aux_loss_coef * output["aux_loss"].to(loss.device)
        output = type(output)(**{name: value for name, value in output.items() if name != "logits"}, loss=loss)
        return output.to_tuple() if as_tuple else output
