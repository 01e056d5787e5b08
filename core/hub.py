"""A folder in a model repository of the Hub, and the few calls that litrig makes to it."""

import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from .errors import require
from .stores import xet
from .stores.errors import Refused
from .stores.hub_client import hub_api, stream
from .stores.transfer import sha256_of, size_of

#: The Hub keeps these files outside git, in every repository that it has made.
_LARGE_SUFFIXES = (".ckpt", ".safetensors")
_LARGE_BYTES = 10 << 20
_INLINE_BYTES = 1 << 20


def is_repo_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def split_address(address: str) -> tuple[str, str]:
    """Returns the repository and the run's name, which is empty for an export, of hf://OWNER/REPO[/RUN]."""
    parts = address.removeprefix("hf://").strip("/").split("/")
    require(
        len(parts) <= 3 and is_repo_id("/".join(parts[:2])),
        f"{address} must be hf://OWNER/REPO/RUN for a run's backup, or hf://OWNER/REPO for an export.",
    )
    return "/".join(parts[:2]), "".join(parts[2:])


class HubFolder:
    """The folder ``name`` of a model repository, or its root. The token is HF_TOKEN, or that of ``hf auth login``."""

    def __init__(self, repo_id: str, name: str, timeout: float = 60.0) -> None:
        self.repo_id = repo_id
        self.name = name
        self.timeout = timeout

    @property
    def api(self) -> Any:
        return hub_api(self.timeout)

    def head(self) -> Any:
        """Returns the repository's ``sha`` and whether it is ``private``."""
        return self.api.model_info(self.repo_id, timeout=self.timeout)

    def _path(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name

    def stream(self, name: str, revision: str, offset: int = 0) -> Generator[bytes, None, None]:
        from huggingface_hub import hf_hub_url

        return stream(hf_hub_url(self.repo_id, self._path(name), revision=revision), offset, self.timeout)

    def read(self, name: str, revision: str) -> bytes | None:
        """Returns a small file, or None when the Hub itself says that there is no such file or revision."""
        try:
            return b"".join(self.stream(name, revision))
        except FileNotFoundError:
            return None

    def exists(self, revision: str) -> bool:
        return bool(self.api.get_paths_info(self.repo_id, [self.name], revision=revision))

    def stage(self, name: str, content: Path | bytes, sha256: str | None = None) -> Any:
        """Uploads a file's content ahead of the commit that names it.

        One at a time: given several, the client uses a thread pool, which would hold up the process's exit.
        """
        from huggingface_hub import CommitOperationAdd

        operation = CommitOperationAdd(self._path(name), content)
        if isinstance(content, bytes) and len(content) <= _INLINE_BYTES:
            return operation
        sha256 = sha256 or sha256_of(content)
        operation.upload_info.sha256 = bytes.fromhex(sha256)
        if xet.is_on() and (name.endswith(_LARGE_SUFFIXES) or size_of(content) > _LARGE_BYTES):
            token_url = f"{self.api.endpoint}/api/models/{self.repo_id}/xet-write-token/main"
            xet.upload(token_url, content, self.timeout, sha256)
            # What preupload_lfs_files notes. Without it, the commit would send the file again.
            operation._upload_mode = "lfs"
            operation._is_uploaded = True
            return operation
        try:
            self.api.preupload_lfs_files(self.repo_id, [operation], free_memory=False)
        except ValueError as error:
            if type(error) is ValueError:  # how the client reports an object that the LFS server will not take
                raise Refused(str(error)) from error
            raise
        return operation

    def commit(self, operations: Sequence[Any], message: str, parent: str | None = None, branch: str = "main") -> None:
        """Fails with status 412 if anyone has committed since ``parent``."""
        self.api.create_commit(self.repo_id, operations, commit_message=message, parent_commit=parent, revision=branch)
