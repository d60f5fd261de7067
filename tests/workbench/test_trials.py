from functools import partial

import pytest
import torch

import kit
from kit import kernels, workbench
from tests.tiny import PYTHIA, logits, padded_batch, tiny_model, token_ids

windowed = partial(kernels.attention, window=3)


def test_it_names_the_first_changed_layer_and_measures_the_effect():
    model, ids = tiny_model(num_hidden_layers=3), token_ids(2, 12)
    result = workbench.trial(model, ids, attention=windowed, layers=[1])
    assert result.first_diverging_layer == 1
    assert kit.active_patches(model) == []

    before = logits(model, ids)[:, :-1].log_softmax(-1)
    loss_before = model(ids, labels=ids).loss.item()
    kit.use_kernels(model, attention=windowed, layers=[1])
    after = logits(model, ids)[:, :-1].log_softmax(-1)
    loss_after = model(ids, labels=ids).loss.item()
    kl = (before.exp() * (before - after)).sum(-1).mean()
    assert result.kl == pytest.approx(kl.item(), rel=1e-3)
    assert result.loss_change == pytest.approx(loss_after - loss_before, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_do_not_diverge_and_an_earlier_patch_returns(backend, dtype):
    model = tiny_model().to(dtype)
    patch = kit.use_kernels(model, attention=windowed)
    result = workbench.trial(model, padded_batch(), backend=backend)
    assert result.first_diverging_layer is None
    assert patch.active
    assert not patch.launches


def test_only_a_function_that_names_layer_is_given_it():
    seen = []

    def named(q, k, v, layer):
        seen.append(layer)
        return kernels.attention(q, k, v)

    def unnamed(q, k, v, **options):
        seen.append(options.get("layer"))
        return kernels.attention(q, k, v)

    model = tiny_model(num_hidden_layers=3)
    for function in (named, unnamed):
        with kit.use_kernels(model, attention=function, layers=[0, 2]):
            logits(model, token_ids(1, 5))
    assert seen == [0, 2, None, None]


@pytest.mark.parametrize("raises", [False, True])
def test_a_kernel_that_is_wrong_only_in_decoding_diverges(raises):
    def wrong_in_decoding(q, k, v, layer):
        out = kernels.attention(q, k, v)
        if q.shape[2] == k.shape[2] or layer == 0:
            return out
        assert not raises, "no decoding"
        return out * 0.99

    result = workbench.trial(tiny_model(), token_ids(2, 12), attention=wrong_in_decoding)
    assert result.first_diverging_layer == 1
    assert result.table["phase"].tolist() == ["prefill", "decode"]
    assert ("no decoding" if raises else "only in decoding") in repr(result)


def test_nan_diverges():
    result = workbench.trial(tiny_model(), token_ids(1, 8), attention=lambda q, k, v: q * torch.nan)
    assert result.first_diverging_layer == 0
    assert "nan" in repr(result)


@pytest.mark.hub
def test_pythias_noisy_layers_are_no_false_alarm(real_model, backend):
    model, tokenizer = real_model(PYTHIA)
    result = workbench.trial(model, tokenizer(kit.sample_text()[:400]), backend=backend)
    assert result.first_diverging_layer is None
