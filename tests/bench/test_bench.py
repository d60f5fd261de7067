"""That the benchmarks run and add up. Whether they meet their goals is for `kit bench` to say."""

import json
import os
import pickle

import pandas as pd
import pytest
import torch

import kit
from kit import cli, kernels, workbench
from kit.bench import generate, kernel_work, loading, probes, train
from kit.bench import kernels as bench_kernels
from kit.bench.models import PYTHIA_SIZES
from kit.bench.results import Goal, Results, in_fresh_processes, in_rounds
from tests.tiny import DEVICE, PYTHIA, SMOLLM


def in_this_process(calls):
    """Quicker than a process for each call, but they still go through pickle."""
    return [pickle.loads(pickle.dumps(call))() for call in calls]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(
        bench_kernels, "HAS_TRITON", False
    )  # the compile reports have their own tests
    monkeypatch.setattr(
        bench_kernels, "CANDIDATES", {"decode": []}
    )  # and so do the tiles, which a GPU would time

    def run(*arguments):
        status = cli.main(
            [
                "bench",
                *arguments,
                "--rounds=1",
                "--random-weights",
                "--json",
                str(tmp_path / "out.json"),
            ]
        )
        return status, json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)

    return run


def test_kernels(bench):
    status, report = bench("kernels", "--lengths", "128")
    times = pd.DataFrame(report["benchmarks"]["kernels"]["times"]).set_index(["contender", "step"])
    assert status == 0 and report["version"] == 1
    for name in ("kit torch", "transformers eager"):
        assert (
            list(times.loc[name].index) == list(bench_kernels.STEPS)
            and (times.loc[name, "error"] <= 1).all()
        )
    assert ("kit triton" in times.index) == (
        DEVICE == "cuda"
    )  # an interpreter's time is never reported
    prefill = times.loc["kit torch", "prefill"]
    assert prefill["TFLOP/s"] * prefill["ms"] * 1e9 == pytest.approx(
        2 * (8 if DEVICE == "cpu" else 32) * 128**3, 1e-3
    )


def test_a_wrong_kernel_gets_no_time_and_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(kernels, "rope", lambda x, *_, **__: x)
    status, report = bench("kernels", "--lengths", "64")
    row = next(
        row for row in report["benchmarks"]["kernels"]["times"] if row["contender"] == "kit torch"
    )
    assert (status, row["note"], row["ms"]) == (1, "WRONG", None)


