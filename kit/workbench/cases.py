"""The awkward inputs of `check_attention` and `check_rope`, and the ways to make a failing one smaller."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import torch
from torch import Tensor

from kit.devices import Device
from kit.kernels.launch import V_HEAD_SIZE
from kit.kernels.user_functions import accepted, call_foreign, parameters_of


@dataclass(frozen=True)
class Case:
    """One seeded call of attention. Each default is the plainest choice, so what a case sets is what it tests."""

    queries: int = 1
    cached: int = 0  # keys minus queries
    batch: int = 1
    kv_heads: int = 1
    group: int = 1  # query heads to a KV head
    head_dim: int = 16
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    gain: float = 1  # on q and k, for large scores
    causal: bool = True
    window: int | None = None
    prefix: int = 0
    scale: float | None = None
    spans: str | None = None  # "left padding", "static cache" or "scattered"
    rotated: float = 0  # the share of a head that rotates
    pairing: str = "halves"
    tables: str = "shared"  # or "per row", or "strided"
    softcap: float | None = None
    sinks: bool = False
    return_lse: bool = False
    v_dim: int | None = None

    def __str__(self) -> str:
        heads = f"{self.kv_heads * self.group}/{self.kv_heads} heads of {self.head_dim}"
        keys = f", {self.queries + self.cached} keys" if self.cached else ""
        words = [
            f"batch {self.batch}, {heads}, {self.queries} {'token' if self.queries == 1 else 'tokens'}{keys}"
        ]
        words += [
            f"{name} {getattr(self, name)}".replace("torch.", "")
            for name in self.unusual()
            if name not in SIZES
        ]
        return ", ".join(words)

    @property
    def size(self) -> tuple[int, int]:
        return self.batch * self.kv_heads * self.group * self.queries * (
            self.queries + self.cached
        ), self.head_dim

    @property
    def extensions(self) -> list[str]:
        """What this case asks for that many attention functions do not offer."""
        return [name for name in EXTENSIONS if getattr(self, name)] + [V_HEAD_SIZE] * bool(
            self.v_dim
        )

    def inputs(self, device: Device) -> tuple[list[Any], dict[str, Any]]:
        """[q, k, v], and the keywords that differ from the defaults."""
        keys = self.queries + self.cached
        shapes = [
            (self.kv_heads * self.group, self.queries),
            (self.kv_heads, keys),
            (self.kv_heads, keys),
        ]
        tensors = [self._heads(*shape, seed, device) for seed, shape in enumerate(shapes)]
        options = {name: getattr(self, name) for name in self.unusual() if name in KEYWORDS}
        if self.spans is not None:
            options["spans"] = self._spans().to(device, torch.int32)
        if self.sinks:
            options["sinks"] = torch.linspace(1, 3, self.kv_heads * self.group).to(
                device, self.dtype
            )
        if self.rotated:
            options["cos"], options["sin"] = self._tables(device)
        return tensors, options

    def differentiated(self, args: list[Any], options: dict[str, Any]) -> dict[str, Tensor]:
        return dict(zip("qkv", args, strict=True)) | (
            {"the sinks": options["sinks"]} if self.sinks else {}
        )

    def outputs(
        self, function: Callable[..., object], args: list[Any], options: dict[str, Any]
    ) -> dict[str, Tensor]:
        outs = call_foreign(function, args, options)
        return {"output": outs[0], "log-sum-exp": outs[1]} if self.return_lse else {"output": outs}

    def lacking(self, *functions: Callable[..., object]) -> str:
        """The first option of this case that the signature of one of `functions` rules out, or ""."""
        keywords = set(self.inputs("cpu")[1])
        if missing := {
            name for function in functions for name in keywords - accepted(function, keywords)
        }:
            return min(missing)
        # A signature cannot show whether V may have its own head size, so the other extensions stand for it.
        return (
            V_HEAD_SIZE
            if self.v_dim and not all(accepted(function, EXTENSIONS) for function in functions)
            else ""
        )

    def option_refusable_by(self, function: Callable[..., object]) -> str:
        """An extension of this case that `function` takes only through **options, and so has not claimed, or ""."""
        return (
            self.extensions[0]
            if self.extensions and parameters_of(function).keys().isdisjoint(EXTENSIONS)
            else ""
        )

    def simpler(self) -> Iterator["Case"]:
        """Cases one step plainer than this, the boldest steps first."""
        unusual = self.unusual()
        for name in reversed(unusual):
            yield replace(self, **{name: getattr(Case, name)})
        for name in (
            name for name in unusual if name in (*SIZES, "window", "prefix") and name != "head_dim"
        ):
            value = getattr(self, name)
            for less in dict.fromkeys(int(value * share) for share in (1 / 2, 3 / 4, 7 / 8, 0.999)):
                if less > 0 or name == "cached":
                    yield replace(self, **{name: cast(Any, less)})

    def unusual(self) -> list[str]:
        """The fields that differ from their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def _heads(self, heads: int, tokens: int, seed: int, device: Device) -> Tensor:
        size = self.v_dim if seed == 2 and self.v_dim else self.head_dim
        x = torch.randn(
            self.batch, heads, tokens, size, generator=torch.Generator().manual_seed(seed)
        )
        x = (x * (self.gain if seed < 2 else 1)).to(device, self.dtype)
        match self.layout:
            case "token major":  # as transformers' projections give them
                return x.transpose(1, 2).contiguous().transpose(1, 2)
            case "channel major":
                return x.mT.contiguous().mT
            case "sliced":  # from a fused projection, with strides of its own for each tensor
                wider = torch.nn.functional.pad(x, (8, 8 * seed, 0, 1), value=torch.nan)
                return wider[:, :, :-1, 8 : 8 + x.shape[3]]
        return x

    def _tables(self, device: Device) -> list[Tensor]:
        rows, pairs = (
            1 if self.tables == "shared" else self.batch,
            int(self.head_dim * (self.rotated or 1)) // 2,
        )
        angles = 3 * torch.randn(
            rows, self.queries, pairs, generator=torch.Generator().manual_seed(3)
        )
        tables = [table.to(device, self.dtype) for table in (angles.cos(), angles.sin())]
        # transformers' tables hold each angle twice, and the kernels get the first half.
        return (
            [table.repeat(1, 1, 2)[..., :pairs] for table in tables]
            if self.tables == "strided"
            else tables
        )

    def _spans(self) -> Tensor:
        keys, shape = (
            self.queries + self.cached,
            (self.batch, self.kv_heads * self.group, self.queries),
        )
        if self.spans == "scattered":
            return (
                torch.randint(keys + 1, (*shape, 2), generator=torch.Generator().manual_seed(4))
                .sort()
                .values
            )
        marks = torch.arange(1, self.batch + 1)[:, None, None] * keys // (self.batch + 1)
        first, stop = (
            (marks, torch.tensor(keys))
            if self.spans == "left padding"
            else (torch.tensor(0), marks + 1)
        )
        return torch.stack(
            [end.expand(self.batch, 1, self.queries) for end in (first, stop)], dim=-1
        )


