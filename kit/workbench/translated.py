"""A PyTorch `score_mod` or `mask_mod`, where the workbench expects an attention function."""

import functools
from functools import partial

from torch import Tensor

from kit import kernels
from kit.errors import KitError
from kit.kernels.edited_bands import mapped
from kit.kernels.user_functions import is_kernel, name_of, parameters_of
from kit.patches.scalar_mods import takes_layer
from kit.workbench.cases import Function

ROLES = {5: "score_mod", 4: "mask_mod"}  # by the number of arguments


class TableTooSmall(Exception):
    """One of the kit's cases has more heads or tokens than the function's tables cover."""


def role_of(fn: object) -> str | None:
    """Which of the two `fn` is, by its parameters. Attention takes q, k and v alone."""
    if not callable(fn) or is_kernel(fn):
        return None
    try:
        parameters = parameters_of(fn).values()
    except (TypeError, ValueError):  # it has no signature
        return None
    required = [one for one in parameters if one.default is one.empty and one.name != "layer"]
    positional = [one.name for one in required if one.kind <= one.POSITIONAL_OR_KEYWORD]
    if positional[:3] in (["q", "k", "v"], ["query", "key", "value"]):
        return None
    role = ROLES.get(len(positional))
    if role is not None and takes_layer(fn):
        name = name_of(fn)
        raise KitError(f"{name} needs the number of a layer. Pass partial({name}, layer=0).")
    return role


def as_attention(fn: Function) -> Function:
    """The Triton kernels under `fn` if it is a modifier, and otherwise `fn` itself."""
    role = role_of(fn)
    if role is None:
        return fn
    attention = partial(kernels.attention, backend="triton", **{role: fn})

    @functools.wraps(kernels.attention)
    def translated(*tensors: Tensor, **options: object) -> object:
        return attention(*tensors, **options)

    translated.__name__ = f"{name_of(fn)} in Triton"
    return translated


def reference_for(fn: Function, reference: Function) -> Function:
    """The kit's own `reference` gets `fn` too, if that is a modifier. Any other is left alone."""
    role = role_of(fn)
    if role is None or reference is not kernels.reference.attention:
        return reference

    def on_each_score(*arguments: Tensor) -> Tensor:
        try:
            return mapped(fn, *arguments)
        except IndexError as error:
            raise TableTooSmall from error

    return partial(reference, **{role: on_each_score})
