"""The two promises: what a release saved still opens, and what was written against it still runs.

`data/22352e2` was written by that commit, and is never regenerated.
"""

import importlib
import inspect
import json
import operator
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kit
from kit import kernels
from tests.kernels.helpers import heads, tables
from tests.tiny import DEVICE, assert_same_logits, logits

RELEASE = Path(__file__).parent / "data" / "22352e2"
FUNCTIONS, RESULTS = (json.loads((RELEASE / f"{name}.json").read_text()) for name in ("functions", "results"))
EXPECTED = load_file(RELEASE / "expected.safetensors", device=DEVICE)
IDS = EXPECTED["input_ids"]
CELLS = sorted(RELEASE.glob("cells/*.py"))


@pytest.mark.parametrize("name", ["int8", "int4", "stretched", "kit-glm", "kit-gpt-neox"])
def test_a_saved_model_gives_the_same_logits(name):
    assert_same_logits(logits(kit.load_model(RELEASE / name, dtype="float32"), IDS)[:, -4:], EXPECTED[name])


@pytest.mark.parametrize("name", ["lora-scaled-new-tokens", "deep-prompt"])
def test_a_saved_adapter_gives_the_same_logits(name):
    model = kit.load_model(RELEASE / "base", adapter=RELEASE / name, dtype="float32")
    assert_same_logits(logits(model, IDS)[:, -4:], EXPECTED[name])


def test_a_saved_value_head_gives_the_same_values():
    folder = RELEASE / "value-head"
    model = kit.add_value_head(kit.load_model(RELEASE / "base", adapter=folder, dtype="float32"), folder)
    assert_same_logits(model(IDS).values, EXPECTED["value-head"])


def test_every_saved_folder_and_cell_is_covered():
    assert {path.name for path in RELEASE.iterdir() if path.is_dir()} - {"base", "cells"} == set(EXPECTED) - {
        "input_ids"
    }
    assert len(CELLS) == 18


@pytest.mark.parametrize("path", CELLS, ids=lambda path: path.stem)
def test_a_kernel_cell_runs_and_is_right(path):
    pytest.importorskip("triton")
    cell = runpy.run_path(str(path))
    is_attention = "my_attention" in cell
    function = cell["my_attention" if is_attention else "my_rope"]
    reference = kernels.reference.attention if is_attention else kernels.reference.rope
    in_backward = "grad" in path.stem or path.stem == "queries_that_see"
    with kernels.count_launches() as launches:
        for length, training in ((1, False), (20, in_backward)):
            tensors = [x.requires_grad_(training) for x in heads(q_len=length)[: 3 if is_attention else 1]]
            options = tables(1, length, 4) | ({"window": 9, "prefix": 2} if is_attention else {})
            got, exact = function(*tensors, **options), reference(*(x.double() for x in tensors), **options)
            torch.testing.assert_close(got, exact.float())
            if training:
                torch.testing.assert_close(*(torch.autograd.grad(out.sum(), tensors) for out in (got, exact)))
    assert any(launch.startswith("edited") for launch in launches)


def parameters(function):
    """Each as "KIND name=default", as the pinned files have them."""
    described = []
    for one in inspect.signature(function).parameters.values():
        default = f"<{one.default.__name__}>" if inspect.isfunction(one.default) else repr(one.default)
        described.append(f"{one.kind.name} {one.name}" + ("" if one.default is one.empty else f"={default}"))
    return described


def assert_takes_every_old_call(now, released):
    positional = [one for one in released if one.startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in one or one.startswith("VAR_") for one in set(now) - set(released))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_parameters_and_defaults(name):
    assert_takes_every_old_call(parameters(operator.attrgetter(name)(kit)), FUNCTIONS[name])


def test_results_keep_their_attributes_and_methods():
    names = [found.name for found in pkgutil.walk_packages(kit.__path__, "kit.") if found.name != "kit.__main__"]
    if importlib.util.find_spec("triton") is None:
        names = [name for name in names if not name.startswith("kit.kernels.")]
    classes = {
        name: value
        for module in map(importlib.import_module, names)
        for name, value in vars(module).items()
        if inspect.isclass(value) and value.__module__ == module.__name__
    }
    for name, members in RESULTS.items():
        annotated = {field for base in classes[name].__mro__ for field in inspect.get_annotations(base)}
        for member, released in members.items():
            assert member in annotated or hasattr(classes[name], member), (name, member)
            if released is not None:
                assert_takes_every_old_call(parameters(getattr(classes[name], member))[1:], released)
