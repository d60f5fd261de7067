"""All of the kit's use of Triton's internals: interpreting on demand, and compiling with no GPU.

Triton's own interpreter runs a kernel as plain Python, rewrites `triton.language` to do so, and has
no bf16. The kit keeps only its NumPy operations, under the compiler's own rules for types:

    launching   routes launches to the interpreter, and runs the grid
    rewriting   turns a Triton function into Python in which each step calls `language`
    language    gives those steps the meaning that the compiler gives them
    reductions  reduces and scans with the kernel's own combining function
    builder     computes each operation, with `floats`, `libdevice` and `memory`
    compiler    compiles a launch for a named GPU

tests/workbench/test_triton_internals.py tests each assumption.
"""

from triton.runtime import OutOfResources

from kit.kernels.triton_internals.compiler import (
    compile_launch,
    compiler_is_off,
    disassemblers,
    functions_of,
    is_jitted,
    lacks_allocator,
    rules_out_config,
    variant_of,
    with_globals,
)
from kit.kernels.triton_internals.launching import interpreting, observing, recording, running

__all__ = [
    "OutOfResources",
    "compile_launch",
    "compiler_is_off",
    "disassemblers",
    "functions_of",
    "interpreting",
    "is_jitted",
    "lacks_allocator",
    "observing",
    "recording",
    "rules_out_config",
    "running",
    "variant_of",
    "with_globals",
]
