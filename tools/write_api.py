"""Write docs/api.md from the signatures and docstrings: python -m tools.write_api"""

import inspect
import operator
import pkgutil
import textwrap
from collections.abc import Callable
from pathlib import Path

import kit
import kit.workbench
from tools.api_results import RESULTS, Result

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

These names, and what the linked pages say of their results, stay working in later releases. The modules beneath them,
and the constructors of the result classes, may change. `help(name)` has more on each.
Each section ends with the results that its functions return. Every result also shows itself in a notebook.
"""
PATCHES = [
    name
    for name in kit.__all__
    if getattr(getattr(kit, name), "__module__", "").startswith("kit.patches")
]
# A heading, its page, and the names under it.
SECTIONS = [
    (
        "Specs",
        "families",
        "read_spec compare_specs estimate_memory register_family ModelSpec RopeSpec",
    ),
    ("Loading", "loading", "load load_model load_tokenizer load_report repair_tokenizer"),
    ("Generating", "generation", "generate"),
    ("Patches", "patches", " ".join([*PATCHES, "supports"])),
    ("Attention", "attention", "trace load_trace"),
    ("Attribution", "attribution", "attribute"),
    (
        "Long texts",
        "rope",
        "documents sample_text loss_by_position perplexity plot_losses compare_methods fit_rope "
        "explain_rope rope_lab passkey retrieval_heads",
    ),
    ("Quantization", "quantization", "quantize compare_quantization find_outliers"),
    (
        "Fine-tuning",
        "training",
        "prepare_for_training apply_family_settings add_lora add_prompt add_value_head resize_vocab save "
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
        if one.name == "self" or one.name.startswith("_"):
            continue
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        default = (
            f"<{one.default.__name__}>" if inspect.isfunction(one.default) else repr(one.default)
        )
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        words.append(stars + one.name + ("" if one.default is one.empty else f"={default}"))
    return f"({', '.join(words)})".replace("'", '"').replace(
        "slice(None, None, None)", "slice(None)"
    )


def entry(name: str) -> str:
    thing = operator.attrgetter(name)(kit)
    call = "" if inspect.isclass(thing) else signature_of(thing)
    summary = inspect.getdoc(thing).split("\n\n")[0]
    lines = [*textwrap.wrap(f"`kit.{name}{call}`<br>", 118), *textwrap.wrap(summary, 118)]
    return "- " + "\n  ".join(lines)


def result_entry(result: Result) -> str:
    kind = result.path and pkgutil.resolve_name(f"kit.{result.path}")
    methods = [
        name for name in result.members.split() if inspect.isfunction(getattr(kind, name, None))
    ]
    parts = {
        "Attributes": [name for name in result.members.split() if name not in methods],
        "Methods": [name + signature_of(getattr(kind, name)) for name in methods],
    }
    parts |= {
        f"Columns of `{name}`" if name else "Columns": text.split()
        for name, text in result.columns.items()
    }
    lines = [f"**The result of {result.source}**", ""]
    for label, names in parts.items():
        if names:
            text = f"- {label}: " + ", ".join(f"`{name}`" for name in names)
            lines += textwrap.wrap(text, 120, subsequent_indent="  ", break_on_hyphens=False)
    return "\n" + "\n".join(lines) + "\n"


def render() -> str:
    sections = (
        f"## [{heading}]({page}.md)\n\n"
        + "".join(entry(name) + "\n" for name in names.split())
        + "".join(map(result_entry, RESULTS.get(heading, ())))
        for heading, page, names in SECTIONS
    )
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(render())
