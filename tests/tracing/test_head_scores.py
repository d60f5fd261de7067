import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kit
from kit import kernels
from tests.tiny import tiny_model, token_ids


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@settings(max_examples=10)
@given(length=st.integers(1, 300), distinct=st.integers(1, 250), batch=st.integers(1, 2))
@example(length=300, distinct=1, batch=1)
@example(length=1, distinct=1, batch=2)
def test_the_kernel_and_the_bands_give_the_same_scores(model, length, distinct, batch):
    """An edit that changes nothing forces the bands, which `test_trace.py` checks."""
    ids = token_ids(batch, length) % distinct
    plain = kit.trace(model, ids)
    with kit.edit_attention(model, score_mod=lambda score, *_: score):
        edited = kit.trace(model, ids)
    for trace, calls in ((plain, 2 * batch), (edited, 0)):
        with kernels.count_launches() as launches:
            trace.head_scores()
        assert launches["torch attention"] + launches["prefill"] + launches["decode"] == calls
    for table in ("head_scores", "entropy_by_position"):
        got = torch.tensor(getattr(plain, table)().to_numpy())
        expected = torch.tensor(getattr(edited, table)().to_numpy())
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-5, equal_nan=True)
