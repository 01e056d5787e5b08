"""Finds a pretrained model's files, on the Hub or in a folder, and identifies their content."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line, require
from ..files import FileState, digest, file_state, read_json
from ..pretrained import quiet_transformers

#: The files that hold or list the weights, in transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
#: These keys of a config.json say nothing about the network.
_INCIDENTAL_KEYS = ("transformers_version", "_name_or_path", "litrig")


@dataclass(frozen=True)
class ModelFiles:
    """A pretrained model's place. Of one on the Hub, a file is in ``folder`` only once it has been loaded."""

    #: A Hub name, or an absolute path.
    name: str
    #: The Hub's commit; None for a folder.
    commit: str | None
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelFiles":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path.absolute()), None, path.absolute())
        require(
            not path.exists(), f"{name} is a file. Give the folder of a transformers model, or its name on the Hub."
        )
        require(
            not path.is_absolute() and not name.startswith(".") and name.count("/") < 2,
            f"The pretrained model's folder {name} does not exist. If it has moved, name its new place.",
        )
        from huggingface_hub import hf_hub_download

        with loading(name):
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        return cls(name, folder.name, folder)

    @property
    def arguments(self) -> dict[str, Any]:
        """What every ``from_pretrained`` of transformers is given."""
        return {
            "pretrained_model_name_or_path": self.name,
            "revision": self.commit or "main",
            "trust_remote_code": False,
        }

    def fingerprint(self) -> str:
        """Identifies the config and every byte of the weights, wherever they lie."""
        config = {
            key: value for key, value in read_json(self.folder / "config.json").items() if key not in _INCIDENTAL_KEYS
        }
        listing = next((self.folder / name for name in _WEIGHT_FILES if (self.folder / name).exists()), None)
        if listing is None:
            raise UserError(f"{self.name} has no {_WEIGHT_FILES[0]}.")
        names = sorted(set(read_json(listing)["weight_map"].values())) if listing.suffix == ".json" else [listing.name]
        hashes = [_sha256(self.folder / name, file_state(self.folder / name)) for name in names]
        return digest(json.dumps([config, hashes], sort_keys=True).encode())


@cache
def _sha256(path: Path, _state: FileState | None) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns the errors of the Hub's client, transformers, safetensors and torch into one that names the model."""
    try:
        with quiet_transformers():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs code of its own, and litrig runs none. Take a model that transformers has."
            ) from error
        raise UserError(
            f"Cannot load the model {name}: {first_line(error)}. Check its name or folder. For a gated or private one, "
            "set HF_TOKEN."
        ) from error
