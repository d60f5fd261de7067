"""A method: a scaling, a remapping, a fit, or a user's function that patches a model."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from kit.errors import KitError, check_choice
from kit.kernels.user_functions import parameters_of
from kit.model.changes import entered
from kit.model.parts import find_decoder
from kit.patches.patch import REMAP_POSITIONS, SCALE_ROPE, Patch, active_patches, suspended
from kit.patches.remap_positions import remap_patch
from kit.patches.scale_rope import rope_patch
from kit.rope.remapping import REMAPPINGS, describe_remapping
from kit.rope.spec import KINDS, describe_scaling

# The keywords of `scale_rope` or `remap_positions` with a "kind", or a function from a model to a patch.
Method = dict[str, Any] | Callable[..., Patch]
EXAMPLE = 'lambda model: kit.remap_positions(model, "rerope", window=512)'


def named_methods(methods: Any, length: int) -> dict[str, Method]:
    """`methods`, as `compare_methods` takes them, by label. One that does not say how far to reach reaches `length`."""
    is_one = (
        isinstance(methods.get("kind"), str)
        if isinstance(methods, Mapping)
        else not isinstance(methods, list | tuple)
    )
    methods = [methods] if is_one else methods
    named: dict[str, Method] = {}
    for label, entry in (
        methods.items() if isinstance(methods, Mapping) else ((None, entry) for entry in methods)
    ):
        for name, method in _named(entry, label, length, len(named) + 1).items():
            if name in named:
                raise KitError(
                    f"Two methods are both called {name!r}. Pass a dict, with a label for each."
                )
            named[name] = method
    return named


def _named(entry: object, label: object, length: int, number: int) -> Mapping[str, Method]:
    """Empty for an entry that stands for the model as loaded, which every comparison has."""
    method: Method
    match entry:
        case None | "none":
            return {}
        case Patch():
            raise KitError(
                f"Pass a function that makes the patch, such as {EXAMPLE}. Undo {entry.name} first."
            )
        case object(options=Mapping() as options):  # a fit
            name, method = "fitted", dict(options)
        case _ if callable(entry):
            name, method = (
                getattr(entry, "__name__", "<lambda>").replace("<lambda>", f"function {number}"),
                entry,
            )
        case _:
            method = _as_keywords(entry, label)
            kind = check_choice("kind", method["kind"], (*KINDS, *REMAPPINGS))
            name = (describe_remapping if kind in REMAPPINGS else describe_scaling)(**method)
            if kind in REMAPPINGS or (
                kind not in ("default", "stretch") and "factor" not in method
            ):
                method.setdefault("length", length)
    return {name if label is None else str(label): method}


def _as_keywords(entry: object, label: object) -> dict[str, Any]:
    match entry:
        case str(kind):
            return {"kind": kind}
        case (str(kind), Mapping() as options):
            return {"kind": kind, **options}
        case (str(kind), number):
            return {"kind": kind, "window" if kind in REMAPPINGS else "factor": number}
        case Mapping():
            options = dict(entry)
            return {"kind": options.pop("rope_type", label), **options}
    raise KitError(
        f"A scaling is a kind, a (kind, factor) pair or a dict of scale_rope's keywords; got {entry!r}."
    )


def takes_document(method: Method) -> bool:
    return callable(method) and "input_ids" in parameters_of(method)


def patches_for(model: nn.Module, method: Method, **document: Tensor) -> list[Patch]:
    """The patches of `method`, checked but not left on the model. A `with` block puts them on."""
    if isinstance(method, dict):
        built_in = (remap_patch if method["kind"] in REMAPPINGS else rope_patch)(model, **method)
        built_in._to_replace()  # refuses a second remapping now, before anything is measured
        return [built_in]
    try:
        inspect.signature(method).bind(model, **document)
    except TypeError as error:
        raise KitError(
            f"A function must take the model, and at most input_ids too, such as {EXAMPLE}."
        ) from error
    before = active_patches(model)
    with ExitStack() as stack:
        try:
            returned = method(model, **document)
        finally:  # it may have applied more patches than it returns
            made = [
                stack.enter_context(patch) for patch in active_patches(model) if patch not in before
            ]
    for patch in returned if isinstance(returned, list | tuple) and returned else [returned]:
        if not isinstance(patch, Patch):
            raise KitError(
                f"A function must return its patch, as {EXAMPLE} does; got {type(patch).__name__}."
            )
        if patch._decoder is not find_decoder(model):
            raise KitError(
                "A function must patch the model that it is given. This one patched another model."
            )
        if patch not in (*before, *made):
            made.append(patch)
    return made


def as_loaded(model: nn.Module) -> ExitStack:
    """For a `with` block, inside which `model` has neither `scale_rope` nor `remap_positions`. Other patches stay."""
    return entered(suspended(model, SCALE_ROPE), suspended(model, REMAP_POSITIONS))
