"""A method: a scaling, a remapping, a fit, or a user's function that patches a model."""

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Protocol

from torch import Tensor, nn

from kit.errors import KitError, as_list, check_choice
from kit.evaluation.fingerprints import Fingerprints
from kit.evaluation.sources import UserFunction, functions_of
from kit.kernels.user_functions import name_of, parameters_of
from kit.model.changes import entered
from kit.model.parts import find_decoder
from kit.model.rope import rope_kinds
from kit.patches.patch import REMAP_POSITIONS, SCALE_ROPE, Patch, active_patches, suspended
from kit.patches.remap_positions import remap_patch, remap_positions
from kit.patches.scale_rope import checkpoint_rope, rope_patch
from kit.rope.position_mod import PositionMod, takes
from kit.rope.remapping import REMAPPINGS, describe_remapping
from kit.rope.spec import KINDS, describe_scaling

EXAMPLE = 'lambda model: kit.remap_positions(model, "rerope", window=512)'
BATCH_ARGUMENT = {"score_mod": 1, "mask_mod": 0}  # its place among each one's arguments

# A "kind" and its other keywords, which `scale_rope` or `remap_positions` checks.
RopeOptions = dict[str, Any]
PatchFunction = Callable[..., Patch | Sequence[Patch]]
Method = RopeOptions | PatchFunction


class Fit(Protocol):
    @property
    def options(self) -> RopeOptions: ...


@dataclass(frozen=True)
class Scheme:
    """A `position_mod` as a method, with its keywords of `remap_positions`."""

    position_mod: PositionMod
    options: RopeOptions

    def __post_init__(self) -> None:
        for name in self.options:
            check_choice("A keyword of a position_mod", name, ("window", "reads_ahead", "length"))

    def __call__(self, model: nn.Module) -> Patch:
        return remap_positions(model, self.position_mod, **self.options)


# The ways in which a user may write one method, and several.
Entry = str | tuple[str | PositionMod, float | RopeOptions] | PositionMod | Fit | Method | None
Entries = Entry | Sequence[Entry] | Mapping[str, Entry]


def compared_methods(
    model: nn.Module, methods: Entries, length: int, taken: Sequence[str] = ()
) -> dict[str, Method]:
    """The methods of a comparison whose longest text has `length` tokens, by label."""
    trained = checkpoint_rope(model).trained_length if rope_kinds(model) else 0
    named = named_methods(methods, length, trained)
    # Either first label is kept free, since what a function does is not known until it has run.
    for label in (first_label(model, False), first_label(model, True), *taken):
        if label in named:
            raise KitError(
                f"A comparison keeps the label {label!r} for a row of its own. "
                "Give your method another label."
            )
    return named


def first_label(model: nn.Module, beside_rope_methods: bool) -> str:
    """The label of the model as it is. Beside a scaling or a remapping, that names its RoPE."""
    if any(patch._changes_results for patch in active_patches(model)):
        return "as patched"
    if not (beside_rope_methods and rope_kinds(model)):
        return "unchanged"
    own = checkpoint_rope(model)
    return "unscaled" if own.kind == "default" else f"own: {own.label}"


def named_methods(methods: Entries, length: int, trained: int = 0) -> dict[str, Method]:
    """`methods` by label. One that does not say how far to reach reaches `length`.

    A scaling cannot take its factor from a `length` below the `trained` one.
    """
    named: dict[str, Method] = {}
    for label, entry in _labelled(methods):
        if isinstance(entry, str | None) and entry in (None, "none"):
            continue  # it stands for the model as it is, which every comparison has
        name, method = _as_method(entry, label, length, trained, number=len(named) + 1)
        if label is not None:
            name = str(label)
        if name in named:
            raise KitError(
                f"Two methods are both called {name!r}. Pass a dict, with a label for each."
            )
        named[name] = method
    return named


def _labelled(methods: Entries) -> list[tuple[str | None, object]]:
    """Each entry, still unchecked, after the label that the user gave it or None."""
    if isinstance(methods, Mapping) and not _is_one_method(methods):
        return list(methods.items())
    if isinstance(methods, list | tuple) and not _is_one_pair(methods):
        return [(None, entry) for entry in methods]
    return [(None, methods)]


def _is_one_method(methods: Mapping[str, object]) -> bool:
    return isinstance(methods.get("kind"), str) or _as_scheme(methods) is not None


def _is_one_pair(methods: Sequence[object]) -> bool:
    """Such as ("yarn", 4). A number is no method by itself."""
    return len(methods) == 2 and isinstance(methods[1], int | float)


def _as_scheme(entry: object) -> Scheme | None:
    """A `position_mod` may come alone, with its window, or among its keywords."""
    if callable(entry):
        return Scheme(entry, {}) if takes(entry, 3) and not takes(entry, 2) else None
    if isinstance(entry, Mapping):
        options = dict(entry)
        function = options.pop("position_mod" if "position_mod" in options else "kind", None)
    elif isinstance(entry, list | tuple) and len(entry) == 2:
        function, given = entry
        options = dict(given) if isinstance(given, Mapping) else {"window": given}
    else:
        return None
    return Scheme(function, options) if callable(function) else None


