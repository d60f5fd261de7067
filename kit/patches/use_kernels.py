"""`use_kernels`: attention runs on the kit's kernels, and so does the rotation wherever the model allows it.

transformers has no hook between the projections and the rotation. So an attention module gets a copy of its own
`forward` that looks up `apply_rotary_pos_emb` in a private namespace. The class is not touched.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit import kernels
from kit.attention.call import AttentionCall, Stage
from kit.attention.interface import PendingQuery
from kit.attention.kernel_choice import KernelChoice
from kit.errors import KitError
from kit.internals import forward_slot, forward_with_globals, rope_functions
from kit.kernels import reference
from kit.kernels.dispatch import resolve_backend
from kit.kernels.reference import allowed_error, in_float64, largest_error
from kit.kernels.user_functions import name_of
from kit.model.changes import all_or_nothing, forward_attributes, unobserved
from kit.model.layers import Layer, attention_layers
from kit.model.parts import attention_modules, find_decoder, input_device
from kit.model.rope import rope_tables, weight_pairing
from kit.patches.patch import USE_KERNELS, Patch

ROTATE = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class BoundOptions:
    """The keywords that `partial` bound to a user's function. Put into the call, they reach a trace too."""

    keywords: Mapping[str, Any]
    stage = Stage.MASK

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        of_parts = {
            name: value for name, value in self.keywords.items() if name in ("window", "prefix")
        }
        of_call = {name: value for name, value in self.keywords.items() if name not in of_parts}
        return replace(call.with_parts(**of_parts), **of_call)


class KernelPatch(Patch):
    """`backend` is "triton" or "torch". `launches` counts what has run, outside `torch.compile`."""

    def __init__(
        self,
        model: nn.Module,
        chosen: KernelChoice,
        layers: list[Layer],
        stride: int | None,
        *,
        defer: bool,
    ) -> None:
        """`stride` is that of `kernel_rotation`, or None for the model's own rotation. `defer` defers that of Q."""
        attributes = []
        for layer in layers:
            if stride is not None and layer.rope is not None:
                columns = slice(0, len(layer.frequencies()) * stride, stride)
                attributes += forward_attributes(
                    layer.attention, RotatingForward(layer.attention, chosen, columns, defer)
                )
        keywords = getattr(chosen.own_attention, "keywords", {})
        known = ("window", "prefix", "scale", "softcap", "sinks", "causal")
        bound = {name: keywords[name] for name in known if keywords.get(name) is not None}
        details = {
            "layers": "all"
            if len(layers) == len(attention_modules(model))
            else [layer.index for layer in layers],
            "rotation": "the model's own"
            if stride is None
            else "fused"
            if defer
            else "a kernel of its own",
        }
        super().__init__(
            USE_KERNELS,
            model,
            attributes=attributes,
            steps=[(layer.attention, BoundOptions(bound)) for layer in layers if bound],
            kernels=[(layer.attention, chosen) for layer in layers],
            unsaved=chosen.own_attention is not None or chosen.own_rope is not None,
            details=details,
        )
        self._chosen, self._head_size = chosen, max(layer.heads.size for layer in layers)

    @property
    def backend(self) -> str:
        return resolve_backend(self._chosen.backend, _empty_heads(self._decoder, self._head_size))

    @property
    def launches(self) -> Counter[str]:
        return self._chosen.launches

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        title, details = super()._summary()
        interpreted = self.backend == "triton" and self._decoder.device.type == "cpu"
        own = {"attention": self._chosen.own_attention, "rope": self._chosen.own_rope}
        return title, {
            "backend": "triton, interpreted on the CPU" if interpreted else self.backend,
            **{role: name_of(function) for role, function in own.items() if function is not None},
            **details,
            "launches": ", ".join(f"{name} {count:,}" for name, count in self.launches.items())
            or "none yet",
        }


