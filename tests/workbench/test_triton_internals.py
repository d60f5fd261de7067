"""What the kit's interpreter assumes of Triton, each held to PyTorch or to the compiler."""

import re
import subprocess
import sys

import pytest
import torch

from kit import workbench
from kit.kernels.launch import triton_internals

triton = pytest.importorskip("triton")
tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.libdevice")
LIMIT = tl.constexpr(5)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@triton.jit
def apply_kernel(x, out, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(out + lanes, FUNCTION(tl.load(x + lanes)))


def applied(function, x, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    workbench.run(apply_kernel[(1,)], x, out, function, len(x))
    return out


def random(size=64):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@triton.jit
def scalar_kernel(out, CASE: tl.constexpr):
    for index in range(-1, 0):
        low, high = -7, 2**31 - 1
        if CASE == 0:
            result = index % 7
        if CASE == 1:
            result = low // 2
        if CASE == 2:
            result = (high - index) >> 30
        if CASE == 3:
            result = (high.to(tl.int64) - index) >> 30
        if CASE == 4:
            result = max(index, low, -LIMIT) + min(3, 4)
        if CASE == 5:
            result = (index if low < 0 and not high < 0 else 9) - 2
        if CASE == 6:
            result = -7 % LIMIT + (index.to(tl.uint32) >> 31).to(tl.int32)
        if CASE == 7:
            result = (low * 0.5).to(tl.int32)
        tl.store(out, result)


@pytest.mark.parametrize("case", range(8))
def test_scalars_give_the_constant_that_the_compiler_folds_them_to(case):
    out = torch.zeros(1, dtype=torch.int32)
    compiled = workbench.run(scalar_kernel[(1,)], out, case)
    (folded,) = re.findall(
        r"\(i32 (-?\d+), ptr addrspace\(1\)|store i32 (-?\d+)", compiled.asm["llir"]
    )
    assert out.item() == int("".join(folded))


@triton.jit
def typed_kernel(out, number, wide: tl.int64, fraction, one, pair):
    tl.static_assert(number.dtype == tl.int32 and wide.dtype == tl.int64)
    tl.static_assert(fraction.dtype == tl.float32 and pair[0].dtype == tl.int64)
    tl.static_assert(one == 1 and pair[1] == 1)
    tl.store(out, fraction)


def test_arguments_have_the_types_that_they_are_compiled_with():
    out = torch.zeros(1)
    compiled = workbench.run(typed_kernel[[1]], out, 2, 2, 0.1, 1, (2**40, 1))
    assert out == torch.tensor(0.1)
    assert compiled.metadata.shared == 0  # the compiler agrees with each static_assert


@triton.jit
def same(x):
    return x


@triton.jit
def in_steps(x):
    return (x * x + x) * 3 - tl.abs(x)


@triton.jit
def towards_zero(x):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.jit
def as_bits(x):
    return x.to(tl.int16, bitcast=True)


@triton.jit
def between(x):
    return tl.where(x > -1 and not x > 1, -x, 0.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FP8])
def test_casts_round_as_in_pytorch(dtype):
    x = random(256) * torch.logspace(-9, 2, 256)
    narrow = applied(same, x, dtype)
    assert torch.equal(narrow.float(), x.to(dtype).float())
    assert torch.equal(applied(same, narrow, torch.float32), narrow.float())


def test_a_gpu_saturates_where_pytorch_does_not():
    x = torch.tensor([1e12, -1e12, torch.nan, -2.7])
    assert applied(same, x, torch.int32).tolist() == [2**31 - 1, -(2**31), 0, -2]
    assert applied(same, x, torch.float8_e4m3fn).float()[:2].tolist() == [448, -448]


def test_bf16_is_rounded_after_each_step():
    x = random().bfloat16()
    assert torch.equal(applied(in_steps, x), (x * x + x) * 3 - x.abs())
    assert torch.equal(applied(as_bits, x, torch.int16), x.view(torch.int16))
    assert torch.equal(applied(between, x), -x * ((x > -1) & (x <= 1)))
    cut = (random().view(torch.int32) & -65536).view(torch.float32)
    assert torch.equal(applied(towards_zero, random()), cut)


@triton.jit
def decay(left_gain, left, right_gain, right):
    return left_gain * right_gain, left * right_gain + right


@triton.jit
def larger(left, right):
    if left > right:
        return left
    return right


@triton.jit
def combined_kernel(x, out, HOW: tl.constexpr):
    cells = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)
    tile = tl.load(x + cells)
    if HOW == "recurrence":
        _, result = tl.associative_scan((tl.full(tile.shape, 0.5, tile.dtype), tile), 1, decay)
    if HOW == "cumsum":
        result = tl.cumsum(tile, 0, reverse=True)
    if HOW == "branching":
        result = tile.reduce(1, larger, keep_dims=True)
    if HOW == "argmax":
        result = tl.argmax(tile, 0)[None, :]
    if HOW == "sort":
        result = tl.sort(tile, descending=True)
    if HOW == "softmax":
        result = tl.softmax(tile, 1, keep_dims=True)
    tl.store(out + cells, result)


