"""`use_kernels`: run attention on the kit's kernels, and RoPE too where the model allows it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit import kernels
from kit.attention.call import AttentionCall, Stage
from kit.attention.kernel_choice import KernelChoice
from kit.errors import KitError
from kit.kernels import reference
from kit.kernels.dispatch import resolve_backend
from kit.kernels.reference import allowed_error, in_float64, largest_error
from kit.kernels.user_functions import name_of
from kit.model.changes import all_or_nothing, unobserved
from kit.model.layers import Layer, attention_layers
from kit.model.parts import attention_modules, find_decoder, input_device
from kit.patches.edit_attention import EditPatch
from kit.patches.patch import USE_KERNELS, Patch, active_patches
from kit.patches.rotation import Rotation, kernel_rotation, rotation_attributes

# The keywords that a user may bind to an attention function, by where a call keeps them.
PART_OPTIONS = ("window", "prefix")
CALL_OPTIONS = ("scale", "softcap", "sinks", "causal")


@dataclass(frozen=True)
class BoundOptions:
    """Puts the keywords bound to a user's function into the call, so that a trace has them too."""

    function: partial[Tensor]
    stage = Stage.MASK

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        keywords = self.function.keywords
        of_parts = {name: keywords[name] for name in _bound(self.function, PART_OPTIONS)}
        of_call = {name: keywords[name] for name in _bound(self.function, CALL_OPTIONS)}
        return replace(call.with_parts(**of_parts), **of_call)


def _bound(function: partial[Tensor], names: Iterable[str]) -> list[str]:
    return [name for name in names if function.keywords.get(name) is not None]


class KernelPatch(Patch):
    """`backend` is "triton" or "torch". `launches` counts what has run, outside `torch.compile`."""

    def __init__(
        self, model: nn.Module, chosen: KernelChoice, layers: list[Layer], rotation: Rotation | None
    ) -> None:
        """With no `rotation`, the model keeps its own."""
        own = chosen.own_attention
        steps = []
        if isinstance(own, partial) and _bound(own, PART_OPTIONS + CALL_OPTIONS):
            steps = [(layer.attention, BoundOptions(own)) for layer in layers]
        is_all = len(layers) == len(attention_modules(model))
        details = {
            "layers": "all" if is_all else [layer.index for layer in layers],
            "rotation": _in_words(rotation),
        }
        super().__init__(
            USE_KERNELS,
            model,
            attributes=[] if rotation is None else rotation_attributes(layers, chosen, rotation),
            steps=steps,
            kernels=[(layer.attention, replace(chosen, layer=layer.index)) for layer in layers],
            unsaved=own is not None or chosen.own_rope is not None,
            details=details,
        )
        self._chosen = chosen
        self._head_size = max(layer.heads.size for layer in layers)

    @property
    def backend(self) -> str:
        return resolve_backend(self._chosen.backend, _empty_heads(self._decoder, self._head_size))

    @property
    def launches(self) -> Counter[str]:
        return self._chosen.launches

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        title, details = super()._summary()
        rows: dict[str, object] = {"backend": self.backend}
        if self.backend == "triton" and self._decoder.device.type == "cpu":
            rows["backend"] = "triton, interpreted on the CPU"
        if self._chosen.own_attention is not None:
            rows["attention"] = name_of(self._chosen.own_attention)
        if self._chosen.own_rope is not None:
            rows["rope"] = name_of(self._chosen.own_rope)
        rows.update(details)
        for patch in active_patches(self._decoder):
            if isinstance(patch, EditPatch) and patch._edits_weights:
                rows[patch.name] = _where_it_runs(patch, self._chosen)
        counts = [f"{name} {count:,}" for name, count in self.launches.items()]
        rows["launches"] = ", ".join(counts) if counts else "none yet"
        return title, rows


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

    The cache holds rotated keys, as it does without the patch. With `backend="triton"`, the
    `score_mod` and `mask_mod` of `edit_attention` run inside the kernels, or are refused by name.
    Otherwise they run in PyTorch, and the patch's summary says why.

    Args:
        model: The model to patch.
        backend: "triton", "torch", or "auto", which takes Triton where it suits the GPU and the
            dtype. On a CPU, "triton" is interpreted, which is slow.
        attention: Your own function in place of `kit.kernels.attention`, in Triton or PyTorch. It
            is passed only the keywords that it takes, and the layer's number if it names `layer`.
        rope: The same, in place of `kit.kernels.rope`.
        layers: The index of a layer, or several. By default, all that have attention.

    Returns:
        The active patch, whose `launches` counts what has run.

    Example:
        >>> with kit.use_kernels(model) as patch:
        ...     kit.perplexity(model, ids)
        >>> patch.launches
    """
    decoder = find_decoder(model)
    name = type(decoder).__name__
    selected = attention_layers(model, layers)
    if any(layer.heads.sparse for layer in selected):
        raise KitError(f"{name} chooses each query's keys itself, which the kernels cannot follow.")
    rotation = _rotation_that_works(model, selected)
    if rope is not None and rotation is None:
        raise KitError(
            f"rope= cannot be used: these layers of {name} have no rotary embedding, or rotate "
            "through a function that the kit cannot replace."
        )
    pairing = "halves" if rotation is None else rotation.pairing
    chosen = KernelChoice(backend, pairing, attention, rope)

    head_size = max(layer.heads.size for layer in selected)
    like = _empty_heads(decoder, head_size)
    if resolve_backend(backend, like) == "triton" and like.is_cuda:
        rotating = [layer for layer in selected if layer.rope is not None]
        pairs = len(rotating[0].frequencies()) if rotating else head_size // 2
        check_against_reference(like, pairs, pairing)
    return KernelPatch(model, chosen, selected, rotation)._apply()


def _where_it_runs(edit: EditPatch, chosen: KernelChoice) -> str:
    if chosen.own_attention is not None:
        return "refused in layers that run your own attention function"
    reason = edit._why_on_bands
    if chosen.translates:
        return "inside the kernels" if reason is None else f"refused: {reason}"
    default = 'the translation to Triton has not run on a GPU yet, so it needs backend="triton"'
    return f"on bands in PyTorch: {reason or default}"


def _in_words(rotation: Rotation | None) -> str:
    if rotation is None:
        return "the model's own"
    return "fused" if rotation.fused else "a kernel of its own"


def _empty_heads(decoder: PreTrainedModel, size: int) -> Tensor:
    """A tensor with the dtype, device and head size of the model's queries."""
    return torch.empty(0, 0, 0, size, dtype=decoder.dtype, device=input_device(decoder))