def test_gpu_goals_from_made_up_times():
    ms = {
        "kit triton": (1, 2, 3),
        "SDPA flash": (None, 3, 2.9),
        "SDPA cuDNN": (None, 1, 2),
        "copy": (0.9, None, None),
    }
    table = pd.DataFrame(
        ms, index=pd.Index(["rope", "prefill", "decode"], name="step")
    ).reset_index()
    goals = bench_kernels.gpu_goals(
        table.melt("step", var_name="contender", value_name="ms").assign(tokens=4096)
    )
    assert [(goal.value, goal.met) for goal in goals] == [(1.5, True), (1.5, False), (0.9, True)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_contenders_block_mask(monkeypatch):
    masks = []
    monkeypatch.setattr(
        torch, "compile", lambda *_, **__: lambda *_, block_mask, **__: masks.append(block_mask)
    )
    kernel_work._flex(*workbench.random_heads(300, heads=2, kv_heads=1))()
    assert masks[0].to_dense()[0, 0].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert (
        masks[0].kv_indices[0, 0, :, 0].tolist()
        == masks[0].full_kv_num_blocks[0, 0].tolist()
        == [0, 1, 2]
    )


def test_probe_costs(bench, capsys, monkeypatch):
    monkeypatch.setattr(probes, "in_fresh_processes", in_this_process)
    status, report = bench("attention", "rope", "layer", "--lengths", "64")
    attention, rope, layer = report["benchmarks"].values()
    assert status == 0 and "random weights" in capsys.readouterr().out
    plain, traced = attention["costs"]
    assert attention["goals"][0]["value"] == pytest.approx(
        traced["seconds"] / plain["seconds"], rel=1e-3
    )
    assert len(attention["views"]) == 6 and all(
        row["peak_gb"] > 0.28 for row in rope["costs"]
    )  # the weights alone
    assert [row["step"].split()[0] for row in layer["layer 0, 64 tokens"]] == [
        "trace",
        "score",
        "open",
        "zoom",
    ]


def test_rounds_give_medians_and_each_goals_spread():
    times = iter([4.0, 1.0, 2.0])

    def measure():
        seconds = next(times)
        table = pd.DataFrame(
            {"task": ["a", "b"], "tokens": [8, 16], "seconds": [seconds, 10 * seconds]}
        )
        return Results("", {"costs": table}, [Goal("time", seconds, 3)], correct=seconds != 1)

    results = in_rounds(measure, 3)
    assert (
        results.tables["costs"].to_numpy().tolist() == [["a", 8, 2.0], ["b", 16, 20.0]]
        and not results.correct
    )
    assert str(results.goals[0]) == "met     time: 2, from 1 to 4 (at most 3)"


def test_each_measurement_has_its_own_process():
    assert len({os.getpid(), *in_fresh_processes([os.getpid] * 2)}) == 3


def test_conversion_costs(bench, monkeypatch):
    monkeypatch.setattr(
        loading, "CONFIG", loading.CONFIG | {"num_layers": 1, "padded_vocab_size": 64}
    )
    monkeypatch.setattr(loading, "in_fresh_processes", in_this_process)
    costs = bench("convert")[1]["benchmarks"]["convert"]["costs"]
    assert [round(row["model_gb"] / row["files_gb"]) for row in costs] == [1, 2, 1, 1]


def test_training_costs(bench, monkeypatch):
    monkeypatch.setattr(train, "in_fresh_processes", in_this_process)
    report = bench("train", "--lengths", "64")[1]["benchmarks"]["train"]
    full, shifted = report["attention"]
    assert len(report["steps"]) == 3 and report["goals"][2]["value"] == pytest.approx(
        shifted["ms"] / full["ms"], 1e-3
    )


def test_streaming_costs(bench, monkeypatch):
    monkeypatch.setattr(
        loading, "SIZES", loading.SIZES | {"num_hidden_layers": 1, "hidden_size": 64}
    )
    monkeypatch.setattr(loading, "in_fresh_processes", in_this_process)
    report = bench("stream")[1]["benchmarks"]["stream"]
    assert [row["probe"] for row in report["costs"]] == [
        "trace",
        "loss_by_position",
    ] and not report["goals"][0]["met"]


def test_generation_costs(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(
        generate, "SIZES", generate.SIZES | {"num_hidden_layers": 1, "vocab_size": 256}
    )
    monkeypatch.setattr(generate, "NEW_TOKENS", 3)
    monkeypatch.setattr(generate, "PAGE_TOKENS", 8)
    monkeypatch.setattr(
        generate, "generate", lambda *args, compile=False, **options: kit.generate(*args, **options)
    )
    program = (
        tmp_path / "llama-bench"
    )  # keeps its file, and answers as the real one does with -o json
    program.write_text(
        f"""#!/bin/sh\ncp "$2" {tmp_path}/kept.gguf\necho '[{{"avg_ns": 3e8}}, {{"avg_ns": 1e8}}]'"""
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    report = bench("generate")[1]["benchmarks"]["generate"]
    speeds = {row["run"]: row["tokens_per_second"] for row in report["speed"]}
    assert [row["ratio"] for row in report["speed"]] == pytest.approx(
        [speed / speeds[generate.STOCK] for speed in speeds.values()]
    )
    if DEVICE == "cpu":
        import gguf

        assert speeds[generate.LLAMA_CPP] == pytest.approx(30)
        assert report["goals"][3]["value"] == pytest.approx(speeds[generate.COMPILED] / 30)
        tensors = gguf.GGUFReader(tmp_path / "kept.gguf").tensors
        kinds = {one.name: (one.tensor_type.name, one.shape.tolist()) for one in tensors}
        assert kinds["blk.0.attn_k.weight"] == ("Q8_0", [576, 192]) and kinds[
            "output_norm.weight"
        ] == ("F32", [576])
    assert report["goals"][-1]["value"] == pytest.approx(0.25, abs=0.01)
    assert "ppl" not in report["quality"][0]  # random weights have none worth telling


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "sizes"), [(PYTHIA, PYTHIA_SIZES), (SMOLLM, generate.SIZES)], ids=["pythia", "smollm"]
)
def test_a_stand_in_has_its_models_sizes(real_model, name, sizes):
    assert sizes.items() <= real_model(name)[0].config.to_dict().items()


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
    assert cli.main(["bench", *arguments]) == 1 and named in capsys.readouterr().err
