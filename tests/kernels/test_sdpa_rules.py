"""What reaches SDPA on CUDA must suit a fused kernel, or its math kernel holds every score.

The rules are those of PyTorch's `can_use_flash_attention` and `can_use_mem_efficient_attention`.
They are applied on a CPU whose tensors claim to be on a GPU.
"""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import kit
from kit.kernels import launch, sdpa
from kit.kernels.sdpa import has_fused_kernel
from kit.model import layers
from tests.tiny import DEVICE, padded_batch, tiny_model, tiny_tokenizer, token_ids

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a CPU stands in for the GPU")
LENGTH = 1100


def efficient_kernel_takes(q, k, v, capability):
    has_dtype = q.dtype != torch.float64 and (q.dtype != torch.bfloat16 or capability >= 80)
    alignment = 16 // q.element_size() if capability >= 80 or q.element_size() == 2 else 1
    aligned = all(x.shape[3] % alignment == 0 and x.stride(3) == 1 for x in (q, k, v))
    return has_dtype and q.shape[1] == k.shape[1] and aligned


def flash_kernel_takes(q, k, v, mask, capability):
    has_head_size = q.shape[3] == v.shape[3] <= 256
    return capability >= 80 and q.element_size() == 2 and mask is None and has_head_size


class Watching(TorchFunctionMode):
    def __init__(self, capability):
        super().__init__()
        self.capability = capability
        self.most_scores = 0  # of one head, in a call that no fused kernel takes
        self.calls = 0
        self.waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.waits += function in (torch.Tensor.cpu, torch.Tensor.item, torch.Tensor.__bool__)
        if function is scaled_dot_product_attention:
            self.calls += 1
            q, k, v, mask, *_ = (*args, (kwargs or {}).get("attn_mask"))
            by_flash = flash_kernel_takes(q, k, v, mask, self.capability)
            if not (by_flash or efficient_kernel_takes(q, k, v, self.capability)):
                self.most_scores = max(self.most_scores, q.shape[2] * k.shape[2])
        return function(*args, **kwargs or {})

    def efficient(self, q, k, v, mask, with_lse, *, is_causal, scale):
        """CUDA's kernel: it checks its arguments, and pads the log-sum-exp to 32 queries."""
        assert with_lse and efficient_kernel_takes(q, k, v, self.capability)
        if mask is not None:
            assert mask.dtype == q.dtype and mask.shape == (*q.shape[:3], k.shape[2])
            assert mask.stride(3) == 1 and all(stride % 8 == 0 for stride in mask.stride()[:3])
        self.calls += 1
        out, lse = sdpa._cpu_flash(q, k, v, is_causal=is_causal, attn_mask=mask, scale=scale)
        return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.nan), None, None


def on_pretend_gpu(monkeypatch, capability):
    watching = Watching(capability)

    def as_on_cuda(_, dtype):
        return has_fused_kernel(torch.device("cuda"), dtype)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(launch, "_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(sdpa, "_cuda_efficient", watching.efficient)
    for module in (sdpa, layers):
        monkeypatch.setattr(module, "has_fused_kernel", as_on_cuda)
    return watching


def train(model, ids):
    kit.prepare_for_training(model)
    model.train()(input_ids=ids, labels=ids).loss.backward()


def generate(model, _):
    return kit.generate(model, tiny_tokenizer(), "a" * LENGTH, max_new_tokens=2)


def remapped(model, ids):
    with kit.remap_positions(model, "rerope", window=300):
        return kit.perplexity(model, ids)


def masked(model, ids):
    with kit.edit_attention(model, mask_mod=lambda batch, head, i, j: i - j < 50 + head):
        return kit.perplexity(model, ids)


TOOLS = {
    "perplexity": kit.perplexity,
    "padding": lambda model, _: kit.perplexity(model, padded_batch(LENGTH)),
    "trace": kit.trace,
    "generate": generate,
    "training": train,
    "remap_positions": remapped,
    "mask_mod": masked,
    "attribute": kit.attribute,
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("capability", [75, 80])
def test_no_tool_sends_a_whole_text_to_the_math_kernel(monkeypatch, capability, dtype, tool):
    model = tiny_model(num_hidden_layers=1, head_dim=12, max_position_embeddings=2048).to(dtype)
    with on_pretend_gpu(monkeypatch, capability) as watching:
        TOOLS[tool](model, token_ids(1, LENGTH))
    has_no_fused_kernel = (capability, dtype) == (75, torch.bfloat16)
    assert watching.most_scores <= (512 if has_no_fused_kernel else 3) * (LENGTH + 2)
    assert watching.calls or has_no_fused_kernel


@pytest.mark.parametrize("patched", [remapped, masked])
def test_it_is_fused_on_a_gpu_and_waits_no_more_for_a_longer_text(monkeypatch, patched):
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=2048)
    waits = []
    expected = {length: patched(model, token_ids(1, length)) for length in (1500, 3500)}
    monkeypatch.setattr(sdpa, "_by_scores", None)
    for length, perplexity in expected.items():
        with on_pretend_gpu(monkeypatch, 75) as watching:
            assert patched(model, token_ids(1, length)) == pytest.approx(perplexity, rel=1e-5)
        waits.append(watching.waits)
    assert waits[0] == waits[1]