def _rotation_that_works(model: nn.Module, layers: list[Layer]) -> Rotation | None:
    """The result of `kernel_rotation`, fused if a trial on two tokens shows that it can be."""
    rotating = [layer for layer in layers if layer.rope is not None]
    unfused = kernel_rotation(rotating[0]) if rotating else None
    if unfused is None:
        return None
    decoder = find_decoder(model)
    ids = torch.zeros(1, 2, dtype=torch.long, device=input_device(decoder))
    for rotation in (replace(unfused, fused=True), unfused):
        trial = KernelPatch(model, KernelChoice("torch", rotation.pairing), layers, rotation)
        # A model that touches Q after RoPE fails on a fused rotation.
        with trial, unobserved(decoder), suppress(TypeError, AttributeError):
            decoder(input_ids=ids, use_cache=False)
            # With fewer launches, a layer has rotated through some other function.
            if trial.launches["torch rope"] == 2 * len(rotating):
                return rotation
    return None


def check_against_reference(like: Tensor, pairs: int, pairing: str) -> None:
    """Refuse kernels that are wrong on this device, for heads like those of `like`."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(like)

    def check(
        name: str,
        kernel: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        *tensors: Tensor,
        **tables: Tensor,
    ) -> None:
        exact = in_float64(plain, tensors, pairing=pairing, **tables)
        allowed = allowed_error(exact, plain(*tensors, pairing=pairing, **tables))
        error = largest_error(kernel(*tensors, pairing=pairing, backend="triton", **tables), exact)
        if error > allowed:
            raise KitError(
                f"The {name} kernel is off by {error:.2g} on {like.device}, where {allowed:.2g} is "
                'allowed. The model is unchanged. Use backend="torch".'
            )

    q, k, v = (random(2, heads, 300, like.shape[-1]) for heads in (4, 2, 2))
    angles = random(2, 300, pairs)
    cos, sin = angles.cos(), angles.sin()
    check("rope", kernels.rope, reference.rope, k, cos, sin)
    for name, rows in (("prefill", slice(None)), ("decode", slice(-1, None))):
        tables = {"cos": cos[:, rows], "sin": sin[:, rows]}
        check(name, kernels.attention, reference.attention, q[:, :, rows], k, v, **tables)
