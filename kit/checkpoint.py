"""A checkpoint's files, on the Hub or in a folder."""

import json
import os
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import huggingface_hub as hub
import torch
from huggingface_hub import constants, errors
from safetensors import safe_open
from torch import Tensor

from kit.errors import KitError

MAX_CONFIG_BYTES = 4 * 2**20
MAX_INDEX_BYTES = 128 * 2**20
INDEX = ".index.json"
# In transformers' order of preference.
WEIGHT_NAMES = (
    "model.safetensors",
    f"model.safetensors{INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX}",
)
ADAPTER_CONFIG = "adapter_config.json"
GGUF_ADVICE = (
    "The kit reads transformers' format: give the Hub id or the folder of the model that it was "
    "made from."
)
HUB_ID = re.compile(r"[^./\\~][^/\\]*(/[^/\\]+)?")
HUB_URL = re.compile(r"(?:\w+://[^/]*|(?:www\.)?(?:huggingface|hf)\.co)/?(?P<id>[^/?#]*/?[^/?#]*)")
COMMIT = re.compile(r"[0-9a-f]{40}")
ACCESS_ERRORS = (errors.GatedRepoError, errors.RepositoryNotFoundError, errors.HFValidationError)


class Unreachable(KitError):
    """The Hub did not say whether a file exists, and the cache does not know either."""


class HubOptions(TypedDict):
    revision: str | None
    token: str | bool | None


