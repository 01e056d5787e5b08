"""The stores that fsspec reaches: a folder, S3 and Google Cloud Storage."""

import contextlib
import math
import os
from abc import abstractmethod
from collections.abc import Generator, Iterator
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line, require
from ..files import atomic_copy, atomic_file
from ..messages import say
from .errors import Refused, causes, is_refusing_status
from .plain import PlainStore
from .store import Manifest
from .transfer import size_of, watched

#: Files move in parts of this size, and a break costs the parts under way.
_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 4
_MOST_S3_PARTS = 10_000
#: An upload shows its progress only part by part, so its timeout also allows for the parts at this rate.
_SLOWEST_BYTES_PER_SECOND = 50_000
#: Errors of S3 that have the status 400 and still may pass.
_PASSING_S3_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "InvalidPart", "NoSuchUpload")
_UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}


class FileSystemStore(PlainStore):
    """A subclass gives the file system, and says which of its errors are refusals."""

    @property
    @abstractmethod
    def fs(self) -> Any: ...

    @property
    def root(self) -> str:
        return str(self).split("://")[-1]

    def refuses(self, error: Exception) -> bool:
        return False

    @contextlib.contextmanager
    def _refusals_marked(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:
            if self.refuses(error):
                raise Refused(" ".join(str(error).split())) from error
            raise

    def open(self, allow_public: bool) -> None:
        try:
            self.try_writing()
        except FileNotFoundError as error:
            raise UserError(
                f"The bucket of {self.home} does not exist. Make it, or give another {self.option}."
            ) from error

    def get(self, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        file = f"{self.root}/{path}"
        with self._refusals_marked():
            size = self.fs.size(file)
            if size <= _PART_BYTES and not offset:
                yield self.fs.cat_file(file)  # in one request, since a manifest may be replaced between two
                return
            for start in range(offset, size, _PART_BYTES):
                yield self.fs.cat_file(file, start=start, end=min(start + _PART_BYTES, size))

    def upload_options(self, size: int) -> dict[str, int]:
        return {"chunksize": _PART_BYTES}

    def put(self, path: str, content: Path | bytes) -> None:
        from fsspec.callbacks import Callback

        file = f"{self.root}/{path}"
        size = size_of(content)
        sent = Callback()

        def send() -> None:
            with self._refusals_marked():
                if isinstance(content, bytes):
                    self.fs.pipe_file(file, content)
                else:
                    self.fs.put_file(str(content), file, callback=sent, **self.upload_options(size))

        unseen = size if isinstance(content, bytes) else min(size, _PARTS_AT_ONCE * _PART_BYTES)
        watched(send, lambda: sent.value, self.timeout + unseen / _SLOWEST_BYTES_PER_SECOND)

    def sizes(self) -> dict[str, int]:
        with self._refusals_marked():
            found = self.fs.find(self.root, detail=True)
        # A web console marks a folder with an empty object whose name ends in a slash.
        files = {path: info["size"] for path, info in found.items() if info["type"] == "file" and path[-1] != "/"}
        return {path.removeprefix(f"{self.root}/"): size for path, size in files.items()}

    def delete(self, path: str) -> None:
        with self._refusals_marked(), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.root}/{path}")


def _missing_extra(scheme: str, package: str, extra: str, error: ImportError) -> UserError:
    return UserError(
        f"{scheme}:// needs the package {package} ({first_line(error)}). Install litrig's extra: "
        f'`pip install ".[{extra}]"` in its folder.'
    )


def _s3_answer(error: Exception) -> tuple[int | None, str]:
    """Returns the HTTP status and S3's error code, which s3fs leaves in botocore's error."""
    for cause in causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code", "")
    return None, ""


class S3(FileSystemStore):
    """Amazon S3, or any server that speaks its protocol. botocore finds the keys and the endpoint."""

    advice = "Check the URL, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL or your AWS profile."
    read_advice = advice

    @cached_property
    def fs(self) -> Any:
        try:
            import s3fs
        except ImportError as error:
            raise _missing_extra("s3", "s3fs", "s3", error) from error
        # The backup does its own retrying, and says so meanwhile.
        config = {"connect_timeout": self.timeout, "read_timeout": self.timeout, "retries": {"max_attempts": 0}}
        fs = s3fs.S3FileSystem(config_kwargs=config, **_UNCACHED)
        fs.retries = 2
        return fs

    def refuses(self, error: Exception) -> bool:
        if isinstance(error, UserError):  # such as the missing extra
            return False
        from botocore import exceptions

        status, code = _s3_answer(error)
        if status:
            return is_refusing_status(status) and code not in _PASSING_S3_CODES
        mistakes = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
        return isinstance(error, (*mistakes, exceptions.ParamValidationError))

    def is_full(self, error: Exception) -> bool:
        status, code = _s3_answer(error)
        return status == HTTPStatus.INSUFFICIENT_STORAGE or code.endswith("QuotaExceeded")

    def upload_options(self, size: int) -> dict[str, int]:
        return {"chunksize": max(_PART_BYTES, math.ceil(size / _MOST_S3_PARTS)), "max_concurrency": _PARTS_AT_ONCE}

    def free_space(self, manifest: Manifest | None) -> None:
        """Also drops the parts of killed uploads, which no listing of files shows and which are paid for."""
        super().free_space(manifest)
        bucket, _, folder = self.root.partition("/")
        # Not every key may list them, and not every server can.
        with contextlib.suppress(OSError):
            unfinished = self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{folder}/checkpoints/")
            for upload in unfinished.get("Uploads", []):
                self.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])


