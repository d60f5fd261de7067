import pytest
import torch

import kit
from tests.tiny import PYTHIA, SMOLLM, tiny_model, token_ids


@pytest.mark.parametrize("probe", [kit.trace, kit.perplexity])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_too_large_for_their_dtype_are_reported(probe, dtype):
    model, ids = tiny_model(), token_ids(1, 12)
    probe(tiny_model().to(dtype), ids)
    model.model.layers[1].self_attn.q_proj.weight.data *= 1000
    probe(model, ids)
    with pytest.warns(kit.KitWarning, match=r'layers \[1\].*dtype="float32"'):
        probe(model.to(dtype), ids)


@pytest.mark.hub
def test_pythia_is_reported_and_smollm_is_not():
    kit.trace(kit.load_model(SMOLLM, dtype="bfloat16"), token_ids(1, 64))
    with pytest.warns(kit.KitWarning, match="too large for float16"):
        kit.trace(kit.load_model(PYTHIA, dtype="float16"), token_ids(1, 64))
