"""A forward pass whose loss never holds the logits of a whole sequence."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.integrations import deepspeed
from transformers.utils import ModelOutput

from kit.errors import KitError
from kit.internals import forward_slot
from kit.model.changes import replace_forward, unobserved
from kit.model.lm_head import check_plain_head, logits_head, token_losses
from kit.model.parts import final_states, find_decoder, input_device
from kit.training.family_settings import ROUTER_LOGITS

IGNORED = -100
Keywords = dict[str, object]


@dataclass(frozen=True)
class ChunkedForward:
    """Wraps a causal model's unbound `forward`. Given `labels`, it returns the loss and no logits.

    The head is applied to a few hundred tokens at a time, forward and backward. With `eval_logits`,
    eval mode takes the model's own path, which does return logits.
    """

    inner: Callable[..., ModelOutput]
    autocast: torch.dtype | None
    eval_logits: bool

    def __call__(self, outer: PreTrainedModel, *args: object, **given: object) -> ModelOutput:
        if args:
            _, *names = inspect.signature(self.inner).parameters
            given.update(zip(names, args, strict=False))
        labels = given.get("labels")
        with self._autocasting(outer):
            if isinstance(labels, Tensor) and (outer.training or not self.eval_logits):
                return self._with_loss(outer, labels, given)
            if not outer.training and getattr(find_decoder(outer).config, ROUTER_LOGITS, False):
                return self._without_router_logits(outer, given)
            return self.inner(outer, **given)

    def _autocasting(self, outer: PreTrainedModel) -> AbstractContextManager[object]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(input_device(outer).type, self.autocast)

    def _with_loss(self, outer: PreTrainedModel, labels: Tensor, given: Keywords) -> ModelOutput:
        options = given | {"logits_to_keep": 1, "return_dict": True}
        del options["labels"]
        with final_states(outer) as states:
            output = self.inner(outer, **options)

        targets = given.get("shift_labels")
        if not isinstance(targets, Tensor):
            targets = pad(labels, (-1, 1), value=IGNORED)
        total, count = _summed_loss(outer, states[0], targets)
        # Under gradient accumulation, `Trainer` counts the targets of all its batches.
        batch_count = given.get("num_items_in_batch")
        divisor = count if batch_count is None else torch.as_tensor(batch_count)
        loss = total / divisor.to(total.device)
        if output.get("aux_loss") is not None:
            router_loss = torch.as_tensor(output["aux_loss"]).to(loss.device)
            loss = loss + outer.router_aux_loss_coef * router_loss

        fields = {name: value for name, value in output.items() if name != "logits"}
        output = type(output)(**fields, loss=loss)
        return output.to_tuple() if given.get("return_dict") is False else output

    def _without_router_logits(self, outer: PreTrainedModel, given: Keywords) -> ModelOutput:
        """For an MoE in eval mode.

        `Trainer` would take router logits for predictions, and a cache breaks their loss.
        """
        has_labels = given.get("labels") is not None
        if has_labels and ROUTER_LOGITS not in given and given.get("return_dict") is not False:
            output = self.inner(outer, **given)  # the loss needs them, and the caller does not
            return type(output)(loss=output.loss, logits=output.logits)
        return self.inner(outer, **{ROUTER_LOGITS: False, **given})


def _summed_loss(outer: PreTrainedModel, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the losses of `targets` [B, T], and how many of them are not ignored."""
    if targets.shape != hidden.shape[:2]:
        raise KitError(
            f"labels are {list(targets.shape)}, but the inputs are {list(hidden.shape[:2])}."
        )
    targets = targets.to(hidden.device)
    counted = targets != IGNORED
    losses = token_losses(logits_head(outer), hidden[counted], targets[counted])
    return losses.sum(), counted.sum()


def chunked_forward(outer: PreTrainedModel) -> ChunkedForward | None:
    """The one that is installed, if any."""
    forward = getattr(outer, forward_slot(outer))
    function = getattr(forward, "function", None)
    return function if isinstance(function, ChunkedForward) else None


def install_chunked_loss(
    outer: PreTrainedModel, autocast: torch.dtype | None, eval_logits: bool
) -> None:
    """It goes around the class's forward, or around one that another library installed."""
    earlier = chunked_forward(outer)
    if earlier is not None:
        inner = earlier.inner
    else:
        forward = getattr(outer, forward_slot(outer))
        inner = getattr(forward, "__func__", type(outer).forward)
    replace_forward(outer, ChunkedForward(inner, autocast, eval_logits))


def check_loss_can_be_chunked(outer: PreTrainedModel) -> None:
    """Refuse a model for which the chunked loss would be wrong."""
    has_head = outer.get_output_embeddings() is not None
    if not has_head or "logits_to_keep" not in inspect.signature(outer.forward).parameters:
        raise KitError(f"{type(outer).__name__} is not a causal language model with a head.")
    if deepspeed.is_deepspeed_zero3_enabled():  # the weights are partitioned, and cannot run yet
        return
    ids = torch.arange(2, device=input_device(outer))[None]
    with unobserved(outer), final_states(outer) as states:
        logits = outer(input_ids=ids, use_cache=False, logits_to_keep=1).logits
        check_plain_head(outer, logits_head(outer), states[0], logits)
