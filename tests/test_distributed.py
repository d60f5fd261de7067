"""Real processes on loopback."""

import copy
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import kit
from kit.distributed import split_model
from tests.browser import wait_for
from tests.tiny import padded_batch, tiny_model, tiny_tokenizer

CPU = {"device": "cpu"}
SCRIPT = """
import sys, kit
from tests.tiny import tiny_tokenizer
with kit.load_split(sys.argv[1], device="cpu", timeout=float(sys.argv[2])) as split:
    if split.model:
        def show(text):
            print("token", flush=True)
            sys.stdin.readline()
        print(kit.generate(split.model, tiny_tokenizer(), "abc", max_new_tokens=4, stream=show).token_ids)
"""


@pytest.fixture
def checkpoint(tmp_path):
    tiny_model("qwen2", num_hidden_layers=4, max_position_embeddings=64).save_pretrained(
        tmp_path, max_shard_size="60KB"
    )
    return tmp_path


@pytest.fixture
def start():
    """Start a script on each of some folders, with the variables that torchrun would set."""
    processes = []

    def run(folders, timeout=100):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        for rank, folder in enumerate(folders):
            env = (
                os.environ
                | meeting
                | {"RANK": str(rank), "WORLD_SIZE": str(len(folders)), "GLOO_SOCKET_IFNAME": "lo"}
            )
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, "-c", SCRIPT, str(folder), str(timeout)]
            processes.append(
                subprocess.Popen(
                    command, env=env, cwd=Path(__file__).parents[1], text=True, **pipes
                )
            )
        return processes

    yield run
    for process in processes:
        process.kill()


@pytest.mark.parametrize(("count", "scheme"), [(2, None), (3, "int4")])
def test_it_equals_one_process(checkpoint, count, scheme):
    whole, tokenizer = kit.load_model(checkpoint, quantize=scheme, **CPU), tiny_tokenizer()
    batch = {name: value.cpu() for name, value in padded_batch().items()}

    def results(model):
        outs = kit.generate(model, tokenizer, ["a", "a longer prompt"], max_new_tokens=8)
        return kit.loss_by_position(model, batch), [out.token_ids for out in outs]

    with kit.load_split(checkpoint, ranks=count, quantize=scheme, **CPU) as split:
        assert len(split.model.model.layers) == 4 // count
        with kit.scale_rope(whole, "yarn", factor=4), kit.scale_rope(split.model, "yarn", factor=4):
            torch.testing.assert_close(results(split.model), results(whole), equal_nan=True)
        torch.testing.assert_close(results(split.model), results(whole), equal_nan=True)
        states = [
            one(**batch, output_hidden_states=True).hidden_states for one in (split.model, whole)
        ]
        torch.testing.assert_close(*states)
        assert kit.read_spec(split.model).layer_types == kit.read_spec(whole).layer_types
        for partial_answer in (
            lambda: split.model(**batch, output_attentions=True),
            lambda: copy.deepcopy(split.model),
        ):
            with pytest.raises(kit.KitError, match="rank 0"):
                partial_answer()
        with (
            kit.ablate_heads(split.model, [(0, 0)]),
            pytest.raises(kit.KitError, match="only scale_rope"),
        ):
            results(split.model)
        with pytest.raises(kit.KitError, match="no beam search"):
            split.model.generate(batch["input_ids"], num_beams=2, max_new_tokens=4)
    with pytest.raises(kit.KitError, match="has stopped"):
        results(split.model)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize(("count", "victim"), [(3, 2), (2, 0)])
def test_a_rank_that_dies_in_mid_generation_is_named_by_the_rest(checkpoint, start, count, victim):
    processes = start([checkpoint] * count)
    assert processes[0].stdout.readline() == "token\n"
    processes[victim].kill()
    for process in (one for one in processes if one is not processes[victim]):
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == 1 and f"Rank {victim} has died" in errors.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_rank_ends_with_a_kernel_that_is_killed_while_it_starts(checkpoint, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    script = "import sys, kit; kit.load_split(sys.argv[1], ranks=2, device='cpu')"
    with psutil.Popen(
        [sys.executable, "-c", script, checkpoint], env=os.environ | {"TMPDIR": str(temporary)}
    ) as kernel:
        (rank,) = wait_for(
            lambda: [
                child for child in kernel.children() if "end_with_rank_0" in str(child.cmdline())
            ]
        )
        wait_for(lambda: rank.num_threads() > 1)
        kernel.kill()
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 30)
    assert not list(temporary.glob("tmp*"))


def test_different_models_are_refused_on_every_rank(checkpoint, start):
    tiny_model("qwen2", num_hidden_layers=4, max_position_embeddings=32).save_pretrained(
        checkpoint / "other"
    )
    for process in start([checkpoint, checkpoint / "other"]):
        assert (
            "different models: trained_length is 64 on 0 and 32 on 1"
            in process.communicate(timeout=120)[1]
        )


@pytest.mark.skipif(sys.platform != "linux", reason="stops a process with a signal")
def test_a_rank_that_hangs_runs_into_the_timeout(checkpoint, monkeypatch):
    workers, real = [], split_model._start
    monkeypatch.setattr(split_model, "_start", lambda job: workers.append(real(job)) or workers[-1])
    with kit.load_split(checkpoint, ranks=2, **CPU) as split:
        split._links.timeout = 1
        workers[0].send_signal(signal.SIGSTOP)
        with pytest.raises(kit.KitError, match="did not answer within 1 s"):
            kit.perplexity(split.model, [5, 6, 7])
    assert workers[0].poll() is not None


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("meta-llama/Llama-3.1-8B", "Llama-3-1-8B-hf"),
        ("a/Llama-2-7b-hf", "Llama-2-7b-hf"),
        ("b", "b-hf"),
        (".", None),
    ],
)
def test_the_name_drops_the_account(source, name):
    assert split_model.model_name(source) == name


@pytest.mark.parametrize(("options", "message"), [({}, "torchrun"), ({"ranks": 5}, "from 1 to 4")])
def test_bad_requests_are_named(checkpoint, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.load_split(checkpoint, **options)
