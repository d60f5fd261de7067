"""Which functions a layer rotates and attends with: the kit's kernels, or a user's own."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit import kernels
from kit.attention.call import AttentionCall, Part
from kit.attention.kernel_parts import KernelPart, kernel_parts
from kit.attention.texts import text_starts
from kit.errors import KitError
from kit.kernels.arguments import Attended, Keywords
from kit.kernels.launch import tally
from kit.kernels.user_functions import accepted, call_foreign, name_of, parameters_of

NO_HOLES = "Pad on the left to generate, and on the right to train behind a tuned prompt"
WAYS_OUT = {
    "attention dropout": "Switch dropout off",
    "edit_attention": "Undo one of the two patches",
    "edit_attention with a row_mod": "Write it as a score_mod or a mask_mod",
}
# A function that lacks one of these gives a wrong result when the call has it.
ESSENTIAL = frozenset({"spans", "window", "prefix", "softcap", "sinks"})
KEYWORDS = ESSENTIAL | {"causal", "scale", "cos", "sin", "pairing", "backend"}


@dataclass(frozen=True)
class PendingQuery:
    """Queries whose rotation is deferred to the attention kernel.

    It is no tensor on purpose: a model that touches Q after RoPE fails, and cannot compute on
    unrotated Q.
    """

    unrotated: Tensor
    cos: Tensor
    sin: Tensor


@dataclass
class KernelChoice:
    backend: str = "torch"
    pairing: str = "halves"
    own_attention: Callable[..., Tensor] | None = None
    own_rope: Callable[..., Tensor] | None = None
    launches: Counter[str] = field(default_factory=Counter)
    layer: int = 0

    def __post_init__(self) -> None:
        attention = self.own_attention or kernels.attention
        self._attention_takes = accepted(attention, KEYWORDS)
        self._attention_takes |= {"layer"} & parameters_of(attention).keys()  # only by name
        self._rope_takes = accepted(self.own_rope or kernels.rope, KEYWORDS)
        self._rope_needs = set() if self.pairing == "halves" else {"pairing"}

        takes_tables = {"cos", "sin"} | self._rope_needs <= self._attention_takes
        names_cos = "cos" in parameters_of(attention)  # **kwargs may go unread
        # A user's rotation must reach Q as well as K, so it is never fused away.
        self.fuses = self.own_rope is None and takes_tables and names_cos

    @property
    def translates(self) -> bool:
        """Whether edits run inside the kernels. "auto" waits until that has passed on a GPU."""
        return self.backend == "triton" and self.own_attention is None

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.own_rope is None:
            return kernels.rope(x, cos, sin, pairing=self.pairing, backend=self.backend)
        _check_takes(self.own_rope, self._rope_takes, self._rope_needs)
        return self._call(self.own_rope, self._rope_takes, (x, cos, sin), {"pairing": self.pairing})

    def attention(self, call: AttentionCall, pending: PendingQuery | None) -> Tensor:
        """The output of a call that has one part."""
        if call.has_edited_weights:
            (part,) = kernel_parts(call)
            options = part.options._replace(sinks=call.sinks, return_lse=True)._asdict()
            return kernels.attention(part.q, part.k, call.v, backend="triton", **options)[0]
        keywords = _keywords(call, call.parts[0])
        keywords["sinks"] = call.sinks
        if pending is not None:
            keywords["cos"] = pending.cos
            keywords["sin"] = pending.sin
            keywords["pairing"] = self.pairing
        if self.own_attention is None:
            return kernels.attention(call.q, call.k, call.v, backend=self.backend, **keywords)
        return self._own_attention(self.own_attention, call, keywords)

    def attention_with_lse(self, part: KernelPart, v: Tensor) -> Attended:
        """The result for one of several parts, without the call's learned sinks."""
        if self.own_attention is not None:
            raise KitError(
                f"remap_positions cannot run on {name_of(self.own_attention)}. "
                "Undo one of the two patches."
            )
        options = part.options._replace(return_lse=True)
        return kernels.attention(part.q, part.k, v, backend=self.backend, **options._asdict())

    def fall_back(self, reason: str) -> None:
        """Note that plain PyTorch takes a call, or refuse if a kernel was asked for by name."""
        if self.backend == "triton" or self.own_attention is not None:
            way_out = WAYS_OUT.get(reason, NO_HOLES)
            raise KitError(
                f"These kernels do not support {reason}. {way_out}, or use the kit's own kernels "
                'with backend="auto", which fall back to PyTorch.'
            )
        tally(f"torch fallback for {reason}")

    def counting(self) -> AbstractContextManager[Counter[str] | None]:
        if torch.compiler.is_compiling():
            return nullcontext()
        return kernels.count_launches(self.launches)

    def _own_attention(
        self, function: Callable[..., Tensor], call: AttentionCall, keywords: Keywords
    ) -> Tensor:
        q, k, v = call.q, call.k, call.v
        bound = getattr(function, "keywords", {})  # those of a partial
        counts_from_text_start = any(map(bound.get, ("score_mod", "mask_mod", "prefix")))
        may_count_keys = counts_from_text_start or "spans" in self._attention_takes
        if isinstance(call.q_start, Tensor) and may_count_keys:
            if torch.compiler.is_compiling():
                _refuse_indexed_options(bound.keys())
            else:
                k, v, keywords["spans"] = _as_whole_sequence(call)

        origins = _text_origins(call) if counts_from_text_start else None
        has_usual_scale = abs(call.scale * q.shape[-1] ** 0.5 - 1) < 1e-9
        essential = ESSENTIAL if has_usual_scale else ESSENTIAL | {"scale"}
        needed = {name for name in essential if keywords.get(name) is not None}
        if origins is not None:
            needed.add("spans")
        _check_takes(function, self._attention_takes, needed)

        attend = partial(self._call, function, self._attention_takes)
        if origins is not None:
            return _text_by_text(attend, q, k, v, origins, keywords)
        return attend((q, k, v), keywords)

    def _call(
        self,
        function: Callable[..., Tensor],
        takes: Set[str],
        tensors: tuple[Tensor, ...],
        keywords: Mapping[str, object],
    ) -> Tensor:
        """Call a user's function with those of `keywords` that it takes, and that are set."""
        keywords = {**keywords, "layer": self.layer}
        if self.backend != "auto":
            keywords["backend"] = self.backend
        given = {name: value for name, value in keywords.items() if value is not None}
        taken = {name: value for name, value in given.items() if name in takes}
        tally(f"own {name_of(function)}")
        out = call_foreign(function, tensors, taken)
        assert isinstance(out, Tensor)
        return out


