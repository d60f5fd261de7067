"""On a CPU, right kernels pass a check, and those that are wrong only on a GPU fail it."""

import re
from functools import partial

import pytest
import torch

from kit import workbench

triton = pytest.importorskip("triton")
tl = triton.language
real = pytest.importorskip("tests.workbench.real_kernels")
on_cpu = partial(workbench.check, device="cpu")
uncompiled = partial(on_cpu, target=None)
HALF, BRAIN = torch.float16, torch.bfloat16


def randoms(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def assert_fails(check, cause, line):
    assert not check.passed
    assert re.search(cause, check.smallest.problem), check
    assert re.search(rf"at line \d+, in \w+: .*{re.escape(line)}", check.smallest.problem), check


GROUPS = [
    list(randoms((20, 16), (3, 16), dtype=HALF)),
    list(randoms((16, 16), (16, 16), dtype=HALF)),
]
RIGHT = {
    "matmul": (real.matmul, torch.matmul, randoms((37, 50), (50, 21), dtype=BRAIN)),
    "norm": (real.norm, real.plain_norm, randoms((5, 50), (50,), dtype=BRAIN)),
    "gated": (real.gated, real.plain_gated, randoms((5, 70), (5, 70), dtype=BRAIN)),
    "grouped": (real.grouped, real.plain_grouped, GROUPS),
    "attention": (real.attention, real.plain_attention, randoms(*[(40, 16)] * 3, dtype=BRAIN)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_real_kernel_passes(name):
    function, reference, case = RIGHT[name]
    check = on_cpu(function, reference, [case], gradients=name == "norm")
    assert check.passed, check
    assert check.compiled_for == "sm_90"
    doubt = {"matmul": "ragged edge", "norm": "one order", "attention": "set_allocator"}.get(name)
    assert all(doubt in text for text in check.unchecked) if doubt else not check.unchecked
    assert bool(doubt) == ("not checked" in repr(check))


@pytest.mark.parametrize(
    ("bug", "cause", "line"),
    [
        ("a lock each", "A race", "tl.store(d_weight"),
        ("no wait", "A race", "tl.store(d_weight"),
        ("early release", "A race", "tl.store(d_weight"),
        ("relaxed", "A race", "so_far = "),
        ("no release", "waits for a later one, or for ever", "atomic_cas"),
        ("strides", "incoming gradient is not contiguous", "incoming = "),
    ],
)
def test_a_wrong_backward_pass_fails(bug, cause, line):
    cases = [randoms((5, 50), (50,))]
    check = uncompiled(partial(real.norm, bug=bug), real.plain_norm, cases, gradients=True)
    assert_fails(check, cause, line)


def test_a_table_of_pointers_still_has_bounds():
    check = uncompiled(partial(real.grouped, bug=True), real.plain_grouped, [GROUPS])
    assert_fails(check, "reads outside its tensors", "left = ")


@triton.jit
def shared_kernel(x, out, HOW: tl.constexpr):
    columns = tl.arange(0, 8)
    program = tl.program_id(0)
    row = tl.load(x + program * 8 + columns)
    if HOW == "atomic":
        tl.atomic_add(out + columns, row)
    if HOW == "add":
        tl.store(out + columns, tl.load(out + columns) + row)
    if HOW == "last wins":
        tl.store(out + columns, row)
    if HOW == "first clears":
        tl.store(out + columns, 0.0, mask=program == 0)
        tl.atomic_add(out + columns, row)
    if HOW == "reads ahead":
        ahead = tl.load(out + (program + 1) % 4)
        tl.store(out + program, ahead + 1)
    if HOW == "bytes":
        tl.store(out.to(tl.pointer_type(tl.int8)) + 1, 7, mask=program == 3)
        tl.store(out + program, 1.0)
    if HOW == "lanes":
        tl.store(out + program + columns * 0, row)
    if HOW == "same value":
        rows = tl.load(x + tl.arange(0, 4)[:, None] * 8 + columns)
        tl.store(out + columns, tl.sum(rows, 0))
    if HOW == "last one sums":
        tl.store(out + 8 + program * 8 + columns, row)
        tl.debug_barrier()
        if tl.atomic_add(out.to(tl.pointer_type(tl.int32)) + 40, 1) == 3:
            rows = tl.load(out + 8 + tl.arange(0, 4)[:, None] * 8 + columns)
            tl.store(out + columns, tl.sum(rows, 0))


def check_column_sums(how, dtype=torch.float32):
    def column_sums(x):
        out = x.new_zeros(41)
        shared_kernel[(4,)](x, out, how)
        return out[:8]

    return uncompiled(column_sums, lambda x: x.sum(0), [randoms((4, 8), dtype=dtype)])


@pytest.mark.parametrize(
    "how", ["add", "last wins", "first clears", "reads ahead", "bytes", "lanes"]
)
def test_a_race_fails(how):
    assert_fails(check_column_sums(how), "A race", "out")


@pytest.mark.parametrize(
    ("how", "dtype", "doubt"),
    [
        ("atomic", BRAIN, "compile"),
        ("same value", torch.float32, "same value"),
        ("last one sums", torch.float32, "one order"),
    ],
)
def test_programs_may_share_memory_safely(how, dtype, doubt):
    check = check_column_sums(how, dtype)
    assert check.passed, check
    assert doubt in check.unchecked[0]


@triton.jit
def hinted_kernel(x, out, count, HOW: tl.constexpr):
    lanes = tl.arange(0, 16)
    cells = lanes
    if HOW == "scalar":
        cells += tl.multiple_of(count, 4) * 0
    if HOW == "pointer":
        x = tl.multiple_of(x + count, 16) - count
    if HOW == "block":
        cells = tl.multiple_of(lanes + count, 4) - count
    if HOW == "strided":
        cells = tl.max_contiguous(lanes * (1 + count % 4), 16) // (1 + count % 4)
    if HOW == "wrapped":
        cells = tl.max_contiguous(lanes % count, 16)
    if HOW == "constant":
        cells += tl.max_constancy(lanes // count, 4) * 0
    if HOW == "assumed":
        tl.assume(count % 4 == 0)
    tl.store(out + lanes, tl.load(x + cells))


@pytest.mark.parametrize(
    ("how", "hint"),
    [
        *((how, "multiple_of") for how in ("scalar", "pointer", "block")),
        *((how, "max_contiguous") for how in ("strided", "wrapped")),
        ("constant", "max_constancy"),
        ("assumed", "assume"),
    ],
)
def test_a_hint_fails_only_where_it_is_false(how, hint):
    def copy(x, count):
        out = torch.empty_like(x)
        hinted_kernel[(1,)](x, out, count, how)
        return out

    def reference(x, count):
        return x[torch.arange(16) % count] if how == "wrapped" else x

    assert uncompiled(copy, reference, [(*randoms(16), 8)]).passed
    assert_fails(uncompiled(copy, reference, [(*randoms(16), 7)]), hint, hint)


@triton.jit
def total_kernel(x, out, count, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + cells, mask=cells < count, other=0.0)))


def check_total(configs, check=uncompiled, **options):
    kernel = triton.autotune(configs, key=["count"], **options)(total_kernel)

    def total(x):
        out = x.new_zeros(1)
        kernel[lambda given: (triton.cdiv(len(x), given["BLOCK"]),)](x, out, len(x))
        return out

    return check(total, lambda x: x.sum(0, keepdim=True), [randoms(100)])


def test_autotuning_runs_a_kernel_again():
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    assert_fails(check_total(configs), "reset_to_zero", "atomic_add")
    assert check_total(configs[:1]).passed
    assert check_total(configs, reset_to_zero=["out"]).passed
    assert check_total(configs, restore_value=["out"]).passed


def test_a_config_that_cannot_launch_is_passed_over_unless_it_is_the_last():
    too_wide, fitting = (triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (64, 1))
    assert check_total([too_wide, fitting], on_cpu, reset_to_zero=["out"]).passed
    assert_fails(check_total([too_wide], on_cpu), "2,048 threads|compile", "def total_kernel")


def test_a_grid_has_limits():
    def total(x):
        out = x.new_zeros(1)
        total_kernel[(1, 65_536)](x, out, len(x), 32)
        return out

    check = uncompiled(total, lambda x: x.sum(0, keepdim=True), [randoms(9)])
    assert_fails(check, "65,536 programs on axis 1", "total_kernel[")


@triton.jit
def product_kernel(a, b, out, depth, TILE: tl.constexpr, PRECISION: tl.constexpr):
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, TILE):
        left = tl.load(a + down * depth + start + across)
        right = tl.load(b + (start + down) * TILE + across)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + down * TILE + across, total)


