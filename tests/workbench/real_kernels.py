"""Right kernels in the styles that real ones use. `bug` plants one fault in some of them."""

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor


def small_enough(configs, arguments, **_):
    return [config for config in configs if config.kwargs["BLOCK_M"] <= 64]


@triton.autotune(
    [triton.Config({"BLOCK_M": m, "BLOCK_K": k}) for m, k in ((16, 8), (32, 32), (128, 32))],
    key=["M", "N", "K"],
    prune_configs_by={"early_config_prune": small_enough},
)
@triton.heuristics({"EVEN_K": lambda given: given["K"] % given["BLOCK_K"] == 0})
@triton.jit
def matmul_kernel(
    a, b, out, M, N, K, a_strides, b_strides,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
):  # fmt: skip
    tl.static_assert(BLOCK_K >= 16)
    tl.assume(M > 0)
    across = tl.cdiv(N, BLOCK_M)
    rows = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) % across * BLOCK_M + tl.arange(0, BLOCK_M)
    a_rows = tl.max_contiguous(tl.multiple_of(rows % M, BLOCK_M), BLOCK_M)
    b_columns = tl.max_contiguous(tl.where(columns < N, columns, 0), BLOCK_M)
    total = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=2):
        depth = start.to(tl.int64) + tl.arange(0, BLOCK_K)
        a_tile = a + a_rows[:, None] * a_strides[0] + depth[None, :] * a_strides[1]
        b_tile = b + depth[:, None] * b_strides[0] + b_columns[None, :] * b_strides[1]
        if EVEN_K:
            total += tl.dot(tl.load(a_tile), tl.load(b_tile))
        else:
            left = tl.load(a_tile, mask=depth[None, :] < K, other=0.0)
            total += tl.dot(left, tl.load(b_tile, mask=depth[:, None] < K, other=0.0))
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], total, mask=inside)


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty(M, N)

    def grid(given):
        return [triton.cdiv(M, given["BLOCK_M"]) * triton.cdiv(N, given["BLOCK_M"])]

    matmul_kernel[grid](a, b, out, M, N, K, a.stride(), b.stride())
    return out


@triton.jit
def norm_kernel(x, weight, out, scales, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + cells, mask=inside, other=0.0)
    wide = row.to(tl.float32)
    scale = tl.rsqrt((wide * wide).sum() / width + eps.to(tl.float32))
    tl.store(scales + tl.program_id(0), scale)
    normed = (wide * scale).to(row.dtype)
    tl.store(out + cells, normed * tl.load(weight + columns, mask=inside), mask=inside)


@triton.jit
def norm_grad_kernel(
    x, weight, scales, d_out, d_x, d_weight, lock, width, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0) * width + columns, columns < width
    scale = tl.load(scales + tl.program_id(0))
    normed = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32) * scale
    incoming = tl.load(d_out + cells, mask=inside, other=0.0).to(tl.float32)
    weighted = incoming * tl.load(weight + columns, mask=inside, other=0.0)
    d_row = (weighted - normed * tl.sum(weighted * normed) / width) * scale
    tl.store(d_x + cells, d_row, mask=inside)

    if BUG == "a lock each":
        lock += tl.program_id(0)
    if BUG == "no wait":
        tl.atomic_cas(lock, 0, 1)
    else:
        while tl.atomic_cas(lock, 0, 1, sem="relaxed" if BUG == "relaxed" else "acquire") == 1:
            pass
    if BUG == "early release":
        tl.atomic_xchg(lock, 0)
    so_far = tl.load(d_weight + columns, mask=inside)
    tl.store(d_weight + columns, so_far + incoming * normed, mask=inside)
    tl.debug_barrier()
    if BUG != "no release" and BUG != "early release":
        tl.atomic_xchg(lock, 0)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bug):
        out, scales = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        norm_kernel[(len(x),)](x, weight, out, scales, x.shape[1], 1e-6, BLOCK=64)
        ctx.save_for_backward(x, weight, scales)
        ctx.bug = bug
        return out

    @staticmethod
    def backward(ctx, d_out):
        x, weight, scales = ctx.saved_tensors
        if ctx.bug != "strides":
            d_out = d_out.contiguous()
        d_x, d_weight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        lock = x.new_zeros(len(x), dtype=torch.int32)
        arguments = x, weight, scales, d_out, d_x, d_weight, lock, x.shape[1]
        norm_grad_kernel[(len(x),)](*arguments, BLOCK=64, BUG=ctx.bug)
        return d_x, d_weight.to(weight.dtype), None


