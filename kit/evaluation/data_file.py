"""A data file's bytes and format, from behind any compression or archive."""

import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

from pandas.io.common import extension_to_compression, get_handle

from kit.errors import KitError

TEXT = (".txt", ".text", ".md", ".rst")
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson")
PARQUET = (".parquet", ".pq")
TABLES = (".csv", ".tsv", *PARQUET)
READABLE = (*TEXT, *JSON_LINES, ".json", *TABLES)
TAR = (".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tbz2", ".txz")
# Any other suffix is read as text. These could pass for it.
OTHER_ARCHIVES = (".7z", ".rar")
OTHER_TABLES = (".arrow", ".feather", ".pkl", ".pickle", ".xls", ".xlsx", ".ods")
OTHER_DOCUMENTS = (".pdf", ".rtf", ".doc", ".docx", ".epub")
FORMATS = "The kit reads UTF-8 text, JSONL, JSON, CSV, TSV and Parquet"
MOST_BYTES = 1_000_000_000


@dataclass(frozen=True)
class DataFile:
    """`data` is unpacked, and `suffix` names its format, such as ".csv"."""

    path: Path
    suffix: str
    data: bytes

    def text(self) -> str:
        advice = f"{FORMATS}, so save it as one of those."
        try:
            text = self.data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise KitError(f"{self.path}, line {line} is not UTF-8 text. {advice}") from error
        if "\0" in text:
            raise KitError(f"{self.path} has null bytes, so it is not UTF-8 text. {advice}")
        return text


def format_of(path: PurePath) -> str:
    """The suffix that names the format, which comes before that of any compression."""
    is_compressed = path.suffix.lower() in extension_to_compression
    if is_compressed:
        path = path.with_suffix("")
    return path.suffix.lower()


def is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") for part in path.parts)


def read_file(path: Path) -> DataFile:
    """Read a file, which may be compressed, or be the only file in a ZIP or tar archive."""
    suffix = format_of(path)
    if suffix in OTHER_ARCHIVES:
        raise KitError(f"{path} is a {suffix} archive. Unpack it, and pass the folder.")
    if suffix in OTHER_TABLES + OTHER_DOCUMENTS:
        advice = "Open it with another library, and pass its texts."
        raise KitError(f"{path} is a {suffix} file. {FORMATS}. {advice}")
    try:
        with _unpacked(path) as (name, stream):
            data = stream.read(MOST_BYTES + 1)
    except KitError:
        raise
    except Exception as error:  # each decompressor has classes of its own
        reason = getattr(error, "strerror", None) or error
        raise KitError(f"Cannot read {path}: {reason}.") from error
    if len(data) > MOST_BYTES:
        raise KitError(f"{path} has more than {MOST_BYTES:,} bytes. Pass a part of it.")
    suffix = PurePath(name).suffix.lower()
    if name != path.name and suffix not in READABLE:
        raise KitError(
            f"{path} is an archive of {name!r}, whose name ends in no format that the kit reads. "
            "Unpack it, and give it a suffix such as .txt, .jsonl or .csv."
        )
    return DataFile(path, suffix, data)


@contextmanager
def _unpacked(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and the bytes of the file that `path` is, or holds."""
    if path.name.lower().endswith(TAR):
        with tarfile.open(path) as tar:
            name = _only_file(path, (member.name for member in tar if member.isfile()))
            stream = tar.extractfile(name)
            assert stream is not None
            yield name, stream
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            files = (member.filename for member in archive.infolist() if not member.is_dir())
            name = _only_file(path, files)
            yield name, archive.open(name)
    else:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            name = path.stem if file.compression["method"] else path.name
            yield name, file.handle


def _only_file(archive: Path, names: Iterable[str]) -> str:
    """macOS adds hidden files to an archive, which do not count."""
    files = [name for name in names if not is_hidden(PurePath(name))]
    if len(files) != 1:
        raise KitError(
            f"{archive} is an archive of {len(files):,} files, and the kit reads only an archive "
            "of one. Unpack it, and pass the folder."
        )
    return files[0]
