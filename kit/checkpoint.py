"""A checkpoint's files, on the Hub or in a folder."""

import json
import os
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open

from kit.errors import KitError

MAX_CONFIG_BYTES = 4 * 2**20
MAX_INDEX_BYTES = 128 * 2**20
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    """A folder or a Hub repository. `config_name` differs when the user named a JSON file."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    config_name: str = "config.json"

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token}

    def find(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be, or None if the checkpoint has no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        return self._download(filename)

    def find_any(self, filenames: Iterable[str]) -> Path | None:
        """The first of `filenames` that the checkpoint has. The later ones are not fetched."""
        return next(filter(None, map(self.find, filenames)), None)

    def config(self) -> dict[str, Any]:
        path = self.find(self.config_name)
        if path is None:
            at = f" at revision {self.revision!r}" if self.revision else ""
            raise KitError(
                f"Found no {self.config_name} in {self.name!r}{at}. Check the spelling of the folder or Hub id. "
                "A model that is not downloaded yet needs the network, and HF_HUB_OFFLINE unset."
            )
        return read_json(path)

    def size(self, filename: str) -> int | None:
        """The file's bytes, without downloading it, or None if the checkpoint has no such file."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        if self.is_local:
            return path.stat().st_size if (path := self.find(filename)) else None
        with self._asking_the_hub(filename):
            if isinstance(cached := try_to_load_from_cache(self.name, filename, revision=self.revision), str):
                return os.path.getsize(cached)
            if cached is None and not constants.HF_HUB_OFFLINE:
                return get_hf_file_metadata(hf_hub_url(self.name, filename, revision=self.revision), self.token).size
        return None

    def shards(self) -> dict[str, list[str] | None]:
        """Each weight file, with its tensors' names if there is an index. Safetensors come before pickles."""
        for name in WEIGHT_NAMES:
            # On the Hub the index comes first, since its absence is cached, and that of a file never fetched is not.
            index = None if self.is_local and self.find(name) else self.find(f"{name}.index.json")
            if index is None and self.size(name) is not None:
                return {name: None}
            if index:
                names = defaultdict[str, Any](list)
                for tensor, shard in read_index(index).items():
                    names[shard].append(tensor)
                return dict(sorted(names.items()))
        raise KitError(f"{self.name!r} has no weights: no model.safetensors, pytorch_model.bin or index of shards.")

    def weight_files(self, wanted: Callable[[str], bool] = bool) -> list[Path]:
        """The files that hold any `wanted` tensor, downloaded if need be."""
        needed = [shard for shard, names in self.shards().items() if names is None or any(map(wanted, names))]
        paths = {shard: self.find(shard) for shard in needed}
        if absent := [shard for shard, path in paths.items() if path is None]:
            raise self.missing(absent[0])
        return [path for path in paths.values() if path]

    def missing(self, shard: str) -> KitError:
        return KitError(f"{self.name}/{shard} is missing, though the index lists it. Download it again.")

    def tensor_names(self) -> list[str]:
        """From the index, or else from a folder's one weight file. Nothing large is downloaded."""
        for name in WEIGHT_NAMES:
            if self.is_local and (single := self.find(name)):
                return names_in(single)
            if index := self.find(f"{name}.index.json"):
                return list(read_index(index))
        return []

    def licence(self) -> str | None:
        """The licence that the model card names, if there is a card and it names one."""
        from huggingface_hub.repocard import metadata_load

        try:
            path = self.find("README.md")
            card = (path and metadata_load(path)) or {}
        except Exception:  # a card that cannot be read must not stop a load
            return None
        licence = card.get("license_name") or card.get("license")
        return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        with self._asking_the_hub(filename):
            return Path(hf_hub_download(self.name, filename, **self.hub_options))
        return None

    @contextmanager
    def _asking_the_hub(self, filename: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.EntryNotFoundError:  # absent from the repository, or from the cache when offline
            pass
        except errors.GatedRepoError as error:
            raise KitError(f"{self.name!r} is gated. Accept its terms on the Hub, and pass token=.") from error
        except errors.RevisionNotFoundError as error:
            raise KitError(f"{self.name!r} has no revision {self.revision!r}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise KitError(
                f"{self.name!r} is neither a folder nor a model on the Hub. "
                "Check the spelling, or pass token= for a private model."
            ) from error
        except Exception as error:  # the HTTP client, and so its errors, differ by version of the Hub library
            raise KitError(f"Could not fetch {filename} of {self.name!r}: {error}") from error


def open_checkpoint(source: Any, revision: str | None = None, token: str | bool | None = None) -> Checkpoint:
    """`source` is a Hub id, a folder, or the path of a config file."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise KitError(f"source must be a Hub id or a path; got {source!r}.")
    path = Path(source).expanduser()
    if os.path.isfile(path):
        return Checkpoint(str(path.parent), config_name=path.name)
    if os.path.isdir(path):
        return Checkpoint(str(path))
    if not isinstance(source, str) or path.is_absolute() or source.startswith(".") or path.suffix == ".json":
        raise KitError(f"There is no file or folder {str(source)!r}.")
    return Checkpoint(source, revision, token)


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard."""
    shards = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise KitError(f"{path} has no weight_map of tensors and their files.")
    if outside := [shard for shard in shards.values() if os.path.isabs(shard) or ".." in Path(shard).parts]:
        raise KitError(f"{path} points outside its folder, at {outside[0]!r}.")
    return shards


def names_in(path: Path) -> list[str]:
    """The tensors in one weight file. A file that is cut short is an error."""
    with _reading(path):
        if path.suffix != ".safetensors":
            return list(_unpickle(path))
        with safe_open(path, "numpy") as file:
            return list(file.keys())


def tensors_in(path: Path, wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, Any]]:
    """Each `wanted` tensor of a file, valid until the next. It is mapped anew for each, or all of it would
    come to count as this process's memory."""
    names = names_in(path)
    whole = None if path.suffix == ".safetensors" or zipfile.is_zipfile(path) else _unpickle(path)
    for name in filter(wanted, names):
        with _reading(path):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    tensor = file.get_tensor(name)
            else:
                tensor = (whole or _unpickle(path)).pop(name)
        yield name, tensor


def _unpickle(path: Path) -> dict[str, Any]:
    import torch

    # A bare pickle, from before torch wrote archives, cannot be mapped.
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise ValueError("it holds something other than named tensors")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise KitError(f"{path} is damaged, or holds code as well as tensors, which is never run.") from error
    except MemoryError:
        raise
    except Exception as error:  # the two readers raise many classes
        raise KitError(f"{path} is cut short or damaged ({error}). Download it again.") from error


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise KitError(f"{path} has {size:,} bytes, above the limit of {max_bytes:,}. Is it the right file?")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise KitError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise KitError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
