"""A `score_mod` or `mask_mod`. As in FlexAttention, it is written for one score at a time.

Most such functions give the same result on index tensors that broadcast, which is quicker.
Any other is mapped over the scalars with `torch.vmap`.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kit.attention.call import At
from kit.devices import keeping_random_state
from kit.errors import KitError
from kit.internals import saving_finite_tensors
from kit.kernels.edited_bands import mapped, not_on_scalars
from kit.kernels.translation.recorder import SCORE, Recorder, Untranslatable, indices_of, naming
from kit.kernels.user_functions import name_of, parameters_of
from kit.patches.operations import Operation, Recording

# Each of these looks its other arguments up, one element at a time, in the table at this place.
LOOKUPS = {"index": 0, "searchsorted": 0, "take": 0, "bucketize": 1, "isin": 1}
REDUCTIONS = frozenset(
    """all amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod cumsum kthvalue
    linalg_vector_norm log_softmax logcumsumexp logsumexp max mean median min mode nanmedian nansum
    native_layer_norm prod softmax sort std std_mean sum topk var var_mean""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class ScalarMod:
    role: str
    function: Callable[..., Tensor]
    broadcasts: bool = True

    def __call__(self, score: list[Tensor], at: At) -> Tensor:
        """`score` is empty for a mask_mod."""
        arguments = (*score, at.batch, at.head, at.q_idx, at.kv_idx)
        if at.batch.ndim == 0:  # the stand-ins of a translation to Triton
            with naming(self.function):
                return torch.as_tensor(self.function(*arguments))
        with saving_finite_tensors(bool(score)):  # an earlier score_mod may have returned -inf
            if self.broadcasts:
                return self.function(*arguments)
            return mapped(self.function, *arguments)

    @property
    def why_untranslatable(self) -> str | None:
        """What keeps it from the Triton kernels with gradients as they are now, if anything."""
        is_score = self.role == "score_mod"
        arguments = [SCORE] * is_score + indices_of(1, 1, 2, 2)
        try:
            with torch.set_grad_enabled(is_score and torch.is_grad_enabled()):
                Recorder().record(self.function, arguments, derivative=False)
        except Untranslatable as error:
            return f"{error.name} cannot run on Triton, because {error.reason}"
        return None


def scalar_mod(
    role: str, function: Callable[..., Tensor], layer: int, device: torch.device
) -> ScalarMod:
    """Try `function` on two queries and two keys, to learn how to call it, or else refuse it."""
    name = name_of(function)
    if takes_layer(function):
        function = partial(function, layer=layer)
    mod = ScalarMod(role, function)
    with torch.inference_mode(False), torch.no_grad(), keeping_random_state(device):
        with suppress(Exception):  # on scalars it may work, or else it fails again below
            if _broadcasts(mod, device):
                return mod
        mod = replace(mod, broadcasts=False)
        try:
            reduction = _reduction_over_score(function, device) if role == "score_mod" else None
            if reduction is None:
                _checked(mod, *_trial_arguments(role, device))
        except Exception as error:
            message = not_on_scalars(role, name, error)
            raise KitError(f"{message} To work on whole rows, use a row_mod.") from error
    if reduction is not None:
        raise KitError(
            f"score_mod must treat each score by itself, but {name} applies {reduction} to score. "
            "Use a row_mod, which gets whole rows with -inf where a key is hidden."
        )
    return mod


def takes_layer(function: Callable[..., Tensor]) -> bool:
    """Whether it has a parameter named `layer` that `partial` has not bound."""
    try:
        parameters = parameters_of(function)
    except (TypeError, ValueError):  # it has no signature
        return False
    return "layer" in parameters and "layer" not in getattr(function, "keywords", {})


