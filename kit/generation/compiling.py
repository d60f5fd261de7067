"""Calling a function of `torch.compile`: telling the user when it compiles, and why it cannot."""

import time
from collections.abc import Callable
from typing import Any

import torch

from kit.display import passing_note
from kit.errors import KitError

MOST_GRAPHS = 256  # in a process: one for each kind of layer, set of patches and batch size
OPTIONS = {
    "emulate_precision_casts": True,  # casts to bf16 round as they do without compiling
    "size_asserts": False,  # these repeat the graph's guards
    "assert_indirect_indexing": False,  # every index is in range, and torch 2.11 writes bad C++ for the check
}


def call_or_compile(compiled: Callable[..., Any], on_compiled: Callable[[float], None], *args: Any) -> Any:
    """Call `compiled`. If that needs a new graph, `on_compiled` is told the seconds that it took."""
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return compiled(*args)
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
    start = time.perf_counter()
    with (
        passing_note("Compiling the decode step. This happens once for each model."),
        torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS),
    ):
        try:
            result = compiled(*args)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the compiler's own errors share no narrower class
            raise KitError(
                f"This model's decode step cannot be compiled: {str(error).strip().splitlines()[0]}. The usual causes "
                "are quantized experts, a missing C++ compiler and, on a GPU, dynamic RoPE. Leave compile off."
            ) from error
    on_compiled(time.perf_counter() - start)
    return result
