import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import kit
from tests.results import columns_of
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
    "page",
    [page for page in PAGES[1:] if page.stem not in ("api", "benchmarks")],
    ids=lambda page: page.name,
)
def test_the_example_that_opens_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example := tmp_path / "example.py").write_text(
        re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
    )
    runpy.run_path(
        str(example), run_name="__main__"
    )  # from a file, since Triton reads a kernel's source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                name,
                anchor,
            )


def test_the_reference_has_every_public_name_as_it_is_now():
    page = write_api.PAGE.read_text()
    assert page == write_api.render(), (
        "If the change keeps old programs working, run python -m tools.write_api"
    )
    for module in (kit, kit.kernels, kit.workbench):
        assert all(re.search(rf"`{module.__name__}\.{name}\b", page) for name in module.__all__)


def test_each_result_has_the_attributes_and_columns_that_the_reference_lists(results):
    listed = {
        result.source.split("`")[1]: result for section in RESULTS.values() for result in section
    }
    assert listed.keys() == results.keys()
    for source, entry in listed.items():
        result = results[source]
        assert not entry.path or isinstance(result, pkgutil.resolve_name(f"kit.{entry.path}"))
        assert set(entry.members.split()) <= set(dir(result))
        for table, columns in entry.columns.items():
            assert [
                column for column in columns_of(result, table) if " " not in column
            ] == columns.split()
