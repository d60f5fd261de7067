"""Write docs/api.md from the signatures and docstrings: python tools/write_api.py"""

import inspect
import operator
import textwrap
from collections.abc import Callable
from pathlib import Path

import kit
import kit.workbench

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

These names, and what the linked pages say of their results, stay working in later releases. The modules beneath them,
and the constructors of the result classes, may change. `help(name)` has more on each.
"""
# A heading, its page, and the names under it.
SECTIONS = [
    ("Specs", "families", "read_spec compare_specs estimate_memory register_family ModelSpec RopeSpec"),
    ("Loading", "loading", "load load_model load_tokenizer load_report repair_tokenizer"),
    ("Generating", "generation", "generate"),
    (
        "Patches",
        "patches",
        "use_kernels scale_rope remap_positions edit_attention ablate_heads shift_attention active_patches Patch "
        "supports",
    ),
    ("Attention", "attention", "trace load_trace"),
    (
        "Long texts",
        "rope",
        "documents sample_text loss_by_position perplexity plot_losses compare_rope fit_rope explain_rope rope_lab "
        "passkey retrieval_heads",
    ),
    ("Quantization", "quantization", "quantize compare_quantization find_outliers"),
    (
        "Fine-tuning",
        "training",
        "prepare_for_training apply_family_settings add_lora add_prompt add_value_head resize_vocab save save_adapter "
        "merge_adapter",
    ),
    ("Large models", "large-models", "plan_blocks load_blocks load_split"),
    (
        "Kernels",
        "kernels",
        "kernels.rope kernels.attention kernels.merge kernels.count_launches kernels.reference.rope "
        " kernels.reference.attention",
    ),
    ("Workbench", "workbench", " ".join(f"workbench.{name}" for name in kit.workbench.__all__)),
    ("Errors", "loading", "KitError KitWarning"),
]


def signature_of(function: Callable[..., object]) -> str:
    """With no annotations. A default that is a function shows as its name."""
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        default = f"<{one.default.__name__}>" if inspect.isfunction(one.default) else repr(one.default)
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        words.append(stars + one.name + ("" if one.default is one.empty else f"={default}"))
    return f"({', '.join(words)})".replace("'", '"')


def entry(name: str) -> str:
    thing = operator.attrgetter(name)(kit)
    call = "" if inspect.isclass(thing) else signature_of(thing)
    summary = inspect.getdoc(thing).split("\n\n")[0]
    lines = [*textwrap.wrap(f"`kit.{name}{call}`<br>", 118), *textwrap.wrap(summary, 118)]
    return "- " + "\n  ".join(lines)


def render() -> str:
    sections = (
        f"## [{heading}]({page}.md)\n\n" + "\n".join(map(entry, names.split())) + "\n"
        for heading, page, names in SECTIONS
    )
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(render())
