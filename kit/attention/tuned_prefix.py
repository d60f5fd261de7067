"""A tuned prefix (Li and Liang, 2021): learned keys and values that every query of a layer sees."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.attention.call import AttentionCall, Stage


@dataclass(frozen=True)
class TunedPrefix:
    """Puts a module's `prefix_keys` and `prefix_values` [Hkv, P, D] first, so that no cache needs to know of them."""

    stage = Stage.PREFIX

    def __call__(self, module: Any, call: AttentionCall) -> AttentionCall:
        count, parts = module.prefix_keys.shape[1], []
        for index, part in enumerate(call.parts):
            spans = None if part.spans is None else part.spans + count
            masked = spans is not None or part.window is not None
            prefix = part.prefix + count if masked and index == 0 else 0  # one part is enough to see them
            parts.append(replace(part, k=_prefixed(module.prefix_keys, part.k), spans=spans, prefix=prefix))
        if (mask := call.dense_mask) is not None:
            mask = pad(mask, (count, 0), value=mask.dtype == torch.bool)  # True, or 0 to add: both let a key through
        v = _prefixed(module.prefix_values, call.v)
        return replace(call, parts=tuple(parts), v=v, dense_mask=mask, prefix=count)


def _prefixed(prefix: Tensor, x: Tensor) -> Tensor:
    return torch.cat([prefix.to(x.dtype).expand(len(x), -1, -1, -1), x], dim=2)
