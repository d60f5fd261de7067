import pytest

from kit.bench import kernel_work, kernels
from kit.kernels import backward, launch
from tests.tiny import DEVICE

pytest.importorskip("triton")


def test_each_kernel_is_tried_alone_on_each_candidate_and_the_fastest_is_named(monkeypatch):
    """The kernels really run and are checked. Their times are made up from their tiles."""
    launched = {}

    def noting_tiles(kernel, grid, *args, **kwargs):
        if kwargs["BLOCK_Q"] == 512:
            raise RuntimeError("out of shared memory")
        launched[kernel.__name__] = kwargs["BLOCK_K"]
        launch.launch(kernel, grid, *args, **kwargs)

    monkeypatch.setattr(backward, "launch", noting_tiles)
    monkeypatch.setattr(kernel_work, "median_milliseconds", lambda *_, **__: sum(launched.values()))
    monkeypatch.setattr(kernels, "CANDIDATES", {"key_grad": [(512, 16, 4, 2), (32, 16, 4, 2)]})
    monkeypatch.setattr(kernels, "TOKENS", {"key_grad": 40})
    times = kernels.time_tiles(kernels.Heads(2, 1, "float16", DEVICE), head_dims=[64])
    assert times["in table"].tolist() == [True, False, False]
    assert "shared memory" in times["note"][1]
    assert launched["query_grad_kernel"] > launched["key_grad_kernel"] == 16

    (best,) = kernels.best_tiles(times).to_dict("records")
    assert best["tiles best"] == "(32, 16, 4, 2)"
    assert best["speedup"] == times["ms"][0] / times["ms"][2] > 1
