"""What users saved with a release still opens: models, adapters, traces and kernel cells.

Each folder of `RELEASES` was written by the commit of its name, and is never regenerated.
"""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
from tests.tiny import DEVICE, assert_same_logits, logits
from tests.workbench.cells import assert_unedited_cell_is_right

DATA = Path(__file__).parent / "data"
RELEASES = FIRST, SECOND, THIRD = DATA / "22352e2", DATA / "ba4148a", DATA / "e1cd3f9"
MODELS = [
    *(FIRST / name for name in ("int8", "int4", "stretched", "kit-glm", "kit-gpt-neox")),
    *(SECOND / name for name in ("int8", "int4", "int4-experts", "stretched")),
    *(THIRD / name for name in ("int8", "int4", "int4-experts", "stretched")),
]
ADAPTERS = [
    FIRST / "lora-scaled-new-tokens",
    FIRST / "deep-prompt",
    SECOND / "lora-after-merge",
    THIRD / "lora-after-merge",
]
TRACES = [
    *(SECOND / "traces" / name for name in ("rerope", "values")),
    *(THIRD / "traces" / name for name in ("rerope", "values", "padded")),
]
VALUE_HEADS = [release / "value-head" for release in RELEASES]
# The six kernels, which between them call most device functions, and two of those.
CELLS = sorted(THIRD.glob("cells/*.py"))


def label(path):
    return path.relative_to(DATA).with_suffix("").as_posix()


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
    tuned = kit.load_model(folder.parent / "base", adapter=folder, dtype="float32")
    model = kit.add_value_head(tuned, folder)
    assert_same_logits(model(ids).values, expected)


@pytest.mark.parametrize("path", TRACES, ids=label)
def test_a_saved_trace_gives_the_same_weights(path):
    trace = kit.load_trace(path.with_suffix(".safetensors"))
    expected = load_file(path.with_name("weights.safetensors"))[path.name]
    torch.testing.assert_close(trace.weights(1, 2), expected)
    assert trace.pair_usage().shape == (2, 8)


def test_every_saved_folder_and_cell_is_covered():
    folders = {path for release in RELEASES for path in release.iterdir() if path.is_dir()}
    others = folders - {*MODELS, *ADAPTERS, *VALUE_HEADS}
    assert {path.name for path in others} == {"base", "cells", "traces"}
    assert len(CELLS) == 8


@pytest.mark.parametrize("path", CELLS, ids=label)
def test_a_kernel_cell_runs_and_is_right(path):
    pytest.importorskip("triton")
    assert_unedited_cell_is_right(path.stem, runpy.run_path(str(path)))
