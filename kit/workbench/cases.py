"""One awkward input for `check_attention` or `check_rope`, and the ways to make it simpler."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kit.devices import Device
from kit.kernels.user_functions import accepted, call_foreign, parameters_of

Function = Callable[..., object]  # a user's, whose results are checked after each call
Option = Tensor | float | str | None

SIZES = ("queries", "cached", "batch", "kv_heads", "group", "head_dim")
SHRINKABLE = ("queries", "cached", "batch", "kv_heads", "group", "window", "prefix")
SHRINK_TO = (1 / 2, 3 / 4, 7 / 8, 0.999)  # the last share takes one away
KEYWORDS = ("causal", "window", "prefix", "scale", "pairing", "softcap", "return_lse")
EXTENSIONS = ("softcap", "sinks", "return_lse")  # which many attention functions do not offer
V_HEAD_SIZE = "a V head size of its own"
Q_SEED, K_SEED, V_SEED, TABLE_SEED, SPAN_SEED = range(5)


class Inputs(NamedTuple):
    """The arguments and the keywords of one call."""

    args: Sequence[object]
    options: dict[str, Option]


def floats_in(values: object) -> list[Tensor]:
    """The float tensors in `values`, however deeply they are nested."""
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


@dataclass(frozen=True)
class Case:
    """One seeded call of attention.

    Each default is the plainest choice, so what a case sets is what it tests.
    """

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
    sinks: bool = False  # a learned term in each head's softmax
    return_lse: bool = False
    v_dim: int | None = None

    def __str__(self) -> str:
        words = [
            f"batch {self.batch}",
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}",
            "1 token" if self.queries == 1 else f"{self.queries} tokens",
        ]
        if self.cached:
            words.append(f"{self.keys} keys")
        words += [f"{name} {getattr(self, name)}" for name in self.unusual() if name not in SIZES]
        return ", ".join(words).replace("torch.", "")

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def keys(self) -> int:
        return self.queries + self.cached

    @property
    def size(self) -> tuple[int, int]:
        """For sorting: the number of scores, and then the head size."""
        return self.batch * self.heads * self.queries * self.keys, self.head_dim

    @property
    def extensions(self) -> list[str]:
        """What this case asks for that many attention functions do not offer."""
        asked = [name for name in EXTENSIONS if getattr(self, name)]
        return [*asked, V_HEAD_SIZE] if self.v_dim else asked

    def unusual(self) -> list[str]:
        """The fields that differ from their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def inputs(self, device: Device) -> Inputs:
        """q, k and v, and the keywords that differ from the defaults."""
        v_dim = self.head_dim if self.v_dim is None else self.v_dim
        q = self._random((self.heads, self.queries, self.head_dim), Q_SEED, device, self.gain)
        k = self._random((self.kv_heads, self.keys, self.head_dim), K_SEED, device, self.gain)
        v = self._random((self.kv_heads, self.keys, v_dim), V_SEED, device)

        options = self._keywords()
        if self.spans is not None:
            options["spans"] = self._spans().to(device, torch.int32)
        if self.sinks:
            options["sinks"] = torch.linspace(1, 3, self.heads).to(device, self.dtype)
        if self.rotated:
            options["cos"], options["sin"] = self._tables(device)
        return Inputs([q, k, v], options)

    def differentiated(self, inputs: Inputs) -> dict[str, Tensor]:
        """The inputs whose gradients are checked, by name."""
        leaves = dict(zip("qkv", floats_in(inputs.args), strict=True))
        sinks = inputs.options.get("sinks")
        if isinstance(sinks, Tensor):
            leaves["the sinks"] = sinks
        return leaves

    def outputs(self, function: Function, inputs: Inputs) -> dict[str, Tensor]:
        options = dict(inputs.options)
        layer = parameters_of(function).get("layer")
        if layer is not None and layer.default is layer.empty:
            options["layer"] = 0
        result = call_foreign(function, floats_in(inputs.args), options)
        return dict(zip(("output", "log-sum-exp"), tree_leaves(result), strict=False))

    def lacking(self, *functions: Function) -> str:
        """The first option of this case that the signature of one of `functions` rules out.

        It is "" if there is none.
        """
        keywords = set(self.inputs("cpu").options)
        missing: set[str] = set()
        for function in functions:
            missing |= keywords - accepted(function, keywords)
        if missing:
            return min(missing)
        # A signature cannot show whether V may have its own head size, so the other extensions
        # stand for it.
        if self.v_dim and not all(accepted(function, EXTENSIONS) for function in functions):
            return V_HEAD_SIZE
        return ""

    def option_refusable_by(self, function: Function) -> str:
        """An extension of this case that `function` has not claimed by name, or ""."""
        if self.extensions and parameters_of(function).keys().isdisjoint(EXTENSIONS):
            return self.extensions[0]
        return ""

    def simpler(self) -> Iterator["Case"]:
        """Cases one step plainer than this, the boldest steps first."""
        unusual = self.unusual()
        for name in reversed(unusual):
            default = getattr(Case, name)
            yield replace(self, **{name: default})
        for name in unusual:
            if name not in SHRINKABLE:
                continue
            for share in SHRINK_TO:
                smaller = math.trunc(getattr(self, name) * share)
                if smaller > 0 or name == "cached":
                    yield replace(self, **{name: smaller})

    def _keywords(self) -> dict[str, Option]:
        return {name: getattr(self, name) for name in self.unusual() if name in KEYWORDS}

    def _random(
        self, shape: tuple[int, int, int], seed: int, device: Device, gain: float = 1
    ) -> Tensor:
        """[batch, *shape], in this case's dtype and layout."""
        x = gain * torch.randn(self.batch, *shape, generator=seeded(seed))
        x = x.to(device, self.dtype)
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
        """cos and sin. A case that sets no share rotates the whole head."""
        rows = 1 if self.tables == "shared" else self.batch
        channels = int(self.head_dim * self.rotated) if self.rotated else self.head_dim
        pairs = channels // 2
        angles = 3 * torch.randn(rows, self.queries, pairs, generator=seeded(TABLE_SEED))
        tables = [table.to(device, self.dtype) for table in (angles.cos(), angles.sin())]
        if self.tables == "strided":
            # transformers' tables hold each angle twice, and the kernels get the first half.
            return [table.repeat(1, 1, 2)[..., :pairs] for table in tables]
        return tables

    def _spans(self) -> Tensor:
        if self.spans == "scattered":
            shape = (self.batch, self.heads, self.queries, 2)
            return torch.randint(self.keys + 1, shape, generator=seeded(SPAN_SEED)).sort().values

        # Each row of the batch has its edge at another key.
        edges = torch.arange(1, self.batch + 1) * self.keys // (self.batch + 1)
        if self.spans == "left padding":
            first, stop = edges, torch.full_like(edges, self.keys)
        else:
            first, stop = torch.zeros_like(edges), edges + 1
        by_row = torch.stack([first, stop], dim=-1)
        return by_row[:, None, None].repeat(1, 1, self.queries, 1)


class RopeCase(Case):
    """One seeded call of `rope`."""

    def inputs(self, device: Device) -> Inputs:
        """x, cos and sin, and the keywords that differ from the defaults."""
        x = self._random((self.heads, self.queries, self.head_dim), Q_SEED, device)
        return Inputs([x, *self._tables(device)], self._keywords())

    def differentiated(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"x": floats_in(inputs.args)[0]}
