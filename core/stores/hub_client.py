"""Sets up the Hub's client for a run: with a timeout, safe across forks, and with downloads that can go on."""

import os
from collections.abc import Generator
from functools import cache
from typing import Any

from ..errors import require

#: The private storage of a free account, in bytes.
FREE_QUOTA = 100e9
_PARTIAL_CONTENT = 206
_PAST_THE_END = 416


def _keep_session_out_of_forks() -> None:
    """The client closes its session in every forked child, which takes a lock. If an upload held that lock at the
    fork, a loader worker would wait for it forever, and training for the worker."""
    from huggingface_hub import get_session

    session = get_session()
    owner = os.getpid()
    session.close = lambda: type(session).close(session) if os.getpid() == owner else None  # type: ignore[method-assign]


@cache
def _guard_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_keep_session_out_of_forks)


def hub_api(timeout: float) -> Any:
    """Returns an ``HfApi``. The token is HF_TOKEN, or that of ``hf auth login``."""
    from huggingface_hub import HfApi, get_session

    _guard_forks()
    # The client's shared session has no timeout, and is made anew after a connection error.
    if get_session().timeout.read is None:
        get_session().timeout = timeout
    return HfApi()


def require_token(place: str) -> None:
    from huggingface_hub import get_token

    require(get_token(), f"Backing up to {place} needs a token that may write to it. Set HF_TOKEN.")


def stream(url: str, offset: int, timeout: float) -> Generator[bytes, None, None]:
    """Yields a file from ``offset`` on. Raises FileNotFoundError only when the Hub itself says that there is none.

    Not hf_hub_download: it checks no hash, keeps a second copy, and serves that when the Hub is down.
    """
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    # An offset counts the bytes of the file, so they must not be compressed on the way.
    headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        if response.status_code == _PAST_THE_END:
            return
        if response.status_code == 404 and "X-Error-Code" in response.headers:
            raise FileNotFoundError(url)
        if response.status_code >= 400:
            response.read()
        hf_raise_for_status(response)
        to_skip = 0 if response.status_code == _PARTIAL_CONTENT else offset  # a proxy may ignore the range
        for chunk in response.iter_bytes():
            yield chunk[to_skip:]
            to_skip = max(0, to_skip - len(chunk))
