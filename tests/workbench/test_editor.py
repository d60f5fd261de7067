from functools import partial

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.workbench.editor import _stock
from tests.kernels.helpers import heads, tables
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, token_ids

triton = pytest.importorskip("triton")
tl = triton.language
STORE = "live, out_tile, V_DIM"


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
        for length, training in ((1, False), (20, _stock()[name].fn.__module__.endswith("backward"))):
            (q, k, v), rotation = heads(q_len=length), tables(1, length, 4)
            inputs = (q.requires_grad_(training), k, v) if "my_attention" in cell else (q,)
            got, expected = function(*inputs, **rotation), reference(*inputs, **rotation)
            torch.testing.assert_close(got, expected)
            if training:
                torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out in (got, expected)))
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


@pytest.mark.parametrize(("name", "launched"), [("prefill", {"prefill"}), ("attend_tile", {"prefill", "decode"})])
def test_an_edit_runs_at_every_step_of_generation(run_cell, name, launched):
    model = tiny_model()
    patch = kit.use_kernels(model, attention=run_cell(workbench.kernel_source(name))["my_attention"], backend="torch")
    model.generate(token_ids(1, 12), max_new_tokens=3, min_new_tokens=3)
    assert sum(patch.launches[f"edited {kernel}"] for kernel in launched) == 6
    assert_same_logits(logits(model), logits(tiny_model()))


def test_an_edited_device_function_reaches_the_backward_kernels(run_cell):
    function = run_cell(edited("visible_keys", "positions - window + 1", "positions - window"))["my_attention"]
    q, k, v = (x.requires_grad_() for x in heads())
    got, expected = function(q, k, v, window=4), kernels.reference.attention(q, k, v, window=5)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (got, expected)))


def test_the_checker_catches_a_slip_in_a_triton_kernel(run_cell):
    function = run_cell(edited("attend_tile", "total * decay", "total"))["my_attention"]
    assert "output is off" in workbench.check_attention(function).smallest.problem


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter checks addresses")
@pytest.mark.parametrize(("name", "verb"), [("load_rows", "reads"), ("store_rows", "writes")])
def test_a_missing_mask_is_an_error_and_no_crash(run_cell, name, verb):
    run_cell(edited(name, "live[:, None] & ", ""))
    cell = run_cell(f"my_rope = workbench.rope_with({name})")
    assert workbench.check_rope(cell["my_rope"]).table["problem"].str.contains(f"{verb} outside its tensors").any()


def test_an_edited_kernel_compiles(run_cell):
    function = run_cell(edited("finish_softmax", "(1.0 / total)", "tl.sin(total)"))["my_attention"]
    reports = [workbench.compile_report(one, *heads(), targets="sm_80") for one in (function, kernels.attention)]
    assert len({report.ptx["prefill", "sm_80"].count("\n") for report in reports}) == 2


@triton.jit
def alibi(score, batch, head, position, key):
    return score - (position - key) * 0.05 * (head + batch + 1)


def test_a_score_modifier_is_checked_against_its_pytorch_twin():
    twin = partial(kernels.reference.attention, score_mod=alibi.fn)
    assert workbench.check_attention(partial(kernels.attention, score_mod=alibi), reference=twin).passed


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: workbench.kernel_source("flash"), "prefill_kernel"),
        (lambda: workbench.attention_with(alibi), "keep the name"),
        (lambda: workbench.attention_with(print), "triton.jit"),
        (lambda: workbench.rope_with(_stock()["attend_tile"]), "never runs attend_tile"),
    ],
)
def test_bad_requests_are_named(call, named):
    with pytest.raises(kit.KitError, match=named):
        call()
