"""A backup in a Storage Bucket of the Hub, which keeps no history.

Not through HfFileSystem, which copies each upload to a temporary file first, and has no timeout for it.
"""

import json
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from . import xet
from .errors import status_code
from .hub_client import FREE_QUOTA, hub_api, require_token, stream
from .plain import PlainStore


class HubBucket(PlainStore):
    """``home`` is hf://buckets/OWNER/NAME, with or without a folder after it."""

    title = "the Hub"
    advice = "Check the bucket's name, and that HF_TOKEN is a token that may write to it."
    read_advice = "Check the name and HF_TOKEN."
    free_quota = FREE_QUOTA

    def __init__(self, home: str, name: str, timeout: float) -> None:
        super().__init__(home, name, timeout)
        owner, bucket, self._folder = str(self).removeprefix("hf://buckets/").split("/", 2)
        self.bucket_id = f"{owner}/{bucket}"

    def _url(self, route: str) -> str:
        return f"{hub_api(self.timeout).endpoint}/api/buckets/{self.bucket_id}/{route}"

    def open(self, allow_public: bool) -> None:
        require_token(self.home)
        api = hub_api(self.timeout)
        api.create_bucket(self.bucket_id, private=True, exist_ok=True)
        self.require_private(api.bucket_info(self.bucket_id).private, allow_public)
        # A deletion needs the right to write and no room, so a run can still be pulled from a full account.
        self._apply({"type": "deleteFile", "path": f"{self._folder}/.probe"})

    def get(self, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        file = quote(f"{self._folder}/{path}", safe="")
        url = f"{hub_api(self.timeout).endpoint}/buckets/{self.bucket_id}/resolve/{file}"
        try:
            yield from stream(url, offset, self.timeout)
        except Exception as error:
            if status_code(error) == 404 and path not in self.sizes():
                raise FileNotFoundError(url) from error
            raise

    def put(self, path: str, content: Path | bytes) -> None:
        xet_hash = xet.upload(self._url("xet-write-token"), content, self.timeout)
        file = {"path": f"{self._folder}/{path}", "xetHash": xet_hash, "mtime": int(1000 * time.time())}
        if failed := self._apply({"type": "addFile", **file}):
            raise ConnectionError(f"the bucket did not take {path}: {failed}")

    def _apply(self, operation: dict[str, Any]) -> list[Any]:
        """Sends one operation as ``batch_bucket_files`` does, and returns the failures that the Hub lists."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = build_hf_headers() | {"Content-Type": "application/x-ndjson"}
        content = json.dumps(operation) + "\n"
        response = get_session().post(self._url("batch"), content=content, headers=headers, timeout=self.timeout)
        if response.status_code in (200, 422) and (failed := response.json().get("failed")):
            return failed
        hf_raise_for_status(response)
        return []

    def sizes(self) -> dict[str, int]:
        start = f"{self._folder}/"
        try:
            entries = list(hub_api(self.timeout).list_bucket_tree(self.bucket_id, self._folder, recursive=True))
        except Exception as error:
            if status_code(error) == 404:
                return {}
            raise
        # The Hub matches the prefix as text, so that "run" also lists "run-2".
        files = [entry for entry in entries if entry.type == "file" and entry.path.startswith(start)]
        return {file.path.removeprefix(start): file.size for file in files}

    def delete(self, path: str) -> None:
        hub_api(self.timeout).batch_bucket_files(self.bucket_id, delete=[f"{self._folder}/{path}"])
