"""Writing a file or a folder so that a failure or an interrupt leaves what was there before."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kit.errors import KitError, KitWarning

PathLike = str | os.PathLike[str]


@contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """A path to write to. If the block succeeds, the file takes the place of `path` in one step."""
    if not isinstance(path, str | os.PathLike) or os.path.isdir(os.path.expanduser(path)):
        raise KitError(f"Expected the path of a file to save in; got {str(path)!r}.")
    path = Path(os.path.expanduser(path))
    with _staging(path.parent) as staging:
        staged = staging / path.name
        yield staged
        _finish(staged)
        staged.replace(path)


@contextmanager
def replacing_files(
    folder: PathLike, outdated: Callable[[Path], Iterable[Path]] = lambda _: ()
) -> Iterator[Path]:
    """An empty folder to write in. Its files all move into `folder` if the block succeeds.

    `outdated(staging)` lists files of `folder` to remove in the same step. Every other file stays.
    """
    folder = as_folder(folder)
    with _staging(folder) as staging:
        yield staging
        arriving = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        removed = [path.relative_to(folder) for path in outdated(staging)]
        leaving = [name for name in {*arriving, *removed} if (folder / name).is_file()]
        for name in arriving:
            _finish(staging / name)
        # Configs leave first and arrive last, so that a process that is killed on the way leaves
        # no mix of two saves that would load.
        leaving.sort(key=_is_config, reverse=True)
        arriving.sort(key=_is_config)
        _exchange(folder, staging, leaving, arriving)


def as_folder(folder: PathLike) -> Path:
    is_path = isinstance(folder, str | os.PathLike) and str(folder) != ""
    if not is_path or os.path.isfile(os.path.expanduser(folder)):
        raise KitError(f"Expected the path of a folder to save in; got {str(folder)[:200]!r}.")
    return Path(os.path.expanduser(folder))


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A temporary folder. It lies inside `folder`, because a rename cannot cross file systems."""
    is_new = not os.path.exists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            yield Path(staging)
    except (KitError, KitWarning, MemoryError):
        raise
    except Exception as error:  # each library reports a full disk in a class of its own
        raise KitError(
            f"Could not save in {folder}, so its files are as they were: {error}"
        ) from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if nothing arrived


def _exchange(folder: Path, staging: Path, leaving: list[Path], arriving: list[Path]) -> None:
    """Move the old files aside and the new ones in, or else move everything back."""
    backup = folder / staging.name.replace(".partial-", ".replaced-")
    moves = [(folder / name, backup / name) for name in leaving]
    moves += [(staging / name, folder / name) for name in arriving]
    to_undo = []
    try:
        backup.mkdir()
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            to_undo.append((source, target))
            source.replace(target)
        to_undo.clear()  # from here on, the new files stay
        shutil.rmtree(backup, ignore_errors=True)
    except BaseException:
        for source, target in reversed(to_undo):
            if not os.path.lexists(source):  # the last move may not have happened
                target.replace(source)
        shutil.rmtree(backup, ignore_errors=True)
        raise


def _finish(path: Path) -> None:
    """Give the file the mode of any new one, and flush it.

    safetensors ignores the umask. A full disk may show only when the file is flushed.
    """
    ordinary = path.with_name(".mode")
    ordinary.touch()
    with suppress(OSError):  # some file systems have no modes
        shutil.copymode(ordinary, path)
    ordinary.unlink()
    with path.open("r+b") as file:
        os.fsync(file)


def _is_config(name: Path) -> bool:
    return name.name.endswith("config.json")