def product(a, b, precision=None, **options):
    out = a.new_empty(len(a), len(a))
    product_kernel[(1,)](a, b, out, len(b), len(a), precision, **options)
    return out


def test_an_fp32_dot_is_computed_in_tf32_unless_it_asks_for_more():
    cases = [randoms((16, 32), (32, 16))]
    assert_fails(uncompiled(product, torch.matmul, cases), "TF32", "tl.dot")
    assert uncompiled(partial(product, precision="ieee"), torch.matmul, cases).passed


def test_shared_memory_is_held_to_the_targets_limit():
    cases = [randoms((64, 128), (128, 64), dtype=HALF)]
    check = on_cpu(partial(product, num_stages=9), torch.matmul, cases, target="sm_86")
    assert_fails(check, "KB of shared memory, and the limit is 99", "def product_kernel")


@triton.jit
def reduce_kernel(x, out, count, HOW: tl.constexpr):
    lanes = tl.arange(0, 16)
    harmless = tl.load(x + lanes, mask=lanes < count)
    values = tl.load(x + lanes, mask=lanes < count)
    if HOW == "asm":
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    reduced = tl.max(values) if HOW == "max" else tl.sum(values)
    tl.store(out + lanes, harmless + reduced, mask=lanes < count)


def add_reduced(x, how):
    out = torch.empty_like(x)
    reduce_kernel[(1,)](x, out, len(x), how)
    return out


