"""Progress bars and live text, which leave nothing behind in a notebook."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from html import escape
from typing import Any

from tqdm import tqdm

from kit.display.summaries import as_plain_text


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def progress(
    items: object = None, *, hidden: bool = False, delay: float = 2, **options: object
) -> Any:
    """A bar that appears once the work has taken `delay` seconds, in a notebook or a terminal but not in a log."""
    if in_notebook():
        options |= {
            "file": _BarLine(),
            "position": 0,
            "ncols": 80,
            "ascii": False,
            "mininterval": 0.25,
        }
    return tqdm(
        items,
        delay=delay,
        leave=False,
        disable=hidden or (False if in_notebook() else None),
        **options,
    )


class _Output:
    """One output of a notebook cell, made when there is first something to show and then updated in place."""

    handle: Any = None

    def show(self, data: Mapping[str, str]) -> None:
        if self.handle is not None:
            self.handle.update(data, raw=True)
        elif data:
            self.handle = sys.modules["IPython"].display.display(data, raw=True, display_id=True)


class _BarLine:
    """A progress bar's file, which shows the last line written until that line is blank.

    tqdm's own notebook bar is a widget, which stays in a saved notebook: dead, or red after an interrupt.
    """

    def __init__(self) -> None:
        request = sys.modules["IPython"].get_ipython().display_pub.parent_header
        self.output, self.lines = _bars_of(request.get("msg_id"))

    def write(self, text: str) -> None:
        self.lines[self] = text.strip()
        if not self.lines[self]:
            del self.lines[self]
        self.output.show({"text/plain": "\n".join(self.lines.values())} if self.lines else {})


@lru_cache(maxsize=1)
def _bars_of(request: str | None) -> tuple[_Output, dict[_BarLine, str]]:
    """The bars of one run of a cell share an output. JupyterLab hides all after the 50th, even if those are empty."""
    return _Output(), {}


class LiveText:
    """Text that grows in place: in one output of a notebook cell, or on standard output."""

    def __init__(self) -> None:
        self._shown, self._output = "", _Output()

    def show(self, text: str) -> None:
        if in_notebook():
            html = as_plain_text(
                f'<pre style="white-space:pre-wrap;word-break:normal">{escape(text)}</pre>'
            )
            self._output.show({"text/html": html, "text/plain": text})
        elif text.startswith(self._shown):
            print(text[len(self._shown) :], end="", flush=True)
            self._shown = text

    def close(self) -> None:
        if self._shown:
            print()


def passing_note(text: str) -> Any:
    """Show `text` for as long as the block runs, where a progress bar would show."""
    return progress(desc=text, total=1, bar_format="{desc}", delay=0)
