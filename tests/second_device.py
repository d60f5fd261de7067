"""A pretend accelerator. It computes on the CPU, mixes with no CPU tensor, and has no float64.

Each tool must give there what it gives on the CPU, with the whole model on the device and with the
model split over both. Registering the device changes torch for the whole process, so this is a
program: python -m tests.second_device [NAME...]. Its last line is a report in JSON.
"""

import inspect
import json
import sys
import tempfile
import traceback
from contextlib import contextmanager
from functools import partial, wraps
from unittest.mock import patch

import accelerate
import pandas as pd
import torch
import torch.utils._device
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.checkpoint import set_checkpoint_early_stop

import kit
from kit import kernels, workbench
from kit.quantization.dequantize import dequantize
from kit.quantization.quantize import bytes_held
from tests.tiny import padded_batch, tiny_model, tiny_tokenizer, token_ids

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("pretend")  # only a named backend can run a backward pass
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.pretend.get_rng_state = lambda device: torch.get_rng_state()
torch.pretend.set_rng_state = lambda state, device: torch.set_rng_state(state)
DEVICE = torch.device("pretend", 0)
MAY_MIX = {aten.copy_.default, aten._has_compatible_shallow_copy_type.default}
TAKE_CPU_INDICES = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}


class Remote(torch.Tensor):
    """Claims to be on `DEVICE`, and keeps its values in `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        remote = torch.Tensor._make_wrapper_subclass(
            cls, local.shape, dtype=local.dtype, device=DEVICE, **layout
        )
        remote.local = local
        return remote

    def tolist(self):
        return self.local.tolist()

    def untyped_storage(self):
        return self.local.untyped_storage()

    def __getitem__(self, index):
        """torch would make a tensor of a list below the dispatcher, unseen by `Placing`."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(torch.tensor(x) if isinstance(x, list) else x for x in parts)
        return super().__getitem__(parts)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class Placing(TorchDispatchMode):
    """Catches the factories, which have no `Remote` among their arguments."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def mapped(function, x):
    """`tree_map` for an op's arguments and results. torch's own would take most of the time."""
    if isinstance(x, list | tuple):
        return type(x)([mapped(function, item) for item in x])
    return function(x) if isinstance(x, torch.Tensor) else x


def to_remote(x):
    if x.dtype == torch.float64:
        raise TypeError("This device has no float64.")
    return Remote(x)


def run(op, args, kwargs):
    tensors = []

    def to_local(x):
        tensors.append(x)
        return x.local if isinstance(x, Remote) else x

    local_args = mapped(to_local, args)
    local_kwargs = {name: mapped(to_local, value) for name, value in kwargs.items()}
    has_remote = any(isinstance(x, Remote) for x in tensors)
    if has_remote and op not in MAY_MIX:
        operands = [args[0], *args[2:3]] if op in TAKE_CPU_INDICES else tensors
        if any(x.ndim and not isinstance(x, Remote) for x in operands):
            raise RuntimeError(f"{op} mixes devices")
    asked = kwargs.get("device")
    stays_remote = has_remote if asked is None else asked.type == DEVICE.type
    if asked and stays_remote:
        local_kwargs["device"] = torch.device("cpu")
    result = op(*local_args, **local_kwargs)
    if op._schema.is_mutable and result is local_args[0]:
        return args[0]
    if not stays_remote:
        return result
    views_a_normal_tensor = op.is_view and not args[0].is_inference()
    with torch.inference_mode(torch.is_inference_mode_enabled() and not views_a_normal_tensor):
        return mapped(to_remote, result)


def by_way_of_the_cpu(factory):
    """`torch.tensor` moves its result below the dispatcher, where `Placing` cannot see it."""

    def make(data, *args, device=None, **kwargs):
        made = data if isinstance(data, Remote) else factory(data, *args, **kwargs)
        return made if device is None else made.to(device)

    return make


def noting_calls(name, tool):
    """`tool`, made to note in `CALLED` each call that returns for a model on the device."""

    @wraps(tool)
    def call(*args, **kwargs):
        model = inspect.signature(tool).bind(*args, **kwargs).arguments["model"]
        is_remote = isinstance(model, torch.nn.Module) and any(
            weight.device == DEVICE for weight in model.parameters()
        )
        result = tool(*args, **kwargs)
        if is_remote:
            CALLED.add(name)
        return result

    return call


CALLED = set()
for name in kit.__all__:
    tool = getattr(kit, name)
    if inspect.isfunction(tool) and "model" in inspect.signature(tool).parameters:
        setattr(kit, name, noting_calls(name, tool))


def attention(device, queries, **options):
    q = torch.randn(2, 4, queries, 8).to(device)
    k = torch.randn(2, 2, 600, 8).to(device)
    v = torch.randn(2, 2, 600, 4).to(device)
    cos, sin = (torch.randn(1, queries, 2).to(device) for _ in range(2))
    sinks = torch.randn(4).to(device)
    spans = torch.tensor([7, 600]).expand(1, 1, queries, 2).to(device)
    with_lse = partial(kernels.attention, q, k, v, cos=cos, sin=sin, return_lse=True, **options)
    return [
        kernels.rope(q, cos, sin),
        kernels.attention(q, k, v, spans=spans, **options),
        kernels.merge(with_lse(), with_lse(sinks=sinks)),
        kernels.reference.attention(q, k, v, sinks=sinks, **options),
    ]


def checked(check, function, device):
    return float(check(function, gradients=True, device=device).passed)


def trained(model):
    """The loss and every gradient."""
    batch = {name: x.to(model.device) for name, x in padded_batch(side="right").items()}
    loss = model.train()(**batch, labels=batch["input_ids"]).loss
    loss.backward()
    return [loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def patched(model, apply):
    with apply(model):
        losses = kit.loss_by_position(model, padded_batch())
        return [losses, generated(model), traced(model), trained(model)]


def generated(model):
    replies = kit.generate(model, TOKENIZER, ["ab", "cdef"], max_new_tokens=3)
    return [reply.token_ids for reply in replies]


def traced(model):
    trace = kit.trace(model, padded_batch(), values=True)
    tables = [trace.head_scores(), trace.received(), trace.pair_usage()]
    return [trace.weights(1, 1), trace.pooled(1, 1, size=4), *tables]


def edited(model):
    return kit.edit_attention(
        model,
        qkv_mod=lambda q, k, v, at: (q, k * (at.kv_idx.mT % 2), v),
        row_mod=lambda scores, at: scores - at.kv_idx,
        output_mod=lambda out, at: out * (at.head + 1),
        mask_mod=lambda batch, head, q_idx, kv_idx: q_idx - kv_idx < 5 + head,
    )


def attributed(model):
    result = kit.attribute(model, TEXT, answer=2)
    return [result.metric, result.effects(0, 1), result.heads(), result.tokens(), result.confirm(2)]


def masked(model):
    with kit.edit_attention(model, mask_mod=lambda b, head, i, j: i - j < 5 + 60 * head):
        return kit.loss_by_position(model, [token_ids(1, 300)[0], TEXT[0], TEXT[0]])


def saved_trace(model):
    with tempfile.TemporaryDirectory() as folder:
        kit.trace(model, padded_batch()).save(f"{folder}/trace")
        return kit.load_trace(f"{folder}/trace").weights(1, 0)


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        kit.save(model, folder)
        return kit.perplexity(kit.load_model(folder, device="cpu"), TEXT)


def saved_adapter(model):
    with tempfile.TemporaryDirectory() as folder:
        kit.save(kit.add_lora(model, rank=2), folder)
        return load_file(f"{folder}/adapter_model.safetensors")


def prepared(model):
    kit.prepare_for_training(model)
    return trained(model)


def with_lora(model):
    wrapped = kit.add_lora(model, rank=2)
    kit.prepare_for_training(wrapped)
    return [trained(wrapped), kit.perplexity(kit.merge_adapter(wrapped), TEXT)]


def with_value_head(model):
    values = kit.add_value_head(model, dropout=0)(TEXT.to(model.device))[-1]
    values.sum().backward()
    return values


def quantized(model):
    kit.quantize(model, "int8")
    count = len(generated(model))
    dequantize(model)  # only a CPU has packed products, which round otherwise
    return [count, kit.perplexity(model, TEXT)]


def calibrated(model):
    """GPTQ rounds each weight after the errors before it, so devices agree only on the size."""
    kit.quantize(model, "int4", calibration=LONG)
    return bytes_held(model)


def compared_quantization(model):
    return kit.compare_quantization(model, TOKENIZER, TEXT, "int8").table["kl"]


def compared_methods(model):
    return kit.compare_methods(model, LONG % 3, {"edit": edited}, recent=4).table


def compared_answers(model):
    questions = [{"prompt": "Some text", "answer": "more"}]
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_new_tokens": 2, "store": f"{folder}/store"}
        return kit.compare_answers(model, TOKENIZER, questions, [edited], **options).table


def resized(model):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"new{index}" for index in range(9)])
    return [kit.resize_vocab(model, tokenizer), kit.perplexity(model, TEXT)]


TEXT = token_ids(1, 12)
LONG = token_ids(2, 40)
TOKENIZER = tiny_tokenizer(pad_token="<pad>")
PATCHES = {
    "use_kernels": kit.use_kernels,
    "scale_rope": partial(kit.scale_rope, kind="dynamic", factor=2),
    "remap_positions": partial(kit.remap_positions, kind="rerope", window=4),
    "remap_positions, by a function": partial(
        kit.remap_positions, kind=lambda q, k, at: (q / (1 + at.head), k / (1 + at.head)), window=2
    ),
    "edit_attention": partial(kit.edit_attention, mask_mod=lambda b, h, i, j: i - j < 5),
    "edit_attention, in every step": edited,
    "ablate_heads": partial(kit.ablate_heads, heads=[(0, 1), (1, 2)]),
    "shift_attention": partial(kit.shift_attention, group_ratio=0.5),
}
# Each takes a model. A test fails if a public function that takes a model is missing here.
TOOLS = {name: partial(patched, apply=apply) for name, apply in PATCHES.items()} | {
    "perplexity": lambda model: kit.perplexity(model, padded_batch()),
    "loss_by_position": lambda model: kit.loss_by_position(model, padded_batch()),
    "skipped tiles, on uneven texts": masked,
    "generate": generated,
    "trace": lambda model: kit.trace(model, TEXT).pair_scores(1, 0, 9, 7).table,
    "load_trace": saved_trace,
    "compare scalings": lambda model: kit.compare_methods(model, LONG, ["yarn", "rerope"]).table,
    "compare_methods": compared_methods,
    "compare_answers": compared_answers,
    "attribute": attributed,
    "fit_rope": lambda model: kit.fit_rope(model, LONG, length=32, steps=2).history,
    "passkey": lambda model: kit.passkey(model, TOKENIZER, lengths=240, depths=0.5, trials=1).table,
    "retrieval_heads": lambda model: kit.retrieval_heads(model, TOKENIZER, length=240, trials=1),
    "supports": lambda model: kit.supports(model)["works"].tolist(),
    "quantize": quantized,
    "quantize with calibration": calibrated,
    "compare_quantization": compared_quantization,
    "find_outliers": lambda model: len(repr(kit.find_outliers(model, TEXT))),
    "prepare_for_training": prepared,
    "add_lora": with_lora,
    "add_prompt": lambda model: trained(kit.add_prompt(model, length=2)),
    "add_prompt, deep": lambda model: trained(kit.add_prompt(model, length=2, deep=True)),
    "add_value_head": with_value_head,
    "resize_vocab": resized,
    "save": saved,
    "save an adapter": saved_adapter,
    "trial": lambda model: workbench.trial(model, padded_batch()).loss_after,
}
# Each takes a device.
KERNELS = {
    "decode": partial(attention, queries=1),
    "prefill": partial(attention, queries=600),
    "other options": partial(attention, queries=600, window=50, prefix=3, softcap=2.0),
    "check_attention": partial(checked, workbench.check_attention, kernels.attention),
    "check_rope": partial(checked, workbench.check_rope, kernels.rope),
}
WORK = TOOLS | KERNELS


def new_model(name):
    needs_room = name in ("passkey", "retrieval_heads", "compare_quantization")
    return tiny_model(max_position_embeddings=256 if needs_room else 16)


def spread(model):
    """The CPU stands for the first GPU. The hooks are accelerate's own."""
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu"}
    for name in ("model.layers.1", "model.norm", "model.rotary_emb", "lm_head"):
        model.get_submodule(name).to(DEVICE)
        places[name] = str(DEVICE)
    return accelerate.dispatch_model(
        model, places, main_device="cpu", skip_keys=model._skip_keys_device_placement
    )


