"""What a kernel costs on a GPU, as far as the compiler can tell. None of it needs a GPU."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.utils._pytree import tree_map

from kit import kernels
from kit.devices import DType
from kit.display.progress import progress
from kit.display.summaries import Tabulated
from kit.errors import KitError, as_list
from kit.kernels.launch import launch_settings, noting_edits, triton_internals
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import accepted, is_kernel, name_of
from kit.workbench.editor import edits_of
from kit.workbench.machine_code import InnerLoop, MachineCode, disassemble, inner_loop
from kit.workbench.source_lines import LINE_COLUMNS, count_by_line, explain_compile_error
from kit.workbench.timing import median_milliseconds, random_heads, rotary_tables

AMD_SHARED_KB = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64}
REGISTERS_PER_MULTIPROCESSOR = 65_536
TENSOR_MEMORY_COLUMNS = 512  # on Blackwell
MATRIX_INSTRUCTIONS = ("tcgen05.mma", "wgmma.mma_async", "mma.sync", "v_mfma", "v_wmma")
TARGETS = ("sm_80", "sm_90")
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

    A second variant of one kernel is called "name (2)", and `config` names each config of an autotuned one.

    `registers` and `spill_bytes` are per thread. `occupancy` is the share of a multiprocessor's warp slots
    that registers and shared memory let the kernel fill. `async_copies` counts instructions that load into
    shared memory in the background. On NVIDIA's GPUs, the last five columns count one iteration of the inner loop:
    its `loop_instructions`, the instructions `per_mflop` of matrix work, its `loop_spills`, its `waits` for wgmma, and
    the `loop_bytes` that it loads. They are a proxy for speed, and no measurement of it.

    `lines` splits the `instructions` of each kernel, and those `in_loop`, by the source line that they came from.
    """

    table: pd.DataFrame
    ptx: dict[tuple[str, str], str] = field(default_factory=dict)
    lines: pd.DataFrame = field(default_factory=pd.DataFrame)
    edits: Sequence[str] = ()

    def _caption(self) -> str:
        return f"With your edits of {', '.join(self.edits)}." if self.edits else ""

    def _tables(self) -> list[pd.DataFrame]:
        """One table would be too wide for a notebook."""
        table = self.table.set_index(["kernel", "target"])
        last = [
            name
            for name in ("config", *InnerLoop._fields)
            if name in table and table[name].notna().any()
        ]
        return [
            table.drop(columns=["config", *InnerLoop._fields], errors="ignore"),
            *([table[last].astype("string").fillna("")] if last else []),
        ]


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
    call = partial(_on_triton(fn), *args, **kwargs)
    rows, ptx, lines = [], {}, []
    with noting_edits() as edits:
        for target in check_targets(targets):
            for name, (launch, compiled) in compile_launches(
                call, target, tiles, name_of(fn)
            ).items():
                ptx[name, target] = assembly = compiled.asm["ptx" if target in GPUS else "amdgcn"]
                code = disassemble(compiled) if target in GPUS else None
                loop, body = inner_loop(compiled, code) if code else (InnerLoop(), [])
                row = {"kernel": name, "target": target}
                resources = _resources(compiled, target, assembly, code)
                rows.append(row | {"config": launch.config} | resources | loop._asdict())
                lines += (
                    [row | line for line in count_by_line(launch, code.instructions, body)]
                    if code
                    else []
                )
    table = pd.DataFrame(rows).astype(dict.fromkeys(InnerLoop._fields, "Int64"))
    table = table if table["config"].any() else table.drop(columns="config")
    return CompileReport(
        table, ptx, pd.DataFrame(lines, columns=["kernel", "target", *LINE_COLUMNS]), sorted(edits)
    )