class RopeCase(Case):
    def inputs(self, device: Device) -> tuple[list[Any], dict[str, Any]]:
        """[x, cos, sin], and the keywords that differ from the defaults."""
        x = self._heads(self.kv_heads * self.group, self.queries, 0, device)
        return [x, *self._tables(device)], {} if self.pairing == "halves" else {
            "pairing": self.pairing
        }

    def differentiated(self, args: list[Any], options: dict[str, Any]) -> dict[str, Tensor]:
        return {"x": args[0]}


SIZES = ("queries", "cached", "batch", "kv_heads", "group", "head_dim")
KEYWORDS = ("causal", "window", "prefix", "scale", "pairing", "softcap", "return_lse")
EXTENSIONS = ("softcap", "sinks", "return_lse")
LAYOUTS = ("token major", "channel major", "sliced")
HALF_TYPES = (torch.float16, torch.bfloat16)


def representatives(cases: list[Case]) -> list[Case]:
    """The few that are worth compiling: those in bf16, and the prefill and the decode step with the most options."""
    ordered = sorted(cases, key=lambda case: (len(case.extensions), len(case.unusual())))
    richest = {case.queries == 1: case for case in ordered}
    return [*(case for case in cases if case.dtype == torch.bfloat16), *richest.values()]


def _prefill_and_decode(queries: int = 37, **settings: Any) -> list[Case]:
    return [Case(queries, **settings), Case(1, queries + 40, **settings)]


