"""Uncompiled decode steps on a CPU, without the bookkeeping that nothing will read.

A step of a small model spends about half of its time outside its products. While no user's code can
run between or inside the steps, three parts of that time are idle: PyTorch looks for hooks at each
call of a module, it tracks views for autograd even under `no_grad`, and a packed layer looks up
tensors that cannot have changed. The model's own code runs the same operations as ever.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn
from transformers.utils import ModelOutput

from kit.internals import (
    DIRECT_CALL,
    has_hooks,
    has_users_hooks,
    is_library_code,
    own_hooks,
    skipping_autograd,
)
from kit.model.changes import Attribute, Bound, temporarily
from kit.model.parts import decoder_path, find_outer
from kit.patches.patch import active_patches


def quick_steps(model: nn.Module, batch: int) -> ExitStack:
    """For a `with` block inside `all_or_nothing`, in which `model` continues `batch` prompts.

    The changes wait for the end of the first pass, in which transformers may add hooks of its own.
    """
    stack = ExitStack()

    def after_prompt(*_: object) -> None:
        hook.remove()
        if not _runs_users_code(model):
            stack.enter_context(temporarily(_quick_attributes(model, batch)))

    hook = stack.enter_context(find_outer(model).register_forward_hook(after_prompt))
    return stack


def _runs_users_code(model: nn.Module) -> bool:
    """Or anything else that might replace a weight, add a hook or take a gradient in a step."""
    if any(patch._unsaved for patch in active_patches(model)):
        return True
    around_layers = decoder_path(model)  # patches and `generate` have their own hooks on these
    for module in model.modules():
        is_hooked = has_users_hooks(module) if module in around_layers else has_hooks(module)
        if is_hooked or not _has_usual_forward(module):
            return True
    return False


def _has_usual_forward(module: nn.Module) -> bool:
    if DIRECT_CALL in vars(module):  # `module.compile()` has set it
        return False
    if "forward" in vars(module):
        return isinstance(module.forward, Bound)
    return is_library_code(module.forward)


def _quick_attributes(model: nn.Module, batch: int) -> list[Attribute]:
    outer = find_outer(model)
    attributes: list[Attribute] = [(outer, "forward", _without_autograd(outer.forward))]
    for module in outer.modules():
        if module is not outer and not own_hooks(module):
            attributes.append((module, DIRECT_CALL, _quickest_forward(module, batch)))
    return attributes


def _quickest_forward(module: nn.Module, batch: int) -> Callable[..., object]:
    quick_forward = getattr(type(module), "quick_forward", None)  # a packed layer has one
    if quick_forward is None or "forward" in vars(module):
        return module.forward
    return quick_forward(module, batch)


def _without_autograd(forward: Callable[..., ModelOutput]) -> Callable[..., ModelOutput]:
    @functools.wraps(forward)  # `generate` reads its signature
    def step(*args: Tensor, **given: Tensor) -> ModelOutput:
        with skipping_autograd():
            return forward(*args, **given)

    return step
