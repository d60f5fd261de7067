"""The attention function that patched models call, registered with transformers under the name "kit".

Registering changes no model. What the function does for one layer hangs on that layer's module, where
patches put it: `_kit_kernels`, `_kit_ablated` and `_kit_group_ratio`. With none, it is SDPA in memory linear in
length. A module may also have a tuned prefix, as the parameters `prefix_keys` and `prefix_values` [Hkv, P, D].
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kit import kernels
from kit.attention.masks import shifted_spans, span_mask
from kit.errors import KitError
from kit.kernels.launch import tally
from kit.kernels.user_functions import accepted, call_foreign, name_of

IMPLEMENTATION = "kit"
NO_HOLES = "Pad on the left to generate, and on the right to train behind a tuned prompt"
UNSUPPORTED = {"softcap": "soft-capped scores", "s_aux": "learned attention sinks", "position_bias": "a position bias"}


@dataclass(frozen=True)
class PendingQuery:
    """Queries whose rotation is left to the attention kernel.

    It is no tensor on purpose: a model that touches Q after RoPE fails, and cannot compute on unrotated Q.
    """

    unrotated: Tensor
    cos: Tensor
    sin: Tensor


@dataclass
class Kernels:
    """The functions that a layer rotates and attends with: ours on `backend`, unless a user gave their own."""

    backend: str = "torch"
    pairing: str = "halves"
    own_attention: Callable[..., Tensor] | None = None
    own_rope: Callable[..., Tensor] | None = None
    launches: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        keywords = ("causal", "scale", "spans", "prefix", "cos", "sin", "pairing", "backend")
        self._attention_takes = accepted(self.own_attention or kernels.attention, keywords)
        self._rope_takes = accepted(self.own_rope or kernels.rope, keywords)
        needed = {"cos", "sin"} if self.pairing == "halves" else {"cos", "sin", "pairing"}
        # A user's rotation must reach Q as well as K, so it is never fused away.
        self.fuses = self.own_rope is None and needed <= self._attention_takes

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.own_rope is None:
            return kernels.rope(x, cos, sin, pairing=self.pairing, backend=self.backend)
        needed = {"pairing"} if self.pairing != "halves" else set()
        return self._call(self.own_rope, self._rope_takes, needed, (x, cos, sin), {"pairing": self.pairing})

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        options = {name: value for name, value in options.items() if value is not None}
        if self.own_attention is None:
            return kernels.attention(q, k, v, backend=self.backend, **options)
        usual_scale = abs(options["scale"] * q.shape[-1] ** 0.5 - 1) < 1e-9
        needed = options.keys() & {"spans", "prefix", *["scale"] * (not usual_scale)}
        return self._call(self.own_attention, self._attention_takes, needed, (q, k, v), options)

    def counting(self) -> AbstractContextManager[Any]:
        return nullcontext() if torch.compiler.is_compiling() else kernels.count_launches(self.launches)

    def _call(
        self,
        function: Any,
        takes: frozenset[str],
        needed: set[str],
        tensors: tuple[Tensor, ...],
        options: dict[str, Any],
    ) -> Tensor:
        if missing := sorted(needed - takes):
            raise KitError(
                f"{name_of(function)} must take {missing[0]}= to be right here. Padding, sliding windows and static "
                "caches arrive as spans; some families need scale or pairing."
            )
        if self.backend != "auto":
            options = options | {"backend": self.backend}
        tally(f"own {name_of(function)}")
        return call_foreign(function, tensors, {name: value for name, value in options.items() if name in takes})


PLAIN = Kernels()


def attend(
    module: Any,
    query: Tensor | PendingQuery,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    kit_observer: Callable[..., None] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: returns ([B, Tq, H, D], None).

    `kit_observer`, a keyword of the model's call, is shown (layer, rotated q, k, mask, scale). The
    keys include any tuned prefix, and the mask does not.
    """
    for option, meaning in UNSUPPORTED.items():
        if options.get(option) is not None:
            raise KitError(f"{type(module).__name__} uses {meaning}, which the kit's attention does not support.")
    if options.get("output_attentions"):
        raise KitError("A patched model does not build attention weights. Use kit.trace, or undo the patch.")
    chosen: Kernels = getattr(module, "_kit_kernels", PLAIN)
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    dense = attention_mask is not None and attention_mask.dtype != torch.int32
    obstacle = "a mask with holes or a custom 4-D mask" if dense else "attention dropout" if dropout else None

    with chosen.counting():
        rotation: dict[str, Any] = {}
        if not isinstance(query, PendingQuery):
            q = query
        elif chosen.fuses and obstacle is None and kit_observer is None:
            q, rotation = query.unrotated, {"cos": query.cos, "sin": query.sin, "pairing": chosen.pairing}
        else:
            q = chosen.rope(query.unrotated, query.cos, query.sin)
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, a norm or a rotation may leave these in fp32
        scale = q.shape[-1] ** -0.5 if scaling is None else scaling
        if module.training and (ratio := getattr(module, "_kit_group_ratio", None)):
            if dense:
                raise KitError(f"shift_attention takes no mask with holes. {NO_HOLES}.")
            if not causal or q.shape[2] != k.shape[2]:
                raise KitError("shift_attention takes no cache. To generate, call model.eval().")
            attention_mask = shifted_spans(attention_mask, torch.arange(q.shape[2], device=q.device), q.shape[1], ratio)
        prefix = module.prefix_keys.shape[1] if hasattr(module, "prefix_keys") else 0
        if prefix:
            k, v = _prefixed(module.prefix_keys, k), _prefixed(module.prefix_values, v)
        if kit_observer is not None:
            kit_observer(module.layer_idx, q, k, attention_mask, scale)

        if obstacle is None:
            masks: dict[str, Any] = {"causal": causal, "spans": attention_mask}
            if prefix and attention_mask is not None:
                masks |= {"spans": attention_mask + prefix, "prefix": prefix}
            out = chosen.attention(q, k, v, scale=scale, **masks, **rotation).transpose(1, 2)
        elif chosen.backend == "triton" or chosen.own_attention is not None:
            way_out = NO_HOLES if dense else "Switch it off"
            raise KitError(f'These kernels cannot take {obstacle}. {way_out}, or use backend="auto" to fall back.')
        else:
            tally(f"torch fallback for {obstacle}")
            mask: Any = attention_mask if dense else _as_dense(attention_mask, q, k[:, :, prefix:], causal)
            mask = pad(mask, (prefix, 0), value=mask.dtype == torch.bool)  # True, or 0 to add: both let a key through
            out, _ = sdpa_attention_forward(module, q, k, v, mask, dropout=dropout, scaling=scale)

    if ablated := getattr(module, "_kit_ablated", None):
        out = out.index_fill(2, torch.tensor(ablated, device=out.device), 0)
    return out.contiguous(), None


def _prefixed(prefix: Tensor, x: Tensor) -> Tensor:
    return torch.cat([prefix.to(x.dtype).expand(len(x), -1, -1, -1), x], dim=2)


def _as_dense(spans: Tensor | None, q: Tensor, k: Tensor, causal: bool) -> Tensor:
    positions, keys = (torch.arange(start, k.shape[2], device=q.device) for start in (k.shape[2] - q.shape[2], 0))
    return kernels.reference.visible(positions, keys, causal=causal, spans=spans)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
