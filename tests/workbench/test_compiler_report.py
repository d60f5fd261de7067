"""What the compiler says of the kernels. Nothing here runs them."""

import itertools

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.kernels.launch import launch_settings, triton_internals
from kit.kernels.tile_sizes import TABLE
from kit.workbench.compiler_report import CHIPS, occupancy
from kit.workbench.inputs import rotary_tables

triton = pytest.importorskip("triton")
tl = triton.language


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_spills_matrix_units_and_async_loads(target, head_dim, dtype):
    table = workbench.kernel_report(head_dim=head_dim, dtype=dtype, backward=True, targets=target).table
    assert set(table["kernel"]) == {"prefill", "decode", "merge", "query_grad", "key_grad", "rope", "rope (2)"}
    assert (table["spill_bytes"] == 0).all() and table["fits"].all(), table
    products = table.set_index("kernel").loc[["prefill", "decode", "query_grad", "key_grad"]]
    assert (products["matrix"] != "none").all() and (products["async_copies"] > 0).all(), table
    assert set(products["matrix"][["prefill"]]) == {"wgmma" if target == "sm_90" else "mma.sync"}


# The rest of the table, each row on the smallest chip that takes it.
OTHER_ENTRIES = [
    *itertools.product(["sm_80", "sm_90"], [256], ["bfloat16"]),
    *itertools.product(["sm_86"], [64, 128, 256], ["bfloat16", "float32"]),
]


@pytest.mark.parametrize(("target", "head_dim", "dtype"), OTHER_ENTRIES)
def test_every_other_entry_fits_its_chip(target, head_dim, dtype):
    assert {chip for _, chip in TABLE} == {"sm_80", "sm_90", "small", "fp32"}
    report = workbench.kernel_report(head_dim=head_dim, dtype=dtype, backward=True, targets=target)
    assert report.table["fits"].all(), report
    assert not any(".tf32" in ptx for ptx in report.ptx.values())


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_rope_and_every_mask_compile(target):
    q, k, v = workbench.random_heads(64, device="cpu")
    cos, sin = rotary_tables(64, 32, dtype=q.dtype, device="cpu")
    masks = {"spans": torch.zeros(1, 1, 64, 2, dtype=torch.int32), "window": 9, "prefix": 2}

    def layer():
        for pairing in ("halves", "adjacent"):
            kernels.rope(k, cos, sin, pairing=pairing, backend="triton")
        kernels.attention(q, k, v, cos=cos, sin=sin, pairing="adjacent", backend="triton", **masks)

    table = workbench.compile_report(layer, targets=target).table
    assert table["kernel"].tolist() == ["rope", "rope (2)", "prefill"] and (table["spill_bytes"] == 0).all(), table


def test_a_new_length_never_compiles_again():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    def variants(queries, keys):
        """What Triton keys its cache on, for each launch."""
        q, k, v = workbench.random_heads(keys, queries=queries, heads=4, kv_heads=2, device="cpu")
        cos, sin = rotary_tables(queries, 64, dtype=q.dtype, device="cpu")
        spans = torch.zeros(1, 1, queries, 2, dtype=torch.int32)
        with triton_internals().recording() as launches, launch_settings(target="sm_90"):
            q.requires_grad_(queries > 1)
            out = kernels.attention(q, k, v, cos=cos, sin=sin, spans=spans, window=keys // 2, backend="triton")
            if queries > 1:
                out.backward(torch.empty_like(out))
        backend = make_backend(GPUTarget("cuda", 90, 32))
        binders = [create_function_from_signature(one.kernel.signature, one.kernel.params, backend) for one in launches]
        return str([bind(*one.args, **one.kwargs)[1:] for bind, one in zip(binders, launches, strict=True)])

    assert len({variants(length, length) for length in (17, 64, 1000, 4097)}) == 1
    assert len({variants(1, length) for length in (2, 17, 64, 1000, 4097)}) == 1


@triton.jit
def add_one(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)


def test_any_kernel_on_any_target():
    x = torch.zeros(256)
    report = workbench.compile_report(add_one, x, BLOCK=256, targets=["sm_100", "gfx942"])
    assert report.table[["matrix", "spill_bytes"]].to_numpy().tolist() == [["none", 0]] * 2
    assert ".entry add_one" in report.ptx["add_one", "sm_100"] and not x.any()
    with pytest.raises(kit.KitError, match=r"(?s)does not compile.*power of 2"):
        workbench.compile_report(add_one, x, BLOCK=100)
    with pytest.raises(kit.KitError, match="not a known target"):
        workbench.compile_report(add_one, x, BLOCK=256, targets="H100")


def test_a_sweep_shows_spills_and_tiles_that_do_not_fit():
    tiles = [workbench.Tiles(128, 32, 8, 3), workbench.Tiles(128, 128, 4, 4)]
    table = workbench.sweep_tiles(kernels.attention, *workbench.random_heads(256), tiles=tiles, target="sm_86")
    assert table["fits"].tolist() == [True, False] and (table["spill_bytes"] > 0).tolist() == [False, True]


@pytest.mark.parametrize(("registers", "shared", "share"), [(32, 0, 1), (128, 0, 0.25), (32, 100_000, 0.125)])
def test_occupancy(registers, shared, share):
    assert occupancy(CHIPS["sm_80"], registers, shared, 8) == share
