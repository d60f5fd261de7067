"""Writing a file or a folder so that a failure leaves what was there before."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from kit.errors import KitError


@contextmanager
def replacing_file(path: Any) -> Iterator[Path]:
    """A path to write to. The file takes the place of `path` in one step, and only if the block succeeds."""
    if not isinstance(path, str | os.PathLike) or os.path.isdir(os.path.expanduser(path)):
        raise KitError(f"Expected the path of a file to save in; got {str(path)!r}.")
    path = Path(path).expanduser()
    with replacing_files(path.parent) as staging:
        yield staging / path.name


@contextmanager
def replacing_files(folder: Any) -> Iterator[Path]:
    """A place to write files, which move into `folder` only once all of them are whole. Its other files stay."""
    if not isinstance(folder, str | os.PathLike) or Path(folder).expanduser().is_file():
        raise KitError(f"Expected the path of a folder to save in; got {str(folder)!r}.")
    try:
        (folder := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            yield Path(staging)
            for path in [path for path in Path(staging).rglob("*") if path.is_file()]:
                (target := folder / path.relative_to(staging)).parent.mkdir(exist_ok=True)
                path.replace(target)
    except (OSError, SafetensorError) as error:
        raise KitError(f"Could not save in {folder}: {error}") from error