@all_or_nothing
def use_kernels(
    model: nn.Module,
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
    if any(layer.heads.sparse for layer in selected):
        raise KitError(
            f"{type(decoder).__name__} chooses each query's keys itself, which the kernels cannot follow."
        )
    pairing, stride, defer = _rotation_that_works(model, selected)
    if rope is not None and stride is None:
        raise KitError(
            f"rope= cannot be used: these layers of {type(decoder).__name__} have no rotary embedding, or rotate "
            "through a function that the kit cannot replace."
        )
    chosen = KernelChoice(backend, pairing, attention, rope)
    like = _empty_heads(decoder, max(layer.heads.size for layer in selected))
    if resolve_backend(backend, like) == "triton" and like.is_cuda:
        pairs = next(
            (len(layer.frequencies()) for layer in selected if layer.rope), like.shape[-1] // 2
        )
        check_against_reference(like, pairs, chosen.pairing)
    return KernelPatch(model, chosen, selected, stride, defer=defer)._apply()


def _empty_heads(decoder: PreTrainedModel, size: int) -> Tensor:
    """A tensor with the dtype, device and head size of the model's queries."""
    return torch.empty(0, 0, 0, size, dtype=decoder.dtype, device=input_device(decoder))


def _rotation_that_works(model: nn.Module, layers: list[Layer]) -> tuple[str, int | None, bool]:
    """The result of `kernel_rotation`, and whether the rotation of Q can be deferred, by a trial on two tokens."""
    rotating = [layer for layer in layers if layer.rope is not None]
    if not rotating or (found := kernel_rotation(rotating[0])) is None:
        return "halves", None, False
    decoder, (pairing, stride) = find_decoder(model), found
    ids = torch.zeros(1, 2, dtype=torch.long, device=input_device(decoder))
    for defer in (True, False):
        trial = KernelPatch(model, KernelChoice("torch", pairing), layers, stride, defer=defer)
        with (
            trial,
            unobserved(decoder),
            suppress(TypeError, AttributeError),
        ):  # the model touches Q after RoPE
            decoder(input_ids=ids, use_cache=False)
            if trial.launches["torch rope"] == 2 * len(
                rotating
            ):  # or it went through another function
                return pairing, stride, defer
    return "halves", None, False


def check_against_reference(like: Tensor, pairs: int, pairing: str) -> None:
    """Refuse kernels that are wrong on this device, for heads like those of `like`."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, heads, 300, like.shape[-1], generator=generator).to(like)
        for heads in (4, 2, 2)
    )
    angles = torch.randn(2, 300, pairs, generator=generator).to(like)
    cos, sin = angles.cos(), angles.sin()
    cases: dict[str, tuple[Any, Any, tuple[Tensor, ...], dict[str, Any]]] = {
        "rope": (kernels.rope, reference.rope, (k, cos, sin), {})
    }
    for name, rows in (("prefill", slice(None)), ("decode", slice(-1, None))):
        tables = {"cos": cos[:, rows], "sin": sin[:, rows]}
        cases[name] = (kernels.attention, reference.attention, (q[:, :, rows], k, v), tables)

    for name, (kernel, plain, tensors, options) in cases.items():
        exact = in_float64(plain, tensors, pairing=pairing, **options)
        allowed = allowed_error(exact, plain(*tensors, pairing=pairing, **options))
        error = largest_error(kernel(*tensors, pairing=pairing, backend="triton", **options), exact)
        if error > allowed:
            raise KitError(
                f"The {name} kernel is off by {error:.2g} on {like.device}, where {allowed:.2g} is allowed. "
                'The model is unchanged. Use backend="torch".'
            )


def kernel_rotation(layer: Layer) -> tuple[str, int] | None:
    """The pairing, and the stride of the pairs' columns in cos and sin, with which the kernel rotates as `layer` does.

    None means that the kernel cannot stand in for the family's own function.
    """
    if layer.rope is None or (rotate := rope_functions(layer.attention).get(ROTATE)) is None:
        return None
    pairs, layer_type = len(layer.frequencies()), layer.heads.layer_type
    probe = torch.linspace(1, 2, 2 * pairs).view(1, 1, 1, -1)
    try:
        pairing = weight_pairing(layer.decoder, layer.rope, layer_type)
        cos, sin = rope_tables(type(layer.rope)(layer.rope.config), layer_type, 3)
        rotated, _ = rotate(probe, probe, cos, sin)
    except (
        KitError,
        TypeError,
        ValueError,
        RuntimeError,
    ):  # it takes other arguments, such as one tensor at a time
        return None
    for stride in (1, 2) if cos.shape[-1] == 2 * pairs else (1,):
        tables = (table[..., : pairs * stride : stride] for table in (cos, sin))
        if torch.allclose(rotated, reference.rope(probe, *tables, pairing=pairing), atol=1e-4):
            return pairing, stride
    return None


class RotatingForward:
    """An attention class's `forward`, whose rotation runs on the kernel. `defer` defers that of Q."""

    def __init__(
        self, module: nn.Module, chosen: KernelChoice, columns: slice, defer: bool
    ) -> None:
        current = vars(module).get(forward_slot(module))
        untouched = current is None or getattr(current, "__func__", None) is type(module).forward
        if not untouched and not isinstance(getattr(current, "function", None), RotatingForward):
            raise KitError(
                f"Something else has replaced the forward of this {type(module).__name__}. Undo that first."
            )
        self.__setstate__((type(module), chosen, columns, defer))

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def _rotate(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[PendingQuery | Tensor, Tensor]:
        cos, sin = cos[..., self.columns], sin[..., self.columns]
        with self.chosen.counting():
            query = PendingQuery(q, cos, sin) if self.defer else self.chosen.rope(q, cos, sin)
            return query, self.chosen.rope(k, cos, sin)

    # A copy must build its own function, or it would rotate with the original's kernels.
    def __getstate__(self) -> tuple[object, ...]:
        return self.module_class, self.chosen, self.columns, self.defer

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.module_class, self.chosen, self.columns, self.defer = state
        self.forward = forward_with_globals(self.module_class, **{ROTATE: self._rotate})
