"""Whether a model's numbers fit the half type that it was loaded in. Only a forward pass tells."""

from contextlib import nullcontext

import torch
from torch import nn

from kit.model.changes import all_or_nothing, unobserved
from kit.model.layers import inspect_attention
from kit.model.parts import find_decoder, input_device
from kit.model.precision import coarse_layers, recording_rounding
from kit.model.run_once import on_kit_attention
from kit.model.tokens import position_limit

TOKENS = 64


@all_or_nothing
def overflows(model: nn.Module) -> bool:
    """Whether random tokens give states that are not finite, or scores too large for the dtype."""
    length = min(TOKENS, position_limit(model) or TOKENS)
    generator = torch.Generator().manual_seed(0)
    decoder = find_decoder(model)
    ids = torch.randint(decoder.config.vocab_size, (1, length), generator=generator, device="cpu")
    has_own_attention = inspect_attention(model).refusal is not None
    attention = nullcontext() if has_own_attention else on_kit_attention(model)
    with attention, unobserved(model), recording_rounding(model) as rounding:
        hidden = decoder(input_ids=ids.to(input_device(model)), use_cache=False)[0]
    return bool(coarse_layers(rounding)) or not hidden.isfinite().all()
