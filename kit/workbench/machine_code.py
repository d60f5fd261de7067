"""Reading a compiled kernel's machine code (SASS), and finding its inner loop.

The counts are static: both sides of a branch inside a loop are counted. They are a proxy for speed, not a time.
"""

import math
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

from kit.kernels.launch import triton_internals

MATRIX = re.compile(r"HMMA|HGMMA|UTC\w*MMA")
LOAD = re.compile(r"LDG|UTMALDG")
SPILL = re.compile(r"LDL|STL")
WGMMA_WAIT = re.compile(r"WARPGROUP\.DEPBAR")
# In Triton's first IR: the shapes of a product, and the shape and bits of a load.
SOURCE_DOT = re.compile(r"tt\.dot .*? : tensor<([\dx]+)x\w+> \* tensor<[\dx]*?(\d+)x[a-z]\w*>")
SOURCE_LOAD = re.compile(
    r"tt\.(?:load .* :|descriptor_load .* ->) (?:tensor<([\dx]+)x)?(?:!tt\.ptr<)?[a-z]+(\d+)"
)


class Instruction(NamedTuple):
    text: str
    origin: list[
        tuple[str, int]
    ]  # the file and line that it came from, and then those of the callers
    label: str | None  # by which a branch jumps to it


class MachineCode(NamedTuple):
    usage: str  # the count of registers and stack bytes
    instructions: list[Instruction]


class InnerLoop(NamedTuple):
    """One iteration of the leanest loop that has matrix products. In attention, that is the loop with no mask.

    In a kernel that has no such loop, it is the one that loads most.
    """

    loop_instructions: int | None = None  # for one warp
    per_mflop: int | None = None  # for all warps, over the MFLOP that the source asks for
    loop_spills: int | None = None  # loads and stores of spilled registers
    waits: int | None = None  # for wgmma results
    loop_bytes: int | None = None  # that the source loads, for all warps


def disassemble(compiled: Any) -> MachineCode:
    cuobjdump, nvdisasm = triton_internals().disassemblers()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage, sass = (
            subprocess.check_output([*command, cubin.name], text=True, stderr=subprocess.DEVNULL)
            for command in (
                [cuobjdump, "-res-usage"],
                [nvdisasm, "--print-code", "--print-line-info-inline"],
            )
        )
    instructions, origin = [], list[tuple[str, int]]()
    for before, text in re.findall(
        r"(?s)(.*?)/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", sass
    ):
        origin = [
            (file, int(line)) for file, line in re.findall(r'## File "(.*?)", line (\d+)', before)
        ] or origin
        label = re.search(r"(?m)^(\.L_\w+):", before)
        instructions.append(Instruction(text, origin, label and label[1]))
    return MachineCode(usage, [one for one in instructions if one.text != "NOP"])


def inner_loop(compiled: Any, code: MachineCode) -> tuple[InnerLoop, list[Instruction]]:
    """Its counts and its instructions. There are none if the compiler's loops cannot be matched with the source's."""
    sources = _source_loops(compiled.asm["ttir"], SOURCE_DOT)
    if bodies := _machine_loops(code.instructions, MATRIX):
        works = [(_flops(source), _bytes_loaded(source)) for source in sources]
        if (
            len(bodies) != len(works) and len({flops for flops, _ in works}) == 1
        ):  # it has split or dropped a loop
            works = works[:1] * len(bodies)
        if len(bodies) != len(works):
            return InnerLoop(), []
        body, (flops, loaded) = min(
            zip(bodies, works, strict=True), key=lambda loop: len(loop[0]) / loop[1][0]
        )
        per_mflop = round(len(body) / flops * compiled.metadata.num_warps * 1e6)
    else:
        bodies, sources = (
            _machine_loops(code.instructions, LOAD),
            _source_loops(compiled.asm["ttir"], SOURCE_LOAD),
        )
        if not bodies or len(bodies) != len(sources):
            return InnerLoop(), []
        body, source = max(
            zip(bodies, sources, strict=True), key=lambda loop: _bytes_loaded(loop[1])
        )
        per_mflop, loaded = None, _bytes_loaded(source)
    spills, waits = (
        sum(bool(kind.match(one.text)) for one in body) for kind in (SPILL, WGMMA_WAIT)
    )
    return InnerLoop(len(body), per_mflop, spills, waits, loaded), body


def _machine_loops(code: list[Instruction], marker: re.Pattern[str]) -> list[list[Instruction]]:
    """The instructions of each innermost loop that has one like `marker`, in order."""
    labels, loops = {one.label: index for index, one in enumerate(code)}, []
    for end, instruction in enumerate(code):
        if (jump := re.match(r"BRA\b.*?(\.L_\w+)", instruction.text)) and (
            start := labels.get(jump[1], end)
        ) < end:
            body = [one.text for one in code[start : end + 1]]
            # Waits on a barrier are placed after the kernel's exit, and jump back into it.
            if any(map(marker.match, body)) and "EXIT" not in body:
                loops.append((start, end))
    return [
        code[start : end + 1]
        for start, end in loops
        if sum(start <= a and b <= end for a, b in loops) == 1
    ]


def _source_loops(ttir: str, marker: re.Pattern[str]) -> list[str]:
    """The same for the loops of Triton's first IR, whose bodies are indented."""
    found = re.findall(r"(?m)^(?=( *).*(?:scf\.for |\} do \{).*\n((?:\1 .*\n)*))", ttir)
    loops = [body for _, body in found if marker.search(body)]
    return [body for body in loops if not any(other != body and other in body for other in loops)]


def _flops(loop: str) -> int:
    return sum(2 * _elements(left) * int(columns) for left, columns in SOURCE_DOT.findall(loop))


def _bytes_loaded(loop: str) -> int:
    return sum(
        _elements(shape or "1") * math.ceil(int(bits) / 8)
        for shape, bits in SOURCE_LOAD.findall(loop)
    )


def _elements(shape: str) -> int:
    return math.prod(map(int, shape.split("x")))
