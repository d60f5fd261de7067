"""Shift+Tab teaches: each public function lists its arguments, and ends with an example."""

import doctest
import inspect
import operator
import re
import shutil

import pytest
import torch

import kit
from tests.tiny import PYTHIA, SMOLLM, tiny_model, tiny_tokenizer

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
NAMES = [
    *kit.__all__,
    *(f"kernels.{name}" for name in kit.kernels.__all__),
    *(f"kernels.reference.{name}" for name in ("rope", "attention")),
    *(f"workbench.{name}" for name in kit.workbench.__all__),
]
FUNCTIONS = {name: operator.attrgetter(name)(kit) for name in NAMES}
FUNCTIONS = {name: one for name, one in FUNCTIONS.items() if inspect.isfunction(one)}


class ShownOutputOnly(doctest.OutputChecker):
    """An example need not show its output, which often depends on the model."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny_model(max_position_embeddings=256).save_pretrained(folder)
    tiny_tokenizer(pad_token="<pad>", chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_lists_each_argument_and_ends_with_an_example(name):
    text = inspect.getdoc(FUNCTIONS[name])
    arguments = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    listed = re.findall(r"^    \**(\w+):", arguments, re.MULTILINE)
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    assert listed == [one for one in parameters if not one.startswith("_")]
    assert re.findall(r"^(\w+):$", text, re.MULTILINE)[-1] == "Example"
    assert f"{name}(" in text.partition("\nExample:\n")[2]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example_runs(name, checkpoint, tmp_path, monkeypatch):
    if name.startswith("workbench."):
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    for hub_id in (SMOLLM, PYTHIA):  # a folder of that name is found before the Hub is asked
        shutil.copytree(checkpoint, hub_id)
    model, tokenizer = kit.load(SMOLLM, dtype="float32")
    ids = tokenizer(kit.sample_text()[:64], return_tensors="pt").input_ids.to(model.device)
    given = {"kit": kit, "torch": torch, "model": model, "tokenizer": tokenizer, "ids": ids}
    text = inspect.getdoc(FUNCTIONS[name])
    example = doctest.DocTestParser().get_doctest(text, given, name, None, 0)
    runner = doctest.DocTestRunner(ShownOutputOnly(), optionflags=doctest.NORMALIZE_WHITESPACE)
    outcome = runner.run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0
