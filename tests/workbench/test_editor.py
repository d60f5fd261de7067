from functools import partial
from pathlib import Path

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.workbench import checks
from kit.workbench.cases import Case
from kit.workbench.editor import _stock
from tests.kernels.helpers import heads, randn, tables
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, token_ids

triton = pytest.importorskip("triton")
tl = triton.language
STORE = "live, out_tile, V_DIM"
RELEASED_CELLS = Path(__file__).parents[1] / "data" / "22352e2" / "cells"


@pytest.fixture
def run_cell(tmp_path):
    """Run sources in one namespace, as a notebook does. Triton reads a function's source from its file."""
    namespace = {"__name__": "cells"}

    def run(source):
        path = tmp_path / f"cell{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        exec(compile(source, path, "exec"), namespace)
        return namespace

    return run


def edited(name, old, new):
    source = workbench.kernel_source(name)
    assert old in source
    return source.replace(old, new)


@pytest.mark.parametrize("name", _stock())
def test_every_source_runs_as_it_is(run_cell, name):
    cell = run_cell(workbench.kernel_source(name))
    function = cell.get("my_attention") or cell["my_rope"]
    reference = kernels.reference.attention if "my_attention" in cell else kernels.reference.rope
    with kernels.count_launches() as launches:
        for length, training in (
            (1, False),
            (20, _stock()[name].fn.__module__.endswith("backward")),
        ):
            (q, k, v), rotation = heads(q_len=length), tables(1, length, 4)
            inputs = (q.requires_grad_(training), k, v) if "my_attention" in cell else (q,)
            got, expected = function(*inputs, **rotation), reference(*inputs, **rotation)
            torch.testing.assert_close(got, expected)
            if training:
                torch.testing.assert_close(
                    *(torch.autograd.grad(out.sum(), q) for out in (got, expected))
                )
    assert any(launch.startswith("edited") for launch in launches)


def test_running_the_cell_again_takes_effect_and_the_stock_kernel_stays(run_cell):
    tensors = heads()
    plain = kernels.attention(*tensors, backend="triton")
    for gain in (2, 4):
        cell = run_cell(edited("prefill", STORE, f"live, out_tile * {gain}, V_DIM"))
        torch.testing.assert_close(cell["my_attention"](*tensors), gain * plain)
    assert torch.equal(kernels.attention(*tensors, backend="triton"), plain)
    with pytest.raises(kit.KitError, match="backward kernels"):
        cell["my_attention"](tensors[0].requires_grad_(), *tensors[1:]).sum().backward()


@pytest.mark.parametrize(
    ("name", "launched"), [("prefill", {"prefill"}), ("attend_tile", {"prefill", "decode"})]
)
def test_an_edit_runs_at_every_step_of_generation(run_cell, name, launched):
    model = tiny_model()
    patch = kit.use_kernels(
        model, attention=run_cell(workbench.kernel_source(name))["my_attention"], backend="torch"
    )
    model.generate(token_ids(1, 12), max_new_tokens=3, min_new_tokens=3)
    assert sum(patch.launches[f"edited {kernel}"] for kernel in launched) == 6
    assert_same_logits(logits(model), logits(tiny_model()))


def test_an_edited_device_function_reaches_the_backward_kernels(run_cell):
    function = run_cell(edited("visible_keys", "positions - window + 1", "positions - window"))[
        "my_attention"
    ]
    q, k, v = (x.requires_grad_() for x in heads())
    got, expected = function(q, k, v, window=4), kernels.reference.attention(q, k, v, window=5)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (got, expected))
    )


