"""The benchmarks of one layer, down the path that a GPU takes, with made-up times.

tests/test_make_gpu.py runs them as a CPU does.
"""

import pandas as pd
import pytest
import torch

from kit import kernels
from kit.bench import fused_edits, head_scores, kernel_work, one_layer, prefill
from kit.bench.kernels import Heads
from kit.bench.results import Options
from kit.bench.run import BENCHMARKS
from tests.tiny import DEVICE

pytest.importorskip("triton")


@pytest.fixture
def bench(monkeypatch):
    """A call "takes" 1 ms more for each Triton kernel that it launches. Nothing is compiled."""

    def made_up_time(call, device, graphed):
        with kernels.count_launches() as launches:
            call()
        return 1.0 + sum(not name.startswith("torch") for name in launches)

    monkeypatch.setattr(one_layer, "has_gpu", lambda: True)
    monkeypatch.setattr(one_layer, "GPU_HEADS", Heads(2, 1, "float16", DEVICE))
    monkeypatch.setattr(kernel_work, "median_milliseconds", made_up_time)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return lambda name, *lengths: BENCHMARKS[name](Options(lengths, True, rounds=1))


def times_of(results):
    return results.tables["times"].set_index(["step", "contender"])["ms"]


@pytest.mark.parametrize("name", ["alibi", "soft_cap", "window"])
def test_an_edit_is_timed_fused_on_bands_and_in_flex_attention(bench, monkeypatch, name):
    monkeypatch.setattr(fused_edits, "WINDOW", 16)
    monkeypatch.setattr(fused_edits, "WINDOW_GOAL_LENGTH", 80)
    results = bench(name, 80)
    assert results.correct
    ms = times_of(results)
    expected = {"kit triton, plain": 2, "kit bands": 1, "FlexAttention": 1, "kit triton": 2}
    assert ms["forward"].to_dict() == expected
    assert ms["backward"][["kit bands", "kit triton"]].notna().all()

    goals = {goal.name: (goal.value, goal.limit) for goal in results.goals}
    assert len(goals) == (2 if name == "window" else 4)
    assert goals["forward time / FlexAttention, 80 tokens"] == (2, 1)
    of_plain = goals["forward time / the plain kernel, 80 tokens"]
    assert of_plain == (1, 0.15 if name == "window" else 1.3)


@pytest.mark.parametrize("name", ["alibi", "soft_cap", "window"])
def test_a_kernel_that_ignores_the_edit_gets_no_time(bench, monkeypatch, name):
    def plain(q, k, v, **_):
        return lambda: kernels.attention(q, k, v, backend="torch")

    monkeypatch.setattr(fused_edits, "WINDOW", 16)
    monkeypatch.setattr(fused_edits, "_fused", plain)
    monkeypatch.setattr(fused_edits, "flex", plain)
    results = bench(name, 64)
    ours = results.tables["times"].query("contender == 'kit triton'")
    assert ours["note"].tolist() == ["WRONG", "WRONG"]
    assert not results.correct
    assert not any(goal.met for goal in results.goals)


def test_head_scores(bench):
    results = bench("head_scores", 80)
    assert results.correct
    expected = {"kit triton, plain": 2, "kit bands": 1, "kit torch": 1, "kit triton": 2}
    assert times_of(results)["head_scores"].to_dict() == expected
    assert [(goal.value, goal.limit) for goal in results.goals] == [(1, 2)]


@pytest.mark.parametrize("score", ["entropy", "induction"])
def test_one_wrong_head_score_is_noticed(bench, monkeypatch, score):
    score_heads = head_scores.score_heads

    def a_little_off(*arguments):
        scores = score_heads(*arguments)
        scores.by_head[score] *= 1.05
        return scores

    monkeypatch.setattr(head_scores, "score_heads", a_little_off)
    results = bench("head_scores", 80)
    assert results.tables["times"]["note"].tolist()[1:] == ["WRONG"] * 3
    assert not results.correct


def test_prefill(bench):
    results = bench("prefill", 80)
    assert results.correct
    ms = times_of(results)["prefill"]
    assert ms[["kit triton", "kit torch", "SDPA flash", "FlexAttention"]].tolist() == [2, 1, 1, 1]
    first_calls = results.tables["first calls"].set_index("contender")
    assert first_calls.loc["SDPA flash", "tokens"] == 88
    assert first_calls.loc["SDPA flash", "first ms"] > 0


def test_the_goal_of_prefill_is_set_by_the_best_backend_that_ran():
    index = pd.MultiIndex.from_product([["prefill"], [512, 1024, 4096]], names=["step", "tokens"])
    columns = {
        "kit auto": [9, 2, 3],
        "SDPA flash": [1, 4, 4],
        "SDPA efficient": [1, 5, None],
        "SDPA cuDNN": [1, 2, 2],
    }
    goals = prefill.goals(pd.DataFrame(columns, index))
    assert [(goal.value, goal.met) for goal in goals] == [(1, True), (1.5, False)]


def test_a_length_that_does_not_fit_in_memory_costs_no_other(bench, monkeypatch):
    random_layer = one_layer.random_layer

    def only_short(tokens):
        if tokens > 100:
            raise torch.OutOfMemoryError("no room")
        return random_layer(tokens)

    monkeypatch.setattr(one_layer, "random_layer", only_short)
    results = bench("prefill", 2048, 64)
    ours = results.tables["times"].query("contender == 'kit auto'")
    assert ours["ms"].notna().tolist() == [False, True]
    assert "no room" in ours["note"].iloc[0]
    assert not results.correct
    assert [goal.met for goal in results.goals] == [False]
    assert results.to_json()["goals"][0]["value"] is None
