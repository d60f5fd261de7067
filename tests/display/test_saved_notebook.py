import base64
import copy
import re

import numpy as np
import pytest

import kit
from kit.display.saved_notebook import STATE, VIEW
from kit.lab_extension import keep_widgets_visible
from tests.browser import write_notebook
from tests.tiny import tiny_model, token_ids
from tests.tracing.test_explorer import unpack

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
pytestmark = pytest.mark.jupyter

NESTED_BARS = """
for _ in progress(range(2), delay=0):
    for _ in range(30):
        list(progress(range(2), delay=0))
"done"
"""
PICTURE = ["image/png", "text/plain"]
SCRIPT = ["application/javascript", "text/plain"]
CELLS = [
    "import kit\nfrom tests.tiny import *\n"
    "explorer = kit.trace(tiny_model(), token_ids(1, 20)).view().explore()",
    "explorer",
    "explorer.query.value = 7",
    "kit.estimate_memory().explore()",
    "from tqdm.auto import tqdm\nfor _ in tqdm(range(3)): pass",
    "from kit.display.progress import progress\n"
    "for step in progress(range(3), delay=0):\n    if step: raise KeyboardInterrupt",
    "(lab := kit.rope_lab(tiny_model(), token_ids(1, 40)))",
    "lab.measure()",
    NESTED_BARS,
    NESTED_BARS,
]


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    path = write_notebook(tmp_path_factory.mktemp("saved") / "a.ipynb", CELLS)
    notebook = nbformat.read(path, as_version=4)
    return nbclient.NotebookClient(notebook, allow_errors=True).execute()


def kinds(cell):
    return [sorted(output.get("data", [output["output_type"]])) for output in cell["outputs"]]


def widget_models(notebook):
    return notebook.metadata.widgets[STATE]["state"]


def test_updating_one_buffer_saves_all_of_them(executed):
    widget = executed.cells[1].outputs[0].data[VIEW]["model_id"]
    model = widget_models(executed)[widget]
    saved = {buffer["path"][0]: base64.b64decode(buffer["data"]) for buffer in model["buffers"]}
    weights = kit.trace(tiny_model(), token_ids(1, 20)).weights(0, 0)
    np.testing.assert_allclose(unpack(saved["overview"])[1], weights.flatten(), atol=1e-6)
    np.testing.assert_allclose(unpack(saved["row"])[1], weights[7, :8], atol=1e-6)


def test_no_dead_widget_or_progress_bar_is_saved(executed):
    # Our bar has cleared itself, wherever it is saved.
    assert kinds(executed.cells[5]) == [[], ["error"]]
    notebook = copy.deepcopy(executed)
    for _ in range(2):
        keep_widgets_visible(notebook)
        assert kinds(notebook.cells[1]) == [[VIEW, "text/plain"], PICTURE, SCRIPT]
    assert len(widget_models(notebook)) < len(widget_models(executed))
    del notebook.metadata["widgets"]
    keep_widgets_visible(notebook)
    expected = [[], [PICTURE, SCRIPT], [], [PICTURE], [], [["error"]], [PICTURE], []]
    expected += [[["text/plain"]]] * 2
    assert [kinds(cell) for cell in notebook.cells] == expected
    nbformat.validate(nbformat.from_dict(notebook))


def test_results_last_through_a_save_from_a_page_whose_kernel_has_restarted(executed):
    on_disk = copy.deepcopy(executed)
    keep_widgets_visible(on_disk)
    in_browser = copy.deepcopy(executed)
    del in_browser.metadata["widgets"]
    keep_widgets_visible(in_browser, earlier=on_disk)
    (output,) = in_browser.cells[6].outputs
    assert 'kit.scale_rope(model, "yarn"' in output["data"]["text/plain"]
    assert output["data"]["image/png"] != executed.cells[6].outputs[0].data["image/png"]


def test_an_export_that_sanitizes_shows_the_picture_and_no_script(executed):
    notebook = copy.deepcopy(executed)
    keep_widgets_visible(notebook)
    exporter = pytest.importorskip("nbconvert").HTMLExporter(sanitize_html=True)
    page, _ = exporter.from_notebook_node(nbformat.from_dict(notebook))
    assert page.count('width="811"') == 3
    assert "WeightMap" not in re.sub(r"(?s)<script.*?</script>", "", page)


def test_a_cell_s_progress_bars_share_one_output_so_that_its_result_stays_in_view(executed):
    assert [kinds(cell) for cell in executed.cells[-2:]] == [[[], ["text/plain"]]] * 2
