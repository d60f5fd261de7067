"""Real processes on loopback."""

import copy
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from unittest.mock import patch

import psutil
import pytest
import torch

import kit
from kit.distributed.load_split import model_name
from tests.browser import wait_for
from tests.tiny import padded_batch, tiny_model, tiny_tokenizer

SECONDS = 120
SLOW_IMPORTS = [
    "kit.distributed.load_split",
    "kit.evaluation.loss",
    "kit.generation.generate",
    "pytest",
    "transformers.models.qwen2.modeling_qwen2",
]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and sockets")


def save_model(folder, trained_length=64):
    model = tiny_model("qwen2", num_hidden_layers=4, max_position_embeddings=trained_length)
    model.save_pretrained(folder, max_shard_size="60KB")
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("checkpoint"))


def batch_on_cpu():
    return {name: value.cpu() for name, value in padded_batch().items()}


def results(model):
    replies = kit.generate(model, tiny_tokenizer(), ["a", "a longer prompt"], max_new_tokens=8)
    return kit.loss_by_position(model, batch_on_cpu()), [reply.token_ids for reply in replies]


def assert_equals_one_process(model, whole):
    with kit.scale_rope(whole, "yarn", factor=4), kit.scale_rope(model, "yarn", factor=4):
        torch.testing.assert_close(results(model), results(whole), equal_nan=True)
    torch.testing.assert_close(results(model), results(whole), equal_nan=True)
    inputs = batch_on_cpu() | {"output_hidden_states": True}
    torch.testing.assert_close(model(**inputs).hidden_states, whole(**inputs).hidden_states)
    assert kit.read_spec(model).layer_types == kit.read_spec(whole).layer_types


def workers_of(process):
    return [child for child in process.children() if "end_with_rank_0" in str(child.cmdline())]


def report(pipe, program, environment, *args):
    """Run `program` in a child process, and send back what it returns, or its error's text."""
    os.environ.update(environment)
    try:
        pipe.send(program(pipe, *args))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


def heard_from(pipe):
    assert pipe.poll(SECONDS)
    return pipe.recv()


@pytest.fixture
def start():
    """Start a program in a new process. All are forks of one server, so they share its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    processes = []

    def start(program, *args, environment=()):
        ours, theirs = context.Pipe()
        process = context.Process(target=report, args=(theirs, program, environment, *args))
        process.start()
        theirs.close()
        processes.append(process)
        return process, ours

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def torchrun(start):
    """Start a program on each of some folders, with the variables that torchrun would set."""

    def torchrun(program, folders):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(len(folders)),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        started = [
            start(program, folder, environment=shared | {"RANK": str(rank)})
            for rank, folder in enumerate(folders)
        ]
        return zip(*started, strict=True)

    return torchrun


def compare_in_four_bits(_, folder):
    with kit.load_split(folder, quantize="int4", device="cpu") as split:
        if split.model is None:
            return "served"
        assert split.ranges == [range(1), range(1, 2), range(2, 4)]
        whole = kit.load_model(folder, quantize="int4", device="cpu")
        assert_equals_one_process(split.model, whole)
    return "equal"


def generate_with_a_pause(pipe, folder):
    def pause(_):
        pipe.send("token")
        pipe.recv()

    with kit.load_split(folder, device="cpu") as split:
        if split.model is not None:
            kit.generate(split.model, tiny_tokenizer(), "abc", max_new_tokens=4, stream=pause)


def interrupt_rank_1(_, folder):
    if os.environ["RANK"] == "0":
        kit.load_split(folder, device="cpu")
    interrupt = patch("kit.distributed.load_split.open_model", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        kit.load_split(folder, device="cpu")


def start_two_ranks(_, folder, temporary):
    tempfile.tempdir = str(temporary)
    kit.load_split(folder, ranks=2, device="cpu")


@linux_only
def test_two_ranks_equal_one_process_until_one_of_them_hangs(checkpoint):
    with kit.load_split(checkpoint, ranks=2, device="cpu") as split:
        assert len(split.model.model.layers) == 2
        assert_equals_one_process(split.model, kit.load_model(checkpoint, device="cpu"))

        (worker,) = workers_of(psutil.Process())
        worker.send_signal(signal.SIGSTOP)
        split._links.timeout = 0.5
        with pytest.raises(kit.KitError, match=r"did not answer within 0\.5 s"):
            kit.perplexity(split.model, [5, 6, 7])
    assert not worker.is_running()


@linux_only
def test_three_quantized_ranks_equal_one_process(checkpoint, torchrun):
    _, pipes = torchrun(compare_in_four_bits, [checkpoint] * 3)
    assert [heard_from(pipe) for pipe in pipes] == ["equal", "served", "served"]


def test_what_would_reach_only_rank_0_is_refused(checkpoint):
    batch = batch_on_cpu()
    with kit.load_split(checkpoint, ranks=1, device="cpu") as split:
        model = split.model
        with pytest.raises(kit.KitError, match="rank 0"):
            model(**batch, output_attentions=True)
        with pytest.raises(kit.KitError, match="rank 0"):
            copy.deepcopy(model)
        with kit.ablate_heads(model, [(0, 0)]), pytest.raises(kit.KitError, match="only scale_"):
            results(model)
        with pytest.raises(kit.KitError, match="no beam search"):
            model.generate(batch["input_ids"], num_beams=2, max_new_tokens=4)
    with pytest.raises(kit.KitError, match="has stopped"):
        results(model)


@linux_only
@pytest.mark.parametrize(("count", "victim"), [(3, 2), (2, 0)])
def test_a_rank_that_dies_in_mid_generation_is_named_by_the_rest(
    checkpoint, torchrun, count, victim
):
    processes, pipes = torchrun(generate_with_a_pause, [checkpoint] * count)
    assert heard_from(pipes[0]) == "token"
    processes[victim].kill()
    processes[victim].join()
    if victim != 0:
        pipes[0].send("go on")
    for rank in set(range(count)) - {victim}:
        assert heard_from(pipes[rank]).startswith(f"KitError: Rank {victim} has died")


@linux_only
def test_a_rank_ends_with_a_kernel_that_is_killed_while_it_starts(checkpoint, start, tmp_path):
    kernel, _ = start(start_two_ranks, checkpoint, tmp_path)
    (rank,) = wait_for(lambda: workers_of(psutil.Process(kernel.pid)))
    wait_for(lambda: rank.num_threads() > 1)
    assert list(tmp_path.glob("tmp*"))
    kernel.kill()
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 30)
    assert not list(tmp_path.glob("tmp*"))


@linux_only
def test_an_error_with_no_message_is_named_by_its_class(checkpoint, torchrun):
    _, pipes = torchrun(interrupt_rank_1, [checkpoint] * 2)
    assert heard_from(pipes[0]) == "KitError: Rank 1 stopped: KeyboardInterrupt"


@linux_only
def test_different_models_are_refused_on_every_rank(checkpoint, torchrun, tmp_path):
    other = save_model(tmp_path, trained_length=32)
    _, pipes = torchrun(generate_with_a_pause, [checkpoint, other])
    for pipe in pipes:
        assert "different models: trained_length is 64 on 0 and 32 on 1" in heard_from(pipe)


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
    assert model_name(source) == name


@pytest.mark.parametrize(("options", "message"), [({}, "torchrun"), ({"ranks": 5}, "from 1 to 4")])
def test_bad_requests_are_named(checkpoint, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.load_split(checkpoint, **options)
