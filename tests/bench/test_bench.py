"""That the benchmarks run and add up. Whether they meet their goals is for `kit bench` to say."""

import json
import os
import pickle

import pandas as pd
import pytest
import torch

import kit
from kit import cli, kernels, workbench
from kit.bench import contenders, costs, generate, loading, models, train
from kit.bench import kernels as bench_kernels
from kit.bench.costs import Cost, in_fresh_processes, memory_power
from kit.bench.results import Goal, Results, in_rounds
from tests.tiny import DEVICE, PYTHIA, SMOLLM

SMALL_PYTHIA = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64}


def in_this_process(calls):
    """Quicker than a process for each call, but the calls and results still go through pickle."""
    copies = pickle.loads(pickle.dumps(calls))
    return pickle.loads(pickle.dumps([call() for call in copies]))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Run one benchmark on small stand-ins, and return its part of the saved report."""
    # The compile reports have tests of their own, and so do the tiles that a GPU would time.
    monkeypatch.setattr(bench_kernels, "HAS_TRITON", False)
    monkeypatch.setattr(bench_kernels, "CANDIDATES", {"decode": []})
    sizes = models.PYTHIA_SIZES | SMALL_PYTHIA | {"vocab_size": 2000}
    monkeypatch.setattr(models, "PYTHIA_SIZES", sizes)
    for module in (costs, loading, train):
        monkeypatch.setattr(module, "in_fresh_processes", in_this_process)

    def run(name, *flags, status=0):
        path = tmp_path / "out.json"
        arguments = ["bench", name, *flags, "--rounds=1", "--random-weights", f"--json={path}"]
        assert cli.main(arguments) == status
        report = json.loads(path.read_text(), parse_constant=pytest.fail)
        assert report["version"] == 1
        return report["benchmarks"][name]

    return run


def test_kernels(bench):
    rows = bench("kernels", "--lengths", "128")["times"]
    times = pd.DataFrame(rows).set_index(["contender", "step"])
    for name in ("kit torch", "transformers eager"):
        assert list(times.loc[name].index) == list(bench_kernels.STEPS)
        assert (times.loc[name, "error"] <= 1).all()
    # An interpreter's time is never reported.
    assert ("kit triton" in times.index) == (DEVICE == "cuda")

    prefill = times.loc["kit torch", "prefill"]
    heads = 8 if DEVICE == "cpu" else 32
    assert prefill["TFLOP/s"] * prefill["ms"] * 1e9 == pytest.approx(2 * heads * 128**3, rel=1e-3)


def test_store(bench):
    saved = bench("store", "--lengths", "64")
    plain, stored, _, added = (row["seconds"] for row in saved["runs"])
    ratios = [goal["value"] for goal in saved["goals"]]
    assert ratios == pytest.approx([stored / plain, (plain + added) / plain])


def test_a_wrong_kernel_gets_no_time_and_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(kernels, "rope", lambda x, *_, **__: x)
    rows = bench("kernels", "--lengths", "64", status=1)["times"]
    row = next(row for row in rows if row["contender"] == "kit torch")
    assert (row["note"], row["ms"]) == ("WRONG", None)


def test_a_benchmark_that_fails_does_not_cost_the_later_ones(tmp_path, monkeypatch):
    def out_of_memory(_):
        raise torch.OutOfMemoryError("no room")

    benchmarks = {"first": out_of_memory, "second": lambda _: Results("It ran.", {}, [])}
    monkeypatch.setattr("kit.bench.run.BENCHMARKS", benchmarks)
    assert cli.main(["bench", f"--json={tmp_path / 'out.json'}"]) == 1
    first, second = json.loads((tmp_path / "out.json").read_text())["benchmarks"].values()
    assert "no room" in first["method"]
    assert second["method"] == "It ran."


def test_gpu_goals_from_made_up_times():
    ms = {
        "step": ("rope", "prefill", "decode"),
        "kit triton": (1, 2, 3),
        "SDPA flash": (None, 3, 2.9),
        "SDPA cuDNN": (None, 1, 2),
        "copy": (0.9, None, None),
    }
    times = pd.DataFrame(ms).melt("step", var_name="contender", value_name="ms")
    at_two_lengths = pd.concat([times.assign(tokens=4096), times.assign(tokens=1024)])
    goals = bench_kernels.gpu_goals(at_two_lengths)
    assert [(goal.value, goal.met) for goal in goals] == [(1.5, True), (1.5, False), (0.9, True)]


def test_the_flex_contenders_block_mask(monkeypatch):
    def returning_its_mask(q, k, v, score_mod, block_mask, enable_gqa):
        return block_mask

    monkeypatch.setattr(torch, "compile", lambda *_, **__: returning_its_mask)
    mask = contenders.flex(*workbench.random_heads(300, heads=2, kv_heads=1))()
    assert mask.to_dense()[0, 0].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert mask.kv_indices[0, 0, :, 0].tolist() == [0, 1, 2]
    assert mask.full_kv_num_blocks[0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["attention", "edits", "attribute"])
def test_a_task_is_measured_against_a_forward_pass(bench, capsys, name):
    report = bench(name, "--lengths", "64")
    plain, task = report["costs"][:2]
    assert plain["task"] == "forward pass"
    assert report["goals"][0]["value"] == pytest.approx(task["seconds"] / plain["seconds"], 1e-3)
    assert "random weights" in capsys.readouterr().out
    if name == "attention":
        assert len(report["views"]) == 6


def test_loss_and_remapping_costs(bench):
    rows = bench("rope", "--lengths", "64")["costs"]
    assert (rows[-1]["task"], rows[-1]["tokens"]) == ("forward pass, rerope", 128)
    assert all(row["peak_gb"] > 0.28 for row in rows)  # the imports alone


def test_a_position_mod_is_measured_against_a_forward_pass(bench):
    report = bench("positions", "--lengths", "64")
    plain, *passes = (row["seconds"] for row in report["costs"])
    ratios = [goal["value"] for goal in report["goals"]]
    assert ratios == pytest.approx([seconds / plain for seconds in passes], 1e-3)


def test_the_steps_of_looking_at_one_layer(bench):
    rows = bench("layer", "--lengths", "64")["layer 0, 64 tokens"]
    assert [row["step"].split()[0] for row in rows] == ["trace", "score", "open", "zoom"]


def test_the_power_of_the_length_in_added_memory():
    shorter = Cost("task", tokens=100, seconds=1, peak_gb=2, added_gb=1)
    assert memory_power(shorter, shorter._replace(tokens=300, added_gb=9)) == pytest.approx(2)
    assert memory_power(shorter, shorter._replace(tokens=300, added_gb=0)) is None


def test_rounds_give_medians_and_each_goals_spread():
    times = iter([4.0, 1.0, 2.0])

    def measure():
        seconds = next(times)
        columns = {"task": ["a", "b"], "tokens": [8, 16], "seconds": [seconds, 10 * seconds]}
        goal = Goal("time", seconds, 3)
        return Results("", {"costs": pd.DataFrame(columns)}, [goal], correct=seconds != 1)

    results = in_rounds(measure, 3)
    assert results.tables["costs"].to_numpy().tolist() == [["a", 8, 2.0], ["b", 16, 20.0]]
    assert not results.correct
    assert str(results.goals[0]) == "met     time: 2, from 1 to 4 (at most 3)"


def test_each_measurement_has_its_own_process():
    assert len({os.getpid(), *in_fresh_processes([os.getpid] * 2)}) == 3


def test_conversion_costs(bench, monkeypatch):
    sizes = {"hidden_size": 512, "ffn_hidden_size": 512}
    monkeypatch.setattr(loading, "CHATGLM", loading.TINY_CHATGLM | sizes)
    rows = bench("convert")["costs"]
    assert [round(row["model_gb"] / row["files_gb"]) for row in rows] == [1, 2, 1, 1]


def test_training_costs(bench):
    report = bench("train", "--lengths", "64")
    full, shifted = report["attention"]
    assert len(report["steps"]) == 3
    assert report["goals"][2]["value"] == pytest.approx(shifted["ms"] / full["ms"], rel=1e-3)


def test_streaming_costs(bench, monkeypatch):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 256}
    monkeypatch.setattr(loading, "LLAMA_SIZES", loading.LLAMA_SIZES | sizes)
    report = bench("stream")
    assert [row["probe"] for row in report["costs"]] == ["trace", "loss_by_position"]
    assert not report["goals"][0]["met"]


@pytest.fixture
def kept_gguf(tmp_path, monkeypatch):
    """Put a llama-bench on the PATH that keeps its file, and answers as the real one does."""
    kept = tmp_path / "kept.gguf"
    answer = json.dumps([{"avg_ns": 3e8}, {"avg_ns": 1e8}])
    program = tmp_path / "llama-bench"
    program.write_text(f"#!/bin/sh\ncp \"$2\" {kept}\necho '{answer}'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return kept


def test_generation_costs(bench, kept_gguf, monkeypatch):
    def never_compiled(*args, compile=False, **options):
        return kit.generate(*args, **options)

    sizes = {"num_hidden_layers": 1, "vocab_size": 256}
    monkeypatch.setattr(generate, "SIZES", generate.SIZES | sizes)
    monkeypatch.setattr(generate, "NEW_TOKENS", 3)
    monkeypatch.setattr(generate, "PAGE_TOKENS", 8)
    monkeypatch.setattr(generate, "generate", never_compiled)
    report = bench("generate")

    speeds = {row["run"]: row["tokens_per_second"] for row in report["speed"]}
    for row in report["speed"]:
        assert row["ratio"] == pytest.approx(speeds[row["run"]] / speeds[generate.STOCK])
    assert report["goals"][-1]["value"] == pytest.approx(0.25, abs=0.01)
    assert "ppl" not in report["quality"][0]  # random weights have none worth telling
    if DEVICE == "cpu":
        import gguf

        assert speeds[generate.LLAMA_CPP] == pytest.approx(30)
        assert report["goals"][3]["value"] == pytest.approx(speeds[generate.COMPILED] / 30)
        tensors = gguf.GGUFReader(kept_gguf).tensors
        kinds = {one.name: (one.tensor_type.name, one.shape.tolist()) for one in tensors}
        assert kinds["blk.0.attn_k.weight"] == ("Q8_0", [576, 192])
        assert kinds["output_norm.weight"] == ("F32", [576])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "sizes"),
    [(PYTHIA, models.PYTHIA_SIZES), (SMOLLM, generate.SIZES)],
    ids=["pythia", "smollm"],
)
def test_a_stand_in_has_its_models_sizes(real_model, name, sizes):
    model, _ = real_model(name)
    assert sizes.items() <= model.config.to_dict().items()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["speed"], "kernels"),
        (["--lengths", "0"], "length"),
        (["--rounds", "0"], "rounds"),
        (["--json", "no/x.json"], "folder"),
    ],
)
def test_bad_arguments_are_named(arguments, named, capsys):
    assert cli.main(["bench", *arguments]) == 1
    assert named in capsys.readouterr().err
