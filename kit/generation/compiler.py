"""What both ways of compiling a decode step share: the options, the cache's form, and the call."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from kit.display.progress import passing_note
from kit.errors import KitError
from kit.generation.cache import CacheExtra

MOST_GRAPHS = 256  # in a process: one for each kind of layer, set of patches and batch size
OPTIONS = {
    # Casts to bf16 round as they do without compiling.
    "emulate_precision_casts": True,
    # These repeat the graph's guards.
    "size_asserts": False,
    # torch 2.11 writes bad C++ for this check, so a CPU compiles no user's edit.
    "assert_indirect_indexing": False,
}

OnCompiled = Callable[[float], None]  # is told the seconds that compiling took
Result = TypeVar("Result")


class FixedLayer(StaticLayer):
    """A `PreallocatedLayer` as a graph needs it: whole buffers, and the next slot in a tensor."""

    def __init__(self, buffers: tuple[Tensor, ...], slot: Tensor) -> None:
        self.keys, self.values = buffers
        self.slot = slot
        self.is_initialized = True

    def update(
        self, keys: Tensor, values: Tensor, *_: CacheExtra, **__: CacheExtra
    ) -> tuple[Tensor, Tensor]:
        all_keys = self.keys.index_copy_(2, self.slot[None], keys)
        all_values = self.values.index_copy_(2, self.slot[None], values)
        return all_keys, all_values

    def get_seq_length(self) -> Tensor:
        return self.slot

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


def call_or_compile(call: Callable[[], Result], on_compiled: OnCompiled) -> Result:
    """Make a `call` of compiled code. If that needs a new graph, the user sees a note meanwhile."""
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return call()
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise

    start = time.perf_counter()
    with (
        passing_note("Compiling the decode step. This happens once for each model."),
        torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS),
    ):
        try:
            result = call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the compiler's own errors share no narrower class
            reason = str(error).strip().splitlines()[0]
            raise KitError(
                f"This model's decode step cannot be compiled: {reason}. The usual causes are "
                "quantized experts, a missing compiler and, on a GPU, dynamic RoPE or no Triton. "
                "Leave compile off."
            ) from error
    on_compiled(time.perf_counter() - start)
    return result
