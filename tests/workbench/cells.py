import torch

from kit import kernels
from tests.kernels.helpers import heads, tables

IN_BACKWARD = ("query_grad", "key_grad", "queries_that_see", "recompute_weights")


def assert_same_gradients(got, expected, inputs):
    ours = torch.autograd.grad(got.square().sum(), inputs)
    theirs = torch.autograd.grad(expected.square().sum(), inputs)
    torch.testing.assert_close(ours, theirs)


def assert_unedited_cell_is_right(name, cell):
    """Hold the function that a cell made to float64, in a decode step and in a prefill."""
    with kernels.count_launches() as launches:
        _assert_right(cell, queries=1, training=False)
        _assert_right(cell, queries=20, training=name.startswith(IN_BACKWARD))
    assert any(launch.startswith("edited") for launch in launches)


def _assert_right(cell, queries, training):
    inputs = [x.requires_grad_(training) for x in heads(q_len=queries, k_len=20)]
    options = tables(1, queries, 4)
    if "my_attention" in cell:
        function, reference = cell["my_attention"], kernels.reference.attention
        options |= {"window": 9, "prefix": 2}
    else:
        function, reference = cell["my_rope"], kernels.reference.rope
        inputs = inputs[:1]

    got = function(*inputs, **options)
    exact = reference(*(x.double() for x in inputs), **options)
    torch.testing.assert_close(got, exact.float())
    if training:
        ours = torch.autograd.grad(got.sum(), inputs)
        torch.testing.assert_close(ours, torch.autograd.grad(exact.sum(), inputs))
