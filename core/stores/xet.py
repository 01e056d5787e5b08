"""Uploads a file to Xet, the storage behind the Hub, with a timeout and with errors that can be told apart.

The Hub's client does the same upload, but it reports a refusal as a broken connection, and cannot be watched.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from .errors import Refused, is_refusing_status
from .transfer import size_of, watched

#: The server checks a finished upload without a sign of progress, for longer the larger it is.
_CHECKED_BYTES_PER_SECOND = 100e6
#: hf_xet raises the same ConnectionError for a refusal as for a dead line. Only its text has the status.
_STATUS = re.compile(r"HTTP status client error \((4\d\d)")


def is_on() -> bool:
    """Returns whether the Hub's client would use Xet for a repository."""
    from huggingface_hub import constants

    return not constants.HF_HUB_DISABLE_XET


def _write_token(token_url: str, timeout: float) -> Mapping[str, str]:
    """Returns the headers with the Hub's grant. A refusal here has its status and the Hub's own words."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    response = get_session().get(token_url, headers=build_hf_headers(), timeout=timeout)
    hf_raise_for_status(response)
    return response.headers


def upload(token_url: str, content: Path | bytes, timeout: float, sha256: str | None = None) -> str:
    """Returns the file's Xet hash. ``token_url`` hands out write tokens for the repository or the bucket."""
    import hf_xet
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers

    grant = _write_token(token_url, timeout)
    config = hf_xet.XetConfig()
    if constants.HF_HUB_DISABLE_TELEMETRY:
        config = config.with_config("telemetry.enabled", False)
    commit = hf_xet.XetSession(config=config).new_upload_commit(
        endpoint=grant["X-Xet-Cas-Url"],
        token=grant["X-Xet-Access-Token"],
        token_expiry_unix_secs=int(grant["X-Xet-Token-Expiration"]),
        token_refresh_url=token_url,
        token_refresh_headers=build_hf_headers(),
    )

    def send() -> str:
        with commit:
            if isinstance(content, bytes):
                file = commit.start_upload_bytes(content, sha256=sha256 or hf_xet.SKIP_SHA256)
            else:
                file = commit.start_upload_file(str(content), sha256=sha256 or hf_xet.SKIP_SHA256)
        return file.result().xet_info.hash

    def progress() -> tuple[int, int]:
        report = commit.progress()
        return report.total_bytes_completed, report.total_transfer_bytes_completed

    try:
        return watched(send, progress, timeout + size_of(content) / _CHECKED_BYTES_PER_SECOND)
    except TimeoutError:
        commit.abort()
        raise
    except ConnectionError as error:
        found = _STATUS.search(str(error))
        if found and is_refusing_status(int(found[1])):
            raise Refused(f"{found[1]} from the Hub's Xet storage") from error
        raise
