"""`use_kernels`: attention runs on the kit's kernels, and so does the rotation wherever the model allows it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kit import kernels
from kit.attention.call import AttentionCall, Stage
from kit.attention.kernel_choice import KernelChoice
from kit.errors import KitError
from kit.kernels.dispatch import resolve_backend
from kit.kernels.tolerance import allowed_error, in_float64, largest_error
from kit.kernels.user_functions import name_of
from kit.model.changes import all_or_nothing, forward_attributes
from kit.model.layers import Layer, attention_layers
from kit.model.parts import evaluating, find_decoder, head_size, input_device
from kit.patches.kernel_rotation import Convention, RotatingForward, find_convention
from kit.patches.patch import Patch


@dataclass(frozen=True)
class BoundOptions:
    """The keywords that `partial` bound to a user's function. Put into the call, they reach a trace too."""

    keywords: Mapping[str, Any]
    stage = Stage.MASK

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        of_parts = {name: value for name, value in self.keywords.items() if name in ("window", "prefix")}
        of_call = {name: value for name, value in self.keywords.items() if name not in of_parts}
        return replace(call.with_parts(**of_parts), **of_call)


class KernelPatch(Patch):
    """`backend` is "triton" or "torch". `launches` counts what has run, outside `torch.compile`."""

    def __init__(
        self, model: Any, chosen: KernelChoice, layers: list[Layer], convention: Convention | None, *, defer: bool
    ) -> None:
        """Without a `convention` the model rotates by itself. `defer` leaves the rotation of Q to attention."""
        attributes = [(layer.attention, "_kit_kernels", chosen) for layer in layers]
        for layer in layers:
            if convention is not None and (rotary := layer.rotary) is not None:
                forward = RotatingForward(layer.attention, chosen, convention.columns(rotary.pairs), defer)
                attributes += forward_attributes(layer.attention, forward)
        keywords = getattr(chosen.own_attention, "keywords", {})
        known = ("window", "prefix", "scale", "softcap", "sinks", "causal")
        bound = {name: keywords[name] for name in known if keywords.get(name) is not None}
        details = {
            "layers": "all" if len(layers) == len(attention_layers(model)) else [layer.index for layer in layers],
            "rotation": "the model's own" if convention is None else "fused" if defer else "a kernel of its own",
        }
        super().__init__(
            "use_kernels",
            model,
            attributes=attributes,
            steps=[(layer.attention, BoundOptions(bound)) for layer in layers if bound],
            kit_attention=True,
            unsaved=chosen.own_attention is not None or chosen.own_rope is not None,
            details=details,
        )
        self._chosen, self._head_size = chosen, _head_size(layers)

    @property
    def backend(self) -> str:
        return resolve_backend(self._chosen.backend, _empty_heads(self._decoder, self._head_size))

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


@all_or_nothing
def use_kernels(
    model: Any,
    *,
    backend: str = "auto",
    attention: Callable[..., Tensor] | None = None,
    rope: Callable[..., Tensor] | None = None,
    layers: int | Iterable[int] | None = None,
) -> KernelPatch:
    """Run the RoPE and the attention of `model`, or of some of its `layers`, on the kit's kernels.

    `attention` and `rope` replace those with functions of the same signature, in Triton or PyTorch. Each is
    passed only the keywords that it takes. The cache holds rotated keys, as it does without the patch.
    """
    decoder, selected = find_decoder(model), attention_layers(model, layers)
    if any(layer.heads and layer.heads.sparse for layer in selected):
        raise KitError(f"{type(decoder).__name__} chooses each query's keys itself, which the kernels cannot follow.")
    convention, defer = _rotation_that_works(model, selected)
    if rope is not None and convention is None:
        raise KitError(
            f"rope= cannot be used: these layers of {type(decoder).__name__} have no rotary embedding, or rotate "
            "through a function that the kit cannot replace."
        )
    chosen = KernelChoice(backend, convention.pairing if convention else "halves", attention, rope)
    like = _empty_heads(decoder, _head_size(selected))
    if resolve_backend(backend, like) == "triton" and like.is_cuda:
        pairs = next((layer.rotary.pairs for layer in selected if layer.rotary), like.shape[-1] // 2)
        check_against_reference(like, pairs, chosen.pairing)
    return KernelPatch(model, chosen, selected, convention, defer=defer)._apply()


def _head_size(layers: list[Layer]) -> int:
    return max(layer.heads.size if layer.heads else head_size(layer.decoder.config) for layer in layers)


def _empty_heads(decoder: Any, size: int) -> Tensor:
    """A tensor with the dtype, device and head size of the model's queries."""
    return torch.empty(0, 0, 0, size, dtype=decoder.dtype, device=input_device(decoder))


def _rotation_that_works(model: Any, layers: list[Layer]) -> tuple[Convention | None, bool]:
    """How the kernels can take over the rotation, and whether that of Q can wait, by a trial on two tokens."""
    rotating = [layer for layer in layers if layer.rotary is not None]
    if not rotating or (convention := find_convention(rotating[0])) is None:
        return None, False
    decoder = find_decoder(model)
    ids = torch.zeros(1, 2, dtype=torch.long, device=input_device(decoder))
    for defer in (True, False):
        trial = KernelPatch(model, KernelChoice("torch", convention.pairing), layers, convention, defer=defer)
        with trial, evaluating(decoder), suppress(TypeError, AttributeError):  # the model touches Q after RoPE
            decoder(input_ids=ids, use_cache=False)
            if trial.launches["torch rope"] == 2 * len(rotating):  # or it went through another function
                return convention, defer
    return None, False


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
