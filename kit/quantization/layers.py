"""Layers that hold their weights packed.

A decode step on a CPU multiplies by the packed bytes, which PyTorch does quickly only in bf16. Everything else
(prefill, gradients, a GPU) expands a slab of rows at a time, and is exact in the model's dtype.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kit.quantization.nibbles import ROW_MULTIPLE, cpu_order, pack, unpack_transposed

GROUP_SIZES = (32, 64, 128, 256)
MOST_PACKED_ROWS = 16  # of a batch: past this, expanding is faster
SLAB = {"cpu": 2**20, "cuda": 2**26}  # weights expanded at once


class PackedLinear(nn.Linear):
    """`levels` times a scale for each row, plus `offset`, a row that all share. peft needs it to be a Linear.

    The arguments of a subclass are the tensors of its `state_dict`, which is the same on every machine.
    """

    scales: Tensor
    offset: Tensor | None

    def __init__(
        self, weight: Tensor, scales: Tensor, in_features: int, bias: Tensor | None, offset: Tensor | None
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, len(scales)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))
        self.register_buffer("scales", scales)
        self.register_buffer("offset", offset)
        self._has_product = False

    def forward(self, x: Tensor) -> Tensor:
        # A decode step does this some 200 times, and `Module.__getattr__` takes as long as a small product.
        buffers: Mapping[str, Any] = self._buffers
        shape, bias = x.shape, self._parameters["bias"]
        is_step = len(shape) == 3 and shape[1] == 1 and shape[0] <= MOST_PACKED_ROWS
        if is_step and self._has_product and x.is_cpu and not x.requires_grad:
            out = (self._product(x.bfloat16().reshape(shape[0], -1)) * buffers["scales"]).unsqueeze(1)
        else:
            out = _ExpandedProduct.apply(x, self)
        if buffers["offset"] is not None:
            out = out + (x * buffers["offset"]).sum(dim=-1, keepdim=True)
        out = out if bias is None else out + bias
        return out if out.dtype == x.dtype else out.to(x.dtype)

    def dequantize(self) -> Tensor:
        """The weight in fp32, [out, in]."""
        weight = torch.cat([slab for _, slab in self._slabs()])
        return weight if self.offset is None else weight + self.offset

    def _slabs(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, SLAB.get(self.weight.device.type, 2**24) // self.in_features // ROW_MULTIPLE) * ROW_MULTIPLE
        for start in range(0, self.out_features, step):
            rows = slice(start, start + step)
            scales = self.scales[rows, None]
            yield rows, self._levels(rows)[: len(scales), : self.in_features].mul_(scales)

    def _levels(self, rows: slice) -> Tensor:
        """Those rows in fp32, before `scales`."""
        raise NotImplementedError

    def _product(self, x: Tensor) -> Tensor:
        """bf16 [n, in] times the levels."""
        raise NotImplementedError


class Int8Linear(PackedLinear):
    """`weight` is int8 [out, 1, in]. The middle axis makes code that takes it for floats fail, and not round."""

    _ones: Tensor

    def __init__(
        self, weight: Tensor, scales: Tensor, bias: Tensor | None = None, offset: Tensor | None = None
    ) -> None:
        super().__init__(weight, scales, weight.shape[2], bias, offset)
        self._has_product = hasattr(torch, "_weight_int8pack_mm") and self.in_features % 32 == 0
        # The product wants scales in bf16. It gets ones, and the exact scales come after.
        self._ones = torch.ones(len(scales), dtype=torch.bfloat16, device="cpu")

    def _levels(self, rows: Any) -> Tensor:
        return self.weight[rows, 0].float()

    def _product(self, x: Tensor) -> Tensor:
        weight: Any = self._parameters["weight"]
        return torch._weight_int8pack_mm(x, weight.squeeze(1), self._ones)


class Int4Linear(PackedLinear):
    """A weight is (level - 8) * step + centre, with a bf16 (step, centre) in `groups` [out, groups, 2].

    `weight` is uint8 [out, groups, group size / 2]. In memory, both are padded to whole blocks of rows, and lie in
    this CPU's order.
    """

    groups: Tensor

    def __init__(
        self, weight: Tensor, groups: Tensor, scales: Tensor, in_features: int, bias: Tensor | None = None
    ) -> None:
        self.order, self.group_size = cpu_order(), 2 * weight.shape[2]
        weight, groups = self._arranged(weight, groups)
        super().__init__(weight, scales, in_features, bias, None)
        self.register_buffer("groups", groups)
        self._has_product = self.order is not None
        self._padding = -in_features % self.group_size

    def _arranged(self, weight: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        extra = -len(weight) % ROW_MULTIPLE
        weight = pack(pad(unpack_transposed(weight.flatten(1)).T, (0, 0, 0, extra)), self.order)
        # As integers, so that `model.to(dtype)` leaves them alone.
        return weight, pad(groups.bfloat16(), (0, 0, 0, 0, 0, extra)).transpose(0, 1).contiguous().view(torch.int16)

    def _levels(self, rows: slice) -> Tensor:
        levels = unpack_transposed(self.weight[rows], self.order).float().unflatten(0, (-1, self.group_size))
        step, centre = (part.float() for part in self.groups.view(torch.bfloat16)[:, None, rows].unbind(dim=-1))
        return levels.mul_(step).add_(centre - 8 * step).flatten(0, 1).T

    def _product(self, x: Tensor) -> Tensor:
        groups: Any = self._buffers["groups"]
        x = pad(x, (0, self._padding)) if self._padding else x.contiguous()
        weight: Any = self._parameters["weight"]
        out = torch._weight_int4pack_mm_for_cpu(x, weight, self.group_size, groups.view(torch.bfloat16))
        return out if len(weight) == self.out_features else out[:, : self.out_features]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rows = slice(self.out_features)
        levels = unpack_transposed(self.weight.data, self.order).T[rows]
        destination[f"{prefix}weight"] = pack(levels).unflatten(1, (-1, self.group_size // 2))
        destination[f"{prefix}groups"] = (
            self.groups.view(torch.bfloat16).transpose(0, 1)[rows].clone(memory_format=torch.contiguous_format)
        )

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        weight, groups = f"{prefix}weight", f"{prefix}groups"
        if weight in state and groups in state:
            state[weight], state[groups] = self._arranged(state[weight], state[groups])
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._has_product = self.order is not None and self.order == cpu_order()  # a pickle may come from another CPU


class PackedEmbedding(nn.Embedding):
    """The rows of an `Int8Linear`. If `tied`, that is the model's head, which owns and saves it."""

    _like: Tensor

    def __init__(self, table: Int8Linear, dtype: torch.dtype, padding_idx: int | None, *, tied: bool) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim, self.padding_idx = table.out_features, table.in_features, padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        self.register_buffer("_like", table.scales.new_empty(0, dtype=dtype), persistent=False)  # follows `to`
        self.table: Int8Linear
        (object.__setattr__ if tied else setattr)(self, "table", table)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.table.weight

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.table._levels(ids) * self.table.scales[ids][..., None]
        return (rows if self.table.offset is None else rows + self.table.offset).to(self._like.dtype)


class _ExpandedProduct(torch.autograd.Function):
    """Expands the weight again for the backward pass. Saving it would undo the packing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        parts = [x @ slab.to(x.dtype).T for _, slab in layer._slabs()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, None]:
        return sum(d_out[..., rows] @ slab.to(d_out.dtype) for rows, slab in ctx.layer._slabs()), None
