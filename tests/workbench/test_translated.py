"""The workbench on a PyTorch `score_mod` or `mask_mod`."""

from functools import partial

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.kernels.translation.source import run_source
from kit.workbench.cases import Case
from tests.kernels.helpers import gradients_of, heads, randn
from tests.kernels.test_translation import ON_FLOATS, ON_INTEGERS, WHOLE, digits
from tests.tiny import DEVICE, GQA, assert_same_logits, logits, padded_batch, tiny_model

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0], device=DEVICE)
BIAS = randn(4, 100)


def alibi(score, batch, head, q_idx, kv_idx):
    distance = q_idx - kv_idx
    return score - SLOPES[head] * distance


def capped_and_biased(score, batch, head, q_idx, kv_idx):
    return 3 * torch.tanh(score / 3) + BIAS[head, kv_idx] * ((q_idx - kv_idx) // 3 % 2)


def sinks_and_window(batch, head, q_idx, kv_idx):
    return (kv_idx < 2) | (q_idx - kv_idx < 4)


def run_cell(cell):
    return run_source(cell, {})["my_attention"]


def test_a_cell_has_the_functions_own_names_and_numbers():
    cell = workbench.kernel_source(alibi)
    assert (
        "def alibi_in_triton(score, batch, head, q_idx, kv_idx, extra):\n"
        "    slopes = extra[0]\n"
        "    distance = q_idx - kv_idx\n"
        "    return score - tl.load(slopes + inside(head, 4)) * distance.to(tl.float32)\n"
    ) in cell
    assert "torch.tensor([0.5, 0.25, 0.1, 0.0]" in cell


@pytest.mark.parametrize(
    ("role", "fn"),
    [("score_mod", alibi), ("score_mod", capped_and_biased), ("mask_mod", sinks_and_window)],
)
def test_on_a_padded_model_the_cell_gives_the_edits_result(role, fn):
    model = tiny_model(**GQA, num_hidden_layers=1)
    batch = padded_batch()
    with kit.edit_attention(model, **{role: fn}):
        expected = logits(model, batch)
    patch = kit.use_kernels(model, attention=run_cell(workbench.kernel_source(fn)))
    assert_same_logits(logits(model, batch), expected, batch["attention_mask"])
    assert patch.launches["decode"]


def test_a_changed_cell_trains():
    cell = workbench.kernel_source(capped_and_biased).replace("3.0", "5.0")

    def changed(score, batch, head, q_idx, kv_idx):
        return 5 * torch.tanh(score / 5) + BIAS[head, kv_idx] * ((q_idx - kv_idx) // 3 % 2)

    tensors = [x.requires_grad_() for x in heads(q_len=20)]
    expected = gradients_of(kernels.reference.attention(*tensors, score_mod=changed), tensors)
    got = gradients_of(run_cell(cell)(*tensors), tensors)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def every_operation(score, batch, head, q_idx, kv_idx):
    terms = [digits(one(q_idx, kv_idx)) % 5 for one in ON_INTEGERS.values()]
    terms += [one(score, q_idx - kv_idx) for one in ON_FLOATS.values()]
    terms += [one(score + 0, batch, head, q_idx, kv_idx) for one in WHOLE.values()]
    terms = [torch.as_tensor(term).float() for term in terms]
    return sum(torch.where(term.isfinite(), term.tanh(), 0) for term in terms) / 8


def test_every_operation_runs_in_a_cell_and_compiles():
    tensors = heads(q_heads=1, q_len=16, k_len=16)
    cell = workbench.kernel_source(every_operation)
    assert max(map(len, cell.splitlines())) <= 120
    mine = run_cell(cell)
    expected = kernels.attention(*tensors, score_mod=every_operation, backend="torch")
    torch.testing.assert_close(mine(*tensors), expected, atol=1e-4, rtol=1e-4)
    report = workbench.compile_report(
        mine, *tensors, targets="sm_80", tiles=workbench.Tiles(16, 16)
    )
    assert "decode" in set(report.table["kernel"])


def test_a_bias_that_spares_some_keys_has_a_constant_slope():
    def fading(score, batch, head, q_idx, kv_idx):
        return torch.where(kv_idx < 4, score, score - 0.01 * (q_idx - kv_idx))

    assert "    return 1.0\n" in workbench.kernel_source(fading)


def test_edit_prints_the_cell(capsys):
    workbench.edit(sinks_and_window)
    assert "return (kv_idx < 2) | (q_idx - kv_idx < 4)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda q, k, v: q, "name of a kernel"),
        (lambda s, b, h, q, k, layer: s, "layer=0"),
        (lambda s, b, h, q, k: s.lgamma(), "calls lgamma"),
    ],
)
def test_what_has_no_cell_is_refused(fn, message):
    with pytest.raises(kit.KitError, match=message):
        workbench.kernel_source(fn)


@pytest.mark.parametrize("fn", [alibi, sinks_and_window])
def test_a_check_runs_the_translation_on_the_cases_that_the_tables_cover(fn, monkeypatch):
    cases = [Case(37, group=2), Case(1, cached=40), Case(2, group=6)]
    monkeypatch.setattr("kit.workbench.checks.ATTENTION_CASES", cases)
    result = workbench.check_attention(fn, target=None)
    assert result.passed
    assert {"prefill", "decode"} <= set(result.launches)
    assert sum(result.skipped.values()) == (fn is alibi)
    plain = partial(kernels.reference.attention)
    assert not workbench.check_attention(fn, reference=plain, target=None)


def test_alibi_takes_two_instructions_for_each_score_and_not_four():
    slopes = torch.rand(32)

    def recency(score, batch, head, q_idx, kv_idx):
        return score - slopes[head] * (q_idx - kv_idx)

    tensors = workbench.random_heads(256, device="cpu", dtype=torch.bfloat16)
    plain, edited = (
        workbench.compile_report(fn, *tensors, targets="sm_90").table.iloc[0]
        for fn in (kernels.attention, recency)
    )
    assert edited["fits"]
    assert edited["loop_spills"] <= plain["loop_spills"]
    # Another version of Triton may count a few more.
    assert plain["per_mflop"] < edited["per_mflop"] <= 1.3 * plain["per_mflop"]