def _as_method(
    entry: object, label: str | None, length: int, trained: int, number: int
) -> tuple[str, Method]:
    """The name that `entry` has if it is given no label, and the method that it stands for."""
    match entry:
        case Patch():
            raise KitError(
                f"Pass a function that makes the patch, such as {EXAMPLE}. Undo {entry.name} first."
            )
        case object(options=Mapping() as fitted):
            return "fitted", dict(fitted)
    scheme = _as_scheme(entry)
    if scheme is not None:
        name = name_of(scheme.position_mod).replace("<lambda>", f"function {number}")
        return describe_remapping(name, **scheme.options), scheme
    if callable(entry):
        name = getattr(entry, "__name__", "<lambda>")
        return name.replace("<lambda>", f"function {number}"), entry

    options = _as_options(entry, label)
    kind = check_choice("kind", options["kind"], (*KINDS, *REMAPPINGS))
    reaching = {"length": length} | options
    if kind in REMAPPINGS:
        return describe_remapping(**options), reaching
    needs_length = kind not in ("default", "stretch") and "factor" not in options
    chooses_its_lengths = options.keys() & {"length", "original_max_position_embeddings"}
    if needs_length and length < trained and not chooses_its_lengths:
        raise KitError(
            f"{kind} takes its factor from the longest text, but its {length:,} tokens are within "
            f"the {trained:,} that the model was trained on, so there is nothing to scale. Give "
            f'it a factor, as in [("{kind}", 4)], or use longer texts.'
        )
    return describe_scaling(**options), reaching if needs_length else options


def _as_options(entry: object, label: str | None) -> RopeOptions:
    match entry:
        case str(kind):
            return {"kind": kind}
        case (str(kind), Mapping() as options):
            return {"kind": kind, **options}
        case (str(kind), window) if kind in REMAPPINGS:
            return {"kind": kind, "window": window}
        case (str(kind), factor):
            return {"kind": kind, "factor": factor}
        case Mapping():
            options = dict(entry)
            return {"kind": options.pop("rope_type", label), **options}
    raise KitError(
        "A scaling is a kind, a (kind, factor) pair or a dict of scale_rope's keywords; "
        f"got {entry!r}."
    )


def takes_document(method: Method) -> bool:
    return callable(method) and "input_ids" in parameters_of(method)


def may_follow_length(method: Method | None) -> bool:
    """Whether one patch of a user's could treat a text's start otherwise when that runs alone."""
    if isinstance(method, Scheme):
        return bool(method.options.get("reads_ahead"))
    return callable(method) and not takes_document(method)


def patches_for(model: nn.Module, method: Method, **document: Tensor) -> list[Patch]:
    """The patches of `method`, checked but not left on the model. A `with` block puts them on."""
    if callable(method):
        return _patches_of_function(model, method, document)
    make_patch = remap_patch if method["kind"] in REMAPPINGS else rope_patch
    patch = make_patch(model, **method)
    patch._to_replace()  # refuses a second remapping now, before anything is measured
    return [patch]


def _patches_of_function(
    model: nn.Module, function: PatchFunction, document: Mapping[str, Tensor]
) -> list[Patch]:
    try:
        inspect.signature(function).bind(model, **document)
    except TypeError as error:
        raise KitError(
            f"A function must take the model, and at most input_ids too, such as {EXAMPLE}."
        ) from error

    before = active_patches(model)
    try:
        returned = function(model, **document)
    finally:
        # It may have applied more patches than it returns. Leaving their block takes them off.
        made = [patch for patch in active_patches(model) if patch not in before]
        entered(*made).close()

    items = returned if isinstance(returned, list | tuple) and returned else [returned]
    for item in items:
        patch = _checked_patch(model, item)
        if patch not in (*before, *made):
            made.append(patch)
    return made


def _checked_patch(model: nn.Module, patch: object) -> Patch:
    if not isinstance(patch, Patch):
        raise KitError(
            f"A function must return its patch, as {EXAMPLE} does; got {type(patch).__name__}."
        )
    if patch._decoder is not find_decoder(model):
        raise KitError(
            "A function must patch the model that it is given. This one patched another model."
        )
    return patch


def reads_batch(model: nn.Module, patches: Sequence[Patch]) -> bool:
    """Whether an edit may read `batch`, so that a text's figures depend on its place in a list."""
    functions = [pair for patch in patches for pair in functions_of(patch).items()]
    for role, function in functions:
        if role in BATCH_ARGUMENT and _may_read_argument(function, BATCH_ARGUMENT[role]):
            return True
    prints = Fingerprints(model)
    prints.of_code(functions)
    return "batch" in prints.names  # as in `at.batch`


def _may_read_argument(function: UserFunction, index: int) -> bool:
    if isinstance(function, partial):
        return _may_read_argument(function.func, index + len(function.args))
    if not isinstance(function, FunctionType) or index >= function.__code__.co_argcount:
        return True
    name = function.__code__.co_varnames[index]
    return any(name in as_list(step.argval) for step in dis.get_instructions(function))


def as_loaded(model: nn.Module) -> ExitStack:
    """For a `with` block, inside which `model` has no scaling or remapping. Other patches stay."""
    return entered(suspended(model, SCALE_ROPE), suspended(model, REMAP_POSITIONS))