def argument_for(name, placement):
    """A new model for a tool, and a device for a kernel."""
    if name in KERNELS:
        return "cpu" if placement == "cpu" else DEVICE
    model = new_model(name)
    if placement == "split":
        return spread(model)
    return model.to(DEVICE) if placement == "whole" else model


def numbers(name, placement):
    def on_cpu(x):
        if isinstance(x, pd.DataFrame | pd.Series):
            x = pd.DataFrame(x).select_dtypes("number").to_numpy(float, copy=True)
        return torch.as_tensor(x).cpu()

    argument = argument_for(name, placement)
    torch.manual_seed(0)
    return [on_cpu(x) for x in tree_leaves(WORK[name](argument))]


@contextmanager
def with_the_device():
    # An exception inside a backward pass aborts on this device, and stopping early is one.
    with (
        patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: DEVICE),
        Placing(),
        torch.autograd.set_multithreading_enabled(False),
        set_checkpoint_early_stop(False),
    ):
        yield


def refusal(work):
    """The error with which the device refuses `work`."""
    try:
        with with_the_device():
            work(torch.ones(2, device=DEVICE))
    except (RuntimeError, TypeError) as error:
        return str(error)


def adapt_libraries():
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # `with torch.device(...)` must know the original factories.
    torch.utils._device._device_constructors()
    torch.tensor = by_way_of_the_cpu(torch.tensor)
    torch.as_tensor = by_way_of_the_cpu(torch.as_tensor)
    torch.accelerator.current_accelerator = lambda *_, **__: None
    # `spread` moves the weights.
    accelerate.hooks.set_module_tensor_to_device = lambda *_, **__: None


def main(*only):
    adapt_libraries()
    report = {"refusals": [refusal(lambda x: torch.ones(2) + x), refusal(torch.Tensor.double)]}
    expected = {name: numbers(name, "cpu") for name in only or WORK}
    for placement, work in (("whole", WORK), ("split", TOOLS)):
        CALLED.clear()
        failures = []
        for name in filter(work.__contains__, expected):
            try:
                with with_the_device():
                    got = numbers(name, placement)
                assert got, "There is nothing to compare."
                assert_close(got, expected[name], atol=1e-4, rtol=1e-4, equal_nan=True)
            except Exception:
                failures.append(f"{name}: {traceback.format_exc(limit=-6)}")
        report[placement] = {"failures": failures, "called": sorted(CALLED)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
