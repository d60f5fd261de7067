"""An embedding that holds its rows in int8."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kit.quantization.layers import Int8Linear


def can_pack(embedding: Any) -> bool:
    """Whether `embedding` looks up a row and does no more than scale it, as Gemma's does."""
    if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
        return False
    ids = torch.arange(min(8, len(embedding.weight)), device=embedding.weight.device)
    return torch.equal(embedding(ids), _scaled(embedding.weight[ids], _scale_of(embedding)))


class PackedEmbedding(nn.Embedding):
    """Stands in for `original`, with the rows of `table`. If `tied`, `table` is the head, which lists and saves it."""

    _like: Tensor

    def __init__(self, table: Int8Linear, original: Any, *, tied: bool) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features
        self.padding_idx, self.embed_scale, self.tied = original.padding_idx, _scale_of(original), tied
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        self.register_buffer("_like", table.scales.new_empty(0, dtype=original.weight.dtype), persistent=False)
        self.table = table  # a submodule even when tied, so that a DataParallel replica gets its own device's
        self._emptied = [copy.copy(original)]  # in a list, so that it is no submodule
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
        original._parameters = {"weight": nn.Parameter(self.table.dequantize().to(self._like.dtype), False)}
        original._buffers, original.num_embeddings = dict(original._buffers), self.num_embeddings
        if "embed_scale" in original._buffers:  # that of a model built empty has no value
            original.embed_scale = torch.tensor(self.embed_scale, device=self.weight.device)
        return original.train(self.training)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        modules = super().named_modules(*args, **kwargs)
        yield from itertools.islice(modules, 1 if self.tied else None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return kwargs.get("destination", {}) if self.tied else super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.tied:  # the head loads the table, so here it is neither missing nor changed
            state_dict.update(self.table.state_dict(prefix=f"{prefix}table."))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _scale_of(embedding: nn.Module) -> float:
    return getattr(embedding, "scalar_embed_scale", 1.0)


def _scaled(rows: Tensor, scale: float) -> Tensor:
    """The scale is rounded to the rows' dtype first, as the model's own embedding does."""
    return rows if scale == 1 else rows * torch.tensor(scale, dtype=rows.dtype)
