"""A notebook lab for attention, RoPE scaling and Triton kernels on transformers models.

Names load on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kit.errors import KitError, KitWarning

if TYPE_CHECKING:
    from kit import kernels, workbench
    from kit.config.reading import read_spec
    from kit.config.registry import register_family
    from kit.config.rotary import RopeSpec
    from kit.config.spec import ModelSpec
    from kit.config.tables import compare_specs, estimate_memory
    from kit.distributed.ranks import load_split
    from kit.generation.generating import generate
    from kit.loading.blocks import load_blocks, plan_blocks
    from kit.loading.loaders import load, load_model, load_tokenizer
    from kit.loading.repairs import repair_tokenizer
    from kit.loading.report import load_report
    from kit.patches.ablation import ablate_heads
    from kit.patches.fused import use_kernels
    from kit.patches.patch import Patch, active_patches
    from kit.patches.scaling import scale_rope
    from kit.patches.shifting import shift_attention
    from kit.probes.comparing import compare_rope, plot_losses
    from kit.probes.costing import compare_quantization
    from kit.probes.explaining import explain_rope
    from kit.probes.extremes import find_outliers
    from kit.probes.lab import rope_lab
    from kit.probes.losses import loss_by_position, perplexity
    from kit.probes.retrieval import passkey, retrieval_heads
    from kit.probes.texts import sample_text
    from kit.probes.tracing import trace
    from kit.quantization.schemes import quantize
    from kit.training.adapters import save_adapter
    from kit.training.families import apply_family_settings
    from kit.training.lora import add_lora, merge_adapter
    from kit.training.preparing import prepare_for_training
    from kit.training.prompts import add_prompt
    from kit.training.values import add_value_head
    from kit.training.vocabulary import resize_vocab

__all__ = [
    "KitError",
    "KitWarning",
    "ModelSpec",
    "Patch",
    "RopeSpec",
    "ablate_heads",
    "active_patches",
    "add_lora",
    "add_prompt",
    "add_value_head",
    "apply_family_settings",
    "compare_quantization",
    "compare_rope",
    "compare_specs",
    "estimate_memory",
    "explain_rope",
    "find_outliers",
    "generate",
    "kernels",
    "load",
    "load_blocks",
    "load_model",
    "load_report",
    "load_split",
    "load_tokenizer",
    "loss_by_position",
    "merge_adapter",
    "passkey",
    "perplexity",
    "plan_blocks",
    "plot_losses",
    "prepare_for_training",
    "quantize",
    "read_spec",
    "register_family",
    "repair_tokenizer",
    "resize_vocab",
    "retrieval_heads",
    "rope_lab",
    "sample_text",
    "save_adapter",
    "scale_rope",
    "shift_attention",
    "trace",
    "use_kernels",
    "workbench",
]

_HOMES = {
    "config.reading": ("read_spec",),
    "config.registry": ("register_family",),
    "config.rotary": ("RopeSpec",),
    "config.spec": ("ModelSpec",),
    "config.tables": ("compare_specs", "estimate_memory"),
    "distributed.ranks": ("load_split",),
    "generation.generating": ("generate",),
    "loading.blocks": ("load_blocks", "plan_blocks"),
    "loading.loaders": ("load", "load_model", "load_tokenizer"),
    "loading.repairs": ("repair_tokenizer",),
    "loading.report": ("load_report",),
    "patches.ablation": ("ablate_heads",),
    "patches.fused": ("use_kernels",),
    "patches.patch": ("Patch", "active_patches"),
    "patches.scaling": ("scale_rope",),
    "patches.shifting": ("shift_attention",),
    "probes.comparing": ("compare_rope", "plot_losses"),
    "probes.costing": ("compare_quantization",),
    "probes.explaining": ("explain_rope",),
    "probes.extremes": ("find_outliers",),
    "probes.lab": ("rope_lab",),
    "probes.losses": ("loss_by_position", "perplexity"),
    "probes.retrieval": ("passkey", "retrieval_heads"),
    "probes.texts": ("sample_text",),
    "probes.tracing": ("trace",),
    "quantization.schemes": ("quantize",),
    "training.adapters": ("save_adapter",),
    "training.families": ("apply_family_settings",),
    "training.lora": ("add_lora", "merge_adapter"),
    "training.preparing": ("prepare_for_training",),
    "training.prompts": ("add_prompt",),
    "training.values": ("add_value_head",),
    "training.vocabulary": ("resize_vocab",),
}


def __getattr__(name: str) -> Any:
    if name in ("kernels", "workbench"):
        return importlib.import_module(f"kit.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"kit.{home}"), name)
    raise AttributeError(f"module 'kit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
