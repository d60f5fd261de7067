"""The two promises: what a release saved still opens, and what was written against it still runs.

Each folder of `RELEASES` was written by the commit of its name, and is never regenerated.
"""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
from kit import kernels
from tests.kernels.helpers import heads, tables
from tests.tiny import DEVICE, assert_same_logits, logits

RELEASES = [Path(__file__).parent / "data" / commit for commit in ("22352e2", "ba4148a", "e1cd3f9")]
FIRST, SECOND, THIRD = RELEASES
MODELS = [FIRST / name for name in ("int8", "int4", "stretched", "kit-glm", "kit-gpt-neox")]
MODELS += [
    one / name for one in (SECOND, THIRD) for name in ("int8", "int4", "int4-experts", "stretched")
]
ADAPTERS = [FIRST / "lora-scaled-new-tokens", FIRST / "deep-prompt", SECOND / "lora-after-merge"]
ADAPTERS += [THIRD / "lora-after-merge"]
TRACES = [one / "traces" / name for one in (SECOND, THIRD) for name in ("rerope", "values")]
TRACES += [THIRD / "traces" / "padded"]
VALUE_HEADS = [release / "value-head" for release in RELEASES]
CELLS = [cell for release in RELEASES for cell in sorted(release.glob("cells/*.py"))]


def label(path):
    return "/".join(path.parts[path.parts.index("data") + 1 :]).removesuffix(".py")


def ids_and_output(folder):
    expected = load_file(folder.parent / "expected.safetensors", device=DEVICE)
    return expected["input_ids"], expected[folder.name]


@pytest.mark.parametrize("folder", MODELS, ids=label)
def test_a_saved_model_gives_the_same_logits(folder):
    ids, expected = ids_and_output(folder)
    assert_same_logits(logits(kit.load_model(folder, dtype="float32"), ids)[:, -4:], expected)


@pytest.mark.parametrize("folder", ADAPTERS, ids=label)
def test_a_saved_adapter_gives_the_same_logits(folder):
    ids, expected = ids_and_output(folder)
    model = kit.load_model(folder.parent / "base", adapter=folder, dtype="float32")
    assert_same_logits(logits(model, ids)[:, -4:], expected)


@pytest.mark.parametrize("folder", VALUE_HEADS, ids=label)
def test_a_saved_value_head_gives_the_same_values(folder):
    ids, expected = ids_and_output(folder)
    model = kit.add_value_head(
        kit.load_model(folder.parent / "base", adapter=folder, dtype="float32"), folder
    )
    assert_same_logits(model(ids).values, expected)


@pytest.mark.parametrize("path", TRACES, ids=label)
def test_a_saved_trace_gives_the_same_weights(path):
    trace = kit.load_trace(path.with_suffix(".safetensors"))
    expected = load_file(path.with_name("weights.safetensors"))[path.name]
    torch.testing.assert_close(trace.weights(1, 2), expected)
    assert trace.pair_usage().shape == (2, 8)


def test_every_saved_folder_and_cell_is_covered():
    folders = {path for release in RELEASES for path in release.iterdir() if path.is_dir()}
    assert {path.name for path in folders - {*MODELS, *ADAPTERS, *VALUE_HEADS}} == {
        "base",
        "cells",
        "traces",
    }
    assert len(CELLS) == 18 + 24


@pytest.mark.parametrize("path", CELLS, ids=label)
def test_a_kernel_cell_runs_and_is_right(path):
    pytest.importorskip("triton")
    cell = runpy.run_path(str(path))
    is_attention = "my_attention" in cell
    function = cell["my_attention" if is_attention else "my_rope"]
    reference = kernels.reference.attention if is_attention else kernels.reference.rope
    in_backward = path.stem.startswith(
        ("query_grad", "key_grad", "queries_that_see", "recompute_weights")
    )
    with kernels.count_launches() as launches:
        for length, training in ((1, False), (20, in_backward)):
            tensors = [
                x.requires_grad_(training) for x in heads(q_len=length)[: 3 if is_attention else 1]
            ]
            options = tables(1, length, 4) | ({"window": 9, "prefix": 2} if is_attention else {})
            got, exact = (
                function(*tensors, **options),
                reference(*(x.double() for x in tensors), **options),
            )
            torch.testing.assert_close(got, exact.float())
            if training:
                torch.testing.assert_close(
                    *(torch.autograd.grad(out.sum(), tensors) for out in (got, exact))
                )
    assert any(launch.startswith("edited") for launch in launches)
