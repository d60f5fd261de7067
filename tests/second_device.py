"""A pretend accelerator. It computes on the CPU, and raises where a CPU tensor is mixed with one of its own.

Registering it changes torch for the whole process, so run it as a program: python -m tests.second_device
"""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import kit
from kit import kernels, workbench
from tests.tiny import padded_batch, tiny_model

aten = torch.ops.aten
DEVICE = torch.device("privateuseone", 0)
MAY_MIX = {aten.copy_.default, aten._has_compatible_shallow_copy_type.default}
TAKE_CPU_INDICES = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class Remote(torch.Tensor):
    """Claims to be on `DEVICE`, and keeps its values in `local`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        remote = torch.Tensor._make_wrapper_subclass(cls, local.shape, dtype=local.dtype, device=DEVICE, **layout)
        remote.local = local
        return remote

    def tolist(self):
        return self.local.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class Placing(TorchDispatchMode):
    """Catches the factories, which have no `Remote` among their arguments."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def run(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    has_remote = any(isinstance(x, Remote) for x in tensors)
    if has_remote and op not in MAY_MIX:
        operands = [args[0], *args[2:3]] if op in TAKE_CPU_INDICES else tensors
        if any(x.ndim and not isinstance(x, Remote) for x in operands):
            raise RuntimeError(f"{op} mixes devices")
    asked = kwargs.get("device")
    stays_remote = has_remote if asked is None else asked.type == DEVICE.type
    local_args, local_kwargs = tree_map_only(Remote, lambda x: x.local, (args, kwargs))
    result = op(*local_args, **local_kwargs | ({"device": torch.device("cpu")} if asked and stays_remote else {}))
    if op._schema.is_mutable and result is local_args[0]:
        return args[0]
    if not stays_remote:
        return result
    with torch.inference_mode(torch.is_inference_mode_enabled() and not (op.is_view and not args[0].is_inference())):
        return tree_map_only(torch.Tensor, Remote, result)


def by_way_of_the_cpu(factory):
    """`torch.tensor` moves its result below the dispatcher, where `Placing` cannot see it."""

    def make(data, *args, device=None, **kwargs):
        made = data if isinstance(data, Remote) else factory(data, *args, **kwargs)
        return made if device is None else made.to(device)

    return make


def attention(device, queries, **options):
    q, k, v, cos, sin, sinks = (
        torch.randn(shape).to(device)
        for shape in ((2, 4, queries, 8), (2, 2, 600, 8), (2, 2, 600, 4), (1, queries, 2), (1, queries, 2), (4,))
    )
    spans = torch.tensor([7, 600]).expand(1, 1, queries, 2).to(device)
    results = [kernels.rope(q, cos, sin), kernels.attention(q, k, v, spans=spans, **options)]
    parts = [
        kernels.attention(q, k, v, cos=cos, sin=sin, sinks=one, return_lse=True, **options) for one in (None, sinks)
    ]
    return [*results, *kernels.merge(*parts), kernels.reference.attention(q, k, v, sinks=sinks, **options)]


def losses(device, patch):
    model = tiny_model().to(device)
    with patch(model):
        return [kit.loss_by_position(model, padded_batch()).nan_to_num()]


def traced(device):
    trace = kit.trace(tiny_model().to(device), padded_batch())
    return [trace.weights(0, 1), torch.tensor(trace.head_scores()["entropy"].to_numpy())]


def tried(device):
    return [torch.tensor(workbench.trial(tiny_model().to(device), padded_batch()).loss_after)]


WORK = {
    "decode": partial(attention, queries=1),
    "prefill": partial(attention, queries=600),
    "window, prefix and soft cap": partial(attention, queries=600, window=50, prefix=3, softcap=2.0),
    "use_kernels": partial(losses, patch=kit.use_kernels),
    "scale_rope": partial(losses, patch=partial(kit.scale_rope, kind="dynamic", factor=2)),
    "remap_positions": partial(losses, patch=partial(kit.remap_positions, kind="rerope", window=4)),
    "edit_attention": partial(losses, patch=partial(kit.edit_attention, mask_mod=lambda b, h, i, j: i - j < 5)),
    "ablate_heads": partial(losses, patch=partial(kit.ablate_heads, heads=[(0, 1)])),
    "trace": traced,
    "trial": tried,
}


def main():
    """Each piece of work must give on the device what it gives on the CPU."""
    expected = {}
    for name, work in WORK.items():
        torch.manual_seed(0)
        expected[name] = work("cpu")
    _setup_privateuseone_for_python_backend()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.tensor, torch.as_tensor = map(by_way_of_the_cpu, (torch.tensor, torch.as_tensor))
    with Placing():
        try:
            torch.ones(2) + torch.ones(2, device=DEVICE)
        except RuntimeError as error:
            print(error)
        for name, work in WORK.items():
            torch.manual_seed(0)
            got = [x.cpu() for x in work(DEVICE)]
            torch.testing.assert_close(
                got, expected[name], atol=1e-4, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
            )
    print("all agree")


if __name__ == "__main__":
    main()
