"""A checkpoint's files, on the Hub or in a folder."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kit.errors import KitError

MAX_CONFIG_BYTES = 4 * 2**20
MAX_INDEX_BYTES = 128 * 2**20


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

    def config(self) -> dict[str, Any]:
        path = self.find(self.config_name)
        if path is None:
            at = f" at revision {self.revision!r}" if self.revision else ""
            raise KitError(
                f"Found no {self.config_name} in {self.name!r}{at}. Check the spelling of the folder or Hub id. "
                "A model that is not downloaded yet needs the network, and HF_HUB_OFFLINE unset."
            )
        return read_json(path)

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
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, **self.hub_options))
        except errors.EntryNotFoundError:  # absent from the repository, or from the cache when offline
            return None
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
