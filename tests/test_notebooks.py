from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
run_notebooks = pytest.importorskip("tools.run_notebooks")

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))

# For each notebook: its sizes turned down, and something that its output must then say.
REDUCED = {
    "01_quickstart": (
        {"MODEL": "EleutherAI/pythia-70m", "NEW_TOKENS": 4, "KERNEL_TOKENS": 2, "PAGE_TOKENS": 64},
        "same tokens: True",
    ),
    "02_configs": ({"LENGTH": 4096}, "derived: rope_ratio"),
    "03_attention": (
        {"SINK_TOKENS": 64, "LONG_TOKENS": 256, "RANDOM_DRAWS": 1},
        "[(3, 6), (3, 5), (3, 1)]",
    ),
    "04_rope_scaling": (
        {
            "TRAINED_LENGTH": 96,
            "FACTOR": 2,
            "DOCUMENTS": 2,
            "FIT_FACTOR": 2,
            "FIT_STEPS": 1,
            "TRIALS": 1,
        },
        "95% interval",
    ),
    "05_kernel_workbench": (
        {
            "TRIAL_TOKENS": 32,
            "FACTOR": 1.02,
            "TILES": [(64, 64, 4, 2)],
            "SPARSE_TOKENS": 100,
            "KEPT_TILES": [1],
        },
        "block_sparse passed all",
    ),
    "06_quantize": (
        {
            "MODEL": "EleutherAI/pythia-70m",
            "TOKENS": 128,
            "CALIBRATION_TOKENS": 512,
            "NEW_TOKENS": 3,
            "COMPILE": False,
        },
        "same logits: True",
    ),
    "07_finetune": (
        {"LENGTH": 128, "FACTOR": 2, "STEPS": 1, "SHORT_STEPS": 2},
        "same loss after reloading: True",
    ),
    "08_large_models": (
        {"MODEL": "EleutherAI/pythia-70m", "LAYER": 5, "TOKENS": 32, "NEW_TOKENS": 3},
        "same output: True",
    ),
    "09_your_own_idea": (
        {"MODEL": "EleutherAI/pythia-70m", "LENGTH": 128, "DOCUMENTS": 2, "KEPT": 16, "EVERY": 24}
        | {"KERNEL_LENGTH": 32},
        "fading, in the kernel",
    ),
    "10_attribution": (
        {"FILLER_TOKENS": 50, "CONFIRMED": 3, "MOST_HIDDEN": 1},
        "of the difference",
    ),
    "11_position_schemes": ({"TRAINED_LENGTH": 64, "DOCUMENTS": 2, "STEPS": 1}, "learned factors"),
    "12_evidence": (
        {"MODEL": "EleutherAI/pythia-70m", "LENGTHS": [80, 112], "KEPT": 64, "QUESTIONS": 1},
        "read 7 prompts, for 16 answers",
    ),
    "13_check_a_kernel": ({"ROWS": 3}, "A race: program"),
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_committed_executed_small_and_free_of_warnings(path):
    assert run_notebooks.problems(nbformat.read(path, as_version=4)) == []


@pytest.mark.hub
@pytest.mark.jupyter
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_from_top_to_bottom(path):
    parameters, expected = REDUCED[path.stem]
    notebook = run_notebooks.execute(path, parameters)
    assert run_notebooks.problems(notebook) == []
    assert expected in str([cell.get("outputs") for cell in notebook.cells])
