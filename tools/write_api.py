"""Write docs/api.md from the signatures and docstrings: python -m tools.write_api"""

import inspect
import operator
import pkgutil
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType

import kit
import kit.workbench
from tools.api_results import RESULTS, Result

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
WIDTH = 120
INTRODUCTION = """# API reference

These names, and what the linked pages say of their results, are the public API. A release that
breaks any of it gives the upgrade step in [the changelog](../CHANGELOG.md). The modules beneath
them, and the constructors of the result classes, may change without notice.

`help(name)` has each function's arguments and an example. Each section ends with the results that
its functions return. Every result also shows itself in a notebook.
"""
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


@dataclass(frozen=True)
class Section:
    heading: str
    page: str  # in docs/, without its suffix
    names: str  # under `kit`, separated by spaces


def names_defined_in(package: str) -> str:
    modules = {name: getattr(getattr(kit, name), "__module__", "") for name in kit.__all__}
    return " ".join(name for name, module in modules.items() if module.startswith(package))


SECTIONS = [
    Section(
        "Specs",
        "families",
        "read_spec compare_specs estimate_memory register_family ModelSpec RopeSpec",
    ),
    Section("Loading", "loading", "load load_model load_tokenizer load_report repair_tokenizer"),
    Section("Generating", "generation", "generate"),
    Section("Patches", "patches", f"{names_defined_in('kit.patches')} supports"),
    Section("Attention", "attention", "trace load_trace"),
    Section("Attribution", "attribution", "attribute"),
    Section(
        "Evaluation",
        "evaluation",
        "documents sample_text loss_by_position perplexity plot_losses compare_methods "
        "compare_answers load_results passkey retrieval_heads",
    ),
    Section("RoPE", "rope", "explain_rope fit_rope rope_lab"),
    Section("Quantization", "quantization", "quantize compare_quantization find_outliers"),
    Section(
        "Fine-tuning",
        "training",
        "prepare_for_training apply_family_settings add_lora add_prompt add_value_head "
        "resize_vocab save merge_adapter",
    ),
    Section("Large models", "large-models", "plan_blocks load_blocks load_split"),
    Section(
        "Kernels",
        "kernels",
        "kernels.rope kernels.attention kernels.merge kernels.count_launches "
        "kernels.reference.rope kernels.reference.attention",
    ),
    Section(
        "Workbench", "workbench", " ".join(f"workbench.{name}" for name in kit.workbench.__all__)
    ),
    Section("Errors", "loading", "KitError KitWarning"),
]


def signature_of(function: FunctionType) -> str:
    """With no annotations, and no private parameters."""
    words: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        has_star = any(word.startswith("*") for word in words)
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            words.append("*")
        word = STARS.get(parameter.kind, "") + parameter.name
        if parameter.default is not parameter.empty:
            word += f"={default_of(parameter)}"
        words.append(word)
    return f"({', '.join(words)})"


def default_of(parameter: inspect.Parameter) -> str:
    if inspect.isfunction(parameter.default):
        return f"<{parameter.default.__name__}>"
    text = repr(parameter.default).replace("'", '"')
    return text.replace("slice(None, None, None)", "slice(None)")


def name_entry(name: str) -> str:
    """A list item with the signature, and the first paragraph of the docstring."""
    thing = operator.attrgetter(name)(kit)
    signature = "" if inspect.isclass(thing) else signature_of(thing)
    summary, _, _ = inspect.getdoc(thing).partition("\n\n")
    lines = textwrap.wrap(f"`kit.{name}{signature}`<br>", WIDTH - 2)
    lines += textwrap.wrap(summary, WIDTH - 2)
    return "- " + "\n  ".join(lines) + "\n"


def parts_of(result: Result) -> dict[str, list[str]]:
    """A result's attributes, methods and columns, under their labels."""
    kind = pkgutil.resolve_name(f"kit.{result.path}") if result.path else None
    parts: dict[str, list[str]] = {"Attributes": [], "Methods": []}
    for name in result.members.split():
        member = getattr(kind, name, None)
        if inspect.isfunction(member):
            parts["Methods"].append(name + signature_of(member))
        else:
            parts["Attributes"].append(name)
    for table, columns in result.columns.items():
        label = f"Columns of `{table}`" if table else "Columns"
        parts[label] = columns.split()
    return {label: names for label, names in parts.items() if names}


def result_entry(result: Result) -> str:
    lines = ["", f"**The result of {result.source}**", ""]
    for label, names in parts_of(result).items():
        text = f"- {label}: " + ", ".join(f"`{name}`" for name in names)
        lines += textwrap.wrap(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(lines) + "\n"


def render_section(section: Section) -> str:
    heading = f"## [{section.heading}]({section.page}.md)\n\n"
    names = map(name_entry, section.names.split())
    results = map(result_entry, RESULTS.get(section.heading, ()))
    return "".join([heading, *names, *results])


def render() -> str:
    return "\n".join([INTRODUCTION, *map(render_section, SECTIONS)])


if __name__ == "__main__":
    PAGE.write_text(render())
