"""The LM head, applied to a few hundred tokens at a time, so as to hold no [T, vocabulary]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from kit.errors import KitError
from kit.internals import bare_copy
from kit.model.changes import replace_forward
from kit.model.parts import decoder_path, input_device

WEIGHTS_AT_ONCE = 2**22
LOGITS_AT_ONCE = 2**24
HALF = (torch.float16, torch.bfloat16)
Head = Callable[[Tensor], Tensor]


def logits_head(model: nn.Module) -> Head:
    """From final hidden states, [B, T, hidden] or [N, hidden], to the model's own logits.

    They have any scale or cap, since the head runs the model's own `forward`.
    """
    path = decoder_path(model)
    outer = path[0]
    if len(path) == 1 or outer.get_output_embeddings() is None:
        raise KitError(f"{type(outer).__name__} has no language-model head.")
    token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))

    def head(hidden: Tensor) -> Tensor:
        stand_in = _without_layers(path, hidden if hidden.ndim == 3 else hidden[None])
        logits = stand_in(input_ids=token, return_dict=True).logits
        return logits.view(*hidden.shape[:-1], logits.shape[-1]).to(hidden.device)

    return head


def _without_layers(path: list[PreTrainedModel], hidden: Tensor) -> PreTrainedModel:
    """A shallow copy of `path[0]`, whose decoder only hands `hidden` back."""
    twin: PreTrainedModel = bare_copy(path[0])
    if len(path) == 1:
        twin.forward = lambda *_, **__: _DecoderOutput(hidden)
        return twin
    inner = _without_layers(path[1:], hidden)
    for name, child in path[0].named_children():
        if child is path[1]:
            twin.register_module(name, inner)
    return twin


class _DecoderOutput(BaseModelOutput):
    """Final hidden states, with None for whatever else a family's wrapper asks its decoder for."""

    def __getattr__(self, name: str) -> None:
        return None


def chunk_half_head(model: PreTrainedModel) -> None:
    """Make a half-precision head on a CPU compute in fp32.

    Half types are slow there, and round large logits badly.
    """
    head = model.get_output_embeddings()
    is_plain = type(head) is nn.Linear and "forward" not in vars(head)
    if is_plain and _is_half_on_cpu(head.weight):
        replace_forward(head, _forward_in_fp32)


def _is_half_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in HALF


def _forward_in_fp32(head: nn.Linear, x: Tensor) -> Tensor:
    """Gives fp32 logits, and holds only a few rows of the weight in fp32."""
    weight, bias = head.weight, head.bias
    if not _is_half_on_cpu(weight):  # it has been moved or cast since
        return linear(x, weight, bias)
    x = x.float()
    rows = max(1, WEIGHTS_AT_ONCE // weight.shape[1])
    logits = torch.cat([linear(x, chunk.float()) for chunk in weight.split(rows)], dim=-1)
    return logits if bias is None else logits + bias


def token_losses(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """The fp32 loss of each of `targets` [...] from the hidden state [..., hidden] before it."""
    rows = hidden.flatten(0, -2)
    wanted = targets.flatten().to(hidden.device)

    def losses(states: Tensor, tokens: Tensor) -> Tensor:
        return cross_entropy(head(states).float(), tokens, reduction="none")

    def of_chunk(chunk: slice) -> Tensor:
        if not torch.is_grad_enabled():
            return losses(rows[chunk], wanted[chunk])
        # Saved for the backward pass, the chunks' logits would add up to [T, vocabulary].
        return checkpoint(losses, rows[chunk], wanted[chunk], use_reentrant=False)

    return torch.cat([of_chunk(chunk) for chunk in chunks_of(rows, head)]).view_as(targets)


def check_plain_head(
    outer: PreTrainedModel, head: Head, hidden: Tensor, logits: Tensor | None
) -> None:
    """Refuse a model whose own `logits` for the last token are not the head's."""
    name = type(outer).__name__
    message = f"{name} does not compute its logits from its final hidden states alone."
    if logits is None:
        raise KitError(message)
    try:
        expected = head(hidden[:, -1:]).float().cpu()
    except (IndexError, TypeError, AttributeError) as error:  # it asked its decoder for more
        raise KitError(message) from error
    own = logits[:, -1:].float().cpu()
    if not torch.allclose(expected, own, rtol=1e-2, atol=1e-4, equal_nan=True):
        raise KitError(message)


def chunks_of(hidden: Tensor, head: Head) -> list[slice]:
    """Slices of the rows of `hidden` [N, hidden] whose logits are small enough to hold."""
    vocabulary = head(hidden[:1]).shape[-1]
    step = max(1, LOGITS_AT_ONCE // vocabulary)
    return [slice(start, start + step) for start in range(0, max(len(hidden), 1), step)]


def divergence(logits: Tensor, exact: Tensor) -> Tensor:
    """KL(exact || logits) in nats, for each row of [N, vocabulary]."""
    log_probs = logits.log_softmax(dim=-1)
    exact_log_probs = exact.log_softmax(dim=-1)
    return kl_div(log_probs, exact_log_probs, reduction="none", log_target=True).sum(dim=-1)
