"""What a kernel costs on a GPU, as far as the compiler can tell. None of it needs a GPU.

The inner loop is counted in the machine code (SASS). The counts are static: both sides of a branch inside a loop are
counted. They are a proxy for speed, not a time.
"""

import math
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.utils._pytree import tree_map

from kit import kernels
from kit.devices import DType
from kit.display import Tabulated, progress
from kit.errors import KitError, as_list
from kit.kernels.launch import launch_settings, triton_internals
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import accepted, name_of
from kit.workbench.source_lines import explain_compile_error
from kit.workbench.timing import median_milliseconds, random_heads, rotary_tables

AMD_SHARED_KB = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64}
REGISTERS_PER_MULTIPROCESSOR = 65_536
TENSOR_MEMORY_COLUMNS = 512  # on Blackwell
MATRIX_INSTRUCTIONS = ("tcgen05.mma", "wgmma.mma_async", "mma.sync", "v_mfma", "v_wmma")
TARGETS = ("sm_80", "sm_90")
MATRIX = re.compile(r"HMMA|HGMMA|UTC\w*MMA")
SPILL = re.compile(r"LDL|STL")
WGMMA_WAIT = re.compile(r"WARPGROUP\.DEPBAR")


class InnerLoop(NamedTuple):
    """One iteration of the leanest loop that has matrix products. In attention, that is the loop with no mask."""

    loop_instructions: int  # for one warp
    per_mflop: int  # for all warps, over the MFLOP that the source asks for, so that repeated products count as cost
    loop_spills: int  # loads and stores of spilled registers
    waits: int  # for wgmma results


COUNTS = ("registers", "spill_bytes", "limit_kb", "async_copies", *InnerLoop._fields)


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


class DoesNotCompile(KitError):
    """The compiler's verdict on a kernel, as opposed to a bad argument."""


@dataclass(frozen=True, repr=False)
class CompileReport(Tabulated):
    """`table` has a row for each kernel and target, and `ptx[kernel, target]` is its assembly.

    A second variant of one kernel is called "name (2)".

    `registers` and `spill_bytes` are per thread. `occupancy` is the share of a multiprocessor's warp slots
    that registers and shared memory let the kernel fill. `async_copies` counts instructions that load into
    shared memory in the background. The last four columns count one iteration of the inner loop's machine code, on
    NVIDIA's GPUs: its `loop_instructions`, the instructions `per_mflop` of matrix work, its `loop_spills`, and its
    `waits` for wgmma. They are a proxy for speed, and no measurement of it.
    """

    table: pd.DataFrame
    ptx: dict[tuple[str, str], str] = field(default_factory=dict)


def compile_report(
    fn: Callable[..., object],
    *args: object,
    targets: str | Sequence[str] = TARGETS,
    tiles: Tiles | None = None,
    **kwargs: object,
) -> CompileReport:
    """Compile the Triton kernels that `fn(*args, **kwargs)` would launch, and report their costs. Nothing is run.

    `fn` is a `@triton.jit` kernel or any function that launches some. CPU tensors stand in for a GPU's:
    only their dtypes, shapes and strides matter. `tiles` replaces the table's in the kit's attention launchers.
    """
    internals = triton_internals()
    rows, ptx = [], {}
    for target in check_targets(targets):
        with internals.recording() as launches, launch_settings(target=target, tiles=tiles):
            _on_triton(fn)(*args, **kwargs)
        if not launches:
            raise KitError(f"{name_of(fn)} launched no Triton kernel, so there is nothing to compile.")
        seen, variants = set(), Counter[str]()
        for launch in launches:
            name = launch.kernel.__name__.removesuffix("_kernel")
            try:
                compiled = internals.compile_launch(launch, target)
            except Exception as error:
                reason = explain_compile_error(error, launch)
                raise DoesNotCompile(f"{name} does not compile for {target}: {reason}") from error
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                variants[name] += 1
                name += f" ({variants[name]})" if variants[name] > 1 else ""
                ptx[name, target] = compiled.asm["ptx" if target.startswith("sm_") else "amdgcn"]
                rows.append({"kernel": name, "target": target} | _resources(compiled, target, ptx[name, target]))
    return CompileReport(pd.DataFrame(rows).astype(dict.fromkeys(InnerLoop._fields, "Int64")), ptx)