@dataclass
class Checkpoint:
    """A folder or a Hub repository. `config_name` differs when the user named a file.

    The Hub's first answer fixes `commit`, so that all files come from one commit, even if the
    branch moves meanwhile.
    """

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    config_name: str = "config.json"
    commit: str | None = None
    denied: bool = False  # whether the Hub has refused access, so that the cache has to do

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def hub_options(self) -> HubOptions:
        return HubOptions(revision=self._version, token=self.token)

    def find(self, filename: str, *, absent_if_offline: bool = False) -> Path | None:
        """The file on this machine, downloaded if need be, or None if there is no such file.

        A file that could not be asked for is an error. With `absent_if_offline`, HF_HUB_OFFLINE
        makes the cache stand for the checkpoint, as it does in transformers.
        """
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        is_offline = constants.HF_HUB_OFFLINE or self.denied
        try:
            return self._download(filename) or self._cached(filename)
        except Unreachable:
            if absent_if_offline and is_offline:
                return None
            raise

    def find_any(self, filenames: Iterable[str]) -> Path | None:
        """The first of `filenames` that the checkpoint has. The later ones are not fetched."""
        name = self._first(list(filenames), self.find)
        return None if name is None else self.find(name)

    def config(self) -> dict[str, object]:
        if self.config_name.endswith(".gguf"):
            raise KitError(f"{self.name}/{self.config_name} is a GGUF file. {GGUF_ADVICE}")
        if self.config_name.endswith((".safetensors", ".bin")):
            raise KitError(f"{self.config_name} is a weight file. Give its folder, {self.name!r}.")
        path = self.find(self.config_name)
        if path is not None:
            return read_json(path)
        at_revision = f" at revision {self.revision!r}" if self.revision else ""
        advice = self.other_kind()
        if advice is None:
            advice = (
                "Check the spelling. A repository of GGUF files has none, and cannot be loaded."
            )
        raise KitError(f"Found no {self.config_name} in {self.name!r}{at_revision}. {advice}")

    def other_kind(self) -> str | None:
        """What a checkpoint with no config is, if it is not a model, and how to go on."""
        adapter = self.find(ADAPTER_CONFIG, absent_if_offline=True)
        if adapter is not None:
            base = read_json(adapter).get("base_model_name_or_path") or "the base model"
            return f"It is an adapter. Load it with kit.load({base!r}, adapter={self.name!r})."
        if not self.is_local:
            return None
        folder = Path(self.name)
        snapshot = min(folder.glob("snapshots/*"), default=None)
        if snapshot is not None:
            hub_id = folder.name.removeprefix("models--").replace("--", "/")
            return (
                f"It is a folder of the Hub's cache. Give the id {hub_id!r}, or a folder such as "
                f"{snapshot}."
            )
        if any(folder.glob("*.gguf")):
            return f"It holds GGUF files. {GGUF_ADVICE}"
        return None

    def size(self, filename: str) -> int | None:
        """The file's bytes, without downloading it, or None if the checkpoint has no such file."""
        if self.is_local:
            path = self.find(filename)
            return None if path is None else path.stat().st_size
        with self._asking_the_hub(filename):
            path = self._cached(filename)
            if path is not None:
                return path.stat().st_size
            if not self._is_known_absent(filename):
                url = hub.hf_hub_url(self.name, filename, revision=self._version)
                return hub.get_hf_file_metadata(url, self.token).size
        return None

    @cached_property
    def shards(self) -> dict[str, list[str] | None]:
        """Each weight file that transformers would read, with its tensors if there is an index."""
        candidates = self._weight_names()
        name = self._first(candidates, self.size)
        if name is None:
            raise self._no_weights(candidates)
        if not name.endswith(INDEX):
            self._refuse_shards_beside(name)
            return {name: None}
        tensors = defaultdict[str, list[str]](list)
        for tensor, shard in read_index(self._needed(name)).items():
            tensors[shard].append(tensor)
        return {shard: tensors[shard] for shard in sorted(tensors)}

    def weight_files(self, wanted: Callable[[str], bool] = bool) -> list[Path]:
        """The files that hold any `wanted` tensor, downloaded if need be."""
        return [
            self._needed(shard)
            for shard, names in self.shards.items()
            if names is None or any(map(wanted, names))
        ]

    def missing(self, shard: str) -> KitError:
        return KitError(
            f"{self.name}/{shard} is missing, though the index lists it. Download it again."
        )

    def tensor_names(self) -> list[str]:
        """From the index, or else from a folder's one weight file. Nothing large is downloaded."""
        if self.is_local and None in self.shards.values():
            return names_in(self.weight_files()[0])
        return [name for names in self.shards.values() for name in names or ()]

    def licence(self) -> str | None:
        """The licence that the model card names, if there is a card and it names one."""
        try:
            path = self.find("README.md")
            card = None if path is None else hub.metadata_load(path)
        except Exception:  # a card that cannot be read must not stop a load
            return None
        if card is None:
            return None
        licence = card.get("license_name") or card.get("license")
        if isinstance(licence, list):
            return ", ".join(map(str, licence))
        return str(licence) if licence else None

    @property
    def _version(self) -> str | None:
        return self.commit or self.revision

    def _needed(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def _first(
        self, filenames: Sequence[str], look_up: Callable[[str], Path | int | None]
    ) -> str | None:
        """The first file that `look_up` finds.

        Without the Hub, one from the cache will do: it was the first when the Hub could be asked.
        """
        try:
            return next((name for name in filenames if look_up(name) is not None), None)
        except Unreachable:
            for name in filenames:
                if self._cached(name):
                    return name
            raise

    def _weight_names(self) -> Sequence[str]:
        """The file that the config names, or else the usual ones."""
        if not self.config_name.endswith(".json"):
            return WEIGHT_NAMES
        config = self.find(self.config_name, absent_if_offline=True)
        if config is None:
            return WEIGHT_NAMES
        named = read_json(config).get("transformers_weights")
        if not named:
            return WEIGHT_NAMES
        _refuse_outside(str(named), config)
        return [str(named)]

    def _no_weights(self, candidates: Sequence[str]) -> KitError:
        message = f"{self.name!r} has no weights: no {', '.join(candidates)}."
        other = next(Path(self.name).glob("*.safetensors"), None) if self.is_local else None
        if other is not None:
            message += f" It has {other.name}, which transformers does not read either."
        return KitError(message)

    def _refuse_shards_beside(self, name: str) -> None:
        """An index with no shards is harmless. transformers leaves one when it saves over them."""
        with suppress(Unreachable):
            if self.size(name + INDEX) is None:
                return
            shards = set(read_index(self._needed(name + INDEX)).values()) - {name}
            if shards and all(self.size(shard) is not None for shard in shards):
                remedy = "Delete" if self.is_local else "Download it to a folder, and delete"
                raise KitError(
                    f"{self.name!r} has both {name} and {name}{INDEX} with its shards, so it holds "
                    f"two saves. {remedy} the one of these two files that you do not want."
                )

    def _cached(self, filename: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, filename, revision=self._version)
        return Path(found) if isinstance(found, str) else None

    def _is_known_absent(self, filename: str) -> bool:
        """The cache remembers each "not found", and the files of a repository downloaded whole."""
        found = hub.try_to_load_from_cache(self.name, filename, revision=self._version)
        if found is hub._CACHED_NO_EXIST:
            return True
        try:
            files = hub.get_cached_repo_tree(self.name, revision=self._version)
            return all(file.path != filename for file in files)
        except errors.CachedRepoTreeNotFoundError:
            return False

    def _download(self, filename: str) -> Path | None:
        with self._asking_the_hub(filename):
            if self.commit and self._is_known_absent(filename):
                return None
            path = Path(hub.hf_hub_download(self.name, filename, **self.hub_options))
            snapshot = path.parents[filename.count("/")]
            self._pin(snapshot.name)
            return path
        return None

    def _pin(self, commit: str) -> None:
        if self.commit is None and COMMIT.fullmatch(commit):
            self.commit = commit

    @contextmanager
    def _asking_the_hub(self, filename: str) -> Iterator[None]:
        """Swallows an error only if it, or the cache, settles whether there is such a file."""
        try:
            yield
        except errors.RemoteEntryNotFoundError as error:
            self._pin(error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT, ""))
        except errors.RevisionNotFoundError as error:
            raise KitError(f"{self.name!r} has no revision {self.revision!r}.") from error
        except ACCESS_ERRORS as error:
            self._after_denial(filename, error)
        except Exception as error:  # the HTTP client, and so its errors, differ by Hub library
            self._after_failure(filename, error)

    def _after_denial(self, filename: str, error: Exception) -> None:
        """A model that was downloaded earlier stays usable without access."""
        if isinstance(error, errors.GatedRepoError):
            message = f"{self.name!r} is gated. Accept its terms on the Hub, and pass token=."
        else:
            message = (
                f"{self.name!r} is neither a folder nor a model on the Hub. Check the spelling, or "
                "pass token= for a private model."
            )
        if isinstance(error, errors.HFValidationError) or not self._cached(self.config_name):
            raise KitError(message) from error
        self.denied = True
        if not (self._cached(filename) or self._is_known_absent(filename)):
            raise Unreachable(message) from error

    def _after_failure(self, filename: str, error: Exception) -> None:
        failure = error.__cause__ or error
        response = getattr(failure, "response", None)
        # A mirror may answer with a bare 404, without the header that says what was not found.
        if getattr(response, "status_code", None) == 404 or self._is_known_absent(filename):
            return
        first_line = str(failure).strip().partition("\n")[0]
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else first_line
        message = (
            f"Could not get {filename} of {self.name!r} from the Hub, and it is not in the cache "
            f"({reason}). Try again when the Hub can be reached, or give a folder."
        )
        if not self._cached(self.config_name):  # then the name may be that of a mistyped folder
            message = f"There is no folder {self.name!r} in {Path.cwd()}. {message}"
        raise Unreachable(message) from error


