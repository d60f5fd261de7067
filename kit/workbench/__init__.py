"""Edit a kernel, check it, see what it costs on a GPU, and try it on a model.

Only timing needs a GPU.
"""

from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import run
from kit.workbench.checks import check, check_attention, check_rope
from kit.workbench.compiler_report import compile_report, kernel_report, sweep_tiles
from kit.workbench.editor import attention_with, diff, edit, keeping_edits, kernel_source, rope_with
from kit.workbench.timing import random_heads
from kit.workbench.trials import trial

__all__ = [
    "Tiles",
    "attention_with",
    "check",
    "check_attention",
    "check_rope",
    "compile_report",
    "diff",
    "edit",
    "keeping_edits",
    "kernel_report",
    "kernel_source",
    "random_heads",
    "rope_with",
    "run",
    "sweep_tiles",
    "trial",
]
