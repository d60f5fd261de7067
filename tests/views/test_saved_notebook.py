import base64
import copy

import numpy as np
import pytest

import kit
from kit.views.saved_notebook import STATE, VIEW, keep_widgets_visible
from tests.browser import write_notebook
from tests.tiny import tiny_model, token_ids
from tests.views.test_explorer import unpack

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
pytestmark = pytest.mark.jupyter

CELLS = [
    "import kit\nfrom tests.tiny import *\nexplorer = kit.trace(tiny_model(), token_ids(1, 20)).view().explore()",
    "explorer",
    "explorer.query.value = 7",
    "kit.estimate_memory().explore()",
    "from tqdm.auto import tqdm\nfor _ in tqdm(range(3)): pass",
    "from kit.display import progress\nfor step in progress(range(3), delay=0):\n    if step: raise KeyboardInterrupt",
]


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    notebook = nbformat.read(write_notebook(tmp_path_factory.mktemp("saved") / "a.ipynb", CELLS), as_version=4)
    return nbclient.NotebookClient(notebook, allow_errors=True).execute()


def kinds(cell):
    return [sorted(output.get("data", [output["output_type"]])) for output in cell["outputs"]]


def test_updating_one_buffer_saves_all_of_them(executed):
    model = executed.metadata.widgets[STATE]["state"][executed.cells[1].outputs[0].data[VIEW]["model_id"]]
    saved = {buffer["path"][0]: base64.b64decode(buffer["data"]) for buffer in model["buffers"]}
    weights = kit.trace(tiny_model(), token_ids(1, 20)).weights(0, 0)
    np.testing.assert_allclose(unpack(saved["overview"])[1], weights.flatten(), atol=1e-6)
    np.testing.assert_allclose(unpack(saved["row"])[1], weights[7, :8], atol=1e-6)


def test_no_dead_widget_or_progress_bar_is_saved(executed):
    assert kinds(executed.cells[5]) == [[], ["error"]]  # our bar has cleared itself, wherever it is saved
    notebook = copy.deepcopy(executed)
    for _ in range(2):
        keep_widgets_visible(notebook)
        assert kinds(notebook.cells[1]) == [[VIEW, "image/png", "text/plain"], ["text/html"]]
    del notebook.metadata["widgets"]
    keep_widgets_visible(notebook)
    picture = ["image/png", "text/plain"]
    assert list(map(kinds, notebook.cells)) == [[], [picture, ["text/html"]], [], [picture], [], [["error"]]]
    nbformat.validate(nbformat.from_dict(notebook))