class GoogleStorage(FileSystemStore):
    """Google Cloud Storage. google-auth finds the credentials."""

    advice = "Check the URL, and GOOGLE_APPLICATION_CREDENTIALS or `gcloud auth application-default login`."
    read_advice = advice

    @cached_property
    def fs(self) -> Any:
        try:
            import aiohttp
            from gcsfs.core import GCSFileSystem  # the package's default class is experimental
        except ImportError as error:
            raise _missing_extra("gs", "gcsfs", "gcs", error) from error
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=self.timeout, sock_read=self.timeout)
        return GCSFileSystem(requests_timeout=timeout, **_UNCACHED)

    def refuses(self, error: Exception) -> bool:
        # gcsfs turns a 403 into a bare OSError, and a 400 into a bare ValueError.
        is_bare = type(error) in (OSError, ValueError) and getattr(error, "errno", None) is None
        code = getattr(error, "code", None)
        return is_bare or (isinstance(code, int) and is_refusing_status(code))


class Folder(FileSystemStore):
    """A folder of this machine, such as a mounted Drive, an NFS share or a second disk."""

    title = "the folder"
    advice = "Check that the folder is mounted, has room, and may be written to."
    read_advice = "Check that the folder is mounted and may be read."

    @cached_property
    def fs(self) -> Any:
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem()

    @property
    def root(self) -> str:
        return Path(self.home, self.name).as_posix()

    def open(self, allow_public: bool) -> None:
        home = Path(self.home)
        if not home.exists():
            # A disk that is not mounted must not pass for one without a backup.
            require(
                home.parent.is_dir() and (any(home.parent.iterdir()) or os.path.ismount(home.parent)),
                f"Cannot back up to {home}: {home.parent} is missing or empty, as when a disk is not mounted. "
                f"Mount it, or make the folder {home.name} in it.",
            )
            home.mkdir(exist_ok=True)
            say(f"Made the folder {home} for backups.")
        require(home.is_dir(), f"{self.option} {home} is a file. Give a folder.")
        require(not Path(self.root).is_file(), f"{self} is a file. Give --run_dir another name.")
        self.try_writing()

    def put(self, path: str, content: Path | bytes) -> None:
        """fsspec would write in place, and would not flush."""
        if not Path(self.home).is_dir():
            raise ConnectionError(f"{self.home} is gone")
        target = Path(self.root, path)
        if isinstance(content, Path):
            atomic_copy(content, target)
            return
        with atomic_file(target) as file:
            file.write(content)

    def delete(self, path: str) -> None:
        """Empties the file first, because Drive keeps a deleted one in its trash, where it counts against the quota."""
        file = Path(self.root, path)
        with contextlib.suppress(OSError):
            if not file.is_symlink() and file.stat().st_nlink == 1:  # another name for it would be the user's
                os.truncate(file, 0)
        super().delete(path)

    def try_writing(self) -> None:
        is_new = not Path(self.root).exists()
        super().try_writing()
        if is_new:
            with contextlib.suppress(OSError):
                Path(self.root).rmdir()
