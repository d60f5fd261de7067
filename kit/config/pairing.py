"""Which channels of a head rotate together. No config says, so this asks the family's own function."""

import inspect

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kit.errors import KitError


def probe_pairing(attention: nn.Module, rotary: nn.Module, layer_type: str | None, width: int) -> str:
    """`rotary` must hold real frequencies. `attention` may be on the meta device, as only its code is used."""
    forward = inspect.unwrap(type(attention).forward)
    names = [name for name in forward.__code__.co_names if "rot" in name and callable(forward.__globals__.get(name))]
    # DeepSeek-V3 and its kin call one of two functions, as their config says.
    interleaved = getattr(getattr(attention, "config", None), "rope_interleave", False)
    names.sort(key=lambda name: ("interleave" in name) != interleaved)

    def rotated(channel: int, position: int) -> Tensor:
        probe = torch.eye(width)[channel].view(1, 1, 1, width)
        tables = tree_leaves(rotary(probe, torch.tensor([[position]]), *filter(None, [layer_type])))
        rotate = forward.__globals__[names[0]]
        try:
            return rotate(probe, probe, *tables)[0].flatten()
        except (TypeError, RuntimeError):  # some families rotate the queries and the keys in separate calls
            return rotate(probe, *tables).flatten()

    try:
        # Two channels score against each other only if they are a pair, however the function orders its output.
        return "adjacent" if width > 2 and abs(rotated(0, 1) @ rotated(1, 0)) > 1e-6 else "halves"
    except Exception as error:  # the family's own code may raise anything
        raise KitError(f"{type(attention).__name__} rotates in a way that the kit cannot probe.") from error
