"""The explorer's controls, as the widget, the front end and a saved notebook hold them."""

from typing import TypedDict

from kit.tracing.view_data import ViewData

CLOSE_UP = 32  # tokens a side
EDGE_SCORE = "query on key"


class Controls(TypedDict):
    side: str  # "change", "before" or "after", or "" in a view of one trace
    score: str
    layer: int
    head: int
    mode: str
    log_scale: bool
    query: int
    key: int
    shade: str
    rows: list[int]  # the first and last query in view
    cols: list[int]  # the first and last key in view


CONTROLS = tuple(Controls.__annotations__)


def main_side(view: ViewData) -> str:
    return "change" if view.sides else ""


def opening_controls(
    view: ViewData, layer: int | None, head: int, score: str = "entropy"
) -> Controls:
    """With no `layer`, a close-up of the view's opening edge, or else all of its first layer."""
    last = len(view.tokens) - 1
    if layer is None and view.opening:
        layer, head, query, key = view.opening
        rows, cols = _close_up(query, last), _close_up(key, last)
    else:
        query, key = last, 0
        rows, cols = [0, last], [0, last]
    if layer is None:
        layer = view.scores()["layer"].iloc[0]
    layer, head = view.locate(layer, head)
    return Controls(
        side=main_side(view),
        score=view.checked_score(score, EDGE_SCORE),
        layer=layer,
        head=head,
        mode="max",
        log_scale=False,
        query=query,
        key=key,
        shade="row",
        rows=rows,
        cols=cols,
    )


def _close_up(centre: int, last: int) -> list[int]:
    start = max(0, min(centre - CLOSE_UP // 2, last + 1 - CLOSE_UP))
    return [start, min(start + CLOSE_UP - 1, last)]