def compile_launches(
    call: Callable[[], object], target: str, tiles: Tiles | None, caller: str = "It"
) -> dict[str, tuple[Any, Any]]:
    """Each distinct launch that `call` makes, with its compiled kernel, by the name that a report gives it."""
    with triton_internals().recording() as launches, launch_settings(target=target, tiles=tiles):
        call()
    if not launches:
        raise KitError(f"{caller} launched no Triton kernel, so there is nothing to compile.")
    found: dict[str, tuple[Any, Any]] = {}
    variants = Counter[str]()
    for launch in launches:
        name = launch.kernel.__name__.removesuffix("_kernel")
        try:
            compiled = triton_internals().compile_launch(launch, target)
        except Exception as error:
            which, reason = (
                f" with {launch.config}" if launch.config else "",
                explain_compile_error(error, launch),
            )
            raise DoesNotCompile(
                f"{name} does not compile for {target}{which}: {reason}"
            ) from error
        if all(compiled.hash != other.hash for _, other in found.values()):
            variants[name] += 1
            found[f"{name} ({variants[name]})" if variants[name] > 1 else name] = launch, compiled
    return found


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

    `options`, such as `window`, go to `fn`, which has the signature of `kernels.attention`. `backward=True` compiles
    the backward kernels too.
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
    fn: Callable[..., object],
    *args: object,
    tiles: Iterable[Tiles],
    target: str = "sm_90",
    **kwargs: object,
) -> pd.DataFrame:
    """Run `compile_report` with each of `tiles`, on a function that calls the kit's attention kernels.

    With `args` on a GPU, `ms` is the time of the whole call there. Tiles that do not fit, compile or run are listed
    with `fits` False and the reason in `error`.
    """
    (target,) = check_targets(target)
    candidates = [tiles] if isinstance(tiles, Tiles) else list(tiles)
    if not all(isinstance(candidate, Tiles) for candidate in candidates):
        raise KitError(
            f"tiles must be a list of workbench.Tiles(queries, keys, warps, stages); got {candidates}."
        )
    if (edits := edits_of(fn)) and edits.tiles:
        raise KitError(
            f"{name_of(fn)} has tiles of its own. To sweep them, make it without tiles=."
        )
    rows = [
        vars(candidate) | row
        for candidate in progress(candidates, desc="compiling")
        for row in _try_tiles(fn, args, kwargs, candidate, target)
    ]
    table = pd.DataFrame(rows)
    table = table.astype({name: "Int64" for name in COUNTS if name in table})
    return table.assign(error=table.pop("error").fillna("")) if "error" in table else table


def _try_tiles(
    fn: Callable[..., object],
    args: Sequence[Any],
    kwargs: dict[str, object],
    tiles: Tiles,
    target: str,
) -> list[dict[object, object]]:
    if (
        tiles.queries * tiles.keys >= REGISTERS_PER_MULTIPROCESSOR
    ):  # the compiler would take minutes to agree
        return [
            {
                "fits": False,
                "error": "The tile of scores alone would fill a multiprocessor's registers.",
            }
        ]
    try:
        table = compile_report(fn, *args, targets=target, tiles=tiles, **kwargs).table.drop(
            columns="target"
        )
    except DoesNotCompile as error:
        return [{"fits": False, "error": str(error)}]
    if not table["fits"].all():
        table.loc[~table["fits"], "error"] = (
            f"It needs more shared or tensor memory than {target} has."
        )
    elif args and getattr(args[0], "is_cuda", False):
        try:
            with launch_settings(tiles=tiles):
                table["ms"] = median_milliseconds(
                    lambda: _on_triton(fn)(*args, **kwargs), args[0].device
                )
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


def _on_triton(function: Any) -> Callable[..., Any]:
    """`function` as a call that launches Triton kernels, even on CPU tensors."""
    if is_kernel(function):
        return function[(1,)]
    if getattr(function, "func", function) in (kernels.attention, kernels.rope):
        return lambda *args, **kwargs: function(*args, **{"backend": "triton"} | kwargs)
    return function


def _resources(
    compiled: Any, target: str, assembly: str, code: MachineCode | None
) -> dict[str, object]:
    shared, gpu = compiled.metadata.shared, GPUS.get(target)
    if code:
        registers, spills = _number(r"REG:(\d+)", code.usage), _number(r"STACK:(\d+)", code.usage)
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
    }


def occupancy(gpu: Gpu, registers: int, shared: int, warps: int) -> float:
    """A warp's registers come in lots of 256, and the driver keeps 1 KB of shared memory for each block."""
    by_registers = REGISTERS_PER_MULTIPROCESSOR // (math.ceil(registers * 32 / 256) * 256) // warps
    by_shared = (gpu.shared_kb + 1) * 1024 // (shared + 1024)
    return min(by_registers, by_shared, gpu.warps // warps) * warps / gpu.warps


def _number(pattern: str, text: str) -> int:
    if (match := re.search(pattern, text)) is None:
        raise KitError(
            f"The compiler's output has no {pattern!r}. This version of Triton is not supported."
        )
    return int(match[1])
