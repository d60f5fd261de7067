import torch

from kit import kernels
from kit.kernels.reference import allowed_error, largest_error
from tests.tiny import DEVICE

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def heads(
    batch=1,
    q_heads=2,
    kv_heads=1,
    q_len=40,
    k_len=None,
    head_dim=16,
    dtype=torch.float32,
    v_dim=None,
):
    k_len = q_len if k_len is None else k_len
    shapes = [
        (q_heads, q_len, head_dim),
        (kv_heads, k_len, head_dim),
        (kv_heads, k_len, v_dim or head_dim),
    ]
    return [randn(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def tables(batch, tokens, pairs):
    angles = 3 * randn(batch, tokens, pairs, seed=7)
    return {"cos": angles.cos(), "sin": angles.sin()}


def spans_of(first, stop):
    """From anything that broadcasts to [B, H, Tq]."""
    both = torch.stack(
        torch.broadcast_tensors(torch.as_tensor(first), torch.as_tensor(stop)), dim=-1
    )
    return both.view((1,) * (4 - both.ndim) + both.shape).to(DEVICE, torch.int32)


def assert_matches_float64(name, tensors, backend, *, gradients=False, **options):
    """Run a kernel on `backend`, hold it to the tolerance rule, and return what was launched."""
    kernel, reference = getattr(kernels, name), getattr(kernels.reference, name)

    def run(function, inputs, **extra):
        """The output, any log-sum-exp, and the gradients through both of the inputs and any sinks."""
        inputs = [x.detach().requires_grad_(gradients) for x in inputs]
        leaves = list(inputs)
        if options.get("sinks") is not None:
            extra["sinks"] = options["sinks"].to(inputs[0].dtype).detach().requires_grad_(gradients)
            leaves.append(extra["sinks"])
        outs = function(*inputs, **options | extra)
        outs = outs if options.get("return_lse") else [outs]
        d_outs = [randn(*out.shape, dtype=tensors[0].dtype, seed=9).to(out.dtype) for out in outs]
        return [*outs, *(torch.autograd.grad(outs, leaves, d_outs) if gradients else ())]

    before = [x.clone() for x in tensors]
    with kernels.count_launches() as launches:
        results = run(kernel, tensors, backend=backend)
    assert launches and all(name.startswith("torch") == (backend == "torch") for name in launches)
    assert all(map(torch.equal, tensors, before))
    for got, plain, exact in zip(
        results, run(reference, tensors), run(reference, [x.double() for x in tensors]), strict=True
    ):
        assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
        assert largest_error(got, exact) <= allowed_error(exact, plain)
    return launches
