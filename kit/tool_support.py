"""`supports`: which of the kit's tools work on a model, found by trying each and putting the model back."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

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

TOKENS = [1, 2, 3]


def _quantize_one_layer(model: nn.Module) -> None:
    inside, modules = set(layer_stack(model)[0].modules()), dict(find_outer(model).named_modules())
    linear = next(
        (
            name
            for name, module in modules.items()
            if module in inside and type(module) is nn.Linear
        ),
        "",
    )
    path = {linear.rsplit(".", depth)[0] for depth in range(linear.count(".") + 1)} | {""}
    others = [name for name in modules if name not in path and name.rpartition(".")[0] in path]
    quantize(model, scheme_of(model) or "int8", skip=others)


_loss = partial(loss_by_position, input_ids=TOKENS)
_scaling = partial(rope_patch, kind="linear", factor=2)
TRIALS: dict[str, list[Callable[[Any], Any]]] = {
    "generate": [lambda model: checked_options(model, False, {})],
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
    "fit_rope": [_scaling, _loss],
    "quantize": [_quantize_one_layer],
    "add_lora": [lambda model: add_lora(model, rank=1)],
    "add_prompt": [lambda model: add_prompt(model, length=1)],
    "prepare_for_training": [prepare_for_training],
}


@all_or_nothing
def supports(model: nn.Module) -> pd.DataFrame:
    """Find out which of the kit's tools work on `model`.

    The result has a row for each tool, with the columns `works` and `reason`, the error that the tool would give.
    Each tool is tried on a few tokens. The model is left as it was.
    """
    reasons = {
        trial: _refusal(model, trial)
        for trial in {trial for trials in TRIALS.values() for trial in trials}
    }
    reason = pd.Series(
        {tool: next(filter(None, map(reasons.get, trials)), "") for tool, trials in TRIALS.items()}
    )
    return pd.DataFrame({"works": reason == "", "reason": reason}).rename_axis("tool")


def _refusal(model: nn.Module, trial: Callable[[object], object]) -> str:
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