def open_checkpoint(
    source: object, revision: str | None = None, token: str | bool | None = None
) -> Checkpoint:
    """`source` must be a Hub id, a folder, or the path of a file."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise KitError(f"source must be a Hub id or a path; got {source!r}.")
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return Checkpoint(str(path.parent), config_name=path.name)
    if os.path.isdir(path):
        return Checkpoint(str(path))
    url = HUB_URL.match(str(source))
    if url is not None:
        example = url["id"] or "owner/name"
        raise KitError(f"{str(source)!r} is a URL. Give the model's Hub id, such as {example!r}.")
    is_id = isinstance(source, str) and HUB_ID.fullmatch(source)
    if not is_id or path.is_absolute() or path.suffix in (".json", ".gguf"):
        raise KitError(f"There is no file or folder {str(source)!r}.")
    return Checkpoint(str(source), revision, token)


def _refuse_outside(filename: str, named_in: Path) -> None:
    if os.path.isabs(filename) or ".." in Path(filename).parts:
        raise KitError(f"{named_in} points outside its folder, at {filename!r}.")


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard."""
    shards = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise KitError(f"{path} has no weight_map of tensors and their files.")
    for shard in set(shards.values()):
        _refuse_outside(shard, path)
    return shards


def names_in(path: Path) -> list[str]:
    """The tensors in one weight file. A file that is cut short is an error."""
    with _reading(path):
        if path.suffix != ".safetensors":
            return list(_unpickle(path))
        with safe_open(path, "numpy") as file:
            return list(file.keys())


def tensors_in(path: Path, wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, Tensor]]:
    """Each `wanted` tensor of a file, valid until the next.

    A safetensors file is mapped anew for each, or all of it would come to count as this process's
    memory. Any other is opened once, because opening it unpickles every tensor.
    """
    if path.suffix != ".safetensors":
        with _reading(path):
            tensors = _unpickle(path)
        for name in filter(wanted, list(tensors)):
            yield name, tensors.pop(name)
        return
    for name in filter(wanted, names_in(path)):
        with _reading(path), safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        yield name, tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    # A bare pickle, from before torch wrote archives, cannot be mapped.
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(content, dict):
        raise ValueError("it holds something other than named tensors")
    # Transformer Engine gives each of its layers an extra state of None.
    tensors = {name: value for name, value in content.items() if value is not None}
    if not all(isinstance(value, Tensor) for value in tensors.values()):
        raise ValueError("it holds something other than named tensors")
    return tensors


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise KitError(
            f"{path} is damaged, or holds code as well as tensors, which is never run."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # the two readers raise many classes
        raise KitError(f"{path} is cut short or damaged ({error}). Download it again.") from error


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, object]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise KitError(
                f"{path} has {size:,} bytes, above the limit of {max_bytes:,}. "
                "Is it the right file?"
            )
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise KitError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise KitError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
