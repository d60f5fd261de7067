"""What a kernel costs on a GPU, as far as the compiler can tell. None of it needs a GPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kit import kernels
from kit.devices import DType
from kit.display.progress import progress
from kit.display.summaries import Tabulated
from kit.errors import KitError
from kit.kernels.launch import launch_settings, noting_edits, triton_internals
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import accepted, is_kernel, name_of
from kit.workbench.cases import Function
from kit.workbench.compiling import (
    GPUS,
    REGISTERS_PER_MULTIPROCESSOR,
    DoesNotCompile,
    Resources,
    Variant,
    assembly_of,
    check_targets,
    compile_launches,
    resources_of,
)
from kit.workbench.editor import edits_of
from kit.workbench.machine_code import InnerLoop, disassemble, inner_loop
from kit.workbench.source_lines import LineCount, count_by_line
from kit.workbench.timing import median_milliseconds, random_heads, rotary_tables
from kit.workbench.translated import as_attention, role_of

if TYPE_CHECKING:
    from triton import KernelInterface

TARGETS = ("sm_80", "sm_90")
REPORT_TOKENS = 256  # any length compiles to the same kernels
COUNTS = ("registers", "spill_bytes", "limit_kb", "async_copies", *InnerLoop._fields)


@dataclass(frozen=True, repr=False)
class CompileReport(Tabulated):
    """`table` has a row for each kernel and target, and `ptx[kernel, target]` is its assembly.

    A second variant of one kernel is called "name (2)", and `config` names each config of an
    autotuned one.

    `registers` and `spill_bytes` are per thread. `occupancy` is the share of a multiprocessor's
    warp slots that registers and shared memory let the kernel fill. `async_copies` counts
    instructions that load into shared memory in the background. On NVIDIA's GPUs, the last five
    columns count one iteration of the inner loop: its `loop_instructions`, the instructions
    `per_mflop` of matrix work, its `loop_spills`, its `waits` for wgmma, and the `loop_bytes` that
    it loads. They are a proxy for speed, and no measurement of it.

    `lines` splits the `instructions` of each kernel, and those `in_loop`, by the source line that
    they came from.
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
        second = table.filter(["config", *InnerLoop._fields])
        first = table.drop(columns=second.columns)
        second = second.dropna(axis="columns", how="all")
        if second.empty:
            return [first]
        return [first, second.astype("string").fillna("")]


def compile_report(
    fn: Function,
    *args: object,
    targets: str | Sequence[str] = TARGETS,
    tiles: Tiles | None = None,
    **kwargs: object,
) -> CompileReport:
    """Compile the Triton kernels that `fn(*args, **kwargs)` would launch, and report their costs.
    Nothing is run.

    Args:
        fn: A `@triton.jit` kernel, or any function that launches some. For a PyTorch `score_mod` or
            `mask_mod`, it is attention with that, on (q, k, v) or else as in `kernel_report`.
        *args: Its arguments. CPU tensors stand in for a GPU's: only their dtypes, shapes and
            strides matter.
        targets: One or more GPUs, such as "sm_90" or "gfx942".
        tiles: Tiles for the kit's attention kernels, in place of the table's.
        **kwargs: The keywords of `fn`.

    Returns:
        A `CompileReport`, with a `table` of costs, the `ptx`, and the costs of source `lines`.

    Example:
        >>> x, angles = torch.randn(1, 8, 256, 64), torch.randn(1, 256, 32)
        >>> cos, sin = angles.cos(), angles.sin()
        >>> report = kit.workbench.compile_report(kit.kernels.rope, x, cos, sin, targets="sm_90")
        >>> report.table[["kernel", "registers", "spill_bytes"]]
    """
    if len(args) in (0, 3) and not kwargs and role_of(fn) is not None:
        fn = as_attention(fn) if args else _two_steps(as_attention(fn), options={})
    call = partial(_on_triton(fn), *args, **kwargs)
    rows = []
    ptx = {}
    lines = []
    with noting_edits() as edits:
        for target in check_targets(targets):
            for name, variant in compile_launches(call, target, tiles, name_of(fn)).items():
                resources, loop, line_counts = _costs(variant, target)
                rows.append((name, target, variant.launch.config, *resources, *loop))
                ptx[name, target] = assembly_of(variant.compiled, target)
                lines += [(name, target, *line) for line in line_counts]

    columns = ["kernel", "target", "config", *Resources._fields, *InnerLoop._fields]
    table = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(InnerLoop._fields, "Int64"))
    if not table["config"].any():
        table = table.drop(columns="config")
    by_line = pd.DataFrame(lines, columns=["kernel", "target", *LineCount._fields])
    return CompileReport(table, ptx, by_line, sorted(edits))


def _costs(variant: Variant, target: str) -> tuple[Resources, InnerLoop, list[LineCount]]:
    launch, compiled = variant
    if target not in GPUS:  # only NVIDIA's machine code is read
        return resources_of(compiled, target, usage=""), InnerLoop(), []
    code = disassemble(compiled)
    loop, body = inner_loop(compiled, code.instructions)
    lines = count_by_line(launch, code.instructions, body)
    return resources_of(compiled, target, code.usage), loop, lines