def norm(x, weight, bug=None):
    return Norm.apply(x, weight, bug)


def plain_norm(x, weight):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


@triton.jit
def gated_kernel(gate, up, out, count, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        cells = start + tl.arange(0, BLOCK)
        inside = cells < min(start + BLOCK, count)
        x = tl.load(gate + cells, mask=inside).to(tl.float32)
        gelu = 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
        value = tl.load(up + cells, mask=inside)
        tl.store(out + cells, gelu.to(value.dtype) * value, mask=inside)


def gated(gate, up):
    """A persistent kernel, with as many programs as its registers allow."""
    out = torch.empty_like(gate)
    kernel = gated_kernel.warmup(gate, up, out, gate.numel(), BLOCK=64, num_warps=2, grid=(1,))
    kernel._init_handles()
    programs = min(3, 65_536 // (64 * kernel.n_regs))
    kernel[(programs, 1, 1)](gate, up, out, gate.numel(), 64)
    return out


def plain_gated(gate, up):
    return torch.nn.functional.gelu(gate.float(), approximate="tanh").to(up.dtype) * up


@triton.jit
def grouped_kernel(addresses, heights, groups, SIDE: tl.constexpr, BUG: tl.constexpr):
    across = tl.arange(0, SIDE)
    for group in range(groups):
        a = tl.load(addresses + 3 * group).to(tl.pointer_type(tl.float16))
        b = tl.load(addresses + 3 * group + 1).to(tl.pointer_type(tl.float16))
        out = tl.load(addresses + 3 * group + 2).to(tl.pointer_type(tl.float16))
        rows = tl.program_id(0) * SIDE + across[:, None]
        inside = rows < (1 << 20 if BUG else tl.load(heights + group))
        left = tl.load(tl.multiple_of(a + rows * SIDE + across, [16, 16]), mask=inside, other=0.0)
        right = tl.load(b + across[:, None] * SIDE + across)
        tl.store(out + rows * SIDE + across, tl.dot(left, right), mask=inside)


def grouped(lefts, rights, bug=False):
    outs = [torch.empty_like(a) for a in lefts]
    groups = zip(lefts, rights, outs, strict=True)
    addresses = torch.tensor([x.data_ptr() for group in groups for x in group])
    heights = torch.tensor([len(a) for a in lefts])
    grouped_kernel[(triton.cdiv(int(heights.max()), 16),)](addresses, heights, len(outs), 16, bug)
    return outs


def plain_grouped(lefts, rights):
    return list(map(torch.matmul, lefts, rights))


@triton.jit
def attention_kernel(q, k, v, out, tokens, scale, BLOCK: tl.constexpr, DIM: tl.constexpr):
    """Q, K and V are descriptors from the host, and the output gets one that is made here."""
    first = tl.program_id(0) * BLOCK
    queries = q.load([first, 0])
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total, weighted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, min(first + BLOCK, tokens), BLOCK):
        start = tl.multiple_of(start, BLOCK)
        scores = tl.dot(queries, k.load([start, 0]).T) * scale
        causal = first + tl.arange(0, BLOCK)[:, None] >= start + tl.arange(0, BLOCK)
        scores = tl.where(causal, scores, float("-inf"))
        new_peak = tl.maximum(peak, scores.max(1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + weights.sum(1)
        weighted = tl.dot(weights.to(v.dtype), v.load([start, 0]), weighted * decay[:, None])
        peak = new_peak
    target = tl.make_tensor_descriptor(out, [tokens, DIM], [DIM, 1], [BLOCK, DIM])
    target.store([first, 0], (weighted / total[:, None]).to(v.dtype))


def attention(q, k, v):
    tokens, dim = q.shape
    out = torch.empty_like(q)
    described = [TensorDescriptor.from_tensor(x, [16, dim]) for x in (q, k, v)]
    attention_kernel[(triton.cdiv(tokens, 16),)](*described, out, tokens, dim**-0.5, 16, dim)
    return out


def plain_attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
