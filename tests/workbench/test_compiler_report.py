"""What the compiler says of the kernels. Nothing here runs them."""

import os
from functools import cache, partial

import pytest
import torch

import kit
from kit import kernels, workbench
from kit.kernels.launch import launch_settings, triton_internals
from kit.kernels.tile_sizes import TABLE, look_up_tiles
from kit.workbench.compiling import GPUS, occupancy
from kit.workbench.timing import rotary_tables

triton = pytest.importorskip("triton")
tl = triton.language


PRODUCTS = ["prefill", "decode", "query_grad", "key_grad"]
# The most instructions per MFLOP in the inner loop, for bf16, by target and head size.
GOALS = {
    ("sm_90", 128): {"prefill": 560},
    ("sm_90", 256): {"prefill": 600},
    ("sm_80", 128): {"prefill": 1100, "query_grad": 1100, "key_grad": 1250},
}
# On an H200, these tiles were faster than every candidate that spills nothing in its inner loop.
KEY_GRAD_SPILLS = {("sm_90", 128): 8, ("sm_90", 256): 4}
MATRIX = {"sm_80": "mma.sync", "sm_86": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05.mma"}
# The tiles were chosen with this release of Triton. Others allocate registers differently.
TUNED_FOR = triton.__version__.startswith("3.9")

# A report takes about 15 s. The suite makes one for each GPU in the table of tiles, at the head
# size that has a goal or the least room. After changing the table, make them all.
on_request = pytest.mark.skipif(
    not os.environ.get("KIT_COMPILE_EVERY_TILE"), reason="set KIT_COMPILE_EVERY_TILE=1 to run it"
)
IN_HALF_PRECISION = [
    ("sm_80", 128, "bfloat16"),
    ("sm_86", 256, "float16"),
    ("sm_90", 128, "bfloat16"),
    ("sm_90", 256, "bfloat16"),
    ("sm_100", 128, "bfloat16"),
    pytest.param("sm_80", 64, "float16", marks=on_request),
    pytest.param("sm_80", 256, "bfloat16", marks=on_request),
    pytest.param("sm_86", 64, "float16", marks=on_request),
    pytest.param("sm_86", 128, "bfloat16", marks=on_request),
    pytest.param("sm_90", 64, "float16", marks=on_request),
]
IN_FP32 = [256, pytest.param(64, marks=on_request), pytest.param(128, marks=on_request)]


@cache
def report_of(target, head_dim, dtype):
    return workbench.kernel_report(head_dim=head_dim, dtype=dtype, backward=True, targets=target)


def test_each_gpu_in_the_table_of_tiles_is_compiled_here():
    assert {row for _, row in TABLE} == {"sm_80", "sm_90", "sm_100", "small", "fp32"}


@pytest.mark.parametrize(("target", "head_dim", "dtype"), IN_HALF_PRECISION)
def test_inner_loops_are_lean_and_use_matrix_units_and_async_loads(target, head_dim, dtype):
    table = report_of(target, head_dim, dtype).table
    assert set(table["kernel"]) == {*PRODUCTS, "merge", "rope", "rope (2)"}
    assert table["fits"].all(), table

    products = table.set_index("kernel").loc[PRODUCTS]
    assert (products["matrix"] != "none").all(), table
    assert (products["async_copies"] > 0).all(), table
    assert products.loc["prefill", "matrix"] == MATRIX[target]
    if TUNED_FOR:
        spills = [0, 0, 0, KEY_GRAD_SPILLS.get((target, head_dim), 0)]
        assert (products["loop_spills"] <= spills).all(), table
        assert (products["waits"] <= [1, 1, 2, 2]).all(), table
        for name, most in GOALS.get((target, head_dim), {}).items():
            assert products.loc[name, "per_mflop"] <= most


@pytest.mark.parametrize("head_dim", IN_FP32)
def test_fp32_fits_the_smallest_gpu_and_uses_no_tf32(head_dim):
    report = report_of("sm_86", head_dim, "float32")
    assert report.table["fits"].all(), report
    assert not any(".tf32" in ptx for ptx in report.ptx.values())


def test_the_inner_loop_of_prefill_loads_k_and_v_and_is_mostly_the_softmax():
    report = report_of("sm_80", 128, "bfloat16")
    keys = look_up_tiles("prefill", "sm_80", 128, 2).keys
    assert report.table.set_index("kernel").loc["prefill", "loop_bytes"] == 2 * keys * 128 * 2
    lines = report.lines[report.lines["kernel"] == "prefill"]
    assert lines.nlargest(1, "in_loop")["function"].tolist() == ["attend_tile"]


def test_products_that_warps_repeat_count_as_cost():
    """Eight warps on 64 rows each compute the same scores twice."""
    heads = workbench.random_heads(64, head_dim=64)
    tiles = [workbench.Tiles(64, 32, 4, 2), workbench.Tiles(64, 32, 8, 2)]
    table = workbench.sweep_tiles(kernels.attention, *heads, tiles=tiles, target="sm_80")
    mflop = 2 * 2 * 64 * 32 * 64 / 1e6
    expected = table["loop_instructions"] * table["warps"] / mflop
    assert table["per_mflop"].tolist() == expected.round().tolist()


@triton.jit
def by_head(score, batch, head, position, key, extra):
    return score * tl.load(extra[0] + head)


@triton.jit
def by_head_grad(score, batch, head, position, key, extra):
    return tl.load(extra[0] + head)


def test_every_option_compiles_together():
    q, k, _ = workbench.random_heads(64, head_dim=48, device="cpu")
    v = k[..., :32]
    sinks, slopes = torch.zeros(2, 32)
    softmax = {"softcap": 30, "sinks": sinks, "return_lse": True}
    modifier = {"score_mod": by_head, "score_mod_grad": by_head_grad, "extra": (slopes,)}
    attend = partial(kernels.attention, window=9, prefix=2, **softmax, **modifier)

    def steps():
        attend(q[:, :, -16:], k, v)
        large_batch = [x.expand(99, -1, -1, -1) for x in (q[:, :, -1:], k, v)]
        attend(*large_batch)  # which needs no merge
        out, lse = attend(q.detach().requires_grad_(), k, v)
        (out.sum() + lse.sum()).backward()

    table = workbench.compile_report(steps, targets="sm_90", tiles=workbench.Tiles(16, 16)).table
    assert set(table["kernel"]) == {*PRODUCTS, "decode (2)", "merge"}
    assert table["fits"].all(), table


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
    assert table["kernel"].tolist() == ["rope", "rope (2)", "prefill"], table
    assert not TUNED_FOR or table["loop_spills"].sum() == 0, table


def test_a_new_length_never_compiles_again():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    def cache_key(launch):
        backend = make_backend(GPUTarget("cuda", 90, 32))
        kernel = launch.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        _, *key = bind(*launch.args, **launch.kwargs)
        return key

    def variants(queries, keys):
        q, k, v = workbench.random_heads(keys, queries=queries, heads=4, kv_heads=2, device="cpu")
        cos, sin = rotary_tables(queries, 64, dtype=q.dtype, device="cpu")
        spans = torch.zeros(1, 1, queries, 2, dtype=torch.int32)
        with triton_internals().recording() as launches, launch_settings(target="sm_90"):
            q.requires_grad_(queries > 1)
            options = {"cos": cos, "sin": sin, "spans": spans, "window": keys // 2}
            out = kernels.attention(q, k, v, backend="triton", **options)
            if queries > 1:
                out.backward(torch.empty_like(out))
        return str([cache_key(launch) for launch in launches])

    assert len({variants(length, length) for length in (17, 64, 1000, 4097)}) == 1
    assert len({variants(1, length) for length in (2, 17, 64, 1000, 4097)}) == 1


@triton.jit
def add_one(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)


def test_any_kernel_on_any_target():
    x = torch.zeros(256)
    report = workbench.compile_report(add_one, x, BLOCK=256, targets=["sm_100", "gfx942"])
    assert report.table[["matrix", "spill_bytes"]].to_numpy().tolist() == [["none", 0]] * 2
    assert ".entry add_one" in report.ptx["add_one", "sm_100"]
    assert not x.any()
    with pytest.raises(kit.KitError, match=r"(?s)does not compile.*power of 2"):
        workbench.compile_report(add_one, x, BLOCK=100)
    with pytest.raises(kit.KitError, match="not a known target"):
        workbench.compile_report(add_one, x, BLOCK=256, targets="H100")


def test_a_sweep_shows_spills_and_tiles_that_do_not_fit():
    tiles = [
        workbench.Tiles(512, 512),
        workbench.Tiles(128, 128, 4, 4),
        workbench.Tiles(128, 32, 8, 3),
    ]
    heads = workbench.random_heads(256)
    table = workbench.sweep_tiles(kernels.attention, *heads, tiles=tiles, target="sm_86")
    assert table["fits"].tolist() == [False, False, True]
    assert (table["error"] != "").tolist() == [True, True, False]
    assert (table["spill_bytes"][1:] > 0).tolist() == [True, False]


@pytest.mark.parametrize(
    ("registers", "shared", "share"), [(32, 0, 1), (128, 0, 0.25), (32, 100_000, 0.125)]
)
def test_occupancy(registers, shared, share):
    assert occupancy(GPUS["sm_80"], registers, shared, 8) == share
