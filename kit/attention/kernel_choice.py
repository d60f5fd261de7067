"""Which functions a layer rotates and attends with: the kit's kernels on some backend, or a user's own."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit import kernels
from kit.errors import KitError
from kit.kernels.launch import tally
from kit.kernels.user_functions import accepted, call_foreign, name_of, parameters_of

NO_HOLES = "Pad on the left to generate, and on the right to train behind a tuned prompt"
WAYS_OUT = {
    "attention dropout": "Switch dropout off",
    "edit_attention": "Undo one of the two patches",
}
# A function that lacks one of these gives a wrong result when the call has it.
ESSENTIAL = frozenset({"spans", "window", "prefix", "softcap", "sinks"})
KEYWORDS = ESSENTIAL | {"causal", "scale", "cos", "sin", "pairing", "backend"}


@dataclass
class KernelChoice:
    backend: str = "torch"
    pairing: str = "halves"
    own_attention: Callable[..., Tensor] | None = None
    own_rope: Callable[..., Tensor] | None = None
    launches: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._attention_takes = accepted(self.own_attention or kernels.attention, KEYWORDS)
        self._rope_takes = accepted(self.own_rope or kernels.rope, KEYWORDS)
        needed = {"cos", "sin"} if self.pairing == "halves" else {"cos", "sin", "pairing"}
        names_cos = "cos" in parameters_of(
            self.own_attention or kernels.attention
        )  # **kwargs may go unread
        # A user's rotation must reach Q as well as K, so it is never fused away.
        self.fuses = self.own_rope is None and needed <= self._attention_takes and names_cos

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.own_rope is None:
            return kernels.rope(x, cos, sin, pairing=self.pairing, backend=self.backend)
        needed = {"pairing"} if self.pairing != "halves" else set()
        return self._call(
            self.own_rope, self._rope_takes, needed, (x, cos, sin), {"pairing": self.pairing}
        )

    @property
    def goes_by_indices(self) -> bool:
        """Whether the user's function has an option bound that counts from the start of a text."""
        bound = getattr(self.own_attention, "keywords", {})
        return any(bound.get(name) for name in ("score_mod", "prefix"))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        starts: tuple[object, object],
        origins: Tensor | None,
        **options: Any,
    ) -> Any:
        """`starts` has the indices of the first query and the first key in the whole sequence.

        `origins` [B or 1, Tq] has that of the first token of each query's text, where that matters.
        """
        options = {name: value for name, value in options.items() if value is not None}
        if self.own_attention is None:
            return kernels.attention(q, k, v, backend=self.backend, **options)
        if "return_lse" in options:
            raise KitError(
                f"remap_positions cannot run on {name_of(self.own_attention)}. Undo one of the two patches."
            )
        if isinstance(starts[0], Tensor) and "spans" in self._attention_takes:
            k, v, options = self._as_whole_sequence(q, k, v, starts, options)
        usual_scale = abs(options["scale"] * q.shape[-1] ** 0.5 - 1) < 1e-9
        needed = options.keys() & (ESSENTIAL if usual_scale else ESSENTIAL | {"scale"})
        call = partial(self._call, self.own_attention, self._attention_takes, needed)
        if origins is not None and origins.any():
            return _text_by_text(call, q, k, v, origins, options)
        return call((q, k, v), options)

    def fall_back(self, reason: str) -> None:
        """Note that plain PyTorch takes a call that no kernel can, or refuse if a kernel was asked for by name."""
        if self.backend == "triton" or self.own_attention is not None:
            way_out = WAYS_OUT.get(reason, NO_HOLES)
            raise KitError(
                f"These kernels do not support {reason}. {way_out}, or use the kit's own kernels with "
                'backend="auto", which fall back to PyTorch.'
            )
        tally(f"torch fallback for {reason}")

    def counting(self) -> AbstractContextManager[object]:
        return (
            nullcontext()
            if torch.compiler.is_compiling()
            else kernels.count_launches(self.launches)
        )

    def _as_whole_sequence(
        self, q: Tensor, k: Tensor, v: Tensor, starts: tuple[Any, Any], options: dict[str, Any]
    ) -> tuple[Tensor, Tensor, dict[str, object]]:
        """Lay a sliding or static cache out as the whole sequence, since a user's function may go by the indices.

        Keys that a sliding cache has dropped come back as hidden zeros, and a static cache's empty slots are cut off.
        """
        if torch.compiler.is_compiling():
            if indexed := getattr(self.own_attention, "keywords", {}).keys() & {
                "score_mod",
                "window",
                "prefix",
            }:
                raise KitError(
                    f"{indexed.pop()}= would get wrong indices from a compiled step. Leave compile off."
                )
            return k, v, options
        stop, dropped = int(starts[0]) + q.shape[2], int(starts[1])
        if dropped or stop < k.shape[2]:
            k, v = (pad(x[:, :, : stop - dropped], (0, 0, dropped, 0)) for x in (k, v))
            every_key = torch.tensor([0, stop - dropped], dtype=torch.int32, device=q.device)
            options = options | {
                "spans": options.get("spans", every_key.expand(1, 1, q.shape[2], 2)) + dropped
            }
        return k, v, options

    def _call(
        self,
        function: Callable[..., object],
        takes: frozenset[str],
        needed: set[str],
        tensors: tuple[Tensor, ...],
        options: dict[str, object],
    ) -> Tensor:
        if missing := sorted(needed - takes):
            raise KitError(
                f"{name_of(function)} needs a {missing[0]}= parameter for this call. Padding, sliding windows and "
                "static caches arrive as spans, and some families need scale, softcap, sinks or pairing."
            )
        if self.backend != "auto":
            options = options | {"backend": self.backend}
        tally(f"own {name_of(function)}")
        return call_foreign(
            function, tensors, {name: value for name, value in options.items() if name in takes}
        )


def _text_by_text(
    call: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    origins: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """One call for each place at which a text starts, with that place as key 0.

    Every call has all rows, so that `batch` keeps its meaning. The other texts get empty spans.
    """
    out = v.new_zeros(*q.shape[:3], v.shape[3])
    cached = k.shape[2] - q.shape[2]
    for origin in origins.unique().tolist():
        is_here = (origins == origin)[:, None, :, None]
        columns = is_here.any(dim=0).flatten().nonzero()
        queries = slice(max(int(columns[0]), origin - cached), int(columns[-1]) + 1)
        keys = slice(origin, queries.stop + cached)
        if queries.start >= queries.stop:  # these are all padding
            continue
        spans = (options["spans"] - origin).clamp(min=0) * is_here
        tables = {
            name: options[name][..., queries, :] for name in ("cos", "sin") if name in options
        }
        own = options | tables | {"spans": spans[:, :, queries].contiguous()}
        attended = call((q[:, :, queries], k[:, :, keys], v[:, :, keys]), own)
        out[:, :, queries] += attended.where(is_here[:, :, queries], 0)
    return out
