"""Reading a user's `layers=`, which means one of three things. None always means the default.

- The layers to patch or trace: one index or several, as in `trace(model, ids, layers=[0, -1])`.
- A layer type, as in `scale_rope(model, "yarn", factor=4, layers="sliding_attention")`.
- How many of the first layers to load, as in `load(name, layers=4)`.
"""

from collections.abc import Collection, Iterable

from kit.errors import KitError, as_list, check_choice, check_index, check_integer


def chosen_layers(
    layers: int | Iterable[int] | None, depth: int, with_attention: Collection[int]
) -> list[int]:
    """Ascending indices among `depth` layers, by default all of those `with_attention`."""
    asked = with_attention if layers is None else as_list(layers)
    indices = sorted({check_index("layer", index, depth) for index in asked})
    if not indices:
        raise KitError("layers is empty, so there is nothing to act on. Pass None for all of them.")
    for index in indices:
        if index not in with_attention:
            raise KitError(
                f"Layer {index} has no attention. The layers that have it are "
                f"{list(with_attention)}."
            )
    return indices


def chosen_layer_type(layers: str, types: Iterable[str]) -> str:
    """One of `types`, which may name a type several times."""
    return check_choice("layers", layers, sorted(set(types)))


def chosen_layer_count(layers: int | None, depth: int) -> int:
    """A count from 1 to `depth`, by default `depth`."""
    return depth if layers is None else check_integer("layers", layers, high=depth)
