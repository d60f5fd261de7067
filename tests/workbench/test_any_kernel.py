"""`run`, `check` and `compile_report` on kernels that are not the kit's."""

from functools import partial

import pytest
import torch

import kit
from kit import kernels, workbench

triton = pytest.importorskip("triton")
tl = triton.language
on_cpu = partial(workbench.check, device="cpu")


@triton.jit
def norm_kernel(x, weight, out, stride, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row, squares = tl.program_id(0), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < (1 << 30 if BUG == "no mask" else width)
        values = tl.load(x + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / (width - (BUG == "divisor")) + 1e-6)
    for start in range(0, BLOCK if BUG == "one block" else width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        values = tl.load(x + row * stride + columns, mask=inside).to(tl.float32)
        values *= scale * tl.load(weight + columns, mask=inside)
        tl.store(out + row * width + columns, values, mask=inside)
        if BUG == "in place":
            tl.store(x + row * stride + columns, values, mask=inside)
        if BUG == "atomic":
            tl.atomic_add(out + (1 << 28) + columns, values)


def norm(x, weight, bug=None, kernel=norm_kernel):
    rows, width = x.shape
    out = x.new_empty(rows, width)
    stride = width if bug == "stride" else x.stride(0)
    block = {"BLOCK": 32} if kernel is norm_kernel else {}  # an autotuned kernel chooses its own
    kernel[(rows,)](x, weight, out, stride, width, BUG=bug, **block)
    return out


def reference(x, weight):
    return torch.nn.functional.rms_norm(x, x.shape[1:], weight, 1e-6)


def tuned(*blocks):
    configs = [triton.Config({"BLOCK": block}, num_warps=2) for block in blocks]
    return triton.autotune(configs, key=["width"])(norm_kernel)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


CASES = [
    (random(3, 50), random(50)),
    (random(3, 70)[:, 5:55], random(50)),
    (random(2, 64, dtype=torch.float16), random(64, dtype=torch.float16)),
    (random(2, 64, dtype=torch.bfloat16), random(64, dtype=torch.bfloat16)),
]


def test_run_interprets_any_kernel_and_leaves_triton_as_it_was():
    before = triton.JITFunction.run
    x, weight = CASES[0]
    expected = reference(x, weight)
    torch.testing.assert_close(workbench.run(norm, x, weight, bug=None), expected)
    torch.testing.assert_close(workbench.run(norm, x, weight, kernel=tuned(16, 64)), expected)

    out = torch.empty(3, 50)
    workbench.run(norm_kernel[(3,)], x, weight, out, 50, 50, BLOCK=64, BUG=None)
    torch.testing.assert_close(out, expected)
    assert workbench.run(dict, fn=1) == {"fn": 1}
    assert triton.JITFunction.run is before
    with pytest.raises(kit.KitError, match="needs a grid"):
        workbench.run(norm_kernel, out)


def test_a_right_kernel_passes_and_its_unreached_branches_are_named():
    check = on_cpu(norm, reference, CASES)
    assert check.passed
    assert check.compiled_for == "sm_90"
    assert len(check.table) == 4
    branches = [line.split(": ", 1)[1] for line in check.unreached]
    assert branches == ['if BUG == "in place":', 'if BUG == "atomic":']
    assert workbench.check(norm, reference, CASES).passed  # on a GPU, if there is one


@pytest.mark.parametrize(
    "bug, case, problem",
    [
        ("divisor", 0, "the output is off by"),
        ("one block", 0, "never written"),
        ("no mask", 0, r"reads outside its tensors.*\n  at line \d+, in norm_kernel: values = "),
        ("atomic", 0, "writes outside its tensors"),
        ("in place", 0, "changed its inputs"),
        ("stride", 1, "the output is off by"),
    ],
)
def test_each_kind_of_bug_is_found(bug, case, problem):
    check = on_cpu(partial(norm, bug=bug), reference, CASES)
    assert not check.passed
    assert check.table["problem"].str.contains(problem)[case]
    assert check.smallest.case.number == case
    assert torch.equal(CASES[0][0], random(3, 50))
    if check.smallest.errors is not None:
        assert check.plot().axes[0].images[0].get_array().shape == (3, 50)


def test_every_config_of_an_autotuned_kernel_is_checked_and_reported():
    assert on_cpu(partial(norm, kernel=tuned(64, 16)), reference, CASES[:1]).passed
    check = on_cpu(partial(norm, kernel=tuned(64, 16), bug="one block"), reference, CASES[:1])
    assert check.smallest.problem.startswith("with BLOCK=16, num_warps=2")
    check = on_cpu(partial(norm, kernel=tuned(16, 64), bug="no mask"), reference, CASES[:1])
    assert check.smallest.problem.splitlines()[-1].startswith("  with BLOCK=16, num_warps=2")
    report = workbench.compile_report(norm, *CASES[0], kernel=tuned(64, 16), targets="sm_80")
    assert report.table["config"].str.split(",").str[0].tolist() == ["BLOCK=64", "BLOCK=16"]
    assert "BLOCK=16" in report._repr_html_()


@pytest.mark.parametrize(
    "bug, problem", [(None, ""), ("divisor", "off by"), ("one block", "never written")]
)
def test_gradients_are_checked_with_their_kernels(bug, problem):
    class NormedGradient(torch.autograd.Function):
        """The identity, whose gradient is the norm of the incoming one."""

        @staticmethod
        def forward(ctx, x, weight, normalize):
            ctx.normalize = partial(normalize, weight=weight)
            return x.clone()

        @staticmethod
        def backward(ctx, d_out):
            return ctx.normalize(d_out.contiguous()), None, None

    def with_backward(normalize):
        return lambda x, weight: NormedGradient.apply(x, weight, normalize)

    function = with_backward(partial(norm, bug=bug))
    cases = [(random(3, 50).requires_grad_(), random(50))]
    check = on_cpu(function, with_backward(reference), cases, gradients=True)
    assert check.passed if bug is None else "gradient of argument 0" in check.smallest.problem
    assert problem in check.table["problem"][0]


def test_a_missing_backward_pass_is_named():
    check = on_cpu(norm, reference, CASES[:1], gradients=True)
    assert "has no backward pass" in check.smallest.problem


def test_several_outputs_integers_and_wrong_shapes():
    def top(x):
        return tuple(x.max(dim=1))

    def problem_of(function):
        return on_cpu(function, top, cases).smallest.problem

    cases = [(random(3, 9),)]
    assert on_cpu(top, top, cases, gradients=True).passed
    assert "output[1] is off" in problem_of(lambda x: (x.amax(1), x.argmax(1) + 1))
    for wrong in (lambda x: x.amax(1), lambda x: (x.amax(1, keepdim=True), x.argmax(1))):
        assert "where the reference returns" in problem_of(wrong)
    assert "must return one or more tensors" in problem_of(lambda x: None)


def test_a_reference_that_overflows_or_gives_nan_excuses_nothing():
    large = [(torch.full((2, 2), 300.0, dtype=torch.float16),)]
    assert not on_cpu(torch.zeros_like, lambda x: x * x / 300, large).passed
    with pytest.raises(kit.KitError, match="free of NaN"):
        on_cpu(torch.zeros_like, lambda x: (-x).log(), large)


@pytest.mark.parametrize("cases", [[], None, [torch.ones(2)], (torch.ones(2), torch.ones(2))])
def test_bad_cases_are_refused(cases):
    with pytest.raises(kit.KitError, match="list of tuples"):
        on_cpu(norm, reference, cases)


def test_the_report_counts_the_bytes_of_the_loop_and_splits_instructions_by_line():
    x = random(3, 500, dtype=torch.float16)
    report = workbench.compile_report(norm, x, random(500), targets="sm_90")
    (row,) = report.table.itertuples()
    lines = report.lines
    assert row.loop_bytes == 32 * (2 + 4)
    assert lines["in_loop"].sum() == row.loop_instructions
    assert set(lines["function"]) <= {"norm_kernel", ""}
    # tl.sum is Triton's own code, and version 3.6 does not record which line called it.
    start = "return core.reduce" if triton.__version__.startswith("3.6") else "scale = "
    (reduction,) = lines[lines["source"].str.startswith(start)].itertuples()
    assert reduction.instructions >= 5  # it takes five shuffles to sum over a warp
    assert reduction.in_loop == 0


def test_results_name_the_edits_behind_a_wrapper_and_a_diff_takes_a_partial():
    @triton.jit
    def sees(bounds, keys):
        return (keys[None, :] < 0) & (bounds[0][:, None] < 0)

    edited = partial(workbench.attention_with(sees), scale=1.0)
    sizes = {"heads": 1, "kv_heads": 1, "head_dim": 16}
    heads = workbench.random_heads(5, **sizes, dtype="float16", device="cpu")
    check = on_cpu(lambda *x: edited(*x), partial(kernels.reference.attention, scale=1.0), [heads])
    assert check.edits == ["sees"]
    assert "workbench.diff" in repr(check)
    report = workbench.compile_report(lambda: edited(*heads), targets="sm_80")
    assert "edits of sees" in repr(report)
    assert "keys[None, :] &lt; 0" in workbench.diff(edited)._repr_html_()
