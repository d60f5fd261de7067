"""What must hold on an accelerator, as far as a CPU can show it."""

import inspect
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kit
from kit import kernels, workbench
from kit.kernels import dispatch
from kit.kernels.launch import launch_settings, triton_internals
from kit.workbench import timing
from tests.kernels.helpers import heads, randn, spans_of, tables
from tests.tiny import DEVICE, tiny_model

PLACEMENTS = pytest.mark.parametrize("placement", ["whole", "split"])


@pytest.fixture(scope="module")
def second_device():
    """The report of tests/second_device.py."""
    if DEVICE != "cpu":
        pytest.skip("the other tests already run on a second device")
    command = [sys.executable, "-m", "tests.second_device"]
    return json.loads(subprocess.check_output(command, text=True, timeout=600))


def test_the_second_device_is_as_strict_as_a_real_one(second_device):
    expected = ["aten.add.Tensor mixes devices", "This device has no float64."]
    assert second_device["refusals"] == expected


@PLACEMENTS
def test_every_tool_works_without_float64_and_over_two_devices(second_device, placement):
    failures = second_device[placement]["failures"]
    assert not failures, "\n".join(failures)


@PLACEMENTS
def test_every_tool_that_takes_a_model_has_run_there(second_device, placement):
    functions = {name for name in kit.__all__ if inspect.isfunction(getattr(kit, name))}
    tools = {one for one in functions if "model" in inspect.signature(getattr(kit, one)).parameters}
    only_read_records = {"active_patches", "load_report"}
    assert {"trace", "generate", "scale_rope"} <= tools
    assert set(second_device[placement]["called"]) >= tools - only_read_records


class NoReadingBack(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not waits or op is torch.ops.aten.index.Tensor, op
        return op(*args, **kwargs or {})


def heads_on_a_gpu(dtype):
    device = torch.device("cuda", 1)
    return SimpleNamespace(is_cuda=True, device=device, dtype=dtype, shape=(1, 8, 99, 64))


@pytest.mark.parametrize("q_len", [1, 5, 16])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"sinks": randn(2), "return_lse": True}])
def test_a_decode_step_reads_no_value_back(backend, q_len, options):
    tensors = heads(q_len=q_len, k_len=99)
    spans = spans_of([3] * q_len, 80).long()
    options = options | tables(1, q_len, 4) | {"window": 50, "prefix": 2}
    running = triton_internals().recording() if backend == "triton" else torch.no_grad()
    with running, NoReadingBack():
        kernels.attention(*tensors, spans=spans, backend=backend, **options)


@pytest.mark.parametrize("q_len", [4, 5, 16])
def test_a_few_queries_still_split_the_keys(q_len):
    pytest.importorskip("triton")
    with triton_internals().recording() as launches, launch_settings(target="sm_90", tiles=None):
        kernels.attention(*heads(1, 8, 2, q_len, 4096, dtype=torch.float16), backend="triton")
    assert [launch.kernel.__name__ for launch in launches] == ["decode_kernel", "merge_kernel"]
    arguments = launches[0].kwargs
    assert arguments["splits"] > 32
    assert arguments["BLOCK_Q"] // 2 < q_len * 4 <= arguments["BLOCK_Q"]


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
    x = heads_on_a_gpu(dtype)
    assert dispatch.resolve_backend("auto", x, bound_by_memory=bound_by_memory) == chosen


def test_without_a_c_compiler_auto_takes_pytorch_and_says_so_once(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "capability", lambda _: 90)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    x = heads_on_a_gpu(torch.float16)
    with pytest.warns(kit.KitWarning, match="C compiler") as caught:
        assert [dispatch.resolve_backend("auto", x) for _ in range(3)] == ["torch"] * 3
    assert len(caught) == 1
    with pytest.raises(kit.KitError, match="C compiler"):
        dispatch.resolve_backend("triton", x)


@pytest.mark.parametrize("queries", [256, 1])
def test_the_tiles_of_a_t4_fit_its_shared_memory(queries):
    pytest.importorskip("triton")
    tensors = heads(1, 4, 2, queries, 256, 128, dtype=torch.float16)
    report = workbench.compile_report(
        kernels.attention, *tensors, backend="triton", targets="sm_75"
    )
    assert report.table["shared_kb"].max() <= 64


def test_llm_int8_multiplies_by_tensors_on_the_device_that_it_was_moved_to(monkeypatch):
    layers = pytest.importorskip("bitsandbytes.nn")
    # This lets it move to meta, as it would to CUDA.
    monkeypatch.setattr(layers.Int8Params, "detach", lambda self: self)
    model = tiny_model()
    kit.quantize(model, "llm.int8")
    state = torch.nn.Module.to(model, "meta").model.layers[0].mlp.up_proj.state
    assert state.CB.is_meta and state.SCB.is_meta


def test_a_call_is_timed_on_cuda_without_triton(monkeypatch):
    waits = []
    monkeypatch.setattr(timing, "HAS_TRITON", False)
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    assert timing.median_milliseconds(lambda: None, torch.device("cuda")) >= 0
    assert len(waits) == 4
