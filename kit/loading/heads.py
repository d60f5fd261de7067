"""A half-precision LM head on a CPU, where half types are slow and round large logits badly."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

WEIGHTS_AT_ONCE = 2**22
HALF = (torch.float16, torch.bfloat16)


def chunk_half_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and head.weight.is_cpu and head.weight.dtype in HALF and "forward" not in vars(head):
        head.forward = _InChunks(head)  # type: ignore[method-assign, assignment]


class _InChunks:
    """Gives fp32 logits, and holds only a few rows of the weight in fp32."""

    def __init__(self, head: nn.Linear) -> None:
        self.head = head

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.head.weight, self.head.bias
        if not weight.is_cpu or weight.dtype not in HALF:  # it has been moved or cast since
            return linear(x, weight, bias)
        x, rows = x.float(), max(1, WEIGHTS_AT_ONCE // weight.shape[1])
        logits = torch.cat([linear(x, chunk.float()) for chunk in weight.split(rows)], dim=-1)
        return logits if bias is None else logits + bias