def test_the_checker_catches_a_slip_in_a_triton_kernel(run_cell):
    function = run_cell(edited("attend_tile", "total * decay", "total"))["my_attention"]
    assert "output is off" in workbench.check_attention(function).smallest.problem


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_edit_keeps_the_first(run_cell, order):
    cells = [
        edited(
            "attend_tile",
            "weights.to(v_tile.dtype), v_tile,",
            "weights.to(v_tile.dtype), v_tile * 3,",
        ),
        edited("prefill", STORE, "live, out_tile * 2, V_DIM"),
    ][::order]
    for source in (cells[0], cells[1], cells[0]):  # the first is run again
        cell = run_cell(source)
    for tensors in (heads(), heads(q_len=1, k_len=9)):
        torch.testing.assert_close(
            cell["my_attention"](*tensors), 6 * kernels.reference.attention(*tensors)
        )
    changes = [
        line for line in workbench.diff(cell["my_attention"]).splitlines() if line.startswith("+ ")
    ]
    assert len(changes) == 2 and "out_tile * 2" in workbench.diff(cell["prefill_kernel"])

    run_cell(f"del attend_tile\n{edited('prefill', STORE, 'live, out_tile * 2, V_DIM')}")
    torch.testing.assert_close(
        cell["my_attention"](*tensors), 2 * kernels.reference.attention(*tensors)
    )


def test_another_edit_does_not_make_an_edited_forward_kernel_differentiable(run_cell):
    run_cell(workbench.kernel_source("load_rows"))
    function = run_cell(workbench.kernel_source("prefill"))["my_attention"]
    with pytest.raises(kit.KitError, match="backward kernels"):
        function(*(x.requires_grad_() for x in heads())).sum().backward()


def test_an_edited_mask_reaches_every_tile_of_the_backward_pass(run_cell):
    run_cell(edited("plan_walk", "clear_begin, clear_end, end, tl", "begin, begin, end, tl"))
    cell = run_cell(
        edited("sees", "(keys >= first[:, None])", "(keys >= first[:, None]) & (keys % 2 == 0)")
    )
    function = workbench.attention_with(
        cell["sees"], cell["plan_walk"], tiles=workbench.Tiles(16, 16)
    )
    tensors = [x.requires_grad_() for x in heads(1, 1, 1, 50)]
    even = lambda score, *indices: score.masked_fill(indices[-1] % 2 == 1, -torch.inf)  # noqa: E731
    got, expected = function(*tensors), kernels.reference.attention(*tensors, score_mod=even)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), tensors) for out in (got, expected))
    )


def test_an_edited_kernel_reads_extra_and_passes_through_torch_compile(run_cell):
    torch.compiler.reset()
    function = run_cell(
        edited("prefill", STORE, "live, out_tile * tl.load(extra[0] + head), V_DIM")
    )["my_attention"]
    tensors, gains = heads(), randn(2, 2)[:, 0]  # not contiguous
    expected = gains[:, None, None] * kernels.reference.attention(*tensors)
    for one in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(one(*tensors, extra=(gains,)), expected)


def test_compiled_edits_are_told_apart_and_have_gradients(run_cell):
    torch.compiler.reset()
    tensors = [x.requires_grad_() for x in heads(q_len=20)]
    for more in (1, 2):
        cell = run_cell(
            edited("visible_keys", "positions - window + 1", f"positions - window + 1 - {more}")
        )
        got = torch.compile(cell["my_attention"], fullgraph=True, backend="aot_eager")(
            *tensors, window=4
        )
        expected = kernels.reference.attention(*tensors, window=4 + more)
        torch.testing.assert_close(
            *(torch.autograd.grad(out.square().sum(), tensors) for out in (got, expected))
        )


# Each released cell that lacks a parameter, and the options that it must therefore refuse.
REFUSALS = {
    "attend_tile": {"softcap"},
    "prefill": {"softcap", "sinks", "V head size"},
    "decode": {"softcap", "sinks", "V head size"},
    "merge": {"return_lse"},
    "query_grad": {"softcap", "return_lse", "V head size"},
    "key_grad": {"softcap", "V head size"},
}


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in RELEASED_CELLS.glob("*.py")} - {"rope"})
)
def test_a_released_cell_is_right_with_each_newer_option_or_refuses_it_by_name(run_cell, name):
    function = run_cell((RELEASED_CELLS / f"{name}.py").read_text())["my_attention"]
    training = "grad" in name or name == "queries_that_see"
    length = 1 if name in ("decode", "merge") else 20
    keywords = {"softcap": 1.5, "sinks": randn(2), "return_lse": True}

    def results(one, option):
        tensors = heads(q_len=length, k_len=20, v_dim=8 if option == "V head size" else None)
        outs = one(
            *(x.requires_grad_(training) for x in tensors),
            **{option: keywords[option]} if option in keywords else {},
        )
        return outs, training and torch.autograd.grad(sum(x.square().sum() for x in outs), tensors)

    for option in (*keywords, "V head size"):
        if option in REFUSALS.get(name, ()):
            with pytest.raises(
                kit.KitError, match=f"edited {name} .* cannot run with (a )?{option}"
            ):
                results(function, option)
        else:
            torch.testing.assert_close(
                results(function, option), results(kernels.reference.attention, option)
            )


