"""Turns a URL or a path into a store. The schemes are fixed here, so that no URL gets to choose an import."""

import json
import os
import re
from pathlib import Path

from ..errors import UserError, require
from ..hub import is_repo_id, split_address
from ..run.folder import StrPath
from .bucket import HubBucket
from .filesystems import S3, Folder, GoogleStorage
from .plain import PlainStore, is_named_by_hash
from .repository import HubRepository
from .store import MANIFEST, Store

_BUCKETS = "hf://buckets/"
_CLOUDS: dict[str, type[PlainStore]] = {"s3": S3, "gs": GoogleStorage, "gcs": GoogleStorage}
_KINDS = "a folder, s3://BUCKET, gs://BUCKET or hf://buckets/OWNER/NAME"
_URL = re.compile(r"([\w+:.-]+)://(.*)", re.DOTALL)


def is_url(place: StrPath) -> bool:
    return bool(_URL.match(os.fspath(place)))


def is_remote(run: StrPath) -> bool:
    """Returns whether RUN has to be fetched: it is a URL, or the backup of a run in a folder."""
    if is_url(run):
        return True
    try:
        return is_named_by_hash(json.loads(Path(run, MANIFEST).expanduser().read_bytes()))
    except (OSError, ValueError):
        return False


def require_local_run(run_dir: StrPath) -> None:
    require(
        not is_remote(run_dir),
        "--run_dir must be a folder to train in, not a URL or a backup. To go on from a backup, give a folder of the "
        "run's name on this machine, and the place that holds the backup as --backup.url or --hub.repo_id.",
    )


def is_hub_export(address: str) -> bool:
    is_repository = address.startswith("hf://") and not address.startswith(_BUCKETS)
    return is_repository and not split_address(_without_credentials(address))[1]


def _without_credentials(url: str) -> str:
    """Refuses a URL with keys in it, which would be recorded with the command. The message does not quote it."""
    rest = url.partition("://")[2]
    require(
        not re.search(r"^[^/]*[:@]|\?", rest),
        "A store's URL must have no keys, port or query in it. Give keys and endpoints in the environment, such as "
        "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, GOOGLE_APPLICATION_CREDENTIALS or HF_TOKEN.",
    )
    return url


def store_under(url: StrPath, name: str, timeout: float) -> Store:
    """Returns the store for the run ``name`` under ``--backup.url``."""
    url = os.fspath(url).removeprefix("file://")
    if not is_url(url):
        # pathlib makes this of s3://bucket, and it would become a local folder named "s3:".
        require(not re.match(r"(s3|gs|gcs|hf):", url), "A store's URL needs two slashes, as in s3://BUCKET.")
        return Folder(str(Path(url).expanduser().absolute()), name, timeout)
    scheme, _, path = _without_credentials(url).partition("://")
    parts = path.rstrip("/").split("/")
    require(
        all(part not in ("", ".", "..") for part in parts), f"{url} has an empty or a relative part. Give {_KINDS}."
    )
    home = f"{scheme}://{'/'.join(parts)}"
    if scheme in _CLOUDS:
        return _CLOUDS[scheme](home, name, timeout)
    if url.startswith(_BUCKETS) and is_repo_id("/".join(parts[1:3])):
        return HubBucket(home, name, timeout)
    hint = " For a model repository, give --hub.repo_id OWNER/NAME." if scheme == "hf" else ""
    raise UserError(f"litrig has no store at {url}. Give {_KINDS}.{hint}")


def store_at(address: StrPath, timeout: float = 60.0) -> Store:
    """Returns the store of one run's backup, whose address ends in the run's name."""
    address = os.fspath(address).removeprefix("file://")
    if not is_url(address):
        folder = Path(address).expanduser().resolve()
        return store_under(folder.parent, folder.name, timeout)
    _without_credentials(address)
    if address.startswith("hf://") and not address.startswith(_BUCKETS):
        repo_id, name = split_address(address)
        require(name, f"{address} must be hf://OWNER/REPO/RUN, where RUN is the run folder's name.")
        return HubRepository(repo_id, name, timeout)
    home, _, name = address.rstrip("/").rpartition("/")
    require(
        home.count("/") >= (4 if address.startswith(_BUCKETS) else 2),
        f"{address} names no run. Add the run folder's name: {address.rstrip('/')}/RUN.",
    )
    return store_under(home, name, timeout)
