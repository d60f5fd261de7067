"""`sample_text`: long prose that needs no download."""

import importlib
import re

from kit.errors import check_choice

# The longest topics, most of them prose. The rest follow in alphabetical order.
LEADING_TOPICS = ("specialnames", "types", "compound")


def sample_text(*topics: str) -> str:
    """Return a long text that needs no download: the language reference that comes with Python.

    With no `topics`, all of them, without the paragraphs that they repeat: some 90,000 tokens.
    """
    available = importlib.import_module("pydoc_data.topics").topics
    if topics:
        return "".join(available[check_choice("topic", topic, available)] for topic in topics)
    names = dict.fromkeys([*(name for name in LEADING_TOPICS if name in available), *sorted(available)])
    paragraphs = re.split(r"\n{2,}", "\n\n".join(available[name] for name in names))
    return "\n\n".join(dict.fromkeys(paragraph.strip("\n") for paragraph in paragraphs))