DECAYS = (0.5 ** (torch.arange(16) - torch.arange(16)[:, None])).triu()
COMBINED = {
    "recurrence": lambda x: x @ DECAYS,
    "cumsum": lambda x: x.flip(0).cumsum(0).flip(0),
    "branching": lambda x: x.amax(1, keepdim=True),
    "argmax": lambda x: x.argmax(0).float(),
    "sort": lambda x: x.sort(descending=True).values,
    "softmax": lambda x: x.softmax(1),
}


@pytest.mark.parametrize("how", COMBINED)
def test_reductions_and_scans(how):
    x, out = random().view(4, 16), torch.empty(4, 16)
    workbench.run(combined_kernel[(1,)], x, out, how)
    torch.testing.assert_close(out, COMBINED[how](x).expand(4, 16))


@triton.jit
def library_kernel(x, out, NAME: tl.constexpr):
    lanes = tl.arange(0, 64)
    values = tl.load(x + lanes)
    if NAME == "pow":
        result = libdevice.pow(values, 3) + libdevice.pow(values, 0.5)
    elif NAME == "asm":
        result = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1
        )
    else:
        result = getattr(libdevice, NAME)(values)
    tl.store(out + lanes, result)


LIBRARY = {
    **{name: getattr(torch, name) for name in ("erf", "erfinv", "log1p", "asinh", "rsqrt", "abs")},
    "fast_expf": torch.exp,
    "float2int_ru": torch.ceil,
    "llrint": torch.round,
    "isnan": torch.isnan,
    "pow": lambda x: x**3 + x**0.5,
    "asm": torch.tanh,
}


@pytest.mark.parametrize("name", LIBRARY)
def test_libdevice(name):
    x, out = random().sigmoid(), torch.empty(64)
    workbench.run(library_kernel[(1,)], x, out, name)
    torch.testing.assert_close(out, LIBRARY[name](x).float())


@triton.jit
def descriptor_kernel(x, out):
    source = tl.make_tensor_descriptor(x, [3, 8], [8, 1], [4, 8])
    target = tl.make_tensor_descriptor(out, [3, 8], [8, 1], [4, 8])
    target.atomic_add([0, 0], source.load([0, 0]))


def test_a_descriptor_adds_atomically_within_its_shape():
    x, out = random(24).bfloat16(), torch.zeros(32, dtype=torch.bfloat16)
    workbench.run(descriptor_kernel[(2,)], x, out)
    assert torch.equal(out, torch.cat([2 * x, x.new_zeros(8)]))


@triton.jit
def asserting_kernel(count):
    assert count < 5, "too many"


def test_an_assertion_counts_only_when_debugging():
    workbench.run(asserting_kernel[(1,)], 7)
    with pytest.raises(AssertionError, match="too many"):
        workbench.run(asserting_kernel[(1,)], 7, debug=True)


@triton.jit
def on_hopper(x):
    return x + (1 if tl.target_info.cuda_capability_geq(9, 0) else 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton then names the real GPU")
@pytest.mark.parametrize(("target", "added"), [("sm_80", 0), ("sm_90", 1)])
def test_a_kernel_is_told_the_target(target, added):
    cases = [(random(),)]
    check = workbench.check(
        lambda x: applied(on_hopper, x), lambda x: x + added, cases, target=target
    )
    assert check.passed


def test_interpreting_changes_nothing_in_triton_or_in_the_kernels_module():
    triton_internals()
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)
    namespaces = [vars(owner) for owner in owners] + [globals()]
    before = [dict(namespace) for namespace in namespaces]
    applied(in_steps, random())
    with pytest.raises(TypeError):
        applied(decay, random())
    for namespace, old in zip(namespaces, before, strict=True):
        assert namespace.keys() == old.keys()
        assert all(namespace[name] is old[name] for name in old)


def test_triton_interpret_still_gives_a_verdict(monkeypatch):
    script = (
        "import torch\n"
        "from kit import workbench\n"
        "from tests.workbench.real_kernels import norm, plain_norm\n"
        "case = torch.randn(3, 9), torch.randn(9)\n"
        "check = workbench.check(norm, plain_norm, [case], device='cpu')\n"
        "assert check.passed and 'compile' in check.unchecked[0], check\n"
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    subprocess.run([sys.executable, "-c", script], check=True)
