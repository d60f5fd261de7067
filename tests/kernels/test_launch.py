"""What happens around a launch on a GPU, with a stand-in for the driver."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kit
from kit import kernels
from kit.kernels import dispatch, launch, prefill
from kit.kernels.launch import launch_settings
from kit.kernels.tile_sizes import Tiles
from tests.kernels.helpers import gradients_of, heads, randn, spans_of, tables
from tests.tiny import DEVICE

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def halved(score, batch, head, position, key):
    return score / 2


@pytest.fixture
def stages_tried(monkeypatch):
    """The stages of each try at prefill, on a GPU where a score_mod fits only with one."""
    tried = []
    kernel = prefill.prefill_kernel

    def run_if_it_fits(*args, **kwargs):
        tried.append(kwargs["num_stages"])
        needed = kwargs["num_stages"] * kwargs["BLOCK_D"]
        if kwargs["SCORE_MOD"] is not None and needed > 16:
            raise triton.runtime.OutOfResources(needed, 16, "shared memory")
        return type(kernel).run(kernel, *args, **kwargs)

    monkeypatch.setitem(vars(kernel), "run", run_if_it_fits)
    monkeypatch.setattr(launch, "_STAGES_THAT_FIT", {})
    with launch_settings(tiles=None, target="sm_90"):
        yield tried


def test_a_kernel_that_does_not_fit_drops_stages_and_that_is_remembered(stages_tried):
    q, k, v = heads(dtype=torch.float16)
    with kernels.count_launches() as launches:
        outs = [kernels.attention(q, k, v, score_mod=halved) for _ in range(2)]
    assert stages_tried == [3, 2, 1, 1]
    assert launches == {"prefill": 2}

    expected = kernels.attention(q, k, v, scale=1 / 8, backend="triton")
    assert stages_tried[-1] == 3
    for out in outs:
        torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-3)


def test_a_kernel_that_never_fits_is_refused(stages_tried):
    with pytest.raises(kit.KitError, match=r"even with one stage.*32 of shared memory"):
        kernels.attention(*heads(head_dim=32, dtype=torch.float16), score_mod=halved)


def test_tiles_that_were_asked_for_are_left_alone(stages_tried):
    with launch_settings(tiles=Tiles(16, 16, 4, 2)), pytest.raises(triton.runtime.OutOfResources):
        kernels.attention(*heads(), score_mod=halved)
    assert stages_tried == [2]


@triton.jit
def unchanged(score, batch, head, position, key, extra):
    return score


@triton.jit
def noting_first_keys(score, batch, head, position, key, extra):
    """The last kernel to call this, key_grad, leaves each program's first key in `extra`."""
    tl.store(extra[0] + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.min(key))
    return tl.full(score.shape, 1.0, tl.float32)


def test_key_grad_starts_the_longest_programs_of_every_head_first():
    tensors = [x.requires_grad_() for x in heads(1, 2, 2, 48)]
    first_keys = torch.zeros(6, dtype=torch.int32, device=DEVICE)
    options = {"score_mod": unchanged, "score_mod_grad": noting_first_keys, "extra": (first_keys,)}
    with launch_settings(tiles=Tiles(16, 16)):
        got = gradients_of(kernels.attention(*tensors, **options), tensors)
    assert first_keys.tolist() == [0, 0, 16, 16, 32, 32]
    expected = gradients_of(kernels.reference.attention(*tensors), tensors)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_the_driver_is_asked_once_for_each_devices_capability(monkeypatch):
    asked = []

    def get_device_capability(device):
        asked.append(device.index)
        return 8, device.index - 100

    monkeypatch.setattr(torch.cuda, "get_device_capability", get_device_capability)
    devices = [torch.device("cuda", index) for index in (100, 106, 100, 106)]
    assert [launch.capability(device) for device in devices] == [80, 86, 80, 86]
    assert asked == [100, 106]


class NoCustomOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace != "kit", op
        return op(*args, **kwargs or {})


def test_training_outside_the_compiler_uses_no_custom_op():
    q, k, v = (x.requires_grad_() for x in heads(q_len=20))
    with NoCustomOps(), kernels.count_launches() as launches:
        rotated = kernels.rope(k, **tables(1, 20, 8), backend="triton")
        gradients_of(kernels.attention(q, rotated, v, backend="triton"), (q, k, v))
    assert launches == {"rope": 2, "prefill": 1, "query_grad": 1, "key_grad": 1}


def test_a_second_derivative_of_attention_raises():
    q, k, v = (x.requires_grad_() for x in heads(q_len=20))
    out = kernels.attention(q, k, v, backend="triton")
    (d_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="autograd"):
        (d_q.sum() + q.sum()).backward()


@pytest.fixture
def launched_by_auto(monkeypatch):
    """What a call launches where "auto" finds a GPU that suits Triton. No Triton kernel runs."""
    monkeypatch.setattr(dispatch, "_suits_triton", lambda *_: True)

    def launched(capability=90, q_len=1024, k_len=None, head_dim=64, v_dim=0, **options):
        monkeypatch.setattr(dispatch, "capability", lambda _: capability)
        tensors = heads(1, 1, 1, q_len, k_len, head_dim, torch.float16, v_dim)
        recording = launch.triton_internals().recording()
        with recording, launch_settings(tiles=None), kernels.count_launches() as launches:
            kernels.attention(*tensors, **options)
        return set(launches)

    return launched


def test_auto_leaves_plain_prefill_at_a_round_length_to_cudnn(launched_by_auto):
    assert launched_by_auto() == {"torch attention"}
    assert launched_by_auto(q_len=1536, **tables(1, 1536, 32)) == {"rope", "torch attention"}


@pytest.mark.parametrize(
    "change",
    [
        {"capability": 80},
        {"backend": "triton"},
        {"q_len": 512},
        {"q_len": 1100},
        {"k_len": 2048},
        {"head_dim": 256},
        {"v_dim": 128},
        {"causal": False},
        {"window": 100},
        {"spans": spans_of([1] * 1024, 1024)},
        {"softcap": 5.0},
        {"sinks": randn(1)},
        {"return_lse": True},
        {"score_mod": halved},
    ],
    ids=lambda change: next(iter(change)),
)
def test_auto_keeps_any_other_prefill_on_triton(launched_by_auto, change):
    assert launched_by_auto(**change) == {"prefill"}


def test_auto_keeps_prefill_on_triton_where_cudnn_is_switched_off(launched_by_auto):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert launched_by_auto() == {"prefill"}


def test_the_choice_of_cudnn_compiles_with_no_graph_break(monkeypatch):
    monkeypatch.setattr(dispatch, "_suits_triton", lambda *_: True)
    monkeypatch.setattr(dispatch, "capability", lambda _: 90)
    torch.compiler.reset()
    tensors = heads(1, 1, 1, 1024, head_dim=64)
    compiled = torch.compile(kernels.attention, fullgraph=True, backend="eager")
    with launch_settings(tiles=None), NoCustomOps():
        expected = kernels.attention(*tensors)
    with launch_settings(tiles=None), kernels.count_launches() as launches:
        torch.testing.assert_close(compiled(*tensors), expected)
    assert "prefill" not in launches