def test_a_released_cell_still_passes_the_check(run_cell, monkeypatch):
    monkeypatch.setattr(
        checks, "ATTENTION_CASES", [case for case in checks.ATTENTION_CASES if case.extensions]
    )
    function = run_cell((RELEASED_CELLS / "attend_tile.py").read_text())["my_attention"]
    check = workbench.check_attention(function)
    assert check.passed and set(check.skipped) == {"softcap"}, check
    assert DEVICE == "cuda" or check.compiled_for == "sm_90"


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter checks addresses")
@pytest.mark.parametrize(("name", "verb"), [("load_rows", "reads"), ("store_rows", "writes")])
def test_a_missing_mask_is_an_error_and_no_crash(run_cell, name, verb):
    run_cell(edited(name, "live[:, None] & ", ""))
    cell = run_cell(f"my_rope = workbench.rope_with({name})")
    assert (
        workbench.check_rope(cell["my_rope"])
        .table["problem"]
        .str.contains(f"{verb} outside its tensors")
        .any()
    )


def test_an_edited_kernel_compiles(run_cell):
    function = run_cell(edited("finish_softmax", "(1.0 / total)", "tl.sin(total)"))["my_attention"]
    reports = [
        workbench.compile_report(one, *heads(), targets="sm_80")
        for one in (function, kernels.attention)
    ]
    assert len({report.ptx["prefill", "sm_80"].count("\n") for report in reports}) == 2


@triton.jit
def alibi(score, batch, head, position, key):
    return score - (position - key) * 0.05 * (head + batch + 1)


def test_a_score_modifier_is_checked_against_its_pytorch_twin():
    twin = partial(kernels.reference.attention, score_mod=alibi.fn)
    assert workbench.check_attention(
        partial(kernels.attention, score_mod=alibi), reference=twin
    ).passed


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU compiles, and interprets nothing")
class TestWhatOnlyTheInterpreterNeeds:
    @pytest.fixture(autouse=True)
    def few_cases(self, monkeypatch):
        monkeypatch.setattr(checks, "ATTENTION_CASES", [Case(1, 3), Case(17)])

    @pytest.mark.parametrize(
        ("mistake", "problem"),
        [
            ("tl.exp3(peak - shift)", "raised AttributeError"),
            ("tl.exp2(peak - shift) * {0: 1}[0]", "not compile"),
        ],
    )
    def test_an_error_names_the_line_in_the_cell(self, run_cell, mistake, problem):
        source = edited("attend_tile", "tl.exp2(peak - shift)", mistake)
        line = next(
            number for number, text in enumerate(source.splitlines(), 1) if "decay = " in text
        )
        check = workbench.check_attention(run_cell(source)["my_attention"])
        assert (
            problem in check.smallest.problem
            and f"line {line}, in attend_tile: decay = " in repr(check)
        )

    def test_branches_that_no_case_reached_are_named(self, run_cell):
        source = edited(
            "attend_tile",
            "    return w",
            "    if tl.max(total) > 1e9:\n        total *= 2\n    return w",
        )
        check = workbench.check_attention(run_cell(source)["my_attention"], target=None)
        unreached = [text.split(": ")[1].split(" in range")[0] for text in check.unreached]
        assert check.passed and unreached == [
            "if softcap is not None:",
            "if SCORE_MOD is not None:",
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
        (lambda: workbench.rope_with(_stock()["attend_tile"]), "never runs attend_tile"),
    ],
)
def test_bad_requests_are_named(call, named):
    with pytest.raises(kit.KitError, match=named):
        call()
