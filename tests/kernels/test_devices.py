"""What must hold on an accelerator, as far as a CPU can show it."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kit import kernels
from kit.kernels import dispatch
from kit.kernels.launch import launch_settings, triton_internals
from tests.kernels.helpers import heads, randn, spans_of, tables
from tests.tiny import DEVICE


@pytest.mark.skipif(DEVICE != "cpu", reason="the other tests already run on a second device")
def test_no_cpu_tensor_is_mixed_in_on_a_second_device():
    printed = subprocess.check_output([sys.executable, "-m", "tests.second_device"], text=True, timeout=300)
    assert printed.splitlines() == ["aten.add.Tensor mixes devices", "all agree"]


class NoReadingBack(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert (
            not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
            or op is torch.ops.aten.index.Tensor
        ), op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("q_len", [1, 5, 16])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"sinks": randn(2), "return_lse": True}])
def test_a_decode_step_reads_no_value_back(backend, q_len, options):
    tensors, spans = heads(q_len=q_len, k_len=99), spans_of([3] * q_len, 80).long()
    options = options | tables(1, q_len, 4) | {"window": 50, "prefix": 2}
    with triton_internals().recording() if backend == "triton" else torch.no_grad(), NoReadingBack():
        kernels.attention(*tensors, spans=spans, backend=backend, **options)


@pytest.mark.parametrize("q_len", [4, 5, 16])
def test_a_few_queries_still_split_the_keys(q_len):
    pytest.importorskip("triton")
    with triton_internals().recording() as launches, launch_settings(target="sm_90", tiles=None):
        kernels.attention(*heads(1, 8, 2, q_len, 4096, dtype=torch.float16), backend="triton")
    assert [launch.kernel.__name__ for launch in launches] == ["decode_kernel", "merge_kernel"]
    assert (
        launches[0].kwargs["splits"] > 32
        and launches[0].kwargs["BLOCK_Q"] // 2 < q_len * 4 <= launches[0].kwargs["BLOCK_Q"]
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "bound_by_memory", "chosen"),
    [
        (90, torch.bfloat16, False, "triton"),
        (90, torch.float32, False, "torch"),
        (90, torch.float32, True, "triton"),
        (75, torch.float16, True, "torch"),
    ],
)
def test_what_auto_takes_on_a_gpu(monkeypatch, capability, dtype, bound_by_memory, chosen):
    pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "capability", lambda _: capability)
    x = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1), dtype=dtype, shape=(1, 8, 99, 64))
    assert dispatch.resolve_backend("auto", x, bound_by_memory=bound_by_memory) == chosen