def kernel_report(
    fn: Callable[..., torch.Tensor] = kernels.attention,
    *,
    head_dim: int = 128,
    dtype: DType = torch.bfloat16,
    backward: bool = False,
    targets: str | Sequence[str] = TARGETS,
    **options: object,
) -> CompileReport:
    """Run `compile_report` on a prefill and a decode step, with 32 query heads, 8 KV heads and fused RoPE.

    `options`, such as `window`, go to `fn`, which has the signature of `kernels.attention`.
    """
    q, k, v = random_heads(256, head_dim=head_dim, dtype=dtype, device="cpu")
    cos, sin = rotary_tables(256, head_dim // 2, dtype=q.dtype, device="cpu")
    function = _on_triton(fn)

    def steps() -> None:
        for rows, training in ((slice(-1, None), False), (slice(None), backward)):
            tables = {"cos": cos[:, rows], "sin": sin[:, rows]} if accepted(fn, ["cos"]) else {}
            with torch.set_grad_enabled(training):
                out = function(q[:, :, rows].requires_grad_(training), k, v, **tables | options)
            if training:
                torch.autograd.backward(out, tree_map(torch.empty_like, out))

    steps.__name__ = name_of(fn)
    return compile_report(steps, targets=targets)


def sweep_tiles(
    fn: Callable[..., object], *args: object, tiles: Iterable[Tiles], target: str = "sm_90", **kwargs: object
) -> pd.DataFrame:
    """Run `compile_report` with each of `tiles`, on a function that calls the kit's attention kernels.

    With `args` on a GPU, `ms` is the time of the whole call there. Tiles that do not fit, compile or run are listed
    with `fits` False and the reason in `error`.
    """
    (target,) = check_targets(target)
    candidates = [tiles] if isinstance(tiles, Tiles) else list(tiles)
    if not all(isinstance(candidate, Tiles) for candidate in candidates):
        raise KitError(f"tiles must be a list of workbench.Tiles(queries, keys, warps, stages); got {candidates}.")
    if getattr(getattr(getattr(fn, "func", fn), "edits", None), "tiles", None):
        raise KitError(f"{name_of(fn)} has tiles of its own. To sweep them, make it without tiles=.")
    rows = [
        vars(candidate) | row
        for candidate in progress(candidates, desc="compiling")
        for row in _try_tiles(fn, args, kwargs, candidate, target)
    ]
    table = pd.DataFrame(rows)
    table = table.astype({name: "Int64" for name in COUNTS if name in table})
    return table.assign(error=table.pop("error").fillna("")) if "error" in table else table


def _try_tiles(
    fn: Callable[..., object], args: Sequence[Any], kwargs: dict[str, object], tiles: Tiles, target: str
) -> list[dict[object, object]]:
    if tiles.queries * tiles.keys >= REGISTERS_PER_MULTIPROCESSOR:  # the compiler would take minutes to agree
        return [{"fits": False, "error": "The tile of scores alone would fill a multiprocessor's registers."}]
    try:
        table = compile_report(fn, *args, targets=target, tiles=tiles, **kwargs).table.drop(columns="target")
    except DoesNotCompile as error:
        return [{"fits": False, "error": str(error)}]
    if not table["fits"].all():
        table.loc[~table["fits"], "error"] = f"It needs more shared or tensor memory than {target} has."
    elif args and getattr(args[0], "is_cuda", False):
        try:
            with launch_settings(tiles=tiles):
                table["ms"] = median_milliseconds(lambda: _on_triton(fn)(*args, **kwargs), args[0].device)
        except triton_internals().OutOfResources as error:  # this GPU is smaller than `target`
            table = table.assign(fits=False, error=str(error))
    return table.to_dict("records")


def check_targets(targets: str | Sequence[str]) -> list[str]:
    targets = as_list(targets)
    # LLVM ends the process on a GPU that it does not know, so the name is checked here.
    known = [*GPUS, *AMD_SHARED_KB]
    for target in targets:
        if target not in known:
            raise KitError(f"{target!r} is not a known target. They are {', '.join(known)}.")
    return targets


def _on_triton(function: Callable[..., object]) -> Callable[..., Any]:
    """`function` as a call that launches Triton kernels, even on CPU tensors."""
    if hasattr(function, "run") and hasattr(function, "__getitem__"):
        return function[(1,)]
    if getattr(function, "func", function) in (kernels.attention, kernels.rope):
        return lambda *args, **kwargs: function(*args, **{"backend": "triton"} | kwargs)
    return function


def _resources(compiled: Any, target: str, assembly: str) -> dict[str, object]:
    shared, gpu, loop = compiled.metadata.shared, GPUS.get(target), None
    if target.startswith("sm_"):
        sass = disassemble(compiled)
        registers, spills, loop = _number(r"REG:(\d+)", sass), _number(r"STACK:(\d+)", sass), inner_loop(compiled, sass)
    else:
        registers = _number(r"\.vgpr_count:\s*(\d+)", assembly)
        spills = _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    limit_kb = gpu.shared_kb if gpu else AMD_SHARED_KB[target]
    matrix = next((name for name in MATRIX_INSTRUCTIONS if name in assembly), "none")
    return {
        "registers": registers,
        "spill_bytes": spills,
        "shared_kb": round(shared / 1024, 1),
        "limit_kb": limit_kb,
        "fits": shared <= limit_kb * 1024
        and (getattr(compiled.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS,
        "occupancy": gpu and occupancy(gpu, registers, shared, compiled.metadata.num_warps),
        "matrix": matrix.removesuffix(".mma_async"),
        "async_copies": len(re.findall(r"cp\.async\.(?:c[ag]|bulk\.tensor)", assembly)),
        **(loop._asdict() if loop else dict.fromkeys(InnerLoop._fields)),
    }


def occupancy(gpu: Gpu, registers: int, shared: int, warps: int) -> float:
    """A warp's registers come in lots of 256, and the driver keeps 1 KB of shared memory for each block."""
    by_registers = REGISTERS_PER_MULTIPROCESSOR // (math.ceil(registers * 32 / 256) * 256) // warps
    by_shared = (gpu.shared_kb + 1) * 1024 // (shared + 1024)
    return min(by_registers, by_shared, gpu.warps // warps) * warps / gpu.warps


def _number(pattern: str, text: str) -> int:
    if (match := re.search(pattern, text)) is None:
        raise KitError(f"The compiler's output has no {pattern!r}. This version of Triton is not supported.")
    return int(match[1])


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
