"""Layers that hold their weights packed.

A decode step on a CPU multiplies by the packed bytes, which PyTorch does quickly only in bf16.
Everything else (prefill, gradients, a GPU) expands a slab of rows at a time, and is exact in the
model's dtype.

int4 has two levels to a byte. Files hold them in one order, and memory in the order that this CPU's
product wants.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kit.errors import KitError
from kit.internals import bare_copy

GROUP_SIZES = (32, 64, 128, 256)
MOST_PACKED_ROWS = 16  # of a batch: past this, expanding is faster
SLAB = {"cpu": 2**20, "cuda": 2**26}  # weights expanded at once
SLAB_ELSEWHERE = 2**24
ROW_MULTIPLE = 64  # whole blocks in every order
# Without AVX-512, the compiler's loop over int8 takes three times as long as the packed product.
COMPILES_BYTE_LOOPS = torch.backends.cpu.get_cpu_capability() == "AVX512"

TensorMap = Callable[[Tensor], Tensor]


class PackedLinear(nn.Linear):
    """`levels` times a scale for each row, plus `offset`, a row that all share.

    It is a Linear because peft needs one. The arguments of a subclass are the tensors of its
    `state_dict`, which is the same on every machine.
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
        self.in_features = in_features
        self.out_features = len(scales)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))
        self.register_buffer("scales", scales)
        self.register_buffer("offset", offset)
        self.has_product = False

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise KitError(
                "the model casts a layer's input to its weight's dtype, which is now an integer"
            )
        is_step = x.ndim == 3 and x.shape[1] == 1 and not x.requires_grad
        if is_step and self._packs(len(x)):
            return self._decode_step(x)
        needs_graph = x.requires_grad and torch.is_grad_enabled()
        out = _ExpandedProduct.apply(x, self) if needs_graph else self._expanded_product(x)
        return _finished(out, x, self.offset, self.bias)

    def dequantize(self) -> Tensor:
        """The weight in fp32, [out, in]."""
        weight = torch.cat([slab for _, slab in self._slabs()])
        return weight if self.offset is None else weight + self.offset

    def quick_forward(self, batch: int) -> TensorMap:
        """`forward` with no gradients, for one thread and for as long as the layer cannot change.

        For the steps of `batch` texts, it keeps its tensors at hand and rounds into one buffer.
        """
        if not self._packs(batch):
            return self.forward
        product = self._product()
        offset = self.offset
        bias = self.bias
        shape = (batch, 1, self.in_features)
        rounded = self.weight.new_empty(shape, dtype=torch.bfloat16)
        rows = rounded.squeeze(1)

        def forward(x: Tensor) -> Tensor:
            if x.shape != shape:
                return self.forward(x)
            rounded.copy_(x)
            return _finished(product(rows).float().unsqueeze(1), x, offset, bias)

        return forward

    def _packs(self, batch: int) -> bool:
        """Whether a decode step for so many texts runs on the packed product."""
        return self.has_product and self.weight.is_cpu and batch <= MOST_PACKED_ROWS

    def _decode_step(self, x: Tensor) -> Tensor:
        """`x` is [n, 1, in]."""
        rows = x.bfloat16().squeeze(1).contiguous()
        out = self._product()(rows).float().unsqueeze(1)
        return _finished(out, x, self.offset, self.bias)

    def _expanded_product(self, x: Tensor) -> Tensor:
        parts = [x @ slab.to(x.dtype).T for _, slab in self._slabs()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _slabs(self) -> Iterator[tuple[slice, Tensor]]:
        """The weight in fp32 and without `offset`, a few rows at a time."""
        budget = SLAB.get(self.weight.device.type, SLAB_ELSEWHERE)
        blocks = max(1, budget // (self.in_features * ROW_MULTIPLE))
        step = blocks * ROW_MULTIPLE
        for start in range(0, self.out_features, step):
            rows = slice(start, start + step)
            scales = self.scales[rows, None]
            unpadded = self._levels(rows)[: len(scales), : self.in_features]
            yield rows, unpadded.mul_(scales)

    def _levels(self, rows: slice) -> Tensor:
        """Those rows in fp32, before `scales`."""
        raise NotImplementedError

    def _product(self) -> TensorMap:
        """What multiplies a contiguous bf16 [n, in] by the weight, without `offset`."""
        raise NotImplementedError


class Int8Linear(PackedLinear):
    """`weight` is int8 [out, 1, in].

    The middle axis makes code that takes it for floats fail, where it would otherwise round.
    """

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
        """Call this after changing `scales`.

        A decode step needs them in bf16, and torch.compile cannot cast them there.
        """
        self._step_scales = self.scales.to("cpu", torch.bfloat16)

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.refresh()

    def _decode_step(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() or len(x) > 1 or not COMPILES_BYTE_LOOPS:
            return super()._decode_step(x)
        # This compiles to one loop over the bytes. That is quicker than the packed product, and
        # does not round to bf16.
        out = (self.weight[:, 0].float() * x[0].float()).sum(dim=1) * self.scales
        return _finished(out[None, None], x, self.offset, self.bias)

    def _levels(self, rows: slice | Tensor) -> Tensor:
        return self.weight[rows, 0].float()

    def _product(self) -> TensorMap:
        weight = self.weight.squeeze(1)
        scales = self._step_scales
        return lambda x: torch._weight_int8pack_mm(x, weight, scales)


class Order(NamedTuple):
    """Rows come in blocks of `rows`, stored column by column.

    A byte pairs a row from each half of a block if `halves` is set, and otherwise two neighbours.
    """

    rows: int
    halves: bool


# As PyTorch's AVX2, AVX-512 and generic kernels have it.
ORDERS = (Order(32, True), Order(64, True), Order(32, False))


@functools.cache
def cpu_order() -> Order | None:
    """The order of PyTorch's int4 product on this CPU, or None if it is not one of `ORDERS`."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.randint(16, (2 * ROW_MULTIPLE, 32), generator=generator, device="cpu")
    try:
        theirs = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1)
    except (AttributeError, RuntimeError):
        return None
    return next((order for order in ORDERS if pack(levels.byte(), order).equal(theirs)), None)


def pack(levels: Tensor, order: Order | None = None) -> Tensor:
    """uint8 [out, in] from 0 to 15, as [out, in / 2].

    With no `order`, column 2c is the low nibble of byte c.
    """
    blocks = levels if order is None else levels.unflatten(0, (-1, order.rows)).mT
    if order is not None and order.halves:
        low, high = blocks.chunk(2, dim=-1)
    else:
        low, high = blocks[..., 0::2], blocks[..., 1::2]
    return (low | high << 4).reshape(len(levels), -1).contiguous()


def pack_groups(levels: Tensor, group_size: int) -> Tensor:
    """[out, in] from -8 to 7, as files hold it: uint8 [out, groups, group_size / 2].

    The last group is padded.
    """
    nibbles = pad(levels + 8, (0, -levels.shape[1] % group_size)).byte()
    return pack(nibbles).unflatten(1, (-1, group_size // 2))


def unpack_transposed(packed: Tensor, order: Order | None = None) -> Tensor:
    """The levels as [in, out], which a CPU's order gives several times faster than [out, in]."""
    if order is None:
        return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).T
    blocks = packed.view(len(packed) // order.rows, -1, order.rows // 2)
    halves = [(blocks & 15).transpose(0, 1), (blocks >> 4).transpose(0, 1)]
    return torch.stack(halves, dim=-2 if order.halves else -1).flatten(1)


class Int4Linear(PackedLinear):
    """A weight is (level - 8) * step + centre.

    `groups` is bf16 [out, groups, 2], with each group's step and centre. `weight` is uint8
    [out, groups, group size / 2]. In memory, both are padded to whole blocks of rows, and lie in
    this CPU's order. `scales` restore what bf16 rounded off the steps: they are 1 within 2^-8, and
    a decode step does without them.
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
        self.order = cpu_order()
        self.group_size = 2 * weight.shape[2]
        weight, groups = self._arranged(weight, groups)
        super().__init__(weight, scales, in_features, bias, None)
        self.register_buffer("groups", groups)
        self.has_product = self.order is not None

    def _arranged(self, weight: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """From the form in files to the one in memory."""
        extra_rows = -len(weight) % ROW_MULTIPLE
        levels = unpack_transposed(weight.flatten(1)).T
        levels = pad(levels, (0, 0, 0, extra_rows))
        groups = pad(groups.bfloat16(), (0, 0, 0, 0, 0, extra_rows))
        groups = groups.transpose(0, 1).contiguous()
        # As integers, so that `model.to(dtype)` leaves them alone.
        return pack(levels, self.order), groups.view(torch.int16)

    def _levels(self, rows: slice) -> Tensor:
        levels = unpack_transposed(self.weight[rows], self.order).float()
        grouped = levels.unflatten(0, (-1, self.group_size))  # [groups, group size, rows]
        grids = self.groups.view(torch.bfloat16)[:, None, rows]
        step, centre = (part.float() for part in grids.unbind(dim=-1))
        return grouped.mul_(step).add_(centre - 8 * step).flatten(0, 1).T

    def _product(self) -> TensorMap:
        weight = self.weight
        groups = self.groups.view(torch.bfloat16)
        padding = -self.in_features % self.group_size
        has_extra_rows = self.out_features % ROW_MULTIPLE != 0

        def product(x: Tensor) -> Tensor:
            if padding:
                x = pad(x, (0, padding))
            out = torch._weight_int4pack_mm_for_cpu(x, weight, self.group_size, groups)
            return out[:, : self.out_features] if has_extra_rows else out

        return product

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rows = slice(self.out_features)
        levels = unpack_transposed(self.weight.data, self.order).T[rows]
        destination[f"{prefix}weight"] = pack(levels).unflatten(1, (-1, self.group_size // 2))
        groups = self.groups.view(torch.bfloat16).transpose(0, 1)[rows]
        destination[f"{prefix}groups"] = groups.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        weight, groups = f"{prefix}weight", f"{prefix}groups"
        if weight in state_dict and groups in state_dict:
            arranged = self._arranged(state_dict[weight], state_dict[groups])
            state_dict[weight], state_dict[groups] = arranged
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # A pickle may come from another CPU.
        self.has_product = self.order is not None and self.order == cpu_order()


def _finished(out: Tensor, x: Tensor, offset: Tensor | None, bias: Tensor | None) -> Tensor:
    """The layer's result for `x`, in its dtype, from the product `out`."""
    if offset is not None:
        out = out + (x * offset).sum(dim=-1, keepdim=True)
    if bias is not None:
        out = out + bias
    return out if out.dtype == x.dtype else out.to(x.dtype)  # an idle cast takes time too


class _Context(Protocol):
    layer: PackedLinear


class _ExpandedProduct(torch.autograd.Function):
    """Expands the weight again for the backward pass. Saving it would undo the packing."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer._expanded_product(x)

    @staticmethod
    def backward(ctx: _Context, d_out: Tensor) -> tuple[Tensor, None]:
        parts = (d_out[..., rows] @ slab.to(d_out.dtype) for rows, slab in ctx.layer._slabs())
        return functools.reduce(torch.add, parts), None


def can_pack(embedding: nn.Module) -> bool:
    """Whether `embedding` looks up a row and does no more than scale it, as Gemma's does."""
    if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
        return False
    ids = torch.arange(min(8, len(embedding.weight)), device=embedding.weight.device)
    expected = _scaled(embedding.weight[ids], _scale_of(embedding))
    return torch.equal(embedding.forward(ids), expected)


class PackedEmbedding(nn.Embedding):
    """Stands in for `original`, with the rows of `table`.

    If `tied`, `table` is the head, and it is listed and saved only there.
    """

    _like: Tensor  # empty, and of the dtype that the rows should have

    def __init__(self, table: Int8Linear, original: nn.Embedding, *, tied: bool) -> None:
        nn.Module.__init__(self)
        self.num_embeddings = table.out_features
        self.embedding_dim = table.in_features
        self.padding_idx = original.padding_idx
        self.max_norm = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = False
        self.sparse = False

        self.embed_scale = _scale_of(original)
        self.tied = tied
        like = table.scales.new_empty(0, dtype=original.weight.dtype)
        self.register_buffer("_like", like, persistent=False)
        # A submodule even when tied, so that a DataParallel replica gets its own device's.
        self.table = table
        emptied = bare_copy(original)
        emptied._parameters = {}
        self._emptied = [emptied]  # in a list, so that it is no submodule

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.table.weight

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.table._levels(ids) * self.table.scales[ids][..., None]
        if self.table.offset is not None:
            rows = rows + self.table.offset
        return _scaled(rows.to(self._like.dtype), self.embed_scale)

    def unpacked(self) -> nn.Module:
        """The original module, with the weight that the table stands for."""
        original = copy.copy(self._emptied[0])
        weight = self.table.dequantize().to(self._like.dtype)
        original._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
        original._buffers = dict(original._buffers)
        original.num_embeddings = self.num_embeddings
        if "embed_scale" in original._buffers:  # that of a model built empty has no value
            original.embed_scale = torch.tensor(self.embed_scale, device=self.weight.device)
        return original.train(self.training)

    def named_modules(
        self,
        memo: set[nn.Module] | None = None,
        prefix: str = "",
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, nn.Module]]:
        modules = super().named_modules(memo, prefix, remove_duplicate)
        yield from itertools.islice(modules, 1 if self.tied else None)

    # nn.Module overloads this one, and no narrower signature fits both overloads.
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.tied:
            return kwargs.get("destination", {})
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        if self.tied:  # the head loads the table, so here it is neither missing nor changed
            state_dict.update(self.table.state_dict(prefix=f"{prefix}table."))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _scale_of(embedding: nn.Module) -> float:
    return getattr(embedding, "scalar_embed_scale", 1.0)


def _scaled(rows: Tensor, scale: float) -> Tensor:
    """The scale is rounded to the rows' dtype first, as the model's own embedding does."""
    return rows if scale == 1 else rows * torch.tensor(scale, dtype=rows.dtype)
