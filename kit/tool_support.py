"""`supports`: which of the kit's tools work on a model, found by trying each of them."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import pandas as pd
from torch import nn

from kit.devices import keeping_random_state
from kit.errors import KitError, KitWarning
from kit.evaluation.loss import loss_by_position
from kit.generation.arguments import checked_options
from kit.model.changes import all_or_nothing, snapshot, unobserved
from kit.model.layers import attention_layers
from kit.model.parts import find_outer, input_device, layer_stack
from kit.model.quantized import scheme_of
from kit.patches.remap_positions import remap_patch
from kit.patches.scale_rope import rope_patch
from kit.patches.use_kernels import use_kernels
from kit.quantization.quantize import quantize
from kit.tracing.attribution import attribute
from kit.tracing.trace import trace
from kit.training.adapters import add_lora, add_prompt
from kit.training.prepare import prepare_for_training

# A trial raises the error that a tool would. What it returns is never looked at.
Trial = Callable[[nn.Module], object]
TOKENS = [1, 2, 3]


def _quantize_one_layer(model: nn.Module) -> None:
    """Quantize the first linear layer, by skipping all that branches off the path to it."""
    modules = dict(find_outer(model).named_modules())
    linears = [module for module in layer_stack(model)[0].modules() if type(module) is nn.Linear]
    chosen = next((name for name, module in modules.items() if module in linears), "")
    steps = chosen.split(".")
    path = {".".join(steps[:depth]) for depth in range(len(steps) + 1)}
    branches = [name for name in modules if name not in path and name.rpartition(".")[0] in path]
    quantize(model, scheme_of(model) or "int8", skip=branches)


_generation = partial(checked_options, do_sample=False, options={})
_loss = partial(loss_by_position, input_ids=TOKENS)
_scaling = partial(rope_patch, kind="linear", factor=2)
TRIALS: dict[str, list[Trial]] = {
    "generate": [_generation],
    "trace": [lambda model: trace(model, TOKENS)],
    "attribute": [lambda model: attribute(model, TOKENS)],
    "loss_by_position": [_loss],
    "perplexity": [_loss],
    "passkey": [_loss],
    "use_kernels": [lambda model: use_kernels(model, backend="torch")],
    "edit_attention": [attention_layers],
    "ablate_heads": [attention_layers],
    "shift_attention": [attention_layers],
    "scale_rope": [_scaling],
    "remap_positions": [lambda model: remap_patch(model, "rerope")],
    "compare_methods": [_loss],
    "compare_answers": [_generation],
    "fit_rope": [_scaling, _loss],
    "quantize": [_quantize_one_layer],
    "add_lora": [lambda model: add_lora(model, rank=1)],
    "add_prompt": [lambda model: add_prompt(model, length=1)],
    "prepare_for_training": [prepare_for_training],
}


@all_or_nothing
def supports(model: nn.Module) -> pd.DataFrame:
    """Find out which of the kit's tools work on `model`.

    Each tool is tried on a few tokens. The model is left as it was.

    Args:
        model: A transformers decoder.

    Returns:
        A row for each tool, with the columns `works` and `reason`, the error that it would give.

    Example:
        >>> tools = kit.supports(model)
        >>> tools.loc[~tools["works"], "reason"]
    """
    refusal = cache(partial(_refusal, model))  # tools share their trials
    reasons = {}
    for tool, trials in TRIALS.items():
        refusals = filter(None, map(refusal, trials))
        reasons[tool] = next(refusals, "")
    reason = pd.Series(reasons)
    return pd.DataFrame({"works": reason == "", "reason": reason}).rename_axis("tool")


def _refusal(model: nn.Module, trial: Trial) -> str:
    """The message of the `KitError` that `trial` raises, or "" if it raises none."""
    restore = snapshot(model)
    try:
        with (
            warnings.catch_warnings(action="ignore", category=KitWarning),
            keeping_random_state(input_device(model)),
            unobserved(model),
        ):
            trial(model)
    except KitError as error:
        return str(error)
    finally:
        restore()
    return ""
