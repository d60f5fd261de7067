from functools import partial

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.workbench import checks
from kit.workbench.cases import Case, RopeCase
from kit.workbench.rebuild import stock_functions
from tests.kernels.helpers import heads, randn
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, token_ids
from tests.workbench.cells import assert_same_gradients, assert_unedited_cell_is_right

triton = pytest.importorskip("triton")
tl = triton.language
reference = kernels.reference.attention


@pytest.fixture
def run_cell(tmp_path):
    """Run sources in one namespace, as a notebook does. Triton reads each from its file."""
    namespace = {"__name__": "cells"}

    def run(source):
        path = tmp_path / f"cell{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        exec(compile(source, path, "exec"), namespace)
        return namespace

    return run


@pytest.fixture
def few_cases(monkeypatch):
    """The kit's own kernels go through all of them in test_checks.py."""
    monkeypatch.setattr(checks, "ATTENTION_CASES", [Case(1, cached=3), Case(17)])
    monkeypatch.setattr(checks, "ROPE_CASES", [RopeCase(17, group=2)])


def edited(name, old, new):
    source = workbench.kernel_source(name)
    assert old in source
    return source.replace(old, new)


def prefill_times(gain):
    return edited("prefill", "live, out_tile, V_DIM", f"live, out_tile * {gain}, V_DIM")


def window_wider_by(keys):
    return edited("visible_keys", "positions - window + 1", f"positions - window + 1 - {keys}")


def trainable_heads(**sizes):
    return [x.requires_grad_() for x in heads(**sizes)]


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", stock_functions())
def test_every_source_runs_as_it_is(run_cell, name):
    assert_unedited_cell_is_right(name, run_cell(workbench.kernel_source(name)))


def test_running_the_cell_again_takes_effect_and_the_stock_kernel_stays(run_cell):
    q, k, v = heads()
    plain = kernels.attention(q, k, v, backend="triton")
    for gain in (2, 4):
        function = run_cell(prefill_times(gain))["my_attention"]
        torch.testing.assert_close(function(q, k, v), gain * plain)
    assert torch.equal(kernels.attention(q, k, v, backend="triton"), plain)
    with pytest.raises(kit.KitError, match="backward kernels"):
        function(q.requires_grad_(), k, v).sum().backward()


@pytest.mark.parametrize(
    ("name", "launched"), [("prefill", {"prefill"}), ("attend_tile", {"prefill", "decode"})]
)
def test_an_edit_runs_at_every_step_of_generation(run_cell, name, launched):
    model = tiny_model()
    function = run_cell(workbench.kernel_source(name))["my_attention"]
    patch = kit.use_kernels(model, attention=function, backend="torch")
    model.generate(token_ids(1, 12), max_new_tokens=3, min_new_tokens=3)
    assert sum(patch.launches[f"edited {kernel}"] for kernel in launched) == 6
    assert_same_logits(logits(model), logits(tiny_model()))


def test_an_edited_device_function_reaches_the_backward_kernels(run_cell):
    function = run_cell(window_wider_by(1))["my_attention"]
    inputs = trainable_heads()
    assert_same_gradients(function(*inputs, window=4), reference(*inputs, window=5), inputs)


def test_the_checker_catches_a_slip_in_a_triton_kernel(run_cell, monkeypatch):
    """Only a case that crosses the edge of a tile can show this one."""
    plain = [case for case in checks.ATTENTION_CASES if case.unusual() == ["queries"]]
    monkeypatch.setattr(checks, "ATTENTION_CASES", plain)
    monkeypatch.setattr(checks, "MOST_SHRINKING_STEPS", 2)
    function = run_cell(edited("attend_tile", "total * decay", "total"))["my_attention"]
    assert "output is off" in workbench.check_attention(function).smallest.problem


