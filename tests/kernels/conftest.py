import pytest
import torch

from kit.kernels import sdpa
from kit.kernels.launch import launch_settings
from kit.kernels.tile_sizes import Tiles
from tests.tiny import DEVICE


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Short inputs must cross tile edges. A GPU keeps the table's tiles, to test those."""
    monkeypatch.setattr(sdpa, "BAND", 16)
    with launch_settings(tiles=Tiles(16, 16) if DEVICE == "cpu" else None):
        yield


@pytest.fixture(autouse=True)
def unwritten_outputs_are_nan(monkeypatch):
    empty_like = torch.empty_like

    def nan_like(*args, **kwargs):
        return empty_like(*args, **kwargs).fill_(torch.nan)

    monkeypatch.setattr(torch, "empty_like", nan_like)