def _trial_arguments(role: str, device: torch.device) -> tuple[list[Tensor], At]:
    """Two of each axis. The batch and the head are 0, since a user's table may have one entry."""
    zeros = torch.zeros(2, dtype=torch.long, device=device)
    both = torch.arange(2, device=device)
    batch, head = zeros.view(2, 1, 1, 1), zeros.view(1, 2, 1, 1)
    at = At(0, batch, head, both.view(1, 1, 2, 1), both.view(1, 1, 1, 2), kv_head=head)
    return _trial_scores(role, at), at


def _trial_scores(role: str, at: At) -> list[Tensor]:
    return [0.5 + at.batch + at.head + 2 * at.q_idx + at.kv_idx] if role == "score_mod" else []


def _checked(mod: ScalarMod, score: list[Tensor], at: At) -> Tensor:
    result = mod(score, at)
    if not isinstance(result, Tensor) or (result.dtype == torch.bool) != (mod.role == "mask_mod"):
        raise TypeError(f"it returned {getattr(result, 'dtype', type(result).__name__)}")
    return result


def _broadcasts(mod: ScalarMod, device: torch.device) -> bool:
    """Whether the function gives on tensors what it would give on each of their scalars."""
    score, at = _trial_arguments(mod.role, device)
    with Recording() as recording:
        together = _checked(mod, score, at)
    sources = [*score, at.batch, at.head, at.q_idx, at.kv_idx]
    mixed: set[int] = set()  # the tensors in which an element depends on several scores
    elementwise = set(map(id, sources))
    for operation, inputs in recording.following(sources):
        is_elementwise = mixed.isdisjoint(map(id, inputs)) and _is_elementwise(operation, inputs)
        writes_elsewhere = operation.writes and id(operation.args[0]) not in elementwise
        branches = isinstance(operation.result, bool)
        if branches or writes_elsewhere:
            return False
        if is_elementwise:
            elementwise.update(map(id, operation.outputs))
        else:
            mixed.update(map(id, operation.outputs))
    if id(together) in mixed:
        return False
    again = _checked(mod, _trial_scores(mod.role, at), at)
    adds_noise = not torch.allclose(together, again, rtol=0, atol=0, equal_nan=True)
    return adds_noise or _agrees_with_single_scores(mod, together.expand(2, 2, 2, 2), at)


def _is_elementwise(operation: Operation, inputs: list[Tensor]) -> bool:
    """`inputs` are those that depend on the score or the indices."""
    if operation.name in LOOKUPS:
        table = operation.args[LOOKUPS[operation.name]]
        known = all(x is not table for x in inputs)
    elif operation.name == "index_put":  # as in `score[score < 0] = 0`
        known = all(x.dtype == torch.bool for x in inputs[1:])
    else:
        known = operation.is_pointwise
    shape = torch.broadcast_shapes(*(x.shape for x in inputs))
    return known and all(x.shape == shape for x in operation.outputs)


def _agrees_with_single_scores(mod: ScalarMod, together: Tensor, at: At) -> bool:
    """No operation shows a use of the tensors' shapes, or of a number taken out of them."""
    first = at.batch[:1]
    for query, key in itertools.product(range(2), repeat=2):
        single = At(0, first, first, first + query, first + key, kv_head=first)
        alone = _checked(mod, _trial_scores(mod.role, single), single)
        expected = together[0, 0, query, key].float()
        if not torch.allclose(alone.float(), expected, atol=1e-5, equal_nan=True):
            return False
    return True


def _reduction_over_score(function: Callable[..., Tensor], device: torch.device) -> str | None:
    """The name of a reduction over the score alone, which on one scalar cannot do what is meant."""
    score = torch.tensor(0.5, device=device)
    index = torch.tensor(0, device=device)
    with Recording() as recording:
        function(score, index, index, index, index)
    lone = {id(score)}  # the tensors that have never held more than the one score
    for operation, inputs in recording.following([score]):
        if not lone.issuperset(map(id, inputs)):
            continue
        if operation.name in REDUCTIONS:
            return operation.name
        has_a_table = any(x.ndim and id(x) not in lone for x in operation.inputs)
        lone.update(id(x) for x in operation.outputs if x.numel() == 1 and not has_a_table)
    return None
