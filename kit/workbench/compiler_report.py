"""What a kernel costs on a chip, as far as the compiler can tell. None of it needs a GPU."""

import math
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch

from kit import kernels
from kit.display import Tabulated, progress
from kit.errors import KitError, as_list
from kit.kernels.launch import launch_settings, triton_internals
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import accepted, name_of
from kit.workbench.inputs import random_heads, rotary_tables
from kit.workbench.timing import median_milliseconds


class Chip(NamedTuple):
    shared_kb: int  # to one block
    warps: int  # resident on one multiprocessor


CHIPS = {
    "sm_75": Chip(64, 32),  # T4
    "sm_80": Chip(163, 64),  # A100
    "sm_86": Chip(99, 48),  # A10, RTX 30
    "sm_87": Chip(163, 48),  # Jetson Orin
    "sm_89": Chip(99, 48),  # L4, L40, RTX 40
    "sm_90": Chip(227, 64),  # H100
    "sm_100": Chip(227, 64),  # B200
    "sm_103": Chip(227, 64),  # B300
    "sm_120": Chip(99, 48),  # RTX 50
    "sm_121": Chip(99, 48),  # GB10
}
AMD_SHARED_KB = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64}
REGISTERS_PER_MULTIPROCESSOR = 65_536
MATRIX_INSTRUCTIONS = ("tcgen05.mma", "wgmma.mma_async", "mma.sync", "v_mfma", "v_wmma")
TARGETS = ("sm_80", "sm_90")


@dataclass(frozen=True, repr=False)
class CompileReport(Tabulated):
    """`table` has a row for each kernel and target, and `ptx[kernel, target]` is its assembly.

    A second variant of one kernel is called "name (2)".

    `registers` and `spill_bytes` are per thread. `occupancy` is the share of a multiprocessor's warp slots
    that registers and shared memory let the kernel fill. `async_copies` counts instructions that load into
    shared memory in the background.
    """

    table: pd.DataFrame
    ptx: dict[tuple[str, str], str] = field(default_factory=dict)


def compile_report(
    fn: Any, *args: Any, targets: str | Sequence[str] = TARGETS, tiles: Tiles | None = None, **kwargs: Any
) -> CompileReport:
    """Compile, without running, what `fn(*args, **kwargs)` would launch.

    `fn` is a `@triton.jit` kernel or any function that launches some. CPU tensors stand in for a GPU's:
    only their dtypes, shapes and strides matter. `tiles` replaces the table's in the kit's attention launchers.
    """
    internals = triton_internals()
    rows, ptx = [], {}
    for target in _check_targets(targets):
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
                raise KitError(f"{name} does not compile for {target}: {_root_cause(error)}") from error
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                variants[name] += 1
                name += f" ({variants[name]})" if variants[name] > 1 else ""
                ptx[name, target] = compiled.asm["ptx" if target.startswith("sm_") else "amdgcn"]
                rows.append({"kernel": name, "target": target} | _resources(compiled, target, ptx[name, target]))
    return CompileReport(pd.DataFrame(rows), ptx)


def kernel_report(
    fn: Callable[..., torch.Tensor] = kernels.attention,
    *,
    head_dim: int = 128,
    dtype: Any = torch.bfloat16,
    backward: bool = False,
    targets: str | Sequence[str] = TARGETS,
    **options: Any,
) -> CompileReport:
    """`compile_report` of a prefill and a decode step, with 32 query and 8 KV heads and Q's rotation fused.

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
                out.backward(torch.empty_like(out))

    steps.__name__ = name_of(fn)
    return compile_report(steps, targets=targets)


def sweep_tiles(
    fn: Callable[..., Any], *args: Any, tiles: Iterable[Tiles], target: str = "sm_90", **kwargs: Any
) -> pd.DataFrame:
    """`compile_report` for each of `tiles`, on a function that goes through the kit's attention launchers.

    With `args` on a GPU, `ms` is the time of the whole call there. Tiles that fail have the reason in `error`.
    """
    (target,) = _check_targets(target)
    rows = []
    for candidate in progress(list(tiles), desc="compiling"):
        try:
            table = compile_report(fn, *args, targets=target, tiles=candidate, **kwargs).table
            if args[0].is_cuda and table["fits"].all():
                with launch_settings(tiles=candidate):
                    table["ms"] = median_milliseconds(lambda: _on_triton(fn)(*args, **kwargs), args[0].device)
            rows += [vars(candidate) | row for row in table.drop(columns="target").to_dict("records")]
        except KitError as error:
            if error.__cause__ is None:  # a bad argument, and not the compiler's verdict on these tiles
                raise
            rows.append(vars(candidate) | {"error": str(error)})
    return pd.DataFrame(rows)


def _check_targets(targets: str | Sequence[str]) -> list[str]:
    targets = as_list(targets)
    # LLVM ends the process on a chip that it does not know, so the name is checked here.
    known = [*CHIPS, *AMD_SHARED_KB]
    for target in targets:
        if target not in known:
            raise KitError(f"{target!r} is not a known target. They are {', '.join(known)}.")
    return targets


def _on_triton(function: Any) -> Callable[..., Any]:
    """`function` as a call that launches Triton kernels, even on CPU tensors."""
    if hasattr(function, "run") and hasattr(function, "__getitem__"):
        return function[(1,)]
    if getattr(function, "func", function) in (kernels.attention, kernels.rope):
        return lambda *args, **kwargs: function(*args, **{"backend": "triton"} | kwargs)
    return function


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each device function on the way to it."""
    while isinstance(error.__cause__, type(error)):
        error = error.__cause__
    return str(error)


def _resources(compiled: Any, target: str, assembly: str) -> dict[str, Any]:
    shared, chip = compiled.metadata.shared, CHIPS.get(target)
    if target.startswith("sm_"):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton_internals().cuobjdump(), "-res-usage", cubin.name], text=True)
        registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
    else:
        registers = _number(r"\.vgpr_count:\s*(\d+)", assembly)
        spills = _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    limit_kb = chip.shared_kb if chip else AMD_SHARED_KB[target]
    matrix = next((name for name in MATRIX_INSTRUCTIONS if name in assembly), "none")
    return {
        "registers": registers,
        "spill_bytes": spills,
        "shared_kb": round(shared / 1024, 1),
        "limit_kb": limit_kb,
        "fits": shared <= limit_kb * 1024,
        "occupancy": chip and occupancy(chip, registers, shared, compiled.metadata.num_warps),
        "matrix": matrix.removesuffix(".mma_async"),
        "async_copies": len(re.findall(r"cp\.async\.(?:c[ag]|bulk\.tensor)", assembly)),
    }


def occupancy(chip: Chip, registers: int, shared: int, warps: int) -> float:
    """A warp's registers come in lots of 256, and the driver keeps 1 KB of shared memory for each block."""
    by_registers = REGISTERS_PER_MULTIPROCESSOR // (math.ceil(registers * 32 / 256) * 256) // warps
    by_shared = (chip.shared_kb + 1) * 1024 // (shared + 1024)
    return min(by_registers, by_shared, chip.warps // warps) * warps / chip.warps


def _number(pattern: str, text: str) -> int:
    if (match := re.search(pattern, text)) is None:
        raise KitError(f"The compiler's output has no {pattern!r}. This version of Triton is not supported.")
    return int(match[1])
