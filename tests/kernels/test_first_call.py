import os
import subprocess
import sys

import pytest

# Each child is a process that has imported the kit, and done nothing else. Without the first call
# in reference.py, some 4% differ.
PROGRAM = """
import os, torch, kit.kernels

def differs():
    square, angles = torch.randn(512, 512), torch.arange(4096) / 1365
    square @ square, (square + square).sum()
    return not torch.equal(angles.cos(), angles.cos())

def differs_in_a_child():
    child = os.fork()
    if child == 0:
        os._exit(differs())
    return os.waitpid(child, 0)[1] != 0

print(sum(differs_in_a_child() for _ in range(100)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_the_first_cosines_of_a_process_are_like_its_later_ones():
    threads = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    command = [sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, env=os.environ | threads, timeout=300) == b"0\n"
