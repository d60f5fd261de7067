import pytest
import torch

import kit
from kit.devices import choose_dtype
from tests.tiny import PYTHIA, SMOLLM, logits, tiny_model, token_ids


@pytest.mark.parametrize("probe", [kit.trace, kit.perplexity])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_too_large_for_their_dtype_are_reported(probe, dtype):
    model = tiny_model()
    ids = token_ids(1, 12)
    probe(tiny_model().to(dtype), ids)
    model.model.layers[1].self_attn.q_proj.weight.data *= 1000
    probe(model, ids)
    with pytest.warns(kit.KitWarning, match=r'layers \[1\].*dtype="float32"'):
        probe(model.to(dtype), ids)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`dtype="auto"` starts from what it would choose on a GPU. The model stays where it is."""
    monkeypatch.setattr(
        "kit.loading.request.choose_dtype",
        lambda dtype, saved, _: choose_dtype(dtype, saved, torch.device("mps")),
    )


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("options", "dtype", "enlarged", "expected"),
    [
        ({}, torch.float16, None, "float16"),
        ({}, torch.bfloat16, "self_attn.q_proj", "float32"),
        ({}, torch.float16, "mlp.up_proj", "float32"),
        ({"quantize": "int8"}, torch.bfloat16, None, "bfloat16"),
        ({"quantize": "int8"}, torch.float16, "mlp.up_proj", "float32"),
        ({"stream": True}, torch.bfloat16, None, "bfloat16"),
        ({"stream": True}, torch.bfloat16, "self_attn.q_proj", "float32"),
    ],
)
def test_the_automatic_dtype_is_one_that_the_model_fits(
    tmp_path, options, dtype, enlarged, expected
):
    model = tiny_model()
    if enlarged:
        model.model.layers[1].get_submodule(enlarged).weight.data *= 50_000
    model.to(dtype).save_pretrained(tmp_path)
    loaded = kit.load_model(tmp_path, **options)
    assert kit.load_report(loaded).dtype == expected
    assert torch.equal(logits(loaded), logits(kit.load_model(tmp_path, dtype=expected, **options)))
    assert kit.load_model(tmp_path, dtype=dtype).dtype == dtype


@pytest.mark.hub
@pytest.mark.usefixtures("as_on_a_gpu")
def test_pythia_needs_float32():
    assert kit.load_model(PYTHIA).dtype == torch.float32
    with pytest.warns(kit.KitWarning, match="too large for float16"):
        kit.trace(kit.load_model(PYTHIA, dtype="float16"), token_ids(1, 64))


@pytest.mark.hub
@pytest.mark.usefixtures("as_on_a_gpu")
def test_smollm_keeps_its_half_type_and_draws_no_warning():
    model = kit.load_model(SMOLLM)
    assert model.dtype == torch.bfloat16
    kit.trace(model, token_ids(1, 16))
