"""`distributed=True`, on two processes with the environment that torchrun gives them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from tests.evaluation import two_ranks
from tests.evaluation.special_tokens import record_inputs
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """torchrun itself would kill rank 0 as soon as rank 1 dies, and so hide a hang."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", two_ranks.__name__, str(folder)],
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 3]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def outcomes(folder, name):
    """Each rank's result, and the lengths of the texts that each read."""
    saved = [json.loads((folder / f"{rank}.json").read_text())[name] for rank in range(2)]
    return map(list, zip(*saved, strict=True))


def alone(call):
    return call(tiny_model()).to_json(double_precision=4)


def test_ranks_share_the_items_and_each_gets_the_result_of_one_process(folder):
    results, read = outcomes(folder, "documents")
    assert results == [alone(two_ranks.documents)] * 2
    assert read == [[10, 10, 12, 12, 14, 14], [11, 11, 13, 13]]


def test_ranks_with_stores_of_their_own_pool_them(folder):
    first, _ = outcomes(folder, "questions")
    again, read = outcomes(folder, "questions again")
    assert first == again == [alone(two_ranks.questions)] * 2
    assert read == [[9], [9]]


def test_ranks_that_would_give_a_mixed_result_are_refused(folder):
    for name, named in [("other texts", "in its texts"), ("other method", "different figures")]:
        results, _ = outcomes(folder, name)
        assert all(named in result for result in results)
    results, _ = outcomes(folder, "same method")
    assert results == [alone(two_ranks.documents)] * 2


def test_a_failure_reaches_the_other_rank_and_the_run_resumes(folder):
    (other, failed), _ = outcomes(folder, "failure")
    assert failed == "ValueError: out of luck" and f"Rank 1 failed with {failed}" in other
    results, read = outcomes(folder, "resumed")
    assert results == [alone(two_ranks.documents)] * 2
    assert sorted(read[0] + read[1]) == [12, 13, 13, 14, 14]  # with a check of each row


def test_a_rank_that_dies_leaves_none_waiting_and_its_store_serves_one_process(folder):
    assert "Another rank has died" in (folder / "0.txt").read_text()
    model = tiny_model()
    seen = record_inputs(model)
    two_ranks.documents(model, store=folder / "last store")
    assert sorted(len(ids) for ids in seen if len(ids) > 3) == [12, 13, 13, 14, 14]


def test_one_process_is_told_to_use_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(kit.KitError, match="torchrun"):
        two_ranks.documents(tiny_model(), distributed=True)
