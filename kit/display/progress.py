"""Progress bars and live text, which leave nothing behind in a notebook."""

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from html import escape
from typing import TYPE_CHECKING

from tqdm import tqdm

from kit.display.summaries import as_plain_text

if TYPE_CHECKING:
    from IPython.display import DisplayHandle


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def progress(
    items: Iterable[object] | None = None,
    *,
    hidden: bool = False,
    delay: float = 2,
    **options: str | float | None,
) -> tqdm:
    """A bar that appears after `delay` seconds, in a notebook or a terminal but not in a log."""
    if not in_notebook():
        disable = True if hidden else None  # with None, tqdm writes only to a terminal
        return tqdm(items, delay=delay, leave=False, disable=disable, **options)
    options |= {"position": 0, "ncols": 80, "ascii": False, "mininterval": 0.25}
    return tqdm(items, delay=delay, leave=False, disable=hidden, file=_BarLine(), **options)


def passing_note(text: str) -> tqdm:
    """Show `text` for as long as the block runs, where a progress bar would show."""
    return progress(desc=text, total=1, bar_format="{desc}", delay=0)


class _Output:
    """One output of a cell, made when there is first something to show, then updated in place."""

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None

    def show(self, data: Mapping[str, str]) -> None:
        if self._handle is not None:
            self._handle.update(data, raw=True)
        elif data:
            self._handle = sys.modules["IPython"].display.display(data, raw=True, display_id=True)


class _BarLine:
    """A progress bar's file, which shows the last line written until that line is blank.

    tqdm's own notebook bar is a widget, which stays in a saved notebook: dead, or red after an
    interrupt.
    """

    def __init__(self) -> None:
        request = sys.modules["IPython"].get_ipython().display_pub.parent_header
        self.output, self.lines = _bars_of(request.get("msg_id"))

    def write(self, text: str) -> None:
        line = text.strip()
        if line:
            self.lines[self] = line
        else:
            self.lines.pop(self, None)
        self.output.show({"text/plain": "\n".join(self.lines.values())} if self.lines else {})


@lru_cache(maxsize=1)
def _bars_of(request: str | None) -> tuple[_Output, dict[_BarLine, str]]:
    """The output that the bars of one run of a cell share, and the line of each.

    JupyterLab hides a cell's outputs after the 50th, even if the first 50 are empty.
    """
    return _Output(), {}


class LiveText:
    """Text that grows in place: in one output of a notebook cell, or on standard output."""

    def __init__(self) -> None:
        self._printed = ""
        self._output = _Output()

    def show(self, text: str) -> None:
        if in_notebook():
            html = f'<pre style="white-space:pre-wrap;word-break:normal">{escape(text)}</pre>'
            self._output.show({"text/html": as_plain_text(html), "text/plain": text})
        elif text.startswith(self._printed):
            print(text.removeprefix(self._printed), end="", flush=True)
            self._printed = text

    def close(self) -> None:
        if self._printed:
            print()