# A function that lacks one keyword loses only that keyword's cases, so most cases set just one.
ATTENTION_CASES = [
    *(Case(queries) for queries in (1, 2, 17, 64, 65, 259)),
    *(Case(queries, cached) for queries, cached in ((1, 520), (3, 9), (16, 70), (20, 47), (35, 200), (21, -9))),
    *_prefill_and_decode(19, batch=2, kv_heads=2, group=3),
    *(case for size in (8, 80, 256) for case in _prefill_and_decode(17, head_dim=size)),
    *(case for dtype in HALF_TYPES for case in _prefill_and_decode(70, head_dim=64, dtype=dtype)),
    *(case for layout in LAYOUTS for case in _prefill_and_decode(19, batch=2, kv_heads=2, layout=layout)),
    # In fp32, rounding a log-sum-exp this large puts any fused backward pass, SDPA's too, over the limit.
    *_prefill_and_decode(70, gain=8, dtype=torch.float16),
    *_prefill_and_decode(scale=0.6),
    *(Case(queries, cached, causal=False) for queries, cached in ((37, 0), (3, 70), (40, -25))),
    *_prefill_and_decode(window=5),
    Case(110, 30, window=75),
    *_prefill_and_decode(100, window=9, prefix=4),
    *_prefill_and_decode(70, batch=2, spans="left padding"),
    Case(1, 140, batch=2, spans="static cache"),
    *_prefill_and_decode(group=2, spans="scattered"),
    *_prefill_and_decode(spans="scattered", prefix=3),
    *_prefill_and_decode(19, rotated=1),
    *_prefill_and_decode(19, batch=2, head_dim=32, rotated=0.25, tables="strided"),
    *_prefill_and_decode(19, batch=2, head_dim=32, rotated=0.5, pairing="adjacent", tables="per row"),
    Case(40, 30, 2, 1, 2, 80, torch.float16, "token major", window=33, prefix=2, spans="left padding", rotated=0.4),
    *_prefill_and_decode(70, softcap=1.5),
    *_prefill_and_decode(softcap=50, gain=8, dtype=torch.float16),
    *_prefill_and_decode(group=2, sinks=True),
    *_prefill_and_decode(batch=2, spans="left padding", return_lse=True),
    *(case for size in (8, 40) for case in _prefill_and_decode(19, head_dim=24, v_dim=size)),
    *_prefill_and_decode(
        group=2, window=33, prefix=2, spans="left padding", rotated=0.5,
        softcap=2.0, sinks=True, return_lse=True, v_dim=24,
    ),
]  # fmt: skip

ROPE_CASES = [
    replace(case, pairing=pairing)
    for pairing in ("halves", "adjacent")
    for case in (
        *(RopeCase(queries, group=2) for queries in (1, 2, 17, 64, 259)),
        *(RopeCase(17, head_dim=size) for size in (8, 80, 256)),
        RopeCase(131, group=3, head_dim=128),
        *(
            RopeCase(19, head_dim=size, rotated=share)
            for size, share in ((64, 0.25), (80, 0.3), (128, 0.5))
        ),
        *(
            RopeCase(19, batch=3, group=2, tables=tables)
            for tables in ("shared", "per row", "strided")
        ),
        *(RopeCase(19, batch=2, group=3, layout=layout) for layout in LAYOUTS),
        *(RopeCase(37, head_dim=64, dtype=dtype) for dtype in HALF_TYPES),
    )
]
