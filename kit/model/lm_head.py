"""The LM head, applied to a few hundred tokens at a time so that no [T, vocabulary] tensor is held."""

from collections.abc import Callable
from functools import partial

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
HALF = (torch.float16, torch.bfloat16)
LOGITS_AT_ONCE = 2**24
Head = Callable[[Tensor], Tensor]


def logits_head(model: nn.Module) -> Head:
    """From final hidden states, [B, T, hidden] or [N, hidden], to the model's own logits, with any scale or cap.

    It runs the model's own `forward`, on a shallow copy whose decoder only hands those states back.
    """
    *wrappers, decoder = decoder_path(model)
    if not wrappers or wrappers[0].get_output_embeddings() is None:
        raise KitError(f"{type((*wrappers, decoder)[0]).__name__} has no language-model head.")
    token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))

    def head(hidden: Tensor) -> Tensor:
        original, stand_in = decoder, bare_copy(decoder)
        stand_in.forward = lambda *_, **__: _DecoderOutput(
            hidden if hidden.ndim == 3 else hidden[None]
        )
        for wrapper in reversed(wrappers):
            twin = bare_copy(wrapper)
            for name in (name for name, child in wrapper.named_children() if child is original):
                twin.register_module(name, stand_in)
            original, stand_in = wrapper, twin
        logits = stand_in(input_ids=token, return_dict=True).logits
        return logits.view(*hidden.shape[:-1], logits.shape[-1]).to(hidden.device)

    return head


class _DecoderOutput(BaseModelOutput):
    """Final hidden states, with None for whatever else a family's wrapper asks its decoder for."""

    def __getattr__(self, name: str) -> None:
        return None


def chunk_half_head(model: PreTrainedModel) -> None:
    """Make a half-precision head on a CPU compute in fp32. Half types are slow there, and round large logits badly."""
    head = model.get_output_embeddings()
    if (
        type(head) is nn.Linear
        and head.weight.is_cpu
        and head.weight.dtype in HALF
        and "forward" not in vars(head)
    ):
        replace_forward(head, _forward_in_fp32)


def _forward_in_fp32(head: nn.Linear, x: Tensor) -> Tensor:
    """Gives fp32 logits, and holds only a few rows of the weight in fp32."""
    weight, bias = head.weight, head.bias
    if not weight.is_cpu or weight.dtype not in HALF:  # it has been moved or cast since
        return linear(x, weight, bias)
    x, rows = x.float(), max(1, WEIGHTS_AT_ONCE // weight.shape[1])
    logits = torch.cat([linear(x, chunk.float()) for chunk in weight.split(rows)], dim=-1)
    return logits if bias is None else logits + bias


def token_losses(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """The fp32 loss of each of `targets` [...] from the hidden state [..., hidden] before it."""

    def of_chunk(rows: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(head(rows).float(), wanted, reduction="none")

    # Saved for the backward pass, the chunks' logits would add up to [T, vocabulary].
    run = (
        partial(checkpoint, of_chunk, use_reentrant=False) if torch.is_grad_enabled() else of_chunk
    )
    rows, wanted = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
    return torch.cat([run(rows[chunk], wanted[chunk]) for chunk in chunks_of(rows, head)]).view_as(
        targets
    )


def check_plain_head(
    outer: PreTrainedModel, head: Head, hidden: Tensor, logits: Tensor | None
) -> None:
    """Refuse a model whose own `logits` for the last token are not the head's."""
    message = (
        f"{type(outer).__name__} does not compute its logits from its final hidden states alone."
    )
    try:
        expected = head(hidden[:, -1:]).float().cpu()
    except (
        IndexError,
        TypeError,
        AttributeError,
    ) as error:  # it asked its decoder for something else
        raise KitError(message) from error
    if logits is None or not torch.allclose(
        expected, logits[:, -1:].float().cpu(), 1e-2, 1e-4, equal_nan=True
    ):
        raise KitError(message)


def chunks_of(hidden: Tensor, head: Callable[[Tensor], Tensor]) -> list[slice]:
    """Slices of the rows of `hidden` [N, hidden] whose logits are small enough to hold."""
    step = max(1, LOGITS_AT_ONCE // head(hidden[:1]).shape[-1])
    return [slice(start, start + step) for start in range(0, max(len(hidden), 1), step)]


def divergence(logits: Tensor, exact: Tensor) -> Tensor:
    """KL(exact || logits) in nats, for each row of [N, vocabulary]."""
    return kl_div(
        logits.log_softmax(dim=-1), exact.log_softmax(dim=-1), reduction="none", log_target=True
    ).sum(dim=-1)