@pytest.mark.parametrize("prefill_first", [False, True])
def test_a_second_edit_keeps_the_first(run_cell, prefill_first):
    first = edited("attend_tile", "(v_tile.dtype), v_tile,", "(v_tile.dtype), v_tile * 3,")
    second = prefill_times(2)
    if prefill_first:
        first, second = second, first
    for source in (first, second, first):
        cell = run_cell(source)
    for inputs in (heads(), heads(q_len=1, k_len=9)):
        torch.testing.assert_close(cell["my_attention"](*inputs), 6 * reference(*inputs))

    lines = workbench.diff(cell["my_attention"]).splitlines()
    assert sum(line.startswith("+ ") for line in lines) == 2
    assert "out_tile * 2" in workbench.diff(cell["prefill_kernel"])

    run_cell(f"del attend_tile\n{prefill_times(2)}")
    torch.testing.assert_close(cell["my_attention"](*inputs), 2 * reference(*inputs))


def test_another_edit_does_not_make_an_edited_forward_kernel_differentiable(run_cell):
    run_cell(workbench.kernel_source("load_rows"))
    function = run_cell(workbench.kernel_source("prefill"))["my_attention"]
    with pytest.raises(kit.KitError, match="backward kernels"):
        function(*trainable_heads()).sum().backward()


def test_an_edited_mask_holds_on_every_tile_in_both_passes(run_cell):
    def only_even_keys(score, batch, head, position, key):
        return score.masked_fill(key % 2 == 1, -torch.inf)

    after_first = "(keys >= first[:, None])"
    cell = run_cell(edited("sees", after_first, f"{after_first} & (keys % 2 == 0)"))
    tiles = workbench.Tiles(16, 16)
    function = workbench.attention_with(cell["sees"], tiles=tiles)
    inputs = trainable_heads(q_heads=1, q_len=50)
    assert_same_gradients(function(*inputs), reference(*inputs, score_mod=only_even_keys), inputs)


@pytest.mark.parametrize("shown", ["keys % 64 == 0", "keys == stop[:, None]"])
def test_an_edited_mask_that_shows_keys_in_unvisited_tiles_is_refused(run_cell, shown):
    with pytest.raises(kit.KitError, match="visible_keys"):
        run_cell(edited("sees", "return (", f"return ({shown}) | ("))


def test_an_edited_kernel_reads_extra_and_passes_through_torch_compile(run_cell):
    torch.compiler.reset()
    function = run_cell(prefill_times("tl.load(extra[0] + head)"))["my_attention"]
    inputs = heads()
    gains = randn(2, 2)[:, 0]  # not contiguous
    expected = gains[:, None, None] * reference(*inputs)
    for one in (function, compiled(function)):
        torch.testing.assert_close(one(*inputs, extra=(gains,)), expected)


def test_compiled_edits_are_told_apart_and_have_gradients(run_cell):
    torch.compiler.reset()
    inputs = trainable_heads(q_len=20)
    for keys in (1, 2):
        function = compiled(run_cell(window_wider_by(keys))["my_attention"])
        expected = reference(*inputs, window=4 + keys)
        assert_same_gradients(function(*inputs, window=4), expected, inputs)


@pytest.mark.parametrize(
    ("name", "old", "new", "difference"),
    [
        ("attend_tile", " softcap=None, extra=None,", "", "lacks softcap, extra"),
        ("prefill", "softcap, sinks, extra,\n", "softcap, extra,\n", "lacks sinks"),
        ("skip", "(tile, start, stop)", "(tile, start, stop, step)", "adds step with no default"),
        ("skip", "(tile, start, stop)", "(tile, stop, start)", "another order"),
        ("sees", "(bounds, keys)", "(bounds, shift=0, keys=None)", "another order"),
    ],
)
def test_a_cell_with_other_parameters_is_told_to_edit_again(run_cell, name, old, new, difference):
    advice = rf'parameters of your {name}.*{difference}\. Run workbench.edit\("{name}"\) again'
    with pytest.raises(kit.KitError, match=advice):
        run_cell(edited(name, old, new))
    assert_unedited_cell_is_right(name, run_cell(workbench.kernel_source(name)))


