"""Defines the exceptions that end a command without a traceback."""

from .options import respell
from .secrets import redact


class UserError(ValueError):
    """A mistake of the user's (exit status 2). The message names the file or option, the cause and the fix."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(respell(str(message))))


class RunError(RuntimeError):
    """A failure whose cause is known, such as a full disk or a diverged loss (exit status 1)."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(respell(str(message))))


class Stopped(SystemExit):
    """The run was asked to stop, has saved, and can be resumed. ``code`` is 128 + the signal's number."""


class Unanswered(Stopped):
    """The run was asked to stop, and had to be broken into because its loop did not answer."""


def require(condition: object, message: str) -> None:
    """Raises :class:`UserError` unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_positive(section: str, **options: float | None) -> None:
    """Refuses any option that is given and not above zero. ``section`` is the flags' prefix, such as "data."."""
    for name, value in options.items():
        require(value is None or value > 0, f"--{section}{name} must be above 0, not {value}.")


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, to quote inside one of litrig's messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0].rstrip(".") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # torch has a type for a GPU's memory alone, and a plain RuntimeError for the CPU's and Apple's.
    is_said = isinstance(error, RuntimeError) and any(text in str(error) for text in ("CPUAllocator", "out of memory"))
    return is_said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def set_summary(error: BaseException, text: str) -> None:
    """Gives an error a better line for ``litrig status`` than its own first."""
    vars(error)["litrig_summary"] = text


def summary(error: BaseException) -> str:
    return vars(error).get("litrig_summary") or first_line(error)
