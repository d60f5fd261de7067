"""Compiling the kernels that a call launches for a named GPU, and the resources that they need."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kit.errors import KitError, as_list
from kit.kernels.launch import launch_settings, triton_internals
from kit.kernels.observer import Launch
from kit.kernels.tile_sizes import Tiles
from kit.workbench.source_lines import explain_compile_error, line_of_kernel

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


class Gpu(NamedTuple):
    shared_kb: int  # to one block
    warps: int  # resident on one multiprocessor


GPUS = {
    "sm_75": Gpu(64, 32),  # T4
    "sm_80": Gpu(163, 64),  # A100
    "sm_86": Gpu(99, 48),  # A10, RTX 30
    "sm_87": Gpu(163, 48),  # Jetson Orin
    "sm_89": Gpu(99, 48),  # L4, L40, RTX 40
    "sm_90": Gpu(227, 64),  # H100
    "sm_100": Gpu(227, 64),  # B200
    "sm_103": Gpu(227, 64),  # B300
    "sm_120": Gpu(99, 48),  # RTX 50
    "sm_121": Gpu(99, 48),  # GB10
}
AMD_SHARED_KB = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64}
REGISTERS_PER_MULTIPROCESSOR = 65_536
THREADS_PER_BLOCK = 1024
TENSOR_MEMORY_COLUMNS = 512  # on Blackwell
MATRIX_INSTRUCTIONS = ("tcgen05.mma", "wgmma.mma_async", "mma.sync", "v_mfma", "v_wmma")
ASYNC_COPY = re.compile(r"cp\.async\.(?:c[ag]|bulk\.tensor)")


class DoesNotCompile(KitError):
    """The compiler's verdict on a kernel, as opposed to a bad argument."""

    @property
    def rules_out_config(self) -> bool:
        """Whether an autotuner would go on to its next config."""
        return triton_internals().rules_out_config(self.__cause__)


class DoesNotFit(DoesNotCompile):
    """The kernel compiles, but needs more than the GPU has."""

    rules_out_config = True


class Variant(NamedTuple):
    """One launch, and the kernel that it compiles to."""

    launch: Launch
    compiled: "CompiledKernel"


class Resources(NamedTuple):
    """The columns of that name in a `CompileReport`."""

    registers: int
    spill_bytes: int
    shared_kb: float
    limit_kb: int
    fits: bool
    occupancy: float | None
    matrix: str
    async_copies: int


def check_targets(targets: str | Sequence[str]) -> list[str]:
    """LLVM ends the process on a GPU that it does not know, so the names are checked first."""
    targets = as_list(targets)
    known = [*GPUS, *AMD_SHARED_KB]
    for target in targets:
        if target not in known:
            raise KitError(f"{target!r} is not a known target. They are {', '.join(known)}.")
    return targets


def compile_launches(
    call: Callable[[], object], target: str, tiles: Tiles | None, caller: str = "It"
) -> dict[str, Variant]:
    """Each distinct kernel that `call` launches, by the name that a report gives it."""
    recording = triton_internals().recording(target)
    with recording as launches, launch_settings(target=target, tiles=tiles):
        call()
    if not launches:
        raise KitError(f"{caller} launched no Triton kernel, so there is nothing to compile.")

    variants: dict[str, Variant] = {}
    counts = Counter[str]()
    for launch in launches:
        name = _name_of(launch)
        try:
            compiled = compile_one(launch, target)
        except DoesNotCompile as error:
            is_last_chance = launch is launches[-1] and not variants
            if launch.config and error.rules_out_config and not is_last_chance:
                continue
            raise
        if any(compiled.hash == earlier.compiled.hash for earlier in variants.values()):
            continue
        counts[name] += 1
        label = name if counts[name] == 1 else f"{name} ({counts[name]})"
        variants[label] = Variant(launch, compiled)
    return variants


def _name_of(launch: Launch) -> str:
    return launch.kernel.__name__.removesuffix("_kernel")


def compile_one(launch: Launch, target: str) -> "CompiledKernel":
    try:
        return triton_internals().compile_launch(launch, target)
    except Exception as error:
        config = f" with {launch.config}" if launch.config else ""
        reason = explain_compile_error(error, launch)
        message = f"{_name_of(launch)} does not compile for {target}{config}: {reason}"
        raise DoesNotCompile(message) from error


def check_launchable(launch: Launch, compiled: "CompiledKernel", target: str) -> None:
    excess = _excess(compiled, target)
    if excess:
        raise DoesNotFit(
            f"{_name_of(launch)} cannot be launched on {target}: it needs {excess}. Use smaller "
            f"blocks, or fewer stages or warps.\n  at {line_of_kernel(launch)}"
        )


def _excess(compiled: "CompiledKernel", target: str) -> str:
    """What a block needs too much of, or ""."""
    metadata = compiled.metadata
    needs = {
        "KB of shared memory": (metadata.shared / 1024, _shared_kb(target)),
        "columns of tensor memory": (getattr(metadata, "tmem_size", 0) or 0, TENSOR_MEMORY_COLUMNS),
        "threads": (metadata.num_warps * metadata.target.warp_size, THREADS_PER_BLOCK),
    }
    for unit, (need, limit) in needs.items():
        if need > limit:
            return f"{math.ceil(need):,} {unit}, and the limit is {limit:,}"
    return ""


def _shared_kb(target: str) -> int:
    return GPUS[target].shared_kb if target in GPUS else AMD_SHARED_KB[target]


def assembly_of(compiled: "CompiledKernel", target: str) -> str:
    return compiled.asm["ptx" if target in GPUS else "amdgcn"]


def resources_of(compiled: "CompiledKernel", target: str, usage: str) -> Resources:
    """`usage` is what `disassemble` gives for NVIDIA's GPUs. AMD's assembly has the counts."""
    assembly = assembly_of(compiled, target)
    shared = compiled.metadata.shared
    if target in GPUS:
        registers = _number(r"REG:(\d+)", usage)
        spill_bytes = _number(r"STACK:(\d+)", usage)
        share = occupancy(GPUS[target], registers, shared, compiled.metadata.num_warps)
    else:
        registers = _number(r"\.vgpr_count:\s*(\d+)", assembly)
        spill_bytes = _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
        share = None

    matrix = next((name for name in MATRIX_INSTRUCTIONS if name in assembly), "none")
    return Resources(
        registers=registers,
        spill_bytes=spill_bytes,
        shared_kb=round(shared / 1024, 1),
        limit_kb=_shared_kb(target),
        fits=not _excess(compiled, target),
        occupancy=share,
        matrix=matrix.removesuffix(".mma_async"),
        async_copies=len(ASYNC_COPY.findall(assembly)),
    )


def occupancy(gpu: Gpu, registers: int, shared: int, warps: int) -> float:
    """The share of a multiprocessor's warp slots that blocks of this size can fill."""
    registers_per_warp = math.ceil(32 * registers / 256) * 256  # they come in lots of 256
    blocks_by_registers = REGISTERS_PER_MULTIPROCESSOR // registers_per_warp // warps
    # The driver keeps 1 KB of shared memory for each block.
    blocks_by_shared = (gpu.shared_kb + 1) * 1024 // (shared + 1024)
    blocks = min(blocks_by_registers, blocks_by_shared, gpu.warps // warps)
    return blocks * warps / gpu.warps


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise KitError(
            f"The compiler's output has no {pattern!r}. This version of Triton is not supported."
        )
    return int(match[1])