def test_a_function_with_other_parameters_has_a_diff_and_cannot_slip_in_as_a_global(run_cell):
    cell = run_cell(workbench.kernel_source("prefill"))
    with pytest.raises(kit.KitError, match="parameters of your skip"):
        run_cell(edited("skip", "(tile, start, stop)", "(tile, start)"))
    assert "+def skip(tile, start):" in workbench.diff(cell["skip"])
    with pytest.raises(kit.KitError, match="parameters of your skip"):
        workbench.attention_with(cell["prefill_kernel"])


def test_an_edit_may_add_a_parameter_that_has_a_default(run_cell):
    cell = run_cell(edited("skip", "(tile, start, stop)", "(tile, start, stop, step=1)"))
    assert_unedited_cell_is_right("skip", cell)


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter checks addresses")
@pytest.mark.parametrize(
    ("name", "problem"),
    [("load_rows", "reads outside its tensors"), ("store_rows", "missing mask")],
)
def test_a_missing_mask_is_an_error_and_no_crash(run_cell, few_cases, name, problem):
    cell = run_cell(edited(name, "live[:, None] & ", ""))
    check = workbench.check_rope(workbench.rope_with(cell[name]))
    assert problem in check.smallest.problem


def test_an_edited_kernel_compiles(run_cell):
    function = run_cell(edited("finish_softmax", "(1.0 / total)", "tl.sin(total)"))["my_attention"]
    inputs = heads(dtype=torch.float16)
    tiles = workbench.Tiles(16, 16)
    report = workbench.compile_report(function, *inputs, targets="sm_80", tiles=tiles)
    assert report.lines["source"].str.contains("tl.sin(total)", regex=False).any()


@triton.jit
def alibi(score, batch, head, position, key):
    return score - (position - key) * 0.05 * (head + batch + 1)


def test_a_score_modifier_is_checked_against_its_pytorch_twin(monkeypatch):
    sizes = {"batch": 2, "group": 2}
    cases = [Case(70, cached=5, **sizes), Case(1, cached=70, **sizes), Case(21, cached=-9)]
    monkeypatch.setattr(checks, "ATTENTION_CASES", cases)
    function = partial(kernels.attention, score_mod=alibi)
    check = workbench.check_attention(function, reference=partial(reference, score_mod=alibi.fn))
    assert check.passed
    assert DEVICE == "cuda" or check.compiled_for == "sm_90"


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU compiles, and interprets nothing")
@pytest.mark.usefixtures("few_cases")
class TestWhatOnlyTheInterpreterNeeds:
    @pytest.mark.parametrize(
        ("mistake", "problem"),
        [
            ("tl.exp3(peak - shift)", "raised AttributeError"),
            ("tl.exp2(peak - shift) * {0: 1}[0]", "not compile"),
        ],
    )
    def test_an_error_names_the_line_in_the_cell(self, run_cell, mistake, problem):
        source = edited("attend_tile", "tl.exp2(peak - shift)", mistake)
        line = source.partition(mistake)[0].count("\n") + 1
        check = workbench.check_attention(run_cell(source)["my_attention"])
        assert problem in check.smallest.problem
        assert f"line {line}, in attend_tile: decay = " in repr(check)

    def test_branches_that_no_case_reached_are_named(self, run_cell):
        branch = "    if tl.max(total) > 1e9:\n        total *= 2\n"
        source = edited("attend_tile", "    return w", f"{branch}    return w")
        check = workbench.check_attention(run_cell(source)["my_attention"], target=None)
        unreached = [text.split(": ")[1].split(" in range")[0] for text in check.unreached]
        assert check.passed
        assert unreached == [
            "if softcap is not None:",
            "if SCORE_MOD is not None:",
            "if SCORE_MOD is None:",  # its else
            "if tl.max(total) > 1e9:",
            "for start",  # the loop with no mask
        ]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: workbench.kernel_source("flash"), "prefill_kernel"),
        (lambda: workbench.attention_with(alibi), "keep the name"),
        (lambda: workbench.diff(print), "triton.jit"),
        (lambda: workbench.attention_with(print), "triton.jit"),
        (lambda: workbench.rope_with(stock_functions()["attend_tile"]), "never runs attend_tile"),
    ],
)
def test_bad_requests_are_named(call, named):
    with pytest.raises(kit.KitError, match=named):
        call()
