import pkgutil
import re
import runpy
from pathlib import Path

import pytest
import torch

import kit
from kit import kernels, workbench
from tests.tiny import tiny_model, tiny_tokenizer, token_ids
from tools import write_api
from tools.api_results import RESULTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.hub
def test_the_readmes_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    exec(example, {})
    assert 10 < float(capsys.readouterr().out.split()[0]) < 25  # unscaled, the perplexity is 35


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if page.stem not in ("api", "benchmarks")], ids=lambda page: page.name
)
def test_the_example_that_opens_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example := tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1])
    runpy.run_path(str(example), run_name="__main__")  # from a file, since Triton reads a kernel's source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (name, anchor)


def test_the_reference_has_every_public_name_as_it_is_now():
    page = write_api.PAGE.read_text()
    assert page == write_api.render(), "If the change keeps old programs working, run python -m tools.write_api"
    for module in (kit, kit.kernels, kit.workbench):
        assert all(re.search(rf"`{module.__name__}\.{name}\b", page) for name in module.__all__)


def every_result(folder):
    """By the first name that the reference gives for each."""
    model, tokenizer, ids = tiny_model(max_position_embeddings=200), tiny_tokenizer(), token_ids(2, 210)
    kit.save(model, folder)
    trace, generation = kit.trace(model, ids[:, :9]), kit.generate(model, tokenizer, "a", max_new_tokens=2)
    (lab := kit.rope_lab(model, ids)).measure()
    with kit.load_split(folder, ranks=1) as split:
        yield "load_split", split
    yield from {
        "read_spec": (spec := kit.read_spec(model)),
        "spec.rope": spec.rope,
        "estimate_memory": kit.estimate_memory(spec),
        "load_report": kit.load_report(kit.load_model(folder)),
        "generate": generation,
        "generation.choices()": generation.choices(),
        "edit_attention": kit.ablate_heads(tiny_model(), [(0, 0)]),
        "use_kernels": kit.use_kernels(tiny_model()),
        "scale_rope": kit.scale_rope(tiny_model(), "yarn", factor=2),
        "shift_attention": kit.shift_attention(tiny_model()),
        "supports": kit.supports(model),
        "trace": trace,
        "trace.pair_scores": trace.pair_scores(0, 0, 2, 1),
        "trace.view": trace.view(),
        "view.explore": trace.view().explore(),
        "compare_rope": kit.compare_rope(model, ids, ["yarn"]),
        "fit_rope": kit.fit_rope(model, ids, length=210, steps=1),
        "explain_rope": kit.explain_rope(spec, ["yarn"]),
        "rope_lab": lab,
        "passkey": kit.passkey(model, tokenizer, lengths=200, depths=0, trials=1),
        "retrieval_heads": kit.retrieval_heads(model, tokenizer, length=200, trials=1),
        "quantize": kit.quantize(tiny_model(), "int8"),
        "compare_quantization": kit.compare_quantization(model, tokenizer, ids[:, :12], "int8", new_tokens=2),
        "find_outliers": kit.find_outliers(model, ids),
        "prepare_for_training": kit.prepare_for_training(tiny_model()),
        "add_value_head": kit.add_value_head(model),
        "plan_blocks": kit.plan_blocks(folder, 0),
        "load_blocks": kit.load_blocks(folder, 0),
        "check_attention": workbench.check_rope(kernels.reference.rope),
        "compile_report": workbench.compile_report(
            kernels.rope, torch.ones(1, 1, 8, 16), *torch.ones(2, 1, 8, 8), targets="sm_80"
        ),
        "trial": workbench.trial(model, ids),
    }.items()


def test_each_result_has_the_attributes_and_columns_that_the_reference_lists(tmp_path):
    pytest.importorskip("triton")
    pytest.importorskip("anywidget")
    real = dict(every_result(tmp_path))
    for listed in (result for results in RESULTS.values() for result in results):
        result = real.pop(listed.source.split("`")[1])
        assert not listed.path or isinstance(result, pkgutil.resolve_name(f"kit.{listed.path}"))
        assert set(listed.members.split()) <= set(dir(result))
        for name, columns in listed.columns.items():
            table = eval(f"result.{name}".rstrip("."))
            assert [column for column in table if " " not in column] == columns.split()
    assert real == {}
