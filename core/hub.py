"""One run's folder in a Hub repository, and the few calls that litrig makes to it."""

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

from . import stop
from .errors import RunError, Stopped, UserError, first_line, require
from .files import atomic_file
from .run.folder import check_format

MANIFEST = "backup.json"
LAST = "checkpoints/last.ckpt"
BEST = "checkpoints/best.ckpt"


class CorruptDownload(RunError):
    pass


def status_code(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however deep the client has wrapped it."""
    while error is not None:
        if code := getattr(getattr(error, "response", None), "status_code", None):
            return code
        error = error.__cause__
    return None


def is_refusal(error: BaseException) -> bool:
    """Whether the Hub said no, as to a bad token or a full quota. Anything else is an outage, and may pass."""
    if isinstance(error, UserError) or str(error).startswith("LFS batch API returned errors"):
        return True
    code = status_code(error)
    return code is not None and 400 <= code < 500 and code not in (408, 409, 412, 429)


def reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if message := getattr(cause, "server_message", None):
            return f"{status_code(cause)}: {message}".rstrip(".")
        cause = cause.__cause__
    return " ".join(str(error).split())[:300].rstrip(".") or first_line(error)


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """For calls that are not retried: a refusal is the user's to mend, and anything else an outage."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client has classes of its own for each layer
        if is_refusal(error):
            raise UserError(f"Cannot {action} ({reason(error)}). Check the name and HF_TOKEN.") from error
        raise RunError(f"Cannot {action} ({reason(error)}). Try again later.") from error


def is_repo_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def split_address(address: str) -> tuple[str, str]:
    """The repository and the run's name, which is empty for an export, of hf://OWNER/REPO[/RUN]."""
    parts = address.removeprefix("hf://").strip("/").split("/")
    require(
        len(parts) <= 3 and is_repo_id("/".join(parts[:2])),
        f"{address} must be hf://OWNER/REPO/RUN for a run's backup, or hf://OWNER/REPO for an export.",
    )
    return "/".join(parts[:2]), "".join(parts[2:])


def _keep_session_out_of_forks() -> None:
    """The client closes its session in every forked child, which takes a lock. If an upload held that lock at the
    fork, a loader worker would wait for it forever, and training for the worker."""
    from huggingface_hub import get_session

    session, owner = get_session(), os.getpid()
    session.close = lambda: type(session).close(session) if os.getpid() == owner else None  # type: ignore[method-assign]


@cache
def _guard_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_keep_session_out_of_forks)


class HubFolder:
    """The folder ``name`` of a model repository, or its root. The token is HF_TOKEN, or that of ``hf auth login``."""

    def __init__(self, repo_id: str, name: str, timeout: float = 60.0) -> None:
        from huggingface_hub import HfApi

        self.repo_id, self.name, self.timeout = repo_id, name, timeout
        self._api = HfApi()
        _guard_forks()

    def __str__(self) -> str:
        return f"hf://{self.repo_id}/{self.name}"

    @property
    def api(self) -> Any:
        from huggingface_hub import get_session

        # The client's shared session has no timeout, and is made anew after a connection error.
        if get_session().timeout.read is None:
            get_session().timeout = self.timeout
        return self._api

    def head(self) -> Any:
        """The repository's ``sha`` and whether it is ``private``."""
        return self.api.model_info(self.repo_id, timeout=self.timeout)

    def _path(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name

    def read(self, name: str, revision: str) -> bytes | None:
        """A small file. None only when the Hub itself says that there is no such file."""
        from huggingface_hub.errors import RemoteEntryNotFoundError

        content = io.BytesIO()
        try:
            self._stream(name, revision, content)
        except RemoteEntryNotFoundError:
            return None
        return content.getvalue()

    def manifest(self, revision: str) -> dict[str, Any] | None:
        if (content := self.read(MANIFEST, revision)) is None:
            return None
        try:
            manifest = json.loads(content)
        except ValueError as error:
            raise CorruptDownload(f"{self}/{MANIFEST} arrived damaged") from error
        if not isinstance(manifest, dict) or "run_id" not in manifest:
            return None
        check_format(manifest["format"], self)
        return manifest

    def exists(self, revision: str) -> bool:
        return bool(self.api.get_paths_info(self.repo_id, [self.name], revision=revision))

    def download(self, name: str, revision: str, sha256: str, target: Path) -> None:
        with atomic_file(target) as file:
            if self._stream(name, revision, file, interruptible=True) != sha256:
                raise CorruptDownload(f"{self}/{name} does not have the hash that was recorded when it was uploaded")

    def _stream(self, name: str, revision: str, file: IO[bytes], interruptible: bool = False) -> str:
        # Not hf_hub_download: it checks no hash, keeps a second copy, and serves that when the Hub is down.
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self.repo_id, self._path(name), revision=revision)
        digest = hashlib.sha256()
        with get_session().stream("GET", url, headers=build_hf_headers(), timeout=self.timeout) as response:
            if response.status_code >= 400:
                response.read()
            hf_raise_for_status(response)
            for chunk in response.iter_bytes(1 << 20):
                if interruptible and stop.received:
                    raise Stopped(128 + stop.received)
                digest.update(chunk)
                file.write(chunk)
        return digest.hexdigest()

    def stage(self, name: str, content: Path | bytes) -> Any:
        """Upload a file's content ahead of the commit that names it.

        One at a time: given several, the client uses a thread pool, which would hold up the process's exit.
        """
        from huggingface_hub import CommitOperationAdd

        operation = CommitOperationAdd(self._path(name), content)
        if isinstance(content, Path) or len(content) > 1 << 20:
            operation.upload_info.sha256  # noqa: B018 (computed on first use, which has to be before the file goes)
            self.api.preupload_lfs_files(self.repo_id, [operation], free_memory=False)
        return operation

    def commit(self, operations: Sequence[Any], message: str, parent: str) -> None:
        """Fails with status 412 if anyone has committed since ``parent``."""
        self.api.create_commit(self.repo_id, operations, commit_message=message, parent_commit=parent)

    def delete_superseded_checkpoints(self) -> None:
        """Free the storage of this folder's old checkpoints, except any that a file of the repository still is."""
        stored = list(self.api.list_lfs_files(self.repo_id))
        tree = self.api.list_repo_tree(self.repo_id, recursive=True)
        in_use = {entry.lfs.sha256 for entry in tree if getattr(entry, "lfs", None)}
        ours = [file for file in stored if file.filename.startswith(f"{self.name}/checkpoints/")]
        # Rewriting history would change the commit ids of everything else in the repository.
        superseded = [file for file in ours if file.file_oid not in in_use]
        self.api.permanently_delete_lfs_files(self.repo_id, superseded, rewrite_history=False)
