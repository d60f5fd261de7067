"""Reading a compiled kernel's machine code (SASS), to count what its inner loop issues.

The counts are static: both sides of a branch inside a loop are counted. They are a proxy for speed, not a time.
"""

import math
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from kit.kernels.launch import triton_internals

MATRIX = re.compile(r"HMMA|HGMMA|UTC\w*MMA")
SPILL = re.compile(r"LDL|STL")
WGMMA_WAIT = re.compile(r"WARPGROUP\.DEPBAR")


class InnerLoop(NamedTuple):
    """One iteration of the leanest loop that has matrix products. In attention, that is the loop with no mask."""

    loop_instructions: int  # for one warp
    per_mflop: int  # for all warps, over the MFLOP that the source asks for, so that repeated products count as cost
    loop_spills: int  # loads and stores of spilled registers
    waits: int  # for wgmma results


def disassemble(compiled: Any) -> str:
    """The SASS, with the count of registers and stack bytes."""
    tool = Path(triton_internals().cuobjdump())
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        beside = os.environ | {"PATH": str(tool.parent)}  # it calls nvdisasm
        return subprocess.check_output(
            [tool, "-sass", "-res-usage", cubin.name], text=True, env=beside, stderr=subprocess.DEVNULL
        )


def inner_loop(compiled: Any, sass: str) -> InnerLoop | None:
    """None if no loop uses the matrix units, or if the compiler's loops cannot be matched with the source's."""
    bodies, flops = matrix_loops(sass), _flops_of_loops(compiled.asm["ttir"])
    if len(set(flops)) == 1:
        flops = flops[:1] * len(bodies)
    if not bodies or len(bodies) != len(flops):
        return None
    cost, body = min((len(body) / work, body) for body, work in zip(bodies, flops, strict=True))
    spills, waits = (sum(map(bool, map(kind.match, body))) for kind in (SPILL, WGMMA_WAIT))
    return InnerLoop(len(body), round(cost * compiled.metadata.num_warps * 1e6), spills, waits)


def matrix_loops(sass: str) -> list[list[str]]:
    """The instructions of each innermost loop that has a matrix instruction, in order."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", sass)
    code = {int(address, 16): instruction for address, instruction in lines}
    loops = {}
    for end, instruction in code.items():
        if (jump := re.match(r"BRA\b.*?0x([0-9a-f]+)", instruction)) and (start := int(jump[1], 16)) < end:
            body = [one for address, one in code.items() if start <= address <= end]
            # Waits on a barrier are placed after the kernel's exit, and jump back into it.
            if any(map(MATRIX.match, body)) and "EXIT" not in body:
                loops[start, end] = body
    return [
        body
        for (start, end), body in loops.items()
        if sum(start <= other_start and other_end <= end for other_start, other_end in loops) == 1
    ]


def _flops_of_loops(ttir: str) -> list[int]:
    """The work of the `tl.dot` calls in each loop that has any, from the shapes in Triton's first IR."""
    flops = []
    for loop in ttir.split("scf.for")[1:]:
        shapes = re.findall(r"tt\.dot .*? : tensor<([\dx]+)x\w+> \* tensor<[\dx]*?(\d+)x[a-z]\w*>", loop)
        flops.append(sum(2 * math.prod(map(int, left.split("x"))) * int(columns) for left, columns in shapes))
    return [work for work in flops if work]