def kernel_report(
    fn: Function = kernels.attention,
    *,
    head_dim: int = 128,
    dtype: DType = torch.bfloat16,
    backward: bool = False,
    targets: str | Sequence[str] = TARGETS,
    **options: object,
) -> CompileReport:
    """Run `compile_report` on a prefill and a decode step, with 32 query heads, 8 KV heads and
    fused RoPE.

    Args:
        fn: A function with the signature of `kernels.attention`, or a PyTorch `score_mod` or
            `mask_mod`.
        head_dim: The size of a head.
        dtype: The dtype of q, k and v.
        backward: Whether to compile the backward kernels too.
        targets: One or more GPUs, such as "sm_90".
        **options: Keywords for `fn`, such as `window`.

    Example:
        >>> report = kit.workbench.kernel_report(targets="sm_90")
        >>> report.table["kernel"].tolist()
        ['decode', 'merge', 'prefill']
    """
    steps = _two_steps(as_attention(fn), options, head_dim, dtype, backward)
    return compile_report(steps, targets=targets)


def _two_steps(
    fn: Function,
    options: Mapping[str, object],
    head_dim: int = 128,
    dtype: DType = torch.bfloat16,
    backward: bool = False,
) -> Function:
    q, k, v = random_heads(REPORT_TOKENS, head_dim=head_dim, dtype=dtype, device="cpu")
    cos, sin = rotary_tables(REPORT_TOKENS, head_dim // 2, dtype=q.dtype, device="cpu")
    attend = _on_triton(fn)

    def step(rows: slice, training: bool) -> None:
        queries = q[:, :, rows].requires_grad_(training)
        tables = {"cos": cos[:, rows], "sin": sin[:, rows]} if accepted(fn, ["cos"]) else {}
        with torch.set_grad_enabled(training):
            outs = tree_leaves(attend(queries, k, v, **{**tables, **options}))
        if training:
            torch.autograd.backward(outs, [torch.empty_like(out) for out in outs])

    def decode_and_prefill() -> None:
        step(slice(-1, None), training=False)
        step(slice(None), training=backward)

    decode_and_prefill.__name__ = name_of(fn)  # for the message if it launches nothing
    return decode_and_prefill


def sweep_tiles(
    fn: Function, *args: object, tiles: Iterable[Tiles], target: str = "sm_90", **kwargs: object
) -> pd.DataFrame:
    """Run `compile_report` with each of `tiles`, on a function that calls the kit's attention
    kernels.

    Args:
        fn: `kernels.attention`, an edit of it, or a function that calls one of those.
        *args: Its arguments.
        tiles: The `Tiles` to try.
        target: The GPU to compile for.
        **kwargs: The keywords of `fn`.

    Returns:
        A row for each choice of tiles and each kernel. Tiles that do not fit, compile or run have
        `fits` False and the reason in `error`. With `args` on a GPU, `ms` is the time of the whole
        call there.

    Example:
        >>> q, k, v = kit.workbench.random_heads(64, head_dim=64)
        >>> tiles = [kit.workbench.Tiles(64, 32, 4), kit.workbench.Tiles(64, 32, 8)]
        >>> table = kit.workbench.sweep_tiles(
        ...     kit.kernels.attention, q, k, v, tiles=tiles, target="sm_80"
        ... )
        >>> table[["warps", "registers", "per_mflop"]]
    """
    (target,) = check_targets(target)
    candidates = [tiles] if isinstance(tiles, Tiles) else list(tiles)
    if not all(isinstance(candidate, Tiles) for candidate in candidates):
        raise KitError(
            "tiles must be a list of workbench.Tiles(queries, keys, warps, stages); "
            f"got {candidates}."
        )
    edits = edits_of(fn)
    if edits and edits.tiles:
        raise KitError(
            f"{name_of(fn)} has tiles of its own. To sweep them, make it without tiles=."
        )

    rows = []
    for candidate in progress(candidates, desc="compiling"):
        kernel_rows = _try_tiles(fn, args, kwargs, candidate, target).to_dict("records")
        rows += [vars(candidate) | row for row in kernel_rows]
    table = pd.DataFrame(rows)
    table = table.astype({name: "Int64" for name in COUNTS if name in table})
    if "error" in table:
        table["error"] = table.pop("error").fillna("")  # as the last column
    return table


def _try_tiles(
    fn: Function, args: Sequence[object], kwargs: Mapping[str, object], tiles: Tiles, target: str
) -> pd.DataFrame:
    # The compiler would take minutes to come to the same verdict.
    if tiles.queries * tiles.keys >= REGISTERS_PER_MULTIPROCESSOR:
        return _misfit("The tile of scores alone would fill a multiprocessor's registers.")
    try:
        report = compile_report(fn, *args, targets=target, tiles=tiles, **kwargs)
    except DoesNotCompile as error:
        return _misfit(str(error))

    table = report.table.drop(columns="target")
    too_large = ~table["fits"]
    if too_large.any():
        table.loc[too_large, "error"] = f"It needs more shared or tensor memory than {target} has."
    elif args and isinstance(args[0], Tensor) and args[0].is_cuda:
        call = partial(_on_triton(fn), *args, **kwargs)
        try:
            with launch_settings(tiles=tiles):
                table["ms"] = median_milliseconds(call, args[0].device)
        except triton_internals().OutOfResources as error:  # this GPU is smaller than `target`
            table = table.assign(fits=False, error=str(error))
    return table


def _misfit(reason: str) -> pd.DataFrame:
    return pd.DataFrame([{"fits": False, "error": reason}])


def _on_triton(function: Function) -> Function:
    """`function` as a call that launches Triton kernels, even on CPU tensors."""
    if is_kernel(function):
        kernel: KernelInterface = function
        return kernel[(1,)]
    if getattr(function, "func", function) in (kernels.attention, kernels.rope):
        return partial(function, backend="triton")
    return function