def _keywords(call: AttentionCall, part: Part) -> Keywords:
    keywords: Keywords = {
        "scale": call.scale,
        "softcap": call.softcap,
        "causal": call.causal,
        "spans": part.spans,
        "window": part.window,
    }
    if part.prefix:
        keywords["prefix"] = part.prefix
    return keywords


def _check_takes(function: Callable[..., Tensor], takes: Set[str], needed: Set[str]) -> None:
    missing = sorted(needed - takes)
    if missing:
        raise KitError(
            f"{name_of(function)} needs a {missing[0]}= parameter for this call. Padding, sliding "
            "windows and static caches arrive as spans, and some families need scale, softcap, "
            "sinks or pairing."
        )


def _refuse_indexed_options(bound: Set[str]) -> None:
    for name in ("score_mod", "mask_mod", "window", "prefix"):
        if name in bound:
            raise KitError(
                f"{name}= would get wrong indices from a compiled step. Leave compile off."
            )


def _as_whole_sequence(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor | None]:
    """K, V and the spans, laid out as the whole sequence, since a user's function may count keys.

    Keys that a sliding cache has dropped come back as hidden zeros, and a static cache's empty
    slots are cut off.
    """
    k, v = call.k, call.v
    spans = call.parts[0].spans
    q_len = call.q.shape[2]
    stop = int(call.q_start) + call.prefix + q_len
    dropped = int(call.k_start)
    if not dropped and stop >= k.shape[2]:
        return k, v, spans

    kept = stop - dropped
    k, v = (pad(x[:, :, :kept], (0, 0, dropped, 0)) for x in (k, v))
    if spans is None:
        every_key = torch.tensor([0, kept], dtype=torch.int32, device=k.device)
        spans = every_key.expand(1, 1, q_len, 2)
    return k, v, spans + dropped


def _text_origins(call: AttentionCall) -> Tensor | None:
    """[B or 1, Tq]: where each query's text starts in the whole sequence, unless all are 0."""
    has_mask = isinstance(call.origins, Tensor)
    if not has_mask or call.prefix or torch.compiler.is_compiling():
        return None
    origins = text_starts(call) + call.k_start
    return origins if origins.any() else None


def _text_by_text(
    attend: Callable[[tuple[Tensor, ...], Keywords], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    origins: Tensor,
    keywords: Keywords,
) -> Tensor:
    """One call for each place at which a text starts, with that place as key 0.

    Every call has all rows, so that `batch` keeps its meaning. The other texts get empty spans.
    """
    spans = keywords["spans"]
    assert spans is not None  # nothing else can move a text's start
    cos, sin = keywords.get("cos"), keywords.get("sin")
    out = v.new_zeros(*q.shape[:3], v.shape[3])
    cached = k.shape[2] - q.shape[2]
    for origin in origins.unique().tolist():
        is_here = (origins == origin)[:, None, :, None]
        columns = is_here.any(dim=0).flatten().nonzero()
        queries = slice(max(int(columns[0]), origin - cached), int(columns[-1]) + 1)
        if queries.start >= queries.stop:  # these are all padding
            continue
        keys = slice(origin, queries.stop + cached)

        own = keywords.copy()
        own_spans = (spans - origin).clamp(min=0) * is_here
        own["spans"] = own_spans[:, :, queries].contiguous()
        if cos is not None and sin is not None:
            own["cos"], own["sin"] = cos[..., queries, :], sin[..., queries, :]
        attended = attend((q[:, :, queries], k[:, :, keys], v[:, :, keys]), own)
        out[:, :, queries] += attended.where(is_here[:, :, queries], 0)
    return out