@pytest.mark.parametrize("how", ["sum", "max"])
def test_masked_lanes_that_reach_the_output_are_named(how):
    x = -randoms(9)[0].abs()
    check = uncompiled(add_reduced, lambda x, how: x + getattr(x, how)(), [(x, how)])
    assert check.passed == (how == "sum")
    (named,) = [text for text in check.unchecked if "no other=" in text]
    assert "values = tl.load" in named


def test_what_a_cpu_cannot_run_is_neither_passed_nor_called_wrong():
    check = uncompiled(add_reduced, lambda x, how: x + x.sum(), [(*randoms(9), "asm")])
    assert_fails(check, "a CPU cannot run inline assembly", "inline_asm")
    assert "could not be checked" in repr(check)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would answer")
def test_a_launcher_that_asks_about_its_gpu_is_not_called_wrong():
    def asks_torch(x):
        return x * torch.cuda.get_device_properties(0).multi_processor_count

    def asks_triton(x):
        return x * triton.runtime.driver.active.utils.get_device_properties(0)["warpSize"]

    for function in (asks_torch, asks_triton):
        check = on_cpu(function, torch.clone, [randoms(3)])
        assert_fails(check, "a CPU cannot run a launcher", "return x")


@pytest.mark.parametrize("size", [1e-3, 1e-6, 1e-20])
def test_the_floor_follows_the_size_of_the_reference(size):
    cases = [(randoms(50)[0] * size,)]
    assert not on_cpu(torch.zeros_like, torch.clone, cases).passed
    assert not on_cpu(lambda x: x * 1.001, torch.clone, cases).passed
    assert on_cpu(lambda x: x / 3 * 3, torch.clone, cases).passed


def test_a_reference_may_cast_to_fp32_or_bring_fp32_weights():
    def in_order(x):
        return sum(x.view(64, 8, 64)).sum(0)

    cases = [(8 * randoms((512, 64))[0],)]
    plain = on_cpu(in_order, lambda x: x.sum(0), cases)
    for reference in (lambda x: x.float().sum(0), lambda x: x.sum(0, dtype=torch.float32)):
        assert on_cpu(in_order, reference, cases).table.equals(plain.table)
    (weight,) = randoms((64, 3))
    assert on_cpu(lambda x: x @ weight, lambda x: x.float() @ weight, cases).passed
