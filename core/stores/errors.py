"""Tells a store's refusal, which the user has to mend, from an outage, which may pass."""

import contextlib
import errno
from collections.abc import Iterator

from ..errors import RunError, UserError, first_line
from ..secrets import redact

_PASSING_STATUSES = (408, 409, 412, 429)
_INSUFFICIENT_STORAGE = 507
_REFUSING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENOTDIR)


class Refused(RunError):
    """The store said no, in a way that its client reports without an HTTP status."""


class Damaged(RunError):
    """A file of the backup is missing, or is not what was uploaded."""


class CannotKeep(RunError):
    """A download cannot be written to this machine's disk. Trying the store again would not help."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_code(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of the Hub's client, however deep the client has wrapped it."""
    codes = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes(error))
    return next(filter(None, codes), None)


def is_refusing_status(code: int | None) -> bool:
    return code is not None and (code == _INSUFFICIENT_STORAGE or (400 <= code < 500 and code not in _PASSING_STATUSES))


def is_refusal(error: BaseException) -> bool:
    """Returns whether the store said no, as to a bad token or a full quota."""
    if isinstance(error, UserError | Refused | PermissionError):
        return True
    return (isinstance(error, OSError) and error.errno in _REFUSING_ERRNOS) or is_refusing_status(status_code(error))


def reason(error: BaseException) -> str:
    """Returns one line for a message: the server's own words, if it gave any."""
    for cause in causes(error):
        if message := getattr(cause, "server_message", None):
            return redact(f"{status_code(cause)}: {message}").rstrip(".")
    return redact(" ".join(str(error).split()))[:300].rstrip(".") or first_line(error)


@contextlib.contextmanager
def explained(action: str, advice: str = "Check the name and HF_TOKEN.") -> Iterator[None]:
    """Is for calls that are not retried. A refusal becomes a UserError with the ``advice``, and the rest a RunError."""
    try:
        yield
    except (UserError, CannotKeep):
        raise
    except Exception as error:  # each client has classes of its own for each layer
        if is_refusal(error):
            raise UserError(f"Cannot {action} ({reason(error)}). {advice}") from error
        raise RunError(f"Cannot {action} ({reason(error)}). Try again later.") from error
