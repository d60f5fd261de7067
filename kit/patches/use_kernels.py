"""`use_kernels`: K goes through the rotary kernel, and Q is rotated inside the attention kernel.

transformers has no hook between the projections and the rotation. So each attention module gets a copy of
its own `forward` that looks up `apply_rotary_pos_emb` in a private namespace. The class is not touched.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from kit import kernels
from kit.attention.interface import Kernels, PendingQuery
from kit.errors import KitError
from kit.kernels.dispatch import resolve_backend
from kit.kernels.tolerance import allowed_error, in_float64, largest_error
from kit.kernels.user_functions import name_of
from kit.model.parts import (
    attention_layers,
    evaluating,
    find_decoder,
    forward_slot,
    head_size,
    input_device,
    select_layers,
)
from kit.model.rotary import ROTATE, find_pairing, find_rotary, plain_forward
from kit.patches.patch import Patch


class KernelPatch(Patch):
    """`backend` is "triton" or "torch". `launches` counts what has run, outside `torch.compile`."""

    def __init__(self, model: Any, chosen: Kernels, layers: list[int]) -> None:
        modules = attention_layers(model)
        pairs = len(find_rotary(model).inv_freq)
        attributes: list[tuple[nn.Module, str, Any]] = []
        for module in (modules[layer] for layer in layers):
            attributes.append((module, "_kit_kernels", chosen))
            attributes.append((module, _free_slot(module), _DeferringForward(module, chosen, pairs)))
        details = {"layers": "all" if len(layers) == len(modules) else layers}
        super().__init__("use_kernels", model, attributes=attributes, kit_attention=True, details=details)
        self._chosen = chosen

    @property
    def backend(self) -> str:
        return resolve_backend(self._chosen.backend, _empty_heads(self._decoder))

    @property
    def launches(self) -> Counter[str]:
        return self._chosen.launches

    def _summary(self) -> tuple[str, Mapping[str, Any]]:
        title, details = super()._summary()
        interpreted = self.backend == "triton" and self._decoder.device.type == "cpu"
        own = {"attention": self._chosen.own_attention, "rope": self._chosen.own_rope}
        return title, {
            "backend": "triton, interpreted on the CPU" if interpreted else self.backend,
            **{role: name_of(function) for role, function in own.items() if function is not None},
            **details,
            "launches": ", ".join(f"{name} {count:,}" for name, count in self.launches.items()) or "none yet",
        }


def use_kernels(
    model: Any,
    *,
    backend: str = "auto",
    attention: Callable[..., Tensor] | None = None,
    rope: Callable[..., Tensor] | None = None,
    layers: int | Iterable[int] | None = None,
) -> KernelPatch:
    """Put `model`, or some of its `layers`, on the kit's rotary and attention kernels.

    `attention` and `rope` replace those with functions of the same signature, in Triton or PyTorch. Each is
    passed only the keywords that it takes. The cache holds rotated keys, as it does without the patch.
    """
    decoder, indices, pairing = find_decoder(model), select_layers(model, layers), find_pairing(model)
    like = _empty_heads(decoder)
    chosen = Kernels(backend, pairing, attention, rope)
    if resolve_backend(backend, like) == "triton" and like.is_cuda:
        check_against_reference(like, len(find_rotary(model).inv_freq), pairing)
    _rehearse(model, pairing, indices)
    return KernelPatch(model, chosen, indices)._apply()


class _DeferringForward:
    """One module's `forward`, with a rotary function that rotates K and leaves Q pending."""

    def __init__(self, module: nn.Module, chosen: Kernels, pairs: int) -> None:
        self.__setstate__((module, chosen, pairs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def _rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[PendingQuery, Tensor]:
        cos, sin = cos[..., : self.pairs], sin[..., : self.pairs]
        with self.chosen.counting():
            return PendingQuery(q, cos, sin), self.chosen.rope(k, cos, sin)

    # A copy must build its own function, or it would rotate with the original's kernels.
    def __getstate__(self) -> tuple[Any, ...]:
        return self.module, self.chosen, self.pairs

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.module, self.chosen, self.pairs = state
        plain = plain_forward(self.module)
        namespace = plain.__globals__ | {ROTATE: self._rotate}
        del namespace["__name__"]  # or torch.compile would look the globals up in the module of that name
        self.function = FunctionType(plain.__code__, namespace, plain.__name__, plain.__defaults__, plain.__closure__)
        self.function.__kwdefaults__ = plain.__kwdefaults__


def _free_slot(module: nn.Module) -> str:
    current = vars(module).get(slot := forward_slot(module))
    untouched = current is None or getattr(current, "__func__", None) is type(module).forward
    if not untouched and not isinstance(current, _DeferringForward):
        raise KitError(f"Something else has replaced the forward of this {type(module).__name__}. Undo that first.")
    return slot


def _empty_heads(decoder: Any) -> Tensor:
    """A tensor with the dtype, device and head size of the model's queries."""
    return torch.empty(0, 0, 0, head_size(decoder.config), dtype=decoder.dtype, device=input_device(decoder))


def _rehearse(model: Any, pairing: str, layers: list[int]) -> None:
    """Run two tokens through the patch in PyTorch, so that a model that cannot take it is refused now."""
    decoder = find_decoder(model)
    ids = torch.zeros(1, 2, dtype=torch.long, device=input_device(decoder))
    with KernelPatch(model, Kernels("torch", pairing), layers), evaluating(decoder):
        try:
            decoder(input_ids=ids, use_cache=False)
        except (TypeError, AttributeError) as error:
            raise KitError(
                f"{type(decoder).__name__} is not supported: its attention does not pass Q straight from the "
                f"rotation to the attention function ({error})."
            ) from error


def check_against_reference(like: Tensor, pairs: int, pairing: str) -> None:
    """Refuse kernels that are wrong on this device, for heads like those of `like`."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, like.shape[-1], generator=generator).to(like) for heads in (4, 2, 2))
    angles = torch.randn(2, 300, pairs, generator=generator).to(like)
    cos, sin = angles.cos(), angles.sin()
    cases: dict[str, tuple[Any, Any, tuple[Tensor, ...], dict[str, Any]]] = {
        "rope": (kernels.rope, kernels.reference.rope, (k, cos, sin), {})
    }
    for name, rows in (("prefill", slice(None)), ("decode", slice(-1, None))):
        tables = {"cos": cos[:, rows], "sin": sin[:, rows]}
        cases[name] = (kernels.attention, kernels.reference.attention, (q[:, :, rows], k, v), tables)

    for name, (kernel, reference, tensors, options) in cases.items():
        exact = in_float64(reference, tensors, pairing=pairing, **options)
        allowed = allowed_error(exact, reference(*tensors, pairing=pairing, **options))
        error = largest_error(kernel(*tensors, pairing=pairing, backend="triton", **options), exact)
        if error > allowed:
            raise KitError(
                f"The {name} kernel is off by {error:.2g} on {like.device}, where {allowed:.2g} is allowed. "
                'The model is unchanged. Use backend="torch".'
            )
