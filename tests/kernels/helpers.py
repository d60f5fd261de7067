import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kit import kernels
from kit.kernels.reference import allowed_error, largest_error
from tests.tiny import DEVICE

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def heads(
    batch=1, q_heads=2, kv_heads=1, q_len=40, k_len=None, head_dim=16, dtype=torch.float32, v_dim=0
):
    """[q, k, v]. Unless they are given, `k_len` is `q_len` and `v_dim` is `head_dim`."""
    k_len = q_len if k_len is None else k_len
    q = randn(batch, q_heads, q_len, head_dim, dtype=dtype, seed=0)
    k = randn(batch, kv_heads, k_len, head_dim, dtype=dtype, seed=1)
    v = randn(batch, kv_heads, k_len, v_dim or head_dim, dtype=dtype, seed=2)
    return [q, k, v]


def tables(batch, tokens, pairs):
    angles = 3 * randn(batch, tokens, pairs, seed=7)
    return {"cos": angles.cos(), "sin": angles.sin()}


def spans_of(first, stop):
    """From anything that broadcasts to [B, H, Tq]."""
    first, stop = torch.broadcast_tensors(torch.as_tensor(first), torch.as_tensor(stop))
    both = torch.stack([first, stop], dim=-1)
    return both.view((1,) * (4 - both.ndim) + both.shape).to(DEVICE, torch.int32)


@st.composite
def cases(draw, q_lens):
    """([q, k, v], options), with any kind of mask and rotation."""

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    batch, kv_heads, group = one_of((1, 1, 1), (2, 1, 2), (1, 2, 2), (1, 1, 3))
    q_heads = kv_heads * group
    q_len = draw(q_lens)
    k_len = draw(st.integers(1, 70))
    head_dim = one_of(8, 16, 24)
    options = {
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.integers(1, 50)),
        "prefix": draw(st.just(0) | st.integers(1, 20)),
        "scale": one_of(None, 0.4),
    }
    if draw(st.booleans()):
        shape = (one_of(1, batch), one_of(1, q_heads), q_len)
        generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        first, stop = torch.randint(-2, k_len + 3, (2, *shape), generator=generator)
        options["spans"] = spans_of(first // 2, stop + one_of(0, k_len))
    if draw(st.booleans()):
        pairs = draw(st.integers(1, head_dim // 2))
        options |= tables(one_of(1, batch), q_len, pairs)
        options["pairing"] = one_of("halves", "adjacent")
    return heads(batch, q_heads, kv_heads, q_len, k_len, head_dim, one_of(*DTYPES)), options


def for_drawn_cases(backend, check, **strategies):
    """Run `check` under hypothesis, on fewer cases where Triton's interpreter makes them slow."""
    interpreted = backend == "triton" and DEVICE == "cpu"
    settings(max_examples=12 if interpreted else 30)(given(**strategies)(check))()


def gradients_of(out, leaves):
    return torch.autograd.grad(out.square().sum(), leaves)


def assert_matches_float64(name, tensors, backend, *, gradients=False, **options):
    """Run a kernel on `backend`, hold it to the tolerance rule, and return what was launched."""

    def run(function, inputs, **extra):
        """The output, any log-sum-exp, and through both the gradients of the inputs and sinks."""
        inputs = [x.detach().requires_grad_(gradients) for x in inputs]
        leaves = list(inputs)
        if options.get("sinks") is not None:
            extra["sinks"] = options["sinks"].to(inputs[0].dtype).detach().requires_grad_(gradients)
            leaves.append(extra["sinks"])
        result = function(*inputs, **options | extra)
        outs = list(result) if options.get("return_lse") else [result]
        if not gradients:
            return outs
        d_outs = [randn(*out.shape, dtype=tensors[0].dtype, seed=9).to(out.dtype) for out in outs]
        return [*outs, *torch.autograd.grad(outs, leaves, d_outs)]

    before = [x.clone() for x in tensors]
    with kernels.count_launches() as launches:
        results = run(getattr(kernels, name), tensors, backend=backend)
    assert launches
    assert all(name.startswith("torch") == (backend == "torch") for name in launches)
    assert all(map(torch.equal, tensors, before))

    reference = getattr(kernels.reference, name)
    plain_results = run(reference, tensors)
    exact_results = run(reference, [x.double() for x in tensors])
    for got, plain, exact in zip(results, plain_results, exact_results, strict=True):
        assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
        assert largest_error(got, exact) <= allowed_error(exact, plain)
    return launches
