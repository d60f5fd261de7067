"""Layers that hold their weights packed.

A decode step on a CPU multiplies by the packed bytes, which PyTorch does quickly only in bf16. Everything else
(prefill, gradients, a GPU) expands a slab of rows at a time, and is exact in the model's dtype.

int4 has two levels to a byte: in one order in files, and in memory in the order that this CPU's product wants.
"""

import copy
import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kit.errors import KitError
from kit.internals import bare_copy

GROUP_SIZES = (32, 64, 128, 256)
MOST_PACKED_ROWS = 16  # of a batch: past this, expanding is faster
SLAB = {"cpu": 2**20, "cuda": 2**26}  # weights expanded at once
ROW_MULTIPLE = 64  # whole blocks in every order


class PackedLinear(nn.Linear):
    """`levels` times a scale for each row, plus `offset`, a row that all share. peft needs it to be a Linear.

    The arguments of a subclass are the tensors of its `state_dict`, which is the same on every machine.
    """

    scales: Tensor
    offset: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        scales: Tensor,
        in_features: int,
        bias: Tensor | None,
        offset: Tensor | None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, len(scales)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))
        self.register_buffer("scales", scales)
        self.register_buffer("offset", offset)
        self.has_product = False

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise KitError(
                "the model casts a layer's input to the dtype of its weight, which is now an integer"
            )
        is_step = x.ndim == 3 and x.shape[1] == 1 and len(x) <= MOST_PACKED_ROWS
        if is_step and self.has_product and x.is_cpu and not x.requires_grad:
            return self._decode(x.squeeze(1).contiguous()).unsqueeze(1).to(x.dtype)
        needs_graph = x.requires_grad and torch.is_grad_enabled()
        out = _ExpandedProduct.apply(x, self) if needs_graph else self._expanded_product(x)
        return _shifted(out, x, self.offset, self.bias).to(x.dtype)

    def dequantize(self) -> Tensor:
        """The weight in fp32, [out, in]."""
        weight = torch.cat([slab for _, slab in self._slabs()])
        return weight if self.offset is None else weight + self.offset

    def _decode(self, x: Tensor) -> Tensor:
        """The layer on its packed product, for a contiguous [n, in]."""
        return _shifted(self._product(x.bfloat16()).float(), x, self.offset, self.bias)

    def _expanded_product(self, x: Tensor) -> Tensor:
        parts = [x @ slab.to(x.dtype).T for _, slab in self._slabs()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _slabs(self) -> Iterator[tuple[slice, Tensor]]:
        step = (
            max(1, SLAB.get(self.weight.device.type, 2**24) // self.in_features // ROW_MULTIPLE)
            * ROW_MULTIPLE
        )
        for start in range(0, self.out_features, step):
            rows = slice(start, start + step)
            scales = self.scales[rows, None]
            yield rows, self._levels(rows)[: len(scales), : self.in_features].mul_(scales)

    def _levels(self, rows: slice) -> Tensor:
        """Those rows in fp32, before `scales`."""
        raise NotImplementedError

    def _product(self, x: Tensor) -> Tensor:
        """bf16 [n, in] times the weight, without `offset`."""
        raise NotImplementedError


class Int8Linear(PackedLinear):
    """`weight` is int8 [out, 1, in]. The middle axis makes code that takes it for floats fail, and not round."""

    def __init__(
        self,
        weight: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> None:
        super().__init__(weight, scales, weight.shape[2], bias, offset)
        self.has_product = hasattr(torch, "_weight_int8pack_mm") and self.in_features % 32 == 0
        self.refresh()

    def refresh(self) -> None:
        """Call this after changing `scales`. A step needs them in bf16, and torch.compile cannot cast them there."""
        self._step_scales = self.scales.to("cpu", torch.bfloat16)

    def _load_from_state_dict(self, *args: Any, **kwargs: object) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()

    def _decode(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() or len(x) > 1:
            return super()._decode(x)
        # This compiles to one loop over the bytes, which is quicker than the packed product and does not round to bf16.
        out = (self.weight[:, 0].float() * x.float()).sum(dim=1) * self.scales
        return _shifted(out[None], x, self.offset, self.bias)

    def _levels(self, rows: Any) -> Tensor:
        return self.weight[rows, 0].float()

    def _product(self, x: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(x, self.weight.squeeze(1), self._step_scales)


class Order(NamedTuple):
    """Rows come in blocks of `rows`, stored column by column. A byte pairs two halves of a block, or neighbours."""

    rows: int
    halves: bool


# As PyTorch's AVX2, AVX-512 and generic kernels have it.
ORDERS = (Order(32, True), Order(64, True), Order(32, False))


@cache
def cpu_order() -> Order | None:
    """The order of PyTorch's int4 product on this CPU, or None if it has none that is known here."""
    levels = torch.randint(
        16, (2 * ROW_MULTIPLE, 32), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    try:
        theirs = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1)
    except (AttributeError, RuntimeError):
        return None
    return next((order for order in ORDERS if pack(levels.byte(), order).equal(theirs)), None)


def pack(levels: Tensor, order: Order | None = None) -> Tensor:
    """uint8 [out, in] from 0 to 15, as [out, in / 2]. With no `order`, column 2c is byte c's low nibble."""
    blocks = levels if order is None else levels.unflatten(0, (-1, order.rows)).mT
    low, high = (
        blocks.chunk(2, dim=-1)
        if order and order.halves
        else (blocks[..., 0::2], blocks[..., 1::2])
    )
    return (low | high << 4).reshape(len(levels), -1).contiguous()


def pack_groups(levels: Tensor, group_size: int) -> Tensor:
    """[out, in] from -8 to 7, as files hold it: uint8 [out, groups, group_size / 2], the last group padded."""
    return pack(pad(levels + 8, (0, -levels.shape[1] % group_size)).byte()).unflatten(
        1, (-1, group_size // 2)
    )


def unpack_transposed(packed: Tensor, order: Order | None = None) -> Tensor:
    """The levels as [in, out], which a CPU's order gives several times faster than [out, in]."""
    if order is None:
        return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).T
    blocks = packed.view(len(packed) // order.rows, -1, order.rows // 2)
    halves = [(blocks & 15).transpose(0, 1), (blocks >> 4).transpose(0, 1)]
    return torch.stack(halves, dim=-2 if order.halves else -1).flatten(1)


class Int4Linear(PackedLinear):
    """A weight is (level - 8) * step + centre, with a bf16 (step, centre) in `groups` [out, groups, 2].

    `weight` is uint8 [out, groups, group size / 2]. In memory, both are padded to whole blocks of rows, and lie in
    this CPU's order. `scales` restore what bf16 rounded off the steps: they are 1 within 2^-8, and a decode step
    does without them.
    """

    groups: Tensor

    def __init__(
        self,
        weight: Tensor,
        groups: Tensor,
        scales: Tensor,
        in_features: int,
        bias: Tensor | None = None,
    ) -> None:
        self.order, self.group_size = cpu_order(), 2 * weight.shape[2]
        weight, groups = self._arranged(weight, groups)
        super().__init__(weight, scales, in_features, bias, None)
        self.register_buffer("groups", groups)
        self.has_product = self.order is not None

    def _arranged(self, weight: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        extra = -len(weight) % ROW_MULTIPLE
        weight = pack(pad(unpack_transposed(weight.flatten(1)).T, (0, 0, 0, extra)), self.order)
        # As integers, so that `model.to(dtype)` leaves them alone.
        return weight, pad(groups.bfloat16(), (0, 0, 0, 0, 0, extra)).transpose(
            0, 1
        ).contiguous().view(torch.int16)

    def _levels(self, rows: slice) -> Tensor:
        levels = (
            unpack_transposed(self.weight[rows], self.order)
            .float()
            .unflatten(0, (-1, self.group_size))
        )
        step, centre = (
            part.float() for part in self.groups.view(torch.bfloat16)[:, None, rows].unbind(dim=-1)
        )
        return levels.mul_(step).add_(centre - 8 * step).flatten(0, 1).T

    def _product(self, x: Tensor) -> Tensor:
        if padding := -self.in_features % self.group_size:
            x = pad(x, (0, padding))
        out = torch._weight_int4pack_mm_for_cpu(
            x, self.weight, self.group_size, self.groups.view(torch.bfloat16)
        )
        return out[:, : self.out_features]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rows = slice(self.out_features)
        levels = unpack_transposed(self.weight.data, self.order).T[rows]
        destination[f"{prefix}weight"] = pack(levels).unflatten(1, (-1, self.group_size // 2))
        groups = self.groups.view(torch.bfloat16).transpose(0, 1)[rows]
        destination[f"{prefix}groups"] = groups.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: object, **kwargs: object
    ) -> None:
        weight, groups = f"{prefix}weight", f"{prefix}groups"
        if weight in state_dict and groups in state_dict:
            state_dict[weight], state_dict[groups] = self._arranged(
                state_dict[weight], state_dict[groups]
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.has_product = (
            self.order is not None and self.order == cpu_order()
        )  # a pickle may come from another CPU


def _shifted(out: Tensor, x: Tensor, offset: Tensor | None, bias: Tensor | None) -> Tensor:
    if offset is not None:
        out = out + (x * offset).sum(dim=-1, keepdim=True)
    return out if bias is None else out + bias


class _ExpandedProduct(torch.autograd.Function):
    """Expands the weight again for the backward pass. Saving it would undo the packing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer._expanded_product(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, None]:
        return sum(
            d_out[..., rows] @ slab.to(d_out.dtype) for rows, slab in ctx.layer._slabs()
        ), None


def can_pack(embedding: nn.Embedding) -> bool:
    """Whether `embedding` looks up a row and does no more than scale it, as Gemma's does."""
    if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
        return False
    ids = torch.arange(min(8, len(embedding.weight)), device=embedding.weight.device)
    return torch.equal(embedding.forward(ids), _scaled(embedding.weight[ids], _scale_of(embedding)))


class PackedEmbedding(nn.Embedding):
    """Stands in for `original`, with the rows of `table`. If `tied`, `table` is the head, which lists and saves it."""

    _like: Tensor

    def __init__(self, table: Int8Linear, original: Any, *, tied: bool) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features
        self.padding_idx, self.embed_scale, self.tied = (
            original.padding_idx,
            _scale_of(original),
            tied,
        )
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = (
            None,
            2.0,
            False,
            False,
        )
        self.register_buffer(
            "_like", table.scales.new_empty(0, dtype=original.weight.dtype), persistent=False
        )
        self.table = table  # a submodule even when tied, so that a DataParallel replica gets its own device's
        self._emptied = [bare_copy(original)]  # in a list, so that it is no submodule
        self._emptied[0]._parameters = {}

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.table.weight

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.table._levels(ids) * self.table.scales[ids][..., None]
        rows = rows if self.table.offset is None else rows + self.table.offset
        return _scaled(rows.to(self._like.dtype), self.embed_scale)

    def unpacked(self) -> nn.Module:
        """The original module, with the weight that the table stands for."""
        original = copy.copy(self._emptied[0])
        original._parameters = {
            "weight": nn.Parameter(self.table.dequantize().to(self._like.dtype), False)
        }
        original._buffers, original.num_embeddings = dict(original._buffers), self.num_embeddings
        if "embed_scale" in original._buffers:  # that of a model built empty has no value
            original.embed_scale = torch.tensor(self.embed_scale, device=self.weight.device)
        return original.train(self.training)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        modules = super().named_modules(*args, **kwargs)
        yield from itertools.islice(modules, 1 if self.tied else None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return kwargs.get("destination", {}) if self.tied else super().state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: object, **kwargs: object
    ) -> None:
        if self.tied:  # the head loads the table, so here it is neither missing nor changed
            state_dict.update(self.table.state_dict(prefix=f"{prefix}table."))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _scale_of(embedding: nn.Module) -> float:
    return getattr(embedding, "scalar_embed_scale", 1.0)


def _scaled(rows: Tensor, scale: float) -> Tensor:
    """The scale is rounded to the rows' dtype first, as the model's own embedding does."""
    return rows if scale == 1 else rows * torch.tensor(scale, dtype=rows.dtype)
