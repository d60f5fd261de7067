"""Reading a compiled kernel's machine code (SASS), and finding its inner loop.

The counts are static: both sides of a branch inside a loop are counted. They are a proxy for
speed, not a time.
"""

import math
import re
import subprocess
import tempfile
from typing import TYPE_CHECKING, NamedTuple

from kit.kernels.launch import triton_internals

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

Place = tuple[str, int]  # a file, and a line in it

# In nvdisasm's listing. An instruction follows its address and any predicate, and the comments and
# labels that belong to it stand before those.
INSTRUCTION = re.compile(r"(?s)(.*?)/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;")
ORIGIN = re.compile(r'## File "(.*?)", line (\d+)')
LABEL = re.compile(r"(?m)^(\.L_\w+):")
JUMP = re.compile(r"BRA\b.*?(\.L_\w+)")
MATRIX = re.compile(r"HMMA|HGMMA|UTC\w*MMA")
LOAD = re.compile(r"LDG|UTMALDG")
SPILL = re.compile(r"LDL|STL")
WGMMA_WAIT = re.compile(r"WARPGROUP\.DEPBAR")

# In Triton's first IR: the indent and body of a loop, the shapes of a product, and the shape and
# bits of a load.
SOURCE_LOOP = re.compile(r"(?m)^(?=( *).*(?:scf\.for |\} do \{).*\n((?:\1 .*\n)*))")
SOURCE_DOT = re.compile(r"tt\.dot .*? : tensor<([\dx]+)x\w+> \* tensor<[\dx]*?(\d+)x[a-z]\w*>")
SOURCE_LOAD = re.compile(
    r"tt\.(?:load .* :|descriptor_load .* ->) (?:tensor<([\dx]+)x)?(?:!tt\.ptr<)?[a-z]+(\d+)"
)


class Instruction(NamedTuple):
    text: str
    origin: list[Place]  # the line that it came from, and then those of the callers
    label: str | None  # by which a branch jumps to it


class MachineCode(NamedTuple):
    usage: str  # the count of registers and stack bytes
    instructions: list[Instruction]


class InnerLoop(NamedTuple):
    """One iteration of the leanest loop that has matrix products.

    In attention, that is the loop with no mask. In a kernel that has no such loop, it is the one
    that loads most.
    """

    loop_instructions: int | None = None  # for one warp
    per_mflop: int | None = None  # for all warps, over the MFLOP that the source asks for
    loop_spills: int | None = None  # loads and stores of spilled registers
    waits: int | None = None  # for wgmma results
    loop_bytes: int | None = None  # that the source loads, for all warps


class _Loop(NamedTuple):
    """One loop, as the machine runs it and as Triton's first IR has it."""

    body: list[Instruction]
    source: str


def disassemble(compiled: "CompiledKernel") -> MachineCode:
    cuobjdump, nvdisasm = triton_internals().disassemblers()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = _output_of(cuobjdump, "-res-usage", cubin.name)
        listing = _output_of(nvdisasm, "--print-code", "--print-line-info-inline", cubin.name)
    return MachineCode(usage, _instructions_in(listing))


def _output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def _instructions_in(listing: str) -> list[Instruction]:
    instructions = []
    origin: list[Place] = []
    for before, text in INSTRUCTION.findall(listing):
        places = ORIGIN.findall(before)
        if places:  # the listing names an origin only where it changes
            origin = [(file, int(line)) for file, line in places]
        label = LABEL.search(before)
        if text != "NOP":
            instructions.append(Instruction(text, origin, label[1] if label else None))
    return instructions


def inner_loop(
    compiled: "CompiledKernel", code: list[Instruction]
) -> tuple[InnerLoop, list[Instruction]]:
    """Its counts and its instructions, if the compiler's loops can be matched with the source's."""
    ttir = compiled.asm["ttir"]
    with_products = _machine_loops(code, MATRIX)
    if with_products:
        loop = _leanest(with_products, _source_loops(ttir, SOURCE_DOT))
    else:
        loop = _loading_most(_machine_loops(code, LOAD), _source_loops(ttir, SOURCE_LOAD))
    if loop is None:
        return InnerLoop(), []

    per_mflop = None
    if with_products:
        per_mflop = round(_instructions_per_flop(loop) * compiled.metadata.num_warps * 1e6)
    counts = InnerLoop(
        loop_instructions=len(loop.body),
        per_mflop=per_mflop,
        loop_spills=_count(SPILL, loop.body),
        waits=_count(WGMMA_WAIT, loop.body),
        loop_bytes=_bytes_loaded(loop.source),
    )
    return counts, loop.body


def _leanest(bodies: list[list[Instruction]], sources: list[str]) -> _Loop | None:
    if len(bodies) != len(sources):
        # The compiler has split or dropped a loop. If all do the same work, any can stand for it.
        if len(set(map(_flops, sources))) != 1:
            return None
        sources = [sources[0]] * len(bodies)
    return min(map(_Loop, bodies, sources), key=_instructions_per_flop)


def _loading_most(bodies: list[list[Instruction]], sources: list[str]) -> _Loop | None:
    if not bodies or len(bodies) != len(sources):
        return None
    return max(map(_Loop, bodies, sources), key=lambda loop: _bytes_loaded(loop.source))


def _machine_loops(code: list[Instruction], marker: re.Pattern[str]) -> list[list[Instruction]]:
    """The instructions of each innermost loop that has one like `marker`, in order."""
    labels = {one.label: index for index, one in enumerate(code)}
    loops = []
    for end, instruction in enumerate(code):
        jump = JUMP.match(instruction.text)
        start = labels.get(jump[1], end) if jump else end
        if start >= end:  # only a jump backwards closes a loop
            continue
        body = code[start : end + 1]
        # Waits on a barrier are placed after the kernel's exit, and jump back into it.
        spans_the_exit = any(one.text == "EXIT" for one in body)
        if _count(marker, body) and not spans_the_exit:
            loops.append((start, end))

    def is_innermost(start: int, end: int) -> bool:
        inside = [(first, last) for first, last in loops if start <= first and last <= end]
        return inside == [(start, end)]

    return [code[start : end + 1] for start, end in loops if is_innermost(start, end)]


def _source_loops(ttir: str, marker: re.Pattern[str]) -> list[str]:
    """The same for the loops of Triton's first IR."""
    loops = [body for _, body in SOURCE_LOOP.findall(ttir) if marker.search(body)]

    def is_innermost(body: str) -> bool:
        return not any(other != body and other in body for other in loops)

    return list(filter(is_innermost, loops))


def _count(kind: re.Pattern[str], code: list[Instruction]) -> int:
    return sum(1 for one in code if kind.match(one.text))


def _instructions_per_flop(loop: _Loop) -> float:
    return len(loop.body) / _flops(loop.source)


def _flops(source: str) -> int:
    return sum(2 * _elements(left) * int(columns) for left, columns in SOURCE_DOT.findall(source))


def _bytes_loaded(source: str) -> int:
    loads = SOURCE_LOAD.findall(source)
    return sum(_elements(shape) * math.ceil(int(bits) / 8) for shape, bits in loads)


def _elements(shape: str) -> int:
    """Of a shape such as "128x64". A scalar's is empty."""
    return math.prod(map(int, shape.split("x"))) if shape else 1
